"""Stops a run whose client has left, at the first point where that leaves nothing half done."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rho_fsm.runtime import Agent


@contextmanager
def stopping_after(left: "asyncio.Future[None]", agent: Agent[object]) -> Iterator[None]:
    # A subscriber hears of a step before its effects start, so the stop comes before the next call.
    def stop_if_safe(*_: object) -> None:
        if watching and left.done() and _may_stop(agent):
            agent.stop()

    watching = True
    unsubscribe = agent.subscribe(stop_if_safe)
    left.add_done_callback(stop_if_safe)
    try:
        yield
    finally:
        watching = False  # The callback may be scheduled already, and the agent lent to another.
        unsubscribe()


def _may_stop(agent: Agent[object]) -> bool:
    if agent.phase in ("idle", "tools_running"):
        return False
    return all(state.may_end for states in agent.rule_states.values() for state in states)
