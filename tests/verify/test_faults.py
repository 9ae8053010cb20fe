"""The checks can fail: for each invariant, a fault put into the core's own code is caught."""

import pytest
from attrs import evolve

from rho_fsm import Policy, rules
from rho_fsm.core import ToolInfo, _apply, _draft, _revision, _step
from rho_fsm.core.calls import _batch, _calls, _recovery, _results, _ruling
from rho_fsm.core.log import _request
from rho_fsm.core.phases import _compaction, _queues, _reply, _retry, _run
from rho_fsm.rules import engine, judge
from rho_fsm.stepper import Stepper
from rho_fsm.verify import INVARIANTS, Scenario, verify
from tests.verify.planting import put_fault

SMALL = Scenario(name="small", policy=Policy(max_iterations=2), runs=1, crashes=0, store_failures=0)
TOOLS = evolve(SMALL, calls=2, tools=("plain",))
FAILING = evolve(SMALL, failures=("transient",), deltas=True)
QUEUES = evolve(SMALL, messages=2, notices=1)
COMPACTING = evolve(
    SMALL,
    policy=Policy(max_iterations=1, max_retries=1),
    runs=2,
    failures=("overflow", "transient"),
)
COSTLY = evolve(TOOLS, calls=1, policy=Policy(max_iterations=4, max_cost=1))
CRASHING = evolve(TOOLS, calls=1, runs=2, crashes=1)
ASKING = evolve(TOOLS, calls=1, tools=("approval",))
ONE_MORE_TURN = evolve(TOOLS, calls=1, stop_after_turn=True)

FAULTS = [
    ("run-brackets", SMALL, _run.begin, "draft.emit(AgentStart())", "pass"),
    ("turn-brackets", TOOLS, _run.start_turn, "TurnStart(draft.run.turns)", "TurnStart(1)"),
    ("message-brackets", SMALL, _run.end_turn, "if draft.turn.reply_open", "if False"),
    ("deltas-add-up", FAILING, _reply.discard, "draft.streamed = _NOTHING_STREAMED", "pass"),
    ("tool-brackets", TOOLS, _results.refuse, "emit_start(draft, call)", "pass"),
    (
        "results-in-call-order",
        TOOLS,
        _batch._add_results,
        "entry in results:",
        "entry in results[::-1]:",
    ),
    (
        "compaction-brackets",
        COMPACTING,
        _compaction.accept,
        "draft.emit(Compaction(",
        "(Compaction(",
    ),
    ("retries-bounded", FAILING, _retry.wait_before_retry, "retries >=", "retries >"),
    (
        "approval-first",
        evolve(TOOLS, tools=("approval",)),
        _calls.needs_answer,
        "call.needs_approval and",
        "False and",
    ),
    (
        "at-most-once",
        CRASHING,
        _batch._open,
        "not tool_of(draft, call).idempotent",
        "False",
    ),
    (
        "outcomes-true",
        CRASHING,
        _recovery.recovered_calls,
        "started_before=call.id in started",
        "started_before=False",
    ),
    (
        "reserved-first",
        evolve(TOOLS, ledger=True),
        _ruling.rule_on,
        "not is_gated(draft, call)",
        "True",
    ),
    ("nothing-lost", QUEUES, _queues.take_unsent, "return unsent", "return []"),
    ("nothing-lost", QUEUES, _queues.deliver_messages, "in messages:", "in messages[::-1]:"),
    ("nothing-lost", QUEUES, _queues.deliver_deferred, "in (*stored, *queues.notices)", "in ()"),
    ("quiet-after-stop", FAILING, _run.must_halt, "draft.interrupted or ", ""),
    ("quiet-after-stop", TOOLS, _step.may_start, '== "now"', '== "never"'),
    ("caps-hold", TOOLS, _run.end_reason, "run.iterations >=", "run.iterations >"),
    ("caps-hold", COSTLY, _draft.Draft.spend, "self.run = self.run.plus(", "("),
    (
        "caps-hold",
        evolve(TOOLS, tools=("exclusive",)),
        _batch._advanced,
        "if draft.turn.exclusive and",
        "if False and",
    ),
    ("stored-before-told", SMALL, _reply._finish, "draft.store(entry :=", "(entry :="),
    ("valid-context", TOOLS, _request._Pairing.unsettled, "[*results, *self._held]", "results[1:]"),
    (
        "always-ends",
        FAILING,
        _retry.schedule,
        "draft.wait_for(",
        "draft.turn = replace(draft.turn, awaiting=0); (",
    ),
    ("always-ends", COMPACTING, _compaction.fail, "job.retries + 1", "job.retries"),
    ("tool-brackets", ASKING, _batch.answered_or_paused, "draft.run.pausing", "True"),
    ("quiet-after-stop", ONE_MORE_TURN, _apply.command, '"after_turn" if', "None if"),
    (
        "valid-context",
        evolve(FAILING, runs=2),
        _request._Pairing.add,
        "and not message.failed",
        "",
    ),
]


