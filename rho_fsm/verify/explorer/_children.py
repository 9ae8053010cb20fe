"""The sub-agents that the explored agent's tools run, joined to it as the drivers join them."""

from collections.abc import Sequence
from typing import Annotated

from attrs import evolve
from msgspec import Struct

from rho_fsm import core
from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core import Setup, Toolset, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.formats import pi
from rho_fsm.messages import ToolCall
from rho_fsm.policy import Policy
from rho_fsm.verify.explorer._companion import ERROR, RESULT, Companion
from rho_fsm.verify.explorer._scenario import Scenario


class Child(Struct, frozen=True):
    host: str  # The id of the call that runs it.
    effect: Annotated[int, NOT_IN_KEY]  # That call's `RunTool`, which `host` stands for.
    agent: Companion

    @classmethod
    def run_by(
        cls, effect: effects.RunTool, scenario: Scenario, parents_log: Sequence[Entry], now: int
    ) -> "Child":
        host, tool = effect.call.id, scenario.tool(effect.call.name)
        toolset = Toolset(tuple(dict.fromkeys(each.info for each in tool.child)))
        setup = Setup(scenario.model("child"), Policy(), toolset, gate="parent")
        first = len(core.child_call_ids(parents_log, host))  # No id is used twice in a tree.
        calls = [
            ToolCall(f"child{number}", each.info.name, each.arguments[0])
            for number, each in enumerate(tool.child, first)
        ]
        given = [evolve(d, call_id=d.call_id.removeprefix(f"{host}/")) for d in effect.given]
        log = core.child_log(parents_log, host) if given else ()
        command = inputs.Resume(tuple(given)) if given else inputs.Prompt("task")
        agent = Companion.of(setup, calls, tool.info.nested, log)
        return cls(host, effect.id, agent.after(command, now))

    @property
    def message(self) -> inputs.Outcome | None:
        """What it tells its parent next, if it has anything to tell."""
        agent = self.agent
        match agent.outbox[:1]:
            case (effects.Reserve(ticket, call, request),):
                return inputs.ChildAsks(self.effect, call, replace(request, ticket=ticket))
            case (effects.Settle(_, call, via, result),):
                return inputs.ChildEnded(self.effect, call, via, result)
        if agent.monitor.busy:
            return None
        if agent.reason == "paused":
            lines = tuple(map(pi.write_entry, agent.monitor.log[agent.known :]))
            return inputs.ToolSuspended(self.effect, lines, tuple(core.pending_calls(agent.state)))
        if agent.reason == "done":
            return inputs.ToolFinished(self.effect, RESULT)
        return inputs.ToolFinished(self.effect, ERROR, outcome="unknown", cause="raised")

    def after(self, input: inputs.Input, now: int) -> "Child":
        return replace(self, agent=self.agent.after(input, now))

    def hears(self, effect: effects.Effect, stopping: bool, now: int) -> "Child":
        """The child once its parent has started this effect."""
        if isinstance(effect, effects.StopTools):
            return self.after(inputs.Stop(), now)
        if isinstance(effect, effects.AnswerChild) and effect.host == self.effect:
            unavailable = "the run ended first" if stopping else effect.unavailable
            again = effect.again and not stopping
            answer = inputs.Reserved(effect.ticket, effect.objections, unavailable, again)
            return self.after(answer, now)
        return self
