"""Running one agent as a tool of another."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
from attrs import evolve

from rho_fsm import core
from rho_fsm.base.loops import running_loop
from rho_fsm.base.text import text_of
from rho_fsm.core import State, Step, inputs
from rho_fsm.errors import ConfigError, ToolError, UnknownOutcomeError
from rho_fsm.events import Event, MessageUpdate
from rho_fsm.messages import NO_USAGE, ToolOutput, Usage
from rho_fsm.runtime._child_logs import recent_child_log
from rho_fsm.runtime._copy import copy_of, successor_of
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime._instrument import Instrument, SessionView
from rho_fsm.runtime._runs import Runs
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.runtime.driving.job import EventStream, Job
from rho_fsm.runtime.driving.lifting import check_upheld
from rho_fsm.runtime.driving.result import Result, RunError
from rho_fsm.runtime.driving.tool_context import Address, CallContext, ChildPausedError
from rho_fsm.tools import Tool, ToolContext, ToolOptions, to_tool, tool

N = TypeVar("N", int, float)

_log = logging.getLogger("rho_fsm")
_CUT_OFF = "\n[The sub-agent's answer was cut off here, at the limit on output.]"
_NOBODY_TO_ASK = ToolOutput(
    "This call was not run: its result must come from outside, and nobody could be asked.",
    is_error=True,
)


def as_tool(agent: Driver, nested: bool, options: ToolOptions) -> Tool:
    async def delegate(task: str, context: ToolContext[Any]) -> ToolOutput:
        return await _delegate(agent, made.name, task, context, nested)

    tools = agent.adapters.offers[agent.stepper.toolset.version].tools
    unpriced = [agent.state.setup.unpriced_model, *(t.unpriced_model for t in tools.values())]
    made = evolve(
        to_tool(tool(delegate, **options)), unpriced_model=next(filter(None, unpriced), None)
    )
    return AgentTool(
        **attrs.asdict(made, recurse=False),
        child=agent,
        nested=nested,
        sharing=agent.adapters.sharing,
        changes_results=agent.state.setup.changes_results,
    )


async def _delegate(
    agent: Driver, name: str, task: str, given: ToolContext[Any], nested: bool
) -> ToolOutput:
    # A program may call the tool's `invoke` itself, with a context of its own making.
    context = (
        given
        if isinstance(given, CallContext)
        else CallContext(**attrs.asdict(given, recurse=False))
    )
    try:
        child = _child(agent, name, context, nested)
    except ConfigError as error:
        raise ToolError(f"The sub-agent cannot run: {error}") from error
    job = Job(read=True, pauses=nested)
    send = _sender(child, job, context, nested)  # While it has only the user's instruments.
    known, supervisor = len(child.log), _Supervisor(child, context, nested)
    child.instruments += (supervisor,)
    context.on_stop.append(supervisor.stop)
    command = _resume(context) if known else inputs.Prompt(task)
    stream: EventStream[Any] = EventStream(_ChildRuns(child), command, job, child.adapters.output)
    try:
        # Read as a stream, so that the parent's slow reader holds the child back too.
        async with contextlib.aclosing(stream):
            async for event in stream:
                await send(event)
        job.builder.entries.clear()  # Nobody needs copies, and they hold all the levels below.
        result = stream.result()
    except RunError as error:
        _log.warning("a sub-agent failed: %s", error, exc_info=error.__cause__)
        raise UnknownOutcomeError("The sub-agent failed.") from error
    finally:
        context.child_entries = child.log[known:] if nested else ()
    if nested and result.reason == "paused":
        context.paused_children[context.local.call_id] = agent, child
        raise ChildPausedError(result.pending)
    return _as_output(result, typed=child.adapters.output is not None)


def _child(agent: Driver, name: str, context: CallContext, nested: bool) -> Driver:
    policy = agent.adapters.policy
    policy = evolve(
        policy,
        max_cost=_lower(policy.max_cost, context.budget),
        max_tokens=_lower(policy.max_tokens, context.tokens_left),
    )
    own: dict[str, Any] = {"policy": policy}
    labels = agent.adapters.labels
    own["labels"] = {name: context.sharing.given.get(name, labels[name]) for name in labels}
    if context.gate:
        check_upheld(context.sharing, name, agent.adapters.sharing)
        unshared = tuple([rule for rule in agent.adapters.rules if rule.scope != "shared"])
        own |= {"gate": context.gate, "sharing": context.sharing, "rules": unshared}
        own["caller"] = Address(context.session_id, context.call_id)
    if nested and agent.adapters.deps is None:
        own["deps"] = context.deps
    parents_id, call_id = context.local
    # Only a paused call is given answers. Its child is rebuilt from the log unless it is at hand.
    original, paused = context.paused_children.pop(call_id, (None, None))
    if context.given and original is agent:
        return successor_of(agent, paused, **own)
    # An earlier attempt at this call may have used ids that people were asked about.
    own["used_ids"] = core.child_call_ids(context.log, call_id)
    if not nested:
        return copy_of(agent, **own)
    # Derive the session id from the call, so that it is the same in any process that resumes it.
    session_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{parents_id}/{call_id}"))
    log = recent_child_log(context.log, call_id) if context.given else []
    return copy_of(agent, log, session_id=session_id, **own)


def _resume(context: CallContext) -> inputs.Resume:
    prefix = f"{context.local.call_id}/"
    decisions = [evolve(each, call_id=each.call_id.removeprefix(prefix)) for each in context.given]
    return inputs.Resume(decisions=tuple(decisions))


def _sender(
    child: Driver, job: Job, context: CallContext, nested: bool
) -> Callable[[Event], Awaitable[None]]:
    if nested:
        # Imported here, so that other programs start sooner.
        from rho_fsm.runtime._uplink import Uplink

        return Uplink(child, job, context).send

    async def send_text(event: Event) -> None:
        """The parent's core announces the child's calls."""
        if isinstance(event, MessageUpdate) and event.kind == "text":
            context.update(event.delta)
        await context.caught_up()

    return send_text


class _ChildRuns(Runs):
    async def abandon(self, job: Job) -> None:
        """The parent's grace period has ended, so end the child's as well."""
        if running_loop() is None:  # The loop is gone, and the parent's task is being freed.
            return
        task = asyncio.current_task()
        if task and task.cancelling():
            self._driver.interrupt(inputs.Stop(no_grace=True))
        await super().abandon(job)


class _Supervisor(Instrument):
    """Passes the child's spending up to the parent, and the parent's stop and caps down."""

    def __init__(self, child: Driver, context: CallContext, nested: bool) -> None:
        self._child, self._context, self._nested = child, context, nested
        self._reported = NO_USAGE

    def stop(self) -> None:
        self._child.interrupt(inputs.Stop())

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        context = self._context
        if (usage := step.state.run.usage) != self._reported:
            context.spend(_usage_since(self._reported, usage))
            self._reported = usage
        for event in step.events:
            if event.type == "tool_approval_request" and not self._nested:
                self._child.post(inputs.Deny(event.id, nobody_to_ask=True))
            elif event.type == "tool_result_request" and not self._nested:
                self._child.post(inputs.GiveResult(event.id, _NOBODY_TO_ASK))
        # Siblings spend from the same budget. A reply under way is paid for, so it may finish.
        capped = 0 in (context.budget, context.tokens_left) and not isinstance(
            input, inputs.Progress
        )
        if step.events and step.state.run.stop != "now" and (context.stopping or capped):
            self.stop()


def _as_output(result: Result[Any], typed: bool) -> ToolOutput:
    if result.reason != "done":
        raise UnknownOutcomeError(
            f"The sub-agent did not finish ({result.reason}). Its last words: {result.text}"
        )
    text = text_of(result.output) if typed else result.text
    return ToolOutput(text + _CUT_OFF if result.truncated else text)


def _lower(own: N | None, parents: N | None) -> N | None:
    return min((cap for cap in (own, parents) if cap is not None), default=None)


def _usage_since(old: Usage, new: Usage) -> Usage:
    return Usage(
        new.input - old.input,
        new.output - old.output,
        new.cache_read - old.cache_read,
        new.cache_write - old.cache_write,
        None if new.cost is None else new.cost - (old.cost or 0.0),
        tuple(map(float.__sub__, new.cost_parts, old.cost_parts)),
    )
