"""Carrying out `CheckCall` and `RunTool`. However a tool or hook behaves, one input comes back."""

import asyncio
import copy
import logging
from typing import Any

from attrs import evolve

from rho_fsm._driving.adapters import Adapters, resolved
from rho_fsm._text import describe, mend, plain
from rho_fsm.core import effects, inputs
from rho_fsm.messages import ToolCall, ToolOutput
from rho_fsm.tools import Tool, ToolContext

_log = logging.getLogger("rho_fsm")
_FAULTS = (Exception, SystemExit)  # Libraries that parse arguments like to exit.


def validate(adapters: Adapters, effect: effects.CheckCall) -> inputs.CallChecked:
    """The whole check, when there is no `before_tool_call` to wait for."""
    call = effect.call
    try:
        problem = adapters.toolsets[effect.toolset][call.name].validate(call.arguments)
    except _FAULTS as error:
        problem = describe(error)
    return inputs.CallChecked(effect.id, problem and mend(f"Invalid arguments: {problem}"))


async def check_call(adapters: Adapters, effect: effects.CheckCall) -> inputs.CallChecked:
    checked = validate(adapters, effect)
    if checked.refusal is not None or adapters.before_tool_call is None:
        return checked
    try:
        why = await resolved(adapters.before_tool_call(copy.deepcopy(effect.call)))
        if not isinstance(why, str | None):
            raise TypeError("before_tool_call must return a text to block the call, or None")
    except _FAULTS as error:
        _log.exception("before_tool_call failed, so the call is blocked")
        why = f"This call was blocked, because its check failed: {describe(error)}"
    if why is None:
        return checked
    return inputs.CallChecked(effect.id, mend(why) or "This call was blocked.")


async def run_tool(
    adapters: Adapters, effect: effects.RunTool, context: ToolContext[Any]
) -> inputs.ToolFinished:
    call, clock = effect.call, asyncio.get_running_loop().time
    tool, began = adapters.toolsets[effect.toolset][call.name], clock()
    if tool.timeout is None:
        output = await _invoke(tool, call, context)
    else:
        output = await _invoke_in_time(tool, call, context)
    if adapters.after_tool_call:
        try:
            changed = await resolved(adapters.after_tool_call(copy.deepcopy(call), output))
            if changed is not None and not isinstance(changed, ToolOutput):
                raise TypeError("after_tool_call must return a ToolOutput or None")
            output = changed or output
        except _FAULTS as error:  # The hook may be there to redact, so its input is withheld.
            _log.exception("after_tool_call failed")
            output = _failure(f"The tool ran, but its result was withheld: {describe(error)}")
    if not isinstance(output.text, str) or not output.text.isascii():
        output = evolve(output, text=mend(str(output.text)))
    duration_ms = round((clock() - began) * 1000)
    return inputs.ToolFinished(effect.id, output, duration_ms, _kept(adapters, call, output))


async def _invoke(tool: Tool, call: ToolCall, context: ToolContext[Any]) -> ToolOutput:
    try:
        return await tool.invoke(call.arguments, context)
    except _FAULTS as error:
        _log.debug("the tool %s failed", tool.name, exc_info=True)
        return _failure(describe(error))


async def _invoke_in_time(tool: Tool, call: ToolCall, context: ToolContext[Any]) -> ToolOutput:
    # In a task of its own, which can be left behind if it swallows its cancellation.
    task = asyncio.create_task(_invoke(tool, call, context))
    try:
        await asyncio.wait([task], timeout=tool.timeout)
        if task.done():
            return task.result()
        return _failure(f"This call timed out after {tool.timeout:g} s; its outcome is unknown.")
    finally:
        if task.cancel():
            context.stopping = True
            await asyncio.wait([task], timeout=0.25)


def _failure(text: str) -> ToolOutput:
    return ToolOutput(text, is_error=True)


def _kept(adapters: Adapters, call: ToolCall, output: ToolOutput) -> Any:
    if adapters.keep_details is None or output.details is None:
        return None
    try:
        return plain(adapters.keep_details(call.name, output.details))
    except _FAULTS:
        _log.exception("keep_details failed, so nothing is kept")
        return None
