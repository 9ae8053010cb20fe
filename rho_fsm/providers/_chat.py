"""Requests in OpenAI's Chat Completions protocol, which most servers speak."""

from collections.abc import Mapping, Sequence
from typing import Any

import httpx
import msgspec
from attrs import evolve, frozen

from rho_fsm.messages import AssistantBlock, Image, Text, Thinking, ToolCall, ToolResultMessage
from rho_fsm.model import Request, ToolSpec
from rho_fsm.providers._adapter import CACHE_MARK, Adapter, effort_of, output_cap
from rho_fsm.providers._chat_reader import REASONING_FIELDS, ChatReader
from rho_fsm.providers._history import Input, data_url, images_of, parts, text_of
from rho_fsm.providers._json import Object, load_signature
from rho_fsm.providers._vendors import OPENAI, Vendor

_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIChat(Adapter):
    """`echo_reasoning` says whether a model's thinking goes back to it in later requests. By
    default it does, except at the vendors that refuse it.
    """

    api = "openai-completions"
    _home = OPENAI
    _path = "/chat/completions"

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        client: httpx.AsyncClient | None = None,
        echo_reasoning: bool | None = None,
    ) -> None:
        super().__init__(
            base_url=base_url,
            api_key=api_key,
            headers=headers,
            extra_body=extra_body,
            client=client,
        )
        if echo_reasoning is not None:
            self._vendor = evolve(self._vendor, echoes_reasoning=echo_reasoning)

    def _reader(self) -> ChatReader:
        return ChatReader()

    def _writer(self, request: Request) -> "_Writer":
        return _Writer(self._vendor, request.model.startswith(self._vendor.cache_marked_models))

    def _fields(self, request: Request) -> Object:
        vendor = self._vendor
        fields: Object = {"tools": [_tool(tool) for tool in request.tools] or None}
        if request.system:
            system = {"role": "system", "content": request.system}
            fields["messages"] = [_cached(system) if self._writer(request).marks_cache else system]
        if vendor.asks_for_usage:
            fields["stream_options"] = {"include_usage": True}
        if vendor.takes_cache_key:
            fields["prompt_cache_key"] = request.session_id[:64] or None
        if request.max_output_tokens:
            fields[vendor.cap_field] = output_cap(request.max_output_tokens, request.room)
        if effort := effort_of(request):
            fields |= vendor.effort(effort)
        return fields


@frozen
class _Writer:
    vendor: Vendor
    marks_cache: bool

    @property
    def call_id(self) -> str:
        return self.vendor.call_id

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        texts = [block for block in blocks if isinstance(block, Text)]
        text = "".join([block.text for block in texts])
        message: Object = {"role": "assistant", "content": text if text.strip() else None}
        for block in texts:
            message |= _extra_content(block)
        if calls := [_call(block) for block in blocks if isinstance(block, ToolCall)]:
            message["tool_calls"] = calls
            if self.vendor.requires_call_signature:
                calls[0].setdefault("extra_content", _UNSIGNED)
        if self.vendor.echoes_reasoning:
            message |= _reasoning([block for block in blocks if isinstance(block, Thinking)])
            if self.vendor.requires_reasoning:
                message.setdefault("reasoning_content", "")
        return [message]

    def input(self, messages: Sequence[Input], last: bool) -> list[Object]:
        results: list[Object] = []
        said: list[Object] = []
        for message in messages:
            content = parts(message)
            if isinstance(message, ToolResultMessage):
                text = text_of(content) or "(see the image below)"
                results.append({"role": "tool", "tool_call_id": message.call_id, "content": text})
                if images := images_of(content):  # A tool message cannot hold them.
                    said.append(_user([Text(f"From the tool call {message.call_id}:"), *images]))
            else:
                said.append(_user(content))
        if results and said and not self.vendor.user_may_follow_tool:
            results.append({"role": "assistant", "content": "I have the results."})
        items = results + said
        if last and self.marks_cache:
            items[-1] = _cached(items[-1])
        return items


def _tool(tool: ToolSpec) -> Object:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _call(call: ToolCall) -> Object:
    function = {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()}
    return {"id": call.id, "type": "function", "function": function} | _extra_content(call)


def _extra_content(block: Text | ToolCall) -> Object:
    extra = load_signature(block.signature, Object)
    return {"extra_content": extra} if extra else {}


def _reasoning(blocks: list[Thinking]) -> Object:
    """Thinking, in the field that it came in."""
    fields: Object = {}
    for block in blocks:
        if block.signature in REASONING_FIELDS:
            fields[block.signature] = fields.get(block.signature, "") + block.thinking
        elif details := load_signature(block.signature, list[Object]):
            fields.setdefault("reasoning_details", []).extend(details)
    return fields


def _user(content: Sequence[Text | Image]) -> Object:
    if not images_of(content):
        return {"role": "user", "content": text_of(content)}
    return {"role": "user", "content": [_part(part) for part in content]}


def _part(part: Text | Image) -> Object:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


def _cached(message: Object) -> Object:
    content = message["content"]
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in reversed(content):
        if part["type"] == "text":
            part |= CACHE_MARK
            break
    return message | {"content": content}
