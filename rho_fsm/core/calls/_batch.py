"""The tool calls of one reply: which of them may move now, and their results."""

from collections.abc import Iterable, Sequence

from attrs import evolve

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core._records import Decision
from rho_fsm.core._state import Turn
from rho_fsm.core.calls import _calls, _window
from rho_fsm.core.calls._call_state import Call, Calls
from rho_fsm.core.calls._judge import Judge
from rho_fsm.core.effects import StopTools
from rho_fsm.core.log._open_calls import NOT_RUN, OpenCalls, effective_call, result_record
from rho_fsm.core.phases import _ending
from rho_fsm.entries import TOOL_RESULT, MessageEntry
from rho_fsm.events import MessageEnd, MessageStart
from rho_fsm.messages import AssistantMessage

_CUT_OFF = (
    "This call was not run: the reply reached the output length limit, so its arguments may be "
    "cut off. Send the call again, shorter if you can."
)


def calls_unanswered(draft: Draft) -> bool:
    return draft.turn.recovery


def answered_or_paused(draft: Draft) -> bool:
    return bool(draft.turn.results) or (draft.run.pausing and only_pending_remain(draft.turn))


def only_pending_remain(turn: Turn) -> bool:
    """Whether nothing more can happen until a person, or something outside, answers."""
    calls = turn.calls
    return not calls.by_effect and bool(calls.number("asking") or calls.number("suspended"))


def begin(draft: Draft) -> None:
    calls = _recover(draft) if draft.turn.recovery else [Call(c) for c in _reply(draft).calls]
    exclusive = any(_calls.tool_of(draft, call).exclusive for call in calls)
    draft.turn = replace(draft.turn, calls=Calls(calls), exclusive=exclusive)
    advance(draft)


def advance(draft: Draft) -> None:
    """Take each call as far as it can go now, then store what has finished."""
    calls = draft.turn.calls
    if calls.number("done") < len(calls):
        calls = _advanced(draft, calls)
    if calls.number("done") == len(calls):
        _add_results(draft, calls)
        return
    if calls.unrecorded:
        calls = calls.replaced({at: _record(draft, calls[at]) for at in sorted(calls.unrecorded)})
    draft.turn = replace(draft.turn, calls=calls)


def _advanced(draft: Draft, calls: Calls) -> Calls:
    interrupted = draft.interrupted
    slots = draft.setup.policy.max_tool_concurrency - calls.number("running")
    last_without_slot = len(calls) if interrupted else max(calls.last("new"), calls.last("checked"))
    judge = Judge(draft) if draft.setup.rules and not interrupted else None
    moved: dict[int, Call] = {}
    for index in _unfinished(draft):
        if not draft.setup.output_tool and not slots and index > last_without_slot:
            break
        call = calls[index]
        if call.status == "new":
            call = _open(draft, call)
        elif interrupted and call.status != "running":
            call = _calls.refuse(draft, call, NOT_RUN)
        if judge and (call.status == "checked" or (slots and call.status == "ready")):
            call, may_run = _judged(draft, call, judge)
        else:
            may_run = call.status == "ready"
        if may_run and slots:
            call = _start(
                draft, call, calls.replaced(moved) if _ending.goes_last(draft, call) else ()
            )
            slots -= call.status == "running"
        if call is not calls[index]:
            moved[index] = call
        if call.status != "done":
            if draft.turn.exclusive and not interrupted:
                break
            if judge:
                judge.note_unfinished(call)
    return calls.replaced(moved)


def set_call(draft: Draft, index: int, call: Call) -> None:
    draft.turn = replace(draft.turn, calls=draft.turn.calls.replaced({index: call}))


def interrupt(draft: Draft) -> None:
    """Start the running calls' grace period. After a failed write, abandon them at once."""
    if draft.run.store_failed:
        abandon(draft)
    elif any(call.status == "running" for call in draft.turn.calls):
        draft.wait_for(StopTools(draft.effect_id(), draft.setup.policy.stop_grace))


def abandon(draft: Draft) -> None:
    calls = [_calls.abandoned(draft, c) if c.status == "running" else c for c in draft.turn.calls]
    draft.turn = replace(draft.turn, calls=Calls(calls))


def _unfinished(draft: Draft) -> Iterable[int]:
    """The indexes of the calls that may be able to advance, in the order in which they may run."""
    calls = draft.turn.calls
    if (
        draft.setup.rules
        and calls.number("checking")
        and not (draft.interrupted or calls.number("new"))
    ):
        return ()  # Rules cannot judge a batch until they know the arguments of all its calls.
    if draft.setup.output_tool:
        return sorted(calls.unfinished(), key=lambda index: _ending.goes_last(draft, calls[index]))
    return calls.unfinished()


