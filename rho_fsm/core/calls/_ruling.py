"""Getting the whole ruling on a call: from the rules, their functions, and a ledger or a parent.

The agent's own calls and those of its sub-agents both come through here.
"""

from collections.abc import Sequence

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core._setup import ToolInfo
from rho_fsm.core.calls._call_state import CallState, Guest, Ruling
from rho_fsm.core.effects import Evaluate, Reserve, Settle
from rho_fsm.core.inputs import Evaluated, Reserved
from rho_fsm.core.log._call_fold import ending_of
from rho_fsm.messages import ToolResultMessage
from rho_fsm.outcomes import Approval, Objection
from rho_fsm.rules.engine import Memory
from rho_fsm.rules.judge import Judge, amounts_in


def tool_of(draft: Draft, call: CallState) -> ToolInfo:
    return draft.setup.toolset.find(call.call.name) or ToolInfo(call.call.name)


def approvals_of(draft: Draft, call: CallState) -> tuple[Approval, ...]:
    if call.guest:
        return call.guest.approvals
    open = draft.outline.open
    return open.consent(call.call.id).approvals if open else ()


def standing(objections: Sequence[Objection], approvals: Sequence[Approval]) -> list[Objection]:
    """The objections that nobody has overruled."""
    return [each for each in objections if not any(one.overrules(each) for one in approvals)]


def memory_now(draft: Draft) -> Memory:
    """The rules' memory, with the calls that have ended in this step and are not yet stored."""
    memory, calls = draft.outline.memory, draft.turn.calls
    for call in (calls[index] for index in sorted(calls.unrecorded)):
        assert call.answer and call.outcome and call.cause
        if call.call.id in memory.running:
            ending = ending_of(call.answer.message, call.outcome, call.cause, draft.now)
            memory = draft.setup.rulebook.ended(memory, call.call.id, ending)
    return memory


def note(judge: Judge, call: CallState) -> None:
    if not call.answer:
        started = call.status == "running" or call.started_before
        judge.note(call.attempt, started, call.touches)


def is_gated(draft: Draft, call: CallState) -> bool:
    setup, name = draft.setup, call.call.name
    if name == setup.output_tool and not call.guest:
        return False
    if setup.gate == "parent":
        return True
    if setup.gate == "ledger":
        # Whatever may have an effect is recorded, for the sake of rules that are added later.
        return not (call.guest or tool_of(draft, call)).read_only or setup.rulebook.shares(name)
    return False


def reserver_of(draft: Draft, call: CallState) -> str:
    """A fork has the starts of its source, so each says under which id a ledger has its call."""
    return draft.session if draft.setup.gate == "ledger" and is_gated(draft, call) else ""


def rule_on(
    draft: Draft, call: CallState, judge: Judge, hold: bool, may_ask_outside: bool = True
) -> tuple[CallState, Ruling | None]:
    """The ruling, or None while the call waits for another call or for an effect.

    `hold` says that the call is to run as soon as it may.
    """
    attempt = call.attempt
    verdict = judge.verdict(attempt, (), call.touches)
    if verdict.questions:
        findings = draft.findings.pop(call.call.id, None)
        if findings is not None and verdict.questions == call.questions:
            verdict = judge.concluded(attempt, verdict, findings)
    if verdict.waits:
        return call, None
    if verdict.questions:
        if not may_ask_outside:
            return call, None
        via, toolset = call.guest.via if call.guest else (), draft.setup.toolset.version
        effect = Evaluate(draft.effect_id(), attempt, via, toolset, verdict.questions, draft.now)
        draft.start(effect)
        return call.moved("judge", effect.id, questions=verdict.questions), None
    ruling = Ruling(tuple(verdict.objections), amounts_in(draft.setup.rulebook, verdict.findings))
    if verdict.refusals or not is_gated(draft, call):
        return call, ruling
    if not may_ask_outside:
        return call, None
    request = _as_guest(draft, call)
    hold = hold and not standing(ruling.objections, request.approvals)
    perishable = request.perishable or draft.setup.rulebook.is_perishable(call.call.name)
    reserve = Reserve(
        effect_id := draft.effect_id(),
        replace(attempt, amounts=ruling.amounts),
        replace(request, hold=hold, perishable=hold and perishable),
        verdict.findings,
        draft.outline.labels | draft.setup.labels,
        draft.now,
    )
    draft.start(reserve)
    return call.moved("reserve", effect_id, ruling=ruling, reserved=hold), None


def evaluated(draft: Draft, call: CallState, answer: Evaluated) -> CallState:
    draft.findings[call.call.id] = answer.findings
    return call.moved("find")


def reserved(draft: Draft, call: CallState, answer: Reserved) -> tuple[CallState, Ruling]:
    assert call.ruling is not None
    objections = (*call.ruling.objections, *answer.objections)
    ruling = Ruling(objections, call.ruling.amounts, answer.unavailable)
    # If no answer came, the place may have been taken all the same.
    holds = call.reserved and not (answer.again or standing(objections, approvals_of(draft, call)))
    return call.moved("hear", ruling=None, reserved=holds), ruling


def settle(draft: Draft, call: CallState, message: ToolResultMessage) -> CallState:
    """Tell the ledger or the parent how a call that is done has ended. A parent hears of all."""
    concerns = call.reserved or call.started_before or draft.setup.gate == "parent"
    if draft.run.store_failed or not (concerns and is_gated(draft, call)):
        return call
    via = call.guest.via if call.guest else ()
    draft.start(effect := Settle(draft.effect_id(), call.attempt, via, message, draft.now))
    return call.moved("settle", effect.id)


def _as_guest(draft: Draft, call: CallState) -> Guest:
    if call.guest:
        return call.guest
    tool = tool_of(draft, call)
    lasting = tool.external or tool.delegates
    return Guest(approvals=approvals_of(draft, call), read_only=tool.read_only, lasting=lasting)
