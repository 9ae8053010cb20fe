"""What the log says about the calls of the last reply, while some of them lack a result."""

from collections.abc import Sequence
from typing import Any, get_args

from attrs import evolve
from msgspec import Struct

from rho_fsm import entries
from rho_fsm.base.replace import replace
from rho_fsm.core import _records
from rho_fsm.core._records import CallOutcome, Decision, Json, PendingCall
from rho_fsm.entries import CustomEntry, Entry, MessageEntry
from rho_fsm.formats import pi
from rho_fsm.messages import ToolCall, ToolResultMessage

NOT_RUN = "This call was not run: the run ended first."


class Answer(Struct, frozen=True):
    """A call's result. It is stored as a message once every call of the reply has a result."""

    message: ToolResultMessage
    terminate: bool = False
    entry: MessageEntry | None = None  # Set once the result is stored as a message.


class OpenCalls(Struct, frozen=True):
    """The last reply, while some of its calls have no result message."""

    entry: MessageEntry
    calls: tuple[ToolCall, ...]
    started: tuple[str, ...] = ()
    answers: tuple[Answer, ...] = ()
    requests: tuple[PendingCall, ...] = ()
    decisions: dict[str, Decision] = {}
    # Calls that have started and can safely go on later: outside calls, and paused nested agents.
    suspended: tuple[str, ...] = ()
    # By call id, the arguments that the tool received, if they differ from those in the call.
    received: dict[str, dict[str, Any]] = {}
    outcomes: dict[str, CallOutcome] = {}  # By call id, the outcomes that results do not imply.

    def find(self, call_id: str) -> ToolCall | None:
        return next((call for call in self.calls if call.id == call_id), None)

    def is_answered(self, call_id: str) -> bool:
        return call_id in [answer.message.call_id for answer in self.answers]

    def outcome_of(self, result: ToolResultMessage) -> CallOutcome:
        call_id = result.call_id
        return self.outcomes.get(call_id) or implied_outcome(result, call_id in self.started)

    def with_record(self, kind: str, data: Json) -> "OpenCalls":
        call_id = str(data.get("toolCallId"))
        match kind:
            case entries.TOOL_START:
                return self._with_start(call_id, _records.read_arguments(data))
            case entries.APPROVAL_REQUEST:
                call = self.find(call_id)
                edited = call and effective_call(call, self.decisions.get(call_id))
                request = _records.read_request(data, edited)
                others = [each for each in self.requests if each.id != call_id]
                handed_over = request.needs == "result" and request.parent is None
                suspended = (*self.suspended, call_id) if handed_over else self.suspended
                return replace(self, requests=(*others, request), suspended=suspended)
            case entries.APPROVAL:
                decisions = self.decisions | {call_id: _records.read_decision(data)}
                return replace(self, decisions=decisions)
            case entries.CHILD_LOG:
                requests = tuple([each for each in self.requests if each.parent != call_id])
                return replace(self, requests=requests, suspended=(*self.suspended, call_id))
            case entries.OUTCOME if data.get("outcome") in get_args(CallOutcome):
                return replace(self, outcomes=self.outcomes | {call_id: data["outcome"]})
        return self

    def _with_start(self, call_id: str, arguments: Json | None) -> "OpenCalls":
        received = self.received if arguments is None else self.received | {call_id: arguments}
        started = replace(self, started=(*self.started, call_id), received=received)
        if not self.requests and not self.suspended:
            return started
        # Starting the call passes these decisions to its nested agent. Drop them, so that they
        # cannot answer that agent a second time.
        used = {each.id for each in self.requests if each.parent == call_id}
        return replace(
            started,
            suspended=tuple([each for each in self.suspended if each != call_id]),
            decisions={k: v for k, v in self.decisions.items() if k not in used},
        )


def implied_outcome(result: ToolResultMessage, started: bool) -> CallOutcome:
    """The outcome of a call that has no outcome record. A call that failed may have had effects."""
    if not result.is_error:
        return "happened"
    return "unknown" if started and result.text != NOT_RUN else "not_happened"


def effective_call(call: ToolCall, decision: Decision | None) -> ToolCall:
    """The call as it runs: with a person's edited arguments, if there are any."""
    if decision is None or decision.arguments is None:
        return call
    return evolve(call, arguments=decision.arguments)


def stored_call(log: Sequence[Entry], call_id: str) -> ToolCall:
    """The effective call with this id, in the latest reply of `log` that has one."""
    decision = None
    for entry in reversed(log):
        if (data := _record_of(entry, entries.APPROVAL, call_id)) and decision is None:
            decision = _records.read_decision(data)
        elif call := _call_in(entry, call_id):
            return effective_call(call, decision)
    raise LookupError(f"the session has no call with the id {call_id!r}")


def child_log(log: Sequence[Entry], call_id: str) -> list[Entry]:
    """The log of the nested agent that this call runs, as far as its last pause."""
    lines: list[Json] = []
    for entry in reversed(log):
        if data := _record_of(entry, entries.CHILD_LOG, call_id):
            lines[:0] = data["entries"]
            if lines and lines[0].get("parentId") is None:
                break  # Earlier records belong to a previous attempt at this idempotent call.
        elif _call_in(entry, call_id):
            break
    return [pi.read_entry(line) for line in lines]


def result_record(answer: Answer) -> Json:
    return {"message": pi.write_message(answer.message), "terminate": answer.terminate}


def read_result(data: Json) -> Answer | None:
    """None for a record that cannot be read. Its call then counts as interrupted, which is safe."""
    message = _records.read_message(data)
    if not isinstance(message, ToolResultMessage):
        return None
    return Answer(message, bool(data.get("terminate")))


def _record_of(entry: Entry, kind: str, call_id: str) -> Json | None:
    if isinstance(entry, CustomEntry) and entry.custom_type == kind:
        data = entry.data
        return data if isinstance(data, dict) and data.get("toolCallId") == call_id else None
    return None


def _call_in(entry: Entry, call_id: str) -> ToolCall | None:
    if isinstance(entry, MessageEntry) and entry.message.role == "assistant":
        return next((call for call in entry.message.calls if call.id == call_id), None)
    return None
