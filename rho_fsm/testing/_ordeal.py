"""Tests a user's agent against an erratic model, faults, crashes and badly timed commands."""

import asyncio
import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import hypothesis
from attrs import field, frozen

from rho_fsm.base import threads
from rho_fsm.base.text import plain
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError
from rho_fsm.events import Event
from rho_fsm.ledger import Ledger
from rho_fsm.rules.rule import Label
from rho_fsm.runtime import Agent, Result
from rho_fsm.sessions import SessionStore
from rho_fsm.testing._arguments import Supplied
from rho_fsm.testing._checks import monitored
from rho_fsm.testing._clock import Clock
from rho_fsm.testing._knowledge import Knowledge
from rho_fsm.testing._members import Member
from rho_fsm.testing._model import (
    Fault,
    GeneratedPart,
    InjectedError,
    PlannedReply,
    ScriptedPart,
    UnreliableModel,
    check_arguments,
)
from rho_fsm.testing._process import Crash, Crashed, CrashSchedule, Process
from rho_fsm.testing._quiet import unlogged
from rho_fsm.testing._reach import Reach
from rho_fsm.testing._scripted import Line
from rho_fsm.testing._session import Session
from rho_fsm.testing._story import Narrator, Story
from rho_fsm.testing._user import Action, PlannedAnswer, Plans, User
from rho_fsm.testing._watch import Children, Findings, Watch
from rho_fsm.verify import check_context, expect

# No generated ordeal needs more, unless the agent's caps keep every run from making progress.
_MOST_RUNS = 40

# Whether it runs beside the session before it or once that has finished, its labels, and its
# replies. With None, its model wants the same as the first session's.
OtherSession: TypeAlias = tuple[
    Literal["after", "together"], Mapping[str, Label], Sequence[PlannedReply] | None
]


@frozen
class Outcome:
    result: Result[Any] | None  # The last run's result, or None if it was cancelled or never began.
    # The events of all runs. A run that crashed has no `agent_end`.
    events: list[Event] = field(repr=False)
    story: str = field(default="", repr=False)
    entries: Sequence[Entry] = field(default=(), repr=False)  # The session as it was left.
    others: Sequence["Outcome"] = field(default=(), repr=False)  # Of the sessions after the first.


@frozen(repr=False)
class Ordeal:
    """What goes wrong, and when. It is plain data, so its `repr` can go into an `@example`."""

    # For each model request in turn: None, or a fault and how many deltas come before it.
    faults: Sequence[tuple[Fault, int] | None] = ()
    # What the user does at the event with that index. With a delay of None it is done in the
    # subscriber, and otherwise that many seconds later.
    actions: Sequence[tuple[int, Action, float | None]] = ()
    # The answer to every call under a script. Without one, it applies once `answers` is used up.
    approve: bool = True
    # These three apply only without a script. A reply is an aim or a batch, or text if empty.
    replies: Sequence[PlannedReply] = field(default=(), kw_only=True)
    values: Supplied = field(factory=dict, kw_only=True, hash=False)
    answers: Sequence[PlannedAnswer] = field(default=(), kw_only=True)
    # The model requests during which the clock jumps, each with a number that selects how far.
    waits: Sequence[tuple[int, int]] = field(default=(), kw_only=True)
    # If this is not None, the factory is also given a session.
    crashes: Sequence[Crash] | None = field(default=None, kw_only=True)
    # Whether a run that was cut short is resumed. If not, it is followed by a new prompt.
    resumes: bool = field(default=True, kw_only=True)
    # If this is not None, the factory is also given a session and a ledger.
    others: Sequence[OtherSession] | None = field(default=None, kw_only=True, hash=False)
    # The first session's. If there are any, the factory is also given each session's labels.
    labels: Mapping[str, Label] = field(factory=dict, kw_only=True, hash=False)
    # Is told what the ordeal reached.
    _report: Callable[[Reach, "Ordeal"], None] | None = field(default=None, kw_only=True, eq=False)

    def run(
        self,
        make_agent: Callable[..., Agent[Any]],
        script: Sequence[Line] | None = None,
        prompt: str = "Go",
    ) -> Outcome:
        """Run the agent on virtual time. The model follows `script`, or else makes up its calls.

        The factory is called as `make_agent(provider)` or, under `ordeals(crashes=True)`, as
        `make_agent(provider, session)` for each process. `ordeals(sessions=...)` adds the keyword
        `ledger`, and `ordeals(labels=...)` the keyword `labels`. Raises `Violation` if an invariant
        breaks, a run hangs, or a task is left behind.
        """
        trial = Trial(self, make_agent, script, prompt)
        in_test = hypothesis.currently_in_test_context()
        try:
            outcome = trial.play()
        except Exception as error:
            if not in_test and not isinstance(error, ConfigError):
                error.add_note(str(trial.story))
            raise
        finally:
            if in_test:  # Hypothesis shows the note if the test fails, even at a later assertion.
                hypothesis.note(str(trial.story))
        if self._report and script is None:
            self._report(trial.reach, self)
        return outcome

    def __repr__(self) -> str:
        plain = attrs.asdict(Ordeal(), recurse=False)
        shown = [
            f"{name}={value!r}"
            for name, value in attrs.asdict(self, recurse=False).items()
            if value != plain[name] and (value != [] or plain[name] is None) and name != "_report"
        ]
        return f"Ordeal({', '.join(shown)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print every field, and each number on a line of its own."""
        printer.text(repr(self))


