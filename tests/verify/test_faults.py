"""The checks can fail: for each invariant, a fault put into the core's own code is caught."""

import inspect
import textwrap

import pytest
from attrs import evolve

from rho_fsm import Policy
from rho_fsm.core import (
    _apply,
    _batch,
    _compaction,
    _draft,
    _queues,
    _reply,
    _request,
    _retry,
    _run,
    _step,
)
from rho_fsm.verify import INVARIANTS, Scenario, verify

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
    ("tool-brackets", TOOLS, _batch._refuse, "_emit_start(draft, call)", "pass"),
    (
        "results-in-call-order",
        TOOLS,
        _batch._add_results,
        "answer in answers:",
        "answer in answers[::-1]:",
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
        _batch.checked,
        "if not _tool",
        "if _tool",
    ),
    ("at-most-once", CRASHING, _batch._recover, "call.id in open.started", "False"),
    ("nothing-lost", QUEUES, _queues.take_unsent, "return queues.messages", "return []"),
    ("nothing-lost", QUEUES, _queues.deliver_messages, "text in texts", "text in texts[::-1]"),
    ("nothing-lost", QUEUES, _queues.deliver_deferred, "text in queues.notices", "text in ()"),
    ("quiet-after-stop", FAILING, _run.must_halt, "draft.interrupted or ", ""),
    ("quiet-after-stop", TOOLS, _step.may_start, '== "now"', '== "never"'),
    ("caps-hold", TOOLS, _run.end_reason, "run.iterations >=", "run.iterations >"),
    ("caps-hold", COSTLY, _draft.Draft.spend, "self.run = self.run.plus(usage)", "pass"),
    (
        "caps-hold",
        evolve(TOOLS, tools=("exclusive",)),
        _batch.advance,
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
        "draft.turn = evolve(draft.turn, awaiting=0); (",
    ),
    ("always-ends", COMPACTING, _compaction.fail, "job.retries + 1", "job.retries"),
    ("tool-brackets", ASKING, _batch.answered_or_paused, "draft.run.pausing", "True"),
    ("quiet-after-stop", ONE_MORE_TURN, _apply.command, '"after_turn" if', "None if"),
    (
        "valid-context",
        evolve(FAILING, runs=2),
        _request._Pairing.add,
        "not message.failed and ",
        "",
    ),
]


def put_fault(monkeypatch, function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__name__} has changed: update this fault"
    scope = {}
    exec(source.replace(old, new), function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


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


@pytest.mark.parametrize("scenario", {fault[1]: None for fault in FAULTS})
def test_without_the_fault_nothing_is_found(scenario):
    assert verify(scenarios=[scenario]).ok


def test_every_invariant_has_a_fault():
    assert {fault[0] for fault in FAULTS} == set(INVARIANTS)


def test_a_counterexample_is_a_shortest_one_and_shows_its_events(monkeypatch):
    put_fault(monkeypatch, _queues.take_unsent, "return queues.messages", "return []")
    (found,) = verify(scenarios=[QUEUES]).violations
    assert [type(move).__name__ for move, _ in found.moves] == ["Prompt", "Steer", "Stop"]
    assert str(found).endswith("turn_end queue agent_end")
