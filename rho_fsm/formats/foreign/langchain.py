"""LangChain's messages, as objects or as `messages_to_dict`, `dumps` or `model_dump` save them."""

from collections.abc import Iterator
from typing import Any, Final

from rho_fsm.formats.foreign import blocks, chat
from rho_fsm.formats.foreign.blocks import Block, LeftOut, Part

_ROLES: Final = {"human": "user", "ai": "assistant"} | {
    same: same for same in ("system", "tool", "function", "chat", "remove")
}
# A vendor's block for a call stays in the content, beside its copy in `tool_calls`.
_CALL_BLOCKS = (
    *("tool_use", "tool_call", "tool_call_chunk", "invalid_tool_call"),
    *("function_call", "custom_tool_call"),
)
_USERS_OWN = (*_CALL_BLOCKS, "mcp_call")


def is_message(data: dict[str, Any]) -> bool:
    kind, fields = _unwrapped(data)
    return kind in _ROLES and ("content" in fields or fields is not data)


def _unwrapped(data: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    match data:
        case {"lc": _, "id": [*_, kind], "kwargs": dict(fields)}:
            pass
        case {"type": kind, "data": dict(fields)}:
            pass
        case fields:
            kind = data.get("type")
    return str(kind).removesuffix("Chunk").removesuffix("Message").lower(), fields


def read(data: dict[str, Any]) -> Iterator[Part]:
    kind, fields = _unwrapped(data)
    if kind == "ai":
        yield from blocks.said("assistant", _read_reply(fields))
    elif kind == "remove":
        yield LeftOut("removals of messages")
    else:
        yield from chat.read(fields | {"role": fields.get("role", _ROLES[kind])})


def _read_reply(fields: dict[str, Any]) -> Iterator[Block]:
    invalid = blocks.listed(fields.get("invalid_tool_calls"), "invalid_tool_calls")
    given = blocks.listed(fields.get("tool_calls"), "tool_calls")
    calls = list(chat.read_calls({"tool_calls": given + invalid}))
    if not calls and isinstance(older := fields.get("additional_kwargs"), dict):
        calls = list(chat.read_calls(older))
    content = fields.get("content")
    items: list[Any] = content if isinstance(content, list) else [content or ""]
    for block in items:
        match block:
            case {"type": str(kind)} if kind in _CALL_BLOCKS and calls:
                pass
            case {"type": str(kind)} if kind.endswith("_call") and kind not in _USERS_OWN:
                yield blocks.hosted(block.get("name") or kind.removesuffix("_call"))
            case {"type": "non_standard", "value": inner} | inner:
                yield from blocks.read_block(inner)
    yield from calls
