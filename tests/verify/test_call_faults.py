"""The standard scenarios find faults in values, approvals, outcomes, sub-agents and the ledger."""

import pytest
from attrs import evolve

from rho_fsm import rules
from rho_fsm.core import ToolInfo, _apply
from rho_fsm.core.calls import _batch, _calls, _guests, _pending, _results, _ruling
from rho_fsm.core.log import _call_fold, _open_calls
from rho_fsm.core.phases import _queues, _run
from rho_fsm.outcomes import Approval
from rho_fsm.rules import amounts, engine, judge, keyed, registers, rule
from rho_fsm.verify import ExploredTool, Scenario, verify
from rho_fsm.verify.explorer import _ledger
from rho_fsm.verify.explorer._standard import STANDARD
from tests.verify.planting import put_fault

NAMED = {scenario.name: scenario for scenario in STANDARD}
VERDICTS = NAMED["verdicts that are late, fail or are overtaken"]
FACTS = NAMED["facts that change or grow old"]
SUMS = NAMED["sums in a window"]
UNDOING = NAMED["since, after_reading and unless"]
SIGNATURES = NAMED["two signatures and edits"]
DEADLINE = NAMED["two signatures and a deadline"]
LATE = NAMED["late results"]
LATE_KEY = NAMED["a late result that gives the key"]
CHILDREN = NAMED["a parent and two children under one limit"]
NESTED = NAMED["a nested child under a rule that asks"]
LEDGER = NAMED["two sessions on one ledger"]
LEDGER_ASKS = NAMED["a ledger, approvals and a tool that is removed"]
EDITS = NAMED["rules and edits"]
KEPT = NAMED["unsent messages that are kept"]


def two_calls(rule, *tools, **bounds):
    explored = tuple(ExploredTool(ToolInfo(name), tuple(arguments)) for name, *arguments in tools)
    calm = {"runs": 1, "crashes": 0, "store_failures": 0, "stops": False}
    return Scenario(
        name=rule.name, policy=FACTS.policy, calls=2, tools=explored, rules=(rule,), **calm | bounds
    )


SPELLINGS = two_calls(rules.at_most(1, "pay", same="id"), ("pay", {"id": 7}, {"id": "7"}))
DECIMALS = two_calls(rules.at_most(0.3, "pay", of="sum"), ("pay", {"sum": 0.1}, {"sum": 0.21}))
BOOKING = two_calls(
    rules.requires("pay", after="book", same="id"), ("pay", {"id": 7}), ("book", {})
)
HOLDS = (judge.Finding(VERDICTS.rules[0].condition.id),)
PAUSING = evolve(SIGNATURES, stops=True, edits=False, ticks=0)
BOOKED = rules.latest(["book", "cancel"], same="order")
LATE_FACT = evolve(LATE_KEY, rules=(rules.only_if("refund", lambda booking=BOOKED: booking),))
HELD_UP = evolve(EDITS, edits=False)

