"""Streams of events for a user's agent, from an ordeal of a copy that has none of the user's code.

The real driver runs the copy, so that its sub-agents' events are the real ones too.
"""

import asyncio
import contextvars
import random
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from attrs import evolve

from rho_fsm.base import times
from rho_fsm.errors import ToolError, UnknownOutcomeError
from rho_fsm.events import Event
from rho_fsm.messages import ToolOutput
from rho_fsm.model import Provider
from rho_fsm.rules.rule import FINAL_RESULT, Function, Rule
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing._members import Member
from rho_fsm.testing._ordeal import Ordeal, Trial
from rho_fsm.testing._streams import BEGINS_AT
from rho_fsm.tools import Tool, ToolContext

_DEEPEST = 4  # An agent may be its own sub-agent.


def stream_of(agent: Agent[Any], max_runs: int, ordeal: Ordeal, luck: Sequence[int]) -> list[Event]:
    """`luck`, repeated as needed, decides what each tool and each condition does."""
    stand_ins = _StandIns(luck)

    def make_agent(provider: Provider) -> Agent[Any]:
        session = MemoryStore()
        session.session_id = "00000000-0000-4000-8000-000000000000"
        output = agent.settings["output"]
        return stand_ins.agent(Member(agent._driver), provider, session=session, output=output)

    def play() -> list[Event]:
        times.CLOCK.set(lambda: BEGINS_AT)
        return Trial(ordeal, make_agent, None, "Hello", max_runs).play().events

    # A retry's jitter comes from `random`, whose state Hypothesis wants no strategy to change.
    state = random.getstate()
    try:
        return contextvars.copy_context().run(play)
    finally:
        random.setstate(state)


class _StandIns:
    def __init__(self, luck: Sequence[int]) -> None:
        self._luck = cycle(luck or [0])

    def agent(self, member: Member, provider: Provider, **settings: Any) -> Agent[Any]:
        adapters = member.driver.adapters
        tools = [tool for tool in member.tools.values() if tool.name != FINAL_RESULT]
        agent: Agent[Any] = Agent(
            member.driver.state.setup.model.name,
            provider=provider,
            tools=[self._tool(member, tool, provider) for tool in tools],
            policy=evolve(adapters.policy, max_cost=None, retry_base=0),
            rules=list(map(self._rule, adapters.rules)),
            labels=adapters.labels,
            **settings,
        )
        return agent

    def _tool(self, owner: Member, tool: Tool, provider: Provider) -> Tool:
        tool = evolve(tool, approval_check=tool.approval_check and self._needs_approval)
        child = owner.at((*owner.via, tool.name))
        if not (isinstance(tool, AgentTool) and child and len(child.via) <= _DEEPEST):
            return evolve(tool, invoke=self._invoke, returns=Any)
        made = self.agent(child, provider).as_tool(tool.name, "Helps.", nested=tool.nested)
        assert isinstance(made, AgentTool)
        return evolve(tool, invoke=made.invoke, child=made.child, changes_results=False)

    async def _invoke(self, arguments: dict[str, Any], context: ToolContext[Any]) -> ToolOutput:
        luck = next(self._luck)
        for _ in range(luck % 3):
            context.update("working")
            await asyncio.sleep(0.2)
        if luck >= 9:
            raise (UnknownOutcomeError if luck == 11 else ToolError)("It failed.")
        return ToolOutput("It worked.")

    async def _needs_approval(self, *call_and_context: object) -> bool:
        return next(self._luck) % 2 == 1

    def _rule(self, rule: Rule) -> Rule:
        """One session needs no ledger."""
        return evolve(
            rule,
            scope="session" if rule.scope == "shared" else rule.scope,
            condition=self._function(rule.condition, True, False),
            amount_by=self._function(rule.amount_by, 1, 1),
            limit_by=self._function(rule.limit_by, 10**6, 0),
        )

    def _function(self, function: Function | None, usual: Any, rare: Any) -> Function | None:
        """It still needs its facts, and then gives one answer for the whole stream."""
        if function is None:
            return None
        answer = rare if next(self._luck) % 4 == 3 else usual
        return evolve(function, run=lambda **values: answer, quick=True)
