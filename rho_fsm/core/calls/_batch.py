"""The tool calls of one reply: which of them may move now, and their results."""

from collections.abc import Iterable, Sequence

from rho_fsm.base.replace import replace
from rho_fsm.core import inputs
from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Turn
from rho_fsm.core.calls import _calls, _guests, _recovery, _results, _ruling, _window
from rho_fsm.core.calls._call_life import CallStatus
from rho_fsm.core.calls._call_state import Calls, CallState, Ruling
from rho_fsm.core.calls._ruling import tool_of
from rho_fsm.core.effects import StopTools
from rho_fsm.core.log._open_calls import has_expired
from rho_fsm.core.phases import _ending
from rho_fsm.entries import MessageEntry
from rho_fsm.formats import records
from rho_fsm.messages import AssistantMessage
from rho_fsm.rules.judge import Judge

_CUT_OFF = (
    "This call was not run: the reply reached the output length limit, so its arguments may be "
    "cut off. Send the call again, shorter if you can."
)
_TAKING_A_SLOT: tuple[CallStatus, ...] = ("running", "judging", "reserving")
_NO_OBJECTION = Ruling()


def calls_unanswered(draft: Draft) -> bool:
    """The last reply has calls without results, after a pause or a crash."""
    return draft.turn.recovery


def answered_or_paused(draft: Draft) -> bool:
    """Each call has its result (a stop ends them all), or the run pauses for an answer."""
    return bool(draft.turn.results) or (draft.run.pausing and only_pending_remain(draft.turn))


def only_pending_remain(turn: Turn) -> bool:
    """Whether nothing more can happen until a person, or something outside, answers."""
    calls = turn.calls
    busy = calls.by_effect or any(guest.effect for guest in turn.guests)
    return not busy and bool(calls.statuses["asking"] or calls.statuses["suspended"])


def begin(draft: Draft) -> None:
    recovery = draft.turn.recovery
    calls = _recovery.recover(draft) if recovery else [CallState(c) for c in _reply(draft).calls]
    exclusive = any(tool_of(draft, call).exclusive for call in calls)
    draft.turn = replace(draft.turn, calls=Calls(calls), exclusive=exclusive)
    advance(draft)


def answered(draft: Draft, index: int, answer: inputs.Outcome) -> None:
    """Apply the answer to an effect that a call waits for."""
    call = draft.turn.calls[index]
    match answer:
        case inputs.CallChecked():
            call = _calls.checked(draft, call, answer)
        case inputs.ToolFinished():
            call = _results.finished(draft, call, answer)
        case inputs.Evaluated():
            call = _ruling.evaluated(draft, call, answer)
        case inputs.Reserved(again=True):
            call, _ = _ruling.reserved(draft, call, answer)
        case inputs.Reserved():
            call, ruling = _ruling.reserved(draft, call, answer)
            call, may_run = _calls.obey(draft, call, ruling)
            call = _calls.run(draft, call, ruling.amounts) if may_run else call
        case inputs.Settled():
            call = call.moved("settled")
        case inputs.ToolSuspended():
            call = _calls.suspended(draft, call, answer)
        case inputs.NotStarted():
            call = _results.never_started(draft, call)
        case inputs.ChildAsks():
            _guests.asks(draft, call, answer)
        case inputs.ChildEnded():
            _guests.ended(draft, call, answer)
    set_call(draft, index, call)


def advance(draft: Draft) -> None:
    """Take each call as far as it can go now, and store what has finished."""
    if draft.turn.guests:
        _guests.advance(draft)
    if not draft.turn.calls.all_done:
        if draft.behaviour.states_facts:  # An end is stored before any start that it made way for.
            _record_results(draft)
        calls = _advanced(draft, draft.turn.calls)
        draft.turn = replace(draft.turn, calls=calls)
        if draft.turn.guests:
            _guests.advance(draft)
    if draft.turn.calls.all_done and not draft.turn.guests:
        _add_results(draft, draft.turn.calls)
    else:
        _record_results(draft)


