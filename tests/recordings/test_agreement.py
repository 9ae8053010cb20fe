"""For random runs, the live agent, its session and its trace tell one story."""

import asyncio
import random
from contextlib import suppress
from datetime import timedelta

import attrs
import pytest
from attrs import evolve

from rho_fsm import (
    Agent,
    Approve,
    Deny,
    RunError,
    ToolError,
    ToolOutput,
    core,
    external_tool,
    rules,
    to_json,
    tool,
)
from rho_fsm.base import times
from rho_fsm.entries import CompactionEntry
from rho_fsm.formats import records
from rho_fsm.recordings.calls import End, Prompt, Start
from rho_fsm.recordings.fold import folds
from rho_fsm.recordings.replay import Replay, setting_of
from rho_fsm.recordings.sources import read_recording
from rho_fsm.rules.views import rule_states
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call
from tests.recordings.rig import lines

HOUR = timedelta(hours=1)
SHIP = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}


@attrs.frozen
class Order:
    order: int
    cents: int


order = rules.latest("look", same="order", since="edit")
caller = rules.label("me")
refunds = rules.history("refund", same="order")
FORMS = [
    rules.requires("refund", after="look", same="order"),
    rules.requires("ship", after="look", since="edit", within=HOUR),
    rules.never("ship", after="refund", same="order", unless=lambda order: order == 2),
    rules.never("edit", after_reading="look", same="order", otherwise="ask"),
    rules.at_most(1, "refund", same="order", otherwise=rules.ask("lead")),
    rules.at_most(2, ["edit", "ship"], scope="prompt"),
    rules.at_most(70, "refund", of="cents", within=HOUR, otherwise="ask"),
    rules.at_most(lambda o=order: o.cents, "refund", of=lambda cents: cents + 1, same="order"),
    rules.must("edit", after="refund", same="order"),
    rules.only_if("refund", lambda cents, o=order: cents <= o.cents, otherwise="ask"),
    rules.only_if("ship", lambda past=refunds: sum(c.arguments["cents"] for c in past) < 40),
    rules.only_if("edit", lambda order, me=caller, said=rules.SAID: order <= len(said)),
]
SHARED = [
    rules.at_most(1, "refund", same="order", scope="shared", otherwise="ask"),
    rules.at_most(60, "refund", of="cents", same=caller, within=HOUR, scope="shared"),
    rules.requires("ship", after="look", since="edit", same="order", scope="shared"),
    rules.never("edit", after="refund", same="order", scope="shared"),
]


