"""Effects as asyncio tasks: started, cancelled when superseded, and waited for."""

import asyncio
import contextlib
import contextvars
import copy
import time
from collections import deque
from typing import Any

from rho_fsm import core, limits
from rho_fsm.base.loops import running_loop
from rho_fsm.base.replace import replace
from rho_fsm.base.text import kind_of
from rho_fsm.core import State, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.runtime._delta_batcher import DeltaBatcher
from rho_fsm.runtime._host import Host
from rho_fsm.runtime.driving import judging, tool_call
from rho_fsm.runtime.driving.gates import ParentGate, PassingGate
from rho_fsm.runtime.driving.model_call import call_model
from rho_fsm.runtime.driving.tool_context import Bypass, CallContext

_winding_up: set["asyncio.Task[None]"] = set()  # The loop holds its tasks only weakly.


class Tasks:
    """The asyncio tasks of the effects in progress.

    A task is live until it posts its answer or the state stops awaiting it. A task that is no
    longer awaited is cancelled, and gets a short time to clean up before the agent counts as
    settled.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._live: dict[int, tuple[asyncio.Task[None], effects.Effect]] = {}
        self._tools: dict[int, CallContext] = {}
        self._cancelled: set[asyncio.Task[None]] = set()
        # By the id of a sub-agent's `RunTool` and the ticket of its question.
        self._child_waits: dict[tuple[int, int], asyncio.Future[effects.AnswerChild]] = {}
        self._request_cache: dict[Any, Any] = {}
        self.paused_children: dict[str, tuple[Any, Any]] = {}  # See `CallContext`.
        self.context = contextvars.Context()  # The context of the caller that began the run.

    def start(self, effect: effects.Effect) -> None:
        adapters = self._host.adapters
        if isinstance(effect, effects.CheckCall) and not tool_call.needs_hooks(adapters, effect):
            self._host.post(tool_call.validate(adapters, effect))
            return
        if isinstance(effect, effects.Evaluate) and (
            found := judging.evaluate_at_once(adapters, effect)
        ):
            return self._host.post(found)
        if isinstance(effect, effects.AnswerChild):
            return self._answer_child(effect)
        if isinstance(effect, effects.RunTool):
            self._tools[effect.id] = self._tool_context(effect)
        elif isinstance(effect, effects.StopTools):
            self.tell_tools_to_stop()
        task = asyncio.create_task(self._carry_out(effect), context=self.context.copy())
        task.add_done_callback(self._ended_unanswered)
        self._live[effect.id] = (task, effect)

    def tell_tools_to_stop(self) -> None:
        for tool in list(self._tools.values()):
            tool.stop()

    def follow(self, state: State) -> None:
        """Cancel what `state` no longer waits for, and tell the tools what is left to spend."""
        if state.outline.open is None:
            self.paused_children.clear()
        if not self._live:
            return
        for effect_id in [each for each in list(self._live) if not core.is_awaited(state, each)]:
            if tool := self._tools.pop(effect_id, None):
                tool.stop()
            task, _ = self._live.pop(effect_id)
            if not task.get_loop().is_closed() and task.cancel():
                for group in (self._cancelled, _winding_up):
                    group.add(task)
                    task.add_done_callback(group.discard)
        run, policy = state.run, state.setup.policy
        for tool in self._tools.values():
            tool.limit_to(run.budget(policy), run.tokens_left(policy))

    @property
    def winding_up(self) -> bool:
        return bool(self._cancelled)

    async def wind_up(self) -> None:
        """Wait a little for the cancelled tasks, then abandon those that will not end."""
        loop, cancelled = asyncio.get_running_loop(), list(self._cancelled)
        if here := [task for task in cancelled if task.get_loop() is loop]:
            await asyncio.wait(here, timeout=tool_call.CLEANUP_SECONDS)
        self._cancelled.difference_update(cancelled)

    async def _carry_out(self, effect: effects.Effect) -> None:
        if instruments := self._host.instruments:
            with contextlib.ExitStack() as stack:
                for instrument in instruments:
                    stack.enter_context(instrument.around(self._host, effect))
                outcome = await self._outcome_of(effect)
        else:
            outcome = await self._outcome_of(effect)
        if live := self._live.pop(effect.id, None):
            live[0].remove_done_callback(self._ended_unanswered)
            self._tools.pop(effect.id, None)
            self._host.post(outcome)

    async def _outcome_of(self, effect: effects.Effect) -> inputs.Outcome:
        host = self._host
        if isinstance(effect, effects.CallModel | effects.Summarize):
            if reader := host.reader_behind():
                await reader
            deltas, cache = DeltaBatcher(host, effect.id), self._request_cache
            outcome = await call_model(
                host.adapters, host.conversation, effect, deltas, host.session_id, cache
            )
            deltas.flush()
            return outcome
        if isinstance(effect, effects.RunTool):
            return await tool_call.run_tool(host.adapters, effect, self._tools[effect.id])
        if isinstance(effect, effects.CheckCall):
            context = host.adapters.context(host.session_id, host.log, effect.call.id)
            return await tool_call.check_call(host.adapters, effect, context)
        if isinstance(effect, effects.Evaluate | effects.Reserve | effects.Settle):
            return await judging.judge(host.adapters, host.session_id, effect, self._log)
        assert isinstance(effect, effects.Wait | effects.StopTools)
        await asyncio.sleep(effect.seconds)
        return inputs.TimerFired(effect.id)

    async def _log(self) -> list[Entry]:
        return list(self._host.log)

    def _ended_unanswered(self, task: "asyncio.Task[None]") -> None:
        """Post a failure for a task that ended without answering its effect.

        This happens when the loop shuts down, or when the user's code raises something that is not
        an `Exception`.
        """
        error = None if task.cancelled() else task.exception()
        effect = next((e for each, e in list(self._live.values()) if each is task), None)
        if effect is None:
            return
        self._live.pop(effect.id, None)
        self._tools.pop(effect.id, None)
        if task.cancelling() or isinstance(error, KeyboardInterrupt):
            self._host.loop_is_closing()
        why = "it was cancelled" if error is None else f"it raised {kind_of(error)}"
        self._host.post(tool_call.failed_outcome(effect, why))

    def _answer_child(self, answer: effects.AnswerChild) -> None:
        if self._host.state.run.stop == "now":  # The stop has overtaken the verdict.
            answer = replace(answer, unavailable="the run ended first", again=False)
        if (waiting := self._child_waits.get((answer.host, answer.ticket))) and not waiting.done():
            waiting.set_result(answer)

    def _tool_context(self, effect: effects.RunTool) -> CallContext:
        host, loop = self._host, asyncio.get_running_loop()
        context = host.adapters.context(host.session_id, host.log, effect.call.id)
        on_the_way: deque[inputs.ToolProgress] = deque()

        def behind() -> bool:
            return host.backlogged or len(on_the_way) >= limits.STREAM_BACKLOG

        # Looked up, so that the context is in no cycle and is freed as soon as the call ends.
        def stopping() -> bool:
            running = self._tools.get(effect.id)
            return running is None or running.stopping

        def update(partial: Any) -> None:
            # Copy the value, because the tool may change it before a reader sees it.
            now = copy.copy(partial) if isinstance(partial, dict | list) else partial
            progress = inputs.ToolProgress(effect.id, now)
            if running_loop() is loop:
                return host.post(progress)
            # A thread can be held back for a slow reader; the loop must not be.
            while behind() and not stopping() and not loop.is_closed():
                time.sleep(0.002)
            # Post through the loop. A thread that posted directly could keep the inbox full and
            # starve the loop's other tasks.
            if effect.id in self._tools:
                on_the_way.append(progress)
                with contextlib.suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(lambda: host.post(on_the_way.popleft()))

        async def caught_up() -> None:
            if not stopping() and (reader := host.reader_behind()):
                await reader

        def answer_to(ticket: int) -> "asyncio.Future[effects.AnswerChild]":
            waiting = self._child_waits[effect.id, ticket] = loop.create_future()
            waiting.add_done_callback(lambda _: self._child_waits.pop((effect.id, ticket)))
            return waiting

        context.update, context.caught_up = update, caught_up
        context.paused_children = self.paused_children
        context.bypass = Bypass(host.uplink, effect.call.name, update) if host.uplink else None
        if (gate := host.adapters.gate) and host.state.setup.passes_on(effect.call.name):
            context.gate = PassingGate(gate, effect.call)
        else:
            context.gate = ParentGate(effect.id, host.post, answer_to)
        context.report_spending_to(lambda usage: host.post(inputs.ToolSpent(effect.id, usage)))
        return context
