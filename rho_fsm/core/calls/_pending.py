"""The calls that wait for an answer, and which answers they can take."""

from collections.abc import Sequence

from attrs import evolve

from rho_fsm.core import _records, inputs
from rho_fsm.core._draft import Draft
from rho_fsm.core._records import Decision, PendingCall
from rho_fsm.core._revision import BEHAVIOURS
from rho_fsm.core._state import State
from rho_fsm.core.calls import _batch, _calls
from rho_fsm.core.log._open_calls import OpenCalls
from rho_fsm.entries import APPROVAL
from rho_fsm.messages import ToolCall


def pending_calls(state: State) -> list[PendingCall]:
    """The calls that wait for an approval or a result, in a live run or in a paused session."""
    if state.phase != "idle":
        opened = (call for call in state.turn.calls if call.status != "new")
        return [request for call in opened for request in call.unanswered]
    if (open := state.outline.open) is None:
        return []
    calls = [c for c in _batch.recovered_calls(open, [*open.decisions.values()]) if not c.answer]
    if open.requests:
        return [request for call in calls for request in call.unanswered]
    # Revision 1 stored no requests, so the tools' flags say which calls wait.
    flagged = {t.name for t in state.setup.toolset.tools if t.needs_approval and not t.asks_by_call}
    return [
        PendingCall(call.call.id, call.call.name, call.call.arguments)
        for call in calls
        if call.call.name in flagged and not (call.started_before or call.decision)
    ]


def decisions_in(command: inputs.Input) -> list[Decision]:
    match command:
        case inputs.Approve(call_id, arguments, by):
            return [Decision(call_id, True, arguments, by=by)]
        case inputs.Deny(call_id, reason, by, nobody_to_ask):
            return [Decision(call_id, False, None, reason, by, nobody_to_ask=nobody_to_ask)]
        case inputs.GiveResult(call_id, output):
            return [Decision(call_id, result=output)]
        case inputs.Resume(approvals, decisions):
            return [*(Decision(*answer) for answer in approvals.items()), *decisions]
    return []


def edited_calls(state: State, command: inputs.Input) -> list[PendingCall]:
    """The calls whose arguments `command` edits, with those arguments. A driver validates them."""
    edits = {d.call_id: d.arguments for d in decisions_in(command) if d.arguments is not None}
    if not edits or (open := state.outline.open) is None:
        return []
    known = {call.id: PendingCall(call.id, call.name) for call in open.calls}
    known |= {request.id: request for request in pending_calls(state)}
    return [evolve(known[each], arguments=edits[each]) for each in edits if each in known]


def why_not_live(state: State, decision: Decision) -> str | None:
    """Why an answer cannot be given to the run that is under way."""
    call_id = decision.call_id
    waiting = {} if state.phase == "idle" else {each.id: each for each in pending_calls(state)}
    if request := waiting.get(call_id):
        return _wrong_kind(request, decision) or _missing_tool(state, request, decision)
    paused = state.phase == "idle" and state.outline.open
    hint = f": the run has ended, so use resume(approvals={{{call_id!r}: ...}})" if paused else ""
    wanted = "approval" if decision.answers == "approval" else "a result"
    return f"no call {call_id!r} is waiting for {wanted}{hint}"


def why_not_on_resume(state: State, decisions: Sequence[Decision]) -> str | None:
    """Why `resume` cannot accept these decisions. A decision may precede its request."""
    open, waiting = state.outline.open, {each.id: each for each in pending_calls(state)}
    for decision in decisions:
        request = waiting.get(decision.call_id)
        call = request or (open.find(decision.call_id) if open else None)
        if open is None or call is None:
            return f"no unanswered call has the id {decision.call_id!r}"
        why = _wrong_kind(request, decision) or _missing_tool(state, call, decision)
        if request is None and BEHAVIOURS[state.revision].logs_what_waits:
            why = _answered_before(open, decision, others_wait=bool(waiting)) or why
        if why:
            return why
    return None


def answer_live(draft: Draft, decision: Decision) -> None:
    index, call = next(
        (at, c)
        for at, c in enumerate(draft.turn.calls)
        if any(r.id == decision.call_id for r in c.unanswered)
    )
    store(draft, decision)
    _batch.set_call(draft, index, _calls.decided(draft, call, decision))


def store(draft: Draft, decision: Decision) -> None:
    """Store an approval or a denial.

    A result from outside is not stored here. It becomes the call's result once it has passed
    through `after_tool_call`.
    """
    open = draft.outline.open
    is_new = open is not None and decision.call_id not in open.decisions
    wanted = draft.behaviour.logs_what_waits or decision.arguments is not None or decision.by
    if is_new and wanted and decision.result is None:
        draft.record(APPROVAL, _records.decision_record(decision))


def _wrong_kind(request: PendingCall | None, decision: Decision) -> str | None:
    if decision.answers == (request.needs if request else "approval"):
        return None
    if decision.answers == "approval":
        return f"the call {decision.call_id!r} waits for its result: answer it with a ToolOutput"
    return f"the call {decision.call_id!r} does not wait for a result: approve or deny it"


def _missing_tool(state: State, call: ToolCall, decision: Decision) -> str | None:
    name = call.via[0] if isinstance(call, PendingCall) and call.via else call.name
    needs_tool = decision.approved or name != call.name
    if needs_tool and state.setup.toolset.find(name) is None:
        return f"the approved call needs the tool {name!r}, which is missing"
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
    same = earlier and (earlier.approved, earlier.arguments) == (
        decision.approved,
        decision.arguments,
    )
    was_running = call_id in open.started and call_id not in open.suspended
    cut_short = not others_wait or (was_running and not open.is_answered(call_id))
    return None if same and cut_short else f"the call {call_id!r} has already been answered"