def _judged(draft: Draft, call: Call, judge: Judge) -> tuple[Call, bool]:
    """The call after the rules' verdict, and whether it may run now."""
    verdict = judge.verdict(call)
    if verdict.kind == "wait":
        return call, False
    if verdict.kind == "refuse":
        return _calls.refuse(draft, call, verdict.text, verdict.rule), False
    if verdict.kind == "ask" and not call.decision:
        return _calls.ask(draft, call, verdict.rule), False
    if call.status == "checked":
        call = _calls.admit(draft, call)
    return call, call.status == "ready"


def _start(draft: Draft, call: Call, calls: Sequence[Call]) -> Call:
    if _ending.goes_last(draft, call):
        others = [each for each in calls if not _ending.goes_last(draft, each)]
        if any(each.status != "done" for each in others):
            return call
        if objection := _ending.objection_to_result(draft, call, others):
            return _calls.refuse(draft, call, *objection)
    return _calls.run(draft, call)


def _recover(draft: Draft) -> list[Call]:
    """Emit the log's last reply again, and rebuild the state of its calls from the log."""
    open = draft.outline.open
    assert open is not None and isinstance(open.entry.message, AssistantMessage)
    empty = evolve(open.entry, message=evolve(open.entry.message, content=()))
    draft.emit(MessageStart(empty))
    draft.emit(MessageEnd(open.entry))
    draft.turn = replace(draft.turn, reply=open.entry)
    given = [Decision(*answer) for answer in draft.run.approvals.items()]
    decisions = [*open.decisions.values(), *given, *draft.run.decisions]
    return [
        _calls.with_received(draft, call, open.received.get(call.call.id))
        if call.started_before
        else call
        for call in recovered_calls(open, decisions)
    ]


def recovered_calls(open: OpenCalls, decisions: list[Decision]) -> list[Call]:
    """The calls as the log left them, with the answers that they have been given."""
    answers = {answer.message.call_id: answer for answer in open.answers}
    decided = {(each.call_id, each.answers): each for each in decisions}
    started, calls = set(open.started), []
    for call in open.calls:
        own = [each for each in open.requests if (each.parent or each.id) == call.id]
        is_suspended = call.id in open.suspended
        # If the call itself needed approval, that approval was used when the call started.
        if is_suspended:
            requests = [each for each in own if each.parent or each.needs == "result"]
        else:
            requests = [] if call.id in started else own
        decision = decided.get((call.id, "approval"))
        given = [decided.get((request.id, request.needs)) for request in requests]
        calls.append(
            Call(
                effective_call(call, decision),
                started_before=call.id in started,
                answer=answers.get(call.id),
                recorded=call.id in answers,
                needs_approval=any(each.parent is None for each in own),
                decision=decision,
                requests=tuple([each for each in requests if is_suspended or not decision]),
                given=tuple([each for each in given if each and is_suspended]),
                outcome=open.outcome_of(answers[call.id].message)
                if call.id in answers
                else open.outcomes.get(call.id),
            )
        )
    return calls


def _open(draft: Draft, call: Call) -> Call:
    if call.answer:
        return _calls.recalled(draft, call)
    if draft.interrupted or (draft.turn.recovery and not draft.run.resuming):
        return _calls.refuse(draft, call, NOT_RUN)
    toolset, name = draft.setup.toolset, call.call.name
    if call.started_before and call.requests:
        return _calls.suspended_again(draft, call)
    if call.started_before and (call.outcome or not _calls.tool_of(draft, call).idempotent):
        return _calls.refuse(draft, call, NOT_RUN)
    if _reply(draft).stop_reason == "length":
        return _calls.refuse(draft, call, _CUT_OFF)
    if toolset.find(name) is None:
        if call.requests:  # The call stays pending, so that an agent with this tool can resume it.
            return _calls.ask(draft, call)
        names = ", ".join(tool.name for tool in toolset.tools) or "none"
        return _calls.refuse(draft, call, f"Unknown tool {name!r}. The tools are: {names}.")
    if call.call.malformed is not None:
        why = f"Invalid arguments: {call.call.malformed}. Send them as one JSON object."
        return _calls.refuse(draft, call, why)
    return _calls.check(draft, call)


def _record(draft: Draft, call: Call) -> Call:
    """Store a result that must wait for its siblings, so that a crash cannot lose it."""
    assert call.answer is not None
    draft.record(TOOL_RESULT, result_record(call.answer))
    return replace(call, recorded=True)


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
    draft.turn = replace(draft.turn, calls=calls, results=tuple(results), awaiting=None)
    draft.run = replace(draft.run, needs_reply=not any(answer.terminate for answer in answers))


def _reply(draft: Draft) -> AssistantMessage:
    assert draft.turn.reply and isinstance(draft.turn.reply.message, AssistantMessage)
    return draft.turn.reply.message
