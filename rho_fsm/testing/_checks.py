"""Holding a list of events, or a live agent, against the invariants."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from rho_fsm.codec import from_json
from rho_fsm.core import State, Step, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.events import Event
from rho_fsm.runtime import Agent
from rho_fsm.verify import EventMonitor, Monitor, Violation


def assert_valid(events: Iterable[Event | dict[str, Any]], *, partial: bool = False) -> None:
    """Raise `Violation` unless one session's events, or their JSON, are in a legal order.

    With `partial` they may end inside a run.
    """
    monitor = EventMonitor()
    for index, given in enumerate(events):
        event = from_json(given) if isinstance(given, dict) else given
        if not isinstance(event, Event):
            raise TypeError(f"item {index} is a {type(event).__name__}, not an event")
        try:
            monitor.see(event)
        except Violation as violation:
            violation.add_note(f"at index {index}: {event}")
            raise
    if not partial:
        monitor.finish()


@contextlib.contextmanager
def monitored(agent: Agent[Any]) -> Iterator[list[Event]]:
    """Hold an idle agent against all sixteen invariants for the block, and collect its events.

    The first violation is raised at the block's end, when the agent must be idle again.
    """
    driver = agent._driver
    monitor = Monitor.of(driver.state.setup, agent.entries)
    events: list[Event] = []
    violations: list[Exception] = []

    def observe(before: State, input: inputs.Input, step: Step, now: float) -> None:
        events.extend(step.events)
        if isinstance(input, inputs.Load):
            log: list[Entry] = agent.entries
            monitor.log = tuple(log)
        with _collecting(violations):
            monitor.see(input, step)

    def starts(effect: effects.Effect) -> None:
        with _collecting(violations):
            monitor.starts(effect)

    driver.observers += (observe,)
    driver.tasks.watchers.append(starts)
    try:
        yield events
    finally:
        driver.observers = tuple(each for each in driver.observers if each is not observe)
        driver.tasks.watchers.remove(starts)
        if violations:
            raise violations[0]
    monitor.finish()


@contextlib.contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    """The driver would log what an observer raises, and go on."""
    try:
        yield
    except Exception as error:
        errors.append(error)
