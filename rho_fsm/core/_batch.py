"""The tool calls of one reply. Each goes new, checking, (asking,) ready, running, done, and may
jump to done from anywhere. Each gets one start and one end, whether or not it runs.
"""

from typing import Any

from attrs import evolve

from rho_fsm._text import clip, plain
from rho_fsm.core import _outline
from rho_fsm.core._draft import Draft
from rho_fsm.core._outline import Answer
from rho_fsm.core._setup import ToolInfo
from rho_fsm.core._state import Call, Turn
from rho_fsm.core.effects import CheckCall, RunTool, StopTools
from rho_fsm.core.inputs import ToolFinished
from rho_fsm.entries import TOOL_RESULT, TOOL_START, CustomEntry, MessageEntry
from rho_fsm.events import (
    MessageEnd,
    MessageStart,
    ToolApprovalRequest,
    ToolExecutionEnd,
    ToolExecutionStart,
)
from rho_fsm.messages import AssistantMessage, Image, Text, ToolOutput, ToolResultMessage

_SKIPPED = "This call was not run: the run ended first."
_INTERRUPTED = "This call was interrupted, and its outcome is unknown. Check before you repeat it."
_CUT_OFF = (
    "This call was not run: the reply reached the output length limit, so its arguments may be "
    "cut off. Send the call again, shorter if you can."
)


def calls_unanswered(draft: Draft) -> bool:
    return draft.turn.recovery


def answered_or_paused(draft: Draft) -> bool:
    return bool(draft.turn.results) or (draft.run.pausing and only_approvals_remain(draft.turn))


def only_approvals_remain(turn: Turn) -> bool:
    statuses = {call.status for call in turn.calls}
    return "asking" in statuses and not statuses & {"checking", "running"}


def begin(draft: Draft) -> None:
    calls = _recover(draft) if draft.turn.recovery else [Call(c) for c in _reply(draft).calls]
    exclusive = any(_tool(draft, call).exclusive for call in calls)
    draft.turn = evolve(draft.turn, calls=tuple(calls), exclusive=exclusive)
    advance(draft)


def advance(draft: Draft) -> None:
    """Take each call as far as it can go now, then store what has finished."""
    calls, interrupted = list(draft.turn.calls), draft.interrupted
    slots = draft.setup.policy.max_tool_concurrency - [c.status for c in calls].count("running")
    for index, call in enumerate(calls):
        if call.status == "done":
            continue
        if call.status == "new":
            call = calls[index] = _open(draft, call)
        elif interrupted and call.status != "running":
            call = calls[index] = _refuse(draft, call, _SKIPPED)
        elif slots and call.status == "ready":
            call = calls[index] = _run(draft, call)
            slots -= 1
        if draft.turn.exclusive and call.status != "done" and not interrupted:
            break
    if all(call.status == "done" for call in calls):
        _add_results(draft, calls)
    else:
        calls = [_record(draft, c) if c.answer and not c.recorded else c for c in calls]
        draft.turn = evolve(draft.turn, calls=tuple(calls))


def checked(draft: Draft, call: Call, refusal: str | None) -> Call:
    if refusal is not None:
        return _refuse(draft, call, refusal)
    if draft.turn.recovery and call.call.id in draft.run.approvals:
        return decided(draft, call, draft.run.approvals[call.call.id])
    if not _tool(draft, call).needs_approval:
        return evolve(call, status="ready", effect=None)
    draft.emit(ToolApprovalRequest(*_as_told(call)))
    return evolve(call, status="asking", effect=None)


def decided(draft: Draft, call: Call, approved: bool, reason: str = "") -> Call:
    if approved:
        return evolve(call, status="ready", effect=None)
    return _refuse(draft, call, "The user denied this call" + (f": {reason}" if reason else "."))


def finished(draft: Draft, call: Call, answer: ToolFinished) -> Call:
    return _end(draft, call, answer.output, answer.duration_ms, answer.kept_details)


def never_started(draft: Draft, call: Call) -> Call:
    return _end(draft, call, ToolOutput(_refusal_text(call, _SKIPPED), is_error=True))


def replace(draft: Draft, old: Call, new: Call) -> None:
    calls = tuple([new if call is old else call for call in draft.turn.calls])
    draft.turn = evolve(draft.turn, calls=calls)


def interrupt(draft: Draft) -> None:
    """Give the running calls their grace; after a failed store, not even a timer starts."""
    if draft.run.store_failed:
        abandon(draft)
    elif any(call.status == "running" for call in draft.turn.calls):
        draft.wait_for(StopTools(draft.effect_id(), draft.setup.policy.stop_grace))


def abandon(draft: Draft) -> None:
    for call in draft.turn.calls:
        if call.status == "running":
            ran_for = max(draft.now - call.started_at, 0)
            output = ToolOutput(_INTERRUPTED, is_error=True)
            replace(draft, call, _end(draft, call, output, ran_for))


