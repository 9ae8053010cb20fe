"""The synchronous part of `Agent`: its properties, and the commands that need no waiting."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from attrs import evolve

from rho_fsm import core
from rho_fsm.answers import PendingCall
from rho_fsm.base import times
from rho_fsm.core import Setup, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.messages import ToolCall
from rho_fsm.rules.views import RuleState
from rho_fsm.runtime._commands import Commands
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime._instrument import Instrument
from rho_fsm.runtime._runs import Runs
from rho_fsm.runtime.driving import arguments as given
from rho_fsm.runtime.driving.adapters import Adapters, ToolLike, tools_in_tree
from rho_fsm.runtime.driving.copies import copy_call, copy_entry
from rho_fsm.runtime.driving.subscribers import Subscriber
from rho_fsm.sessions import SessionStore
from rho_fsm.tools import Tool

if TYPE_CHECKING:
    from rho_fsm.ledger import Ledger


class Controls(Commands[None]):
    """These may be used from subscribers, tools, other threads and signal handlers. They raise
    `RefusedError` for what cannot be done now.
    """

    _driver: Driver
    _runs: Runs
    _is_hosted = False

    @property
    def phase(self) -> str:
        return self._driver.state.phase

    @property
    def model(self) -> str:
        return self._driver.state.setup.model.name

    @property
    def entries(self) -> list[Entry]:
        return list(map(copy_entry, list(self._driver.log)))

    @property
    def session_id(self) -> str:
        return self._driver.session_id

    @property
    def store(self) -> SessionStore:
        """Where the session is kept. An idle agent can be given another, such as a wrapper."""
        return self._driver.handle.store

    @store.setter
    def store(self, store: SessionStore) -> None:
        if self._is_hosted or not self._driver.settled:
            raise RefusedError("the agent is busy: wait for it before you change its store")
        self._driver.handle.store = store

    @contextmanager
    def hosted(self, store: SessionStore) -> Iterator[None]:
        """Lend the idle agent to one host, which wraps its session in `store` for the block.

        Meanwhile nobody else can host the agent, configure it or give it another session.
        """
        handle = self._driver.handle
        if self._is_hosted or not self._driver.settled:
            raise RefusedError("the agent is busy")
        own, handle.store, self._is_hosted = handle.store, store, True
        try:
            yield
        finally:
            handle.store, self._is_hosted = own, False

    @property
    def ledger(self) -> "Ledger | None":
        return self._driver.adapters.sharing.ledger

    @property
    def setup(self) -> Setup:
        """What the core knows of the agent: its models, policy, tools' options and rules."""
        return self._driver.state.setup

    @property
    def tools(self) -> list[Tool]:
        """The tools as last set, without the one for the typed result."""
        return self._driver.adapters.own_tools(self._driver.stepper.toolset.version)

    @property
    def ruled_tools(self) -> list[Tool]:
        """Every tool whose calls the rules judge: with the typed result's and sub-agents' tools."""
        offer = self._driver.adapters.offers[self._driver.stepper.toolset.version]
        return tools_in_tree(offer.tools.values())

    @property
    def adapters(self) -> Adapters:
        """The providers, tools and hooks, for a driver that runs this agent elsewhere."""
        return self._driver.adapters

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that wait for an approval or for a result."""
        return list(map(copy_call, core.pending_calls(self._loaded_state("pending"), times.now())))

    @property
    def unresolved(self) -> list[ToolCall]:
        """The calls of unknown outcome, with those of sub-agents."""
        return list(map(copy_call, core.unresolved_calls(self._loaded_state("unresolved"))))

    @property
    def rule_states(self) -> dict[str, list[RuleState]]:
        """The current states of each rule's machines, by rule name."""
        return core.rule_states(self._loaded_state("rule_states"), times.now())

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Call `subscriber(session_id, event)` for each event. Returns an unsubscribe function."""
        return self._driver.subscribers.add(subscriber)

    def instrument(self, instrument: Instrument) -> Callable[[], None]:
        """Show each step and effect to `instrument`. Returns a function that removes it."""
        if not isinstance(instrument, Instrument):
            raise ConfigError(f"expected an Instrument, not {type(instrument).__name__}")

        def remove() -> None:
            driver = self._driver
            driver.instruments = tuple(
                each for each in driver.instruments if each is not instrument
            )

        self._driver.instruments += (instrument,)
        return remove

    def _give(self, command: inputs.Command) -> None:
        if isinstance(command, inputs.Steer | inputs.FollowUp):
            self._runs.send(command)
        elif isinstance(command, inputs.Stop | inputs.Pause):
            self._driver.interrupt(command)
        else:
            self._driver.command(command)

    def set_model(self, model: str) -> None:
        adapters = self._driver.adapters
        info = adapters.models.describe(model)
        adapters.check_hosted(adapters.offers[self._driver.stepper.toolset.version].tools, info)
        # Building the setup raises an error if there is a cost cap and the price is unknown.
        evolve(self._driver.state.setup, model=info)
        self._driver.command(inputs.SetModel(info))

    def set_effort(self, effort: str | None) -> None:
        self._driver.command(inputs.SetEffort(given.as_optional_text(effort, "effort")))

    def set_tools(self, tools: Iterable[ToolLike]) -> None:
        """Change the tools, starting with the next turn. The rules still apply."""
        adapters = self._driver.adapters
        system = adapters.offers[self._driver.stepper.toolset.version].system
        toolset = adapters.add_toolset(tools, system, self.setup.model)
        self._driver.command(inputs.SetTools(toolset))

    def set_system(self, text: str | None) -> None:
        """Change the system prompt, from the next turn."""
        system = given.as_optional_text(text, "system")
        self._driver.command(inputs.SetTools(self._driver.adapters.add_toolset(self.tools, system)))

    def _loaded_state(self, what: str) -> core.State:
        if not self._driver.loaded:
            raise RefusedError(
                f"the session has not been read yet, so `{what}` is not known: "
                "use `async with agent:`, or `await agent.load()` first"
            )
        return self._driver.state
