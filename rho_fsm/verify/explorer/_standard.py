"""The scenarios that `rho-fsm verify` explores."""

from datetime import timedelta

from attrs import evolve

from rho_fsm import rules
from rho_fsm.core import ToolInfo
from rho_fsm.policy import Policy
from rho_fsm.verify.explorer._scenario import ExploredTool, Scenario

_TOOL_USE = Scenario(
    name="tools",
    policy=Policy(max_iterations=1, max_tool_concurrency=2),
    calls=2,
    tools=("exclusive", "idempotent_approval"),
)
_FAILURES = Scenario(
    name="failures",
    policy=Policy(
        max_iterations=3,
        max_retries=2,
        fallback_model="spare",
        max_cost=1,
        max_consecutive_errors=2,
    ),
    runs=1,
    calls=1,
    tools=("plain",),
    failures=("transient", "long_wait", "quota", "fatal"),
    stop_after_turn=True,
    deltas=True,
    truncation=True,
)
_COMPACTION = Scenario(
    name="compaction",
    policy=Policy(max_iterations=2, max_retries=1, context_window=400),
    runs=1,
    calls=1,
    tools=("plain",),
    failures=("transient", "overflow"),
    messages=1,
)
_MANUAL = Scenario(
    name="manual compaction",
    policy=Policy(max_iterations=1, max_retries=0, keep_recent_tokens=100),
    crashes=0,
    failures=("fatal",),
    messages=1,
    notices=1,
    stop_after_turn=True,
    manual_compaction=True,
)
_QUEUES = Scenario(
    name="queues",
    policy=Policy(max_iterations=3),
    runs=1,
    calls=1,
    tools=("approval", "terminating"),
    messages=2,
    notices=1,
)
_SLOTS = Scenario(
    name="three calls",
    policy=Policy(max_iterations=1, max_tool_concurrency=2),
    store_failures=0,
    calls=3,
    tools=("plain",),
)
_TYPED = Scenario(
    name="typed result",
    policy=Policy(max_iterations=5),
    runs=1,
    calls=1,
    tools=("terminating", "blocked", "unknown"),
    typed_result=True,
)
_MIXED = Scenario(
    name="mixed",
    policy=Policy(
        max_iterations=2,
        max_retries=0,
        fallback_model="spare",
        max_cost=1,
        context_window=400,
        on_compaction_failure="skip",
    ),
    runs=1,
    calls=1,
    tools=("approval",),
    failures=("quota", "overflow"),
    model_changes=1,
    stop_after_turn=True,
    early_pause=True,
)
_REOPENING = Scenario(
    name="reopening",
    policy=Policy(max_iterations=1),
    runs=3,
    store_failures=0,
    calls=1,
    tools=("approval",),
    automatic_pause=True,
    queued_prompts=True,
    reopened_without_approvals=True,
)
_RECOVERED_QUEUES = Scenario(
    name="recovered queues", policy=Policy(max_iterations=2), messages=1, notices=1
)
_KEPT = Scenario(
    name="unsent messages that are kept",
    policy=Policy(max_iterations=1, keep_unsent=True),
    calls=1,
    tools=("approval",),
    messages=1,
    notices=1,
)
_REPEATED_IDS = Scenario(
    name="repeated call ids",
    policy=Policy(max_iterations=1, keep_recent_tokens=1, stream_tool_calls=True),
    runs=4,
    crashes=0,
    store_failures=0,
    stops=False,
    calls=1,
    tools=("terminating",),
    manual_compaction=True,
    repeated_call_ids=True,
)
_TOKEN_CAP = Scenario(
    name="token cap",
    policy=Policy(max_iterations=3, max_tokens=2),
    runs=1,
    calls=1,
    tools=("plain",),
)
_WAITING = Scenario(
    name="outside results and nested agents",
    policy=Policy(max_iterations=1),
    runs=3,
    calls=1,
    tools=(ToolInfo("outside", external=True), ToolInfo("nested", nested=True)),
)
_ORDERS = ({"order": 1}, {"order": 2})
_RULES = Scenario(
    name="rules",
    policy=Policy(max_iterations=1),
    store_failures=0,
    stops=False,
    calls=2,
    tools=(ToolInfo("look_up", idempotent=True), ToolInfo("refund")),
    rules=(rules.requires("refund", after="look_up"), rules.at_most(1, "refund")),
    tool_failures=True,
)
_EDITS = Scenario(
    name="rules and edits",
    policy=Policy(max_iterations=1),
    runs=1,
    crashes=0,
    store_failures=0,
    stops=False,
    calls=2,
    tools=(ExploredTool(ToolInfo("refund", needs_approval=True, asks_by_call=True), _ORDERS),),
    rules=(rules.at_most(1, "refund", same="order"),),
    edits=True,
)
_OWING = Scenario(
    name="rules that ask and owe",
    policy=Policy(max_iterations=3),
    runs=1,
    crashes=0,
    calls=1,
    tools=(ToolInfo("edit"), ToolInfo("test")),
    rules=(rules.must("test", after="edit"), rules.at_most(1, "edit", otherwise="ask")),
    tool_failures=True,
    resolutions=1,
)
# The remaining scenarios combine features that those above explore separately.
_REFUNDS = evolve(
    _RULES,
    name="rules, approvals and messages",
    policy=Policy(max_iterations=2),
    calls=1,
    tools=(ToolInfo("look_up", idempotent=True), ToolInfo("refund", needs_approval=True)),
    tool_failures=False,
    messages=1,
    automatic_pause=True,
)
_FORGETTING = evolve(
    _REFUNDS,
    name="rules, approvals and compaction",
    policy=Policy(max_iterations=2, max_retries=0, context_window=400),
    failures=("overflow",),
    messages=0,
    automatic_pause=False,
)
_OWED_RESULT = Scenario(
    name="rules, outside results and a typed result",
    policy=Policy(max_iterations=2),
    runs=1,
    crashes=0,
    calls=2,
    tools=("terminating", ToolInfo("refund", external=True)),
    rules=(rules.must("refund"),),
    typed_result=True,
)
_DELEGATING = Scenario(
    name="nested agents, retries, a cap and messages",
    policy=Policy(max_iterations=2, max_retries=1, max_cost=1),
    store_failures=0,
    calls=1,
    tools=(ToolInfo("nested", nested=True),),
    failures=("transient",),
    messages=1,
    automatic_pause=True,
    queued_prompts=True,
)

