"""Tests a user's agent against an erratic model, faults, crashes and badly timed commands."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import attrs
import hypothesis
from attrs import field, frozen

from rho_fsm import core
from rho_fsm.core import State, Step, effects, inputs
from rho_fsm.errors import ConfigError, SessionError
from rho_fsm.events import Event
from rho_fsm.model import Provider
from rho_fsm.runtime import Agent, Instrument, Result, RunError, SessionView
from rho_fsm.sessions import SessionStore
from rho_fsm.testing._arguments import Supplied
from rho_fsm.testing._checks import monitored
from rho_fsm.testing._model import CallGenerator, Fault, PlannedCall, UnreliableModel
from rho_fsm.testing._process import Crash, Crashed, CrashSchedule, Process
from rho_fsm.testing._scripted import Line
from rho_fsm.testing._story import Story
from rho_fsm.testing._user import Action, PlannedAnswer, User
from rho_fsm.verify import check_context, expect

_A_WEEK = 7 * 24 * 3600
# No generated ordeal needs more, unless the agent's caps keep every run from making progress.
_MOST_RUNS = 40


@frozen
class Outcome:
    result: Result[Any] | None  # The last run's result, or None if it was cancelled or never began.
    # The events of all runs. A run that crashed has no `agent_end`.
    events: list[Event] = field(repr=False)
    story: str = field(default="", repr=False)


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
    # These three apply only without a script. A reply is a batch of calls, or text if empty.
    replies: Sequence[Sequence[PlannedCall]] = field(default=(), kw_only=True)
    values: Supplied = field(factory=dict, kw_only=True, hash=False)
    answers: Sequence[PlannedAnswer] = field(default=(), kw_only=True)
    # If this is not None, the factory is also given a session.
    crashes: Sequence[Crash] | None = field(default=None, kw_only=True)
    # Whether a run that was cut short is resumed. If not, it is followed by a new prompt.
    resumes: bool = field(default=True, kw_only=True)

    def run(
        self,
        make_agent: Callable[[Provider], Agent[Any]]
        | Callable[[Provider, SessionStore], Agent[Any]],
        script: Sequence[Line] | None = None,
        prompt: str = "Go",
    ) -> Outcome:
        """Run the agent on virtual time. The model follows `script`, or else makes up its calls.

        The factory is called as `make_agent(provider)` or, under `ordeals(crashes=True)`, as
        `make_agent(provider, session)` for each process. Raises `Violation` if an invariant
        breaks, a run hangs, or a task is left behind.
        """
        ordeal_run = _OrdealRun(self, make_agent, script, prompt)
        in_test = hypothesis.currently_in_test_context()
        try:
            return ordeal_run.play()
        except Exception as error:
            if not in_test and not isinstance(error, ConfigError):
                error.add_note(str(ordeal_run.story))
            raise
        finally:
            if in_test:  # Hypothesis shows the note if the test fails, even at a later assertion.
                hypothesis.note(str(ordeal_run.story))

    def __repr__(self) -> str:
        plain = attrs.asdict(Ordeal(), recurse=False)
        shown = [
            f"{name}={value!r}"
            for name, value in attrs.asdict(self, recurse=False).items()
            if value != plain[name] and (value != [] or name == "crashes")
        ]
        return f"Ordeal({', '.join(shown)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print every field, and each number on a line of its own."""
        printer.text(repr(self))