RULES_HOLD = {
    "a finding on facts that have grown old": (
        FACTS,
        registers.Latest.known,
        "fact.within and",
        "False and",
    ),
    "a late finding is used though its facts are gone": (FACTS, _batch._judge, "draft.now", "0"),
    "a fact outlives a call that may have changed it": (
        FACTS,
        engine.Rulebook.mark,
        'if ending and outcome == "no_effect" and not (is_source and ending.ran):',
        'if ending and outcome != "took_effect":',
    ),
    "a finding outlives an edit": (
        VERDICTS,
        _ruling.rule_on,
        "draft.findings.pop(call.call.id, None)",
        "draft.findings.pop(call.call.id, None) or (HOLDS if call.questions else None)",
    ),
    "a failed condition is put to a person": (
        VERDICTS,
        judge._objection,
        'kind == "forbidden" and ',
        "",
    ),
    "a failed condition holds": (VERDICTS, judge.objection, '== "holds"', '!= "forbidden"'),
    "an amount is not stored": (SUMS, _calls.run, "stored(amount)", "0"),
    "a window closes early": (SUMS, registers.Total.used, "mark.at > now", "mark.at > 2**61 + now"),
    "a sum is rounded": (DECIMALS, amounts.exact, "Fraction(value)", "round(Fraction(value), 1)"),
    "7 is not '7'": (SPELLINGS, rule.key_of, "spelt(each)", "each"),
    "a result's key is made up": (
        BOOKING,
        engine.Rulebook.touch_by_result,
        "get(name)",
        "get(0, 7)",
    ),
    "a late result undoes a later call": (LATE_KEY, keyed._out_of_order, "None if", "mark if"),
    "a late result passes for the newest": (LATE_FACT, keyed._out_of_order, "key_is_used or", ""),
    "since undoes nothing": (
        UNDOING,
        registers._moved,
        "if not rule.within or",
        "if target == 0:\n        return place\n    if not rule.within or",
    ),
    "an error is not a reading": (UNDOING, engine.Rulebook.mark, "and ending.ran and", "and 0 and"),
    "an approval overrules a rule that it was not shown": (
        VERDICTS,
        Approval.overrules,
        " and objection.rule in self.rules",
        "",
    ),
    "anyone may sign for a role": (SIGNATURES, judge._objection, "rule.role", "None"),
    "an edit keeps the earlier approvals": (
        evolve(SIGNATURES, ticks=0),
        _open_calls.OpenCalls._with_decision,
        "if edit is None:\n",
        "if True:\n        consent = replace(consent, edit=edit or consent.edit, shown=None)\n",
    ),
    "a child's call is not judged": (
        CHILDREN,
        _guests._obey,
        "again = ruling.objections,",
        "again = (),",
    ),
    "a child's call is not stored": (CHILDREN, _guests._obey, "draft.record(", "("),
    "a child's call is not counted": (
        CHILDREN,
        _call_fold.CallFold.add_record,
        "self._start(guest_attempt(record), True, at, record.via)",
        "pass",
    ),
}
APPROVAL_FIRST = {
    "an approval after the deadline": (DEADLINE, _pending._misfit, "request.expires and", "0 and"),
    "a request has no deadline": (DEADLINE, _calls._request, "if each.patience]", "if False]"),
    "other arguments run than were shown": (
        DEADLINE,
        _calls.checked,
        "not in (None, call.arguments)",
        "is False",
    ),
    "the second to sign an edit is shown other arguments": (
        SIGNATURES,
        _calls._store_request,
        " or was_edited",
        "",
    ),
    "no check after an approval": (
        VERDICTS,
        _calls.decided,
        " and not draft.behaviour.exact_approvals",
        "",
    ),
    "no check after being held up": (HELD_UP, _pending.answer_live, "_batch.recheck_held", "id"),
}
OUTCOMES_TRUE = {
    "an unknown outcome is stated as none": (SUMS, _results.finished, "answer.outcome or ", ""),
    "a crash is stated as no effect": (SUMS, _results._not_run, "not call.started_before", "True"),
    "a child's call that a crash cut had no effect": (
        CHILDREN,
        _guests._close,
        "if call.guest.read_only",
        "if True",
    ),
    "the host's word on a child's call is forgotten": (
        NESTED,
        _call_fold.CallFold.add_record,
        " or record.call_id in open.guests",
        "",
    ),
    "the host's word is turned round": (NESTED, _apply.command, "if happened", "if not happened"),
    "a late result is dropped": (LATE, _pending.store_late, "draft.record(", "("),
    "a late error counts as a success": (
        LATE,
        _pending.store_late,
        "_results.outcome_of(output)",
        '"took_effect"',
    ),
    "the model never hears a late result": (LATE, _queues.deliver_deferred, "_tell(", "("),
}
RESERVED_FIRST = {
    "a child skips its parent": (CHILDREN, _ruling.is_gated, 'gate == "parent"', 'gate == ""'),
    "a call runs though the ledger gave no answer": (
        LEDGER,
        _ruling.reserved,
        ", answer.unavailable)",
        ")",
    ),
    "a call runs though the ledger refused": (
        LEDGER,
        _ruling.reserved,
        ", *answer.objections",
        ",",
    ),
    "a call runs on a verdict that held no place": (
        LEDGER,
        _ruling.rule_on,
        "hold=hold,",
        "hold=False,",
    ),
    "an unknown outcome is settled as none": (
        LEDGER,
        _ruling.settle,
        "via, message,",
        "via, evolve(message, outcome='no_effect'),",
    ),
    "a call that a crash cut is not settled": (
        LEDGER,
        _ruling.settle,
        "call.started_before or",
        "",
    ),
    "a lost answer leaves its place taken": (
        LEDGER,
        _ruling.reserved,
        "holds = call.reserved",
        "holds = not answer.unavailable and call.reserved",
    ),
    "a call holds a place while it waits": (
        LEDGER_ASKS,
        _batch._proceed,
        'call.status == "ready", is_next',
        "True, is_next",
    ),
    "opening a session releases a call that had started": (
        LEDGER,
        _ledger.Ledger.caught_up,
        "is None:",
        "is None or call.ended is None:",
    ),
}
OTHERS = {
    "nothing-lost": {
        "a late result is refused": (LATE, _pending.why_not_live, "late_calls(", "not ("),
        "a kept message is dropped": (KEPT, _queues.keep_unsent, "draft.defer_notice(", "("),
        "a stored message is handed back": (KEPT, _queues.keep_unsent, "_can_store(draft)", "0"),
    },
    "quiet-after-stop": {
        "a stop leaves calls waiting": (
            PAUSING,
            _run.end_reason,
            'None if run.stop == "now" else',
            "",
        ),
    },
    "always-ends": {
        "a child gets no answer": (
            CHILDREN,
            _guests._obey,
            "draft.start(AnswerChild",
            "(AnswerChild",
        ),
    },
}
FAULTS = {
    "rules-hold": RULES_HOLD,
    "approval-first": APPROVAL_FIRST,
    "outcomes-true": OUTCOMES_TRUE,
    "reserved-first": RESERVED_FIRST,
    **OTHERS,
}


@pytest.mark.parametrize(
    ("invariant", "scenario", "function", "old", "new"),
    [
        pytest.param(invariant, *fault, id=name, marks=[pytest.mark.slow] if number else [])
        for invariant, faults in FAULTS.items()
        for number, (name, fault) in enumerate(faults.items())
    ],
)
def test_a_fault_is_caught_under_its_name(monkeypatch, invariant, scenario, function, old, new):
    monkeypatch.setitem(function.__globals__, "HOLDS", HOLDS)
    monkeypatch.setitem(function.__globals__, "evolve", evolve)
    put_fault(monkeypatch, function, old, new)
    assert [each.invariant for each in verify(scenarios=[scenario]).violations] == [invariant]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [SPELLINGS, DECIMALS, BOOKING, PAUSING, HELD_UP, LATE_FACT])
def test_without_the_fault_nothing_is_found(scenario):
    assert verify(scenarios=[scenario]).ok


def test_an_external_tool_keeps_to_a_limit():
    scenario = two_calls(rules.at_most(1, "pay"), runs=2, crashes=1, batches=1)
    assert verify(scenarios=[evolve(scenario, tools=(ToolInfo("pay", external=True),))]).ok