# Conditions and sums. The explorer never calls these functions, so only what they read matters.
_HOUR = timedelta(hours=1)
_ORDER = rules.latest("look_up", updated_by="refund", within=_HOUR)
_REFUND = ExploredTool(ToolInfo("refund"), _ORDERS[:1])
_CALM = Scenario(
    name="", policy=Policy(max_iterations=1), runs=1, crashes=0, store_failures=0, stops=False
)
_VERDICTS = evolve(
    _CALM,
    name="verdicts that are late, fail or are overtaken",
    runs=2,
    crashes=1,
    stops=True,
    calls=1,
    tools=(ExploredTool(ToolInfo("refund", needs_approval=True, asks_by_call=True), _ORDERS),),
    batches=1,
    rules=(rules.only_if("refund", lambda order: order == 1, otherwise="ask"),),
    store_failures=1,
    condition_failures=True,
    edits=True,
)
_FACTS = evolve(
    _CALM,
    name="facts that change or grow old",
    calls=3,
    tools=(ToolInfo("look_up", read_only=True), _REFUND),
    rules=(rules.only_if("refund", lambda known=_ORDER: known.paid),),
    tool_failures=True,
    ticks=1,
)
_SUMS = evolve(
    _CALM,
    name="sums in a window",
    runs=2,
    crashes=1,
    calls=2,
    batches=1,
    tools=(_REFUND,),
    rules=(rules.at_most(2, "refund", of=lambda order: order, within=_HOUR),),
    tool_failures=True,
    ticks=1,
)
_UNDOING = evolve(
    _CALM,
    name="since, after_reading and unless",
    calls=3,
    tools=(ToolInfo("test"), ToolInfo("edit"), ToolInfo("push")),
    rules=(
        rules.requires("push", after="test", since="edit", unless=lambda force=False: force),
        rules.never("edit", after_reading="push"),
    ),
    tool_failures=True,
)
_LEAD_SIGNS = rules.never("refund", otherwise=rules.ask("lead", expires=_HOUR))
_FINANCE_SIGNS = rules.only_if("refund", lambda order: order == 1, otherwise=rules.ask("finance"))
_SIGNATURES = evolve(
    _CALM,
    name="two signatures and edits",
    calls=1,
    tools=(ExploredTool(ToolInfo("refund"), _ORDERS, dated=True),),
    rules=(_LEAD_SIGNS, _FINANCE_SIGNS),
    edits=True,
    ticks=1,
)
_DEADLINE = evolve(
    _SIGNATURES,
    name="two signatures and a deadline",
    runs=2,
    crashes=1,
    batches=1,
    tools=(evolve(_REFUND, dated=True),),
    edits=False,
)
_LATE = evolve(
    _CALM,
    name="late results",
    runs=3,
    crashes=1,
    calls=1,
    tools=(ToolInfo("refund", external=True),),
    rules=(rules.at_most(1, "refund"),),
    late_results=True,
    stops=True,
)
_LATE_KEY = evolve(
    _CALM,
    name="a late result that gives the key",
    policy=Policy(max_iterations=2),
    runs=2,
    calls=1,
    tools=(
        ExploredTool(ToolInfo("book", external=True), result='{"order": 1}'),
        evolve(_REFUND, info=ToolInfo("cancel")),
        _REFUND,
    ),
    rules=(rules.requires("refund", after="book", since="cancel", same="order"),),
    late_results=True,
)
_HELPER = ExploredTool(ToolInfo("helper"), child=(_REFUND,))
_CHILDREN = evolve(
    _CALM,
    name="a parent and two children under one limit",
    runs=2,
    crashes=1,
    calls=2,
    tools=(_HELPER, _REFUND),
    rules=(rules.at_most(1, "refund"),),
    tool_failures=True,
)
_NESTED = evolve(
    _CALM,
    name="a nested child under a rule that asks",
    runs=2,
    crashes=1,
    stops=True,
    calls=1,
    batches=1,
    tools=(ExploredTool(ToolInfo("helper", nested=True, idempotent=True), child=(_REFUND,)),),
    rules=(rules.only_if("refund", lambda order: order == 1, otherwise=rules.ask("lead")),),
    resolutions=1,
)
_LEDGER = evolve(
    _CALM,
    name="two sessions on one ledger",
    runs=2,
    crashes=1,
    store_failures=1,
    calls=1,
    tools=(_REFUND,),
    rules=(rules.at_most(1, "refund", scope="shared"),),
    rival="refund",
    lost_answers=1,
    tool_failures=True,
)
_LEDGER_ASKS = evolve(
    _CALM,
    name="a ledger, approvals and a tool that is removed",
    runs=2,
    crashes=1,
    stops=True,
    calls=1,
    tools=(ExploredTool(ToolInfo("refund", needs_approval=True, asks_by_call=True), removed=True),),
    rules=(rules.at_most(1, "refund", scope="shared", otherwise="ask"),),
)
_VALUES = (_VERDICTS, _FACTS, _SUMS, _UNDOING, _SIGNATURES, _DEADLINE, _LATE, _LATE_KEY)
_COMPANY = (_CHILDREN, _NESTED, _LEDGER, _LEDGER_ASKS)

