"""The agent that a worker serves, with the settings that a session's clients have changed.

A session's `choices` are JSON with any of the keys `model`, `effort`, `system` and `tools`. Its
workflow keeps them and sends them along, so that every worker comes to the same setup.
"""

import functools
import json
from collections.abc import Sequence

from attrs import evolve

from rho_fsm.core import Setup, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError
from rho_fsm.formats.records import labels_in
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._wire import Json
from rho_fsm.rules.binding import as_labels
from rho_fsm.runtime import Result
from rho_fsm.runtime._side_ask import side_ask_about
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.tools import Tool

_LABELLED_KEPT = 1_000


class Served:
    def __init__(self, adapters: Adapters, setup: Setup) -> None:
        self.adapters, self.setup = adapters, setup
        self._labelled = functools.lru_cache(_LABELLED_KEPT)(self._with_labels)
        self.toolset = self.setup.toolset.version
        self._tools = {tool.name: tool for tool in self.adapters.own_tools(self.toolset)}

    def labels_of(self, log: Sequence[Entry], given: Json, to_write: bool) -> Json:
        """A session's labels. The agent's own values would make all customers one."""
        if not (names := self.setup.labels) and not given:
            return {}
        labels = labels_in(log) | as_labels(given)
        if to_write and (missing := [name for name in names if name not in labels]):
            raise ConfigError(
                f"this session needs the label {missing[0]!r}: pass labels={{{missing[0]!r}: ...}} "
                f"to connect, or --label {missing[0]}=VALUE"
            )
        return names | labels

    def labelled(self, labels: Json) -> "Served":
        return self._labelled(_wire.encode(labels)) if labels else self

    def _with_labels(self, encoded: str) -> "Served":
        labels = json.loads(encoded)
        return Served(self.adapters.labelled(labels), evolve(self.setup, labels=labels))

    def setup_for(self, choices: Json) -> Setup:
        if not choices:
            return self.setup
        model = choices.get("model", self.setup.model.name)
        effort = choices.get("effort", self.setup.effort)
        return evolve(self.adapters, offers={}).setup(model, *self._offer(choices), effort)

    def offering(self, choices: Json) -> tuple[Adapters, int]:
        """Adapters for a model call, and the version under which they have the chosen tools."""
        if not choices.keys() & {"system", "tools"}:
            return self.adapters, self.toolset
        adapters = evolve(self.adapters, offers={})
        return adapters, adapters.add_toolset(*self._offer(choices)).version

    def command_for(self, choices: Json, change: Json) -> inputs.Command:
        """The command that makes one change. Raises `ConfigError` if it cannot be made."""
        for name in change.get("tools", ()):
            if name not in self._tools:
                known = ", ".join(self._tools) or "none"
                raise ConfigError(f"the workers have no tool {name!r}. Their tools are: {known}.")
        setup = self.setup_for(choices | change)
        if "model" in change:
            return inputs.SetModel(setup.model)
        if "effort" in change:
            return inputs.SetEffort(setup.effort)
        return inputs.SetTools(setup.toolset)

    async def side_run(self, choices: Json, log: Sequence[Entry], question: str) -> Result[None]:
        setup, system = self.setup_for(choices), self._offer(choices)[1]
        return await side_ask_about(log, self.adapters, setup, system, question)

    def _offer(self, choices: Json) -> tuple[list[Tool], str | None]:
        """The chosen tools and system prompt. Tools that the workers no longer have are
        left out.
        """
        names = choices.get("tools", self._tools)
        tools = [self._tools[name] for name in names if name in self._tools]
        return tools, choices.get("system", self.adapters.offers[self.toolset].system)
