"""Maps events to the phases that emit them, for the diagram and for inferring a trace's phases.

Tests check this table against the state chart that the core runs.
"""

from rho_fsm import events
from rho_fsm.entries import NoticeEntry
from rho_fsm.messages import AssistantMessage
from rho_fsm.recordings.record import is_recovery

# Message events occur in several phases, so each of those is given with the kind of its message.
_EMITTED = {
    "idle": ("agent_start",),
    "turn_start": ("turn_start", "message_start user", "message_end user"),
    "streaming": ("message_start reply", "message_update", "tool_call_update", "message_end reply"),
    "compacting": ("compaction_start", "compaction", "compaction_skipped"),
    "retrying": ("retry",),
    "tools_running": (
        "tool_approval_request",
        "tool_result_request",
        "tool_execution_start",
        "tool_execution_update",
        "tool_execution_end",
        "message_start toolResult",
        "message_end toolResult",
        "message_start recovered_reply",
        "message_end recovered_reply",
    ),
    "turn_end": ("error", "message_end failed_reply", "turn_end"),
    "ended": ("agent_end",),
}
ANY_PHASE = ("queue", "model_change")  # And the two message events of a notice.

EVENTS = {
    phase: tuple(dict.fromkeys(kind.split()[0] for kind in kinds))
    for phase, kinds in _EMITTED.items()
}
_PHASE_OF = {kind: phase for phase, kinds in _EMITTED.items() for kind in kinds}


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
        emitted_in = _PHASE_OF.get(self._kind(event), self.phase)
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

    def _kind(self, event: events.Event) -> str:
        if not isinstance(event, events.MessageStart | events.MessageEnd):
            return event.type
        if isinstance(event.entry, NoticeEntry):
            return f"{event.type} notice"
        if not isinstance(message := event.entry.message, AssistantMessage):
            return f"{event.type} {message.role}"
        if isinstance(event, events.MessageStart):
            self._recovering = is_recovery(message)
        elif message.failed:
            return "message_end failed_reply"
        return f"{event.type} {'recovered_reply' if self._recovering else 'reply'}"
