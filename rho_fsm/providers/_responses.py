"""Requests in OpenAI's Responses protocol, with nothing stored on the server."""

from collections.abc import Sequence

import msgspec
from attrs import frozen

from rho_fsm.messages import (
    AssistantBlock,
    File,
    HostedCall,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
)
from rho_fsm.model import WEB_SEARCH, HostedSpec, Request, ToolSpec
from rho_fsm.providers._adapter import Adapter, output_cap
from rho_fsm.providers._effort import effort_for
from rho_fsm.providers._history import (
    Part,
    Results,
    attachments_of,
    data_url,
    in_words,
    own_blocks,
    pdf_name,
    text_of,
)
from rho_fsm.providers._json import Object, load_signature
from rho_fsm.providers._responses_reader import ResponsesReader
from rho_fsm.providers._strict import strict_schema
from rho_fsm.providers._vendors import OPENAI, Dialect

_MIN_OUTPUT_CAP = 16
_SOURCES, _OUTPUTS = "web_search_call.action.sources", "code_interpreter_call.outputs"


class OpenAIResponses(Adapter):
    """The Responses protocol. The model's reasoning is sent back, encrypted, with each request."""

    api = "openai-responses"
    _home = OPENAI
    _path = "/responses"
    _history_field = "input"

    def _reader(self) -> ResponsesReader:
        return ResponsesReader()

    def _writer(self, dialect: Dialect) -> "_Writer":
        return _Writer(dialect.reasons)

    def _fields(self, request: Request, dialect: Dialect) -> Object:
        tools = [_tool(tool, strict_schema(tool, request, dialect)) for tool in request.tools]
        fields: Object = {"store": False, "tools": [*tools, *map(_hosted, request.hosted)] or None}
        if dialect.caches_instructions:
            fields["instructions"] = request.system or None
        elif request.system:
            fields["input"] = [{"role": "developer", "content": [_part(Text(request.system))]}]
        if request.must_call and dialect.forces_calls:
            fields["tool_choice"] = "required"
        if dialect.takes_cache_key:
            fields["prompt_cache_key"] = request.session_id[:64] or None
        if request.max_output_tokens:
            cap = output_cap(request.max_output_tokens, request.room)
            fields["max_output_tokens"] = max(cap, _MIN_OUTPUT_CAP)
        include = [_SOURCES if tool.name == WEB_SEARCH else _OUTPUTS for tool in request.hosted]
        if dialect.reasons:
            include.append("reasoning.encrypted_content")
            if effort := effort_for(request.effort, dialect):
                summary = {} if effort == "none" else {"summary": "auto"}
                fields["reasoning"] = {"effort": effort} | summary
        return fields | {"include": include or None}


def _tool(tool: ToolSpec, strict: Object | None) -> Object:
    named = {"type": "function", "name": tool.name, "description": tool.description}
    return named | {"parameters": strict or tool.parameters, "strict": strict is not None}


def _hosted(tool: HostedSpec) -> Object:
    if tool.name != WEB_SEARCH:
        return {"type": "code_interpreter", "container": {"type": "auto"}}
    domains = {"filters": {"allowed_domains": tool.allowed_domains}} if tool.allowed_domains else {}
    return {"type": "web_search"} | domains


@frozen
class _Writer:
    reasons: bool
    call_id: str = r"[a-zA-Z0-9_-]{1,64}"
    resumes: bool = False

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        items: list[Object] = []
        # The API refuses an item's id unless the reasoning before the item is sent too.
        reasoned = False
        for block in blocks:
            if isinstance(block, Thinking):
                item = load_signature(block.signature, Object) or {}
                if reasoned := bool(item.get("encrypted_content") or item.get("content")):
                    items.append(item)
            elif isinstance(block, HostedCall):
                own = own_blocks(block) if reasoned or not self.reasons else []
                items += own or [_message(in_words(block), with_id=False)]
            elif isinstance(block, ToolCall):
                items.append(_call(block, reasoned))
            elif isinstance(block, Text) and block.text.strip():
                items.append(_message(block, reasoned))
        # The API refuses reasoning that no other item follows.
        while items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def input(self, results: Results, prompts: list[list[Part]], last: bool) -> list[Object]:
        said = [{"role": "user", "content": [*map(_part, content)]} for content in prompts]
        return [*(_result(message, content) for message, content in results), *said]


def _call(call: ToolCall, with_id: bool) -> Object:
    item = {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": msgspec.json.encode(call.arguments).decode(),
        "status": "completed",  # Without it, newer models drop the reasoning that follows.
    }
    if with_id and call.signature and call.signature.startswith("fc"):
        item["id"] = call.signature
    return item


def _message(text: Text, with_id: bool) -> Object:
    content = [{"type": "output_text", "text": text.text, "annotations": []}]
    item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
    signed = load_signature(text.signature, Object) or {"id": text.signature}
    kept = ("id", "phase") if with_id else ("phase",)
    return item | {key: signed[key] for key in kept if signed.get(key)}


def _result(message: ToolResultMessage, content: list[Part]) -> Object:
    output = [_part(part) for part in content] if attachments_of(content) else text_of(content)
    return {"type": "function_call_output", "call_id": message.call_id, "output": output}


def _part(part: Part) -> Object:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, File):
        return {"type": "input_file", "filename": pdf_name(part), "file_data": data_url(part)}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
