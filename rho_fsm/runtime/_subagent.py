"""An agent as another's tool."""

import asyncio
from typing import TYPE_CHECKING, Any

from attrs import evolve

from rho_fsm.core import State, Step, inputs
from rho_fsm.events import Event, MessageUpdate, ToolExecutionStart
from rho_fsm.messages import NO_USAGE, ToolOutput, Usage
from rho_fsm.runtime._result import Result, RunError
from rho_fsm.tools import ToolContext
from rho_fsm.tools._function import _as_text

if TYPE_CHECKING:
    from rho_fsm.runtime._agent import Agent

_POLL_SECONDS = 0.02


async def delegate(agent: "Agent[Any]", task: str, context: ToolContext[Any]) -> ToolOutput:
    policy = agent._driver.adapters.policy
    caps = [cap for cap in (policy.max_cost, context.budget) if cap is not None]
    child = agent._copy(policy=evolve(policy, max_cost=min(caps, default=None)))
    reported = NO_USAGE

    def report_cost(before: State, input: inputs.Input, step: Step, now: float) -> None:
        nonlocal reported
        if (usage := step.state.run.usage) != reported:
            context.spend(_since(reported, usage))
            reported = usage

    def relay(session_id: str, event: Event) -> None:
        if isinstance(event, MessageUpdate) and event.kind == "text":
            context.update(event.delta)
        elif isinstance(event, ToolExecutionStart):
            context.update(f"\n[{event.name}]\n")
        elif event.type == "tool_approval_request":
            child.deny(event.id, "a sub-agent has nobody to ask for approval")
        if context.stopping or context.budget == 0:  # Siblings spend from the same budget.
            child.stop()

    child._driver.observers += (report_cost,)
    child.subscribe(relay)
    run = asyncio.ensure_future(child.run(task))
    try:
        while not run.done():
            if context.stopping:
                child.stop()
            await asyncio.wait([run], timeout=_POLL_SECONDS)
        return _as_output(run.result(), typed=agent._driver.adapters.output_tool is not None)
    except RunError as error:
        return ToolOutput(f"The sub-agent failed: {error}", is_error=True)
    finally:
        if run.cancel():
            await asyncio.wait([run])


def _as_output(result: Result[Any], typed: bool) -> ToolOutput:
    if result.reason == "done":
        return ToolOutput(_as_text(result.output) if typed else result.text)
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
