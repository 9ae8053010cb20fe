"""A call's way from its check to its start, with the entries and events of each transition."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from rho_fsm.answers import Decision, PendingCall
from rho_fsm.base.replace import replace
from rho_fsm.base.text import plain
from rho_fsm.base.times import to_datetime
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls import _results
from rho_fsm.core.calls._call_life import Trigger
from rho_fsm.core.calls._call_state import CallState, Ruling
from rho_fsm.core.calls._ruling import approvals_of, is_gated, reserver_of, standing, tool_of
from rho_fsm.core.effects import CheckCall, RunTool
from rho_fsm.core.inputs import CallChecked, ToolSuspended
from rho_fsm.core.log._open_calls import OpenCalls, has_expired, request_record
from rho_fsm.events import ToolApprovalRequest, ToolResultRequest
from rho_fsm.formats import records
from rho_fsm.outcomes import USER, Objection
from rho_fsm.rules.amounts import Number, stored

# Before it runs


def check(draft: Draft, call: CallState, trigger: Trigger = "check") -> CallState:
    shown = call.arguments if call.started_before else _open(draft).consent(call.call.id).shown
    shown = shown if draft.behaviour.exact_approvals else None
    effect = CheckCall(draft.effect_id(), call.call, draft.setup.toolset.version, shown)
    draft.start(effect)
    return call.moved(trigger, effect.id)


def checked(draft: Draft, call: CallState, answer: CallChecked) -> CallState:
    if not call.started_before:
        call = with_received(draft, call, answer.received)
    if answer.refusal is not None:
        return _results.refuse(draft, call, answer.refusal, answer.cause)
    if call.decision and not call.decision.approved:
        return _results.deny(draft, call, call.decision)
    # The tool's own approval check overrides its `needs_approval` flag, even if the check was added
    # after the run began.
    asks = answer.needs_approval
    if asks is None:
        asks = tool_of(draft, call).needs_approval
    call = call.moved("pass", needs_approval=call.needs_approval or asks)
    if _open(draft).consent(call.call.id).shown not in (None, call.arguments):
        call = replace(call, decision=None)  # What was approved is not what would run now.
    if asks and {each.role for each in approvals_of(draft, call)} == {USER}:
        call = replace(call, decision=None)  # The tool's own approval is not the user's to give.
    if not needs_answer(call):
        return call.moved("allow")
    return call if call.touches or is_gated(draft, call) else ask(draft, call)


def with_received(draft: Draft, call: CallState, received: dict[str, Any] | None) -> CallState:
    if not (draft.behaviour.states_facts or draft.setup.rules):
        return call
    call = replace(call, received=None if received == call.call.arguments else received)
    if not draft.setup.rules:
        return call
    return replace(call, touches=draft.setup.rulebook.touches(call.attempt))


def needs_answer(call: CallState) -> bool:
    return call.needs_approval and not call.decision


def obey(draft: Draft, call: CallState, ruling: Ruling) -> tuple[CallState, bool]:
    """The call after the ruling, and whether it may run now."""
    if ruling.unavailable is not None:
        why = f"This call was not run: {ruling.unavailable}."
        return _results.refuse(draft, call, why, "unavailable"), False
    if refusal := next((each for each in ruling.objections if not each.asks), None):
        return _results.forbid(draft, call, refusal), False
    if call.started_before and call.status == "ready":
        return call, True
    if call.decision and not draft.behaviour.exact_approvals:
        # An approval overruled every rule that asks, unless its request had named none.
        request = _open(draft).request(call.call.id)
        if ruling.objections and request and not request.rules:
            return _results.forbid(draft, call, ruling.objections[0]), False
    elif needs_answer(call) or standing(ruling.objections, approvals_of(draft, call)):
        return ask(draft, call, ruling.objections), False
    return call, True


def ask(draft: Draft, call: CallState, objections: Sequence[Objection] = ()) -> CallState:
    if draft.behaviour.exact_approvals:
        request = _request(draft, call, objections)
    else:
        rules = tuple([each.rule for each in objections[:1]])
        request = PendingCall(call.call.id, call.call.name, call.call.arguments, rules=rules)
    if draft.behaviour.logs_what_waits:
        _store_request(draft, request)
    _emit_request(draft, request)
    return call.moved("ask", requests=(request,), decision=None, needs_approval=True)


def _request(draft: Draft, call: CallState, objections: Sequence[Objection]) -> PendingCall:
    """A request that still waits keeps its rules, roles and times, whatever this agent's rules."""
    waiting = call.requests[0] if call.requests else PendingCall("", "")
    same_arguments = _open(draft).consent(call.call.id).shown in (None, call.arguments)
    left = standing(objections, approvals_of(draft, call) if same_arguments else ())
    deadlines = [to_datetime(draft.now + each.patience) for each in left if each.patience]
    # A call whose tool is missing has not been checked, so it is shown as it was.
    arguments = waiting.arguments if call.status == "new" else call.arguments
    return PendingCall(
        call.call.id,
        call.call.name,
        arguments,
        rules=tuple(dict.fromkeys([*waiting.rules, *(each.rule for each in objections)])),
        roles=tuple(dict.fromkeys([*waiting.roles, *(each.role for each in left if each.role)])),
        since=waiting.since or to_datetime(draft.now),
        expires=min(filter(None, [waiting.expires, *deadlines]), default=None),
    )