class Trial:
    """One execution of an ordeal: a series of processes, each with some sessions side by side.

    A process ends when it crashes, or when each of its sessions has finished or has been closed
    after a pause.
    """

    def __init__(
        self,
        ordeal: Ordeal,
        make_agent: Callable[..., Agent[Any]],
        script: Sequence[Line] | None,
        prompt: str,
        most_runs: int = _MOST_RUNS,
    ) -> None:
        self._most_runs = most_runs
        self.story, self._findings = Story(), Findings()
        self._ordeal, self._make_agent, self._script = ordeal, make_agent, script
        self._clock = Clock(self.story)
        self._model = UnreliableModel(ordeal.faults, ordeal.waits, self._clock)
        is_generated = script is None
        self._values = {n: plain(list(v)) for n, v in ordeal.values.items() if is_generated}
        self._plans = Plans(ordeal.actions, ordeal.answers if is_generated else (), ordeal.approve)
        self._ledger = None if ordeal.others is None else Ledger(":memory:")
        self._tools: list[str] = []
        self._rules: list[str] = []
        self._company: list[Knowledge] = []
        self._waves: list[list[Session]] = []
        for when, labels, replies in [("after", ordeal.labels, None), *(ordeal.others or ())]:
            self._waves += [[]] if when == "after" else []
            planned = ordeal.replies if replies is None else replies
            self._waves[-1].append(self._new_session(labels, planned, prompt))

    @property
    def reach(self) -> Reach:
        found = self._findings
        tools = Counter({name: int(name in found.tools) for name in self._tools})
        return Reach(1, tools, Counter({name: int(name in found.rules) for name in self._rules}))

    def play(self) -> Outcome:
        schedule = CrashSchedule(self._ordeal.crashes or ())
        with contextlib.ExitStack() as undoing:
            undoing.enter_context(self._clock.in_force())
            undoing.enter_context(unlogged(InjectedError))
            undoing.callback(threads.ON_THE_LOOP.reset, threads.ON_THE_LOOP.set(True))
            undoing.enter_context(self._ledger or contextlib.nullcontext())
            children = Children(self._model if self._script is None else None, undoing)
            for wave in self._waves:
                while wave := self._run_process(Process(schedule, self.story), wave, children):
                    self.story.tell(f"A new process opens the session{'s' * (len(wave) > 1)}.")
        for request in self._model.requests:  # Check the requests as `transform_context` left them.
            check_context(request.messages)
        first, *others = [
            Outcome(each.result, each.events, str(self.story), each.entries)
            for wave in self._waves
            for each in wave
        ]
        return attrs.evolve(first, others=others)

    def _new_session(
        self, labels: Mapping[str, Label], replies: Sequence[PlannedReply], prompt: str
    ) -> Session:
        ordeal, number = self._ordeal, len(self._company)
        self._company.append(knowledge := Knowledge(self._values, prompt, self._company))
        narrator = Narrator(self.story, f"session {number + 1}" if ordeal.others else "")
        if labels:
            narrator.tell(f"The session has the labels {dict(labels)}.")
        return Session(
            number=number,
            labels=labels,
            prompt=prompt,
            part=GeneratedPart(replies, knowledge, self._findings.foresight)
            if self._script is None
            else ScriptedPart(self._script),
            knowledge=knowledge,
            user=User(self._plans, self._values, self._clock, narrator),
            narrator=narrator,
            is_scripted=self._script is not None,
            resumes=ordeal.resumes,
            may_crash=ordeal.crashes is not None,
            most_runs=self._most_runs,
        )

    def _run_process(
        self, process: Process, sessions: list[Session], children: Children
    ) -> list[Session]:
        """Returns the sessions that another process must go on with."""
        stores = {each: process.open(each.number, each.entries) for each in sessions}

        async def main(monitoring: contextlib.ExitStack) -> None:
            self._clock.follow(asyncio.get_running_loop())
            agents = {each: self._new_agent(each, store) for each, store in stores.items()}
            for each, agent in agents.items():
                monitoring.enter_context(monitored(agent))
                agent.instrument(
                    Watch(
                        each.part, each.knowledge, self._findings, process, children, each.narrator
                    )
                )
            await asyncio.gather(*(each.carry_on(agent) for each, agent in agents.items()))
            await asyncio.sleep(1)
            left = asyncio.all_tasks() - {asyncio.current_task()}
            expect(not left, "always-ends", f"no task to outlive the run, but found {left}")
            for each, agent in agents.items():
                each.entries = agent.entries

        with contextlib.suppress(Crashed), contextlib.ExitStack() as monitoring:
            process.run(main(monitoring))
        if self._findings.errors:
            raise self._findings.errors[0]
        for each, store in stores.items() if self._gives_session else ():
            each.entries = store.load()
            each.cut_short |= process.crashed
        return [each for each in sessions if process.crashed or not each.finished]

    @property
    def _gives_session(self) -> bool:
        return self._ordeal.crashes is not None or self._ledger is not None

    def _new_agent(self, session: Session, store: SessionStore) -> Agent[Any]:
        arguments: dict[str, Any] = {"provider": self._model}
        arguments |= {"session": store} if self._gives_session else {}
        keywords: dict[str, Any] = {"ledger": self._ledger} if self._ledger else {}
        keywords |= {"labels": dict(session.labels)} if self._ordeal.labels else {}
        try:
            inspect.signature(self._make_agent).bind(*arguments.values(), **keywords)
        except TypeError:
            names = " and ".join(f"`{name}`" for name in keywords)
            by_name = f". It is given {names} by keyword, so its parameters' names must match"
            raise ConfigError(
                f"here the factory is make_agent({', '.join(arguments | keywords)}): "
                "crashes= adds the session, sessions= adds it and the ledger, labels= the labels"
                + (by_name if keywords else "")
            ) from None
        agent = self._make_agent(*arguments.values(), **keywords)
        if not isinstance(agent, Agent):
            raise ConfigError(f"make_agent must return an Agent, not {type(agent).__name__}")
        is_passed_on = {
            "session": not self._gives_session or agent.session_id == store.session_id,
            "ledger": not self._ledger or agent.ledger == self._ledger,
            "labels": session.labels.items() <= agent.adapters.labels.items(),
        }
        for name in (name for name, holds in is_passed_on.items() if not holds):
            raise ConfigError(f"make_agent must pass its {name} on: Agent(..., {name}={name})")
        if self._script is None and not self._tools:
            member = Member(agent._driver)
            check_arguments(member, self._values)
            self._tools = ["/".join(each.path) for each in member.all_tools()]
            self._rules = [rule.name for rule in member.all_rules()]
        return agent
