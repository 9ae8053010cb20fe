"""Reads a stream of Anthropic's Messages protocol."""

from typing import Any

import msgspec
from msgspec import Struct, field

from rho_fsm.base.text import mend
from rho_fsm.messages import NO_USAGE
from rho_fsm.model import ProviderError, Reply
from rho_fsm.providers._json import Object, bounded, decode, dump, garbled
from rho_fsm.providers._reader import (
    Block,
    Reader,
    event_type,
    parse_arguments,
    second_reply,
    usage,
)


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Message(Struct):
    id: Any = None
    model: Any = None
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
_MAX_PAUSES = 10


class AnthropicReader(Reader):
    """Builds one reply from the messages of a turn.

    When the server runs its own tools, a turn may arrive as several messages. Each message but the
    last ends with a pause.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_index: dict[int | None, Block] = {}
        self._turn: list[Block] = []  # Every block, in order, to send back after a pause.
        # The blocks of server-side tools, each with its opening JSON. They are not in the reply.
        self._server_blocks: dict[Block, Object] = {}
        self._pauses = 0
        self._earlier_usage = NO_USAGE
        self._first_inputs: dict[Block, str] = {}
        self._signatures: dict[Block, list[str]] = {}
        self._counts: list[int | None] = [None] * 4
        self._message_ids: list[Any] = []  # Of each `message_start` since the last pause.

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
            case "message_delta":
                event = decode(_EVENT, data)
                self.stop_reason = event.delta.stop_reason or self.stop_reason
                if isinstance(details := event.delta.stop_details, dict):
                    said = [details.get("explanation"), details.get("category")]
                    self._explanation = "; category ".join(str(text) for text in said if text)
                self._read_usage(event.usage)
            case "message_stop":
                self.ended = True

    @property
    def has_output(self) -> bool:
        return bool(self._turn or self._blocks)

    def resume(self) -> list[Object]:
        if self.stop_reason != "pause_turn":
            return []
        self._finish_blocks()
        if not (content := list(filter(None, map(self._as_sent, self._turn)))):
            return []
        self._pauses += 1
        if self._pauses > _MAX_PAUSES:
            raise ProviderError(f"the server paused the turn more than {_MAX_PAUSES} times")
        self.stop_reason, self.ended, self._by_index, self._message_ids = None, False, {}, []
        self._earlier_usage, self._counts = self.usage, [None] * 4
        return [{"role": "assistant", "content": content}]

    def reply(self) -> Reply:
        self._finish_blocks()
        return super().reply()

    def _finish_blocks(self) -> None:
        for call, whole in self._first_inputs.items():
            # If arguments were streamed, the initial input was only a placeholder.
            if not call.pieces:
                self._add_arguments(call, whole)
        for block, pieces in self._signatures.items():
            block.signature = "".join(pieces)

    def _as_sent(self, block: Block) -> Object | None:
        if block.kind == "text":
            return {"type": "text", "text": mend(block.text)} if block.text.strip() else None
        if block.redacted:
            return {"type": "redacted_thinking", "data": block.signature}
        if block.kind == "thinking":
            return {"type": "thinking", "thinking": mend(block.text), "signature": block.signature}
        call: Object = {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
        streamed = {"input": parse_arguments(block.text)[0]} if block.pieces else {}
        return self._server_blocks.get(block, call) | streamed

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
        else:
            block = Block("call")
            self._server_blocks[block] = bounded(decode(_START, data).content_block or {})
            self._emit_hidden(dump(self._server_blocks[block]))
        self._by_index[index] = block
        self._turn.append(block)
        if block not in self._server_blocks:
            self._extend(index, content)

    def _extend(self, index: int | None, delta: _Content) -> None:
        self._emit("text", delta.text)
        self._emit("thinking", delta.thinking)
        if not (delta.partial_json or delta.signature):
            return
        if index not in self._by_index:
            raise garbled("a delta came for a block that had not started")
        block = self._by_index[index]
        if block in self._server_blocks:
            block.pieces.append(self._emit_hidden(delta.partial_json))
        elif block.kind == "call":
            self._add_arguments(block, delta.partial_json)
        elif delta.signature:
            self._signatures.setdefault(block, []).append(self._emit_hidden(delta.signature))
        else:
            self._emit_hidden(delta.partial_json)

    def _read_usage(self, reported: _Usage | None) -> None:
        if reported:
            pairs = zip(self._counts, msgspec.structs.astuple(reported), strict=True)
            self._counts = [old if new is None else new for old, new in pairs]
            self.usage = self._earlier_usage + usage(*self._counts)
