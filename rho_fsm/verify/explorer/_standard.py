"""The scenarios that `rho-fsm verify` explores."""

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

STANDARD = (
    *(_TOOL_USE, _SLOTS, _FAILURES, _COMPACTION, _MANUAL, _QUEUES, _TYPED, _MIXED),
    *(_REOPENING, _RECOVERED_QUEUES, _REPEATED_IDS, _TOKEN_CAP, _WAITING, _RULES, _EDITS, _OWING),
    *(_REFUNDS, _FORGETTING, _OWED_RESULT, _DELEGATING),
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
    evolve(_WAITING, runs=2, calls=2, store_failures=0),
    evolve(_RULES, store_failures=1, stops=True, resolutions=1),
    evolve(_EDITS, runs=2, crashes=1),
    evolve(_REFUNDS, stops=True),
    evolve(_FORGETTING, stops=True),
    evolve(_OWED_RESULT, runs=2, crashes=1, calls=1),
    evolve(_DELEGATING, store_failures=1),
    evolve(_TOOL_USE, name="tools at revision 1", revision=1),
)
