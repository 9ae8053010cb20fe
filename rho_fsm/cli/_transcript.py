"""Formats a recorded session as a readable conversation.

Text from a user, a model or a tool is put behind a margin or shortened to part of one line, so that
it cannot pose as this command's own output.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, TypeAlias

from rho_fsm import events
from rho_fsm.cli._output import hosted_lines
from rho_fsm.core import message_of
from rho_fsm.entries import EffortChangeEntry, MessageEntry, NoticeEntry, OtherEntry
from rho_fsm.messages import NO_USAGE, AssistantMessage, ToolResultMessage, Usage
from rho_fsm.recordings.calls import Call
from rho_fsm.recordings.fold import Fold
from rho_fsm.recordings.nested import with_nested
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.session_events import session_limits
from rho_fsm.recordings.summary import attachments, counted, duration, excerpt, usage_summary

Style: TypeAlias = dict[str, Any]
Line: TypeAlias = tuple[str, Style]

_PLAIN: Style = {}
_BOLD: Style = {"bold": True}
_DIM: Style = {"dim": True}
_NOTE: Style = {"fg": "yellow"}
_BAD: Style = {"fg": "red"}
_STATUS_STYLES: dict[str, Style] = {
    "done": {"fg": "green"},
    "failed": _BAD,
    "interrupted": _BAD,
    "timed out": _BAD,
}
_GAP: Line = ("", _PLAIN)
_MOST_LINES, _MOST_CHARS, _NAME = 12, 2_000, 200


def transcripts(records: Iterable[Record], full: bool) -> list["Transcript"]:
    """Build a transcript for each session, in order of first event, with sub-agents inside."""
    outermost: dict[str | None, Transcript] = {}
    latest: dict[str | None, Transcript] = {}
    for record in with_nested(records):
        name = record.session_id
        if record.caller is None:
            siblings = outermost
        else:
            siblings = latest[record.caller[0]].children_of(record.caller[1])
        if name not in siblings:
            siblings[name] = Transcript(name, full, nested=record.caller is not None)
        latest[name] = siblings[name]
        latest[name].see(record)
    return list(outermost.values())


class Transcript:
    """The transcript of one session. Add the records with `see`, and then read `lines`.

    Most records become lines at once. A call only reserves its place under its reply, and is
    formatted in `lines`, when its outcome is known.
    """

    def __init__(self, session_id: str | None, full: bool, nested: bool) -> None:
        self._title = f"{'Sub-agent' if nested else 'Session'} {excerpt(session_id or '', _NAME)}"
        self._full = full
        self._parts: list[Line | Call] = []
        self._fold = Fold()
        # Each call, with the transcripts of its sub-agents.
        self._calls: dict[Call, dict[str | None, Transcript]] = {}
        self._images: dict[Call, list[str]] = {}
        self._streamed: list[str] = []  # The text of a reply that has not ended.
        self._usage = NO_USAGE
        self._replies = 0
        self._in_run = False
        self._limits: str | None = None

    def children_of(self, call_id: str) -> dict[str | None, "Transcript"]:
        return self._calls.setdefault(
            self._fold.calls.get(call_id) or self._fold.nested[call_id], {}
        )

    def see(self, record: Record) -> None:
        self._limits = self._limits or session_limits(record)
        if (call := self._fold.see(record)) is None:
            self._parts += self._lines_for(record)
        match record.event:
            case events.MessageEnd(MessageEntry(message=ToolResultMessage() as result)) if call:
                self._images[call] = attachments(result.content)
            case events.MessageEnd(MessageEntry(message=AssistantMessage())):
                self._add_calls(self._fold.calls.values())
        self._add_calls([call] if call else [])

    def lines(self) -> Iterator[Line]:
        yield self._title.strip(), _BOLD
        for part in self._parts:
            yield from self._call(part) if isinstance(part, Call) else [part]
        if self._streamed:
            yield from [_GAP, ("assistant (unfinished)", _BOLD), *_quoted("".join(self._streamed))]
        yield _GAP
        yield from self._ending()

    def _add_calls(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if call.parent is None and call not in self._calls:
                self._calls[call] = {}
                self._parts.append(call)

    def _lines_for(self, record: Record) -> Iterator[Line]:
        match record.event:
            case events.MessageUpdate("text", delta):
                self._streamed.append(delta)
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                if not self._fold.recovering:
                    yield from self._reply(reply, record)
            case events.MessageEnd(NoticeEntry() as notice):
                yield from [_GAP, (_heading("notice", record), _NOTE), *_quoted(notice.text)]
            case events.MessageEnd(MessageEntry(message=message)):
                speaker = "user" if message.role == "user" else "result of no known call"
                yield from [_GAP, (_heading(speaker, record), _BOLD), *_quoted(message.text)]
                yield from [(f"  {each}", _DIM) for each in attachments(message.content)]
            case events.Retry(attempt, most, delay, error):
                self._streamed.clear()
                yield from _note(f"retry {attempt} of {most} after {duration(delay)}: {error}")
            case events.CompactionStart():
                self._streamed.clear()
            case events.Compaction(entry):
                self._usage += record.usage
                title = f"compaction of {entry.tokens_before:,} tokens"
                yield from [_GAP, (_heading(title, record, record.usage), _NOTE)]
                yield from _quoted(self._shortened(entry.summary), _DIM)
            case events.CompactionSkipped(_, why):
                yield from _note(f"compaction skipped: {why}")
            case events.ModelChange(model):
                yield from _note(f"model: {model}")
            case events.Error(message):
                yield from _note(f"error: {message}", _BAD)
            case events.AgentStart():
                if self._in_run:
                    self._streamed.clear()
                    yield from _note("the run has no end: its process may have died", _BAD)
                self._in_run = not record.stored  # A session does not record the ends of runs.
            case events.AgentEnd(reason, unsent):
                self._in_run = False
                if reason != "done" and not record.stored:
                    yield from _note(f"the run ended: {reason}")
                yield from [(f"unsent: {excerpt(text, _NAME)}", _NOTE) for text in unsent]
            case None:
                yield from self._lines_for_entry(record)

    def _lines_for_entry(self, record: Record) -> Iterator[Line]:
        """Yield the lines for a session entry that has no corresponding event."""
        entry = record.entry
        if isinstance(entry, EffortChangeEntry):
            yield from _note(f"effort: {entry.effort or 'off'}")
        elif isinstance(entry, OtherEntry) and (message := message_of(entry)):
            yield from [_GAP, (_heading("notice", record), _NOTE)]
            yield from _quoted(self._shortened(message.text))
        elif isinstance(entry, OtherEntry):
            yield from _note(f"line {record.line}: a {entry.type!r} entry that is not shown", _DIM)

    def _reply(self, reply: AssistantMessage, record: Record) -> Iterator[Line]:
        self._streamed.clear()
        self._usage += (usage := record.usage)
        self._replies += 1
        model = f" ({excerpt(reply.model, _NAME)})" if reply.model else ""
        yield from [_GAP, (_heading(f"assistant{model}", record, usage), _BOLD)]
        if reply.thinking:
            yield "  thinking", _DIM
            yield from _quoted(self._shortened(reply.thinking), _DIM, "    ")
        yield from _quoted(reply.text)
        yield from [(f"  {line}", _DIM) for line in hosted_lines(reply)]
        if reply.stop_reason not in ("stop", "toolUse"):
            ending = ": ".join(filter(None, (reply.stop_reason, reply.error)))
            yield f"  the reply ended with {excerpt(ending, _MOST_CHARS)}", _BAD

    def _call(self, call: Call) -> Iterator[Line]:
        yield f"  call {self._signature(call, call.proposed)}  [{_id(call)}]", {"fg": "cyan"}
        for rule in call.asked_by or ():
            yield f"    approval asked by the rule: {excerpt(rule, _NAME)}", _NOTE
        if call.verdict and (call.status != "denied" or call.verdict != "denied"):
            yield f"    {excerpt(call.verdict, _MOST_CHARS)}", _NOTE
        if call.edited:
            yield f"    edited to {self._signature(call, call.arguments)}", _NOTE
        for child in self._calls.get(call, {}).values():
            yield from [(f"      {text}".rstrip(), style) for text, style in child.lines()]
        # Only the trace of a nested agent has its conversation. Otherwise there are just its calls.
        if not self._calls.get(call):
            for inner in call.children:
                yield from [(f"    {text}", style) for text, style in self._call(inner)]
        if call.status not in ("denied", "answered") or call.verdict in (None, "denied"):
            yield f"    {_outcome(call)}", _STATUS_STYLES.get(call.status, _NOTE)
        for name, value in (pair for each in call.objections for pair in each.values.items()):
            yield f"      {excerpt(f'{name} = {value}', _MOST_CHARS)}", _NOTE
        if call.end:
            yield from _quoted(self._shortened(call.end.text), _PLAIN, "    ")
        yield from [(f"    {each}", _DIM) for each in self._images.get(call, ())]

    def _ending(self) -> Iterator[Line]:
        inside = [call for call in self._fold.nested.values() if call.status == "waiting"]
        for call in [*self._fold.calls.values(), *inside]:
            if call.end is None:
                named = f"{self._signature(call, call.arguments)}  [{_id(call)}]"
                yield f"{_outcome(call).capitalize()}: {named}", _NOTE
        for queue, texts in self._fold.queues.items():
            for text in texts:
                yield excerpt(f"Queued {queue.replace('_', '-')}: {text}", _NAME), _NOTE
        if self._in_run:
            yield "The trace ends inside a run.", _NOTE
        statuses = Counter(call.status for call in self._calls if call.status != "done")
        not_done = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
        calls = counted(len(self._calls), "call") + (f" ({not_done})" if not_done else "")
        replies = counted(self._replies, "reply", "replies")
        whole = self._whole_usage()
        shared = ", sub-agents included" if whole != self._usage else ""
        yield f"Total: {replies}, {calls}, {usage_summary(whole)}{shared}", _BOLD
        if self._limits:
            yield self._limits, _DIM

    def _whole_usage(self) -> Usage:
        children = (child for each in self._calls.values() for child in each.values())
        return sum((child._whole_usage() for child in children), self._usage)

    def _signature(self, call: Call, arguments: dict[str, Any]) -> str:
        written = json.dumps(arguments, ensure_ascii=False)  # One line, with its spaces kept.
        if not self._full and len(written) > _MOST_CHARS:
            written = f"{written[:_MOST_CHARS]}… (--full shows all {len(written):,} characters)"
        return f"{excerpt(call.name, _NAME)} {written}".lstrip()

    def _shortened(self, text: str) -> str:
        start = "\n".join(text[:_MOST_CHARS].split("\n")[:_MOST_LINES])
        if self._full or start == text or start == text.rstrip():
            return text
        lines = counted(text.rstrip().count("\n") + 1, "line")
        return f"{start}\n… (--full shows all {len(text):,} characters in {lines})"


def _id(call: Call) -> str:
    return excerpt(call.id, _NAME)


def _outcome(call: Call) -> str:
    match call.status:
        case "waiting":
            return excerpt(f"waiting for {call.waits_for}", _NAME)
        case "unfinished":
            return "started, with no result recorded"
        case "refused":
            return f"refused by the rule: {excerpt(call.rule or '', _NAME)}"
    took = "" if call.duration_ms is None else f" in {duration(call.duration_ms)}"
    return call.status + took + (f": {call.effect}" if call.effect else "")


def _heading(speaker: str, record: Record, usage: Usage = NO_USAGE) -> str:
    parts = [speaker]
    if (time := record.time) is not None and time > 0:
        parts.append(f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC")
    if usage.total or usage.cost:
        parts.append(usage_summary(usage))
    return "  ".join(parts)


def _note(text: str, style: Style = _NOTE) -> list[Line]:
    return [_GAP, (excerpt(text, _MOST_CHARS), style)]


def _quoted(text: str, style: Style = _PLAIN, indent: str = "  ") -> list[Line]:
    lines = re.split("\r?\n", text.rstrip("\r\n")) if text else []
    return [(f"{indent}| {line}" if line else f"{indent}|", style) for line in lines]
