"""Requests in Anthropic's Messages protocol."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from attrs import frozen

from rho_fsm.messages import AssistantBlock, Image, Text, Thinking, ToolCall, ToolResultMessage
from rho_fsm.model import ProviderError, Request, ToolSpec
from rho_fsm.providers._adapter import CACHE_MARK, Adapter, effort_of, output_cap
from rho_fsm.providers._anthropic_reader import AnthropicReader
from rho_fsm.providers._history import Input, images_of, parts, text_of
from rho_fsm.providers._json import Object
from rho_fsm.providers._vendors import ANTHROPIC

_COMBINATORS = ("anyOf", "oneOf", "allOf")

# A cap is required, and one above the model's own is refused. The first match counts.
_DEFAULT_CAPS = (("claude-3-(haiku|sonnet|opus)", 4096), ("claude-(?!3-5)", 32000), ("", 8192))
_ADAPTIVE = r"claude-(?!3|[a-z]+-4([-.][0-5])?(?![-.]\d\d?\b)\b)"  # From 4.6 on.
_LEAST_BUDGET = 1024
_BUDGETS = {
    "minimal": _LEAST_BUDGET,
    "low": 2048,
    "medium": 8192,
    "high": 16384,
    "xhigh": 24576,
    "max": 30720,
}


class Anthropic(Adapter):
    """`base_url` has no `/v1`, as in Anthropic's own SDK."""

    api = "anthropic-messages"
    _home = ANTHROPIC
    _path = "/v1/messages"
    _key_header = "x-api-key"
    _headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}

    def _reader(self) -> AnthropicReader:
        return AnthropicReader()

    def _writer(self, request: Request) -> "_Writer":
        return _Writer()

    def _fields(self, request: Request) -> Object:
        default = next(cap for pattern, cap in _DEFAULT_CAPS if re.search(pattern, request.model))
        cap = output_cap(request.max_output_tokens or default, request.room)
        fields: Object = {"max_tokens": cap}
        if request.system and request.system.strip():
            fields["system"] = [_part(Text(request.system)) | CACHE_MARK]
        if request.tools:
            fields["tools"] = [_tool(tool) for tool in request.tools]
            fields["tools"][-1] |= CACHE_MARK
        if effort := effort_of(request):
            fields |= _thinking(request.model, effort, cap)
        return fields


def _thinking(model: str, effort: str, cap: int) -> Object:
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    if re.search(_ADAPTIVE, model):
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": "low" if effort == "minimal" else effort},
        }
    if effort not in _BUDGETS:
        raise ProviderError(f"unknown effort {effort!r}: use none, {', '.join(_BUDGETS)}")
    budget = min(_BUDGETS[effort], cap - _LEAST_BUDGET)  # The answer needs room too.
    if budget < _LEAST_BUDGET:
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _tool(tool: ToolSpec) -> Object:
    # Alternatives are refused at the root, so only their properties are shown to the model.
    schema = {key: value for key, value in tool.parameters.items() if key not in _COMBINATORS}
    properties: Object = {}
    for key in _COMBINATORS:
        for branch in tool.parameters.get(key, ()):
            properties |= branch.get("properties", {}) if isinstance(branch, dict) else {}
    schema |= {"type": "object", "properties": properties | schema.get("properties", {})}
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


@frozen
class _Writer:
    call_id: str = r"[a-zA-Z0-9_-]{1,64}"

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        return [{"role": "assistant", "content": list(filter(None, map(_block, blocks)))}]

    def input(self, messages: Sequence[Input], last: bool) -> list[Object]:
        results: list[Object] = []
        said: list[Text | Image] = []
        for message in messages:
            content = parts(message)
            if not isinstance(message, ToolResultMessage):
                said += content
                continue
            if message.is_error and (images := images_of(content)):  # Refused inside an error.
                said += images
                content = [Text(text_of(content) or "(see the image below)")]
            results.append(_result(message, content))
        blocks = results + [_part(part) for part in said]
        if last:
            blocks[-1] |= CACHE_MARK
        return [{"role": "user", "content": blocks}]


def _result(message: ToolResultMessage, content: list[Text | Image]) -> Object:
    return {
        "type": "tool_result",
        "tool_use_id": message.call_id,
        "content": [_part(part) for part in content] if images_of(content) else text_of(content),
        "is_error": message.is_error,
    }


def _block(block: AssistantBlock) -> Object | None:
    match block:
        case Text() if block.text.strip():
            return _part(block)
        case ToolCall():
            call = {"id": block.id, "name": block.name, "input": block.arguments}
            return {"type": "tool_use"} | call
        case Thinking() if block.signature and block.redacted:
            return {"type": "redacted_thinking", "data": block.signature}
        case Thinking() if block.signature:
            return {"type": "thinking", "thinking": block.thinking, "signature": block.signature}
    return None


def _part(part: Text | Image) -> Object:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
    return {"type": "image", "source": source}
