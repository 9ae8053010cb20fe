"""An LLM agent loop whose lifecycle is an explicit, checked state machine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rho_fsm import rules
    from rho_fsm.answers import Approve, Deny
    from rho_fsm.errors import ToolError
    from rho_fsm.formats.codec import from_json, to_json
    from rho_fsm.messages import ToolOutput
    from rho_fsm.policy import Policy, Price
    from rho_fsm.runtime import Agent, Result, RunError, replay
    from rho_fsm.tools import ToolContext, external_tool, tool

__all__ = [
    "Agent",
    "Approve",
    "Deny",
    "Policy",
    "Price",
    "Result",
    "RunError",
    "ToolContext",
    "ToolError",
    "ToolOutput",
    "external_tool",
    "from_json",
    "replay",
    "rules",
    "to_json",
    "tool",
]

# Loaded on first use, so that importing the core loads nothing above it.
_HOMES = {
    "answers": ("Approve", "Deny"),
    "errors": ("ToolError",),
    "formats.codec": ("from_json", "to_json"),
    "messages": ("ToolOutput",),
    "policy": ("Policy", "Price"),
    "runtime": ("Agent", "Result", "RunError", "replay"),
    "tools": ("ToolContext", "external_tool", "tool"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "rules":
            return importlib.import_module("rho_fsm.rules")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"rho_fsm.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'rho_fsm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
