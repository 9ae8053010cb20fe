"""Checks a list of events, or a live agent, against the invariants."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rho_fsm.base.text import plain
from rho_fsm.core import Setup, State, Step, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.events import Event
from rho_fsm.formats.codec import from_json
from rho_fsm.messages import ToolCall
from rho_fsm.runtime import Agent, Instrument, SessionView
from rho_fsm.runtime.driving.copies import copy_event
from rho_fsm.stepper import Action, Start, Stepper, Tell
from rho_fsm.tools import Tool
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
def monitored(agent: Agent[Any] | Stepper, entries: Sequence[Entry] = ()) -> Iterator[list[Event]]:
    """Check an idle agent against all the invariants during the block, and collect its events.

    The first violation is raised at the block's end, when the agent must be idle again. For a
    stepper, give the `entries` that it was opened with.
    """
    if isinstance(agent, Stepper):
        watch = _MonitorInstrument(agent.state.setup, entries, list)
        remove = _watch_stepper(agent, watch, list(entries))
    else:
        watch = _MonitorInstrument(agent.setup, agent.entries, lambda: agent.ruled_tools)
        remove = agent.instrument(watch)
    try:
        yield watch.events
    finally:
        remove()
        if watch.violations:
            raise watch.violations[0]
    watch.monitor.finish()


def _watch_stepper(
    stepper: Stepper, watch: "_MonitorInstrument", log: list[Entry]
) -> Callable[[], object]:
    unwatched = stepper.next

    def next_action() -> Action | None:
        match action := unwatched():
            case Tell(input=input, step=step):
                watch.see(log, input, step)
                log.extend(step.entries)
            case Start(effect):
                watch.starting(effect)
        return action

    vars(stepper)["next"] = next_action
    return lambda: vars(stepper).pop("next")


class _MonitorInstrument(Instrument):
    def __init__(
        self, setup: Setup, entries: Sequence[Entry], tools: Callable[[], Sequence[Tool]]
    ) -> None:
        self._tools, self.monitor = tools if setup.rules else list, Monitor.of(setup)
        self.monitor.adopt(entries, self._received)
        self.events: list[Event] = []
        self.violations: list[Exception] = []

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        self.see(session.log, input, step)

    def see(self, log: Sequence[Entry], input: inputs.Input, step: Step) -> None:
        self.events += map(copy_event, step.events)
        with self._collecting():
            if isinstance(input, inputs.Load):
                self.monitor.adopt(list(log), self._received)
            self.monitor.see(input, step)

    def starting(self, effect: effects.Effect) -> None:
        with self._collecting():
            self.monitor.starts(effect)

    def _received(self, call: ToolCall) -> dict[str, Any]:
        """A session from before the rules may have only the arguments that the model wrote."""
        for tool in self._tools():
            if tool.spec.name == call.name:
                with contextlib.suppress(Exception):  # It may no longer take such arguments.
                    return dict(plain(tool.received(plain(call.arguments))))
        return call.arguments

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        """Keep an error for later, because the driver only logs what an instrument raises."""
        try:
            yield
        except Exception as error:
            self.violations.append(error)