def decided(draft: Draft, call: CallState, decision: Decision) -> CallState:
    """Take the answer to one of the call's requests, once it is stored."""
    if call.status != "asking":
        return _continued(replace(call, given=(*call.given, decision)))
    if decision.arguments is not None:
        edited = evolve(call.call, arguments=decision.arguments)
        call = replace(call, call=edited, received=None, touches=None)
    if not decision.approved and any(has_expired(each, draft.now) for each in call.requests):
        return _results.expire(draft, call)  # As it would end in a later run.
    if not decision.approved:
        return _results.deny(draft, replace(call, decision=decision), decision)
    open = _open(draft)
    rest = open.request(call.call.id)
    if rest and rest.roles and call.call.id not in open.decisions:  # Another role has yet to sign.
        return check(draft, replace(call, requests=(rest,)), "recheck")
    call = replace(call, decision=decision, requests=())
    if decision.arguments is None and not draft.behaviour.exact_approvals:
        return call.moved("approve")
    return check(draft, call, "recheck")


# Running


def run(draft: Draft, call: CallState, amounts: dict[str, Number]) -> CallState:
    tool, facts = tool_of(draft, call), draft.behaviour.states_facts
    if not (tool.external and call.given):  # After a crash, the result can simply be given again.
        kept = {digest: stored(amount) for digest, amount in amounts.items()}
        read_only, reserver = facts and tool.read_only, reserver_of(draft, call)
        draft.record(records.ToolStart(call.call.id, call.received, kept, read_only, reserver))
    approvals = approvals_of(draft, call) if facts else ()
    if tool.external and not call.given:
        arguments = call.arguments if facts else call.call.arguments
        since = to_datetime(draft.now) if facts else None
        request = PendingCall(call.call.id, call.call.name, arguments, needs="result", since=since)
        _store_request(draft, request)
        draft.emit(ToolResultRequest(request.id, request.name, plain(arguments), approvals))
        return call.moved("suspend", requests=(request,), started_before=True)
    _results.emit_start(draft, call)
    effect = RunTool(
        draft.effect_id(),
        call.call,
        draft.setup.toolset.version,
        draft.budget,
        draft.run.tokens_left(draft.setup.policy),
        call.given,
        call.received,
        approvals,
    )
    draft.start(effect)
    return call.moved("run", effect.id, started_at=draft.now, start_told=True)


def suspended(draft: Draft, call: CallState, answer: ToolSuspended) -> CallState:
    """Suspend a call whose nested agent has paused, and store that agent's log for resuming."""
    draft.record(records.ChildLog(call.call.id, list(answer.entries)))
    requests = tuple(
        evolve(
            each,
            id=f"{call.call.id}/{each.id}",
            parent=call.call.id,
            via=(call.call.name, *each.via),
        )
        for each in answer.pending
    )
    exact = draft.behaviour.exact_approvals
    for request in requests:
        _store_request(draft, request)
        if not any(_is_same(draft, request, each) for each in call.requests):
            _emit_request(draft, request)
    # An answer that came while the agent ran is kept, if it is for the request that still waits.
    wanted = {(r.id, r.needs) for r in requests if not exact or r in call.requests}
    used = _open(draft).passed_on if exact else {}
    given = tuple(
        each
        for each in call.given
        if (each.call_id, each.answers) in wanted and used.get(each.call_id) != each
    )
    return _continued(call.moved("suspend", requests=requests, given=given, started_before=True))


def suspended_again(draft: Draft, call: CallState) -> CallState:
    """In a recovery turn, emit again the requests that a suspended call still waits on."""
    if any(request.parent for request in call.requests):
        _results.emit_start(draft, call)
        call = replace(call, start_told=True)
    for request in call.unanswered:
        if has_expired(request, draft.now):  # The nested agent has to go on, and tell its model.
            call = replace(call, given=(*call.given, Decision(request.id, approved=False)))
        else:
            _emit_request(draft, request)
    return _continued(call.moved("suspend"))


def _continued(call: CallState) -> CallState:
    return call.moved("answer") if call.status == "suspended" and call.given else call


def _open(draft: Draft) -> OpenCalls:
    """After a failed write the log may lack the reply, and then nothing is known of its calls."""
    assert draft.turn.reply is not None
    return draft.outline.open or OpenCalls(draft.turn.reply, ())


def _emit_request(draft: Draft, request: PendingCall) -> None:
    call_id, name, arguments = request.id, request.name, plain(request.arguments)
    if request.needs == "result":
        draft.emit(ToolResultRequest(call_id, name, arguments))
    elif draft.behaviour.states_facts:
        terms = request.rules, request.roles, request.since, request.expires
        draft.emit(ToolApprovalRequest(call_id, name, arguments, *terms))
    else:
        draft.emit(ToolApprovalRequest(call_id, name, arguments))


def _store_request(draft: Draft, request: PendingCall) -> None:
    open, facts = _open(draft), draft.behaviour.states_facts
    known, shown = open.request(request.id), open.consent(request.id).shown
    was_answered = facts and request.parent is None and request.id in open.decisions
    # After an edit, the log must say what those who have yet to sign are shown.
    was_edited = facts and open.consent(request.id).edit is not None and shown is None
    if known and _is_same(draft, known, request) and not (was_answered or was_edited):
        return
    record = request_record(request)
    if request.needs == "approval" and draft.setup.rulebook.shares(request.name):
        record = replace(record, shared=True)
    if not facts:
        record = replace(record, rule=request.rule, rules=())
        record = record if request.parent else replace(record, name="", arguments=None)
    draft.record(record)


def _is_same(draft: Draft, one: PendingCall, other: PendingCall) -> bool:
    return (one if draft.behaviour.exact_approvals else evolve(one, rules=other.rules)) == other
