"""Translates native events and messages into those of the peer protocol."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import msgspec

from rho_fsm import events, messages
from rho_fsm.answers import PendingCall
from rho_fsm.base.text import text_of
from rho_fsm.core import context_of, message_of
from rho_fsm.entries import Entry
from rho_fsm.formats.codec import to_json
from rho_fsm.peer import wire
from rho_fsm.peer._updates import UpdateThrottle
from rho_fsm.runtime.asking import RequestIds

RequestEvent: TypeAlias = events.ToolApprovalRequest | events.ToolResultRequest

_REPLY_STOPS: dict[str, wire.StopReason] = {
    "toolUse": "tool_use",
    "length": "length",
    "aborted": "aborted",
    "error": "error",
}
_RUN_STOPS: dict[events.EndReason, wire.StopReason] = {
    "stopped": "aborted",
    "paused": "tool_use",
    "error": "error",
    "max_iterations": "length",
    "cost_cap": "length",
    "token_cap": "length",
}


class Translator:
    """Translates the events of one session.

    While an assistant message is open, its deltas go to an `UpdateThrottle`. A retry or a
    compaction closes the open message as aborted.
    """

    def __init__(self, send: Callable[[wire.Event], None], request_ids: RequestIds) -> None:
        self._send, self._request_ids = send, request_ids
        self._updates: UpdateThrottle | None = None  # Set while an assistant message is open.
        self._manual_compaction = False

    def see(self, event: events.Event) -> None:
        if not isinstance(event, events.MessageUpdate):
            for translated in self._translate(event):
                self._send(translated)
        elif self._updates:
            self._updates.add(event)

    def repeat(self, request: RequestEvent) -> wire.Event:
        if isinstance(request, events.ToolResultRequest):
            return wire.ToolResultRequest(request.id, request.name, request.arguments)
        terms = request.rules, request.roles, request.since, request.expires
        return wire.ToolApprovalRequest(
            request.id, request.name, request.arguments, *terms, self._request_id(request)
        )

    def _request_id(self, event: events.Event) -> str | None:
        if not isinstance(event, events.ToolApprovalRequest):
            return None
        request_id = self._request_ids.of(event)
        return None if request_id == event.id else request_id

    def _translate(self, event: events.Event) -> Iterator[wire.Event]:
        match event:
            case events.AgentStart():
                yield wire.AgentStart()
            case events.TurnStart():
                yield wire.TurnStart()
            case events.MessageStart(entry):
                if isinstance(opened := message(entry), wire.Assistant):
                    self._updates = UpdateThrottle(opened.model, self._send)
                yield wire.MessageStart(opened)
            case events.MessageEnd(entry):
                self._end_updates()
                yield wire.MessageEnd(message(entry))
            case events.ToolApprovalRequest() | events.ToolResultRequest():
                yield self.repeat(event)
            case events.ToolExecutionStart(call_id, name):
                yield wire.ToolExecutionStart(call_id, name)
            case events.ToolExecutionUpdate(call_id, name, child=events.ChildCall() as child):
                if child.result is None:
                    yield wire.ToolExecutionUpdate(call_id, name, f"[{child.name}]\n")
            case events.ToolExecutionUpdate(call_id, name, partial):
                yield wire.ToolExecutionUpdate(call_id, name, text_of(partial))
            case events.ToolExecutionEnd():
                yield from _tool_end(event)
            case events.TurnEnd(entry=None, error=error):
                yield wire.TurnEnd(wire.Assistant([], "error" if error else "aborted"))
            case events.TurnEnd(entry=reply) if reply:
                yield wire.TurnEnd(message(reply))
            case events.Retry():
                yield from self._discard()
                yield wire.Retrying(event.attempt, event.max, event.error)
            case events.CompactionStart(reason):
                self._manual_compaction = reason == "manual"
                yield from self._discard()
            case events.Compaction():
                yield wire.Compaction(event.summarized, event.kept)
            # A skipped manual compaction is reported in the reply to its request.
            case events.CompactionSkipped() if not self._manual_compaction:
                yield wire.CompactionSkipped(event.reason)
            case events.Error(text):
                yield wire.Error(text)
            case events.AgentEnd():
                yield wire.AgentEnd()

    def _discard(self) -> Iterator[wire.Event]:
        if self._updates:
            self._end_updates()
            yield wire.MessageEnd(wire.Assistant([], "aborted"))

    def _end_updates(self) -> None:
        if self._updates:
            self._updates.close()
        self._updates = None


class NativeTranslator(Translator):
    def see(self, event: events.Event) -> None:
        self._send(wire.Native(to_json(event), self._request_id(event)))

    def repeat(self, request: RequestEvent) -> wire.Event:
        return wire.Native(to_json(request), self._request_id(request))


def request_of(call: PendingCall) -> RequestEvent:
    if call.needs == "result":
        return events.ToolResultRequest(call.id, call.name, call.arguments)
    terms = call.rules, call.roles, call.since, call.expires
    return events.ToolApprovalRequest(call.id, call.name, call.arguments, *terms)


def history(entries: Sequence[Entry]) -> wire.History:
    return wire.History([message(entry) for entry in context_of(entries)])


def message(entry: Entry) -> wire.Message:
    native = message_of(entry)
    assert native is not None
    if isinstance(native, messages.ToolResultMessage):
        facts = native.is_error, native.outcome, native.cause
        return wire.ToolResult(native.call_id, native.name, native.text, *facts)
    content = [_block(block) for block in native.content]
    if isinstance(native, messages.UserMessage):
        return wire.User(content)
    stop_reason = _REPLY_STOPS.get(native.stop_reason, "stop")
    return wire.Assistant(content, stop_reason, usage(native.usage), native.model or None)


def usage(native: messages.Usage) -> wire.Usage | None:
    cache = (native.cache_read or None, native.cache_write or None)
    return wire.Usage(native.input, native.output, *cache) if native.total else None


def stopped(end: events.AgentEnd, last_turn: events.TurnEnd | None) -> wire.Stopped:
    reply = last_turn.entry.message if last_turn and last_turn.entry else None
    cut = isinstance(reply, messages.AssistantMessage) and reply.stop_reason == "length"
    return wire.Stopped(_RUN_STOPS.get(end.reason, "length" if cut else "stop"))


def todo(todos: object) -> Iterator[wire.Todo]:
    # Another tool may use the same key for other data.
    with contextlib.suppress(msgspec.ValidationError):
        yield wire.Todo(msgspec.convert(todos, list[wire.TodoItem]))


def _block(block: messages.AssistantBlock | messages.Image | messages.File) -> wire.Block:
    match block:
        case messages.Text(text):
            return wire.Text(text)
        case messages.Thinking(thinking):
            return wire.Thinking(thinking)
        case messages.ToolCall(call_id, name, arguments):
            return wire.ToolCall(call_id, name, arguments)
        case messages.HostedCall(name=name):
            return wire.Text(f"[{name}]")
        case messages.Image() | messages.File():
            return wire.Text(f"[{block.mime_type}]")


def _tool_end(end: events.ToolExecutionEnd) -> Iterator[wire.Event]:
    details = end.details if isinstance(end.details, dict) else {}
    texts = {key: value for key, value in details.items() if isinstance(value, str) and value}
    diff, path = texts.get("diff"), texts.get("path")
    yield wire.ToolExecutionEnd(
        end.id,
        end.name,
        end.text,
        end.is_error,
        diff,
        path,
        end.duration_ms,
        end.outcome,
        end.cause,
    )
    if end.name == "todo" and not end.is_error:
        yield from todo(details.get("todos"))
