"""Reads a Chat Completions stream, in any vendor's dialect."""

from typing import Any

import msgspec
from msgspec import Struct

from rho_fsm.messages import Usage
from rho_fsm.model import Reply
from rho_fsm.providers import _failures
from rho_fsm.providers._json import Object, decode, dump
from rho_fsm.providers._reader import (
    BilledUsage,
    Block,
    CacheCounts,
    Reader,
    parse_arguments,
    second_reply,
)
from rho_fsm.providers._think_tags import OPEN, ThinkTags

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
_CHUNK_FORM = {"type": "thinking"}  # How Mistral marks thinking in a list of content parts.
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


class _Function(Struct):
    name: str | None = None
    arguments: Any = None  # Usually JSON text, but some servers send the object itself.


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Object | None = None


class _Part(Struct):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None
    signature: str | None = None


class _Delta(Struct, gc=False):
    role: Any = None
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_details: list[Object] | None = None
    tool_calls: list[_Fragment] | None = None
    function_call: _Function | None = None
    extra_content: Object | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None  # From a server that does not stream.
    finish_reason: str | None = None
    usage: "_Usage | None" = None
    error: Any = None


class _Usage(BilledUsage):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: CacheCounts | None = None
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None

    def counted(self) -> Usage:
        cache = self.prompt_tokens_details or CacheCounts()
        cache.cached_tokens = (
            cache.cached_tokens or self.prompt_cache_hit_tokens or self.cached_tokens
        )
        output = self.completion_tokens or 0
        # Some servers count reasoning tokens only in the total.
        if self.total_tokens and self.prompt_tokens:
            output = max(output, self.total_tokens - self.prompt_tokens)
        return self.with_counts(self.prompt_tokens, output, cache)


class _Groq(Struct):
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    message: Any = None  # The text of an error that is not nested under `error`.


_CHUNK = msgspec.json.Decoder(_Chunk)


class ChatReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._by_index: dict[int, Block] = {}
        self._by_id: dict[str, Block] = {}
        self._reasoning_field: str | None = None
        # Each reasoning detail, with the pieces of its text.
        self._details: list[tuple[Object, list[str]]] = []
        self._loose_signature: str | None = None
        self._tags: ThinkTags | None = ThinkTags()  # None once the rest is known to be text.
        # The format of thinking that arrived inside `content`.
        self._thinking_form: str | None = None
        self._chunk_id: Any = None
        self._steady = False  # A chunk has repeated the id, and left out the role.
        self._seam = 0  # The number of blocks when a second reply may last have begun.

    def read(self, data: bytes) -> None:
        if data[0] != 123 and data.strip() in (b"[DONE]", b""):  # 123 is "{".
            self.ended = bool(data.strip())
            return
        chunk = decode(_CHUNK, data)
        if not self._model:  # Every chunk repeats these, but Azure leaves them blank in the first.
            self._identify(chunk.model, chunk.id)
        if chunk.choices:
            choice = chunk.choices[0]
            if delta := choice.delta or (None if self._blocks else choice.message):
                if delta.role or chunk.id != self._chunk_id:
                    self._read_opening(chunk.id, delta, bool(choice.finish_reason or chunk.usage))
                else:
                    self._steady = True
                self._read_delta(delta)
            if choice.finish_reason:
                self.stop_reason = choice.finish_reason
            if choice.usage or choice.error:
                self._read_status(choice)
        elif chunk.message and not chunk.error:
            raise _failures.from_event(data)
        if chunk.x_groq:
            self._read_status(chunk.x_groq)
        if chunk.usage or chunk.error:
            self._read_status(chunk)

    def reply(self) -> Reply:
        if self._tags:
            self._emit(*self._tags.finish())
        if self._details:
            details = [
                detail | {_text_key(detail): "".join(pieces)} if pieces else detail
                for detail, pieces in self._details
            ]
            (self._latest.get("thinking") or self._open("thinking")).signature = dump(details)
        elif thinking := self._latest.get("thinking"):
            thinking.signature = self._reasoning_field or self._thinking_form
        if self._loose_signature:
            calls = (block for block in self._blocks if block.kind == "call")
            if signed := next(calls, self._latest.get("text")):
                signed.signature = signed.signature or self._loose_signature
        return super().reply()

    def _read_opening(self, chunk_id: Any, delta: _Delta, closes: bool) -> None:
        """Look for a second reply, whose first chunk would have a new id and name the role.

        Some servers do one or the other in every chunk, so one sign alone only marks a seam.
        """
        new_id = chunk_id and self._chunk_id and chunk_id != self._chunk_id
        role_again = delta.role and self._steady
        if new_id and role_again and self.has_output and not closes:
            raise second_reply()
        if new_id or (role_again and not delta.tool_calls):
            self._seam, self._steady = len(self._blocks), False
        self._chunk_id = chunk_id or self._chunk_id

    def _read_status(self, holder: _Chunk | _Choice | _Groq) -> None:
        if holder.usage and (counted := holder.usage.counted()).total:
            self.usage = counted
        if holder.error:
            raise _failures.from_event(holder.error)

    def _read_delta(self, delta: _Delta) -> None:
        thinking = delta.reasoning_content or delta.reasoning or delta.reasoning_text
        if thinking:
            if self._reasoning_field is None:
                self._reasoning_field = next(f for f in REASONING_FIELDS if getattr(delta, f))
            self._emit("thinking", thinking)
        if delta.reasoning_details:
            for detail in delta.reasoning_details:
                self._read_detail(detail)
        content = delta.content
        if isinstance(content, str):
            if self._tags and content:
                self._read_tagged(self._tags, content)
            else:
                self._emit("text", content or delta.refusal)
        elif content is None:
            self._emit("text", delta.refusal)
        else:
            self._read_parts(content)
        if delta.tool_calls:
            for fragment in delta.tool_calls:
                self._read_fragment(fragment)
        elif delta.function_call:
            self._read_fragment(_Fragment(function=delta.function_call))
        if delta.extra_content:
            self._loose_signature = self._emit_hidden(dump(delta.extra_content))

    def _read_tagged(self, tags: ThinkTags, content: str) -> None:
        for kind, text in tags.feed(content):
            if kind == "thinking":
                self._thinking_form = OPEN
            self._emit(kind, text)
        if tags.state == "text":
            self._tags = None

    def _read_parts(self, parts: list[_Part]) -> None:
        if self._tags:
            self._emit(*self._tags.finish())
            self._tags = None
        for part in parts:
            if part.signature:
                self._thinking_form = self._emit_hidden(
                    dump(_CHUNK_FORM | {"signature": part.signature})
                )
            elif part.thinking:
                self._thinking_form = self._thinking_form or dump(_CHUNK_FORM)
            if isinstance(part.thinking, list):
                self._emit("thinking", "".join([inner.text or "" for inner in part.thinking]))
            else:
                self._emit("thinking", part.thinking)
            self._emit("text", part.text)

    def _read_detail(self, detail: Object) -> None:
        key = _text_key(detail)
        text = detail.pop(key) if key and isinstance(detail.get(key), str) else None
        # If a reasoning field was seen, this text repeats thinking that was already streamed.
        if self._reasoning_field is None:
            self._emit("thinking", text)
        else:
            self._emit_hidden(text)
        last, pieces = self._details[-1] if self._details else ({}, [])
        if not key or any(last.get(same) != detail.get(same) for same in ("type", "index")):
            last, pieces = {}, []
            self._details.append((last, pieces))
        changed = {k: v for k, v in detail.items() if k not in last or (v and v != last[k])}
        if changed or not last:
            self._emit_hidden(dump(changed))
            last |= changed
        if text or (text is not None and not pieces):
            pieces.append(text)

    def _read_fragment(self, fragment: _Fragment) -> None:
        function = fragment.function or _Function()
        if not (fragment.id or function.name or function.arguments or fragment.extra_content):
            return
        if (call := self._continued_by(fragment, function)) is None:
            replaced = None if fragment.index is None else self._by_index.get(fragment.index)
            if replaced and replaced in self._blocks[: self._seam]:
                raise second_reply()
            call = self._open("call")
        elif self._starts_over(call, function):
            raise second_reply()
        if fragment.index is not None and (not call.pieces or fragment.index in self._by_index):
            self._by_index[fragment.index] = call
        if fragment.id and not call.id:
            call.id = self._emit_hidden(fragment.id)
            self._by_id[call.id] = call
        call.name = call.name or self._emit_hidden(function.name)
        if fragment.extra_content:
            call.signature = self._emit_hidden(dump(fragment.extra_content))
        self._add_arguments(call, function.arguments)

    def _starts_over(self, call: Block, function: _Function) -> bool:
        opens = _opens(function.arguments) and not call.provisional
        return opens and call in self._blocks[: self._seam] and _is_complete(call)

    def _continued_by(self, fragment: _Fragment, function: _Function) -> Block | None:
        """The call that a fragment belongs to. Servers omit and reuse both indexes and ids."""
        known = self._by_id.get(fragment.id or "")
        if fragment.index is None:
            call = known or self._latest.get("call")
        elif (call := self._by_index.get(fragment.index)) is None:
            if function.name or (fragment.id and not known):
                return None
            call = known or self._latest.get("call")
        elif known and call.id != fragment.id:
            call = known
        if call is None:
            return None
        if fragment.id and call.id and fragment.id != call.id:
            return None if function.name or _is_complete(call) else call
        if function.name and call.name and function.name != call.name:
            return None
        arguments = function.arguments
        if call.provisional and fragment.id and fragment.index is not None and arguments != "{}":
            # The id, index and name match, so these are the real arguments that replace "{}".
            return call
        return None if function.name and _opens(arguments) and _is_complete(call) else call


def _text_key(detail: Object) -> str:
    kind = detail.get("type")
    return _DETAIL_TEXT.get(kind, "") if isinstance(kind, str) else ""


def _opens(arguments: Any) -> bool:
    return isinstance(arguments, dict) or (isinstance(arguments, str) and arguments[:1] == "{")


def _is_complete(call: Block) -> bool:
    closes = bool(call.pieces) and call.pieces[-1].rstrip().endswith("}")
    return closes and parse_arguments(call.text)[1] is None
