"""pydantic-ai's `ModelRequest` and `ModelResponse`, as objects or as `all_messages_json()`."""

from collections.abc import Iterator
from typing import Any, Final

from rho_fsm.base.text import text_of
from rho_fsm.errors import FormatError
from rho_fsm.formats.foreign import blocks
from rho_fsm.formats.foreign.blocks import Block, LeftOut, Part
from rho_fsm.messages import Text, Thinking
from rho_fsm.outcomes import Cause

_FAILURES: Final[dict[str, Cause | None]] = {
    "success": None,
    "failed": "failed",
    "retried": "failed",
    "denied": "denied",
    "interrupted": "interrupted",
    "skipped": "cancelled",
}
_FROM_THE_LIBRARY = ("retry-prompt", "retry-feedback", "compaction", "capability")


def read(data: dict[str, Any]) -> Iterator[Part]:
    role = "assistant" if data["kind"] == "response" else "user"
    parts = blocks.listed(data["parts"], "parts")
    return blocks.said(role, [block for part in parts for block in _read_part(part)])


def _read_part(data: Any) -> Iterator[Block]:
    match data:
        case {"part_kind": "system-prompt" | "instruction-baseline" | "builtin-tool-return"}:
            pass
        case {"part_kind": "user-prompt" | "text" | "file", "content": content}:
            yield from map(_read_content, content if isinstance(content, list) else [content])
        case {"part_kind": "thinking", "content": str(text)}:
            yield Thinking(text) if text else LeftOut("redacted thinking")
        case {"part_kind": "tool-call", "tool_name": str(name)}:
            yield blocks.call(data.get("tool_call_id"), name, data.get("args"))
        case {"part_kind": "tool-return", "content": value}:
            if (outcome := str(data.get("outcome", "success"))) not in _FAILURES:
                raise FormatError(f"a result has the unknown outcome {outcome[:80]!r}")
            yield from blocks.result(data.get("tool_call_id"), text_of(value), _FAILURES[outcome])
        case {"part_kind": "retry-prompt", "tool_name": str(), "content": value}:
            yield from blocks.result(data.get("tool_call_id"), text_of(value), "failed")
        case {"part_kind": "builtin-tool-call"}:
            yield blocks.hosted(data.get("tool_name"))
        case {"part_kind": str(kind)}:
            yield LeftOut(f"{kind!r} parts") if kind in _FROM_THE_LIBRARY else blocks.unknown(kind)
        case _:
            raise FormatError("a part has no 'part_kind'")


def _read_content(data: Any) -> Block:
    match data:
        case str(text) | {"kind": "text-content" | "structured-content", "content": str(text)}:
            return Text(text)
        case {"kind": "binary", "data": str(encoded), "media_type": str(mime_type)}:
            return blocks.attached(encoded, mime_type, "")
        case {"kind": str(kind), "url": str(url)}:
            return blocks.linked(url, kind.removesuffix("-url"))
        case {"kind": "cache-point"}:
            return Text("")
        case {"kind": str(kind)}:
            return blocks.unknown(kind)
    raise FormatError("a part's content is neither text nor an object with a 'kind'")
