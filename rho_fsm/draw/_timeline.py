"""What the page shows of one session: each event's phase, and the spans between events."""

import json
from collections.abc import Hashable

from attrs import define

from rho_fsm import events
from rho_fsm._text import clip
from rho_fsm._traces.reader import Record
from rho_fsm._traces.summary import excerpt, signature, summary
from rho_fsm.draw._exchanges import is_recovery
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage

_DETAIL_CHARS = 100_000
_LATEST = 1e12  # Seconds. No clock reads more, and NaN is not less.


@define
class Span:
    kind: str
    label: str
    start: int  # Indexes of events.
    end: int | None = None
    failed: bool = False


class Timeline:
    """It takes events in any order, since a broken trace is the kind most worth looking at."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, str, str, float | None, str, str]] = []
        self.spans: list[Span] = []
        self._open: dict[Hashable, Span] = {}
        self._phase = "idle"
        self._turn = 0

    def see(self, record: Record) -> None:
        event, data = record.event, record.data
        phase = self._follow(event) or self._phase
        self._phase = self._phase_after(event, phase)
        time = data.get("time")
        if not isinstance(time, int | float) or not abs(time) < _LATEST:
            time = None
        if data["type"] == "message_update":  # The page joins these into the reply so far.
            detail = event.delta if isinstance(event, events.MessageUpdate) else ""
        else:
            detail = clip(json.dumps(data, ensure_ascii=False), _DETAIL_CHARS)
        self.rows.append((record.line, data["type"], phase, time, summary(record), detail))

    def _phase_after(self, event: events.Event | None, phase: str) -> str:
        if "run" not in self._open and "compaction" not in self._open:
            return "idle"
        return "ended" if isinstance(event, events.TurnEnd) else phase

    def _follow(self, event: events.Event | None) -> str | None:
        """Open and close spans. Return the event's phase, if it tells one."""
        match event:
            case events.AgentStart():
                self._close_all(keep="wait", failed=True)
                self._start("run", "run", "run")
                self._turn = 0
                return "idle"
            case events.TurnStart():
                self._turn += 1
                self._start("turn", "turn", f"turn {self._turn}")
                return "turn_start"
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply)):
                if is_recovery(reply):
                    return "tools_running"
                self._close("wait")
                self._start("model", "model", reply.model or "model")
                return "streaming"
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                self._close("model", reply.failed)
                return "turn_end" if reply.failed else None
            case events.Retry(attempt, most):
                self._close("model", failed=True)
                self._start("wait", "wait", f"retry {attempt} of {most}")
                return "retrying"
            case events.CompactionStart(reason):
                self._close("model", failed=True)
                self._start("compaction", "compaction", f"compaction ({reason})")
                return "compacting"
            case events.Compaction() | events.CompactionSkipped():
                self._close("compaction", isinstance(event, events.CompactionSkipped))
                return "compacting"
            case events.ToolApprovalRequest(call, name):
                self._start(("call", call), "approval", f"approve {name}?")
                return "tools_running"
            case events.ToolExecutionStart(call, name, arguments):
                self._start(("call", call), "tool", signature(name, arguments))
                return "tools_running"
            case events.ToolExecutionEnd(call, is_error=failed):
                self._close(("call", call), failed)
                return "tools_running"
            case events.Error():
                return "turn_end"
            case events.TurnEnd(error=error):
                self._close_all(keep="run", failed=error is not None)
                return "turn_end"
            case events.AgentEnd(ending):
                if run := self._open.get("run"):
                    run.label = f"run: {ending}"
                self._close_all(keep=None, failed=ending == "error")
                return "ended"
        return None

    def _start(self, key: Hashable, kind: str, label: str) -> None:
        self._close(key)
        self._open[key] = span = Span(kind, excerpt(label, 60), len(self.rows))
        self.spans.append(span)

    def _close(self, key: Hashable, failed: bool = False) -> None:
        if span := self._open.pop(key, None):
            span.end, span.failed = len(self.rows), failed

    def _close_all(self, keep: str | None, failed: bool) -> None:
        for key in [key for key in self._open if key != keep]:
            self._close(key, failed)
