"""Tracks the status of each tool call from the records of a trace or a session."""

from typing import Any, Literal, TypeAlias, cast

from attrs import define, frozen

from rho_fsm import events
from rho_fsm.entries import MessageEntry
from rho_fsm.formats import records
from rho_fsm.messages import AssistantMessage, ToolResultMessage
from rho_fsm.recordings.nested import carried_by
from rho_fsm.recordings.record import LATEST, Record, is_recovery

Status: TypeAlias = Literal[
    "not started",
    "waiting",
    "unfinished",
    "done",
    "failed",
    "interrupted",  # It may have taken effect.
    "not run",
    "refused",
    "denied",
    "answered",  # A nested agent's call. Only that agent's own events give its outcome.
]
# Traces and sessions mark these outcomes only by the start of the core's result text.
DENIED = "The user denied this call"
_INTERRUPTED = "This call was interrupted"
_NOT_RUN = "This call was not run"


@frozen
class Decision:
    """A person's answer. Only a session records who gave it."""

    approved: bool
    by: str | None = None
    reason: str | None = None


@define(eq=False)
class Call:
    """One tool call, whose `status` changes as records arrive.

    It begins as "not started", is "waiting" while it needs an approval or a result, and is
    "unfinished" once it has started. Its end gives it one of the other statuses. A call that runs a
    nested agent is also "waiting" while one of that agent's calls waits.
    """

    id: str
    name: str
    proposed: dict[str, Any]  # The model's arguments.
    arguments: dict[str, Any]  # The arguments that the tool got, after any edit by a person.
    status: Status = "not started"
    needs: str | None = None  # "approval" or "result", if it ever waited.
    rule: str | None = None  # The rule that refused it, or that asked for approval.
    decision: Decision | None = None
    started_at: float | None = None
    end: events.ToolExecutionEnd | None = None
    duration_ms: float | None = None
    waits_inside: bool = False  # Whether a call of its nested agent has waited.
    parent: "Call | None" = None  # For a nested agent's call that waited, the enclosing call.

    @property
    def edited(self) -> bool:
        return self.decision is not None and self.arguments != self.proposed

    @property
    def waits_for(self) -> str:
        """What a waiting call waits for, as a phrase."""
        if self.waits_inside:
            return "its sub-agent"
        return "a result" if self.needs == "result" else "approval"

    @property
    def verdict(self) -> str | None:
        """The person's decision in a phrase."""
        if (decision := self.decision) is None:
            return None
        said = "approved" if decision.approved else "denied"
        said += f" by {decision.by}" if decision.by else ""
        said += ", with edited arguments" if self.edited else ""
        return f"{said}: {decision.reason}" if decision.reason else said