def _advanced(draft: Draft, calls: Calls) -> Calls:
    interrupted, statuses = draft.interrupted, calls.statuses
    slots = draft.setup.policy.max_tool_concurrency - sum([statuses[s] for s in _TAKING_A_SLOT])
    needing_no_slot = len(calls) if interrupted else statuses["new"] + statuses["checked"]
    is_ruled = draft.setup.rules or draft.setup.gate
    may_judge = statuses["new"] or statuses["checked"] or statuses["ready"]
    judge = _judge(draft) if is_ruled and may_judge and not interrupted else None
    moved: dict[int, CallState] = {}
    for index in _unfinished(draft, calls):
        if slots <= 0 and not needing_no_slot and not draft.setup.output_tool:
            break
        call = before = calls[index]
        if call.status in ("new", "checked"):
            needing_no_slot -= 1
        if call.status == "new":
            call = _open(draft, call)
        elif interrupted and call.status not in ("running", "settling"):
            call = _results.cancel(draft, call)
        if call.status == "checked" and not _calls.needs_answer(call):
            call = call.moved("allow")
        if call.status == "checked" or (call.status == "ready" and slots > 0):
            others = calls.replaced(moved) if _ending.goes_last(draft, call) else ()
            call = _proceed(draft, call, judge, others)
            if call.status in _TAKING_A_SLOT:
                slots -= 1
        if call is not before:
            moved[index] = call
        if call.status != "done":
            if draft.turn.exclusive and not interrupted:
                break
            if judge and (index + 1 < len(calls) or draft.setup.output_tool):
                _ruling.note(judge, call)
    return calls.replaced(moved)


def _judge(draft: Draft) -> Judge:
    judge = Judge(draft.setup.rulebook, _ruling.memory_now(draft), draft.now)
    calls = draft.turn.calls
    for call in (*(calls[index] for index in sorted(calls.begun)), *draft.turn.guests):
        if call.has_begun and call.status != "new":
            _ruling.note(judge, call)
    return judge


def _proceed(
    draft: Draft, call: CallState, judge: Judge | None, batch: Sequence[CallState]
) -> CallState:
    """Judge the call, and run it if it may. For a typed result, `batch` has the reply's calls."""
    others = [each for each in batch if not _ending.goes_last(draft, each)]
    is_next = all(each.status == "done" for each in others)
    ruling: Ruling | None = _NO_OBJECTION
    # A call that has started was allowed then, and continuing it is not a new call.
    if judge and not call.started_before:
        call, ruling = _ruling.rule_on(draft, call, judge, call.status == "ready", is_next)
    if ruling is None:
        return call
    call, may_run = _calls.obey(draft, call, ruling) if judge else (call, True)
    if not (may_run and is_next):
        return call
    if batch and (refused := _ending.refusal_of_result(draft, call, others)):
        return refused
    if call.started_before and not call.given:
        _guests.close_all_of(draft, call)
    return _calls.run(draft, call, ruling.amounts)


def set_call(draft: Draft, index: int, call: CallState) -> None:
    draft.turn = replace(draft.turn, calls=draft.turn.calls.replaced({index: call}))


def recheck_held(draft: Draft) -> None:
    """A wait is over, so the hook sees again the calls that were held up behind it."""
    held = {
        index: _calls.check(draft, call, "recheck")
        for index, call in enumerate(draft.turn.calls)
        if call.status == "ready" and not call.started_before
    }
    draft.turn = replace(draft.turn, calls=draft.turn.calls.replaced(held))


def interrupt(draft: Draft) -> None:
    """Start the running calls' grace period. After a failed write, abandon them at once."""
    if draft.run.store_failed:
        abandon(draft)
    elif draft.turn.calls.statuses["running"]:
        draft.wait_for(StopTools(draft.effect_id(), draft.setup.policy.stop_grace))


