"""`Agent`: the core, a driver and the adapters behind one object."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from rho_fsm.base import loops
from rho_fsm.core import inputs
from rho_fsm.core.inputs import OnPending
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.formats.attachments import FileSource
from rho_fsm.messages import ImageSource
from rho_fsm.model import Provider
from rho_fsm.policy import Policy, Price
from rho_fsm.rules.binding import as_labels, as_rules, check_rules
from rho_fsm.rules.rule import Label, Rule
from rho_fsm.runtime import _side_ask, _subagent
from rho_fsm.runtime._controls import Controls
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime._journal import Journal
from rho_fsm.runtime._runs import Runs
from rho_fsm.runtime._settings import FilePath, Settings, store_for
from rho_fsm.runtime._verbs import Verbs
from rho_fsm.runtime.driving import hooks
from rho_fsm.runtime.driving.adapters import Adapters, ToolLike, tools_in_tree
from rho_fsm.runtime.driving.arguments import (
    Answer,
    as_optional_text,
    as_prompt,
    as_resume,
    as_text,
)
from rho_fsm.runtime.driving.hooks import Hook
from rho_fsm.runtime.driving.models import Models
from rho_fsm.runtime.driving.result import Output, OutputType, Result
from rho_fsm.sessions import SessionStore
from rho_fsm.tools import Tool, ToolOptions

if TYPE_CHECKING:
    from rho_fsm.ledger._ledger import Ledger, Source


class Agent(Controls, Verbs[Output]):
    """One conversation with a model.

    Its non-async control methods, such as `steer` and `stop`, may be called from subscribers,
    tools, other threads and signal handlers. They raise `RefusedError` for what cannot be done now.
    """

    @overload
    def __init__(
        self: "Agent[None]", model: str, *, output: None = None, **settings: Unpack[Settings]
    ) -> None: ...
    @overload
    def __init__(
        self, model: str, *, output: type[Output], **settings: Unpack[Settings]
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[Any]", model: str, *, output: object, **settings: Unpack[Settings]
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
        before_tool_call: hooks.BeforeToolCall | None = None,
        after_tool_call: hooks.AfterToolCall | None = None,
        transform_context: hooks.TransformContext | None = None,
        keep_details: hooks.KeepDetails | None = None,
        journal: FilePath | None = None,
        rules: Iterable[Rule] = (),
        check_input: hooks.CheckInput | None = None,
        summarize: hooks.Summarize | None = None,
        labels: Mapping[str, Label] | None = None,
        ledger: "Ledger | Source | None" = None,
    ) -> None:
        adapters = Adapters(
            models=Models(provider, prices),
            policy=policy,
            deps=deps,
            rules=as_rules(rules),
            before_tool_call=Hook.optional("before_tool_call", before_tool_call, 1),
            after_tool_call=Hook.optional("after_tool_call", after_tool_call, 2),
            transform_context=Hook.optional("transform_context", transform_context, 1),
            summarize=Hook.optional("summarize", summarize, 1),
            keep_details=keep_details,
            check_input=check_input,
            output=OutputType.of(output),
            labels=as_labels(labels),
        )
        own_rules, own_labels = adapters.rules, adapters.labels
        if isinstance(tools, Iterable):
            adapters.use_ledger(ledger, tools := list(tools))
        system, effort = as_optional_text(system, "system"), as_optional_text(effort, "effort")
        setup = adapters.setup(model, tools, system, effort)
        offered = adapters.offers[setup.toolset.version].tools.values()
        check_rules(adapters.rules, tools_in_tree(offered), may_lack_tools=False)
        store = store_for(session)
        self._driver = Driver(adapters, setup, store)
        self._runs = Runs(self._driver)
        self._given = Settings(
            provider=provider,
            prices=prices,
            before_tool_call=before_tool_call,
            after_tool_call=after_tool_call,
            transform_context=transform_context,
            keep_details=keep_details,
            check_input=check_input,
            summarize=summarize,
            journal=journal,
            rules=own_rules,
            labels=own_labels,
            ledger=None if ledger is None else adapters.sharing.ledger,
        )
        self._output, self._is_a_tool = output, False
        if not (store.remote and loops.running_loop()):
            self._driver.load_now()
        if self.ledger and getattr(store, "lost_its_id", False) and self._driver.state.outline.open:
            raise ConfigError(
                "these entries have open calls, which the ledger knows by their session's id: pass "
                "MemoryStore(entries, session_id=...), or use sessions.fork for a new session"
            )
        if journal is not None:
            self.instrument(Journal(journal))

    def __repr__(self) -> str:
        return f"<Agent {self.model} {self.phase}>"

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that would make this agent as it is now, with its session."""
        driver, adapters = self._driver, self._driver.adapters
        return {
            **self._given,
            "tools": self.tools,
            "system": adapters.offers[driver.stepper.toolset.version].system,
            "session": driver.handle.store,
            "policy": adapters.policy,
            "deps": adapters.deps,
            "effort": self.setup.effort,
            "output": self._output,
            "labels": dict(self._given["labels"] or {}),
        }

    def configure(self, model: str | None = None, **changes: Unpack[Settings]) -> None:
        """Change any of the constructor's settings, such as the session, while the agent is idle.

        The agent keeps its subscribers and instruments. If a setting is invalid, nothing changes.
        """
        old = self._driver
        if self._is_hosted or not old.settled:
            raise RefusedError("the agent is busy: configure it while it is idle")
        if self._is_a_tool:
            raise RefusedError("a tool would keep the old settings: configure it before as_tool")
        new = Agent(self.model if model is None else model, **{**self.settings, **changes})
        self._output = new._output
        new._driver.subscribers = old.subscribers
        new._driver.instruments += tuple(i for i in old.instruments if not isinstance(i, Journal))
        self._driver, self._runs, self._given = new._driver, new._runs, new._given

    def run_sync(
        self,
        text: str,
        *,
        images: Iterable[ImageSource] = (),
        wait_for_approval: bool = False,
        files: Iterable[FileSource] = (),
        on_pending: OnPending = None,
    ) -> Result[Output]:
        """`run`, for code that is not async."""
        return self._run_blocking(as_prompt(text, images, files, on_pending), wait_for_approval)

    def resume_sync(
        self, approvals: Mapping[str, Answer] | None = None, *, wait_for_approval: bool = False
    ) -> Result[Output]:
        """`resume`, for code that is not async."""
        return self._run_blocking(as_resume(approvals), wait_for_approval)

    async def side_run(self, text: str) -> Result[None]:
        """Like `side_ask`, but returns a full `Result`, including the usage."""
        return await _side_ask.side_ask(self._driver, as_text(text))

    async def load(self) -> None:
        """Read the session again, unless a run is under way."""
        await self._driver.load(again=True)

    def fill_ledger(self) -> int:
        """Give the ledger this session's calls that it lacks. Returns how many it added."""
        if (ledger_log := self._driver.adapters.ledger_log) is None:
            raise ConfigError("this agent has no ledger to fill: pass ledger=")
        if self._is_hosted or not self._driver.settled:
            raise RefusedError("the agent is busy: fill its ledger while it is idle")
        self.store.lock()
        try:
            return ledger_log.fill(self.store, self.store.load())
        finally:
            self.store.unlock()

    async def wait(self) -> None:
        """Wait until the agent is idle. Raises a remote store's failure to write."""
        await self._runs.wait()

    def as_tool(  # type: ignore[misc]
        self, name: str, description: str, *, nested: bool = False, **options: Unpack[ToolOptions]
    ) -> Tool:
        """This agent as a tool that takes a `task`, with a fresh conversation for each call.

        With `nested`, its events and its pending calls become part of the parent's run.
        """
        named = cast(ToolOptions, {**options, "name": name, "description": description})
        self._is_a_tool = True
        return _subagent.as_tool(self._driver, nested, named)

    async def aclose(self) -> None:
        """Stop the run, and close the connections that the agent opened. The agent stays usable."""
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

    @property
    def _runner(self) -> Runs:
        return self._runs

    @property
    def _output_type(self) -> OutputType | None:
        return self._driver.adapters.output

    def _run_blocking(self, command: inputs.Command, wait_for_approval: bool) -> Result[Output]:
        async def run() -> Result[Output]:
            try:
                return await self._run(command, wait_for_approval)
            finally:
                if self._driver.on_this_loop:
                    await self._driver.leave_loop()

        if not loops.running_loop():
            return loops.run_blocking(run())
        if self._driver.on_this_loop and not self._driver.settled:
            raise RefusedError("the agent is busy on the loop that run_sync would block: await run")
        return loops.run_in_thread(run(), interrupt=self.stop)
