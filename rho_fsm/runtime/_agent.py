"""`Agent`: the core, a driver and the adapters behind one object."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Generic, Self, TypedDict, Unpack, overload

from attrs import evolve

from rho_fsm import _loops
from rho_fsm._driving.adapters import (
    Adapters,
    AfterToolCall,
    BeforeToolCall,
    KeepDetails,
    ToolLike,
    TransformContext,
)
from rho_fsm._driving.arguments import (
    as_optional_text,
    as_prompt,
    as_resume,
    as_text,
    check_subscriber,
)
from rho_fsm._driving.models import Models
from rho_fsm._driving.result import Output, Result, ResultBuilder
from rho_fsm._loops import running_loop
from rho_fsm.core import inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.events import Compaction, CompactionSkipped
from rho_fsm.messages import ImageSource, ToolOutput
from rho_fsm.model import Provider
from rho_fsm.policy import Policy, Price
from rho_fsm.runtime import _runs, _side_ask, _subagent
from rho_fsm.runtime._driver import Driver, Subscriber
from rho_fsm.runtime._job import Job
from rho_fsm.runtime._journal import Journal
from rho_fsm.sessions import FileStore, MemoryStore, SessionStore
from rho_fsm.tools import Tool, ToolContext, ToolOptions, output_tool, to_tool, tool

FilePath = str | os.PathLike[str]
_Plugin = Callable[[Driver], Callable[[], None]]  # It returns the way to undo what it did.


class _Settings(TypedDict, total=False):
    provider: Provider | None
    tools: Iterable[ToolLike]
    system: str | None
    session: FilePath | SessionStore | None
    policy: Policy
    deps: Any
    effort: str | None
    prices: Mapping[str, Price] | None
    before_tool_call: BeforeToolCall | None
    after_tool_call: AfterToolCall | None
    transform_context: TransformContext | None
    keep_details: KeepDetails | None
    journal: FilePath | None


class Agent(Generic[Output]):
    """One conversation with a model. Its plain methods may be called from subscribers, tools and
    other threads; they raise `RefusedError` for what cannot be done now.
    """

    _plugins: tuple[_Plugin, ...] = ()

    @overload
    def __init__(
        self: "Agent[None]", model: str, *, output: None = None, **settings: Unpack[_Settings]
    ) -> None: ...
    @overload
    def __init__(
        self, model: str, *, output: type[Output], **settings: Unpack[_Settings]
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[Any]", model: str, *, output: object, **settings: Unpack[_Settings]
    ) -> None: ...
    def __init__(
        self,
        model: str,
        *,
        provider: Provider | None = None,
        tools: Iterable[ToolLike] = (),
        system: str | None = None,
        session: FilePath | SessionStore | None = None,
        policy: Policy = Policy(),  # noqa: B008 - it is frozen
        deps: Any = None,
        effort: str | None = None,
        output: object = None,
        prices: Mapping[str, Price] | None = None,
        before_tool_call: BeforeToolCall | None = None,
        after_tool_call: AfterToolCall | None = None,
        transform_context: TransformContext | None = None,
        keep_details: KeepDetails | None = None,
        journal: FilePath | None = None,
    ) -> None:
        result_tool, read_output = (None, None) if output is None else output_tool(output)
        adapters = Adapters(
            models=Models(provider, prices),
            policy=policy,
            system=as_optional_text(system, "system"),
            deps=deps,
            before_tool_call=before_tool_call,
            after_tool_call=after_tool_call,
            transform_context=transform_context,
            keep_details=keep_details,
            output_tool=result_tool,
            read_output=read_output,
        )
        setup = adapters.setup(model, tools, as_optional_text(effort, "effort"))
        self._driver = driver = Driver(adapters, setup, _store_for(session))
        if not (driver.store.remote and running_loop()):
            driver.adopt(driver.store.load())
        if journal is not None:
            driver.observers += (Journal(journal, driver.store),)

    def __repr__(self) -> str:
        return f"<Agent {self.model} {self.phase}>"

    @property
    def phase(self) -> str:
        return self._driver.state.phase

    @property
    def model(self) -> str:
        return self._driver.state.setup.model.name

    @property
    def entries(self) -> list[Entry]:
        return list(self._driver.conversation.entries)

    @property
    def session_id(self) -> str:
        return self._driver.store.session_id

    async def run(
        self, text: str, *, images: Iterable[ImageSource] = (), wait_for_approval: bool = False
    ) -> Result[Output]:
        """Run until the agent is idle. Raises `RunError` if the run ends in an error."""
        return await self._run(as_prompt(text, images), wait_for_approval)

    def run_sync(
        self, text: str, *, images: Iterable[ImageSource] = (), wait_for_approval: bool = False
    ) -> Result[Output]:
        """`run`, for code that is not async."""
        return self._block_on(partial(self.run, text, images=images), wait_for_approval)

    async def resume(
        self, approvals: Mapping[str, bool] | None = None, *, wait_for_approval: bool = False
    ) -> Result[Output]:
        """Go on with a session that was paused, stopped or cut short, in any process."""
        return await self._run(as_resume(approvals), wait_for_approval)

    def resume_sync(
        self, approvals: Mapping[str, bool] | None = None, *, wait_for_approval: bool = False
    ) -> Result[Output]:
        """`resume`, for code that is not async."""
        return self._block_on(partial(self.resume, approvals), wait_for_approval)

    def stream(self, text: str, *, images: Iterable[ImageSource] = ()) -> _runs.EventStream[Output]:
        """A run as its events, failures among them. It waits at approvals; leaving it stops it."""
        job = Job(ResultBuilder(self._driver.state.setup.output_tool), read=True)
        return _runs.EventStream(self._driver, as_prompt(text, images), job)

    async def compact(self, instructions: str | None = None) -> Compaction | CompactionSkipped:
        """Summarise the older part of the context now. Returns the event that says how it went."""
        job = Job()
        command = inputs.Compact(as_optional_text(instructions, "instructions"))
        await _runs.complete(self._driver, command, job)
        assert job.compaction is not None
        return job.compaction

    async def side_ask(self, text: str) -> str:
        """An answer from the context, with no tools. Nothing is recorded, and a run goes on."""
        return (await _side_ask.side_ask(self, text)).text

    async def wait(self) -> None:
        """Wait until the agent is idle. Raises a remote store's failure to write."""
        await self._driver.settle()
        self._driver.raise_failure()

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Have `subscriber(session_id, event)` called with each event. Returns the way to stop."""
        check_subscriber(subscriber)
        return self._driver.subscribe(subscriber)

    def steer(self, text: str) -> None:
        """Add a message at the next turn's start. If idle, start a run with it."""
        self._driver.command(inputs.Steer(as_text(text)))

    def follow_up(self, text: str) -> None:
        """Add a message when the run would otherwise end. If idle, start a run with it."""
        self._driver.command(inputs.FollowUp(as_text(text)))

    def notify(self, text: str) -> None:
        """Tell the model something, without causing a turn."""
        self._driver.command(inputs.Notify(as_text(text)))

    def stop(self, after_turn: bool = False) -> None:
        self._driver.answer(inputs.Stop(after_turn))

    def pause(self) -> None:
        """End the run as soon as only approvals stand in its way."""
        self._driver.answer(inputs.Pause())

    def approve(self, call_id: str) -> None:
        self._driver.command(inputs.Approve(call_id))

    def deny(self, call_id: str, reason: str = "") -> None:
        self._driver.command(inputs.Deny(call_id, as_text(reason or "", "reason")))

    def set_model(self, model: str) -> None:
        info = self._driver.adapters.models.describe(model)
        evolve(self._driver.state.setup, model=info)  # Refuses an unknown price under a cap.
        self._driver.command(inputs.SetModel(info))

    def set_effort(self, effort: str | None) -> None:
        self._driver.command(inputs.SetEffort(as_optional_text(effort, "effort")))

    def set_tools(self, tools: Iterable[ToolLike]) -> None:
        self._driver.command(inputs.SetTools(self._driver.adapters.add_toolset(tools)))

    def as_tool(self, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool:  # type: ignore[misc]
        """This agent as a tool that takes a `task`, with a fresh conversation for each call."""

        async def delegate(task: str, context: ToolContext[Any]) -> ToolOutput:
            return await _subagent.delegate(self, task, context)

        made = to_tool(tool(delegate, **{**options, "name": name, "description": description}))
        return evolve(made, unpriced_model=_subagent.unpriced_model(self))

    async def aclose(self) -> None:
        """Stop, and close the connections that this agent opened. It stays usable."""
        self.stop()
        try:
            await self.wait()
        finally:
            await self._driver.adapters.models.aclose()

    async def __aenter__(self) -> Self:
        await self._driver.load()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _run(self, command: inputs.Command, wait_for_approval: bool) -> Result[Output]:
        job = Job(ResultBuilder(self._driver.state.setup.output_tool), pauses=not wait_for_approval)
        await _runs.complete(self._driver, command, job)
        return job.tally.result(job.usage, self._driver.adapters.read_output)

    def _block_on(
        self, verb: Callable[..., Awaitable[Result[Output]]], wait_for_approval: bool
    ) -> Result[Output]:
        async def run() -> Result[Output]:
            try:
                return await verb(wait_for_approval=wait_for_approval)
            finally:
                if self._driver.on_this_loop:
                    await self._driver.leave_loop()

        if not running_loop():
            return _loops.run_blocking(run())
        if self._driver.on_this_loop and not self._driver.settled:
            raise RefusedError("the agent is busy on the loop that run_sync would block: await run")
        return _loops.run_in_thread(run(), interrupt=self.stop)

    def _copy(
        self, entries: Iterable[Entry] = (), tools: Iterable[ToolLike] | None = None, **changes: Any
    ) -> "Agent[Any]":
        """An agent like this one, over a session of its own in memory."""
        driver = self._driver
        adapters = evolve(driver.adapters, toolsets={}, **changes)
        tools = driver.adapters.tools if tools is None else tools
        setup = adapters.setup(self.model, tools, driver.state.setup.effort)
        twin: Agent[Any] = Agent.__new__(Agent)
        twin._driver = Driver(adapters, setup, MemoryStore(list(entries)))
        twin._plugins = self._plugins
        for plugin in self._plugins:
            plugin(twin._driver)
        return twin

    def _plug_in(self, plugin: _Plugin) -> Callable[[], None]:
        """Apply `plugin` to this agent's driver, and to those of the copies made from now on."""
        unplug = plugin(self._driver)
        self._plugins += (plugin,)

        def remove() -> None:
            self._plugins = tuple(each for each in self._plugins if each is not plugin)
            unplug()

        return remove


def _store_for(session: FilePath | SessionStore | None) -> SessionStore:
    if session is None:
        return MemoryStore()
    if isinstance(session, str | os.PathLike):
        return FileStore(session)
    if not all(hasattr(session, name) for name in ("load", "lock", "append", "unlock", "remote")):
        raise ConfigError(f"session= takes a path or a SessionStore, not {type(session).__name__}")
    return session