class _OrdealRun(Instrument):
    """One execution of an ordeal: a series of processes, each with a series of runs.

    A process ends when it crashes, when it is closed after a pause, or when nothing is left to do,
    which sets `_finished`. `_cut_short` is true if the last run did not complete and may be
    resumed.
    """

    def __init__(
        self,
        ordeal: Ordeal,
        make_agent: Callable[..., Agent[Any]],
        script: Sequence[Line] | None,
        prompt: str,
    ) -> None:
        self.story = Story()
        self._ordeal, self._make_agent, self._prompt = ordeal, make_agent, prompt
        self._generator = CallGenerator(ordeal.values) if script is None else None
        self._model = UnreliableModel(script or (), ordeal.faults)
        if self._generator:
            self._model.lines += map(self._generator.line, ordeal.replies)
            self._model.last_line = self._generator.last_line
        answers, values = (ordeal.answers, self._generator.values) if self._generator else ((), {})
        self._user = User(ordeal.actions, answers, ordeal.approve, values, self.story)
        self._events: list[Event] = []
        self._result: Result[Any] | None = None
        self._run: asyncio.Task[Result[Any]] | None = None
        self._ran: set[str] = set()  # The calls that must not run again, in any process.
        self._ran_again: list[str] = []
        self._runs = 0
        self._cut_short = self._finished = False

    def play(self) -> Outcome:
        schedule = CrashSchedule(self._ordeal.crashes or ())
        process = Process((), schedule, self.story)
        while True:
            with contextlib.suppress(Crashed), contextlib.ExitStack() as monitoring:
                process.run(self._process_main(process, monitoring))
            self._cut_short |= process.crashed
            expect(not self._ran_again, "at-most-once", f"{self._ran_again} not to run again")
            if self._finished and not process.crashed:
                break
            self.story.tell("A new process opens the session.")
            process = Process(process.store.load(), schedule, self.story)
        for request in self._model.requests:  # Check the requests as `transform_context` left them.
            check_context(request.messages)
        return Outcome(self._result, self._events, str(self.story))

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        self._toolset = step.state.setup.toolset

    def around(
        self, session: SessionView, effect: effects.Effect
    ) -> contextlib.AbstractContextManager[object]:
        """Check at-most-once across processes, since each monitor sees only its own process."""
        if isinstance(effect, effects.RunTool) and not effect.given:
            tool = self._toolset.find(effect.call.name)
            if effect.call.id in self._ran and tool and not tool.idempotent:
                self._ran_again.append(effect.call.name)
            self._ran.add(effect.call.id)
        return contextlib.nullcontext()

    async def _process_main(self, process: Process, monitoring: contextlib.ExitStack) -> None:
        agent = self._new_agent(process)
        monitoring.enter_context(monitored(agent))
        agent.instrument(process)
        agent.instrument(self)

        def on_event(session_id: str, event: Event) -> None:
            self._events.append(event)
            self.story.on_event(event)
            self._user.on_event(event, agent, self._run)

        agent.subscribe(on_event)
        self._finished = False
        while not self._finished:
            if self._runs < _MOST_RUNS and (run := self._next_run(agent)):
                await self._await_run(run, agent)
                if agent.pending and self._ordeal.crashes is not None:
                    break
            else:
                self._finished = True
        await agent.aclose()
        await asyncio.sleep(1)
        left = asyncio.all_tasks() - {asyncio.current_task()}
        expect(not left, "always-ends", f"no task to outlive the run, but found {left}")

    def _new_agent(self, process: Process) -> Agent[Any]:
        with_session = self._ordeal.crashes is not None
        arguments = (self._model, process.store) if with_session else (self._model,)
        try:
            inspect.signature(self._make_agent).bind(*arguments)
        except TypeError:
            raise ConfigError(
                "the factory is called as make_agent(provider) under ordeals(), and as "
                "make_agent(provider, session) under ordeals(crashes=True)"
            ) from None
        agent = self._make_agent(*arguments)
        if not isinstance(agent, Agent):
            raise ConfigError(f"make_agent must return an Agent, not {type(agent).__name__}")
        if with_session and agent.session_id != process.store.session_id:
            raise ConfigError("make_agent must pass its session on: Agent(..., session=session)")
        if self._generator:
            self._generator.agent = agent
            self._generator.check()
        return agent

    def _next_run(self, agent: Agent[Any]) -> Coroutine[Any, Any, Result[Any]] | None:
        if not self._runs:
            return agent.run(self._prompt)
        if not self._generator and self._ordeal.crashes is None:  # A script is for one run.
            waits_for_outside = any(call.needs == "result" for call in agent.pending)
            if not waits_for_outside:
                return None
        if agent.pending:
            answers = self._user.answers_for_resume(agent)
            return agent.run(self._prompt) if answers is None else agent.resume(answers)
        if self._cut_short and self._ordeal.resumes and _can_resume(agent):
            self.story.tell("The run is resumed.")
            return agent.resume()
        more_to_say = self._model.lines and (self._generator or self._cut_short)
        needs_prompt = self._cut_short and not (self._ordeal.resumes and agent.entries)
        return agent.run(self._prompt) if more_to_say or needs_prompt else None

    async def _await_run(self, run: Coroutine[Any, Any, Result[Any]], agent: Agent[Any]) -> None:
        self._runs += 1
        self._result = None
        task = self._run = asyncio.create_task(run)
        await asyncio.wait([task], timeout=_A_WEEK)
        expect(task.done(), "always-ends", "the run to end within a week of virtual time")
        self._user.cancel_timers()
        agent.stop()  # A message from the user may have begun a run after the cancelled one.
        with contextlib.suppress(SessionError):
            await agent.wait()
        try:
            self._result = None if task.cancelled() else task.result()
        except RunError as error:
            self._result = error.result
        except SessionError:
            if self._ordeal.crashes is None:
                raise
        reason = self._result.reason if self._result else "stopped"
        # A run that fails without an injected fault would fail again on every resume.
        fails_again = reason == "error" and not self._model.lines and self._cut_short
        self._cut_short = reason in ("stopped", "error") and not fails_again


def _can_resume(agent: Agent[Any]) -> bool:
    state = State(agent.setup, core.outline_of(agent.entries, agent.setup.rules))
    return core.refusal(state, inputs.Resume()) is None
