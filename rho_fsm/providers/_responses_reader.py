"""Reads a stream of OpenAI's Responses protocol, and of the servers that imitate it."""

from collections import Counter
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rho_fsm.base.text import mend
from rho_fsm.model import CODE_EXECUTION, WEB_SEARCH, ProviderError
from rho_fsm.providers import _failures
from rho_fsm.providers._json import Object, bounded, decode, dump, garbled
from rho_fsm.providers._reader import (
    BilledUsage,
    Block,
    CacheCounts,
    Reader,
    citations,
    event_type,
    listed,
    parse_arguments,
    second_reply,
)

_Kind = Literal["text", "thinking", "call"]
_KINDS: dict[str, _Kind] = {"message": "text", "reasoning": "thinking", "function_call": "call"}
_HOSTED_NAMES = {"web_search_call": WEB_SEARCH, "code_interpreter_call": CODE_EXECUTION}
# Items that wait for an answer which only their own kind of client can give.
_FOR_THE_CLIENT = {
    *("mcp_approval_request", "shell_call", "local_shell_call", "apply_patch_call"),
    *("custom_tool_call", "computer_call"),
}


class _Part(Struct, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class _Item(Struct, omit_defaults=True):
    type: str = ""
    id: str | None = None
    status: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    phase: str | None = None
    content: list[_Part] | str | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    # OpenRouter adds these fields for models that are not OpenAI's.
    signature: str | None = None
    format: str | None = None


class _Usage(BilledUsage):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: CacheCounts | None = None


class _Response(Struct):
    id: Any = None
    model: Any = None
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: Object | None = None


class _Event(Struct):
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    delta: str | None = None
    item: _Item | None = None
    response: _Response | None = None


class _RawResponse(Struct):
    output: list[Object] | None = None


class _Raw(Struct):
    """Hosted items are kept as they came, because real ones have fields that no SDK lists."""

    item: Object | None = None
    response: _RawResponse | None = None


_EVENT = msgspec.json.Decoder(_Event)
_RAW = msgspec.json.Decoder(_Raw)


class ResponsesReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[_Kind, int | str | None], Block] = {}  # By index and by id.
        self._done: dict[Block | None, _Item] = {}
        self._summary_part: tuple[Block | None, int | None] = (None, None)
        self._unanswered: list[str] = []  # The types of the items that wait for the client.

    def read(self, data: bytes) -> None:
        match kind := event_type(data).removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                self._emit("text", decode(_EVENT, data).delta)
            case "reasoning_summary_text.delta" | "reasoning_text.delta" | "reasoning.delta":
                self._read_thinking(decode(_EVENT, data))
            case "function_call_arguments.delta":
                event = decode(_EVENT, data)
                if not (call := self._find("call", event.output_index, event.item_id)):
                    raise garbled("arguments came for a call that had not started")
                self._add_arguments(call, event.delta)
            case "output_item.added" | "output_item.done":
                event = decode(_EVENT, data)
                if event.item and event.item.type in _KINDS:
                    self._read_item(event.item, event.output_index, kind == "output_item.done")
                elif event.item and kind == "output_item.done":
                    self._read_hosted(decode(_RAW, data).item or {})
                elif event.item:
                    self._emit_hidden(event.item.type)
            case "created" if self.has_output:
                raise second_reply()
            case "completed" | "incomplete" | "failed":
                response = decode(_EVENT, data).response or _Response()
                if any(item.type not in _KINDS for item in response.output or ()):
                    for item in (decode(_RAW, data).response or _RawResponse()).output or ():
                        self._read_hosted(item)
                self._end(kind, response)

    def _read_hosted(self, item: Object) -> None:
        item, kind = bounded(item), str(item.get("type", ""))
        if kind in _KINDS or not item.get("id"):
            return
        if known := self._hosted.get(str(item["id"])):
            known.raw = [item]  # The final event's copy may be more complete.
            return
        if kind in _FOR_THE_CLIENT:
            self._unanswered.append(kind)
        elif kind.removesuffix("_output") in self._unanswered:  # The vendor ran it after all.
            self._unanswered.remove(kind.removesuffix("_output"))
        action, outputs = item.get("action"), item.get("outputs")
        arguments = dict(action) if isinstance(action, dict) else {}
        sources = listed(citations(arguments.pop("sources", None)))
        arguments |= {key: item[key] for key in ("code", "name", "arguments") if item.get(key)}
        call = self._start_hosted(item["id"], _HOSTED_NAMES.get(kind, kind), arguments, item)
        logs = [
            each.get("logs")
            for each in (outputs if isinstance(outputs, list) else ())
            if isinstance(each, dict)
        ]
        call.result = sources or "".join(map(str, filter(None, logs)))
        call.completed = item.get("status") in (None, "completed") and not item.get("error")

    def _read_thinking(self, event: _Event) -> None:
        if event.delta:
            block = self._latest.get("thinking") or self._open("thinking")
            if block.pieces and self._summary_part != (block, event.summary_index):
                self._emit("thinking", "\n\n")
            self._summary_part = (block, event.summary_index)
            self._emit("thinking", event.delta)

    def _find(self, kind: _Kind, index: int | None, *ids: str | None) -> Block | None:
        """The unfinished block that an event refers to. Servers omit and reuse indexes and ids."""
        named = [self._known.get((kind, key)) for key in (index, *ids)]
        candidates = [*named, self._latest.get(kind)]
        return next((block for block in candidates if block and block not in self._done), None)

    def _read_item(self, item: _Item, index: int | None, done: bool) -> None:
        kind = _KINDS[item.type]
        block = self._find(kind, index, item.call_id, item.id) if done else None
        if block is None:
            if done and item.id and self._done.get(self._known.get((kind, item.id))) == item:
                return  # The server sent this item twice.
            block = self._start(item, index)
        if done:
            self._finish(block, item)

    def _start(self, item: _Item, index: int | None) -> Block:
        if item.type == "message" and (text := self._latest.get("text")) and text.commentary:
            self._end_text()
        block = self._open(_KINDS[item.type])
        block.commentary = item.phase == "commentary"
        self._emit_hidden(f"{item.type}{item.id or ''}{item.call_id or ''}{item.name or ''}")
        block.id, block.name = item.call_id or "", item.name or ""
        for key in (index, item.id, item.call_id):
            if key is not None and key != "":
                self._known[_KINDS[item.type], key] = block
        return block

    def _finish(self, block: Block, item: _Item) -> None:
        """Complete a block, and check it against the server's final copy of the item."""
        self._done[block] = item
        if block.kind == "call":
            block.id, block.name = item.call_id or block.id, item.name or block.name
            if item.arguments:
                self._correct_arguments(block, item.arguments)
            block.signature = self._emit_hidden(item.id) or None
            return
        if block.kind == "text":
            signed = {"v": 1, "id": item.id} | ({"phase": item.phase} if item.phase else {})
            block.signature = self._emit_hidden(dump(signed)) if item.id or item.phase else None
            block.commentary = block.commentary or item.phase == "commentary"
            parts = item.content if isinstance(item.content, list) else ()
            block.citations = [each for part in parts for each in citations(part.annotations)]
            self._emit_hidden("".join([each.url + each.title for each in block.citations]))
            whole = "".join(_texts(item.content))
        else:
            signed = {"summary": []} | msgspec.to_builtins(item)
            signed.pop("status", None)  # The API refuses this field in a request.
            block.signature = self._emit_hidden(dump(signed))
            whole = "\n\n".join(_texts(item.summary)) or "".join(_texts(item.content))
        streamed, whole = mend(block.text), mend(whole)
        if whole.startswith(streamed) and block is self._latest.get(block.kind):
            self._emit("text" if block.kind == "text" else "thinking", whole[len(streamed) :])
        elif block.kind == "text" and len("".join(whole.split())) > len("".join(streamed.split())):
            raise garbled("part of the text did not arrive")

    def _correct_arguments(self, call: Block, arguments: Any) -> None:
        whole = arguments if isinstance(arguments, str) else dump(arguments)
        told = "" if call.provisional else call.text
        if whole.startswith(told):
            self._add_arguments(call, whole[len(told) :])
        else:
            # Deltas cannot be retracted, so replace the arguments without streaming them as a
            # piece.
            call.pieces = [self._emit_hidden(whole)]

    def _end(self, kind: str, response: _Response) -> None:
        self.ended = True
        self._identify(response.model, response.id)
        if counts := response.usage:
            cache = counts.input_tokens_details or CacheCounts()
            self.usage = counts.with_counts(counts.input_tokens, counts.output_tokens, cache)
        if response.error or "failed" in (kind, response.status):
            raise _failures.from_event(response.error or "the response failed")
        self._read_output(response.output or [])
        if "incomplete" in (kind, response.status):
            self.stop_reason = str((response.incomplete_details or {}).get("reason", "incomplete"))
        elif any(block.kind == "call" and block not in self._done for block in self._blocks):
            raise ProviderError("the stream ended inside a tool call", "transient")
        elif self._unanswered:
            raise ProviderError(
                f"the reply waits for an answer to its {self._unanswered[0]}, which the agent "
                "cannot give: take that tool out of extra_body, and pass it in tools=[...]"
            )
        else:
            self.stop_reason = "completed"

    def _read_output(self, items: list[_Item]) -> None:
        """Fill in whatever the stream left out from the final event's copy of the output."""
        streamed = {kind: [b for b in self._blocks if b.kind == kind] for kind in _KINDS.values()}
        if 0 < [item.type for item in items].count("function_call") < len(streamed["call"]):
            raise second_reply()  # Some of the streamed calls belong to another response.
        seen: Counter[_Kind] = Counter()
        for item in items:
            if (kind := _KINDS.get(item.type)) is None:
                continue
            place = seen[kind]
            seen[kind] += 1
            block = streamed[kind][place] if place < len(streamed[kind]) else None
            block = self._known.get((kind, item.id)) or block or self._start(item, None)
            if earlier := self._done.get(block):
                # Azure may send the encrypted reasoning only in the final event.
                if item.encrypted_content and not earlier.encrypted_content:
                    self._finish(block, item)
            elif kind != "call" or _is_complete_call(item):
                self._finish(block, item)


def _texts(content: list[_Part] | str | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [text for part in content or () if (text := part.text or part.refusal)]


def _is_complete_call(item: _Item) -> bool:
    if not isinstance(item.arguments, str) or not item.arguments:
        return item.status == "completed"
    return item.status in (None, "completed") and parse_arguments(item.arguments)[1] is None
