"""Infers a trace's phases from its events, by what each phase of the chart declares."""

from rho_fsm import events
from rho_fsm.core import EMITTED_IN, Emitted
from rho_fsm.entries import NoticeEntry
from rho_fsm.messages import AssistantMessage
from rho_fsm.recordings.record import is_recovery

_PHASE_OF = {kind: phase for phase, kinds in EMITTED_IN.items() for kind in kinds}


class PhaseFollower:
    """Infers the phases of one session from its events. `phase` is the phase after the last event.

    Every phase but `idle` emits an event before it is left. The chart returns to `idle` without an
    event after `agent_end`, and after a compaction outside a run.
    """

    def __init__(self) -> None:
        self.phase = "idle"
        self._in_run = self._recovering = False

    def see(self, event: events.Event | None) -> tuple[str, list[tuple[str, str]]]:
        """Return the phase that emitted `event`, and the transitions that the event implies."""
        if event is None:
            return self.phase, []
        emitted_in = _PHASE_OF.get(self.kind_of(event), self.phase)
        moves = self._move(emitted_in)
        if isinstance(event, events.AgentStart | events.AgentEnd):
            self._in_run = isinstance(event, events.AgentStart)
        if not self._in_run and isinstance(
            event, events.AgentEnd | events.Compaction | events.CompactionSkipped
        ):
            moves += self._move("idle")
        return emitted_in, moves

    def _move(self, target: str) -> list[tuple[str, str]]:
        source, self.phase = self.phase, target
        return [] if source == target else [(source, target)]

    def kind_of(self, event: events.Event) -> Emitted:
        if not isinstance(event, events.MessageStart | events.MessageEnd):
            return type(event), None
        if isinstance(event.entry, NoticeEntry):
            return type(event), "notice"
        if not isinstance(message := event.entry.message, AssistantMessage):
            return type(event), "user" if message.role == "user" else "result"
        if isinstance(event, events.MessageStart):
            self._recovering = is_recovery(message)
        elif message.failed:
            return type(event), "failed reply"
        return type(event), "recovered reply" if self._recovering else "reply"
