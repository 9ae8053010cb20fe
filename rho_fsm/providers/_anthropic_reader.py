"""Reads a stream of Anthropic's Messages protocol."""

from typing import Any

import msgspec
from msgspec import Struct, field

from rho_fsm.model import CODE_EXECUTION, WEB_SEARCH, Reply
from rho_fsm.providers._json import Object, bounded, decode, dump, garbled
from rho_fsm.providers._reader import (
    Block,
    Reader,
    citations,
    event_type,
    listed,
    parse_arguments,
    second_reply,
    usage,
)


class _Counts(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Iteration(_Counts):
    type: str = "message"


class _ServerUse(Struct):
    web_search_requests: int | None = None


class _Usage(_Counts):
    server_tool_use: _ServerUse | None = None
    iterations: list[_Iteration] | None = None


class _Message(Struct):
    id: Any = None
    model: Any = None
    content: list[Object] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Content(Struct):
    """The start of a block, or a delta."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: Any = None
    citation: Object | None = None
    citations: list[Object] | None = None
    container: Any = None


class _Event(Struct):
    index: int | None = None
    message: _Message | None = None
    content_block: _Content | None = None
    delta: _Content = field(default_factory=_Content)
    usage: _Usage | None = None


class _Start(Struct):
    content_block: Object | None = None


_EVENT = msgspec.json.Decoder(_Event)
_START = msgspec.json.Decoder(_Start)


class AnthropicReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._by_index: dict[int | None, Block] = {}
        self._first_inputs: dict[Block, str] = {}
        self._signatures: dict[Block, list[str]] = {}
        self._cited: dict[Block, list[Object]] = {}
        self._container: Any = None
        self._counts: list[int | None] = [None] * 4
        self._message_ids: list[Any] = []  # Of each `message_start`.

    def read(self, data: bytes) -> None:
        match event_type(data):
            case "content_block_delta":
                event = decode(_EVENT, data)
                self._extend(event.index, event.delta)
            case "content_block_start":
                event = decode(_EVENT, data)
                self._start(event.index, event.content_block or _Content(), data)
            case "message_start":
                message = decode(_EVENT, data).message or _Message()
                self._message_ids.append(message.id)
                if message.id and self._message_ids[0] not in (None, message.id):
                    raise second_reply()
                self._identify(message.model, message.id)
                self._read_usage(message.usage)
                self.stop_reason = message.stop_reason or self.stop_reason
                for index, whole in enumerate(message.content or ()):
                    start = dump({"content_block": whole}).encode()
                    self._start(index, decode(_EVENT, start).content_block or _Content(), start)
            case "message_delta":
                event = decode(_EVENT, data)
                self.stop_reason = event.delta.stop_reason or self.stop_reason
                self._container = event.delta.container or self._container
                if isinstance(details := event.delta.stop_details, dict):
                    said = [details.get("explanation"), details.get("category")]
                    self._explanation = "; category ".join(str(text) for text in said if text)
                self._read_usage(event.usage)
            case "message_stop":
                self.ended = True

    def reply(self) -> Reply:
        for call, whole in self._first_inputs.items():
            # If arguments were streamed, the initial input was only a placeholder.
            if not call.pieces and call.kind == "call":
                self._add_arguments(call, whole)
            elif not call.pieces:
                call.pieces = [whole]
        for block, pieces in self._signatures.items():
            block.signature = "".join(pieces)
        for text, cited in self._cited.items():
            text.signature, text.citations = dump(cited), citations(cited, quote="cited_text")
        blocks = self._blocks
        for before, block, after in zip(blocks, blocks[1:], blocks[2:], strict=False):
            # Without it the two would be side by side, which counts as a change to the thinking.
            if block.kind == "text" and before.kind == after.kind == "thinking":
                block.signature, block.kept_if_empty = block.signature or "[]", True
        for call in self._hosted.values():
            if call.pieces:
                call.raw[0]["input"] = parse_arguments(call.text)[0]
            if isinstance(self._container, dict) and not call.completed:
                call.raw.append({"type": "container", "id": self._container.get("id")})
        return super().reply()

    def _start(self, index: int | None, content: _Content, data: bytes) -> None:
        # A repeated `message_start` is harmless, unless the blocks then start over.
        if len(self._message_ids) > 1 and index in self._by_index:
            raise second_reply()
        self._emit_hidden(content.type or "block")
        if content.type == "text":
            block = self._open("text")
        elif content.type == "thinking":
            block = self._open("thinking")
        elif content.type == "redacted_thinking":
            block = self._open("thinking")
            block.redacted, block.signature = True, self._emit_hidden(str(content.data or ""))
        elif content.type == "tool_use":
            block = self._open("call")
            block.id, block.name = self._emit_hidden(content.id), self._emit_hidden(content.name)
            if content.input:
                self._first_inputs[block] = self._emit_hidden(dump(content.input))
        elif content.type.endswith("_tool_use"):
            name = _hosted_name(content.name or "") if content.type != "mcp_tool_use" else "mcp"
            block = self._start_hosted(content.id, name, None, _raw(data))
            self._first_inputs[block] = dump(content.input or {})
        elif content.type.endswith("_tool_result"):
            raw, name = _raw(data), _hosted_name(content.type.removesuffix("_tool_result"))
            return self._end_hosted(raw.get("tool_use_id"), name, _result_in(name, raw), raw)
        else:
            block = Block("hosted")  # Of a kind that we do not know, so it is not in the reply.
        self._by_index[index] = block
        if block.kind != "hosted":
            self._extend(index, content)

    def _extend(self, index: int | None, delta: _Content) -> None:
        self._emit("text", delta.text)
        self._emit("thinking", delta.thinking)
        if not (delta.partial_json or delta.signature or delta.citation or delta.citations):
            return
        if index not in self._by_index:
            raise garbled("a delta came for a block that had not started")
        block = self._by_index[index]
        if cited := delta.citations or (delta.citation and [delta.citation]):
            self._emit_hidden(dump(cited))
            self._cited.setdefault(block, []).extend(bounded(cited))
        elif block.kind == "hosted":
            block.pieces.append(self._emit_hidden(delta.partial_json))
        elif block.kind == "call":
            self._add_arguments(block, delta.partial_json)
        elif delta.signature:
            self._signatures.setdefault(block, []).append(self._emit_hidden(delta.signature))
        else:
            self._emit_hidden(delta.partial_json)

    def _read_usage(self, reported: _Usage | None) -> None:
        if reported:
            pairs = zip(self._counts, _counts_of(reported), strict=True)
            self._counts = [old if new is None else new for old, new in pairs]
            self.usage = usage(*self._counts)
            for each in reported.iterations or ():
                if each.type != "message":  # An advisor's tokens, say, are in no other count.
                    self.usage += usage(*_counts_of(each))
            if reported.server_tool_use:
                self._searches = reported.server_tool_use.web_search_requests


def _counts_of(reported: _Counts) -> tuple[int | None, ...]:
    return msgspec.structs.astuple(reported)[:4]


def _raw(data: bytes) -> Object:
    raw: Object = bounded(decode(_START, data).content_block or {})
    return raw


def _hosted_name(name: str) -> str:
    return CODE_EXECUTION if name.endswith("code_execution") else name


def _result_in(name: str, block: Object) -> str | None:
    content = block.get("content")
    fields = content if isinstance(content, dict) else {}
    if block.get("is_error") or "error_code" in fields:
        return None
    if name == WEB_SEARCH:
        return listed(citations(content))
    return f"{fields.get('stdout', '')}{fields.get('stderr', '')}"
