"""Ending a call: its outcome, its cause, what the model is told and what rules can read."""

import json
from collections.abc import Sequence

from attrs import evolve

from rho_fsm import limits
from rho_fsm.answers import Decision
from rho_fsm.base.text import clip, plain
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls import _ruling
from rho_fsm.core.calls._call_life import Trigger
from rho_fsm.core.calls._call_state import CallState
from rho_fsm.core.calls._ruling import approvals_of, tool_of
from rho_fsm.core.inputs import ToolFinished
from rho_fsm.core.log._open_calls import Answer
from rho_fsm.events import ToolExecutionEnd, ToolExecutionStart
from rho_fsm.formats import records
from rho_fsm.formats.old_results import ending_of
from rho_fsm.messages import File, Image, Text, ToolOutput, ToolResultMessage
from rho_fsm.outcomes import Cause, Objection, Outcome, are_others
from rho_fsm.rules import wording

NOT_RUN = "This call was not run: the run ended first."
INTERRUPTED = "This call was interrupted, and its outcome is unknown. Check before you repeat it."
_CUT_SHORT = "This call was interrupted. It changes nothing, so you may repeat it."
_IN_DOUBT = "Its outcome is unknown: it may have taken effect. Check before you repeat it."
_EXPIRED = "This call was not run: its approval expired, because nobody answered in time."
_WITHHELD = "This call's result came, but was withheld: the run ended before it could be checked."
_RESOLVED = {
    "took_effect": "This call was interrupted, but it is known to have taken effect.",
    "no_effect": "This call was interrupted, and it is known not to have taken effect.",
}


def finished(draft: Draft, call: CallState, answer: ToolFinished) -> CallState:
    output, tool = answer.output, tool_of(draft, call)
    outcome = answer.outcome or outcome_of(output)
    cause = answer.cause or ("failed" if output.is_error else "returned")
    if outcome == "no_effect" and call.started_before and not tool.external:
        outcome = "unknown"  # This attempt had no effect, but the interrupted one may have.
    if draft.behaviour.typed_result_goes_last and call.call.name == draft.setup.output_tool:
        # A valid typed result ends the run, even if a hook changed `terminate`.
        output = evolve(output, terminate=not output.is_error)
    if answer.child_lines and draft.behaviour.states_facts:
        draft.record(records.ChildLines(call.call.id, list(answer.child_lines)))
    duration_ms, kept = answer.duration_ms, answer.kept_details
    return _end(
        draft, call, "finish", output, outcome, cause, duration_ms, kept, (), answer.clipped
    )


def abandoned(draft: Draft, call: CallState) -> CallState:
    if given := _given_result(draft, call):
        return _end(draft, call, "finish", *given)
    ran_for = max(draft.now - call.started_at, 0)
    return _end(draft, call, "finish", _error(INTERRUPTED), "unknown", "interrupted", ran_for)


def never_started(draft: Draft, call: CallState) -> CallState:
    given = _given_result(draft, call)
    return _end(draft, call, "finish", *(given or _not_run(call, NOT_RUN, "cancelled")))


def cancel(draft: Draft, call: CallState) -> CallState:
    return refuse(draft, call, NOT_RUN, "cancelled")


def expire(draft: Draft, call: CallState) -> CallState:
    return refuse(draft, call, _EXPIRED, "expired")


def deny(draft: Draft, call: CallState, decision: Decision) -> CallState:
    if decision.nobody_to_ask:
        why = "This call was denied: it needs approval, and nobody could be asked."
    else:
        request = draft.outline.open and draft.outline.open.request(call.call.id)
        who = _person(request.roles if request else ())
        why = f"{who} denied this call" + (f": {decision.reason}" if decision.reason else ".")
    return refuse(draft, call, why, "denied")


def forbid(draft: Draft, call: CallState, objection: Objection) -> CallState:
    return refuse(draft, call, wording.refusal(objection), "refused", objection)


def refuse(
    draft: Draft, call: CallState, why: str, cause: Cause, objection: Objection | None = None
) -> CallState:
    emit_start(draft, call)
    if given := _given_result(draft, call):
        return _end(draft, call, "refuse", *given)
    output, outcome, cause = _not_run(call, why, cause)
    if objection is None:
        return _end(draft, call, "refuse", output, outcome, cause)
    output = evolve(output, details={"rule": objection.rule})
    kept = plain(output.details)
    return _end(draft, call, "refuse", output, outcome, cause, None, kept, (objection,))


def recalled(draft: Draft, call: CallState) -> CallState:
    """In a recovery turn, emit the events for a result that is already in the log."""
    assert call.answer is not None
    known = call.answer.message
    emit_start(draft, call)
    end = ToolExecutionEnd(
        call.call.id, known.name, known.text, known.is_error, plain(known.details)
    )
    if draft.behaviour.states_facts:
        end = evolve(end, outcome=call.outcome, cause=call.cause, objections=known.objections)
    draft.emit(end)
    return call.moved("recall")


def emit_start(draft: Draft, call: CallState) -> None:
    """Every call gets one start event and one end event, whether or not it runs."""
    if call.start_told:
        return
    # Events carry copies of the arguments, so that a subscriber that redacts them changes no call.
    if draft.behaviour.states_facts:
        arguments, approvals = plain(call.arguments), approvals_of(draft, call)
    else:
        arguments, approvals = plain(call.call.arguments), ()
    draft.emit(ToolExecutionStart(call.call.id, call.call.name, arguments, approvals))


