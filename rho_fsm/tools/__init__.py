"""Tools: what a model may call, made from plain functions."""

from rho_fsm.messages import ToolOutput
from rho_fsm.tools._function import tool
from rho_fsm.tools._tool import Tool, ToolContext

__all__ = ["Tool", "ToolContext", "ToolOutput", "tool"]
