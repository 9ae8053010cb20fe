"""The pure core. `step(state, input)` makes every decision; a driver only carries them out."""

from rho_fsm.core import effects, inputs
from rho_fsm.core._draft import Step
from rho_fsm.core._lifecycle import EMITTED_ANYWHERE, EMITTED_IN, Emitted, Lifecycle
from rho_fsm.core._refusal import refusal, why_not_labels
from rho_fsm.core._revision import BEHAVIOURS, LATEST_REVISION
from rho_fsm.core._setup import ModelInfo, Setup, ToolInfo, Toolset, check_cap
from rho_fsm.core._state import Failure, State
from rho_fsm.core._step import (
    awaited,
    blocked_on_approval,
    is_awaited,
    may_start,
    phases_entered,
    step,
    step_by_table,
)
from rho_fsm.core._views import rule_states, unresolved_calls
from rho_fsm.core.calls._call_life import CALL_LIFE, CallTransition
from rho_fsm.core.calls._call_state import Guest
from rho_fsm.core.calls._pending import decisions_in, edited_calls, late_calls, pending_calls
from rho_fsm.core.log._call_fold import attempt_of, guest_attempt
from rho_fsm.core.log._log import branch, context_of, continuation, message_of, window_of
from rho_fsm.core.log._open_calls import OpenCalls, child_call_ids, child_log, stored_call
from rho_fsm.core.log._outline import Outline, outline_of
from rho_fsm.core.log._request import (
    Conversation,
    build_messages,
    build_summary_request,
    messages_to_summarize,
)
from rho_fsm.core.log._simplify import without_reasoning
from rho_fsm.rules.views import RuleState

__all__ = [
    "BEHAVIOURS",
    "CALL_LIFE",
    "EMITTED_ANYWHERE",
    "EMITTED_IN",
    "LATEST_REVISION",
    "CallTransition",
    "Conversation",
    "Emitted",
    "Failure",
    "Guest",
    "Lifecycle",
    "ModelInfo",
    "OpenCalls",
    "Outline",
    "RuleState",
    "Setup",
    "State",
    "Step",
    "ToolInfo",
    "Toolset",
    "attempt_of",
    "awaited",
    "blocked_on_approval",
    "branch",
    "build_messages",
    "build_summary_request",
    "check_cap",
    "child_call_ids",
    "child_log",
    "context_of",
    "continuation",
    "decisions_in",
    "edited_calls",
    "effects",
    "guest_attempt",
    "inputs",
    "is_awaited",
    "late_calls",
    "may_start",
    "message_of",
    "messages_to_summarize",
    "outline_of",
    "pending_calls",
    "phases_entered",
    "refusal",
    "rule_states",
    "step",
    "step_by_table",
    "stored_call",
    "unresolved_calls",
    "why_not_labels",
    "window_of",
    "without_reasoning",
]
