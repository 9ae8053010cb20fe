"""Derives events from a session's entries, so that a session can be read like a trace.

Only the starts and ends of runs and turns are inferred. There are no deltas, retries or durations.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import evolve

from rho_fsm import events
from rho_fsm.entries import (
    CompactionEntry,
    CustomEntry,
    Entry,
    MessageEntry,
    ModelChangeEntry,
    NoticeEntry,
)
from rho_fsm.errors import FormatError
from rho_fsm.formats.codec import to_json
from rho_fsm.formats.pi import Json, read_message
from rho_fsm.formats.records import Asked, Decided, ToolResult, ToolStart
from rho_fsm.messages import AssistantMessage, ToolCall, ToolResultMessage
from rho_fsm.recordings.record import SESSION_HEADER, Record
from rho_fsm.recordings.summary import counted

_LIMITS = (
    "A session keeps no durations, deltas, progress or retries, and nothing of its sub-agents. "
    "Where its runs and turns begin and end is inferred from its messages."
)
_END_REASONS: dict[str, events.EndReason] = {"error": "error", "aborted": "stopped"}


def session_records(
    header_line: int, header: Json, entries: Sequence[tuple[int, Entry]]
) -> Iterator[Record]:
    """Yield the header, with a count of the entries on other branches, and then the last branch."""
    session_id = None if header.get("id") is None else str(header["id"])
    branch = _last_branch(entries)
    data = header | {"type": SESSION_HEADER, "on_other_branches": len(entries) - len(branch)}
    yield Record(header_line, session_id, data, None, stored=True)
    builder = _EventBuilder(session_id)
    for line, entry in branch:
        yield from builder.see(line, entry)
    yield from builder.finish()


def session_limits(record: Record) -> str | None:
    """For a session's header, return a note on what a session cannot show. Otherwise None."""
    if record.data["type"] != SESSION_HEADER:
        return None
    others = counted(count := record.data["on_other_branches"], "entry", "entries")
    return _LIMITS + (f" This is its last branch, without {others} on others." if count else "")


def _last_branch(entries: Sequence[tuple[int, Entry]]) -> list[tuple[int, Entry]]:
    by_id: dict[str, tuple[int, Entry]] = {}
    for line, entry in entries:
        if entry.id in by_id:
            raise FormatError(f"line {line}: the id {entry.id[:80]!r} belongs to an earlier entry")
        if (parent := entry.parent_id) is not None and parent not in by_id:
            raise FormatError(f"line {line}: the parentId {parent[:80]!r} names no earlier entry")
        by_id[entry.id] = line, entry
    branch = [entries[-1]]
    while (parent := branch[-1][1].parent_id) is not None:
        branch.append(by_id[parent])
    return branch[::-1]


