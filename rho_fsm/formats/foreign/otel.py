"""Messages and spans in the form of OpenTelemetry's conventions for generative AI."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from rho_fsm.base.text import plain, text_of
from rho_fsm.errors import FormatError
from rho_fsm.formats.foreign import blocks
from rho_fsm.formats.foreign.blocks import Block, LeftOut, Part
from rho_fsm.messages import Text, Thinking

_MESSAGES = ("gen_ai.input.messages", "gen_ai.output.messages")
_OWN_PARTS = ("tool_call", "tool_call_response", "server_tool_call", "blob", "uri")


def has_parts(parts: Any) -> bool:
    """Whether these are its parts, and not the AI SDK's, which have no `content`."""
    return isinstance(parts, list) and any(
        isinstance(part, dict) and ("content" in part or part.get("type") in _OWN_PARTS)
        for part in parts
    )


def read(data: dict[str, Any]) -> Iterator[Part]:
    return blocks.said(data["role"], (each for part in data["parts"] for each in _read_part(part)))


def _read_part(data: Any) -> Iterator[Block]:
    match data:
        case {"type": "text", "content": str(text)}:
            yield Text(text)
        case {"type": "reasoning" | "thinking", "content": str(text)}:
            yield Thinking(text)
        case {"type": "tool_call", "name": str(name)}:
            if "arguments" not in data:
                yield LeftOut("arguments that were not recorded")
            yield blocks.call(data.get("id"), name, data.get("arguments"))
        case {"type": "tool_call_response"}:
            value = data.get("response", data.get("result"))  # Several libraries write `result`.
            yield from blocks.result(data.get("id"), value, "failed" if data.get("error") else None)
        case {"type": "server_tool_call_response"}:
            pass  # It is counted with the vendor's call.
        case _:
            yield from blocks.read_block(data)


def is_span(data: dict[str, Any]) -> bool:
    has_id = "traceId" in data or "trace_id" in data or "context" in data
    return (has_id and "attributes" in data) or "spanId" in data or _MESSAGES[0] in data


def spans_in(data: Any) -> list[Any]:
    """The spans of a batch in OTLP's JSON. Anything else is returned alone."""
    if not isinstance(data, dict) or "resourceSpans" not in data:
        return [data]
    found = [data]
    for key in ("resourceSpans", "scopeSpans", "spans"):
        lists = [blocks.listed(each.get(key), key) for each in found if isinstance(each, dict)]
        found = [item for each in lists for item in each]
    return found


def conversation_ids(span: dict[str, Any]) -> list[Any]:
    """The ids of its conversation and its trace. A span about something else has none."""
    attributes = _attributes_of(span)
    if not any(key.startswith("gen_ai.") for key in attributes):
        return []
    context = span["context"] if isinstance(span.get("context"), dict) else span
    trace = context.get("trace_id", context.get("traceId"))
    return [attributes.get("gen_ai.conversation.id"), trace]


def _attributes_of(span: dict[str, Any]) -> dict[str, Any]:
    found = span.get("attributes", span)
    return (
        found if isinstance(found, dict) else _from_otlp({"kvlistValue": {"values": found}}) or {}
    )


def _from_otlp(value: Any) -> Any:
    match value:
        case {"kvlistValue": {"values": list(pairs)}}:
            pairs = [pair for pair in pairs if isinstance(pair, dict)]
            return {str(pair.get("key")): _from_otlp(pair.get("value")) for pair in pairs}
        case {"arrayValue": {"values": list(items)}}:
            return [_from_otlp(item) for item in items]
        case {"intValue": str(digits)} if digits.removeprefix("-").isdecimal():
            return int(digits[:20])
        case {"stringValue": one} | {"intValue": one} | {"doubleValue": one} | {"boolValue": one}:
            return one
    return None


class Spans:
    """Reads the spans of one conversation. Each repeats the messages so far, which count once."""

    def __init__(self) -> None:
        self._most: Counter[Hashable] = Counter()  # How often one span has had each part.

    def read(self, span: dict[str, Any]) -> Iterator[Part]:
        if not (messages := list(_messages_of(span))):
            yield LeftOut("spans without messages")
        here: Counter[Hashable] = Counter()
        for message in messages:
            if not isinstance(message, dict) or not {"role", "parts"} <= message.keys():
                raise FormatError("a span's message has no 'role' and 'parts'")
            new = []
            for part in blocks.listed(message["parts"], "parts"):
                here[key := _identity(message["role"], part)] += 1
                if here[key] > self._most[key]:
                    self._most[key] += 1
                    new.append(part)
            yield from read(message | {"parts": new})


def _identity(role: Any, part: Any) -> Hashable:
    match part:
        case {"type": "tool_call" | "tool_call_response" as kind, "id": str(call_id)} if call_id:
            return kind, call_id
    return text_of([role, part])


def _messages_of(span: dict[str, Any]) -> Iterator[Any]:
    attributes = _attributes_of(span)
    for key in _MESSAGES:
        try:
            value = attributes.get(key)
            yield from blocks.listed(plain(json.loads(value)) if type(value) is str else value, key)
        except (json.JSONDecodeError, RecursionError):
            raise FormatError(f"{key} is not JSON: the exporter may have cut it short") from None
    if attributes.get("gen_ai.operation.name") != "execute_tool":
        return
    if (call_id := attributes.get("gen_ai.tool.call.id")) is None:
        return  # Nothing could tell it from the same call in a message.
    call = {"type": "tool_call", "id": call_id, "name": attributes.get("gen_ai.tool.name")}
    if "gen_ai.tool.call.arguments" in attributes:
        call["arguments"] = attributes["gen_ai.tool.call.arguments"]
    yield {"role": "assistant", "parts": [call]}
    value, error = attributes.get("gen_ai.tool.call.result"), _error_of(span)
    if error or value is not None:
        answer = {"type": "tool_call_response", "id": call_id, "response": value or error}
        yield {"role": "tool", "parts": [answer | {"error": error}]}


def _error_of(span: dict[str, Any]) -> str | None:
    status: Any = span.get("status")
    match status:
        case {"status_code": "ERROR"} | {"code": 2 | "STATUS_CODE_ERROR"}:
            return str(status.get("description") or status.get("message") or "It failed.")
    return None