RULED = evolve(
    SMALL,
    policy=Policy(max_iterations=1),
    calls=2,
    tools=(ToolInfo("refund"),),
    rules=(rules.at_most(1, "refund"),),
    tool_failures=True,
)
READ_THEN_SEND = evolve(
    RULED, tools=(ToolInfo("send"), ToolInfo("read")), rules=(rules.never("send", after="read"),)
)
OWING = evolve(RULED, calls=1, rules=(rules.must("refund"),))
FAULTS += [
    ("rules-hold", RULED, judge.Judge._must_wait, "if not others or", "if True or"),
    (
        "rules-hold",
        RULED,
        engine.Rulebook.mark,
        'if outcome == "no_effect":',
        'if ending and outcome != "took_effect":',
    ),
    ("rules-hold", READ_THEN_SEND, judge.objection, "if all(allowed)", "if any(allowed)"),
    ("rules-hold", RULED, judge._over_limit, "if most + amount", "if least + amount"),
    ("rules-hold", RULED, _ruling.note, "if not call.answer", "if False"),
    (
        "rules-hold",
        READ_THEN_SEND,
        judge._swap_changes_nothing,
        "and rule.allows(state, other) == rule.allows(after_one, other)",
        "",
    ),
    (
        "rules-hold",
        OWING,
        engine.Rulebook.debts,
        "yield rule, machine",
        "yield from ()",
    ),
]


@pytest.mark.parametrize(
    ("name", "scenario", "function", "old", "new"),
    FAULTS,
    ids=[f"{fault[0]}-{fault[2].__name__}" for fault in FAULTS],
)
def test_a_fault_is_caught_under_its_name(monkeypatch, name, scenario, function, old, new):
    put_fault(monkeypatch, function, old, new)
    report = verify(scenarios=[scenario])
    assert [violation.invariant for violation in report.violations] == [name]
    assert not report.ok


@pytest.mark.parametrize("scenario", {id(fault[1]): fault[1] for fault in FAULTS}.values())
def test_without_the_fault_nothing_is_found(scenario):
    assert verify(scenarios=[scenario]).ok


def test_every_invariant_has_a_fault():
    assert {fault[0] for fault in FAULTS} == set(INVARIANTS)


def test_a_counterexample_is_a_shortest_one_and_shows_its_events(monkeypatch):
    put_fault(monkeypatch, _queues.take_unsent, "return unsent", "return []")
    (found,) = verify(scenarios=[QUEUES]).violations
    assert [type(move).__name__ for move, _ in found.moves] == ["Prompt", "Steer", "Stop"]
    assert str(found).endswith("turn_end queue agent_end")


def without(feature):
    """Plants a fault as data: the latest revision behaves, in one respect, as the first did."""

    def plant(monkeypatch):
        latest = _revision.BEHAVIOURS[_revision.LATEST_REVISION]
        changed = latest._replace(**{feature: False})
        monkeypatch.setitem(_revision.BEHAVIOURS, _revision.LATEST_REVISION, changed)

    return plant


def overlooks_a_write_that_landed(monkeypatch):
    report = Stepper.store_failed
    monkeypatch.setattr(Stepper, "store_failed", lambda self, *args, landed: report(self, *args))


def leaves_messages_in_the_inbox(monkeypatch):
    monkeypatch.setattr(Stepper, "_arrived_during_write", lambda self, input: [])


REOPENED = evolve(ASKING, runs=2, crashes=1, reopened_without_approvals=True)
SAME_IDS = evolve(
    SMALL,
    policy=Policy(max_iterations=1, keep_recent_tokens=1),
    runs=4,
    stops=False,
    calls=1,
    tools=("terminating",),
    manual_compaction=True,
    repeated_call_ids=True,
)
KILLED = evolve(SMALL, runs=2, crashes=1, messages=1)
UNSTORED = evolve(SMALL, store_failures=1, messages=1, notices=1)
AROUND_THE_CORE = {
    "a reopened call runs unapproved": ("approval-first", REOPENED, without("logs_what_waits")),
    "a call id comes back": ("approval-first", SAME_IDS, without("unique_call_ids")),
    "a turn outruns a subscriber": (
        "quiet-after-stop",
        ONE_MORE_TURN,
        without("rests_between_turns"),
    ),
    "a kill loses a message": ("nothing-lost", KILLED, without("logs_what_waits")),
    "a failed write strands a message": ("nothing-lost", UNSTORED, leaves_messages_in_the_inbox),
    "a write that landed is sent again": ("nothing-lost", UNSTORED, overlooks_a_write_that_landed),
}


@pytest.mark.parametrize(
    ("name", "scenario", "plant"), AROUND_THE_CORE.values(), ids=AROUND_THE_CORE
)
def test_a_fault_in_the_steppers_territory_is_caught(monkeypatch, name, scenario, plant):
    assert verify(scenarios=[scenario]).ok
    plant(monkeypatch)
    assert [violation.invariant for violation in verify(scenarios=[scenario]).violations] == [name]
