"""Carrying out `CheckCall` and `RunTool`. Success and failure each become one core input."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from attrs import evolve

from rho_fsm import limits
from rho_fsm.base import threads
from rho_fsm.base.replace import replace
from rho_fsm.base.text import kind_of, mend, plain, text_of
from rho_fsm.core import Failure, decisions_in, effects, inputs
from rho_fsm.entries import CustomEntry, Entry, MessageEntry
from rho_fsm.errors import FormatError, ToolError, UnknownOutcomeError
from rho_fsm.formats import pi
from rho_fsm.formats.records import ChildLines, ChildLog, Decided, ToolStart
from rho_fsm.messages import Text, ToolCall, ToolOutput
from rho_fsm.outcomes import Cause, Outcome
from rho_fsm.rules.evaluator import source_for
from rho_fsm.rules.judge import Finding
from rho_fsm.runtime.driving import stragglers
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.copies import copy_call
from rho_fsm.runtime.driving.hooks import resolved
from rho_fsm.runtime.driving.outside_values import valid_output
from rho_fsm.runtime.driving.tool_context import CallContext, ChildPausedError
from rho_fsm.tools import Tool

CLEANUP_SECONDS = 0.5  # How long a cancelled task is given to release its resources.

_log = logging.getLogger("rho_fsm")
_SHOWN = {each.kind for each in (Decided, ToolStart, ChildLog, ChildLines)}
_FAULTS = (Exception, SystemExit)  # Argument parsers such as argparse raise `SystemExit`.


class _Ended(NamedTuple):
    output: ToolOutput
    outcome: Outcome
    cause: Cause


def problem_with(tool: Tool, arguments: dict[str, Any]) -> str | None:
    """What is wrong with the arguments, if anything."""
    try:
        problem = tool.validate(plain(arguments))
    except _FAULTS as error:
        return _check_raised(tool, error)
    return mend(str(problem)) if problem else None


def needs_hooks(adapters: Adapters, effect: effects.CheckCall) -> bool:
    """Whether checking the call runs a hook. If not, the synchronous `validate` is enough."""
    tool = adapters.offers[effect.toolset].tools[effect.call.name]
    return adapters.before_tool_call is not None or tool.approval_check is not None


def validate(adapters: Adapters, effect: effects.CheckCall) -> inputs.CallChecked:
    """Work out what the tool will receive. Hooks, rules, people and the log all get this value."""
    tool, written = adapters.offers[effect.toolset].tools[effect.call.name], effect.call.arguments
    if not (problem := problem_with(tool, written)):
        if effect.shown is not None and source_for(tool, written, effect.shown) is not None:
            return inputs.CallChecked(effect.id, received=effect.shown)
        try:
            return inputs.CallChecked(effect.id, received=plain(tool.received(plain(written))))
        except _FAULTS as error:
            problem = _check_raised(tool, error)
    return inputs.CallChecked(effect.id, f"Invalid arguments: {problem}")


async def check_call(
    adapters: Adapters, effect: effects.CheckCall, context: CallContext
) -> inputs.CallChecked:
    checked = validate(adapters, effect)
    if checked.received is None:
        return checked
    call = evolve(effect.call, arguments=checked.received)
    if (why := await _why_blocked(adapters, call, context)) is not None:
        return replace(checked, refusal=mend(why) or "This call was blocked.", cause="blocked")
    tool = adapters.offers[effect.toolset].tools[call.name]
    return replace(checked, needs_approval=await _needs_approval(tool, call, context))


def _check_raised(tool: Tool, error: BaseException) -> str:
    _log.warning("checking the arguments of %s failed", tool.name, exc_info=error)
    return f"their check raised {kind_of(error)}"


async def _why_blocked(adapters: Adapters, call: ToolCall, context: CallContext) -> str | None:
    if adapters.before_tool_call is None:
        return None
    try:
        why = await adapters.before_tool_call(copy_call(call), context=context)
    except _FAULTS as error:
        _log.exception("before_tool_call failed, so the call is blocked")
        return f"This call was blocked, because its check raised {kind_of(error)}."
    if isinstance(why, str | None):
        return why
    _log.error("before_tool_call must return a text to block the call, or None, not %r", why)
    return "This call was blocked, because before_tool_call must return a text or None."


async def _needs_approval(tool: Tool, call: ToolCall, context: CallContext) -> bool | None:
    if tool.approval_check is None:
        return None
    try:
        return await resolved(tool.approval_check(copy_call(call), context)) is not False
    except _FAULTS:
        _log.exception("needs_approval failed, so the call needs approval")
        return True


async def run_tool(
    adapters: Adapters, effect: effects.RunTool, context: CallContext
) -> inputs.ToolFinished | inputs.ToolSuspended:
    call, clock = effect.call, asyncio.get_running_loop().time
    tool, began = adapters.offers[effect.toolset].tools[call.name], clock()
    context.budget, context.tokens_left = effect.budget, effect.tokens_left
    context.given, context.approvals = effect.given, effect.approvals
    if given := next((each.result for each in effect.given if each.call_id == call.id), None):
        ended = _returned(given)
    else:
        try:
            ended = await _run(tool, effect, context)
        except ChildPausedError as paused:
            lines = tuple(map(pi.line_of, context.child_entries))
            return inputs.ToolSuspended(effect.id, lines, tuple(paused.pending))
    output, outcome, cause = ended
    duration_ms = round((clock() - began) * 1000)
    if adapters.after_tool_call:
        seen = call if effect.received is None else evolve(call, arguments=effect.received)
        output, was_withheld = await _after_hook(adapters, seen, output, context)
        cause = "withheld" if was_withheld else cause
    kept = _details_to_store(adapters, call, output)
    # The hook may be there to redact, and it does not see a nested agent's lines.
    has_lines = context.child_entries and not adapters.after_tool_call
    shown = _lines_to_show(context.child_entries) if has_lines else ()
    return inputs.ToolFinished(
        effect.id, output, duration_ms, kept, outcome, cause, child_lines=shown
    )


def _lines_to_show(entries: Sequence[Entry]) -> tuple[pi.Json, ...]:
    """The first entry is always among them, since it shows whether the agent began afresh.

    There are none if they are too deep or too large, since failing to store them would end the run.
    """
    lines = []
    for entry in entries:
        if isinstance(entry, MessageEntry) and entry.message.role == "toolResult":
            message = evolve(entry.message, content=(Text(entry.message.text),), whole=None)
            lines.append(pi.line_of(evolve(entry, message=message)))
        elif not (lines and isinstance(entry, CustomEntry) and entry.custom_type not in _SHOWN):
            lines.append(pi.line_of(entry))
    try:
        size = len(text_of(lines).encode())
    except FormatError:
        return ()
    return tuple(lines) if size <= limits.CHILD_LINES_BYTES else ()


async def with_late_results_seen(
    adapters: Adapters, command: inputs.Command, late: Sequence[ToolCall], context: CallContext
) -> inputs.Command:
    """The command, with the results for these calls as `after_tool_call` leaves them."""
    calls, decisions = {call.id: call for call in late}, []
    for each in decisions_in(command):
        if each.result and (call := calls.get(each.call_id)):
            for_call = evolve(context, call_id=call.id)
            output, _ = await _after_hook(adapters, call, each.result, for_call)
            # The giver says whether the call took effect, and the hook only what is shown.
            each = evolve(each, result=evolve(output, is_error=each.result.is_error))
        decisions.append(each)
    if isinstance(command, inputs.GiveResult) and decisions[0].result:
        return replace(command, output=decisions[0].result)
    return (
        replace(command, decisions=tuple(decisions))
        if isinstance(command, inputs.Resume)
        else command
    )


async def _run(tool: Tool, effect: effects.RunTool, context: CallContext) -> _Ended:
    arguments: dict[str, Any] | None = effect.call.arguments
    if effect.received is not None:
        arguments = source_for(tool, effect.call.arguments, effect.received)
    if arguments is None:
        why = "This call was not run: its arguments no longer give the values that were checked."
        return _Ended(_failure(why), "no_effect", "invalid")
    if other := await stragglers.in_the_way(context.local.session_id, tool):
        why = f"This call was not run: an earlier call to {other.name} is still at work."
        return _Ended(_failure(why), "no_effect", "blocked")
    threads.STARTED.set(started := list[threading.Thread]())
    try:
        invoke = _invoke if tool.timeout is None else _invoke_with_timeout
        ended = await invoke(tool, arguments, context)
    except asyncio.CancelledError:
        stragglers.leave(context.local.session_id, tool, started)
        raise
    if ended.cause == "timed_out":
        stragglers.leave(context.local.session_id, tool, started)
    return ended


async def _invoke(tool: Tool, arguments: dict[str, Any], context: CallContext) -> _Ended:
    try:
        output = await tool.invoke(plain(arguments), context)
        if not isinstance(output, ToolOutput):
            raise TypeError(f"a Tool's invoke returns a ToolOutput, not {type(output).__name__}")
        return _returned(valid_output(output))
    except ChildPausedError:
        raise
    except (ToolError, UnknownOutcomeError) as error:
        outcome: Outcome = "no_effect" if isinstance(error, ToolError) else "unknown"
        # Hosts show the text of a failure without effect to people, and this one is not for them.
        cause: Cause = "raised" if outcome == "unknown" and tool.read_only else "failed"
        return _Ended(_failure(mend(str(error)) or "The tool failed."), outcome, cause)
    except _FAULTS as error:
        _log.warning("the tool %s raised an exception", tool.name, exc_info=True)
        return _Ended(_failure(f"The tool raised {kind_of(error)}."), "unknown", "raised")


async def _invoke_with_timeout(
    tool: Tool, arguments: dict[str, Any], context: CallContext
) -> _Ended:
    # The tool runs in its own task, which can be abandoned if it ignores cancellation.
    task = asyncio.create_task(_invoke(tool, arguments, context))
    try:
        await asyncio.wait([task], timeout=tool.timeout)
        if task.done():
            return task.result()
        return _Ended(
            _failure(f"This call timed out after {tool.timeout:g} s."), "unknown", "timed_out"
        )
    finally:
        if task.cancel():
            context.stop()
            stragglers.leave(context.local.session_id, tool, [task])
            await asyncio.wait([task], timeout=0.25)


async def _after_hook(
    adapters: Adapters, call: ToolCall, output: ToolOutput, context: CallContext
) -> tuple[ToolOutput, bool]:
    """The output to use, and whether the real one is withheld."""
    assert adapters.after_tool_call is not None
    try:
        changed = await adapters.after_tool_call(copy_call(call), output, context=context)
        if changed is None:
            return output, False
        if not isinstance(changed, ToolOutput):
            raise TypeError("after_tool_call must return a ToolOutput or None")
        # A hook that rewrites the text means rules to read that too.
        if changed.text != output.text and changed.structured == output.structured:
            changed = evolve(changed, structured=None)
        if changed.is_error == output.is_error:  # It may redact a file, which stays that file.
            changed = evolve(changed, version=output.version)
        return valid_output(changed), False
    except _FAULTS as error:  # The hook may be there to redact, so its input is withheld.
        _log.exception("after_tool_call failed")
        why = f"The tool ran, but its result was withheld: its check raised {kind_of(error)}."
        return _failure(why), True


def _returned(output: ToolOutput) -> _Ended:
    if output.is_error:
        return _Ended(output, "no_effect", "failed")
    return _Ended(output, "took_effect", "returned")


def _failure(text: str) -> ToolOutput:
    return ToolOutput(text, is_error=True)


def _details_to_store(adapters: Adapters, call: ToolCall, output: ToolOutput) -> Any:
    if adapters.keep_details is None or output.details is None:
        return None
    try:
        return plain(adapters.keep_details(call.name, output.details))
    except _FAULTS:
        _log.exception("keep_details failed, so nothing is kept")
        return None


def failed_outcome(effect: effects.Effect, why: str) -> inputs.Outcome:
    """The answer to an effect that ended without giving one."""
    if isinstance(effect, effects.RunTool):
        output = _failure(f"This call was interrupted, and its outcome is unknown: {why}.")
        return inputs.ToolFinished(effect.id, output, outcome="unknown", cause="interrupted")
    if isinstance(effect, effects.CheckCall):
        text = f"This call was blocked. Its check failed: {why}."
        return inputs.CallChecked(effect.id, text, cause="blocked")
    if isinstance(effect, effects.Evaluate):
        text = f"The rule could not be checked: {why}."
        faults = [Finding(each.function, "fault", text=text) for each in effect.questions]
        return inputs.Evaluated(effect.id, tuple(faults))
    if isinstance(effect, effects.Reserve):
        return inputs.Reserved(effect.id, unavailable=f"no verdict came on it, as {why}")
    if isinstance(effect, effects.Settle):
        return inputs.Settled(effect.id)
    if isinstance(effect, effects.CallModel | effects.Summarize):
        return inputs.ModelFailed(effect.id, Failure("fatal", f"the model call failed: {why}"))
    return inputs.TimerFired(effect.id)
