"""Which of the tools that a page declares are offered to the model."""

from collections.abc import Iterable, Sequence

from rho_fsm.answers import PendingCall
from rho_fsm.base.threads import in_thread
from rho_fsm.model import ToolSpec
from rho_fsm.runtime import Agent
from rho_fsm.web._page_schema import page_tool
from rho_fsm.web._screening import screened_tool


def not_the_servers(agent: Agent[object], tools: Iterable[ToolSpec]) -> dict[str, ToolSpec]:
    """Return the tools by name, without any whose name the server's tools or rules use."""
    setup = agent.setup
    taken = {setup.output_tool, *(tool.name for tool in agent.tools)}
    taken.update(name for rule in setup.rules for name in rule.tools)
    return {tool.name: tool for tool in tools if tool.name not in taken}


async def offer(
    agent: Agent[object],
    declared: Iterable[ToolSpec],
    earlier: dict[str, ToolSpec],
    pending: Sequence[PendingCall],
) -> tuple[ToolSpec, ...]:
    """Add the page's tools to the agent, and return them. `earlier` is screened already."""
    awaited = [call.name for call in pending if call.needs == "result" and not call.via]
    # A page need not declare a tool again merely to give its result.
    own = {name: tool for name, tool in earlier.items() if name in awaited}
    for name, tool in not_the_servers(agent, declared).items():
        is_screened = tool == earlier.get(name)
        own[name] = tool if is_screened else await screened_tool(agent.adapters.check_input, tool)
    # A result needs its tool, so a tool that the server has since dropped gets a stand-in.
    dropped = not_the_servers(agent, [ToolSpec(name, "", {}) for name in awaited])
    if added := (dropped | own).values():
        tools = await in_thread(lambda: list(map(page_tool, added)))
        agent.set_tools([*agent.tools, *tools])
    return tuple(own.values())
