"""Tools that a model may call: those made from plain functions, and built-in workspace tools."""

from typing import TYPE_CHECKING

from rho_fsm.base.lazy import lazy_names
from rho_fsm.messages import ToolOutput
from rho_fsm.tools._function import ToolOptions, to_tool, tool
from rho_fsm.tools._output import output_tool, takes_prose
from rho_fsm.tools._tool import Tool, ToolContext

if TYPE_CHECKING:
    from rho_fsm.tools._external import external_tool
    from rho_fsm.tools._hosted import code_execution, web_search
    from rho_fsm.tools._todo import keep_todos, todos_of
    from rho_fsm.tools._workspace import (
        READ_ONLY_TOOLS,
        WORKSPACE_TOOLS,
        preview_change,
        workspace_tools,
    )
else:
    __getattr__ = lazy_names(
        __name__,
        _external=("external_tool",),
        _hosted=("code_execution", "web_search"),
        _todo=("keep_todos", "todos_of"),
        _workspace=("READ_ONLY_TOOLS", "WORKSPACE_TOOLS", "preview_change", "workspace_tools"),
    )

__all__ = [
    "READ_ONLY_TOOLS",
    "WORKSPACE_TOOLS",
    "Tool",
    "ToolContext",
    "ToolOptions",
    "ToolOutput",
    "code_execution",
    "external_tool",
    "keep_todos",
    "output_tool",
    "preview_change",
    "takes_prose",
    "to_tool",
    "todos_of",
    "tool",
    "web_search",
    "workspace_tools",
]
