"""Requests in Anthropic's Messages protocol."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from attrs import frozen

from rho_fsm.messages import AssistantBlock, File, Text, Thinking, ToolCall, ToolResultMessage
from rho_fsm.model import ProviderError, Request, ToolSpec
from rho_fsm.providers._adapter import CACHE_MARK, Adapter, output_cap
from rho_fsm.providers._anthropic_reader import AnthropicReader
from rho_fsm.providers._effort import LEVELS, effort_for
from rho_fsm.providers._history import Input, Part, attachments_of, parts, text_of
from rho_fsm.providers._json import Object
from rho_fsm.providers._vendors import ANTHROPIC, Dialect

_COMBINATORS = ("anyOf", "oneOf", "allOf")

_MIN_BUDGET = 1024
_BUDGETS = {
    "minimal": _MIN_BUDGET,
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

    def _writer(self, dialect: Dialect) -> "_Writer":
        return _Writer()

    def _fields(self, request: Request, dialect: Dialect) -> Object:
        cap = output_cap(request.max_output_tokens or dialect.output_limit, request.room)
        fields: Object = {"max_tokens": cap}
        if request.system and request.system.strip():
            fields["system"] = [_part(Text(request.system)) | CACHE_MARK]
        if request.tools:
            fields["tools"] = [_tool(tool) for tool in request.tools]
            fields["tools"][-1] |= CACHE_MARK
        if effort := effort_for(request.effort, dialect):
            fields |= _thinking(dialect, effort, cap)
        return fields


def _thinking(dialect: Dialect, effort: str, cap: int) -> Object:
    if effort == "none":
        return {"thinking": {"type": dialect.no_thinking}}
    if dialect.adaptive_thinking:
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": effort},
        }
    if effort not in _BUDGETS:
        raise ProviderError(f"unknown effort {effort!r}: {LEVELS}")
    budget = min(_BUDGETS[effort], cap - _MIN_BUDGET)  # The answer needs room too.
    if budget < _MIN_BUDGET:
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _tool(tool: ToolSpec) -> Object:
    # The API refuses anyOf, oneOf and allOf at the root of a schema, so the model is shown only the
    # properties of their branches.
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
        said: list[Part] = []
        for message in messages:
            content = parts(message)
            if not isinstance(message, ToolResultMessage):
                said += content
                continue
            # The API refuses attachments inside an error result, so they are sent after it.
            if message.is_error and (images := attachments_of(content)):
                said += images
                content = [Text(text_of(content) or "(see the image below)")]
            results.append(_result(message, content))
        blocks = results + [_part(part) for part in said]
        if last:
            blocks[-1] |= CACHE_MARK
        return [{"role": "user", "content": blocks}]


def _result(message: ToolResultMessage, content: list[Part]) -> Object:
    return {
        "type": "tool_result",
        "tool_use_id": message.call_id,
        "content": [_part(part) for part in content]
        if attachments_of(content)
        else text_of(content),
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


def _part(part: Part) -> Object:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
    if isinstance(part, File):
        return {"type": "document", "source": source} | ({"title": part.name} if part.name else {})
    return {"type": "image", "source": source}