class Run:
    """Random calls by an agent and its sub-agents, and random answers by its host."""

    def __init__(self, seed, enforced, shared=(), **settings):
        self.random, self.settings = random.Random(seed), {"labels": {"me": "c7"}} | settings
        self.rules = shared or self.random.sample(FORMS, self.random.randint(1, 5))
        self.enforced = self.rules if enforced else []
        self.ran, self.events, self.session = [], [], MemoryStore()
        self.agent = self._agent()
        for _ in range(self.random.randint(1, 3)):
            self._resolve_some()
            self._drive(lambda: self.agent.run_sync("Go."))
            while self.agent.pending:
                self._drive(lambda: self.agent.resume_sync(self._answer(self.agent.pending[0])))

    def _agent(self):
        inner = self._child("helper", [self._child("inner", [])])
        ship = external_tool("ship", "Ship.", SHIP, needs_approval=self.random.random() < 0.2)
        provider = self._model(["look", "look", "refund", "refund", "edit", "ship", "helper"])
        tools, settings = [*self._tools(), ship, inner], self.settings
        agent = Agent(
            "m",
            provider=provider,
            tools=tools,
            session=self.session,
            rules=self.enforced,
            **settings,
        )
        agent.subscribe(self._note)
        return agent

    def _note(self, _, event):
        self.events.append(to_json(event) | {"session_id": "s", "time": times.now() / 1000})

    def _child(self, name, others):
        provider = self._model(["look", "refund", "edit", *(each.name for each in others)])
        child = Agent("m", provider=provider, tools=[*self._tools(), *others])
        return child.as_tool(name, "Help.", nested=self.random.random() < 0.5)

    def _tools(self):
        async def act(name, order, how, turns):
            self.ran.append((name, order, how))
            for _ in range(turns):
                await asyncio.sleep(0)
            if how == "fail":
                raise ToolError("no")
            if how == "raise":
                raise ConnectionError

        async def look(order: int, how: str = "", turns: int = 0) -> Order:
            await act("look", order, how, turns)
            return Order(order, 30 * order)

        async def refund(order: int, cents: int = 10, how: str = "", turns: int = 0) -> str:
            await act("refund", order, how, turns)
            return "Paid."

        async def edit(order: int, how: str = "", turns: int = 0) -> str:
            await act("edit", order, how, turns)
            return "Edited."

        return [tool(look), tool(refund), tool(edit, idempotent=self.random.random() < 0.5)]

    def _model(self, names):
        def one(choose=self.random.choice):
            name, order = choose(names), choose([1, 2, "1"])
            if name in ("helper", "inner", "ship"):
                return call(name, order=order) if name == "ship" else call(name, task="Go.")
            more = choose([{}, {"cents": 25}, {"cents": "50"}]) if name == "refund" else {}
            how = choose(["", "", "", "", "fail", "raise"])
            return call(name, order=order, how=how, turns=choose([0, 0, 9]), **more)

        script = [[one() for _ in range(self.random.randint(0, 3))] or "Done." for _ in range(8)]
        return ScriptedProvider(script, default="Done.")

    def _answer(self, pending):
        if pending.needs == "result":
            return {pending.id: ToolOutput("Shipped.", is_error=self.random.random() < 0.2)}
        role, edit = next(iter(pending.roles), None), pending.arguments | {"order": 2}
        answers = [Approve(by="ann", role=role), Approve(edit, role=role), Deny()]
        return {pending.id: self.random.choice(answers)}

    def _resolve_some(self):
        for each in self.agent.unresolved:
            if self.random.random() < 0.6:
                self.agent.resolve(each.id, happened=self.random.random() < 0.5)

    def _drive(self, run):
        with suppress(RunError):
            run()

    def crash(self):
        """Cut the session after one of the agent's own starts, and the trace there, and resume."""
        log = list(self.session.load())
        starts = [(at, records.record_in(entry)) for at, entry in enumerate(log)]
        starts = [(at, each) for at, each in starts if isinstance(each, records.ToolStart)]
        # Only in a batch of one call is it sure which events were told by then.
        alone = {m.calls[0].id for m in _replies(log) if len(m.calls) == 1}
        if not (starts := [(at, each) for at, each in starts if each.call_id in alone]):
            return self
        call_id = self.random.choice(starts)[1].call_id
        at = next(at for at, each in starts if each.call_id == call_id)
        kinds = "tool_execution_start", "tool_result_request"
        told = [e["type"] in kinds and e["id"] == call_id for e in self.events].index(True)
        self.session, self.events = MemoryStore(log[: at + 1]), self.events[: told + 1]
        self.ran, self.agent = None, self._agent()
        self._drive(self.agent.resume_sync)
        while self.agent.pending:
            self._drive(lambda: self.agent.resume_sync(self._answer(self.agent.pending[0])))
        return self

    @property
    def trace(self):
        return lines(*self.events)


def _replies(log):
    return [e.message for e in log if e.type == "message" and e.message.role == "assistant"]


def calls_in(fold):
    ran = [step.call for step in fold.steps if isinstance(step, Start) and step.call.ran]
    return {
        each.id: (each.name, each.arguments, each.outcome, each.cause, each.approvals, each.result)
        for each in ran
    }


def refusals_in(fold):
    ended = [step.call for step in fold.steps if isinstance(step, End) and not step.call.ran]
    return {each.id: (each.cause, each.objections) for each in ended}


def states_after(fold, run):
    replay = Replay(setting_of(run.rules, run.agent.ruled_tools, {"me": "c7"}), {})
    for step in fold.steps:
        if isinstance(step, Prompt):
            replay.prompted(step.text)
        elif isinstance(step, Start) and step.call.ran:
            replay.start(replay.attempt(step.call, step.call.id, step.time))
        elif isinstance(step, End):
            replay.end(step.call.id, replay.ending(step.call, step.outcome))
    return rule_states(replay.book, replay.memory, times.now())


