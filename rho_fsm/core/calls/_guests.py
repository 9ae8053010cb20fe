"""The calls of sub-agents, at any depth, which this agent's rules judge and its log records.

A sub-agent asks before each call, and says how it ended. Its call is a *guest* in the turn from the
question until the answer, and if it may run, until its end.
"""

from typing import Any

from attrs import evolve

from rho_fsm.base.replace import replace
from rho_fsm.base.text import plain
from rho_fsm.core import inputs
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls import _ruling
from rho_fsm.core.calls._call_state import CallState, Guest, Ruling
from rho_fsm.core.calls._results import INTERRUPTED, NOT_RUN, keeping
from rho_fsm.core.effects import AnswerChild
from rho_fsm.core.log._open_calls import Answer, OpenCalls
from rho_fsm.events import ChildCall, ToolExecutionUpdate
from rho_fsm.formats import records
from rho_fsm.messages import Text, ToolCall, ToolResultMessage
from rho_fsm.outcomes import Outcome
from rho_fsm.rules.amounts import stored
from rho_fsm.rules.engine import Attempt
from rho_fsm.rules.judge import Judge


def recovered(open: OpenCalls) -> tuple[CallState, ...]:
    return tuple(
        _guest(
            Attempt(start.call_id, start.name, start.arguments, start.written),
            Guest(start.via, start.approvals, True, start.read_only, start.lasting),
            status="running",
            reserved=True,
        )
        for start in open.guests.values()
    )


def asks(draft: Draft, host: CallState, question: inputs.ChildAsks) -> None:
    request = replace(question.request, via=(host.call.name, *question.request.via))
    for guest in _of(draft, host):
        if guest.guest and guest.guest.attempt < request.attempt and not host.given:
            _close(draft, guest)
    call = replace(question.call, id=f"{host.call.id}/{question.call.id}")
    guest = _guest(call, request, status="ready")
    draft.turn = replace(draft.turn, guests=(*draft.turn.guests, guest))


def ended(draft: Draft, host: CallState, report: inputs.ChildEnded) -> None:
    call_id = f"{host.call.id}/{report.call.id}"
    guests = {each.call.id: each for each in draft.turn.guests}
    guest, caller = guests.get(call_id), guests.get(call_id.rpartition("/")[0])
    if guest is None and report.via and (caller is None or caller.answer):
        return  # It was closed along with the call that ran its agent.
    if guest is None:  # It never started.
        via = (host.call.name, *report.via)
        guest = _guest(replace(report.call, id=call_id), Guest(via), status="ready")
        draft.turn = replace(draft.turn, guests=(*draft.turn.guests, guest))
    if not guest.answer:
        _end(draft, guest, evolve(report.message, call_id=call_id))
    # If the call ran an agent, that one may never report the calls that it had open.
    close_all_of(draft, guest)


def answered(draft: Draft, guest: CallState, answer: inputs.Outcome) -> None:
    match answer:
        case inputs.Evaluated():
            _put(draft, guest, _ruling.evaluated(draft, guest, answer).moved("allow"))
        case inputs.Reserved():
            heard, ruling = _ruling.reserved(draft, guest, answer)
            _put(
                draft, guest, _obey(draft, _having_waited(heard) if answer.again else heard, ruling)
            )
        case inputs.Settled():
            _put(draft, guest, None)


def advance(draft: Draft) -> None:
    """Close the guests whose sub-agents have gone, and judge those that wait."""
    hosts = {call.call.id for call in draft.turn.calls if not call.answer}
    interrupted = draft.interrupted
    for guest in draft.turn.guests:
        if draft.run.store_failed:
            _put(draft, guest, None)
        elif _host_id(guest) not in hosts or (interrupted and guest.status != "running"):
            _close(draft, guest)
    if not any(guest.status == "ready" for guest in draft.turn.guests):
        return
    judge = Judge(draft.setup.rulebook, _ruling.memory_now(draft), draft.now)
    # A call that lasts may itself wait for a guest. It counts as a call of unknown outcome.
    for call in (*(draft.turn.calls[at] for at in draft.turn.calls.begun), *draft.turn.guests):
        if call.status == "reserving" or (call.status == "running" and not _lasts(draft, call)):
            _ruling.note(judge, call)
    for guest in draft.turn.guests:
        new: CallState | None = guest
        if guest.status == "ready":
            new = _judged(draft, guest, judge)
            _put(draft, guest, new)
        if new and new.status == "running" and _lasts(draft, new):
            if guest.status == "ready":  # The judge's memory lacks it, so begin again.
                return advance(draft)
        elif new:
            _ruling.note(judge, new)


def close_all_of(draft: Draft, host: CallState) -> None:
    """The call's sub-agent has gone, or begins afresh."""
    for guest in _of(draft, host):
        _close(draft, guest)


def _judged(draft: Draft, call: CallState, judge: Judge) -> CallState | None:
    assert call.guest is not None
    if call.guest.has_waited:
        # It is sent back at once. Guests that waited for each other's rulings would never run.
        waits = judge.verdict(call.attempt, (), call.touches).waits
        return call if waits else _obey(draft, call, Ruling())
    new, ruling = _ruling.rule_on(draft, call, judge, call.guest.hold)
    if ruling:
        return _obey(draft, new, ruling)
    return _having_waited(new) if new.status == "ready" and call.guest.perishable else new