class Batch:
    """The calls of one session's latest reply. Each new reply replaces them.

    A later run may announce the same reply again to continue its calls. `recovering` is then true,
    and the same `Call` objects are kept.
    """

    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.nested: dict[str, Call] = {}  # The calls of nested agents that have waited.
        self.recovering = False

    def see(self, record: Record) -> Call | None:
        """Apply a record, and return the call that it is about, if there is one."""
        event: Any = record.event
        if (data := record.custom(records.Asked.kind)) is not None:
            arguments = data["arguments"] if isinstance(data.get("arguments"), dict) else None
            call = self._find(str(data.get("toolCallId")), _text(data, "name") or "", arguments)
            call.rule = _text(data, "rule")
            return self._wait(call, _text(data, "needs") or "approval")
        if (data := record.custom(records.Decided.kind)) is not None:
            return self._decide(self._find(str(data.get("toolCallId"))), data)
        match event:
            case None | events.MessageUpdate():
                return None
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply)):
                self.recovering = is_recovery(reply)
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                known, self.calls = self.calls if self.recovering else {}, {}
                self.nested = self.nested if self.recovering else {}
                for new in () if reply.failed else reply.calls:
                    fresh = Call(new.id, new.name, new.arguments, new.arguments)
                    self.calls[new.id] = known.get(new.id, fresh)
            case events.MessageStart(MessageEntry(message=ToolResultMessage() as result)):
                return self.calls.get(result.call_id)
            case events.MessageEnd(MessageEntry(message=ToolResultMessage() as result)):
                return self.calls.get(result.call_id)
            case events.ToolExecutionStart():
                return self._start(self._find(event.id, event.name, event.arguments), record)
            case events.ToolExecutionUpdate():
                self._see_inside(record)
                return self._find(event.id, event.name)
            case events.ToolExecutionEnd():
                return self._end(self._find(event.id, event.name), event, record)
            case _ if event.type in ("tool_approval_request", "tool_result_request"):
                call = self._find(event.id, event.name, event.arguments)
                return self._wait(call, event.type.split("_")[1])
        return None

    def _find(self, call_id: str, name: str = "", arguments: dict[str, Any] | None = None) -> Call:
        """Find a call or create it, since a broken or partial trace may lack the call's reply."""
        if known := self.calls.get(call_id) or self.nested.get(call_id):
            return known
        around = self.calls.values() if "/" in call_id else ()
        parent = next((each for each in around if call_id.startswith(f"{each.id}/")), None)
        call = Call(call_id, name, arguments or {}, arguments or {}, parent=parent)
        (self.nested if parent else self.calls)[call_id] = call
        return call

    def _see_inside(self, record: Record) -> None:
        """Mark a nested agent's waiting call as answered when that call starts."""
        if not self.nested:
            return
        path, inner = [], cast(Record | None, record)
        while inner and isinstance(inner.event, events.ToolExecutionUpdate):
            path.append(inner.event.id)
            inner = carried_by(inner)
        if inner and isinstance(inner.event, events.ToolExecutionStart):
            call = self.nested.get("/".join([*path, inner.event.id]))
            if call and call.parent:
                call.status, call.parent.status = "answered", "unfinished"

    def _wait(self, call: Call, needs: str) -> Call:
        if call.end is None:
            if (call.needs, needs) == ("approval", "result"):
                call.decision = call.decision or Decision(True)
            call.status, call.needs = "waiting", needs
        if call.parent and call.parent.end is None:
            call.parent.status, call.parent.waits_inside = "waiting", True
        return call

    def _decide(self, call: Call, data: dict[str, Any]) -> Call:
        approved = bool(data.get("approved"))
        call.decision = Decision(approved, _text(data, "by"), _text(data, "reason"))
        if isinstance(data.get("arguments"), dict):
            call.arguments = data["arguments"]
        if call.status == "waiting":
            call.status = "answered" if call.parent else "not started"
        if call.parent and call.parent.end is None and not self._waiting_in(call.parent):
            call.parent.status = "unfinished"
        return call

    def _waiting_in(self, parent: Call) -> list[Call]:
        return [c for c in self.nested.values() if c.parent is parent and c.status == "waiting"]

    def _start(self, call: Call, record: Record) -> Call:
        assert isinstance(record.event, events.ToolExecutionStart)
        if call.end is None:
            call.status, call.started_at = "unfinished", record.time
            call.arguments = record.event.arguments
        return call

    def _end(self, call: Call, end: events.ToolExecutionEnd, record: Record) -> Call:
        if call.end is not None:
            return call  # A recovery repeats the events of calls that had already ended.
        call.end = end
        for inner in self._waiting_in(call):  # An external result leaves no record of its own.
            inner.status = "not run" if end.is_error else "answered"
        ran_here = call.needs != "result"
        if ran_here and end.duration_ms is not None and 0 <= end.duration_ms < LATEST * 1000:
            call.duration_ms = end.duration_ms
        if record.pi and end.duration_ms is None and record.time and call.started_at:
            call.duration_ms = max(record.time - call.started_at, 0) * 1000
        call.status = _outcome(call, end, record)
        if call.status == "refused":
            call.rule = end.details["rule"]
        if call.decision is None and call.status == "denied":
            call.decision = Decision(False)
        elif call.decision is None and call.needs == "approval" and end.duration_ms is not None:
            call.decision = Decision(True)
        return call


def _outcome(call: Call, end: events.ToolExecutionEnd, record: Record) -> Status:
    if not end.is_error:
        return "done"
    if end.text.startswith(_INTERRUPTED):
        return "interrupted"
    if record.pi or end.duration_ms is not None:
        return "failed"
    if not call.decision.approved if call.decision else end.text.startswith(DENIED):
        return "denied"
    # A call that ran has a duration in a native trace, and a start entry in a native session.
    has_start_entry = record.stored and call.started_at is not None
    if not has_start_entry and isinstance(end.details, dict) and _text(end.details, "rule"):
        return "refused"
    return "failed" if record.stored and not end.text.startswith(_NOT_RUN) else "not run"


def _text(data: dict[str, Any], key: str) -> str | None:
    return value if isinstance(value := data.get(key), str) else None
