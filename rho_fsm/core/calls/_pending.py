"""The calls that wait for an answer, and which answers they can take."""

from collections.abc import Sequence

from attrs import evolve

from rho_fsm.answers import Decision, PendingCall
from rho_fsm.base.replace import replace
from rho_fsm.core import inputs
from rho_fsm.core._draft import Draft
from rho_fsm.core._revision import BEHAVIOURS
from rho_fsm.core._state import State
from rho_fsm.core.calls import _batch, _calls, _results
from rho_fsm.core.calls._recovery import recovered_calls
from rho_fsm.core.log._open_calls import OpenCalls, has_expired
from rho_fsm.formats import records
from rho_fsm.messages import ToolCall
from rho_fsm.outcomes import are_others


def pending_calls(state: State, now: int = 0) -> list[PendingCall]:
    """The calls that wait for an approval or a result, in a live run or in a paused session.

    Those whose deadline is not after `now`, in Unix milliseconds, are left out.
    """
    return [request for request in _requests(state) if not has_expired(request, now)]


def _requests(state: State) -> list[PendingCall]:
    if state.phase != "idle":
        opened = (call for call in state.turn.calls if call.status != "new")
        return [request for call in opened for request in call.unanswered]
    if (open := state.outline.open) is None:
        return []
    calls = [call for call in recovered_calls(open) if not call.answer]
    if open.requests:
        return [request for call in calls for request in call.unanswered]
    # Revision 1 stored no requests, so the tools' flags say which calls wait.
    flagged = {t.name for t in state.setup.toolset.tools if t.needs_approval and not t.asks_by_call}
    return [
        PendingCall(call.call.id, call.call.name, call.call.arguments)
        for call in calls
        if call.call.name in flagged and not (call.started_before or call.decision)
    ]


def holds_back(state: State, on_pending: inputs.OnPending, now: int) -> bool:
    """Whether a new message is to wait until the pending calls are answered."""
    if on_pending not in ("queue", None) or state.outline.open is None:
        return False
    pending = pending_calls(state, now)
    # The person who writes cannot cancel what is for somebody else to decide.
    return any(on_pending or are_others(each.roles) for each in pending)


def decisions_in(command: inputs.Input) -> Sequence[Decision]:
    match command:
        case inputs.Approve(call_id, arguments, by, role, shown):
            return [Decision(call_id, True, arguments, by=by, role=role, shown=shown)]
        case inputs.Deny(call_id, reason, by, nobody_to_ask):
            return [Decision(call_id, False, None, reason, by, nobody_to_ask=nobody_to_ask)]
        case inputs.GiveResult(call_id, output):
            return [Decision(call_id, result=output)]
        case inputs.Resume(decisions):
            return decisions
    return []


def edited_calls(state: State, command: inputs.Input) -> list[PendingCall]:
    """The calls whose arguments `command` edits, with those arguments. A driver validates them."""
    edits = {d.call_id: d.arguments for d in decisions_in(command) if d.arguments is not None}
    if not edits or (open := state.outline.open) is None:
        return []
    known = {call.id: PendingCall(call.id, call.name) for call in open.calls}
    known |= {request.id: request for request in _requests(state)}
    return [evolve(known[each], arguments=edits[each]) for each in edits if each in known]


def late_calls(state: State | Draft, decisions: Sequence[Decision]) -> list[ToolCall]:
    """The calls that were closed as of unknown outcome, and whose results have come after all."""
    unresolved = state.outline.memory.unresolved if BEHAVIOURS[state.revision].tracks_doubt else {}
    calls = [unresolved[d.call_id].call for d in decisions if d.result and d.call_id in unresolved]
    return [ToolCall(call.id, call.name, call.arguments) for call in calls]


def why_not_live(state: State, decision: Decision, now: int) -> str | None:
    """Why an answer cannot be given to the run that is under way."""
    if late_calls(state, [decision]):
        return None
    call_id, is_live = decision.call_id, state.phase == "tools_running"
    waiting = {each.id: each for each in _requests(state)} if is_live else {}
    if request := waiting.get(call_id):
        why = _misfit(request, decision, now) or _missing_tool(state, request, decision)
        return why or _missing_rules(state, request, decision)
    paused = not is_live and state.outline.open
    hint = f": the run has ended, so use resume(approvals={{{call_id!r}: ...}})" if paused else ""
    wanted = "approval" if decision.answers == "approval" else "a result"
    return f"no call {call_id!r} is waiting for {wanted}{hint}"


def why_not_on_resume(state: State, decisions: Sequence[Decision], now: int) -> str | None:
    """Why `resume` cannot accept these decisions. A decision may precede its request."""
    open, waiting = state.outline.open, {each.id: each for each in _requests(state)}
    behaviour = BEHAVIOURS[state.revision]
    for decision in decisions:
        request = waiting.get(decision.call_id)
        if late_calls(state, [decision]):
            continue
        if open and not request and behaviour.exact_approvals and _retries_nested(open, decision):
            continue
        call = request or (open.find(decision.call_id) if open else None)
        if open is None or call is None:
            return f"no unanswered call has the id {decision.call_id!r}"
        why = _misfit(request, decision, now) or _missing_tool(state, call, decision)
        why = why or _missing_rules(state, call, decision)
        if request is None and behaviour.logs_what_waits:
            why = _answered_before(open, decision, others_wait=bool(waiting)) or why
        if why:
            return why
    # A crash may have come between an approval and the start of its call.
    for call_id, stored in open.decisions.items() if open else ():
        request = open.request(call_id) if open and call_id not in open.started else None
        if request and (why := _missing_rules(state, request, stored)):
            return why
    return None


