"""The model of an ordeal. It follows a script or makes up calls, and injects the faults."""

import asyncio
import difflib
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError
from rho_fsm.messages import ToolCall
from rho_fsm.model import Delta, ProviderError, Reply, Request, ToolSpec
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._arguments import Supplied, arguments_for, names_in
from rho_fsm.testing._scripted import Line, ScriptedProvider
from rho_fsm.tools import Tool

Fault: TypeAlias = Literal["cut", "stall", "rate_limit", "overflow", "quota", "fatal"]
# A number that selects the tool, and numbers that select its arguments' values.
PlannedCall: TypeAlias = tuple[int, Sequence[int]]

_RESULT_TOOL = "final_result"


class UnreliableModel:
    """A provider that fails as planned. One instance serves all the processes of an ordeal.

    Each request uses up one planned fault, but only a successful one uses up a line of the script.
    After the script, every request gets `last_line`.
    """

    def __init__(self, script: Sequence[Line], faults: Sequence[tuple[Fault, int] | None]) -> None:
        self.requests: list[Request] = []
        self.lines = deque(script)
        self.last_line: Line = "Done."
        self._faults = deque(faults)

    async def stream(self, request: Request) -> AsyncIterator[Delta | Reply]:
        self.requests.append(request)
        fault, after = (self._faults.popleft() if self._faults else None) or (None, 0)
        scripted = bool(self.lines and request.session_id)  # A summary request has no session.
        line = self.lines[0] if scripted else self.last_line
        async for item in ScriptedProvider([line]).stream(request):
            if fault and (after == 0 or isinstance(item, Reply)):
                await _inject(fault)
            # Sub-agents that share this model may both have used the final line, so check that one
            # is left.
            if isinstance(item, Reply) and scripted and self.lines:
                self.lines.popleft()
            after -= 1
            yield item
            await asyncio.sleep(0.01)


async def _inject(fault: Fault) -> None:
    if fault == "stall":
        await asyncio.Event().wait()
    if fault == "rate_limit":
        raise ProviderError("too many requests", "transient", retry_after=7)
    raise ProviderError(f"injected: {fault}", "transient" if fault in ("cut", "stall") else fault)


class CallGenerator:
    """Turns planned calls into calls to the tools that `agent` has at the time of each request."""

    agent: Agent[Any]  # The agent of the current process.

    def __init__(self, values: Supplied) -> None:
        self.values = {name: plain(list(each)) for name, each in values.items()}

    def line(self, batch: Sequence[PlannedCall]) -> Line:
        """Return a script line that makes these calls, or answers in text if there are none."""

        def answer(request: Request) -> list[ToolCall] | str:
            specs = self._choices(request)
            calls = [self._call(specs[at % len(specs)], each) for at, each in batch if specs]
            return calls or "Done."

        return answer

    def last_line(self, request: Request) -> ToolCall | str:
        wanted = next((spec for spec in request.tools if spec.name == _RESULT_TOOL), None)
        return self._call(wanted, [0]) if wanted else "Done."

    def check(self) -> None:
        """Raise if a test could pass only because a tool never gets valid arguments."""
        tools = self._tools()
        names = {name for tool in tools for name in names_in(tool.spec.parameters)}
        for name in sorted(self.values.keys() - names):
            nearest = difflib.get_close_matches(name, names, n=1)
            hint = f": the nearest is {nearest[0]!r}" if nearest else ""
            raise ConfigError(f"arguments= names {name!r}, which no tool takes{hint}")
        for tool in tools:
            tries = [[0], [1], [2], [0, 1], [1, 0]]
            problems = (problem_with(tool, self._call(tool.spec, each).arguments) for each in tries)
            first = next(problems)
            if first and all(problems) and not any(name in first for name in self.values):
                raise ConfigError(
                    f"the tool {tool.name!r} refuses the arguments made from its schema ({first}): "
                    "supply values with ordeals(arguments={name: strategy})"
                )

    def _choices(self, request: Request) -> list[ToolSpec]:
        if request.session_id != self.agent.session_id:  # The request is a sub-agent's.
            return list(request.tools)
        # A model may call a tool that is hidden from it. Tools that rules name come up more often.
        own = [tool.spec for tool in self.agent.tools]
        named = {name for rule in self.agent.setup.rules for name in rule.tools}
        ruled = [spec for spec in own if spec.name in named]
        result = [spec for spec in request.tools if spec.name == _RESULT_TOOL]
        return own + ruled * (len(own) // max(len(ruled), 1)) + result

    def _call(self, spec: ToolSpec, choices: Sequence[int]) -> ToolCall:
        tool = next((each for each in self._tools() if each.spec == spec), None)
        return ToolCall("", spec.name, arguments_for(spec, choices, self.values, tool))

    def _tools(self) -> list[Tool]:
        output = self.agent.adapters.output
        return list(_with_nested([*self.agent.tools, *([output.tool] if output else [])]))


def _with_nested(tools: list[Tool]) -> Iterator[Tool]:
    for tool in tools:
        yield tool
        if isinstance(tool, AgentTool):
            yield from _with_nested(list(tool.child_tools().values()))
