"""The base of the four stream readers, which builds up a reply from events."""

import json
import math
import re
from abc import ABC, abstractmethod
from typing import Any, Literal

import msgspec
from attrs import evolve

from rho_fsm import limits
from rho_fsm.base.text import mend
from rho_fsm.messages import (
    NO_USAGE,
    AssistantBlock,
    Citation,
    HostedCall,
    Text,
    Thinking,
    ToolCall,
    Usage,
)
from rho_fsm.model import CODE_EXECUTION, WEB_SEARCH, Delta, ProviderError, Reply
from rho_fsm.providers import _failures
from rho_fsm.providers._json import Object, bounded, decode, dump, garbled, too_deep
from rho_fsm.providers._vendors import Dialect

# A "break" is the blank line that we put between two texts which would otherwise run together.
Kind = Literal["text", "thinking", "call", "hosted", "break"]


class Block(msgspec.Struct, eq=False):
    kind: Kind
    pieces: list[str] = []  # Its text, or a call's arguments.
    id: str = ""
    name: str = ""
    signature: str | None = None
    redacted: bool = False
    # The call's index among the reply's calls, set once its arguments begin.
    place: int | None = None
    # Its arguments are "{}" so far, which some servers send ahead of the real ones.
    provisional: bool = False
    # For a text.
    citations: list[Citation] = []
    commentary: bool = False
    kept_if_empty: bool = False
    # For a hosted call. `raw` is the vendor's own JSON, to send back.
    raw: list[Object] = []
    result: str = ""
    completed: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def finish(self) -> AssistantBlock | None:
        text = self.text
        if self.kind == "call":
            arguments, fault = parse_arguments(text)
            call = ToolCall(self.id, self.name, arguments, self.signature, fault)
            return call if self.name or text else None
        if self.kind == "hosted":
            arguments, raw = parse_arguments(text)[0], dump(self.raw) if self.raw else None
            return HostedCall(self.id, self.name, arguments, self.result, raw, self.completed)
        if self.kind != "thinking":
            said = Text(text, self.signature, tuple(self.citations), self.commentary)
            return said if text or self.kept_if_empty else None
        return Thinking(text, self.signature, self.redacted) if text or self.signature else None


