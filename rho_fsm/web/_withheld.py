"""Which tools' progress stays off the page, since `after_tool_call` cannot redact progress."""

from collections.abc import Callable

from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.tools import Tool


def withheld_by(agent: Agent[object]) -> Callable[[str], bool]:
    """Return a test of whether the progress of the agent's tool with this name is withheld."""

    def is_withheld(name: str) -> bool:
        return any(tool.name == name and _changes_results(tool, ()) for tool in agent.tools)

    return (lambda name: True) if agent.setup.changes_results else is_withheld


def _changes_results(tool: Tool, callers: tuple[int, ...]) -> bool:
    """Whether a nested agent at any depth has the hook. An agent may be its own descendant."""
    if not (isinstance(tool, AgentTool) and tool.nested) or id(tool) in callers:
        return False
    children = tool.child_tools().values()
    return tool.changes_results or any(_changes_results(c, (*callers, id(tool))) for c in children)
