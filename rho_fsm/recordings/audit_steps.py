"""A recorded conversation as rules see it: prompts, calls with their outcomes, and ends of runs."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias, cast

from attrs import define, frozen

from rho_fsm import events
from rho_fsm.core import OpenCalls
from rho_fsm.entries import CustomEntry, MessageEntry, NoticeEntry
from rho_fsm.errors import FormatError
from rho_fsm.formats import records
from rho_fsm.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from rho_fsm.outcomes import Outcome
from rho_fsm.recordings.conversations import holds_conversations, read_conversations, rewindable
from rho_fsm.recordings.outcomes import outcome_told_by
from rho_fsm.recordings.reader import Record, Source, read_trace
from rho_fsm.recordings.record import is_recovery

_FINAL_RESULT = "final_result"
# A session does not record how a run ended, and a trace does not record a call's outcome. Both are
# inferred from the texts that the core writes.
_REMINDER, _MAX_REMINDERS = "You cannot finish yet.", 3


@define(eq=False)
class Attempt:
    """A recorded call. Later records update it, so it is judged only once all have been read."""

    line: int
    call: ToolCall  # With the arguments that its tool received, as far as they were recorded.
    outcome: Outcome
    approved: bool = False


@frozen
class Prompt:
    """A message from the user."""


@define(eq=False)
class RunEnd:
    """The model stopped. `done` becomes false if later records show that the run continued."""

    line: int
    done: bool = True


Step: TypeAlias = Attempt | Prompt | RunEnd


def conversations_in(source: Source, partial: bool) -> Iterator[list[Step]]:
    """The steps of each conversation, in the order in which the conversations begin."""
    with rewindable(source) as opened:
        if holds_conversations(opened):
            for line, messages in read_conversations(cast(BinaryIO, opened)):
                yield _from_messages(line, messages)
            return
        readers: dict[str | None, _TraceReader | _SessionReader] = {}
        for record in read_trace(opened, partial=partial):
            if record.caller:  # Rules do not govern a sub-agent's calls.
                continue
            if record.session_id not in readers:
                readers[record.session_id] = _SessionReader() if record.stored else _TraceReader()
            readers[record.session_id].see(record)
    for reader in readers.values():
        yield reader.steps


def _in_running_order(attempts: list[Attempt]) -> list[Attempt]:
    """Keep a reply's calls in order, except that `final_result` runs after all the others."""
    return sorted(attempts, key=lambda attempt: attempt.call.name == _FINAL_RESULT)


def _from_messages(line: int, messages: list[Message]) -> list[Step]:
    steps: list[Step] = []
    unanswered: dict[str, deque[Attempt]] = defaultdict(deque)
    for message in messages:
        if isinstance(message, UserMessage):
            steps.append(Prompt())
        elif isinstance(message, ToolResultMessage):
            attempt = unanswered[message.call_id].popleft()
            attempt.outcome = "no_effect" if message.is_error else "took_effect"
            if attempt.call.name == _FINAL_RESULT and not message.is_error:
                steps.append(RunEnd(line))
        else:
            if steps and isinstance(steps[-1], RunEnd):  # The model went on without a prompt.
                steps.pop()
            attempts = [Attempt(line, call, "unknown") for call in message.calls]
            unanswered.clear()
            for attempt in attempts:
                unanswered[attempt.call.id].append(attempt)
            steps += _in_running_order(attempts) or [RunEnd(line)]
    return steps


def _attempts_of(reply: AssistantMessage, line: int) -> dict[str, Attempt]:
    """The reply's calls by id, in the order in which rules see them."""
    calls = [] if reply.failed else [Attempt(line, call, "no_effect") for call in reply.calls]
    attempts = {attempt.call.id: attempt for attempt in _in_running_order(calls)}
    if len(attempts) < len(calls):
        raise FormatError(
            f"line {line}: two calls of this reply have one id, so their results cannot be matched"
        )
    return attempts


