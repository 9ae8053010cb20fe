"""Effects as asyncio tasks: started, cancelled when superseded, and waited for."""

import asyncio
import contextlib
import contextvars
import copy
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rho_fsm import core, limits
from rho_fsm._driving import tool_call
from rho_fsm._driving.model_call import call_model
from rho_fsm._loops import running_loop
from rho_fsm.core import Failure, State, effects, inputs
from rho_fsm.messages import ToolOutput
from rho_fsm.runtime._bursts import Bursts
from rho_fsm.tools import ToolContext

if TYPE_CHECKING:
    from rho_fsm.runtime._driver import Driver

CLEANUP_SECONDS = 0.5  # For a cancelled task to let go of what it holds.
_winding_up: set["asyncio.Task[None]"] = set()  # The loop holds its tasks only weakly.


class Tasks:
    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._live: dict[int, tuple[asyncio.Task[None], effects.Effect]] = {}
        self._tools: dict[int, ToolContext[Any]] = {}
        self._cancelled: set[asyncio.Task[None]] = set()
        self._request_cache: dict[Any, Any] = {}
        self.context = contextvars.Context()  # That of whoever began the run.
        self.watchers: list[Callable[[effects.Effect], object]] = []  # Told of each start.
        # Entered around each effect, inside its task. Tracing makes its span current this way.
        self.scopes: list[Callable[[effects.Effect], contextlib.AbstractContextManager[Any]]] = []

    def start(self, effect: effects.Effect) -> None:
        for watcher in self.watchers:
            watcher(effect)
        adapters = self._driver.adapters
        if isinstance(effect, effects.CheckCall) and adapters.before_tool_call is None:
            self._driver.answer(tool_call.validate(adapters, effect))
            return
        if isinstance(effect, effects.RunTool):
            self._tools[effect.id] = self._tool_context(effect)
        elif isinstance(effect, effects.StopTools):
            for tool in self._tools.values():
                tool.stopping = True
        task = asyncio.create_task(self._carry_out(effect), context=self.context.copy())
        task.add_done_callback(self._ended_unanswered)
        self._live[effect.id] = (task, effect)

    def follow(self, state: State) -> None:
        """Cancel what `state` no longer waits for, and tell the tools what is left to spend."""
        if not self._live:
            return
        for effect_id in self._live.keys() - core.awaited(state):
            if tool := self._tools.pop(effect_id, None):
                tool.stopping = True
            task, _ = self._live.pop(effect_id)
            if not task.get_loop().is_closed() and task.cancel():
                for group in (self._cancelled, _winding_up):
                    group.add(task)
                    task.add_done_callback(group.discard)
        for tool in self._tools.values():
            tool.budget = state.run.budget(state.setup.policy)

    @property
    def winding_up(self) -> bool:
        return bool(self._cancelled)

    async def wind_up(self) -> None:
        """Wait a little for the cancelled tasks, then abandon those that will not end."""
        loop, cancelled = asyncio.get_running_loop(), list(self._cancelled)
        if here := [task for task in cancelled if task.get_loop() is loop]:
            await asyncio.wait(here, timeout=CLEANUP_SECONDS)
        self._cancelled.difference_update(cancelled)

    async def _carry_out(self, effect: effects.Effect) -> None:
        with contextlib.ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope(effect))
            outcome = await self._outcome_of(effect)
        if live := self._live.pop(effect.id, None):
            live[0].remove_done_callback(self._ended_unanswered)
            self._tools.pop(effect.id, None)
            self._driver.answer(outcome)

    async def _outcome_of(self, effect: effects.Effect) -> inputs.Outcome:
        driver = self._driver
        if isinstance(effect, effects.CallModel | effects.Summarize):
            if reader := driver.reader_behind():
                await reader
            session_id, cache = driver.store.session_id, self._request_cache
            bursts = Bursts(driver, effect.id)
            outcome = await call_model(
                driver.adapters, driver.conversation, effect, bursts.add, session_id, cache
            )
            bursts.flush()
            return outcome
        if isinstance(effect, effects.RunTool):
            return await tool_call.run_tool(driver.adapters, effect, self._tools[effect.id])
        if isinstance(effect, effects.CheckCall):
            return await tool_call.check_call(driver.adapters, effect)
        await asyncio.sleep(effect.seconds)
        return inputs.TimerFired(effect.id)

    def _ended_unanswered(self, task: "asyncio.Task[None]") -> None:
        """The loop is shutting down, or the user's code raised what is not an `Exception`."""
        error = None if task.cancelled() else task.exception()
        effect = next((effect for each, effect in self._live.values() if each is task), None)
        if effect is None:
            return
        del self._live[effect.id]
        self._tools.pop(effect.id, None)
        if task.cancelling() or isinstance(error, KeyboardInterrupt):
            self._driver.answer(inputs.Stop())
        why = "it was cancelled" if error is None else f"it raised {error!r}"
        self._driver.answer(failed_outcome(effect, why))

    def _tool_context(self, effect: effects.RunTool) -> ToolContext[Any]:
        driver, loop = self._driver, asyncio.get_running_loop()

        on_the_way: deque[inputs.ToolProgress] = deque()

        def behind() -> bool:
            return driver.backlogged or len(on_the_way) >= limits.STREAM_BACKLOG

        def update(partial: Any) -> None:
            # A tool may go on changing one dict, which a reader gets to only later.
            now = copy.copy(partial) if isinstance(partial, dict | list) else partial
            progress = inputs.ToolProgress(effect.id, now)
            if running_loop() is loop:
                return driver.answer(progress)
            # A thread can be held back for a slow reader; the loop must not be.
            while behind() and not context.stopping and not loop.is_closed():
                time.sleep(0.002)
            # Through the loop: a thread that kept the inbox full would starve all else there.
            if effect.id in self._tools:
                on_the_way.append(progress)
                with contextlib.suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(lambda: driver.answer(on_the_way.popleft()))

        async def caught_up() -> None:
            if not context.stopping and (reader := driver.reader_behind()):
                await reader

        context = ToolContext(
            deps=driver.adapters.deps,
            call_id=effect.call.id,
            budget=effect.budget,
            spend=lambda usage: driver.answer(inputs.ToolSpent(effect.id, usage)),
            update=update,
            caught_up=caught_up,
        )
        return context


def failed_outcome(effect: effects.Effect, why: str) -> inputs.Outcome:
    """The answer to an effect that ended without giving one."""
    if isinstance(effect, effects.RunTool):
        text = f"This call was interrupted, and its outcome is unknown: {why}."
        return inputs.ToolFinished(effect.id, ToolOutput(text, is_error=True))
    if isinstance(effect, effects.CheckCall):
        return inputs.CallChecked(effect.id, f"This call was blocked. Its check failed: {why}.")
    if isinstance(effect, effects.CallModel | effects.Summarize):
        return inputs.ModelFailed(effect.id, Failure("fatal", f"the model call failed: {why}"))
    return inputs.TimerFired(effect.id)