def abandon(draft: Draft) -> None:
    def ended(call: CallState) -> CallState:
        if call.status == "settling" and draft.run.store_failed:
            return call.moved("settled")
        return _results.abandoned(draft, call) if call.status == "running" else call

    draft.turn = replace(draft.turn, calls=Calls(map(ended, draft.turn.calls)))


def _unfinished(draft: Draft, calls: Calls) -> Iterable[int]:
    """The indexes of the calls that may be able to advance, in the order in which they may run."""
    is_ruled = draft.setup.rules or draft.setup.gate
    if is_ruled and calls.statuses["checking"] and not (draft.interrupted or calls.statuses["new"]):
        return ()  # Rules cannot judge a batch until they know the arguments of all its calls.
    unfinished = (i for i in range(calls.first_unfinished, len(calls)) if calls[i].status != "done")
    if draft.setup.output_tool:
        return sorted(unfinished, key=lambda index: _ending.goes_last(draft, calls[index]))
    return unfinished


def _open(draft: Draft, call: CallState) -> CallState:
    if call.answer:
        return _results.recalled(draft, call)
    if _has_expired(draft, call):
        return _results.expire(draft, call)
    if draft.interrupted or (draft.turn.recovery and not draft.run.resuming):
        return _results.cancel(draft, call)
    toolset, name = draft.setup.toolset, call.call.name
    if call.started_before and call.requests:
        return _calls.suspended_again(draft, call)
    if call.started_before and (call.outcome or not tool_of(draft, call).idempotent):
        return _results.cancel(draft, call)
    if _reply(draft).stop_reason == "length":
        return _results.refuse(draft, call, _CUT_OFF, "invalid")
    if toolset.find(name) is None:
        if call.requests:  # The call stays pending, so that an agent with this tool can resume it.
            return _calls.ask(draft, call)
        names = ", ".join(tool.name for tool in toolset.tools) or "none"
        why = f"Unknown tool {name!r}. The tools are: {names}."
        return _results.refuse(draft, call, why, "invalid")
    if call.call.malformed is not None:
        why = f"Invalid arguments: {call.call.malformed}. Send them as one JSON object."
        return _results.refuse(draft, call, why, "invalid")
    return _calls.check(draft, call)


def _has_expired(draft: Draft, call: CallState) -> bool:
    open = draft.outline.open
    request = open.request(call.call.id) if open and open.requests else None
    was_approved = call.decision is not None and call.decision.approved
    return request is not None and has_expired(request, draft.now) and not was_approved


def _record_results(draft: Draft) -> None:
    """Store the results that must wait for their siblings, so that a crash cannot lose them."""
    calls, recorded = draft.turn.calls, {}
    for index in sorted(calls.unrecorded):
        answer = calls[index].answer
        assert answer is not None
        draft.record(records.ToolResult(answer.message, answer.terminate))
        recorded[index] = replace(calls[index], recorded=True)
    if recorded:
        draft.turn = replace(draft.turn, calls=calls.replaced(recorded))


def _add_results(draft: Draft, calls: Calls) -> None:
    answers = _window.fitted(draft, [call.answer for call in calls if call.answer])
    results: list[MessageEntry] = []
    new: list[MessageEntry] = []
    for answer in answers:
        if (entry := answer.entry) is None:
            new.append(entry := MessageEntry(*draft.next_place(new), answer.message))
        results.append(entry)
    draft.store(*new)
    for entry in results:
        draft.announce(entry)
    draft.turn = replace(draft.turn, results=tuple(results), awaiting=None)
    draft.run = replace(draft.run, needs_reply=not any(answer.terminate for answer in answers))


def _reply(draft: Draft) -> AssistantMessage:
    assert draft.turn.reply and isinstance(draft.turn.reply.message, AssistantMessage)
    return draft.turn.reply.message