def _recover(draft: Draft) -> list[Call]:
    """Announce again the reply whose calls the log leaves open, and pick up what they did."""
    open = draft.outline.open
    assert open is not None and isinstance(open.entry.message, AssistantMessage)
    empty = evolve(open.entry, message=evolve(open.entry.message, content=()))
    draft.emit(MessageStart(empty))
    draft.emit(MessageEnd(open.entry))
    answers = {answer.message.call_id: answer for answer in open.answers}
    draft.turn = evolve(draft.turn, reply=open.entry)
    return [
        Call(
            call,
            started_before=call.id in open.started,
            answer=answers.get(call.id),
            recorded=call.id in answers,
        )
        for call in open.calls
    ]


def _open(draft: Draft, call: Call) -> Call:
    if call.answer:
        known = call.answer.message
        _emit_start(draft, call)
        draft.emit(
            ToolExecutionEnd(call.call.id, known.name, known.text, known.is_error, known.details)
        )
        return evolve(call, status="done")
    if (refusal := _why_not_run(draft, call)) is not None:
        return _refuse(draft, call, refusal)
    draft.start(check := CheckCall(draft.effect_id(), call.call, draft.setup.toolset.version))
    return evolve(call, status="checking", effect=check.id)


def _why_not_run(draft: Draft, call: Call) -> str | None:
    toolset, name = draft.setup.toolset, call.call.name
    if draft.interrupted or (draft.turn.recovery and not draft.run.resuming):
        return _SKIPPED
    if call.started_before and not _tool(draft, call).idempotent:
        return _SKIPPED
    if _reply(draft).stop_reason == "length":
        return _CUT_OFF
    if toolset.find(name) is None:
        names = ", ".join(tool.name for tool in toolset.tools) or "none"
        return f"Unknown tool {name!r}. The tools are: {names}."
    if call.call.malformed is not None:
        return f"Invalid arguments: {call.call.malformed}. Send them as one JSON object."
    return None


def _run(draft: Draft, call: Call) -> Call:
    record = _outline.start_record(call.call.id)
    draft.store(CustomEntry(*draft.next_place(), TOOL_START, record))
    _emit_start(draft, call)
    effect = RunTool(draft.effect_id(), call.call, draft.setup.toolset.version, draft.budget)
    draft.start(effect)
    return evolve(call, status="running", effect=effect.id, started_at=draft.now)


def _refuse(draft: Draft, call: Call, why: str) -> Call:
    _emit_start(draft, call)
    return _end(draft, call, ToolOutput(_refusal_text(call, why), is_error=True))


def _refusal_text(call: Call, why: str) -> str:
    """A call that started in an earlier run must never be reported as simply not run."""
    if not call.started_before:
        return why
    return _INTERRUPTED if why == _SKIPPED else f"{_INTERRUPTED} It was not run again. {why}"


def _emit_start(draft: Draft, call: Call) -> None:
    draft.emit(ToolExecutionStart(*_as_told(call)))


def _as_told(call: Call) -> tuple[str, str, dict[str, Any]]:
    """With a copy of the arguments, so that a subscriber that redacts them changes no call."""
    return call.call.id, call.call.name, plain(call.call.arguments)


def _end(
    draft: Draft,
    call: Call,
    output: ToolOutput,
    duration_ms: int | None = None,
    kept_details: object = None,
) -> Call:
    call_id, name = call.call.id, call.call.name
    text = clip(output.text, draft.setup.policy.max_tool_output)
    draft.emit(ToolExecutionEnd(call_id, name, text, output.is_error, output.details, duration_ms))
    content: tuple[Text | Image, ...] = (Text(text), *output.images)
    message = ToolResultMessage(call_id, name, content, output.is_error, kept_details)
    return evolve(call, status="done", effect=None, answer=Answer(message, output.terminate))


def _record(draft: Draft, call: Call) -> Call:
    """Store a result that must wait for its siblings, so that a crash cannot lose it."""
    assert call.answer is not None
    record = _outline.result_record(call.answer)
    draft.store(CustomEntry(*draft.next_place(), TOOL_RESULT, record))
    return evolve(call, recorded=True)


def _add_results(draft: Draft, calls: list[Call]) -> None:
    answers = [call.answer for call in calls if call.answer]
    results = []
    for answer in answers:
        if (entry := answer.entry) is None:
            draft.store(entry := MessageEntry(*draft.next_place(), answer.message))
        draft.announce(entry)
        results.append(entry)
    draft.turn = evolve(draft.turn, calls=tuple(calls), results=tuple(results), awaiting=None)
    draft.run = evolve(draft.run, needs_reply=not any(answer.terminate for answer in answers))


def _reply(draft: Draft) -> AssistantMessage:
    assert draft.turn.reply and isinstance(draft.turn.reply.message, AssistantMessage)
    return draft.turn.reply.message


def _tool(draft: Draft, call: Call) -> ToolInfo:
    return draft.setup.toolset.find(call.call.name) or ToolInfo(call.call.name)
