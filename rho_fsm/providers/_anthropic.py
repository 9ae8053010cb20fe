"""Requests in Anthropic's Messages protocol."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import ClassVar

from attrs import frozen

from rho_fsm.messages import (
    AssistantBlock,
    AssistantMessage,
    File,
    HostedCall,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
)
from rho_fsm.model import WEB_SEARCH, HostedSpec, ProviderError, Request, ToolSpec
from rho_fsm.providers._adapter import CACHE_MARK, Adapter, output_cap
from rho_fsm.providers._anthropic_reader import AnthropicReader
from rho_fsm.providers._effort import LEVELS, effort_for
from rho_fsm.providers._history import (
    Part,
    Results,
    attachments_of,
    in_words,
    own_blocks,
    text_of,
)
from rho_fsm.providers._json import Object, load_signature
from rho_fsm.providers._strict import strict_schema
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
        tools = [*map(_hosted, request.hosted)]
        tools += [_tool(tool, strict_schema(tool, request, dialect)) for tool in request.tools]
        if tools:
            fields["tools"] = [*tools[:-1], tools[-1] | CACHE_MARK]
        effort = effort_for(request.effort, dialect)
        if effort:
            fields |= _thinking(dialect, effort, cap)
        thinks = effort not in (None, "none") or "thinking" in self._extra_body
        if request.must_call and dialect.forces_calls and not thinks:
            fields["tool_choice"] = {"type": "any"}  # It cannot be combined with thinking.
        return fields | {"container": _container(request)}


def _container(request: Request) -> str | None:
    """The sandbox in which the latest reply left code running. Older ones may have expired."""
    replies = (each for each in reversed(request.messages) if isinstance(each, AssistantMessage))
    calls = next(replies, AssistantMessage()).hosted_calls
    blocks = (block for call in calls if not call.completed for block in own_blocks(call))
    return next((block.get("id") for block in blocks if block.get("type") == "container"), None)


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


def _hosted(tool: HostedSpec) -> Object:
    # Later versions of the search run code of their own, which the agent may not have been given.
    kind = "web_search_20250305" if tool.name == WEB_SEARCH else "code_execution_20250825"
    domains = {"allowed_domains": tool.allowed_domains} if tool.allowed_domains else {}
    return {"type": kind, "name": tool.name} | domains


def _tool(tool: ToolSpec, strict: Object | None) -> Object:
    named = {"name": tool.name, "description": tool.description}
    if strict:
        return named | {"input_schema": strict, "strict": True}
    # The API refuses anyOf, oneOf and allOf at the root of a schema, so the model is shown only the
    # properties of their branches.
    schema = {key: value for key, value in tool.parameters.items() if key not in _COMBINATORS}
    properties: Object = {}
    for key in _COMBINATORS:
        for branch in tool.parameters.get(key, ()):
            properties |= branch.get("properties", {}) if isinstance(branch, dict) else {}
    schema |= {"type": "object", "properties": properties | schema.get("properties", {})}
    return named | {"input_schema": schema}


@frozen
class _Writer:
    call_id: str = r"[a-zA-Z0-9_-]{1,64}"
    resumes: bool = True

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        return [{"role": "assistant", "content": [each for b in blocks for each in _sent(b)]}]

    def input(self, results: Results, prompts: list[list[Part]], last: bool) -> list[Object]:
        blocks: list[Object] = []
        moved: list[Part] = []
        for message, content in results:
            # The API refuses attachments inside an error result, so they are sent after it.
            if message.is_error and (images := attachments_of(content)):
                moved += images
                content = [Text(text_of(content) or "(see the attachment below)")]
            blocks.append(_result(message, content))
        blocks += map(_part, chain(moved, *prompts))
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


def _sent(block: AssistantBlock) -> list[Object]:
    match block:
        case Text() if (cited := load_signature(block.signature, list[Object])) is not None:
            return [_part(block) | ({"citations": cited} if cited else {})]
        case Text() if block.text.strip():
            return [_part(block)]
        case ToolCall(call_id, name, arguments):
            return [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}]
        case HostedCall():
            own = [each for each in own_blocks(block) if each.get("type") != "container"]
            return own or [_part(in_words(block))]
        case Thinking() if block.signature and block.redacted:
            return [{"type": "redacted_thinking", "data": block.signature}]
        case Thinking() if block.signature:
            return [{"type": "thinking", "thinking": block.thinking, "signature": block.signature}]
    return []


def _part(part: Part) -> Object:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
    if isinstance(part, File):
        return {"type": "document", "source": source} | ({"title": part.name} if part.name else {})
    return {"type": "image", "source": source}
