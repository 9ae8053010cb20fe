"""An event in one short line of printable text."""

import json
from typing import Any

from rho_fsm import events
from rho_fsm._traces.reader import Record
from rho_fsm.entries import MessageEntry, NoticeEntry
from rho_fsm.messages import AssistantMessage, ToolResultMessage

_JOINERS = "\u200c\u200d"  # Emoji and several scripts need these.


def excerpt(text: str, width: int = 100) -> str:
    line = " ".join(text[: 8 * width].split())
    shown = "".join([c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in line])
    return shown if len(shown) <= width and len(text) <= 8 * width else shown[: width - 1] + "…"


def signature(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_json(value)}' for key, value in arguments.items())})"


def reply_summary(reply: AssistantMessage) -> str:
    calls = f"[calls {', '.join(call.name for call in reply.calls)}]" if reply.calls else ""
    ending = "" if reply.stop_reason in ("stop", "toolUse") else f"[{reply.stop_reason}]"
    return " ".join(filter(None, (ending, reply.error, excerpt(reply.text, 60), calls)))


def summary(record: Record) -> str:
    """What the event says, beyond its type."""
    return excerpt(_said(record))


def _said(record: Record) -> str:
    match event := record.event:
        case events.MessageUpdate(kind, delta):
            return f"{kind} {_json(delta)}"
        case events.MessageStart(entry) | events.MessageEnd(entry):
            return _message(entry, isinstance(event, events.MessageEnd))
        case events.ToolApprovalRequest() | events.ToolExecutionStart():
            return f"{event.id} {signature(event.name, event.arguments)}"
        case events.ToolExecutionUpdate():
            return f"{event.id} {event.name}: {_json(event.partial)}"
        case events.ToolExecutionEnd():
            return f"{event.id} {event.name}{' failed' if event.is_error else ''}: {event.text}"
        case events.TurnStart(turn):
            return f"turn {turn}" if turn else ""
        case events.TurnEnd(turn, error=error):
            return ": ".join(filter(None, (f"turn {turn}" if turn else None, error)))
        case events.Retry():
            return f"{event.attempt} of {event.max} in {event.delay_ms} ms: {event.error}"
        case events.Queue(steering, follow_up):
            return f"{len(steering)} steering, {len(follow_up)} follow-up"
        case events.ModelChange(text) | events.Error(text) | events.CompactionStart(text):
            return text
        case events.Compaction(entry):
            return entry.summary
        case events.CompactionSkipped(cause, why):
            return f"{cause}: {why}"
        case events.AgentEnd(reason, unsent):
            return f"{reason}, {len(unsent)} unsent" if unsent else reason
        case None if record.data["type"] == "message_update":
            return str(record.data["assistantMessageEvent"]["type"])
        case None:
            return "succeeded" if record.data.get("success") else "failed"
    return ""


def _message(entry: MessageEntry | NoticeEntry, whole: bool) -> str:
    if isinstance(entry, NoticeEntry):
        return f"notice: {entry.text}"
    match message := entry.message:
        case AssistantMessage():
            return f"assistant: {reply_summary(message)}" if whole else "assistant"
        case ToolResultMessage():
            return f"result of {message.call_id}: {message.text}"
    return f"user: {message.text}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
