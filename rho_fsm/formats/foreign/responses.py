"""The items of OpenAI's Responses API, which its Agents SDK and Codex save too."""

import ast
from collections.abc import Iterator
from typing import Any

from rho_fsm.base.replace import replace
from rho_fsm.base.text import text_of
from rho_fsm.errors import FormatError
from rho_fsm.formats.foreign import blocks
from rho_fsm.formats.foreign.blocks import LeftOut, Part, Result
from rho_fsm.messages import Text

# The program runs these tools, though the vendor defines them.
_BUILT_IN = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call")
_NOTES = (
    *("compaction", "compaction_summary", "compaction_trigger", "ghost_snapshot"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("additional_tools", "tool_search_output"),
)


def is_item(kind: str) -> bool:
    return kind in ("reasoning", "item_reference", *_NOTES) or kind.endswith(("_call", "_output"))


def read(data: dict[str, Any]) -> Iterator[Part]:
    kind, call_id = data["type"], data.get("call_id") or data.get("id")
    match data:
        case {"type": "function_call", "name": str(name)}:
            yield from _reply(call_id, name, data.get("arguments"))
        case {"type": "custom_tool_call", "name": str(name)}:
            yield from _reply(call_id, name, {"input": data.get("input")})
        case {"type": "reasoning" | "mcp_call"}:
            yield from blocks.said("assistant", blocks.read_block(data))
        case {"type": "item_reference"}:
            raise FormatError(
                "it only refers to an item, which may be a call: save the item itself"
            )
        case _ if kind in _BUILT_IN:
            action = data.get("action") or data.get("operation") or {"actions": data.get("actions")}
            yield from _reply(call_id, kind.removesuffix("_call"), action)
        case _ if kind.endswith("_call_output"):
            failed = data.get("status") == "failed"
            for part in blocks.result(call_id, data.get("output"), "failed" if failed else None):
                yield _with_value(part) if isinstance(part, Result) else part
        case _ if kind in _NOTES:
            yield LeftOut(f"{kind!r} items")
        case _ if kind.endswith("_call") and kind not in ("function_call", "custom_tool_call"):
            yield blocks.hosted(data.get("name") or kind.removesuffix("_call"))
        case _:
            yield blocks.unknown(kind)


def _reply(call_id: Any, name: str, arguments: Any) -> Iterator[Part]:
    return blocks.said("assistant", [blocks.call(call_id, name, arguments)])


def _with_value(result: Result) -> Result:
    """The Agents SDK saves a dict or a list as Python prints it, and rules read JSON."""
    text = "".join([block.text for block in result.content if isinstance(block, Text)])
    if not text.startswith(("{'", "[{'", "['")):
        return result
    try:
        return replace(result, whole=text_of(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return result