class _TraceReader:
    """Builds steps from one session's events.

    It keeps the calls of the latest reply, because a run that resumes them announces them again,
    and they must not be counted twice.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._batch: dict[str, Attempt] = {}
        self._recovering = False

    def see(self, record: Record) -> None:
        match record.event:
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply)):
                self._recovering = is_recovery(reply) and not record.pi
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                batch = _attempts_of(reply, record.line)
                if not (self._recovering and batch.keys() == self._batch.keys()):
                    self._batch = batch
                    self.steps += batch.values()
            case events.MessageEnd(MessageEntry(message=UserMessage())):
                self.steps.append(Prompt())
            case events.ToolApprovalRequest(call_id) if call_id in self._batch:
                self._batch[call_id].approved = True  # It takes effect only if it was approved.
            case events.ToolResultRequest(call_id) as request if call_id in self._batch:
                self._start(record.line, ToolCall(call_id, request.name, request.arguments))
            case events.ToolExecutionStart(call_id, name, arguments):
                self._start(record.line, ToolCall(call_id, name, arguments))
            case events.ToolExecutionEnd(call_id) as end if call_id in self._batch:
                if self._batch[call_id].outcome != "took_effect":
                    self._batch[call_id].outcome = outcome_told_by(end)
            case events.AgentEnd("done"):
                self.steps.append(RunEnd(record.line))

    def _start(self, line: int, call: ToolCall) -> None:
        if (attempt := self._batch.get(call.id)) is None:  # The trace lacks its reply.
            attempt = self._batch[call.id] = Attempt(line, call, "no_effect")
            self.steps.append(attempt)
        if attempt.outcome == "no_effect":
            attempt.call, attempt.outcome = call, "unknown"


class _SessionReader:
    """Builds steps from a stored session's last branch.

    A call is open from its reply until its result, and the core's `OpenCalls` reads the records in
    between. After the result, only a record from the host can settle the call's outcome.

    Whether a run ended is uncertain until the next reply. A reminder, or a reply with no prompt
    before it, shows that the run continued.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._attempts: dict[str, Attempt] = {}  # The latest call with each id.
        self._open: dict[str, OpenCalls] = {}
        self._end: RunEnd | None = None
        self._reminders = 0

    def see(self, record: Record) -> None:
        if isinstance(record.entry, CustomEntry) and isinstance(record.entry.data, dict):
            self._see_record(record.entry)
        match record.event:
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply) as entry):
                self._see_reply(entry, reply, record.line)
            case events.MessageEnd(MessageEntry(message=UserMessage())):
                self.steps.append(Prompt())
            case events.MessageEnd(NoticeEntry() as notice) if notice.text.startswith(_REMINDER):
                self._reminders += 1
                if self._end:
                    self._end.done = False
            case events.ToolExecutionEnd(call_id) as end if call_id in self._open:
                self._see_result(end, record.line)
            case events.AgentEnd("done"):
                self._end_run(record.line)

    def _see_reply(self, entry: MessageEntry, reply: AssistantMessage, line: int) -> None:
        if self._end and self.steps[-1] is self._end:
            self._end.done = False
        if self._end and self._end.done:
            self._reminders = 0
        self._end, batch = None, _attempts_of(reply, line)
        self._open = {key: OpenCalls(entry, (each.call,)) for key, each in batch.items()}
        self._attempts |= batch
        self.steps += batch.values()

    def _see_record(self, entry: CustomEntry) -> None:
        call_id = str(entry.data.get("toolCallId"))
        if (attempt := self._attempts.get(call_id)) is None:
            return
        if call_id not in self._open:
            found_out = getattr(records.record_in(entry), "outcome", None)
            if attempt.outcome == "unknown" and found_out in ("took_effect", "no_effect"):
                attempt.outcome = found_out
            return
        if (stored := records.record_in(entry)) is None:
            return
        open = self._open[call_id] = self._open[call_id].with_record(stored)
        arguments = attempt.call.arguments
        if decision := open.decisions.get(call_id):
            attempt.approved = decision.approved
            arguments = arguments if decision.arguments is None else decision.arguments
        attempt.call = ToolCall(call_id, attempt.call.name, open.received.get(call_id, arguments))
        if open.started:
            attempt.outcome = open.outcomes.get(call_id, "unknown")

    def _see_result(self, end: events.ToolExecutionEnd, line: int) -> None:
        result = ToolResultMessage(end.id, end.name, (Text(end.text),), end.is_error)
        self._attempts[end.id].outcome = end.outcome or self._open.pop(end.id).ending_of(result)[0]
        self._open.pop(end.id, None)
        if end.name == _FINAL_RESULT and not end.is_error:
            self._reminders = 0
            self._end_run(line)

    def _end_run(self, line: int) -> None:
        if self._reminders >= _MAX_REMINDERS:
            self._reminders = 0  # If anything was still owed, the run ended with an error.
            return
        self._end = RunEnd(line)
        self.steps.append(self._end)
