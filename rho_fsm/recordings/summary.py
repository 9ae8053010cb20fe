"""Summarises events, amounts and attachments, each in one short line of printable text."""

import json
from collections.abc import Iterable
from typing import Any

from rho_fsm import events
from rho_fsm.entries import CustomEntry, MessageEntry, NoticeEntry
from rho_fsm.messages import AssistantMessage, File, Image, ToolResultMessage, Usage
from rho_fsm.recordings.nested import carried_by
from rho_fsm.recordings.record import LATEST, SESSION_HEADER, TORN_LINE, Record

_JOINERS = "\u200c\u200d"  # Emoji and several scripts need these.
_ENVELOPE = ("type", "session_id", "time", "parentId", "timestamp")


def excerpt(text: str, width: int = 100) -> str:
    line = " ".join(text[: 8 * width].split())
    if not line.isprintable():
        line = "".join([c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in line])
    return line if len(line) <= width and len(text) <= 8 * width else line[: width - 1] + "…"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(milliseconds: float) -> str:
    if not 0 <= milliseconds < LATEST * 1000:
        return "an impossible time"
    return f"{milliseconds:.0f} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:,.2f} s"


def usage_summary(usage: Usage) -> str:
    cached = f" ({usage.cache_read:,} cached)" if usage.cache_read else ""
    digits = 6 if usage.cost and usage.cost < 0.001 else 4
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.{digits}f}"
    return f"{usage.total - usage.output:,} tokens in{cached}, {usage.output:,} out, {cost}"


def attachments(content: Iterable[object]) -> list[str]:
    """Return a phrase for each image and file among a message's blocks."""
    return [
        excerpt(
            f"[{'image' if isinstance(block, Image) else f'file {block.name}'}: {_size(block)}]"
        )
        for block in content
        if isinstance(block, Image | File)
    ]


def _size(block: Image | File) -> str:
    return f"{block.mime_type}, {counted(len(block.data.rstrip('=')) * 3 // 4, 'byte')}"


def signature(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_json(value)}' for key, value in arguments.items())})"


def values_summary(values: dict[str, str]) -> str:
    """What a rule looked at."""
    return ", ".join(f"{name} = {value}" for name, value in values.items()) or "no values"


def reply_summary(reply: AssistantMessage) -> str:
    calls = f"[calls {', '.join(call.name for call in reply.calls)}]" if reply.calls else ""
    ending = "" if reply.stop_reason in ("stop", "toolUse") else f"[{reply.stop_reason}]"
    return " ".join(filter(None, (ending, reply.error, excerpt(reply.text, 60), calls)))


def summary(record: Record) -> str:
    """Summarise the record's content, without its type."""
    return excerpt(_content(record))


def _content(record: Record) -> str:
    match event := record.event:
        case events.MessageUpdate(kind, delta):
            return f"{kind} {_json(delta)}"
        case events.MessageStart(entry) | events.MessageEnd(entry):
            return _message(entry, isinstance(event, events.MessageEnd))
        case events.ToolApprovalRequest() | events.ToolExecutionStart():
            return f"{event.id} {signature(event.name, event.arguments)}"
        case events.ToolExecutionUpdate(child=events.ChildCall() as child):
            told = child.result.text if child.result else signature(child.name, child.arguments)
            return f"{child.id} {f'{child.name}: ' if child.result else ''}{told}"
        case events.ToolExecutionUpdate() if inner := carried_by(record):
            while deeper := carried_by(inner):
                inner = deeper
            return f"{event.id} {event.name}, sub-agent: {inner.data['type']} {_content(inner)}"
        case events.ToolExecutionUpdate():
            return f"{event.id} {event.name}: {_json(event.partial)}"
        case events.ToolExecutionEnd():
            how = event.cause.replace("_", " ") if event.cause else "failed"
            return f"{event.id} {event.name}{f' {how}' if event.is_error else ''}: {event.text}"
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
        case None if record.pi and record.data["type"] == "message_update":
            return str(record.data["assistantMessageEvent"]["type"])
        case None if record.pi:
            return "succeeded" if record.data.get("success") else "failed"
        case None if isinstance(record.entry, CustomEntry):
            return f"{record.entry.custom_type} {_json(record.entry.data)}"
        case None if record.data["type"] == SESSION_HEADER:
            return record.session_id or ""
        case None if record.data["type"] == TORN_LINE:
            return "this last line is incomplete"
    fields = (f"{key}={_json(value)}" for key, value in record.data.items() if key not in _ENVELOPE)
    return " ".join(fields)


def _message(entry: MessageEntry | NoticeEntry, whole: bool) -> str:
    if isinstance(entry, NoticeEntry):
        return f"notice: {entry.text}"
    match message := entry.message:
        case AssistantMessage():
            return f"assistant: {reply_summary(message)}" if whole else "assistant"
        case ToolResultMessage():
            return f"result of {message.call_id}: {message.text}"
    return " ".join(["user:", *attachments(message.content), message.text])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
