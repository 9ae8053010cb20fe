"""The core, for a host that has its own loop, storage and model client."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rho_fsm import core
from rho_fsm.base import times
from rho_fsm.core import ModelInfo, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError
from rho_fsm.model import Request
from rho_fsm.policy import Policy
from rho_fsm.rules.binding import as_labels, as_rules, check_rules
from rho_fsm.rules.rule import Label, Rule
from rho_fsm.runtime.driving import judging, model_request, tool_call
from rho_fsm.runtime.driving.adapters import Adapters, AgentTool, ToolLike
from rho_fsm.runtime.driving.arguments import as_optional_text
from rho_fsm.runtime.driving.models import Models
from rho_fsm.runtime.driving.screening import check_edits
from rho_fsm.stepper import Screen, Stepper
from rho_fsm.tools import Tool

__all__ = ["Embedded"]


class Embedded:
    """An agent's functions and rules as a `Setup`. It holds no state, so sessions may share it."""

    def __init__(
        self,
        model: str | ModelInfo,
        *,
        tools: Iterable[ToolLike] = (),
        rules: Iterable[Rule] = (),
        system: str | None = None,
        policy: Policy = Policy(),  # noqa: B008 - it is frozen
        deps: Any = None,
        labels: Mapping[str, Label] | None = None,
    ) -> None:
        self._adapters = adapters = Adapters(
            models=Models(None, None),
            policy=policy,
            deps=deps,
            rules=as_rules(rules),
            labels=as_labels(labels),
        )
        if policy.fallback_model or policy.compaction_model:
            raise ConfigError("an embedded agent has one model: let your model function choose")
        toolset = adapters.add_toolset(tools, as_optional_text(system, "system"))
        self._offer = adapters.offers[toolset.version]
        if any(isinstance(tool, AgentTool) for tool in self.ruled_tools):
            raise ConfigError("a sub-agent runs beside its parent, so its parent must be an Agent")
        check_rules(adapters.rules, self.ruled_tools, may_lack_tools=False)
        info = ModelInfo(model, model) if isinstance(model, str) else model
        self.setup = core.Setup(info, policy, toolset, rules=adapters.rules, labels=adapters.labels)

    @property
    def ruled_tools(self) -> list[Tool]:
        return list(self._offer.tools.values())

    def open(self, session_id: str, entries: Sequence[Entry]) -> Stepper:
        """A stepper that knows all that the stored `entries` say. It pauses at an approval."""
        state = core.step(core.State(self.setup), self.load(session_id, entries)).state
        return Stepper(state, times.now, always_pauses=True)

    def load(self, session_id: str, entries: Sequence[Entry]) -> inputs.Load:
        """What `Stepper.opened` takes."""
        return inputs.Load(self._adapters.outline_of(entries, self.setup), session_id)

    def screen(self, stepper: Stepper, action: Screen) -> None:
        """Validate an approver's edited arguments, and report to the stepper."""
        try:
            check_edits(self._offer.tools, action.edited)
        except Exception as error:
            return stepper.reject(error)
        stepper.screened(action.command)

    def request(
        self, effect: effects.CallModel | effects.Summarize, entries: Sequence[Entry]
    ) -> Request:
        if isinstance(effect, effects.Summarize):
            return core.build_summary_request(entries, effect)
        messages = core.build_messages(entries, effect.model, effect.prompt_hash, effect.without)
        return model_request.request_with(self._adapters, effect, messages, session_id="", cache={})

    async def answer(
        self, effect: effects.Effect, session_id: str, entries: Sequence[Entry]
    ) -> inputs.Outcome:
        """Check a call, run the rules' functions, or run a tool, exactly as `Agent` would."""
        if isinstance(effect, effects.Evaluate):
            return await judging.evaluate(self._adapters, effect)
        if not isinstance(effect, effects.CheckCall | effects.RunTool):
            raise ConfigError(f"{type(effect).__name__} is an effect for the host to carry out")
        context = self._adapters.context(session_id, entries, effect.call.id)
        if isinstance(effect, effects.CheckCall):
            return await tool_call.check_call(self._adapters, effect, context)
        return await tool_call.run_tool(self._adapters, effect, context)

    def answer_sync(
        self, effect: effects.Effect, session_id: str, entries: Sequence[Entry]
    ) -> inputs.Outcome:
        return asyncio.run(self.answer(effect, session_id, entries))
