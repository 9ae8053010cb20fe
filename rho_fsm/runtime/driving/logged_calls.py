"""What a session's log says of its calls, on every branch, in the terms of a ledger."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct

from rho_fsm.base.replace import replace
from rho_fsm.core import attempt_of, guest_attempt
from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.formats import old_results, records
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._late import LateCall
from rho_fsm.messages import AssistantMessage, ToolCall, ToolResultMessage
from rho_fsm.outcomes import CERTAINTY, STARTED, Outcome
from rho_fsm.rules.amounts import restored
from rho_fsm.rules.engine import Ending
from rho_fsm.rules.rule import Label

_AFTER_THE_TOOL_ENDED = ("failed", "raised")


class LoggedCall(Struct):
    call: ToolCall  # With a person's edit, if there was one.
    asked_at: int
    start: records.ToolStart | records.ChildStart | None = None
    started_at: int = 0
    was_suspended: bool = False  # It has waited for a result from outside, or for a nested agent.
    ending: Ending | None = None  # The most that any branch knows.

    def as_late(self, session_id: str, opened_at: int, labels: dict[str, Label]) -> LateCall:
        call, start = self.call, self.start or records.ToolStart(self.call.id)
        if isinstance(start, records.ChildStart):
            attempt, via, lasting = guest_attempt(start), start.via, start.lasting
        else:
            amounts = {digest: restored(amount) for digest, amount in start.amounts.items()}
            attempt = replace(attempt_of(call, start.arguments), amounts=amounts)
            via, lasting = (), self.was_suspended
        owner, at = start.reserved_by or session_id, self.started_at or self.asked_at
        booking = Booking(owner, attempt, labels, at, via, lasting, ending=self.ending)
        if start.reserved_by:
            return LateCall(booking)
        # An import gives all its entries one time, which other imports may have too.
        origin = opened_at if self.start else session_id
        same = origin, self.asked_at, self.started_at, call.id, call.name, call.arguments
        return LateCall(booking, hashlib.sha256(ascii(same).encode()).hexdigest()[:32])

    def learn(self, ending: Ending) -> None:
        known = self.ending
        if known is None or not known.ran or CERTAINTY[ending.outcome] > CERTAINTY[known.outcome]:
            self.ending = ending


def logged_calls(log: Sequence[Entry]) -> list[LoggedCall]:
    """Oldest first. The first release could give two of them one id."""
    found: list[LoggedCall] = []
    latest: dict[str, LoggedCall] = {}
    started_on_this_branch, previous = set[str](), None

    def add(call: ToolCall, at: int) -> None:
        found.append(logged := LoggedCall(call, at))
        latest[call.id] = logged

    for entry in log:
        if entry.parent_id != previous:
            started_on_this_branch.clear()
        previous, at = entry.id, entry.timestamp
        told = entry.message if isinstance(entry, MessageEntry) else records.record_in(entry)
        match told:
            case AssistantMessage():
                for call in told.calls:
                    add(call, at)
            case records.Decided(call_id, arguments=dict(edit)) if logged := latest.get(call_id):
                if logged.start is None:
                    logged.call = ToolCall(call_id, logged.call.name, edit)
            case records.ToolStart(call_id) | records.ChildStart(call_id):
                if isinstance(told, records.ChildStart) and call_id not in latest:
                    add(ToolCall(call_id, told.name, told.arguments), at)
                if (logged := latest.get(call_id)) and logged.start is None:
                    logged.start, logged.started_at = told, at
                started_on_this_branch.add(call_id)
            case records.Asked(call_id, "result") | records.ChildLog(call_id) if call_id in latest:
                latest[call_id].was_suspended = True
            case records.Resolved(call_id) if logged := latest.get(call_id):
                logged.learn(resolution_in(told, at))
            case (
                (ToolResultMessage() as message)
                | records.ToolResult(message)
                | records.ChildEnd(message)
            ):
                if isinstance(told, records.ChildEnd) and message.call_id not in latest:
                    add(ToolCall(message.call_id, message.name, told.arguments or {}), at)
                if logged := latest.get(message.call_id):
                    has_started, known = logged.start is not None, logged.ending
                    ending = ending_in(message, at, has_started, known.outcome if known else None)
                    # A branch from before its start may have closed it as not run.
                    if ending.ran or not has_started or message.call_id in started_on_this_branch:
                        logged.learn(ending)
    return found


def ending_in(
    message: ToolResultMessage, at: int, started: bool = True, noted: Outcome | None = None
) -> Ending:
    """`started` and `noted` matter only for a result from a release that stated no outcome."""
    outcome, cause = old_results.ending_of(message, started, noted)
    abandoned = outcome == "unknown" and cause not in _AFTER_THE_TOOL_ENDED
    return Ending(outcome, at, cause in STARTED, _fields_text(message), abandoned=abandoned)


def resolution_in(record: records.Resolved, at: int) -> Ending:
    result = _fields_text(record.message) if record.message else None
    return Ending(record.outcome, at, result=result)


def _fields_text(message: ToolResultMessage) -> str | None:
    """A rule may take its key from a field of the result. Others are of no use to a ledger."""
    result = old_results.result_of(message)
    return result if (result or "").lstrip().startswith("{") else None
