"""Derives events from a session's entries, so that a session can be read like a trace.

Only the starts and ends of runs and turns are inferred. There are no deltas, retries or durations.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from attrs import evolve

from rho_fsm import core, events
from rho_fsm.entries import (
    CompactionEntry,
    CustomEntry,
    Entry,
    MessageEntry,
    ModelChangeEntry,
    NoticeEntry,
)
from rho_fsm.errors import FormatError
from rho_fsm.formats import old_results, records
from rho_fsm.formats.codec import to_json
from rho_fsm.formats.foreign.conversation import left_out_note
from rho_fsm.formats.pi import Json
from rho_fsm.messages import AssistantMessage, ToolCall, ToolResultMessage
from rho_fsm.recordings.record import CONVERSATION, LEFT_OUT, SESSION_HEADER, Record
from rho_fsm.recordings.summary import counted
from rho_fsm.rules.rule import FINAL_RESULT

_LIMITS = (
    "A session keeps no durations, deltas, progress or retries, and of its sub-agents only their "
    "calls. Where its runs and turns begin and end is inferred from its messages."
)
_END_REASONS: dict[str, events.EndReason] = {"error": "error", "aborted": "stopped"}


def session_records(
    header_line: int, header: Json, entries: Sequence[tuple[int, Entry]], in_full: bool = True
) -> Iterator[Record]:
    """Yield the header, with a count of the entries on other branches, and then the last branch.

    Without `in_full`, a record's `data` has only its type and its time, and the events that only
    frame others are left out: the starts of messages, and the brackets of turns. That is much
    quicker.
    """
    branch = _last_branch(entries)
    header = header | {"on_other_branches": len(entries) - len(branch)}
    yield from branch_records(header_line, header, branch, in_full)


def branch_records(
    header_line: int, header: Json, branch: Sequence[tuple[int, Entry]], in_full: bool
) -> Iterator[Record]:
    """As `session_records`, for entries that are known to be one branch."""
    session_id = None if header.get("id") is None else str(header["id"])
    yield Record(header_line, session_id, header | {"type": SESSION_HEADER}, None, stored=True)
    builder = _EventBuilder(session_id, in_full, [entry for _, entry in branch])
    for line, entry in branch:
        yield from builder.see(line, entry)
    yield from builder.finish()


def entry_reader() -> Callable[[Entry], Iterator[Record]]:
    """Return a function that gives the records of a branch's next entry, though not in full.

    It cannot look ahead, so it takes a reply that a rule sent back for the end of a run.
    """
    builder, lines = _EventBuilder(None, False, ()), itertools.count(2)
    return lambda entry: builder.see(next(lines), entry)


def session_limits(record: Record) -> str | None:
    """For a session's header, return a note on what a session cannot show. Otherwise None."""
    if record.data["type"] != SESSION_HEADER:
        return None
    if CONVERSATION in record.data:
        left_out = record.data.get(LEFT_OUT)
        return f"In this conversation, {left_out_note(left_out)}." if left_out else None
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
    return [by_id[each.id] for each in core.branch([entry for _, entry in entries])]


def _replies_sent_back(branch: Sequence[Entry]) -> set[str]:
    """The ids of the messages after which a rule still required a call, so the run was not done."""
    found, latest = set(), ""
    for entry in branch:
        if isinstance(entry, MessageEntry):
            latest = entry.id
        elif isinstance(entry, CustomEntry) and entry.custom_type == records.Owed.kind:
            found.add(latest)
    return found


