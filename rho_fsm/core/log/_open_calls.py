"""What the log says about the calls of the last reply, while some of them lack a result."""

from collections.abc import Sequence
from datetime import datetime
from itertools import chain, takewhile
from typing import TypeVar

from attrs import evolve
from msgspec import Struct

from rho_fsm.answers import Decision, PendingCall
from rho_fsm.base.replace import replace
from rho_fsm.base.times import to_datetime, to_milliseconds
from rho_fsm.entries import Entry, MessageEntry, call_in
from rho_fsm.formats import pi, records
from rho_fsm.formats.old_results import ending_of
from rho_fsm.formats.pi import Json
from rho_fsm.messages import ToolCall, ToolResultMessage
from rho_fsm.outcomes import USER, Approval, Cause, Outcome

T = TypeVar("T")


class Answer(Struct, frozen=True):
    """A call's result. It is stored as a message once every call of the reply has a result."""

    message: ToolResultMessage
    terminate: bool = False
    entry: MessageEntry | None = None  # Set once the result is stored as a message.


class Consent(Struct, frozen=True):
    """What people have agreed to about one call."""

    approvals: tuple[Approval, ...] = ()
    edit: Json | None = None
    shown: Json | None = None  # The arguments that they were shown, unless they have edited them.


_NO_CONSENT = Consent()


class OpenCalls(Struct, frozen=True):
    """The last reply, while some of its calls have no result message."""

    entry: MessageEntry
    calls: tuple[ToolCall, ...]
    started: tuple[str, ...] = ()
    answers: tuple[Answer, ...] = ()
    requests: tuple[PendingCall, ...] = ()  # The latest for each call.
    decisions: dict[str, Decision] = {}  # Those that answer `requests` in full.
    # Calls that have started and can safely go on later: outside calls, and paused nested agents.
    suspended: tuple[str, ...] = ()
    # By call id, the arguments that the tool received, if they differ from those in the call.
    received: dict[str, Json] = {}
    outcomes: dict[str, Outcome] = {}  # By call id, the outcomes that results do not state.
    consents: dict[str, Consent] = {}
    passed_on: dict[str, Decision] = {}  # Decisions that a nested agent has been given.
    shared: tuple[str, ...] = ()  # The calls that were asked about under a ledger's shared rules.
    guests: dict[str, records.ChildStart] = {}  # Sub-agents' calls that have started and not ended.

    def find(self, call_id: str) -> ToolCall | None:
        """The call as it runs: with a person's edited arguments, if there are any."""
        call = next((call for call in self.calls if call.id == call_id), None)
        return call and self.edited(call)

    def edited(self, call: ToolCall) -> ToolCall:
        edit = self.consent(call.id).edit
        return call if edit is None else evolve(call, arguments=edit)

    def consent(self, call_id: str) -> Consent:
        return self.consents.get(call_id, _NO_CONSENT)

    def request(self, call_id: str) -> PendingCall | None:
        return next((each for each in self.requests if each.id == call_id), None)

    def is_answered(self, call_id: str) -> bool:
        return call_id in [answer.message.call_id for answer in self.answers]

    def ending_of(self, result: ToolResultMessage) -> tuple[Outcome, Cause]:
        if result.outcome and result.cause:
            return result.outcome, result.cause
        return ending_of(result, result.call_id in self.started, self.outcomes.get(result.call_id))

    def with_record(self, record: records.Record) -> "OpenCalls":
        match record:
            case records.ToolStart():
                return self._with_start(record)
            case records.Asked():
                return self._with_request(record)
            case records.Decided():
                return self._with_decision(record)
            case records.ChildLog(call_id):
                requests = tuple([each for each in self.requests if each.parent != call_id])
                return replace(self, requests=requests, suspended=(*self.suspended, call_id))
            case records.Resolved(call_id, outcome):
                return replace(self, outcomes=self.outcomes | {call_id: outcome})
            case records.ChildStart(call_id):
                return replace(self, guests=self.guests | {call_id: record})
            case records.ChildEnd(message):
                return replace(self, guests=_without(self.guests, message.call_id))
        return self

    def _with_start(self, start: records.ToolStart) -> "OpenCalls":
        call_id, arguments = start.call_id, start.arguments
        received = self.received if arguments is None else self.received | {call_id: arguments}
        started = replace(self, started=(*self.started, call_id), received=received)
        if not self.requests and not self.suspended:
            return started
        # Starting the call passes these decisions to its nested agent. They must not answer that
        # agent a second time.
        used = {each.id for each in self.requests if each.parent == call_id}
        return replace(
            started,
            suspended=tuple([each for each in self.suspended if each != call_id]),
            decisions={k: v for k, v in self.decisions.items() if k not in used},
            passed_on=self.passed_on | {k: v for k, v in self.decisions.items() if k in used},
        )

    def _with_request(self, asked: records.Asked) -> "OpenCalls":
        call_id = asked.call_id
        request = pending_call(asked, self.find(call_id))
        open = replace(self, requests=(*(r for r in self.requests if r.id != call_id), request))
        if asked.shared and call_id not in self.shared:
            open = replace(open, shared=(*self.shared, call_id))
        if request.parent is not None:
            return open
        if request.needs == "result":
            return replace(open, suspended=(*self.suspended, call_id))
        if asked.arguments is None:  # Revision 2 asked about a call only once.
            return open
        consent = self.consent(call_id)
        kept = consent.approvals if consent.shown in (None, asked.arguments) else ()
        consents = self.consents | {call_id: Consent(kept, consent.edit, asked.arguments)}
        return replace(open, consents=consents, decisions=_without(self.decisions, call_id))

    def _with_decision(self, decided: records.Decided) -> "OpenCalls":
        call_id, edit, role = decided.call_id, decided.arguments, decided.role
        decision = Decision(call_id, decided.approved, edit, decided.reason, decided.by, role=role)
        answered = replace(self, decisions=self.decisions | {call_id: decision})
        request, consent = self.request(call_id), self.consent(call_id)
        if not decided.approved or (request and request.parent):
            return answered
        rules, roles = (request.rules, request.roles) if request else ((), ())
        # If no role was asked for, the host has chosen to let the user decide all of it.
        role = None if role == USER and not roles else role
        approval = Approval(decided.by, role, rules, edited=edit is not None)
        if edit is None:
            consent = replace(consent, approvals=(*consent.approvals, approval))
        else:  # Those who approved earlier did not see this, so they are needed again.
            roles += tuple([each.role for each in consent.approvals if each.role and roles])
            consent = Consent((approval,), edit)
        consents = self.consents | {call_id: consent}
        if request is None or not (roles := tuple([each for each in roles if each != role])):
            return replace(answered, consents=consents)
        rest = evolve(request, roles=roles, arguments=request.arguments if edit is None else edit)
        requests = tuple([rest if each is request else each for each in self.requests])
        return replace(self, consents=consents, requests=requests)