def answer_live(draft: Draft, decision: Decision) -> None:
    if store_late(draft, decision):
        return
    index, call = next(
        (at, c)
        for at, c in enumerate(draft.turn.calls)
        if any(r.id == decision.call_id for r in c.unanswered)
    )
    store(draft, decision)
    if draft.behaviour.exact_approvals and not draft.interrupted:
        _batch.recheck_held(draft)
    _batch.set_call(draft, index, _calls.decided(draft, call, decision))


def store(draft: Draft, decision: Decision) -> None:
    """Store an approval or a denial.

    A result from outside is not stored here. It becomes the call's result once it has passed
    through `after_tool_call`.
    """
    open, call_id = draft.outline.open, decision.call_id
    if open is None or call_id in open.decisions or decision.result:
        return
    if draft.behaviour.exact_approvals and _was_passed_on(open, call_id):
        return
    if draft.behaviour.logs_what_waits or decision.arguments is not None or decision.by:
        reason, by, role = decision.reason, decision.by, decision.role
        draft.record(
            records.Decided(call_id, decision.approved, decision.arguments, reason, by, role)
        )


def store_late(draft: Draft, decision: Decision) -> bool:
    """If the decision is a late result, resolve its call with it."""
    for call in late_calls(draft, [decision]):
        output = decision.result
        assert output is not None
        outcome = _results.outcome_of(output)
        message = _results.result_message(
            draft, call.id, call.name, output, outcome, "failed" if output.is_error else "returned"
        )
        draft.record(records.Resolved(call.id, outcome, message, tell=True))
        draft.run = replace(draft.run, needs_reply=draft.run.needs_reply or draft.run.resuming)
        return True
    return False


def _misfit(request: PendingCall | None, decision: Decision, now: int) -> str | None:
    call = f"the call {decision.call_id!r}"
    if decision.answers != (request.needs if request else "approval"):
        if decision.answers == "approval":
            return f"{call} waits for its result: answer it with a ToolOutput"
        return f"{call} does not wait for a result: approve or deny it"
    if request is None or not decision.approved:
        return None
    if (shown := decision.shown) and not (
        (shown.name, shown.arguments) == (request.name, request.arguments)
        and set(request.rules) <= set(shown.rules)
    ):
        return f"the request to approve {call} has changed since it was shown: show it again"
    if request.expires and has_expired(request, now):
        return f"the request to approve {call} expired at {request.expires.isoformat()}"
    if request.roles and decision.role not in request.roles:
        wanted = " and ".join(map(repr, request.roles))
        return f"{call} needs approval by {wanted}: give Approve(role={request.roles[0]!r})"
    return None


def _missing_tool(state: State, call: ToolCall | PendingCall, decision: Decision) -> str | None:
    name = call.via[0] if isinstance(call, PendingCall) and call.via else call.name
    needs_tool = decision.approved or name != call.name
    if needs_tool and state.setup.toolset.find(name) is None:
        return f"the approved call needs the tool {name!r}, which is missing"
    return None


def _missing_rules(state: State, call: ToolCall | PendingCall, decision: Decision) -> str | None:
    shared = state.outline.open.shared if state.outline.open else ()
    if decision.approved and call.id in shared and not state.setup.rulebook.shares(call.name):
        return (
            f"the call {call.id!r} is under shared rules, and this agent has none for "
            f"{call.name!r}: build it with the same rules= and ledger="
        )
    return None


def _answered_before(open: OpenCalls, decision: Decision, others_wait: bool) -> str | None:
    """Why the decision comes too late for its call, if it does.

    Repeating an earlier decision is allowed only to retry a `resume` that was cut short.
    """
    call_id = decision.call_id
    earlier = open.decisions.get(call_id)
    if earlier is None and not open.is_answered(call_id):
        if call_id in open.suspended:
            return f"the call {call_id!r} has started: answer its nested agent's calls instead"
        edits_too_late = decision.arguments is not None and call_id in open.started
        return (
            f"the call {call_id!r} has started, so it cannot be edited" if edits_too_late else None
        )
    was_running = call_id in open.started and call_id not in open.suspended
    cut_short = not others_wait or (was_running and not open.is_answered(call_id))
    is_retry = cut_short and _repeats(earlier, decision)
    return None if is_retry else f"the call {call_id!r} has already been answered"


def _retries_nested(open: OpenCalls, decision: Decision) -> bool:
    """Whether it repeats the answer to a nested agent's call, after a run that was cut short."""
    call_id, request = decision.call_id, open.request(decision.call_id)
    if request is None or request.parent is None or open.is_answered(request.parent):
        return False
    return _repeats(open.decisions.get(call_id) or open.passed_on.get(call_id), decision)


def _was_passed_on(open: OpenCalls, call_id: str) -> bool:
    request = open.request(call_id)
    return call_id in open.passed_on and bool(request and request.parent not in open.suspended)


def _repeats(earlier: Decision | None, decision: Decision) -> bool:
    if earlier is None or decision.result:
        return False
    return (earlier.approved, earlier.arguments) == (decision.approved, decision.arguments)
