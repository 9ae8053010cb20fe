"""Converts entries to and from the lines of pi's session format, version 3."""

import copy
from datetime import datetime
from typing import Any, TypeVar, get_args

import attrs
import msgspec

from rho_fsm.base.text import copy_json
from rho_fsm.base.times import to_datetime, to_milliseconds
from rho_fsm.entries import (
    CompactionEntry,
    CustomEntry,
    EffortChangeEntry,
    Entry,
    MessageEntry,
    ModelChangeEntry,
    NoticeEntry,
    OtherEntry,
)
from rho_fsm.errors import FormatError
from rho_fsm.messages import (
    NO_USAGE,
    AssistantMessage,
    Citation,
    File,
    HostedCall,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from rho_fsm.outcomes import Cause, Objection, Outcome

Json = dict[str, Any]
Block = Text | Thinking | Image | File | ToolCall | HostedCall
T = TypeVar("T")

_OUTCOMES, _CAUSES = get_args(Outcome), get_args(Cause)
_COUNTS = ("input", "output", "cacheRead", "cacheWrite")
_PLACE = ("type", "id", "parentId", "timestamp")


def iso(timestamp: int) -> str:
    return to_datetime(timestamp).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def write_entry(entry: Entry) -> Json:
    is_shared = isinstance(entry.source, dict) or isinstance(entry, CustomEntry)
    return dict(copy_json(line_of(entry))) if is_shared else line_of(entry)


def line_of(entry: Entry) -> Json:
    """`write_entry` for a caller that changes nothing, as it may hold the entry's own data."""
    if isinstance(entry.source, bytes):
        return msgspec.json.decode(entry.source, type=Json)
    if entry.source is not None:
        return entry.source
    place = (entry.type, entry.id, entry.parent_id, iso(entry.timestamp))
    return dict(zip(_PLACE, place, strict=True)) | _write_fields(entry)


def _write_fields(entry: Entry) -> Json:
    match entry:
        case MessageEntry():
            return {"message": write_message(entry.message) | {"timestamp": entry.timestamp}}
        case NoticeEntry():
            text_alone = entry.content == (Text(entry.text),)
            content = entry.text if text_alone else [write_block(b) for b in entry.content]
            details = _present(details=copy.deepcopy(entry.details))
            return {"customType": entry.custom_type, "content": content, "display": True} | details
        case CompactionEntry():
            return {
                "summary": entry.summary,
                "firstKeptEntryId": entry.first_kept_id,
                "tokensBefore": entry.tokens_before,
                "usage": _write_usage(entry.usage),
            }
        case ModelChangeEntry():
            return {"provider": entry.provider, "modelId": entry.model}
        case EffortChangeEntry():
            return {"thinkingLevel": entry.effort or "off"}
        case CustomEntry():
            return {"customType": entry.custom_type} | _present(data=entry.data)
        case OtherEntry():
            return copy.deepcopy(entry.fields)


def write_message(message: Message) -> Json:
    data: Json = {"role": message.role, "content": [write_block(b) for b in message.content]}
    if isinstance(message, AssistantMessage):
        data |= _present(
            api=message.api,
            provider=message.provider,
            model=message.model,
            usage=_write_usage(message.usage),
            stopReason=message.stop_reason,
            errorMessage=message.error,
            promptHash=message.prompt_hash or None,
        )
    elif isinstance(message, ToolResultMessage):
        data |= _present(
            toolCallId=message.call_id,
            toolName=message.name,
            isError=message.is_error,
            details=copy.deepcopy(message.details),
            outcome=message.outcome,
            cause=message.cause,
            objections=[attrs.asdict(each) for each in message.objections] or None,
            whole=message.whole,
            version=message.version,
            clipped=message.clipped or None,
        )
    return data


def write_block(block: Block) -> Json:
    match block:
        case Text():
            text = _present(type="text", text=block.text, textSignature=block.signature)
            text |= _present(commentary=block.commentary or None)
            return text | _present(citations=[*map(attrs.asdict, block.citations)] or None)
        case HostedCall():  # pi has no such block, so it sees a line of text in the call's place.
            return {"type": "text", "text": f"[{block.name}]", "hosted": attrs.asdict(block)}
        case Thinking():
            return _present(
                type="thinking",
                thinking=block.thinking,
                thinkingSignature=block.signature,
                redacted=block.redacted or None,
            )
        case Image():
            return {"type": "image", "data": block.data, "mimeType": block.mime_type}
        case File():  # pi has no such block, so it sees a line of text in the file's place.
            file = {"data": block.data, "mimeType": block.mime_type, "name": block.name}
            return {"type": "text", "text": f"[file: {block.name}]", "file": file}
        case ToolCall():
            return _present(
                type="toolCall",
                id=block.id,
                name=block.name,
                arguments=copy_json(block.arguments),
                thoughtSignature=block.signature,
                malformed=block.malformed,
            )


def _write_usage(usage: Usage) -> Json:
    counts = (usage.input, usage.output, usage.cache_read, usage.cache_write)
    cost: Json = dict(zip(_COUNTS, usage.cost_parts, strict=True), total=usage.cost or 0.0)
    if usage.cost is None:
        cost["unknown"] = True  # pi needs the numbers, and zero alone would read as free.
    return dict(zip(_COUNTS, counts, strict=True), totalTokens=usage.total, cost=cost)


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def read_entry(data: Any) -> Entry:
    """Read one line's entry. The entry keeps `data`, so that it is written back unchanged."""
    entry = _read_fields(
        _need(data, "type", str),
        data,
        (_need(data, "id", str), _get(data, "parentId", str), _read_time(data.get("timestamp"))),
    )
    object.__setattr__(entry, "source", data)
    return entry


def pack_source(entry: Entry) -> None:
    """Keep the JSON that `entry` was read from as bytes, which the garbage collector skips."""
    object.__setattr__(entry, "source", msgspec.json.encode(entry.source))


def _read_fields(kind: str, data: Json, place: tuple[str, str | None, int]) -> Entry:
    match kind:
        case "message" if message := read_message(_need(data, "message", dict)):
            return MessageEntry(*place, message)
        case "custom_message":
            custom_type = _get(data, "customType", str) or ""
            return NoticeEntry(*place, read_content(data), custom_type, data.get("details"))
        case "compaction":
            return CompactionEntry(
                *place,
                _need(data, "summary", str),
                _get(data, "firstKeptEntryId", str) or "",
                int(_number(data, "tokensBefore")),
                _read_usage(data),
            )
        case "model_change":
            provider = _get(data, "provider", str) or ""
            return ModelChangeEntry(*place, provider, _get(data, "modelId", str) or "")
        case "thinking_level_change":
            level = _get(data, "thinkingLevel", str)
            return EffortChangeEntry(*place, None if level == "off" else level)
        case "custom":
            return CustomEntry(*place, _get(data, "customType", str) or "", data.get("data"))
    return OtherEntry(*place, kind, {key: data[key] for key in data if key not in _PLACE})


def read_message(data: Any) -> Message | None:
    """Read a message. Returns None for a role that only pi has."""
    match _need(data, "role", str):
        case "user":
            return UserMessage(read_content(data))
        case "assistant":
            return AssistantMessage(
                tuple([b for b in _read_blocks(data) if not isinstance(b, (Image, File))]),
                _get(data, "stopReason", str) or "stop",
                _read_usage(data),
                _get(data, "api", str) or "",
                _get(data, "provider", str) or "",
                _get(data, "model", str) or "",
                _get(data, "errorMessage", str),
                _get(data, "promptHash", str) or "",
            )
        case "toolResult":
            return ToolResultMessage(
                _need(data, "toolCallId", str),
                _get(data, "toolName", str) or "",
                read_content(data),
                bool(data.get("isError")),
                data.get("details"),
                outcome=_one_of(_OUTCOMES, data.get("outcome")),
                cause=_one_of(_CAUSES, data.get("cause")),
                objections=_converted(data, "objections", tuple[Objection, ...])
                if "objections" in data
                else (),
                whole=_get(data, "whole", str),
                version=_get(data, "version", str),
                clipped=data.get("clipped") is True,
            )
    return None


def _one_of(words: tuple[Any, ...], word: Any) -> Any:
    return word if word in words else None


def _converted(data: Json, key: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(data[key], kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"'{key}' is not valid: {error}") from None


def read_content(data: Json) -> tuple[Text | Image | File, ...]:
    return tuple([block for block in _read_blocks(data) if isinstance(block, (Text, Image, File))])


def _read_blocks(data: Json) -> list[Block]:
    if isinstance(text := data.get("content"), str):
        return [Text(text)]
    return [block for item in _get(data, "content", list) or () if (block := read_block(item))]


def read_block(data: Any) -> Block | None:
    """Read a content block. Returns None if its type is unknown."""
    match _need(data, "type", str):
        case "text" if file := _get(data, "file", dict):
            name = _get(file, "name", str) or ""
            return File(_need(file, "data", str), _need(file, "mimeType", str), name)
        case "text" if "hosted" in data:
            return _converted(data, "hosted", HostedCall)
        case "text":
            cited = (
                _converted(data, "citations", tuple[Citation, ...]) if "citations" in data else ()
            )
            text, signature = _need(data, "text", str), _get(data, "textSignature", str)
            return Text(text, signature, cited, data.get("commentary") is True)
        case "thinking":
            signature = _get(data, "thinkingSignature", str)
            text = _get(data, "thinking", str) or ""
            return Thinking(text, signature, bool(data.get("redacted")))
        case "image":
            return Image(_need(data, "data", str), _need(data, "mimeType", str))
        case "toolCall":
            arguments, malformed = data.get("arguments", {}), _get(data, "malformed", str)
            if not isinstance(arguments, dict):
                arguments, malformed = {}, "they are not a JSON object"
            call_id, name = _need(data, "id", str), _need(data, "name", str)
            signature = _get(data, "thoughtSignature", str)
            return ToolCall(call_id, name, arguments, signature, malformed)
    return None


def _read_usage(holder: Json) -> Usage:
    data = _get(holder, "usage", dict)
    if data is None:
        return NO_USAGE
    fresh, output, cache_read, cache_write = [int(_number(data, name)) for name in _COUNTS]
    cost = _get(data, "cost", dict)
    if not cost or cost.get("unknown"):
        return Usage(fresh, output, cache_read, cache_write)
    parts = tuple([_number(cost, name) for name in _COUNTS])
    return Usage(fresh, output, cache_read, cache_write, _number(cost, "total"), parts)


def _read_time(value: Any) -> int:
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return 0  # Nothing depends on the time, and the entry's source keeps the original value.
    return to_milliseconds(moment)


def _number(data: Json, key: str) -> float:
    value = data.get(key) or 0
    if not isinstance(value, (int, float)) or not abs(value) < 1e18:
        raise FormatError(f"'{key}' should be a number")
    return float(value)


def _get(data: Any, key: str, kind: type[T]) -> T | None:
    if not isinstance(data, dict):
        raise FormatError(f"expected an object with '{key}', not {type(data).__name__}")
    value = data.get(key)
    if value is None or isinstance(value, kind):
        return value
    raise FormatError(f"'{key}' should be a {kind.__name__}, not {type(value).__name__}")


def _need(data: Any, key: str, kind: type[T]) -> T:
    value = _get(data, key, kind)
    if value is None:
        raise FormatError(f"'{key}' is missing")
    return value
