"""One session of an ordeal: a series of runs, which may be spread over several processes."""

import asyncio
import contextlib
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from attrs import define, field

from rho_fsm import core
from rho_fsm.core import State, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError, SessionError
from rho_fsm.events import Event
from rho_fsm.rules.rule import Label
from rho_fsm.runtime import Agent, Result, RunError
from rho_fsm.testing._knowledge import Knowledge
from rho_fsm.testing._model import Part
from rho_fsm.testing._story import Narrator
from rho_fsm.testing._user import User
from rho_fsm.verify import expect

_A_WEEK = 7 * 24 * 3600

_Run = Coroutine[Any, Any, Result[Any]]


@define(eq=False, kw_only=True)
class Session:
    number: int
    labels: Mapping[str, Label]
    prompt: str
    part: Part
    knowledge: Knowledge
    user: User
    narrator: Narrator
    is_scripted: bool
    resumes: bool
    may_crash: bool
    most_runs: int

    events: list[Event] = field(factory=list)
    entries: Sequence[Entry] = ()  # As the last process left them.
    result: Result[Any] | None = None
    finished: bool = False  # Nothing is left to do.
    cut_short: bool = False  # The last run did not complete, and may be resumed.
    _runs: int = 0
    _run: "asyncio.Task[Result[Any]] | None" = None
    _must_be_refused: bool = False  # The run under way begins with a bad approval.

    async def carry_on(self, agent: Agent[Any]) -> None:
        """Run until nothing is left to do, or until it is for another process to go on."""

        def on_event(session_id: str, event: Event) -> None:
            self.events.append(event)
            self.narrator.on_event(event)
            self.user.on_event(event, agent, self._run)

        agent.subscribe(on_event)
        self.finished = False
        while self._runs < self.most_runs and (run := self._next_run(agent)):
            await self._await_run(run, agent)
            if agent.pending and self.may_crash:
                break
        else:
            self.finished = True
        await agent.aclose()

    def _next_run(self, agent: Agent[Any]) -> _Run | None:
        self._must_be_refused = False
        if not self._runs:
            return agent.run(self.prompt)
        is_for_one_run = self.is_scripted and not self.may_crash
        if is_for_one_run and not any(
            call.needs == "result" or call.roles for call in agent.pending
        ):
            return None
        if agent.pending:
            if (answered := self.user.answers_for_resume(agent)) is None:
                return agent.run(self.prompt)
            answers, self._must_be_refused = answered
            return agent.resume(answers)
        if late := self.user.late_results(agent):
            return agent.resume(late)
        if self.cut_short and self.resumes and _can_resume(agent):
            self.narrator.tell("The run is resumed.")
            return agent.resume()
        more_to_say = self.part.has_more and (not self.is_scripted or self.cut_short)
        needs_prompt = self.cut_short and not (self.resumes and agent.entries)
        return agent.run(self.prompt) if more_to_say or needs_prompt else None

    async def _await_run(self, run: _Run, agent: Agent[Any]) -> None:
        self._runs += 1
        self.result, waiting = None, agent.pending
        task = self._run = asyncio.create_task(run)
        await asyncio.wait([task], timeout=_A_WEEK)
        expect(task.done(), "always-ends", "the run to end within a week of virtual time")
        self.user.cancel_timers()
        agent.stop()  # A message from the user may have begun a run after the cancelled one.
        with contextlib.suppress(SessionError):
            await agent.wait()
        was_refused = False
        try:
            self.result = None if task.cancelled() else task.result()
        except RunError as error:
            self.result = error.result
        except SessionError:
            if not self.may_crash:
                raise
        except RefusedError:
            was_refused = True
            # Another session may have let a deadline pass since the answer was chosen.
            if not self._must_be_refused and agent.pending == waiting:
                raise
        is_taken = self.user.wrongly_taken or (self._must_be_refused and not was_refused)
        expect(not is_taken, "approval-first", "a wrong role or a late approval to be refused")
        reason = self.result.reason if self.result else "stopped"
        # A run that fails without an injected fault would fail again on every resume.
        fails_again = reason == "error" and not self.part.has_more and self.cut_short
        # A paused run is resumed even if its calls expire, so that the model is told.
        self.cut_short = reason in ("stopped", "error", "paused") and not fails_again


def _can_resume(agent: Agent[Any]) -> bool:
    state = State(agent.setup, agent.adapters.outline_of(agent.entries, agent.setup))
    return core.refusal(state, inputs.Resume()) is None
