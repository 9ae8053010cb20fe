"""A coding agent whose policy is five rules. README.md shows how to run it."""

from .agent import CLAIMS, RULES, checkout_tools, make_agent, open_agent
from .forge import Forge

__all__ = ["CLAIMS", "RULES", "Forge", "checkout_tools", "make_agent", "open_agent"]