class _EventBuilder:
    """Turns a branch's entries into events. It is in one of four states.

    - Outside a run: `_turn` is 0.
    - Between turns: `_in_turn` is false.
    - In a turn, before its reply: `_reply` is None.
    - In a turn, after its reply: `_calls` wait for their results.

    A user message, a reply or a compaction inside a run needs a turn that has no reply yet. A turn
    ends with its last result, and a run with a typed result or a reply that has no calls, unless a
    rule sent the model back to work. Result messages are held until their batch is over, because in
    a trace they follow the last `tool_execution_end`.
    """

    def __init__(self, session_id: str | None, in_full: bool, branch: Sequence[Entry]) -> None:
        self._session_id, self._in_full = session_id, in_full
        self._sent_back = _replies_sent_back(branch)
        self._reminders = 0
        self._line = 0
        self._turn = 0
        self._in_turn = False
        self._reply: MessageEntry | None = None
        self._calls: dict[str, ToolCall] = {}
        self._open: dict[str, core.OpenCalls] = {}  # What the records say of each call.
        self._asked: set[str] = set()
        self._started: set[str] = set()
        self._ended: set[str] = set()
        self._results: list[tuple[int, MessageEntry]] = []
        self._has_typed_result = False

    def see(self, line: int, entry: Entry) -> Iterator[Record]:
        self._line = line
        if not isinstance(entry, MessageEntry):
            return self._see_other(entry)
        if isinstance(message := entry.message, AssistantMessage):
            return self._see_reply(entry, message)
        if isinstance(message, ToolResultMessage):
            return self._see_result(entry, message)
        return self._see_prompt(entry)

    def _see_prompt(self, entry: MessageEntry) -> Iterator[Record]:
        self._reminders = 0
        yield from self._open_turn()
        yield from self._announce(entry)

    def _see_other(self, entry: Entry) -> Iterator[Record]:
        match entry:
            case NoticeEntry():
                yield from self._announce(entry)
            case CompactionEntry():
                if self._turn and not self._calls:
                    yield from self._open_turn()
                yield self._record(events.Compaction(entry, 0, 0), entry)
            case ModelChangeEntry(provider=provider, model=model):
                name = f"{provider}:{model}" if provider else model
                yield self._record(events.ModelChange(name), entry)
            case _ if told := list(self._see_record(entry)):
                yield from told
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
        if self._in_full:
            empty = AssistantMessage(api=reply.api, provider=reply.provider, model=reply.model)
            yield self._record(events.MessageStart(evolve(entry, message=empty)))
        yield self._record(events.MessageEnd(entry), entry)
        self._reply = entry
        self._calls, self._open = {}, {}
        for call in () if reply.failed else reply.calls:
            self._calls[call.id], self._open[call.id] = call, core.OpenCalls(entry, (call,))
        if not self._calls:
            yield from self._close_turn(reply.error)
            if entry.id not in self._sent_back:
                yield self._end_run(_END_REASONS.get(reply.stop_reason, "done"))

    def _end_run(self, reason: events.EndReason) -> Record:
        self._turn = self._reminders = 0
        return self._record(events.AgentEnd(reason, []))

    def _see_result(self, entry: MessageEntry, result: ToolResultMessage) -> Iterator[Record]:
        # Pass on a stray result, so that `check` reports it and the viewers show it.
        if result.call_id not in self._calls:
            yield from self._announce(entry)
            return
        if result.call_id not in self._ended:
            yield from self._end_call(result, entry)
        self._results.append((self._line, entry))
        self._has_typed_result |= result.name == FINAL_RESULT and not result.is_error
        if len(self._results) == len(self._calls):
            is_done = self._has_typed_result
            yield from self._close_turn()
            if is_done and entry.id not in self._sent_back:
                yield self._end_run("done")

    def _see_record(self, entry: Entry) -> Iterator[Record]:
        """Yield a call's events, only once even if a restart asked about it or started it again."""
        stored = records.record_in(entry)
        if isinstance(stored, records.Owed):
            yield self._record(None, entry)
            self._reminders += 1
            if self._reminders > old_results.MOST_REMINDERS and self._turn and not self._in_turn:
                yield self._end_run("error")
            return
        if isinstance(stored, records.ToolResult):
            if (call_id := stored.message.call_id) in self._calls and call_id not in self._ended:
                yield from self._end_call(stored.message, entry)
            return
        if stored is None or (call := self._calls.get(getattr(stored, "call_id", ""))) is None:
            return
        open = self._open[call.id] = self._open[call.id].with_record(stored)
        if call.id in self._started:
            return
        if isinstance(stored, records.ToolStart):
            yield self._start_call(call, entry)
        elif isinstance(stored, records.Asked) and call.id not in self._asked:
            self._asked.add(call.id)
            if (asked := open.request(call.id)) and asked.needs == "approval":
                terms = asked.arguments, asked.rules, asked.roles, asked.since, asked.expires
                yield self._record(events.ToolApprovalRequest(call.id, call.name, *terms), entry)

    def _start_call(self, call: ToolCall, entry: Entry | None) -> Record:
        self._started.add(call.id)
        open = self._open[call.id]
        arguments = open.received.get(call.id, open.edited(call).arguments)
        approvals = open.consent(call.id).approvals
        start = events.ToolExecutionStart(call.id, call.name, arguments, approvals)
        return self._record(start, entry)

    def _end_call(self, result: ToolResultMessage, entry: Entry) -> Iterator[Record]:
        call, open = self._calls[result.call_id], self._open[result.call_id]
        if call.id not in self._started:
            yield self._start_call(call, None)
        self._ended.add(call.id)
        outcome, cause = open.ending_of(result)
        if not (result.cause or open.started) and old_results.objections_in(result.details):
            cause = "refused" if result.is_error else cause
        told = result.text, result.is_error, result.details, None, outcome, cause, result.objections
        yield self._record(events.ToolExecutionEnd(call.id, call.name, *told), entry)

    def _open_turn(self) -> Iterator[Record]:
        if self._reply:  # The previous reply's calls never got all their results.
            yield from self._close_turn()
        if not self._turn:
            yield self._record(events.AgentStart())
        if not self._in_turn:
            self._turn, self._in_turn = self._turn + 1, True
            if self._in_full:
                yield self._record(events.TurnStart(self._turn))

    def _close_turn(self, error: str | None = None) -> Iterator[Record]:
        current_line = self._line
        for line, entry in self._results:
            self._line = line
            yield from self._announce(entry)
        self._line = current_line
        if self._in_full:
            results = [entry for _, entry in self._results]
            yield self._record(events.TurnEnd(self._turn, self._reply, results, error))
        self._in_turn, self._reply, self._calls, self._results = False, None, {}, []
        self._asked, self._started, self._ended = set(), set(), set()
        self._has_typed_result = False

    def _announce(self, entry: MessageEntry | NoticeEntry) -> Iterator[Record]:
        if self._in_full:
            yield self._record(events.MessageStart(entry))
        yield self._record(events.MessageEnd(entry), entry)

    def _record(self, event: events.Event | None, entry: Entry | None = None) -> Record:
        """Make a record. Its time is that of `entry`, and is unknown if there is no entry."""
        told = event or entry
        assert told is not None
        try:
            data: Json = to_json(told) if self._in_full else {"type": told.type}
        except RecursionError:
            raise FormatError(f"line {self._line}: its JSON is nested too deeply") from None
        if entry and entry.timestamp:
            data["time"] = entry.timestamp / 1000
        return Record(self._line, self._session_id, data, event, stored=True, entry=entry)
