"""A list of events that prints as a short story, for when a property of it fails."""

from collections.abc import Iterator
from typing import Any

from rho_fsm import events
from rho_fsm.entries import MessageEntry, NoticeEntry
from rho_fsm.events import Event
from rho_fsm.messages import AssistantMessage, ToolCall, ToolResultMessage
from rho_fsm.testing._story import short, signature

_QUOTED_CHARS = 40
_LINE_CHARS = 90
_UPDATE = "tool_execution_update"


class Events(list[Event]):
    """Each line begins with the index of its first event. `list(events)` prints them in full."""

    def __repr__(self) -> str:
        return f"<{len(self)} events>"

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))
        with printer.indent(2):
            for line in self._lines():
                printer.break_()
                printer.text(line)

    def _lines(self) -> Iterator[str]:
        line, calls = "", dict[str, int]()
        for at, event in enumerate(self):
            said = f"{event.type} {_gist(event, calls)}".strip()
            if line and _goes_on(event, self[at - 1]) and len(line) < _LINE_CHARS:
                line += f", {said}"
                continue
            yield from [line] if line else []
            line = f"{at:>3}. {said}"
        yield from [line] if line else []


def _goes_on(event: Event, before: Event) -> bool:
    """Whether it belongs on the same line as the event before it."""
    if event.type in ("message_update", "tool_call_update", "message_end"):
        return before.type in ("message_start", "message_update", "tool_call_update")
    pairs = ("agent_start turn_start", "turn_end agent_end", "turn_end turn_start")
    return f"{before.type} {event.type}" in pairs or event.type == before.type == _UPDATE


def _gist(event: Event, calls: dict[str, int]) -> str:
    """Calls are numbered, because their ids are long."""

    def number(call_id: str) -> str:
        return f"#{calls.setdefault(call_id, len(calls) + 1)}"

    match event:
        case events.MessageStart(entry):
            role = entry.message.role if isinstance(entry, MessageEntry) else "notice"
            return role + " again" * event.again
        case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
            parts = [_quoted(reply.text)] if reply.text or not reply.calls else []
            parts += [f"{number(call.id)} {signature(call)}" for call in reply.calls]
            return " + ".join(parts) + f" ({reply.stop_reason})" * reply.failed
        case events.MessageEnd(MessageEntry(message=ToolResultMessage() as result)):
            return number(result.call_id)
        case events.MessageEnd(MessageEntry(message=said) | (NoticeEntry() as said)):
            return _quoted(said.text)
        case events.MessageUpdate(kind, delta):
            return "thinking " * (kind == "thinking") + _quoted(delta)
        case events.ToolCallUpdate(delta=text) | events.Error(text) | events.ModelChange(text):
            return _quoted(text)
        case events.ToolApprovalRequest() | events.ToolResultRequest():
            return f"{number(event.id)} {signature(ToolCall('', event.name, event.arguments))}"
        case events.ToolExecutionStart():
            return f"{number(event.id)} {event.name}"
        case events.ToolExecutionUpdate(child=events.ChildCall() as child):
            return f"{number(event.id)} {'starts' if child.result is None else 'ends'} {child.name}"
        case events.ToolExecutionUpdate(partial={"type": str(carried)}):
            return f"{number(event.id)} carries {carried}"
        case events.ToolExecutionUpdate():
            return f"{number(event.id)} {_quoted(str(event.partial))}"
        case events.ToolExecutionEnd():
            return f"{number(event.id)} {event.cause} {_quoted(event.text)}"
        case events.Queue(steering, follow_up):
            return f"{steering} {follow_up}"
        case events.CompactionStart(why) | events.CompactionSkipped(why) | events.AgentEnd(why):
            return why
    return ""


def _quoted(text: str) -> str:
    return repr(short(text, _QUOTED_CHARS))
