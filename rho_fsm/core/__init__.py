"""The pure core. `step(state, input)` makes every decision; a driver only carries them out."""

from rho_fsm.core import effects, inputs
from rho_fsm.core._apply import refusal
from rho_fsm.core._draft import Step
from rho_fsm.core._lifecycle import Lifecycle
from rho_fsm.core._log import branch, context_of, message_of
from rho_fsm.core._outline import OpenCalls, outline_of
from rho_fsm.core._request import (
    Conversation,
    build_messages,
    build_summary_request,
    without_reasoning,
)
from rho_fsm.core._setup import ModelInfo, Setup, ToolInfo, Toolset, check_cap
from rho_fsm.core._state import Failure, State
from rho_fsm.core._step import awaited, blocked_on_approval, may_start, phases_entered, step

__all__ = [
    "Conversation",
    "Failure",
    "Lifecycle",
    "ModelInfo",
    "OpenCalls",
    "Setup",
    "State",
    "Step",
    "ToolInfo",
    "Toolset",
    "awaited",
    "blocked_on_approval",
    "branch",
    "build_messages",
    "build_summary_request",
    "check_cap",
    "context_of",
    "effects",
    "inputs",
    "may_start",
    "message_of",
    "outline_of",
    "phases_entered",
    "refusal",
    "step",
    "without_reasoning",
]
