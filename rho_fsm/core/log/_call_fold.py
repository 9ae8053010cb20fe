"""Folding a log's calls into the open batch and the rules' memory."""

from collections.abc import Callable
from typing import TypeAlias

from rho_fsm.base.replace import replace
from rho_fsm.core.log._open_calls import Answer, OpenCalls
from rho_fsm.entries import MessageEntry
from rho_fsm.formats import records
from rho_fsm.messages import HostedCall, ToolCall, ToolResultMessage
from rho_fsm.outcomes import STARTED, Cause, Outcome
from rho_fsm.rules.amounts import restored
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook

# Fills in what a stored call lacks, for rules that did not yet exist when it was made. It is given
# the call, the tools that lead to its agent, whether its arguments are already those that were
# received, the memory and the time.
Complete: TypeAlias = Callable[[Attempt, tuple[str, ...], bool, Memory, int], Attempt]


class CallFold:
    def __init__(
        self, book: Rulebook, open: OpenCalls | None, memory: Memory, complete: Complete | None
    ) -> None:
        self.open, self.memory = open, memory
        self._book, self._complete = book, complete
        # The calls that lack an answer and a result message. They are worked out once for a batch.
        self._lacking: tuple[set[str], set[str]] | None = None

    def begin_batch(
        self, entry: MessageEntry, calls: tuple[ToolCall, ...], hosted: tuple[HostedCall, ...]
    ) -> None:
        # If a call is still running, another program has continued the session without it.
        for call_id in self.memory.running:
            self._end(call_id, Ending("unknown", entry.timestamp))
        for each in hosted:  # The vendor ran these before any call of ours.
            call_id = f"{entry.id}:{each.id}"
            self._start(Attempt(call_id, each.name, each.arguments), True, entry.timestamp)
            self._end(call_id, Ending(each.outcome, entry.timestamp, result=each.result))
        self.open, self._lacking = OpenCalls(entry, calls) if calls else None, None

    def add_record(self, record: records.Record, at: int) -> None:
        if isinstance(record, records.ToolResult):
            return self.add_answer(Answer(record.message, record.terminate), at)
        if isinstance(record, records.Resolved):
            late = record.message
            ending = ending_of(late, record.outcome, "returned", at) if late else None
            self._end(record.call_id, ending or Ending(record.outcome, at))
            open = self.open
            if not (open and (open.find(record.call_id) or record.call_id in open.guests)):
                return
        if self.open is None:
            return
        self.open, earlier = self.open.with_record(record), self.open
        match record:
            case records.ToolStart(call_id) if call_id not in earlier.started:
                self.start_own(call_id, record.amounts, at)
            case records.ChildStart():
                self._start(guest_attempt(record), True, at, record.via)
            case records.ChildEnd(message) if message.call_id in self.memory.running:
                start, ending = (
                    earlier.guests.get(message.call_id),
                    ending_of(message, *earlier.ending_of(message), at),
                )
                self._end(
                    message.call_id, ending.left_open() if start and start.lasting else ending
                )

    def add_answer(self, answer: Answer, at: int) -> None:
        open, call_id = self.open, answer.message.call_id
        if open is None:
            return
        if self._lacking is None:
            ids = {call.id for call in open.calls}
            in_log = {each.message.call_id for each in open.answers if each.entry}
            self._lacking = ids - {each.message.call_id for each in open.answers}, ids - in_log
        unanswered, without_message = self._lacking
        if call_id in unanswered:
            unanswered.remove(call_id)
            outcome, cause = open.ending_of(answer.message)
            # Another program stores no start.
            if outcome != "no_effect" and call_id not in open.started:
                self.start_own(call_id, {}, at)
            if call_id in self.memory.running:
                ending = ending_of(answer.message, outcome, cause, at)
                self._end(call_id, ending.left_open() if call_id in open.suspended else ending)
        if answer.entry:
            without_message.discard(call_id)
        self.open = replace(open, answers=(*open.answers, answer)) if without_message else None

    def start_own(self, call_id: str, amounts: dict[str, int | str], at: int) -> None:
        assert self.open is not None
        if call := self.open.find(call_id):
            received = self.open.received.get(call_id)
            attempt = attempt_of(call, received)
            if amounts:
                attempt = replace(attempt, amounts={k: restored(v) for k, v in amounts.items()})
            self._start(attempt, received is not None, at)

    def _start(self, call: Attempt, is_received: bool, at: int, via: tuple[str, ...] = ()) -> None:
        if self._complete and self._book.columns(call.name):
            call = self._complete(call, via, is_received, self.memory, at)
        self.memory = self._book.started(self.memory, call)

    def _end(self, call_id: str, ending: Ending) -> None:
        self.memory = self._book.ended(self.memory, call_id, ending)


def attempt_of(call: ToolCall, received: dict[str, object] | None) -> Attempt:
    if received is None:
        return Attempt(call.id, call.name, call.arguments)
    return Attempt(call.id, call.name, received, call.arguments)


def guest_attempt(start: records.ChildStart) -> Attempt:
    amounts = {digest: restored(amount) for digest, amount in start.amounts.items()}
    return Attempt(start.call_id, start.name, start.arguments, start.written, amounts)


def ending_of(message: ToolResultMessage, outcome: Outcome, cause: Cause, at: int) -> Ending:
    return Ending(outcome, at, cause in STARTED, message.result, message.clipped)