def _having_waited(call: CallState) -> CallState:
    assert call.guest is not None
    return replace(call, guest=replace(call.guest, hold=False, has_waited=True))


def _obey(draft: Draft, call: CallState, ruling: Ruling) -> CallState | None:
    guest, host = call.guest, _host(draft, call)
    assert guest and host and host.effect
    objections, again = ruling.objections, guest.has_waited and ruling.unavailable is None
    address = host.effect, guest.ticket
    draft.start(AnswerChild(draft.effect_id(), *address, objections, ruling.unavailable, again))
    if ruling.unavailable is not None:
        return call.moved("run") if call.reserved else None  # Its end will release the place.
    if not guest.hold or _ruling.standing(objections, guest.approvals):
        return None
    amounts = {digest: stored(amount) for digest, amount in ruling.amounts.items()}
    draft.record(
        records.ChildStart(
            call.call.id,
            call.call.name,
            call.arguments,
            guest.via,
            guest.approvals,
            call.attempt.written,
            amounts,
            guest.read_only,
            guest.lasting,
            _ruling.reserver_of(draft, call),
        )
    )
    _emit(draft, call, None)
    return call.moved("run")


def _close(draft: Draft, call: CallState) -> None:
    if call.answer:
        return
    assert call.guest is not None
    host, open, name = _host(draft, call), draft.outline.open, call.call.name
    if call.status != "running":
        if host and host.effect and not host.answer:
            why = "the run ended first"
            draft.start(AnswerChild(draft.effect_id(), host.effect, call.guest.ticket, (), why))
        message = ToolResultMessage(
            call.call.id, name, (Text(NOT_RUN),), True, outcome="no_effect", cause="cancelled"
        )
        # A sub-agent that still runs reports the call itself.
        return _end(draft, call, message, quietly=bool(host and not host.answer))
    outcome: Outcome = "no_effect" if call.guest.read_only else "unknown"
    outcome = open.outcomes.get(call.call.id, outcome) if open else outcome
    content = (Text(INTERRUPTED),)
    message = ToolResultMessage(
        call.call.id, name, content, True, outcome=outcome, cause="interrupted"
    )
    _end(draft, call, message)


def _end(draft: Draft, call: CallState, message: ToolResultMessage, quietly: bool = False) -> None:
    assert call.guest is not None
    if quietly and not call.reserved:
        return _put(draft, call, None)
    if not quietly:
        # The sub-agent kept the whole result in case a rule of ours reads it.
        kept = evolve(message, content=(Text(message.text),), details=None, whole=None)
        if message.whole is not None:  # After an edit, its text begins with a note for the model.
            edited = any(each.edited for each in call.guest.approvals)
            kept = keeping(draft, kept, message.whole, always=edited)
        _emit(draft, call, kept)
        if draft.setup.changes_results and not draft.setup.rulebook.reads_result(kept.name):
            # The hook may be there to redact, and it does not see a sub-agent's results.
            kept = evolve(kept, content=(), whole=None, clipped=not kept.is_error)
        if _has_started(draft, call):
            draft.record(records.ChildEnd(kept))
        else:
            draft.record(records.ChildEnd(kept, call.arguments, call.guest.via))
    done = call.moved("finish" if call.status == "running" else "refuse", answer=Answer(message))
    settling = _ruling.settle(draft, done, message)
    _put(draft, call, settling if settling.status == "settling" else None)


def _emit(draft: Draft, call: CallState, result: ToolResultMessage | None) -> None:
    """A nested agent's own events already show its calls."""
    guest, host = call.guest, _host(draft, call)
    if guest is None or host is None or host.status != "running":
        return
    if not _ruling.tool_of(draft, host).nested:
        name, arguments = call.call.name, plain(call.arguments)
        child = ChildCall(call.call.id, name, arguments, guest.via, guest.approvals, result)
        progress = "" if _has_started(draft, call) and result else f"\n[{name}]\n"
        draft.emit(ToolExecutionUpdate(host.call.id, host.call.name, progress, child))


def _guest(call: Attempt, request: Guest, **state: Any) -> CallState:
    written = call.arguments if call.written is None else call.written
    received = None if call.written is None else call.arguments
    return CallState(
        ToolCall(call.id, call.name, written), received=received, guest=request, **state
    )


def _has_started(draft: Draft, call: CallState) -> bool:
    return draft.outline.open is not None and call.call.id in draft.outline.open.guests


def _lasts(draft: Draft, call: CallState) -> bool:
    if call.guest:
        return call.guest.lasting or not (host := _host(draft, call)) or host.status != "running"
    tool = _ruling.tool_of(draft, call)
    return tool.external or tool.delegates or bool(_of(draft, call))


def _host(draft: Draft, guest: CallState) -> CallState | None:
    host_id = _host_id(guest)
    return next((call for call in draft.turn.calls if call.call.id == host_id), None)


def _host_id(guest: CallState) -> str:
    return guest.call.id.partition("/")[0]


def _of(draft: Draft, host: CallState) -> list[CallState]:
    prefix = f"{host.call.id}/"
    return [guest for guest in draft.turn.guests if guest.call.id.startswith(prefix)]


def _put(draft: Draft, old: CallState, new: CallState | None) -> None:
    guests = [new if each.call.id == old.call.id else each for each in draft.turn.guests]
    draft.turn = replace(draft.turn, guests=tuple([each for each in guests if each]))
