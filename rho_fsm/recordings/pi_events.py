"""Translates the events of pi-agent-core and of `pi --mode json` into native events."""

from typing import Any

from rho_fsm import events
from rho_fsm.entries import CompactionEntry, MessageEntry, NoticeEntry
from rho_fsm.errors import FormatError
from rho_fsm.formats.pi import Json, _get, _need, _number, read_content, read_message
from rho_fsm.messages import AssistantMessage, Text, ToolResultMessage

_PI_ONLY = frozenset(
    {
        "auto_compaction_start",
        "auto_compaction_end",
        "compaction_end",
        "auto_retry_start",
        "auto_retry_end",
        "queue_update",
    }
)
# For each type that both formats have: a key that only the native event has, and a key that pi's
# always has.
_DISTINGUISHING_KEYS = {
    "turn_start": ("turn", "type"),
    "turn_end": ("turn", "message"),
    "message_start": ("entry", "message"),
    "message_update": ("kind", "assistantMessageEvent"),
    "message_end": ("entry", "message"),
    "tool_execution_start": ("id", "toolCallId"),
    "tool_execution_update": ("id", "toolCallId"),
    "tool_execution_end": ("id", "toolCallId"),
    "compaction_start": ("tokens", "type"),
    "agent_end": ("reason", "messages"),
}
_END_REASONS: dict[str, events.EndReason] = {"error": "error", "aborted": "stopped"}
_COMPACTION_REASONS: dict[str, events.CompactionReason] = {
    "manual": "manual",
    "overflow": "overflow",
}


def is_pi(kind: str, data: Json) -> bool:
    if keys := _DISTINGUISHING_KEYS.get(kind):
        return keys[0] not in data and keys[1] in data
    return kind in _PI_ONLY


def translate(kind: str, data: Json) -> events.Event | None:
    """Return the native event, or None if there is none. pi has no turn numbers, so all are 0."""
    match kind.removeprefix("auto_"):
        case "message_update":
            return _delta(_need(data, "assistantMessageEvent", dict))
        case "message_start":
            return events.MessageStart(_first_entry(data["message"]))
        case "message_end":
            return events.MessageEnd(_entry(data["message"]))
        case "tool_execution_start":
            arguments = data.get("args")
            whole = arguments if isinstance(arguments, dict) else {}
            return events.ToolExecutionStart(*_call(data), whole)
        case "tool_execution_update":
            return events.ToolExecutionUpdate(*_call(data), data.get("partialResult"))
        case "tool_execution_end":
            content = read_content(_get(data, "result", dict) or {})
            text = "".join([block.text for block in content if isinstance(block, Text)])
            duration = int(_number(data, "durationMs")) if "durationMs" in data else None
            failed = bool(data.get("isError"))
            return events.ToolExecutionEnd(*_call(data), text, failed, None, duration)
        case "turn_start":
            return events.TurnStart(0)
        case "turn_end":
            reply = _message_entry(data["message"])
            results = [_message_entry(each) for each in _get(data, "toolResults", list) or ()]
            return events.TurnEnd(0, reply, results, _get(data["message"], "errorMessage", str))
        case "agent_end":
            last = (_get(data, "messages", list) or [{}])[-1]
            return events.AgentEnd(_END_REASONS.get(_text(last, "stopReason"), "done"), [])
        case "compaction_start":
            reason = _COMPACTION_REASONS.get(_text(data, "reason"), "threshold")
            return events.CompactionStart(reason, 0)
        case "compaction_end":
            return _compaction_end(data)
        case "retry_start":
            counts = [int(_number(data, key)) for key in ("attempt", "maxAttempts", "delayMs")]
            return events.Retry(counts[0], counts[1], counts[2], _text(data, "errorMessage"))
        case "queue_update":
            steering, follow_up = [_get(data, key, list) or [] for key in ("steering", "followUp")]
            return events.Queue(list(map(str, steering)), list(map(str, follow_up)))
    return None


def _text(data: Any, key: str) -> str:
    return _get(data, key, str) or ""


def _call(data: Json) -> tuple[str, str]:
    return _need(data, "toolCallId", str), _text(data, "toolName")


def _delta(update: Json) -> events.MessageUpdate | None:
    match _need(update, "type", str):
        case "text_delta":
            return events.MessageUpdate("text", _need(update, "delta", str))
        case "thinking_delta":
            return events.MessageUpdate("thinking", _need(update, "delta", str))
    return None


def _entry(data: Any) -> MessageEntry | NoticeEntry:
    """Convert a message. pi's messages have no ids, so a result uses the id of its call."""
    # Usage is slow to read, and nothing that is checked or drawn depends on it.
    message = read_message(data | {"usage": None} if isinstance(data, dict) else data)
    if message is None:
        content = read_content(data) if isinstance(data.get("content"), str | list) else ()
        return NoticeEntry(data["role"], None, 0, content, data["role"])
    name = message.call_id if isinstance(message, ToolResultMessage) else ""
    return MessageEntry(name, None, 0, message)


def _message_entry(data: Any) -> MessageEntry:
    if isinstance(entry := _entry(data), MessageEntry):
        return entry
    raise FormatError(f"expected a reply or a tool result, not a message of role {entry.id!r}")


def _first_entry(data: Any) -> MessageEntry | NoticeEntry:
    """Convert a `message_start`. A reply is emptied, since pi fills that object in place."""
    if _text(data, "role") != "assistant":
        return _entry(data)
    empty = AssistantMessage(api=_text(data, "api"), model=_text(data, "model"))
    return MessageEntry("", None, 0, empty)


def _compaction_end(data: Json) -> events.Compaction | events.CompactionSkipped:
    if result := _get(data, "result", dict):
        summary, kept = _text(result, "summary"), _text(result, "firstKeptEntryId")
        entry = CompactionEntry("", None, 0, summary, kept, int(_number(result, "tokensBefore")))
        return events.Compaction(entry, 0, 0)
    error = _text(data, "errorMessage")
    if data.get("aborted"):
        return events.CompactionSkipped("stopped", error)
    return events.CompactionSkipped("failed" if error else "nothing_to_cut", error)
