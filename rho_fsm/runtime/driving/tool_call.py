"""Carrying out `CheckCall` and `RunTool`. Success and failure each become one core input."""

import asyncio
import logging
from typing import Any

from attrs import evolve

from rho_fsm.base.text import describe, mend, plain
from rho_fsm.core import CallOutcome, Failure, effects, inputs
from rho_fsm.errors import ToolError, UnknownOutcomeError
from rho_fsm.formats import pi
from rho_fsm.messages import ToolCall, ToolOutput
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.copies import copy_call
from rho_fsm.runtime.driving.hooks import resolved
from rho_fsm.runtime.driving.outside_values import valid_output
from rho_fsm.runtime.driving.tool_context import CallContext, ChildPausedError
from rho_fsm.tools import Tool

CLEANUP_SECONDS = 0.5  # How long a cancelled task is given to release its resources.

_log = logging.getLogger("rho_fsm")
_FAULTS = (Exception, SystemExit)  # Argument parsers such as argparse raise `SystemExit`.


def problem_with(tool: Tool, call: ToolCall) -> str | None:
    """What is wrong with the call's arguments, if anything."""
    try:
        problem = tool.validate(plain(call.arguments))
    except _FAULTS as error:
        return describe(error)
    return mend(str(problem)) if problem else None


def needs_hooks(adapters: Adapters, effect: effects.CheckCall) -> bool:
    """Whether checking the call runs a hook. If not, the synchronous `validate` is enough."""
    tool = adapters.offers[effect.toolset].tools[effect.call.name]
    return adapters.before_tool_call is not None or tool.approval_check is not None


def validate(adapters: Adapters, effect: effects.CheckCall) -> inputs.CallChecked:
    tool = adapters.offers[effect.toolset].tools[effect.call.name]
    try:
        if not (problem := problem_with(tool, effect.call)):
            return inputs.CallChecked(effect.id, received=adapters.received(tool, effect.call))
    except _FAULTS as error:
        problem = describe(error)
    return inputs.CallChecked(effect.id, f"Invalid arguments: {problem}")


async def check_call(
    adapters: Adapters, effect: effects.CheckCall, context: CallContext
) -> inputs.CallChecked:
    checked, call = validate(adapters, effect), effect.call
    if checked.refusal is not None:
        return checked
    if (why := await _why_blocked(adapters, call, context)) is not None:
        return inputs.CallChecked(effect.id, mend(why) or "This call was blocked.")
    tool = adapters.offers[effect.toolset].tools[call.name]
    return evolve(checked, needs_approval=await _needs_approval(tool, call, context))


async def _why_blocked(adapters: Adapters, call: ToolCall, context: CallContext) -> str | None:
    if adapters.before_tool_call is None:
        return None
    try:
        why = await adapters.before_tool_call(copy_call(call), context=context)
        if not isinstance(why, str | None):
            raise TypeError("before_tool_call must return a text to block the call, or None")
        return why
    except _FAULTS as error:
        _log.exception("before_tool_call failed, so the call is blocked")
        return f"This call was blocked, because its check failed: {describe(error)}"


async def _needs_approval(tool: Tool, call: ToolCall, context: CallContext) -> bool | None:
    if tool.approval_check is None:
        return None
    try:
        validated = evolve(call, arguments=tool.received(plain(call.arguments)))
        return bool(await resolved(tool.approval_check(validated, context)))
    except _FAULTS:
        _log.exception("needs_approval failed, so the call needs approval")
        return True


async def run_tool(
    adapters: Adapters, effect: effects.RunTool, context: CallContext
) -> inputs.ToolFinished | inputs.ToolSuspended:
    call, clock = effect.call, asyncio.get_running_loop().time
    tool, began = adapters.offers[effect.toolset].tools[call.name], clock()
    context.budget, context.tokens_left = effect.budget, effect.tokens_left
    context.given = effect.given
    try:
        invoke = _invoke if tool.timeout is None else _invoke_with_timeout
        output, outcome = await invoke(tool, call, context)
    except ChildPausedError as paused:
        lines = tuple(map(pi.write_entry, paused.entries))
        return inputs.ToolSuspended(effect.id, lines, tuple(paused.pending))
    output = await _after_hook(adapters, call, output, context)
    duration_ms = round((clock() - began) * 1000)
    kept = _details_to_store(adapters, call, output)
    return inputs.ToolFinished(effect.id, output, duration_ms, kept, outcome)


async def _invoke(
    tool: Tool, call: ToolCall, context: CallContext
) -> tuple[ToolOutput, CallOutcome]:
    try:
        given = next((each.result for each in context.given if each.call_id == call.id), None)
        output = given or await tool.invoke(plain(call.arguments), context)
        if not isinstance(output, ToolOutput):
            raise TypeError(f"a Tool's invoke returns a ToolOutput, not {type(output).__name__}")
        output = valid_output(output)
        return output, "not_happened" if output.is_error else "happened"
    except ChildPausedError:
        raise
    except ToolError as error:
        return _failure(mend(str(error)) or "The tool failed."), "not_happened"
    except UnknownOutcomeError as error:
        return _failure(str(error)), "unknown"
    except _FAULTS as error:
        _log.debug("the tool %s failed", tool.name, exc_info=True)
        return _failure(describe(error)), "unknown"


async def _invoke_with_timeout(
    tool: Tool, call: ToolCall, context: CallContext
) -> tuple[ToolOutput, CallOutcome]:
    # The tool runs in its own task, which can be abandoned if it ignores cancellation.
    task = asyncio.create_task(_invoke(tool, call, context))
    try:
        await asyncio.wait([task], timeout=tool.timeout)
        if task.done():
            return task.result()
        text = f"This call timed out after {tool.timeout:g} s; its outcome is unknown."
        return _failure(text), "unknown"
    finally:
        if task.cancel():
            context.stop()
            await asyncio.wait([task], timeout=0.25)


async def _after_hook(
    adapters: Adapters, call: ToolCall, output: ToolOutput, context: CallContext
) -> ToolOutput:
    if adapters.after_tool_call is None:
        return output
    try:
        changed = await adapters.after_tool_call(copy_call(call), output, context=context)
        if changed is not None and not isinstance(changed, ToolOutput):
            raise TypeError("after_tool_call must return a ToolOutput or None")
        return output if changed is None else valid_output(changed)
    except _FAULTS as error:  # The hook may be there to redact, so its input is withheld.
        _log.exception("after_tool_call failed")
        return _failure(f"The tool ran, but its result was withheld: {describe(error)}")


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
        return inputs.ToolFinished(effect.id, output, outcome="unknown")
    if isinstance(effect, effects.CheckCall):
        return inputs.CallChecked(effect.id, f"This call was blocked. Its check failed: {why}.")
    if isinstance(effect, effects.CallModel | effects.Summarize):
        return inputs.ModelFailed(effect.id, Failure("fatal", f"the model call failed: {why}"))
    return inputs.TimerFired(effect.id)
