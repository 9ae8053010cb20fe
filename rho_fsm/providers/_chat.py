"""Requests in OpenAI's Chat Completions protocol, which most servers speak."""

from collections.abc import Sequence
from typing import Unpack

import msgspec
from attrs import frozen

from rho_fsm.messages import AssistantBlock, File, Text, Thinking, ToolCall
from rho_fsm.model import Request, ToolSpec
from rho_fsm.providers._adapter import CACHE_MARK, Adapter, Options, output_cap
from rho_fsm.providers._chat_reader import REASONING_FIELDS, ChatReader
from rho_fsm.providers._effort import effort_for
from rho_fsm.providers._history import (
    Part,
    Results,
    attachments_of,
    data_url,
    pdf_name,
    text_of,
)
from rho_fsm.providers._json import Object, load_signature
from rho_fsm.providers._strict import strict_schema
from rho_fsm.providers._think_tags import CLOSE, OPEN
from rho_fsm.providers._vendors import OPENAI, Dialect

_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIChat(Adapter):
    """`echo_reasoning` says whether a model's thinking goes back to it in later requests. By
    default it does, except at the vendors that refuse it.
    """

    api = "openai-completions"
    _home = OPENAI
    _path = "/chat/completions"
    _has_hosted_tools = False
    _echo_reasoning: bool | None = None

    def __init__(self, *, echo_reasoning: bool | None = None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self._echo_reasoning = echo_reasoning

    def _dialect(self, model: str) -> Dialect:
        dialect, echo = super()._dialect(model), self._echo_reasoning
        return dialect if echo is None else dialect._replace(echoes_reasoning=echo)

    def _reader(self) -> ChatReader:
        return ChatReader()

    def _writer(self, dialect: Dialect) -> "_Writer":
        return _Writer(dialect)

    def _fields(self, request: Request, dialect: Dialect) -> Object:
        tools = [_tool(tool, strict_schema(tool, request, dialect)) for tool in request.tools]
        fields: Object = {"tools": tools or None}
        if request.must_call and dialect.forces_calls:
            fields["tool_choice"] = "required"
        if request.tools:
            fields |= dialect.with_tools
        if request.system:
            system = {"role": "system", "content": request.system}
            fields["messages"] = [_cached(system) if dialect.marks_cache else system]
        if dialect.asks_for_usage:
            fields["stream_options"] = {"include_usage": True}
        if dialect.takes_cache_key:
            fields["prompt_cache_key"] = request.session_id[:64] or None
        if request.max_output_tokens:
            fields[dialect.cap_field] = output_cap(request.max_output_tokens, request.room)
        if effort := effort_for(request.effort, dialect):
            fields |= _effort_fields(effort, dialect)
        return fields


@frozen
class _Writer:
    dialect: Dialect
    resumes: bool = False

    @property
    def call_id(self) -> str:
        return self.dialect.call_id

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        texts = [block for block in blocks if isinstance(block, Text)]
        text = "".join([block.text for block in texts])
        message: Object = {"role": "assistant", "content": text if text.strip() else None}
        for block in texts:
            message |= _extra_content(block)
        if calls := [_call(block) for block in blocks if isinstance(block, ToolCall)]:
            message["tool_calls"] = calls
            if self.dialect.requires_call_signature:
                calls[0].setdefault("extra_content", _UNSIGNED)
        if self.dialect.echoes_reasoning:
            message |= _reasoning([block for block in blocks if isinstance(block, Thinking)], text)
            if self.dialect.requires_reasoning:
                message.setdefault("reasoning_content", "")
        return [message]

    def input(self, results: Results, prompts: list[list[Part]], last: bool) -> list[Object]:
        items: list[Object] = []
        moved: list[list[Part]] = []
        for message, content in results:
            text = text_of(content) or "(see the attachment below)"
            items.append({"role": "tool", "tool_call_id": message.call_id, "content": text})
            if images := attachments_of(content):  # A tool message cannot hold attachments.
                moved.append([Text(f"From the tool call {message.call_id}:"), *images])
        if results and (moved or prompts) and not self.dialect.user_may_follow_tool:
            items.append({"role": "assistant", "content": "I have the results."})
        items += map(self._user, moved + prompts)
        if last and self.dialect.marks_cache:
            items[-1] = _cached(items[-1])
        return items

    def _user(self, content: Sequence[Part]) -> Object:
        if not attachments_of(content):
            return {"role": "user", "content": text_of(content)}
        return {"role": "user", "content": [self._part(part) for part in content]}

    def _part(self, part: Part) -> Object:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        url = data_url(part)
        if not isinstance(part, File) or self.dialect.pdf_part == "image_url":
            return {"type": "image_url", "image_url": {"url": url}}
        if self.dialect.pdf_part == "document_url":
            return {"type": "document_url", "document_url": url, "document_name": pdf_name(part)}
        return {"type": "file", "file": {"filename": pdf_name(part), "file_data": url}}


def _effort_fields(effort: str, dialect: Dialect) -> Object:
    if effort == "none" and dialect.thinking_off:
        return dict(dialect.thinking_off)
    outer, _, inner = dialect.effort_field.partition(".")
    level: Object = {outer: {inner: effort} if inner else effort} if outer else {}
    return {**dialect.thinking_on, **level}


def _tool(tool: ToolSpec, strict: Object | None) -> Object:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    held = {"parameters": strict, "strict": True} if strict else {}
    return {"type": "function", "function": function | held}


def _call(call: ToolCall) -> Object:
    function = {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()}
    return {"id": call.id, "type": "function", "function": function} | _extra_content(call)


def _extra_content(block: Text | ToolCall) -> Object:
    extra = load_signature(block.signature, Object)
    return {"extra_content": extra} if extra else {}


def _reasoning(blocks: list[Thinking], text: str) -> Object:
    """Encode thinking in the form in which it arrived. The reader put that in its signature."""
    fields: Object = {}
    chunks: list[Object] = []
    for block in blocks:
        if block.signature in REASONING_FIELDS:
            fields[block.signature] = fields.get(block.signature, "") + block.thinking
        elif block.signature == OPEN:
            fields["content"] = text = f"{OPEN}{block.thinking}{CLOSE}\n\n{text}"
        elif details := load_signature(block.signature, list[Object]):
            fields.setdefault("reasoning_details", []).extend(details)
        elif chunk := load_signature(block.signature, Object):
            chunks.append(chunk | {"thinking": [{"type": "text", "text": block.thinking}]})
    if chunks:
        fields["content"] = chunks + ([{"type": "text", "text": text}] if text.strip() else [])
    return fields


def _cached(message: Object) -> Object:
    content = message["content"]
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in reversed(content):
        if part["type"] == "text":
            part |= CACHE_MARK
            break
    return message | {"content": content}
