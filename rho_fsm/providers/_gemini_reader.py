"""Reads a stream of Gemini's own protocol. Each event is a whole response, and none is the last."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from rho_fsm import limits
from rho_fsm.messages import NO_USAGE
from rho_fsm.model import CODE_EXECUTION, WEB_SEARCH, ProviderError, Reply
from rho_fsm.providers import _failures
from rho_fsm.providers._json import Object, bounded, decode, dump, garbled, too_deep
from rho_fsm.providers._reader import Block, Reader, citations, listed, second_reply, usage

_MAX_CONTINUATIONS = 10
_STEP = re.compile(r"""\[(\d{1,9})\]|\[["'](.*?)["']\]|\.([^.\[]+)""")


class _Piece(Struct, rename="camel"):
    json_path: str = ""
    string_value: str | None = None
    number_value: int | float | None = None
    bool_value: bool | None = None


class _Call(Struct, rename="camel"):
    id: str | None = None
    name: str | None = None
    args: Any = None
    partial_args: list[_Piece] | None = None
    will_continue: bool | None = None


class _Part(Struct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None
    executable_code: Object | None = None
    code_execution_result: Object | None = None
    tool_call: Object | None = None
    tool_response: Object | None = None


class _Content(Struct):
    parts: list[Object] | None = None  # Those of hosted calls go back as they came.


class _Grounding(Struct, rename="camel"):
    web_search_queries: list[str] | None = None
    grounding_chunks: list[Object] | None = None


class _Candidate(Struct, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    continuation_token: str | None = None
    grounding_metadata: _Grounding | None = None


class _Usage(Struct, rename="camel"):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _Event(Struct, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: Object | None = None
    model_version: Any = None
    response_id: Any = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class GeminiReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._counts, self._earlier_usage = [0] * 5, NO_USAGE
        self._token: str | None = None
        self._continuations = 0
        self._streaming: tuple[Block, Object] | None = None  # A call, and its arguments so far.
        self._queries: dict[str, None] = {}
        self._sources: list[Any] = []

    def read(self, data: bytes) -> None:
        if data.strip() in (b"[DONE]", b""):  # Gateways add it.
            return
        event = decode(_EVENT, data)
        if event.error:
            raise _failures.from_event(data)
        earlier_id = self._response_id
        self._identify(event.model_version, event.response_id)
        if earlier_id not in ("", self._response_id):
            raise second_reply()
        if event.usage_metadata:
            self._read_usage(event.usage_metadata)
        if reason := (event.prompt_feedback or {}).get("blockReason"):
            raise _refusal(f"the prompt was blocked: {reason}")
        for candidate in event.candidates or ():
            if not candidate.index:
                self._read_candidate(candidate)

    def resume(self) -> Object:
        if self.stop_reason != "CONTINUATION" or not self._token:
            return {}
        self._continuations += 1
        if self._continuations > _MAX_CONTINUATIONS:
            raise ProviderError(f"the server broke the reply off over {_MAX_CONTINUATIONS} times")
        token, self._token, self.stop_reason, self._response_id = self._token, None, None, ""
        self._counts, self._earlier_usage = [0] * 5, self.usage
        return {"continuationToken": token}

    def reply(self) -> Reply:
        if self.stop_reason == "MISSING_THOUGHT_SIGNATURE":
            raise _refusal("a call in the history lacks its thought signature")
        last = self._blocks[-1] if self._blocks else None
        awaits_code = last and last.raw and "executableCode" in last.raw[-1]
        if self.stop_reason == "STOP" and (self._streaming or awaits_code):
            raise ProviderError("the stream ended inside a tool call", "transient")
        self._add_grounding()
        return super().reply()

    def _read_candidate(self, candidate: _Candidate) -> None:
        for raw in (candidate.content and candidate.content.parts) or ():
            try:
                self._read_part(msgspec.convert(raw, _Part), raw)
            except msgspec.ValidationError as error:
                raise garbled(str(error)) from None
        if grounding := candidate.grounding_metadata:
            sources = [each.get("web") for each in grounding.grounding_chunks or ()]
            if sources or grounding.web_search_queries:
                self._emit_hidden(dump([sources, grounding.web_search_queries]))
            self._queries |= dict.fromkeys(filter(None, grounding.web_search_queries or ()))
            self._sources += sources
            self._searches = len(self._queries) or None  # They are billed even if the reply fails.
        self.stop_reason = candidate.finish_reason or self.stop_reason
        self._explanation = candidate.finish_message or self._explanation
        self._token = candidate.continuation_token or self._token

    def _read_part(self, part: _Part, raw: Object) -> None:
        if part.text or raw.keys() - {"text", "thought", "thoughtSignature"}:
            self.stop_reason = None  # With a hosted tool, the reply goes on after a first STOP.
        if part.function_call is not None:
            self._read_call(part.function_call, part.thought_signature)
        elif (code := part.executable_code) is not None:
            arguments = {"code": code.get("code", "")}
            self._start_hosted(code.get("id"), CODE_EXECUTION, arguments, bounded(raw))
        elif (ran := part.code_execution_result) is not None:
            output = str(ran.get("output", "")) if ran.get("outcome") == "OUTCOME_OK" else None
            self._end_hosted(self._id_for(ran), CODE_EXECUTION, output, bounded(raw))
        elif (call := part.tool_call) is not None:
            self._start_hosted(call.get("id"), _hosted_name(call), call.get("args"), bounded(raw))
        elif (answer := part.tool_response) is not None:
            self._end_hosted(self._id_for(answer), _hosted_name(answer), "", bounded(raw))
        elif part.thought_signature:  # It must go back on this very part, even if that is empty.
            block = self._open("thinking" if part.thought else "text")
            block.signature, block.kept_if_empty = self._emit_hidden(part.thought_signature), True
            self._emit("thinking" if part.thought else "text", part.text)
            del self._latest[block.kind]
        else:
            self._emit("thinking" if part.thought else "text", part.text)

    def _id_for(self, result: Object) -> Any:
        """A result without an id belongs to the latest call."""
        return result.get("id") or next(reversed(self._hosted), None)

    def _read_call(self, call: _Call, signature: str | None) -> None:
        if call.name:
            if self._streaming:
                raise garbled("a call began inside another")
            self._latest.pop("text", None)
            block = self._open("call")
            block.id, block.name = self._emit_hidden(call.id), self._emit_hidden(call.name)
            own = {k: v for k, v in {"id": call.id, "thoughtSignature": signature}.items() if v}
            block.signature = self._emit_hidden(dump(own)) if own else None
            if not (call.will_continue or call.partial_args):
                return self._add_arguments(block, dump(call.args or {}))
            self._streaming = block, {}
        if self._streaming is None:
            raise garbled("arguments came for a call that had not started")
        block, arguments = self._streaming
        for piece in call.partial_args or ():
            self._emit_hidden(piece.json_path + (piece.string_value or ""))
            _add_piece(arguments, piece)
        if not call.will_continue:
            self._add_arguments(block, dump(arguments))
            self._streaming = None

    def _add_grounding(self) -> None:
        """A search is reported at the end, with its sources. It may have had no parts before."""
        sources = list(dict.fromkeys(citations(self._sources, url="uri")))
        if not (self._queries or sources):
            return
        searches = [each for each in self._hosted.values() if each.name == WEB_SEARCH]
        if not searches:
            searches = [self._start_hosted(None, WEB_SEARCH, {"queries": [*self._queries]}, None)]
        searches[-1].result, searches[-1].completed = listed(sources), True
        self._searches = max(len(self._queries), len(searches))
        for text in [each for each in self._blocks if each.kind == "text" and each.pieces][-1:]:
            text.citations = sources

    def _read_usage(self, reported: _Usage) -> None:
        pairs = zip(self._counts, msgspec.structs.astuple(reported), strict=True)
        self._counts = [old if new is None else new for old, new in pairs]
        prompt, tool_use, cached, said, thought = self._counts
        counted = usage(prompt + tool_use - cached, said + thought, cached, 0)
        self.usage = self._earlier_usage + counted


def _refusal(message: str) -> ProviderError:
    """Other vendors refuse such a request with this status, on which the core mends the history."""
    return ProviderError(message, status=400)


def _hosted_name(fields: Object) -> str:
    kind = str(fields.get("toolType") or "hosted")
    return WEB_SEARCH if kind.startswith("GOOGLE_SEARCH") else kind.lower()


def _add_piece(arguments: Object, piece: _Piece) -> None:
    """Put a value at a path such as `$.items[0].name`. A string may come in several pieces."""
    steps = [int(at) if at else key or name for at, key, name in _STEP.findall(piece.json_path)]
    if len(steps) > limits.JSON_DEPTH:
        raise too_deep()
    holder: Any = arguments
    try:
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            blank: Any = None if following is None else [] if isinstance(following, int) else {}
            if isinstance(step, str):
                holder.setdefault(step, blank)
            elif step == len(holder):
                holder.append(blank)
            if following is not None:
                holder = holder[step]
            elif piece.string_value is not None:
                holder[step] = (holder[step] or "") + piece.string_value
            else:
                holder[step] = (
                    piece.bool_value if piece.number_value is None else piece.number_value
                )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise garbled(f"a call's arguments have no place {piece.json_path}") from None
