"""The transitions of `CALL_LIFE`, with the entries that each stores and the events it emits.

Every call gets one start event and one end event, whether or not it runs.
"""

import json
from typing import Any

from attrs import evolve

from rho_fsm import entries
from rho_fsm.base.replace import replace
from rho_fsm.base.text import clip, plain
from rho_fsm.core import _records
from rho_fsm.core._draft import Draft
from rho_fsm.core._records import CallOutcome, Decision, PendingCall
from rho_fsm.core._rule_memory import machines_of
from rho_fsm.core._setup import ToolInfo
from rho_fsm.core.calls._call_life import Trigger, next_status
from rho_fsm.core.calls._call_state import Call
from rho_fsm.core.effects import CheckCall, RunTool
from rho_fsm.core.inputs import CallChecked, ToolFinished, ToolSuspended
from rho_fsm.core.log._open_calls import NOT_RUN, Answer, effective_call, implied_outcome
from rho_fsm.events import (
    ToolApprovalRequest,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolResultRequest,
)
from rho_fsm.messages import Image, Text, ToolCall, ToolOutput, ToolResultMessage

INTERRUPTED = "This call was interrupted, and its outcome is unknown. Check before you repeat it."
_WITHHELD = "This call's result came, but was withheld: the run ended before it could be checked."
_RESOLVED = {
    "happened": "This call was interrupted, but it is known to have taken effect.",
    "not_happened": "This call was interrupted, and it is known not to have taken effect.",
}


def moved(call: Call, trigger: Trigger, /, effect: int | None = None, **changes: Any) -> Call:
    return replace(call, status=next_status(call.status, trigger), effect=effect, **changes)


def tool_of(draft: Draft, call: Call) -> ToolInfo:
    return draft.setup.toolset.find(call.call.name) or ToolInfo(call.call.name)


# Before it runs


def check(draft: Draft, call: Call, trigger: Trigger = "check") -> Call:
    draft.start(effect := CheckCall(draft.effect_id(), call.call, draft.setup.toolset.version))
    return moved(call, trigger, effect=effect.id)


def checked(draft: Draft, call: Call, answer: CallChecked) -> Call:
    if answer.refusal is not None:
        return refuse(draft, call, answer.refusal)
    if call.decision and not call.decision.approved:
        return refuse(draft, call, _denial(call.decision))
    # The tool's own approval check overrides its `needs_approval` flag, even if the check was added
    # after the run began.
    asks = answer.needs_approval
    if asks is None:
        asks = tool_of(draft, call).needs_approval
    call = moved(call, "pass", needs_approval=call.needs_approval or asks)
    if not call.started_before:
        call = with_received(draft, call, answer.received)
    must_be_judged_first = call.machines and call.needs_approval and not call.decision
    return call if must_be_judged_first else admit(draft, call)


def with_received(draft: Draft, call: Call, received: dict[str, Any] | None) -> Call:
    """Record the arguments as the tool receives them, and the rule machines that they select."""
    if not draft.setup.rules:
        return call
    call = replace(call, received=received)
    return replace(call, machines=machines_of(draft.setup.rules, call.as_received))


def admit(draft: Draft, call: Call) -> Call:
    """Ask for approval if it is needed. The rules judge the call again just before it runs."""
    return ask(draft, call) if call.needs_approval and not call.decision else moved(call, "allow")


def ask(draft: Draft, call: Call, rule: str | None = None) -> Call:
    request = PendingCall(call.call.id, call.call.name, call.call.arguments, rule=rule)
    if draft.behaviour.logs_what_waits:
        _store_request(draft, request)
    _emit_request(draft, request)
    return moved(call, "ask", requests=(request,))


def decided(draft: Draft, call: Call, decision: Decision) -> Call:
    """Take the answer to one of the call's requests."""
    if call.status != "asking":
        return continued(replace(call, given=(*call.given, decision)))
    call = replace(call, call=effective_call(call.call, decision), decision=decision, requests=())
    if not decision.approved:
        return refuse(draft, call, _denial(decision))
    return moved(call, "approve") if decision.arguments is None else check(draft, call, "edit")


def _denial(decision: Decision) -> str:
    if decision.nobody_to_ask:
        return "This call was denied: it needs approval, and nobody could be asked."
    return "The user denied this call" + (f": {decision.reason}" if decision.reason else ".")


# Running


def run(draft: Draft, call: Call) -> Call:
    external = tool_of(draft, call).external
    if not (external and call.given):  # After a crash, the result can simply be given again.
        draft.record(entries.TOOL_START, _records.start_record(call.call, call.received))
    if external and not call.given:
        request = PendingCall(call.call.id, call.call.name, call.call.arguments, needs="result")
        _store_request(draft, request)
        _emit_request(draft, request)
        return moved(call, "suspend", requests=(request,), started_before=True)
    _emit_start(draft, call)
    toolset, tokens = draft.setup.toolset.version, draft.run.tokens_left(draft.setup.policy)
    effect = RunTool(draft.effect_id(), call.call, toolset, draft.budget, tokens, call.given)
    draft.start(effect)
    return moved(call, "run", effect=effect.id, started_at=draft.now, start_told=True)


def suspended(draft: Draft, call: Call, answer: ToolSuspended) -> Call:
    """Suspend a call whose nested agent has paused, and store that agent's log for resuming."""
    draft.record(entries.CHILD_LOG, {"toolCallId": call.call.id, "entries": list(answer.entries)})
    requests = tuple(
        evolve(
            each,
            id=f"{call.call.id}/{each.id}",
            parent=call.call.id,
            via=(call.call.name, *each.via),
        )
        for each in answer.pending
    )
    for request in requests:
        _store_request(draft, request)
        if request not in call.requests:
            _emit_request(draft, request)
    still_wanted = {(request.id, request.needs) for request in requests}
    given = tuple(each for each in call.given if (each.call_id, each.answers) in still_wanted)
    return continued(moved(call, "suspend", requests=requests, given=given, started_before=True))


