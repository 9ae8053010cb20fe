"""An LLM agent loop whose lifecycle is an explicit, checked state machine."""

from typing import TYPE_CHECKING

from rho_fsm.base.lazy import lazy_names

if TYPE_CHECKING:
    from rho_fsm import rules
    from rho_fsm.answers import Approve, Deny
    from rho_fsm.errors import ToolError
    from rho_fsm.formats.codec import from_json, to_json
    from rho_fsm.messages import ToolOutput
    from rho_fsm.policy import Policy, Price
    from rho_fsm.runtime import Agent, Result, RunError, replay
    from rho_fsm.tools import ToolContext, external_tool, tool
else:  # Loaded on first use, so that importing the core loads nothing above it.
    __getattr__ = lazy_names(
        __name__,
        answers=("Approve", "Deny"),
        errors=("ToolError",),
        messages=("ToolOutput",),
        policy=("Policy", "Price"),
        rules=(),
        runtime=("Agent", "Result", "RunError", "replay"),
        tools=("ToolContext", "external_tool", "tool"),
        **{"formats.codec": ("from_json", "to_json")},
    )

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


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
