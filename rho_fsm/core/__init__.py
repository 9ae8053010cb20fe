"""The pure core. `step(state, input)` makes every decision; a driver only carries them out."""

from rho_fsm.core import effects, inputs
from rho_fsm.core._apply import refusal
from rho_fsm.core._draft import Step
from rho_fsm.core._lifecycle import Lifecycle
from rho_fsm.core._outline import outline_of
from rho_fsm.core._request import build_messages, build_summary_request
from rho_fsm.core._setup import ModelInfo, Setup, ToolInfo, Toolset
from rho_fsm.core._state import Failure, State
from rho_fsm.core._step import awaited, blocked_on_approval, may_start, step

__all__ = [
    "Failure",
    "Lifecycle",
    "ModelInfo",
    "Setup",
    "State",
    "Step",
    "ToolInfo",
    "Toolset",
    "awaited",
    "blocked_on_approval",
    "build_messages",
    "build_summary_request",
    "effects",
    "inputs",
    "may_start",
    "outline_of",
    "refusal",
    "step",
]
