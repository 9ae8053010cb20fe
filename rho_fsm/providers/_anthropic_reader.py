"""Reads a stream of Anthropic's Messages protocol."""

from typing import Any

import msgspec
from msgspec import Struct, field

from rho_fsm.model import Reply
from rho_fsm.providers._json import decode, dump, garbled
from rho_fsm.providers._reader import Block, Reader, event_type, usage


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Message(Struct):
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


class _Event(Struct):
    index: int | None = None
    message: _Message | None = None
    content_block: _Content | None = None
    delta: _Content = field(default_factory=_Content)
    usage: _Usage | None = None


_EVENT = msgspec.json.Decoder(_Event)


class AnthropicReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._at: dict[int | None, Block | None] = {}  # None for a kind that we pass over.
        self._first_inputs: dict[Block, str] = {}
        self._signatures: dict[Block, list[str]] = {}
        self._counts: list[int | None] = [None] * 4

    def read(self, data: bytes) -> None:
        match event_type(data):
            case "content_block_delta":
                event = decode(_EVENT, data)
                self._extend(event.index, event.delta)
            case "content_block_start":
                event = decode(_EVENT, data)
                self._start(event.index, event.content_block or _Content())
            case "message_start":
                self._read_usage((decode(_EVENT, data).message or _Message()).usage)
            case "message_delta":
                event = decode(_EVENT, data)
                self.stop_reason = event.delta.stop_reason or self.stop_reason
                self._read_usage(event.usage)
            case "message_stop":
                self.ended = True

    def reply(self) -> Reply:
        for call, whole in self._first_inputs.items():
            call.pieces = call.pieces or [whole]  # Otherwise it was a placeholder.
        for block, pieces in self._signatures.items():
            block.signature = "".join(pieces)
        return super().reply()

    def _start(self, index: int | None, content: _Content) -> None:
        self._count(content.type or "block")
        block = None
        if content.type == "text":
            block = self._open("text")
        elif content.type == "thinking":
            block = self._open("thinking")
        elif content.type == "redacted_thinking":
            block = self._open("thinking")
            block.redacted, block.signature = True, self._count(str(content.data or ""))
        elif content.type == "tool_use":
            block = self._open("call")
            block.id, block.name = self._count(content.id), self._count(content.name)
            if content.input:
                self._first_inputs[block] = self._count(dump(content.input))
        self._at[index] = block
        if block:
            self._extend(index, content)

    def _extend(self, index: int | None, delta: _Content) -> None:
        self._say("text", delta.text)
        self._say("thinking", delta.thinking)
        if not (delta.partial_json or delta.signature):
            return
        if index not in self._at:
            raise garbled("a delta came for a block that had not started")
        block = self._at[index]
        if block and block.kind == "call":
            self._add_arguments(block, delta.partial_json)
        elif block and delta.signature:
            self._signatures.setdefault(block, []).append(self._count(delta.signature))
        else:
            self._count(delta.partial_json)

    def _read_usage(self, reported: _Usage | None) -> None:
        if reported:
            pairs = zip(self._counts, msgspec.structs.astuple(reported), strict=True)
            self._counts = [old if new is None else new for old, new in pairs]
            self.usage = usage(*self._counts)