def outcome_of(output: ToolOutput) -> Outcome:
    return "no_effect" if output.is_error else "took_effect"


def result_message(
    draft: Draft,
    call_id: str,
    name: str,
    output: ToolOutput,
    outcome: Outcome,
    cause: Cause,
    lead: str = "",
) -> ToolResultMessage:
    """`lead` goes before the result's text for the model."""
    text = lead + clip(output.text, draft.setup.policy.max_tool_output)
    content: tuple[Text | Image | File, ...] = (Text(text), *output.images, *output.files)
    message = ToolResultMessage(
        call_id,
        name,
        content,
        output.is_error,
        outcome=outcome,
        cause=cause,
        version=output.version,
    )
    structured = output.structured if is_read(draft, name) else None
    return keeping(draft, message, output.text if structured is None else structured, bool(lead))


def keeping(
    draft: Draft, message: ToolResultMessage, whole: str, always: bool = False
) -> ToolResultMessage:
    """The message with its whole result, if that is not its text and a rule may read it."""
    if message.is_error or whole == message.text:
        return message
    if (always or is_read(draft, message.name)) and len(whole) <= limits.FACT_CHARS:
        return evolve(message, whole=whole)
    return evolve(message, clipped=True)


def is_read(draft: Draft, tool: str) -> bool:
    return draft.setup.gate == "parent" or draft.setup.rulebook.reads_result(tool)


def _given_result(draft: Draft, call: CallState) -> tuple[ToolOutput, Outcome, Cause] | None:
    """The ending of a call whose result was given from outside, if there is one.

    The run ended before `after_tool_call` could see the result. That hook may redact, so the result
    is withheld if the agent has such a hook.
    """
    result = next((each.result for each in call.given if each.call_id == call.call.id), None)
    if result is None:
        return None
    if draft.setup.changes_results:
        return _error(_WITHHELD), outcome_of(result), "withheld"
    return result, outcome_of(result), "failed" if result.is_error else "returned"


def _not_run(call: CallState, why: str, cause: Cause) -> tuple[ToolOutput, Outcome, Cause]:
    """A call that started in an earlier run must never be reported as simply not run."""
    if not call.started_before:
        return _error(why), "no_effect", cause
    if call.outcome in _RESOLVED:
        return _error(_RESOLVED[call.outcome]), call.outcome, "interrupted"
    text = INTERRUPTED if cause == "cancelled" else f"{INTERRUPTED} It was not run again. {why}"
    return _error(text), "unknown", "interrupted"


def _error(text: str) -> ToolOutput:
    return ToolOutput(text, is_error=True)


def _end(
    draft: Draft,
    call: CallState,
    trigger: Trigger,
    output: ToolOutput,
    outcome: Outcome,
    cause: Cause,
    duration_ms: int | None = None,
    kept_details: object = None,
    objections: tuple[Objection, ...] = (),
    clipped: bool = False,
) -> CallState:
    call_id, name = call.call.id, call.call.name
    if outcome == "unknown" and draft.behaviour.tracks_doubt:
        if tool_of(draft, call).read_only:
            outcome, output = "no_effect", _error(_CUT_SHORT) if cause == "interrupted" else output
        elif cause != "interrupted":
            output = evolve(output, text=f"{output.text}\n{_IN_DOUBT}")
    lead = _edit_note(draft, call)
    message = result_message(draft, call_id, name, output, outcome, cause, lead)
    if clipped and (output.structured is None or not is_read(draft, name)):
        message = evolve(message, whole=None, clipped=True)
    if kept_details is not None or objections:
        message = evolve(message, details=kept_details, objections=objections)
    told = message.text[len(lead) :], output.is_error, output.details, duration_ms
    if draft.behaviour.states_facts:
        draft.emit(ToolExecutionEnd(call_id, name, *told, outcome, cause, objections))
    else:
        draft.emit(ToolExecutionEnd(call_id, name, *told))
        message = _as_at_revision_2(draft, call, message, started=trigger == "finish")
    answer = Answer(message, output.terminate)
    call = call.moved(trigger, answer=answer, outcome=outcome, cause=cause, requests=(), given=())
    return _ruling.settle(draft, call, message) if draft.setup.gate else call


def _as_at_revision_2(
    draft: Draft, call: CallState, message: ToolResultMessage, started: bool
) -> ToolResultMessage:
    """A result did not state its outcome. A record did, if the result's text would mislead."""
    bare = ToolResultMessage(
        message.call_id, message.name, message.content, message.is_error, message.details
    )
    implied, _ = ending_of(bare, started or call.started_before, call.outcome)
    if (draft.behaviour.logs_what_waits or draft.setup.rules) and message.outcome != implied:
        assert message.outcome is not None
        draft.record(records.Resolved(message.call_id, message.outcome))
    return bare


def _edit_note(draft: Draft, call: CallState) -> str:
    open = draft.outline.open
    was_edited = open is not None and open.consent(call.call.id).edit is not None
    if not (was_edited or (call.decision and call.decision.arguments is not None)):
        return ""
    arguments = json.dumps(call.call.arguments, ensure_ascii=False)
    approvals = open.consent(call.call.id).approvals if open else ()
    who = _person([each.role for each in approvals if each.edited and each.role])
    return f"[{who} changed this call's arguments to {arguments}.]\n"


def _person(roles: Sequence[str]) -> str:
    """Otherwise the model tells a customer that they made a decision which the staff made."""
    return "A reviewer" if are_others(roles) else "The user"