def states_in_one_step(fold, run):
    """As an audit counts calls: each where it started, by what became of it in the end."""
    replay = Replay(setting_of(run.rules, run.agent.ruled_tools, {"me": "c7"}), {})
    for step in fold.steps:
        if isinstance(step, Prompt):
            replay.prompted(step.text)
        elif isinstance(step, Start) and step.call.ran:
            attempt = replay.attempt(step.call, step.call.id, step.time)
            ending = replay.ending(step.call, step.call.outcome)
            touches = replay.book.touches(attempt)
            replay.memory = replay.book.passed(replay.memory, attempt, ending, touches)
    return rule_states(replay.book, replay.memory, times.now())


def check(seed, enforced):
    run = Run(seed, enforced)
    run = run.crash() if seed % 3 == 0 else run
    (session,), (trace,) = (list(folds(read_recording(each))) for each in (run.session, run.trace))
    calls = calls_in(session)
    assert calls == calls_in(trace)
    assert refusals_in(session) == refusals_in(trace)
    unknown = {call_id for call_id, facts in calls.items() if facts[2] == "unknown"}
    assert unknown == {each.id for each in run.agent.unresolved}
    if run.ran is not None:
        acted = [(n, a["order"], a["how"]) for n, a, *_ in calls.values() if "how" in a]
        assert sorted(acted) == sorted(run.ran)
    given = {"tools": run.agent.ruled_tools, "labels": {"me": "c7"}}
    found = [rules.audit(run.rules, each, **given) for each in (run.session, run.trace)]
    if enforced:
        assert states_after(session, run) == states_after(trace, run) == run.agent.rule_states
        assert states_in_one_step(session, run) == run.agent.rule_states
        assert found == [[], []]
    else:
        told = [[(b.call_id, b.rule, b.kind, b.certain) for b in each] for each in found]
        assert told[0] == told[1]
    return found[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_run_that_enforced_its_rules_reads_alike_everywhere_and_audits_clean(seed):
    check(seed, enforced=True)


@pytest.mark.parametrize("seed", range(6))
def test_an_outline_that_is_carried_on_from_any_entry_is_the_outline_of_the_whole_log(seed):
    run = Run(seed, enforced=True)
    log = [*run.session.load()]
    said = [entry for entry in log if entry.type == "message"]
    log.append(CompactionEntry("summary", log[-1].id, 0, "So far.", said[-1].id, 0))
    log.append(evolve(said[0], id="later", parent_id="summary"))
    log.append(evolve(said[0], id="branch", parent_id=said[1].id))
    log.append(evolve(said[0], id="0000ffff", parent_id="branch"))
    outlines = [core.outline_of(log[:count], run.rules) for count in range(len(log) + 1)]
    for count, known in enumerate(outlines):
        for end in {min(count + more, len(log)) for more in (0, 1, 7)}:
            assert core.outline_of(log[:end], run.rules, known=(count, known)) == outlines[end]


def test_without_rules_a_session_and_its_trace_have_the_same_breaches_of_every_kind():
    kinds = {each.kind for seed in range(12) for each in check(seed, enforced=False)}
    assert kinds == {"forbidden", "unchecked", "owed"}


@pytest.mark.parametrize("seed", range(3))
def test_sessions_that_shared_a_ledger_audit_clean_together(seed, tmp_path):
    def sessions(enforced):
        settings = {"ledger": tmp_path / "ledger"} if enforced else {}
        runs = [
            Run(seed * 10 + n, enforced, SHARED, labels={"me": f"c{n % 2}"}, **settings)
            for n in range(4)
        ]
        return [run.session for run in reversed(runs)], runs[0].agent.ruled_tools

    assert rules.audit(SHARED, *sessions(enforced=True)) == []
    assert rules.audit(SHARED, *sessions(enforced=False))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 300, 50))
def test_many_more_runs(first):
    for seed in range(first, first + 50):
        check(seed, enforced=seed % 4 > 0)
