"""An agent as another's tool."""

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

from attrs import evolve

from rho_fsm._driving.result import Result, RunError
from rho_fsm._text import text_of
from rho_fsm.core import State, Step, inputs
from rho_fsm.events import Event, MessageUpdate, ToolExecutionStart
from rho_fsm.messages import NO_USAGE, ToolOutput, Usage
from rho_fsm.tools import ToolContext

if TYPE_CHECKING:
    from rho_fsm.runtime._agent import Agent

_POLL_SECONDS = 0.02


def unpriced_model(agent: "Agent[Any]") -> str | None:
    nested = (tool.unpriced_model for tool in agent._driver.adapters.tools)
    return agent._driver.state.setup.unpriced_model or next(filter(None, nested), None)


async def delegate(agent: "Agent[Any]", task: str, context: ToolContext[Any]) -> ToolOutput:
    policy = agent._driver.adapters.policy
    caps = [cap for cap in (policy.max_cost, context.budget) if cap is not None]
    child = agent._copy(policy=evolve(policy, max_cost=min(caps, default=None)))
    reported = NO_USAGE
    timer: asyncio.TimerHandle

    def report_cost(before: State, input: inputs.Input, step: Step, now: float) -> None:
        nonlocal reported
        if (usage := step.state.run.usage) != reported:
            context.spend(_since(reported, usage))
            reported = usage

    def supervise(session_id: str, event: Event) -> None:
        if event.type == "tool_approval_request":
            child.deny(event.id, "a sub-agent has nobody to ask for approval")
        # Siblings spend from the same budget. A reply under way is paid for, so it may finish.
        if context.stopping or (context.budget == 0 and event.type != "message_update"):
            child.stop()

    def watch_for_stop() -> None:
        nonlocal timer
        timer = loop.call_later(_POLL_SECONDS, watch_for_stop)
        if context.stopping:
            child.stop()
            if caller and caller.cancelling() and (grace := driver.state.turn.awaiting):
                driver.answer(inputs.TimerFired(grace))  # The parent's is over, so this one is too.

    driver, loop, caller = child._driver, asyncio.get_running_loop(), asyncio.current_task()
    driver.observers += (report_cost,)
    child.subscribe(supervise)
    timer = loop.call_later(_POLL_SECONDS, watch_for_stop)
    try:
        # Read as a stream, so that the parent's slow reader holds the child back too.
        async with contextlib.aclosing(child.stream(task)) as run:
            async for event in run:
                if isinstance(event, MessageUpdate) and event.kind == "text":
                    context.update(event.delta)
                elif isinstance(event, ToolExecutionStart):
                    context.update(f"\n[{event.name}]\n")
                await context.caught_up()
        return _as_output(run.result(), typed=driver.adapters.output_tool is not None)
    except RunError as error:
        return ToolOutput(f"The sub-agent failed: {error}", is_error=True)
    finally:
        timer.cancel()


def _as_output(result: Result[Any], typed: bool) -> ToolOutput:
    if result.reason == "done":
        return ToolOutput(text_of(result.output) if typed else result.text)
    text = f"The sub-agent did not finish ({result.reason}). Its last words: {result.text}"
    return ToolOutput(text, is_error=True)


def _since(old: Usage, new: Usage) -> Usage:
    return Usage(
        new.input - old.input,
        new.output - old.output,
        new.cache_read - old.cache_read,
        new.cache_write - old.cache_write,
        None if new.cost is None else new.cost - (old.cost or 0.0),
        tuple(map(float.__sub__, new.cost_parts, old.cost_parts)),
    )
