"""Requests in OpenAI's Responses protocol, with nothing stored on the server."""

from collections.abc import Sequence

import msgspec
from attrs import frozen

from rho_fsm.messages import AssistantBlock, File, Text, Thinking, ToolCall, ToolResultMessage
from rho_fsm.model import Request, ToolSpec
from rho_fsm.providers._adapter import Adapter, output_cap
from rho_fsm.providers._effort import effort_for
from rho_fsm.providers._history import (
    Input,
    Part,
    attachments_of,
    data_url,
    parts,
    pdf_name,
    text_of,
)
from rho_fsm.providers._json import Object, load_signature
from rho_fsm.providers._responses_reader import ResponsesReader
from rho_fsm.providers._vendors import OPENAI, Dialect

_MIN_OUTPUT_CAP = 16


class OpenAIResponses(Adapter):
    """The Responses protocol. The model's reasoning is sent back, encrypted, with each request."""

    api = "openai-responses"
    _home = OPENAI
    _path = "/responses"
    _history_field = "input"

    def _reader(self) -> ResponsesReader:
        return ResponsesReader()

    def _writer(self, dialect: Dialect) -> "_Writer":
        return _Writer()

    def _fields(self, request: Request, dialect: Dialect) -> Object:
        fields: Object = {
            "store": False,
            "instructions": request.system or None,
            "tools": [_tool(tool) for tool in request.tools] or None,
        }
        if dialect.takes_cache_key:
            fields["prompt_cache_key"] = request.session_id[:64] or None
        if request.max_output_tokens:
            cap = output_cap(request.max_output_tokens, request.room)
            fields["max_output_tokens"] = max(cap, _MIN_OUTPUT_CAP)
        if dialect.reasons:
            fields["include"] = ["reasoning.encrypted_content"]
            if effort := effort_for(request.effort, dialect):
                summary = {} if effort == "none" else {"summary": "auto"}
                fields["reasoning"] = {"effort": effort} | summary
        return fields


def _tool(tool: ToolSpec) -> Object:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "strict": False} | function


@frozen
class _Writer:
    call_id: str = r"[a-zA-Z0-9_-]{1,64}"

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        items: list[Object] = []
        # The API refuses an item's id unless the reasoning before the item is sent too.
        reasoned = False
        for block in blocks:
            if isinstance(block, Thinking):
                item = load_signature(block.signature, Object) or {}
                if reasoned := bool(item.get("encrypted_content") or item.get("content")):
                    items.append(item)
            elif isinstance(block, ToolCall):
                items.append(_call(block, reasoned))
            elif isinstance(block, Text) and block.text.strip():
                items.append(_message(block, reasoned))
        # The API refuses reasoning that no other item follows.
        while items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def input(self, messages: Sequence[Input], last: bool) -> list[Object]:
        return [_input(message) for message in messages]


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


def _input(message: Input) -> Object:
    content = parts(message)
    if not isinstance(message, ToolResultMessage):
        return {"role": "user", "content": [_part(part) for part in content]}
    output = [_part(part) for part in content] if attachments_of(content) else text_of(content)
    return {"type": "function_call_output", "call_id": message.call_id, "output": output}


def _part(part: Part) -> Object:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, File):
        return {"type": "input_file", "filename": pdf_name(part), "file_data": data_url(part)}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