def pending_call(asked: records.Asked, call: ToolCall | None) -> PendingCall:
    """`call` is the call of the reply that the record names, if there is one."""
    written = call.arguments if call else {}
    return PendingCall(
        asked.call_id,
        call.name if call else asked.name,
        written if asked.arguments is None else asked.arguments,
        needs=asked.needs,
        rules=asked.rules if asked.rule is None else (asked.rule,),
        roles=asked.roles,
        since=None if asked.since is None else to_datetime(asked.since),
        expires=None if asked.expires is None else to_datetime(asked.expires),
        parent=asked.parent,
        via=asked.via,
    )


def request_record(request: PendingCall) -> records.Asked:
    return records.Asked(
        request.id,
        request.needs,
        parent=request.parent,
        via=request.via,
        name=request.name,
        arguments=request.arguments,
        rules=request.rules,
        roles=request.roles,
        since=_milliseconds(request.since),
        expires=_milliseconds(request.expires),
    )


def has_expired(request: PendingCall, now: int) -> bool:
    return request.expires is not None and to_milliseconds(request.expires) <= now


def stored_call(log: Sequence[Entry], call_id: str) -> ToolCall:
    """The call with this id as it runs, in the latest reply of `log` that has one."""
    edit = None
    for entry in reversed(log):
        record = records.record_in(entry)
        if isinstance(record, records.Decided) and record.call_id == call_id and edit is None:
            edit = record.arguments
        elif call := call_in(entry, call_id):
            return call if edit is None else evolve(call, arguments=edit)
    raise LookupError(f"the session has no call with the id {call_id!r}")


def child_log(log: Sequence[Entry], call_id: str, to_the_end: bool = False) -> list[Entry]:
    """The log of the nested agent that this call runs, as far as its last pause.

    What `to_the_end` adds is fit only to be shown.
    """
    lines: list[Json] = []
    entries = _since_call(log, call_id)
    parts: list[records.ChildLines | records.ChildLog] = []
    parts += records.of_kind(records.ChildLines, entries if to_the_end else ())
    for record in chain(parts, records.of_kind(records.ChildLog, entries)):
        if record.call_id == call_id:
            lines[:0] = record.entries
            if lines and lines[0].get("parentId") is None:
                break  # Earlier records belong to a previous attempt at this idempotent call.
    return [pi.read_entry(line) for line in lines]


def child_call_ids(log: Sequence[Entry], call_id: str) -> frozenset[str]:
    """The ids that this call's sub-agent has used, in any attempt."""
    kinds = records.Asked, records.ChildStart, records.ChildEnd
    ids = [each for each, _ in records.by_call(_since_call(log, call_id), *kinds)]
    prefix = f"{call_id}/"
    return frozenset(i.removeprefix(prefix).split("/")[0] for i in ids if i.startswith(prefix))


def _since_call(log: Sequence[Entry], call_id: str) -> list[Entry]:
    """Newest first."""
    return list(takewhile(lambda entry: not call_in(entry, call_id), reversed(log)))


def _without(items: dict[str, T], key: str) -> dict[str, T]:
    return {each: item for each, item in items.items() if each != key}


def _milliseconds(moment: datetime | None) -> int | None:
    return None if moment is None else to_milliseconds(moment)