class Reader(ABC):
    """Builds a reply from events. Everything that it keeps is also reported in `deltas`."""

    def __init__(self) -> None:
        self.deltas: list[Delta] = []  # The caller empties this.
        self.usage = NO_USAGE
        # As the server wrote it. Once it is set, the reply is complete.
        self.stop_reason: str | None = None
        self.ended = False  # The last event has been read.
        self._explanation = ""  # The server's explanation of the stop reason.
        self._model = self._response_id = ""
        self._blocks: list[Block] = []
        self._latest: dict[str, Block] = {}
        self._calls = 0
        self._hosted: dict[str, Block] = {}  # By id.
        self._ended_text: Block | None = None  # A text that the next one must not run on from.
        self._searches: int | None = None  # As the server counted them.

    @abstractmethod
    def read(self, data: bytes) -> None:
        """Take in one event's data."""

    @property
    def has_output(self) -> bool:
        return bool(self._blocks)

    def resume(self) -> Object:
        """If the server broke the reply off, get ready for the rest and return what asks for it."""
        return {}

    def fees(self, dialect: Dialect) -> float:
        done = [block.name for block in self._blocks if block.completed]
        searches = done.count(WEB_SEARCH) if self._searches is None else self._searches
        searches = min(searches, 1) if dialect.one_search_fee else searches
        return searches * dialect.search_fee + (
            dialect.sandbox_fee if CODE_EXECUTION in done else 0
        )

    def reply(self) -> Reply:
        if self.stop_reason is None:
            raise ProviderError("the stream ended before the reply was finished", "transient")
        reason = self.stop_reason.lower()
        paused = reason == "pause_turn" and self.has_output
        if reason not in _FINISHED and reason not in _TRUNCATED and not paused:
            message = f"the model stopped with the reason {self.stop_reason!r}"
            message += f": {self._explanation}" if self._explanation else ""
            transient = reason in _INTERRUPTED or re.search(_failures.BOTCHED_CALL, reason)
            if transient:
                raise ProviderError(message, "transient")
            raise ProviderError(message, "fatal", status=200)
        for block in self._blocks:
            if block.provisional:
                self._emit_arguments(block, "{}")
        content = tuple(filter(None, [block.finish() for block in self._blocks]))
        # Servers do reuse an id, so only a call that is the same in every way counts as a replay.
        calls = [(b.id, b.name, b.text) for b in self._blocks if b.kind == "call" and b.id]
        if len(set(calls)) < len(calls):
            raise ProviderError("the stream sent one tool call twice", "transient")
        truncated = reason in _TRUNCATED
        return Reply(content, self.usage, truncated, self._model, self._response_id, paused)

    def _identify(self, model: Any, response_id: Any) -> None:
        if model and isinstance(model, str):
            self._model = mend(model[:_NAME_CHARS])
        if response_id and isinstance(response_id, str):
            self._response_id = mend(response_id[:_NAME_CHARS])

    def _open(self, kind: Kind) -> Block:
        if kind == "text" and (ended := self._ended_text):
            self._blocks.append(Block("break", ["\n\n"], commentary=ended.commentary))
            self.deltas.append(Delta("text", "\n\n"))
            self._ended_text = None
        if kind == "call":
            self._calls += 1
        if self._calls > limits.TOOL_CALLS:
            raise ProviderError(f"the reply passed the limit of {limits.TOOL_CALLS} tool calls")
        block = self._latest[kind] = Block(kind)
        self._blocks.append(block)
        return block

    def _end_text(self) -> None:
        """Whatever the model says next is a new paragraph."""
        if (text := self._latest.pop("text", None)) and text.pieces:
            self._ended_text = text

    def _start_hosted(self, call_id: Any, name: str, arguments: Any, raw: Object | None) -> Block:
        self._end_text()
        self._latest.pop("thinking", None)
        call = self._open("hosted")
        call.id = self._emit_hidden(str(call_id or f"hosted_{len(self._blocks)}"))
        call.name, call.pieces = name, [self._emit_hidden(dump(arguments))] if arguments else []
        self._hosted[call.id] = call
        self._keep(call, raw)
        return call

    def _end_hosted(self, call_id: Any, name: str, result: str | None, raw: Object) -> None:
        """`result` is None if the call failed. The call itself may be in an earlier reply."""
        # The vendor's blocks go back in their order, so a late result needs a block of its own.
        call = self._hosted.get(str(call_id))
        if call is None or self._blocks[-1].kind != "hosted":
            call = self._start_hosted(call_id, name, None, None)
        self._keep(self._blocks[-1], raw)
        call.result, call.completed = result or "", result is not None

    def _keep(self, call: Block, raw: Object | None) -> None:
        if raw:
            self._emit_hidden(dump(raw))
            call.raw.append(raw)

    def _emit(self, kind: Literal["text", "thinking"], text: str | None) -> None:
        # Always append to the latest block of this kind, so that the blocks match the deltas.
        if text:
            (self._latest.get(kind) or self._open(kind)).pieces.append(text)
            self.deltas.append(Delta(kind, text))

    def _emit_hidden(self, hidden: str | None) -> str:
        """Report output that is kept but not shown."""
        if hidden:
            self.deltas.append(Delta("other", hidden))
        return hidden or ""

    def _add_arguments(self, call: Block, fragment: Any) -> None:
        if fragment is None or fragment == "":
            return
        text = fragment if isinstance(fragment, str) else dump(fragment)
        if call.provisional and text.strip():
            call.pieces, call.provisional = [], False
        if not call.pieces and text.strip() == "{}":
            call.provisional = True
        call.pieces.append(text)
        if call.provisional:
            self._emit_hidden(text)
        else:
            self._emit_arguments(call, text)

    def _emit_arguments(self, call: Block, text: str) -> None:
        if call.place is None:  # A call that has neither a name nor arguments is dropped.
            earlier = self._blocks[: self._blocks.index(call)]
            call.place = len([b for b in earlier if b.kind == "call" and (b.name or b.pieces)])
        self.deltas.append(Delta("other", text, call.place, call.name))


