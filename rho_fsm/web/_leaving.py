"""What becomes of a run when its pages leave.

A stop button and a reload both just close the connection. They differ only in that, after a reload,
a page loads the thread again. So the reply that is streaming gets a grace period, but nothing new
starts: the run is stopped before its next calls or its next request to the model.

The stop is stored like any other, so nothing waits in memory and a shutdown loses nothing. After it
comes a record of when the grace period ends. A page that has come by then, to any process, takes
the run up on a new branch, which leaves out the stop.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from rho_fsm.core import State, Step, effects, inputs
from rho_fsm.entries import CustomEntry, Entry, MessageEntry
from rho_fsm.messages import AssistantMessage, ToolResultMessage
from rho_fsm.runtime import Agent
from rho_fsm.runtime._instrument import Instrument, SessionView
from rho_fsm.web._kept import carried_over
from rho_fsm.web._receipts import chained, is_receipt, new_record

GRACE_SECONDS = 5.0  # Enough for a reload. A person who stops and then reloads should take longer.

_LEFT, _RETURNED = "rho.web_left", "rho.web_returned"


class Audience(Instrument):
    """The pages that watch one run, each as a future that is resolved when it leaves.

    Other requests may call `join` and `give_way` from any thread.
    """

    def __init__(self, agent: Agent[object], left: "asyncio.Future[None]") -> None:
        self._agent, self._first, self._pages = agent, left, frozenset([left])
        self._grace_ends = math.inf
        self._is_stopping = self.has_stopped_it = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        remove, timer = self._agent.instrument(self), asyncio.create_task(self._keep_time())
        try:
            yield
        finally:
            timer.cancel()
            remove()

    def join(self, left: "asyncio.Future[None]", came: float) -> None:
        if came < self._grace_ends:
            self._pages = frozenset([left, *(page for page in self._pages if not page.done())])

    def give_way(self) -> None:
        """Another request needs the thread, which ends any grace period."""
        if self._has_left:
            self._grace_ends = 0

    def record(self, parent_id: str) -> Entry:
        ends = min(self._grace_ends, time.time() + GRACE_SECONDS)
        return new_record(parent_id, _LEFT, {"graceEnds": ends})

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        # A step's effects have yet to start, so a stop from here comes before them.
        self._is_stopping = step.state.run.stop is not None
        asks = any(isinstance(each, effects.CallModel | effects.Summarize) for each in step.effects)
        if asks or isinstance(input, inputs.ModelReplied):
            self._stop_if_left()

    async def _keep_time(self) -> None:
        await asyncio.wait([self._first])
        while True:
            ends = min(self._grace_ends, time.time() + GRACE_SECONDS)
            self._grace_ends = ends if self._has_left else math.inf
            if time.time() >= self._grace_ends and self._agent.phase != "tools_running":
                self._stop_if_left()
            await asyncio.sleep(0.05)

    @property
    def _has_left(self) -> bool:
        return all(page.done() for page in self._pages)

    def _stop_if_left(self) -> None:
        agent = self._agent
        if agent.phase == "idle" or self.has_stopped_it or not self._has_left:
            return
        if all(state.may_end for states in agent.rule_states.values() for state in states):
            self.has_stopped_it = not self._is_stopping  # No page may undo the host's own stop.
            agent.stop()


def before_the_stop(log: Sequence[Entry]) -> Sequence[Entry]:
    """Return the log without the aborted reply or the cancelled calls that it may end with."""
    end = len(log)
    for at in reversed(range(len(log))):
        if isinstance(entry := log[at], MessageEntry):
            match entry.message:
                case AssistantMessage(stop_reason="aborted") | ToolResultMessage(cause="cancelled"):
                    end = at
                case ToolResultMessage(cause="invalid"):  # It may follow one that was cancelled.
                    pass
                case _:
                    break
        elif is_receipt(entry):
            break
        if at and entry.parent_id != log[at - 1].id:  # What comes before is another branch's.
            break
    return log[:end]


def taking_up(log: Sequence[Entry], came: float) -> list[Entry]:
    """Return the entries that undo a stop, if a page that came at this time may undo it."""
    match log[-1] if log else None:
        case CustomEntry(custom_type=kind, data={"graceEnds": ends}) if (
            kind == _LEFT and came < ends
        ):
            kept = before_the_stop(log)
            start = new_record(kept[-1].id, _RETURNED, {})
            return [start, *chained(start.id, carried_over([*log[len(kept) :]]))]
    return []
