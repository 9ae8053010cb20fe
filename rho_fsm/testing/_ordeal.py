"""Putting a user's own agent through provider faults and ill-timed commands."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

from attrs import frozen
from hypothesis import strategies as st

from rho_fsm.errors import RefusedError
from rho_fsm.events import Event
from rho_fsm.model import Delta, Provider, ProviderError, Reply, Request
from rho_fsm.runtime import Agent, Result, RunError
from rho_fsm.testing._checks import monitored
from rho_fsm.testing._scripted import Line, ScriptedProvider
from rho_fsm.testing._virtual_time import run_on_virtual_time
from rho_fsm.verify import check_context, expect

Fault: TypeAlias = Literal["cut", "stall", "rate_limit", "overflow", "quota", "fatal"]
Action: TypeAlias = Literal["stop", "stop_after_turn", "steer", "follow_up", "notify", "cancel"]

_A_WEEK = 7 * 24 * 3600


@frozen
class Outcome:
    result: Result[Any] | None  # None if the ordeal cancelled the run's task.
    events: list[Event]


@frozen
class Ordeal:
    """What goes wrong, and when."""

    # For each model request in turn: None, or a fault and how many deltas come before it.
    faults: Sequence[tuple[Fault, int] | None] = ()
    # What the user does at the event of that index: from a subscriber, or that many seconds later.
    actions: Sequence[tuple[int, Action, float | None]] = ()
    approve: bool = True

    def run(
        self,
        make_agent: Callable[[Provider], Agent[Any]],
        script: Sequence[Line],
        prompt: str = "Go",
    ) -> Outcome:
        """Run `make_agent(provider)` on virtual time. The model follows `script`, bar the faults.

        Raises `Violation` if an invariant breaks, the run hangs, or a task is left behind.
        """
        return run_on_virtual_time(self._run(make_agent, script, prompt))

    async def _run(
        self, make_agent: Callable[[Provider], Agent[Any]], script: Sequence[Line], prompt: str
    ) -> Outcome:
        provider = _Unreliable(script, self.faults)
        agent, loop = make_agent(provider), asyncio.get_running_loop()
        timers: list[asyncio.Handle] = []
        seen = 0

        def interfere(session_id: str, event: Event) -> None:
            nonlocal seen
            for _, action, delay in (each for each in self.actions if each[0] == seen):
                if delay is None:
                    _act(action, agent, run)
                else:
                    timers.append(loop.call_later(delay, _act, action, agent, run))
            seen += 1
            if event.type == "tool_approval_request":
                with contextlib.suppress(RefusedError):  # The agent has its own approver.
                    (agent.approve if self.approve else agent.deny)(event.id)

        with monitored(agent) as events:
            agent.subscribe(interfere)
            run = asyncio.create_task(agent.run(prompt))
            await asyncio.wait([run], timeout=_A_WEEK)
            expect(run.done(), "always-ends", "the run to end within a week of virtual time")
            for timer in timers:
                timer.cancel()
            await agent.aclose()
        for request in provider.requests:  # As `transform_context` left them.
            check_context(request.messages)
        await asyncio.sleep(1)
        left = asyncio.all_tasks() - {asyncio.current_task()}
        expect(not left, "always-ends", f"no task to outlive the run, but found {left}")
        try:
            return Outcome(None if run.cancelled() else run.result(), events)
        except RunError as error:
            return Outcome(error.result, events)


def _act(action: Action, agent: Agent[Any], run: "asyncio.Task[Any]") -> None:
    if action == "cancel":
        run.cancel()
    elif action in ("stop", "stop_after_turn"):
        agent.stop(after_turn=action == "stop_after_turn")
    else:
        getattr(agent, action)(f"A {action} from the ordeal.")


class _Unreliable:
    """A line of the script is used up only by an attempt that succeeds."""

    def __init__(self, script: Sequence[Line], faults: Sequence[tuple[Fault, int] | None]) -> None:
        self.requests: list[Request] = []
        self._lines, self._faults = list(script), list(faults)

    async def stream(self, request: Request) -> AsyncIterator[Delta | Reply]:
        self.requests.append(request)
        fault, after = (self._faults.pop(0) if self._faults else None) or (None, 0)
        scripted = bool(self._lines and request.session_id)  # A summary request has no session.
        async for item in ScriptedProvider([self._lines[0] if scripted else "Done."]).stream(
            request
        ):
            if fault and (after == 0 or isinstance(item, Reply)):
                await _strike(fault)
            if isinstance(item, Reply) and scripted:
                del self._lines[0]
            after -= 1
            yield item
            await asyncio.sleep(0.01)


async def _strike(fault: Fault) -> None:
    if fault == "stall":
        await asyncio.Event().wait()
    if fault == "rate_limit":
        raise ProviderError("too many requests", "transient", retry_after=7)
    raise ProviderError(f"injected: {fault}", "transient" if fault in ("cut", "stall") else fault)


def ordeals() -> st.SearchStrategy[Ordeal]:
    """Ordeals, which shrink toward one where nothing goes wrong."""
    fault = st.tuples(st.sampled_from(get_args(Fault)), st.integers(0, 3))
    delay = st.sampled_from([None, 0, 0.5])
    action = st.tuples(st.integers(0, 30), st.sampled_from(get_args(Action)), delay)
    return st.builds(
        Ordeal,
        st.lists(st.none() | fault, max_size=6),
        st.lists(action, max_size=4),
        st.sampled_from([True, False]),
    )