def second_reply() -> ProviderError:
    """A gateway may retry upstream in mid-stream. Merged, the two replies would act twice."""
    return ProviderError("the stream began a second reply inside the first", "transient")


_NAME_CHARS = 256
# All protocols share these stop reasons, because gateways forward the upstream model's reason.
_FINISHED = {
    *("stop", "tool_calls", "function_call", "eos", "eos_token"),
    *("end_turn", "stop_sequence", "tool_use", "completed"),
}
_TRUNCATED = {
    *("length", "model_length", "max_tokens", "max_output_tokens"),
    *("model_context_window_exceeded", "reasoning_deadline_exceeded"),
}
_INTERRUPTED = {
    *("error", "network_error", "insufficient_system_resource", "abort", "pause_turn"),
    *("malformed_response", "continuation"),
}


class _Head(msgspec.Struct, gc=False):
    type: str | None = None
    error: Any = None


_HEAD = msgspec.json.Decoder(_Head)


def event_type(data: bytes) -> str:
    """Decode only the type, because an event of an unknown type may have any shape."""
    if data[0] != 123 and data.strip() in (b"[DONE]", b""):  # Gateways add "[DONE]". 123 is "{".
        return ""
    head = decode(_HEAD, data)
    if head.type == "error" or (head.error and not head.type):
        raise _failures.from_event(data)
    if not head.type:
        raise garbled(data.decode(errors="replace"))
    return head.type


def citations(sources: Any, url: str = "url", quote: str = "") -> list[Citation]:
    """The web pages in a vendor's list of sources, which has them under the given keys."""
    return [
        Citation(str(each[url]), str(each.get("title") or ""), str(each.get(quote) or ""))
        for each in (sources if isinstance(sources, list) else ())
        if isinstance(each, dict) and each.get(url)
    ]


def listed(sources: list[Citation]) -> str:
    """A search's result, as text."""
    return "\n".join([f"{each.url} {each.title}".strip() for each in sources])


class CacheCounts(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


def usage(*counts: int | None) -> Usage:
    """Build usage from the counts of input, output, cache reads and cache writes.

    A missing count is zero, and a count that is out of range is clamped. No call is free of
    tokens, so counts that are all zero are no report.
    """
    fresh, output, read, written = (min(max(count or 0, 0), 2**53) for count in counts)
    counted = Usage(fresh, output, read, written)
    return counted if counted.total else NO_USAGE


class BilledUsage(msgspec.Struct):
    """Usage in OpenAI's protocols, to which OpenRouter adds the cost.

    When users bring their own key (BYOK), `cost` is only OpenRouter's fee. The upstream provider
    bills the rest.
    """

    cost: Any = None
    is_byok: Any = None
    cost_details: Any = None

    def with_counts(self, prompt: int | None, output: int | None, cache: CacheCounts) -> Usage:
        """`prompt` includes the cache's tokens. A cost that is not valid is left out."""
        read, written = cache.cached_tokens or 0, cache.cache_write_tokens or 0
        counted = usage((prompt or 0) - read - written, output, read, written)
        details = self.cost_details if isinstance(self.cost_details, dict) else {}
        upstream = details.get("upstream_inference_cost")
        amounts: list[Any] = [self.cost, upstream] if self.is_byok is True else [self.cost]
        valid = all(type(amount) in (int, float) and 0 <= amount < 1e9 for amount in amounts)
        if valid and (counted.total or sum(amounts)):  # Zero beside no tokens is a placeholder.
            return evolve(counted, cost=float(sum(amounts)))
        return counted


def parse_arguments(text: str) -> tuple[dict[str, Any], str | None]:
    """Return a call's arguments and None, or empty arguments and the reason they are invalid."""
    if not text.strip():
        return {}, None
    try:
        value = bounded(_ARGUMENTS.decode(_EMPTY_FIRST.sub("", text)))
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        return {}, f"not valid JSON: {error}"
    return (value, None) if isinstance(value, dict) else ({}, "JSON, but not an object")


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError("a number is not finite")
    return number


_EMPTY_FIRST = re.compile(r"\A\s*\{\}(?=\s*\{)")
# Not strict, because a raw line break or tab inside a string is unambiguous.
_ARGUMENTS = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)