STANDARD = (
    *(_TOOL_USE, _SLOTS, _FAILURES, _COMPACTION, _MANUAL, _QUEUES, _TYPED, _MIXED),
    *(_REOPENING, _RECOVERED_QUEUES, _REPEATED_IDS, _TOKEN_CAP, _WAITING, _RULES, _EDITS, _OWING),
    *(_REFUNDS, _FORGETTING, _OWED_RESULT, _DELEGATING, _KEPT),
    *_VALUES,
    *_COMPANY,
)
DEEP = (
    evolve(_TOOL_USE, tools=("plain", "exclusive", "idempotent_approval", "unknown")),
    evolve(
        _TOOL_USE, name="crash after crash", runs=3, crashes=2, tools=("idempotent", "approval")
    ),
    evolve(_SLOTS, store_failures=1),
    evolve(_FAILURES, runs=2),
    evolve(_COMPACTION, runs=2, messages=0),
    evolve(_MANUAL, crashes=1, calls=1, tools=("approval",), notices=0),
    evolve(_QUEUES, stop_after_turn=True),
    evolve(_TYPED, messages=1),
    *(_MIXED, _REPEATED_IDS, _TOKEN_CAP, _OWING),
    evolve(_REOPENING, store_failures=1),
    evolve(_RECOVERED_QUEUES, messages=2),
    evolve(_KEPT, messages=2, notices=0),
    evolve(_WAITING, runs=2, calls=2, store_failures=0),
    evolve(_RULES, store_failures=1, stops=True, resolutions=1),
    evolve(_EDITS, runs=2, crashes=1),
    evolve(_REFUNDS, stops=True),
    evolve(_FORGETTING, stops=True),
    evolve(_OWED_RESULT, runs=2, crashes=1, calls=1),
    evolve(_DELEGATING, store_failures=1),
    evolve(_VERDICTS, runs=3),
    evolve(_FACTS, runs=2, crashes=1, batches=1, ledger=True),
    evolve(_SUMS, batches=None),
    evolve(_UNDOING, runs=2, crashes=1, batches=1),
    evolve(_DEADLINE, tools=_SIGNATURES.tools, edits=True),
    evolve(_LATE, store_failures=1, resolutions=1),
    _LATE_KEY,
    evolve(_CHILDREN, stops=True, store_failures=1, batches=1),
    evolve(_NESTED, store_failures=1),
    evolve(_LEDGER, stops=True, resolutions=1),
    evolve(_LEDGER_ASKS, calls=2, batches=1),
    evolve(_CHILDREN, name="children on a ledger", rules=_LEDGER.rules, batches=1, lost_answers=1),
    evolve(_TOOL_USE, name="tools at revision 1", revision=1),
)