def suspended_again(draft: Draft, call: Call) -> Call:
    """In a recovery turn, emit again the requests that a suspended call still waits on."""
    if any(request.parent for request in call.requests):
        _emit_start(draft, call)
        call = replace(call, start_told=True)
    for request in call.unanswered:
        _emit_request(draft, request)
    return continued(moved(call, "suspend"))


def continued(call: Call) -> Call:
    return moved(call, "answer") if call.status == "suspended" and call.given else call


# Ending


def finished(draft: Draft, call: Call, answer: ToolFinished) -> Call:
    output = answer.output
    outcome = answer.outcome or ("not_happened" if output.is_error else "happened")
    if outcome == "not_happened" and call.started_before and not tool_of(draft, call).external:
        outcome = "unknown"  # This attempt had no effect, but the interrupted one may have.
    if draft.behaviour.typed_result_goes_last and call.call.name == draft.setup.output_tool:
        # A valid typed result ends the run, even if a hook changed `terminate`.
        output = evolve(output, terminate=not output.is_error)
    return _end(draft, call, "finish", output, outcome, answer.duration_ms, answer.kept_details)


def abandoned(draft: Draft, call: Call) -> Call:
    if given := _given_result(draft, call):
        return _end(draft, call, "finish", *given)
    ran_for = max(draft.now - call.started_at, 0)
    return _end(draft, call, "finish", ToolOutput(INTERRUPTED, is_error=True), "unknown", ran_for)


def never_started(draft: Draft, call: Call) -> Call:
    if given := _given_result(draft, call):
        return _end(draft, call, "finish", *given)
    text, outcome = _not_run(call, NOT_RUN)
    return _end(draft, call, "finish", ToolOutput(text, is_error=True), outcome)


def refuse(draft: Draft, call: Call, why: str, rule: str | None = None) -> Call:
    _emit_start(draft, call)
    if given := _given_result(draft, call):
        return _end(draft, call, "refuse", *given)
    text, outcome = _not_run(call, why)
    details = None if rule is None else {"rule": rule}
    output = ToolOutput(text, is_error=True, details=details)
    return _end(draft, call, "refuse", output, outcome, kept_details=plain(details))


def recalled(draft: Draft, call: Call) -> Call:
    """In a recovery turn, emit the events for a result that is already in the log."""
    assert call.answer is not None
    known = call.answer.message
    _emit_start(draft, call)
    details = plain(known.details)
    draft.emit(ToolExecutionEnd(call.call.id, known.name, known.text, known.is_error, details))
    return moved(call, "recall")


def _given_result(draft: Draft, call: Call) -> tuple[ToolOutput, CallOutcome] | None:
    """The output and outcome of a call whose result was given from outside, if there is one.

    The run ended before `after_tool_call` could see the result. That hook may redact, so the result
    is withheld if the agent has such a hook.
    """
    result = next((each.result for each in call.given if each.call_id == call.call.id), None)
    if result is None:
        return None
    outcome: CallOutcome = "not_happened" if result.is_error else "happened"
    withheld = ToolOutput(_WITHHELD, is_error=True)
    return withheld if draft.setup.changes_results else result, outcome


def _not_run(call: Call, why: str) -> tuple[str, CallOutcome]:
    """A call that started in an earlier run must never be reported as simply not run."""
    if not call.started_before:
        return why, "not_happened"
    if call.outcome in _RESOLVED:
        return _RESOLVED[call.outcome], call.outcome
    return (
        INTERRUPTED if why == NOT_RUN else f"{INTERRUPTED} It was not run again. {why}",
        "unknown",
    )


def _end(
    draft: Draft,
    call: Call,
    trigger: Trigger,
    output: ToolOutput,
    outcome: CallOutcome,
    duration_ms: int | None = None,
    kept_details: object = None,
) -> Call:
    call_id, name = call.call.id, call.call.name
    text = clip(output.text, draft.setup.policy.max_tool_output)
    draft.emit(ToolExecutionEnd(call_id, name, text, output.is_error, output.details, duration_ms))
    started = call.started_before or trigger == "finish"
    if call.decision and call.decision.arguments is not None:
        text = _edit_note(call.call) + text
    content: tuple[Text | Image, ...] = (Text(text), *output.images)
    message = ToolResultMessage(call_id, name, content, output.is_error, kept_details)
    logs_outcomes = draft.behaviour.logs_what_waits or draft.setup.rules
    if logs_outcomes and outcome != (call.outcome or implied_outcome(message, started)):
        draft.record(entries.OUTCOME, _records.outcome_record(call_id, outcome))
    answer = Answer(message, output.terminate)
    return moved(call, trigger, answer=answer, outcome=outcome, requests=(), given=())


def _edit_note(call: ToolCall) -> str:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return f"[The user changed this call's arguments to {arguments}.]\n"


# Events carry copies of the arguments, so that a subscriber that redacts them changes no call.


def _emit_start(draft: Draft, call: Call) -> None:
    if not call.start_told:
        draft.emit(ToolExecutionStart(call.call.id, call.call.name, plain(call.call.arguments)))


def _emit_request(draft: Draft, request: PendingCall) -> None:
    event = ToolApprovalRequest if request.needs == "approval" else ToolResultRequest
    draft.emit(event(request.id, request.name, plain(request.arguments)))


def _store_request(draft: Draft, request: PendingCall) -> None:
    open = draft.outline.open
    if open is None or request not in open.requests:
        draft.record(entries.APPROVAL_REQUEST, _records.request_record(request))
