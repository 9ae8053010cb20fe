"""Tools: what a model may call, made from plain functions, and a set for work in a folder."""

from rho_fsm.messages import ToolOutput
from rho_fsm.tools._function import tool
from rho_fsm.tools._todo import keep_todos, todos_of
from rho_fsm.tools._tool import Tool, ToolContext
from rho_fsm.tools._workspace import workspace_tools

__all__ = ["Tool", "ToolContext", "ToolOutput", "keep_todos", "todos_of", "tool", "workspace_tools"]