class _EventBuilder:
    """Turns a branch's entries into events. It is in one of four states.

    - Outside a run: `_turn` is 0.
    - Between turns: `_in_turn` is false.
    - In a turn, before its reply: `_reply` is None.
    - In a turn, after its reply: `_calls` wait for their results.

    A user message, a reply or a compaction inside a run needs a turn that has no reply yet. A turn
    ends with its last result, and a run with a reply that has no calls. Result messages are held
    until their batch is over, because in a trace they follow the last `tool_execution_end`.
    """

    def __init__(self, session_id: str | None) -> None:
        self._session_id = session_id
        self._line = 0
        self._turn = 0
        self._in_turn = False
        self._reply: MessageEntry | None = None
        self._calls: dict[str, ToolCall] = {}
        self._asked: set[str] = set()
        self._started: set[str] = set()
        self._ended: set[str] = set()
        self._results: list[tuple[int, MessageEntry]] = []

    def see(self, line: int, entry: Entry) -> Iterator[Record]:
        self._line = line
        match entry:
            case MessageEntry(message=ToolResultMessage() as result):
                yield from self._see_result(entry, result)
            case MessageEntry(message=AssistantMessage() as reply):
                yield from self._see_reply(entry, reply)
            case MessageEntry():
                yield from self._open_turn()
                yield from self._announce(entry)
            case NoticeEntry():
                yield from self._announce(entry)
            case CompactionEntry():
                if self._turn and not self._calls:
                    yield from self._open_turn()
                yield self._record(events.Compaction(entry, 0, 0), entry)
            case ModelChangeEntry(provider=provider, model=model):
                name = f"{provider}:{model}" if provider else model
                yield self._record(events.ModelChange(name), entry)
            case CustomEntry(data=dict()) if records := list(self._see_custom(entry)):
                yield from records
            case _:
                yield self._record(None, entry)

    def finish(self) -> Iterator[Record]:
        """End the last run if it is known to have paused. Any other unfinished run stays open."""
        waiting = self._calls.keys() - self._ended
        if waiting & self._asked and not waiting & self._started and not self._results:
            yield from self._close_turn()
            yield self._record(events.AgentEnd("paused", []))

    def _see_reply(self, entry: MessageEntry, reply: AssistantMessage) -> Iterator[Record]:
        yield from self._open_turn()
        empty = AssistantMessage(api=reply.api, provider=reply.provider, model=reply.model)
        yield self._record(events.MessageStart(evolve(entry, message=empty)))
        yield self._record(events.MessageEnd(entry), entry)
        self._reply = entry
        self._calls = {} if reply.failed else {call.id: call for call in reply.calls}
        if not self._calls:
            yield from self._close_turn(reply.error)
            self._turn = 0
            yield self._record(events.AgentEnd(_END_REASONS.get(reply.stop_reason, "done"), []))

    def _see_result(self, entry: MessageEntry, result: ToolResultMessage) -> Iterator[Record]:
        # Pass on a stray result, so that `check` reports it and the viewers show it.
        if result.call_id not in self._calls:
            yield from self._announce(entry)
            return
        if result.call_id not in self._ended:
            yield from self._end_call(result, entry)
        self._results.append((self._line, entry))
        if len(self._results) == len(self._calls):
            yield from self._close_turn()

    def _see_custom(self, entry: CustomEntry) -> Iterator[Record]:
        """Yield a call's events, only once even if a restart asked about it or started it again."""
        data: Json = entry.data
        if entry.custom_type == ToolResult.kind:
            result = _stored_result(data)
            if result and result.call_id in self._calls and result.call_id not in self._ended:
                yield from self._end_call(result, entry)
            return
        call = self._calls.get(str(data.get("toolCallId")))
        if call is None or call.id in self._started:
            return
        if entry.custom_type == ToolStart.kind:
            yield self._start_call(call, entry)
        elif entry.custom_type == Decided.kind and isinstance(data.get("arguments"), dict):
            self._calls[call.id] = evolve(call, arguments=data["arguments"])
        elif entry.custom_type == Asked.kind and call.id not in self._asked:
            self._asked.add(call.id)
            if data.get("needs") != "result":
                request = events.ToolApprovalRequest(call.id, call.name, call.arguments)
                yield self._record(request, entry)

    def _start_call(self, call: ToolCall, entry: Entry | None) -> Record:
        self._started.add(call.id)
        return self._record(events.ToolExecutionStart(call.id, call.name, call.arguments), entry)

    def _end_call(self, result: ToolResultMessage, entry: Entry) -> Iterator[Record]:
        call = self._calls[result.call_id]
        if call.id not in self._started:
            yield self._start_call(call, None)
        self._ended.add(call.id)
        outcome = result.text, result.is_error, result.details
        yield self._record(
            events.ToolExecutionEnd(
                call.id, call.name, *outcome, None, result.outcome, result.cause, result.objections
            ),
            entry,
        )

    def _open_turn(self) -> Iterator[Record]:
        if self._reply:  # The previous reply's calls never got all their results.
            yield from self._close_turn()
        if not self._turn:
            yield self._record(events.AgentStart())
        if not self._in_turn:
            self._turn, self._in_turn = self._turn + 1, True
            yield self._record(events.TurnStart(self._turn))

    def _close_turn(self, error: str | None = None) -> Iterator[Record]:
        current_line = self._line
        for line, entry in self._results:
            self._line = line
            yield from self._announce(entry)
        self._line = current_line
        results = [entry for _, entry in self._results]
        yield self._record(events.TurnEnd(self._turn, self._reply, results, error))
        self._in_turn, self._reply, self._calls, self._results = False, None, {}, []
        self._asked, self._started, self._ended = set(), set(), set()

    def _announce(self, entry: MessageEntry | NoticeEntry) -> Iterator[Record]:
        yield self._record(events.MessageStart(entry))
        yield self._record(events.MessageEnd(entry), entry)

    def _record(self, event: events.Event | None, entry: Entry | None = None) -> Record:
        """Make a record. Its time is that of `entry`, and is unknown if there is no entry."""
        told = event or entry
        assert told is not None
        try:
            data = to_json(told)
        except RecursionError:
            raise FormatError(f"line {self._line}: its JSON is nested too deeply") from None
        if entry and entry.timestamp:
            data["time"] = entry.timestamp / 1000
        return Record(self._line, self._session_id, data, event, stored=True, entry=entry)


def _stored_result(data: dict[str, Any]) -> ToolResultMessage | None:
    try:
        message = read_message(data.get("message"))
    except FormatError:
        return None
    return message if isinstance(message, ToolResultMessage) else None
