"""Messages with a `role` and `content`: OpenAI's Chat API, Anthropic's Messages API and AG-UI."""

from collections.abc import Iterator
from typing import Any

from rho_fsm.errors import FormatError
from rho_fsm.formats.foreign import ai_sdk, blocks
from rho_fsm.formats.foreign.blocks import Block, LeftOut, Part
from rho_fsm.messages import Text, Thinking

_CALLS = ("tool_calls", "toolCalls", "function_call")
_PLAIN = frozenset(["role", "content", "id", "name", "type", "refusal", *_CALLS])


def read(data: dict[str, Any]) -> Iterator[Part]:
    role, content = data["role"], data.get("content")
    call_id = data.get("tool_call_id", data.get("toolCallId"))
    if role in ("tool", "function") and (call_id is not None or not ai_sdk.has_results(content)):
        # The Chat API cannot mark a failure. LangChain adds `status` for that, and AG-UI `error`.
        failed = data.get("is_error") or data.get("error") or data.get("status") == "error"
        value = data.get("error") if content in (None, "") else content
        yield from blocks.result(call_id, value, "failed" if failed else None)
    elif role == "reasoning":
        yield from blocks.said("assistant", [Thinking(str(content))] if content else [])
    elif role == "activity":
        yield LeftOut("activity messages")
    else:
        yield from blocks.said(role, _read_blocks(data))


def _read_blocks(data: dict[str, Any]) -> Iterator[Block]:
    thinking = data.get("reasoning_content") or data.get("reasoning")
    if thinking and isinstance(thinking, str):
        yield Thinking(thinking)
    content = data.get("content") or data.get("refusal")
    if isinstance(content, str):
        yield Text(content)
    elif content:
        for block in content if isinstance(content, list) else [content]:
            is_sdks = isinstance(block, dict) and str(block.get("type")).startswith("tool-")
            yield from ai_sdk.read_model_block(block) if is_sdks else blocks.read_block(block)
    if len(data) == 2 and "content" in data:  # Most messages have only that and a role.
        return
    yield from read_calls(data)
    for key, value in data.items():
        if value and key not in _PLAIN:
            if isinstance(value, list | dict) and blocks.may_be_a_call(key):
                raise FormatError(f"it is of a form that we do not know: it has {key[:80]!r}")
            if "content" not in data and not any(map(data.get, _CALLS)):
                yield blocks.unknown(key)


def read_calls(data: dict[str, Any]) -> Iterator[Block]:
    calls = blocks.listed(data.get("tool_calls") or data.get("toolCalls") or None, "tool_calls")
    if data.get("function_call"):  # The older format, which predates `tool_calls` and has no ids.
        calls = [*calls, {"function": data["function_call"]}]
    for call in calls:
        match call:
            case {"function": {"name": str(name)} as function}:
                yield blocks.call(call.get("id"), name, function.get("arguments"))
            case {"custom": {"name": str(name), "input": text}}:
                yield blocks.call(call.get("id"), name, {"input": text})
            case {"name": str(name), "args": arguments}:  # LangChain's.
                yield blocks.call(call.get("id"), name, arguments)
            case _:
                raise FormatError("a tool call has no 'function' with a 'name'")
