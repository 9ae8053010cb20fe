"""The work that the core asks a driver to do. The answer to an effect carries its `id`.

Start one only if `may_start` allows it. Cancel it once its id has left `awaited(state)`.
"""

from typing import Any, TypeAlias

from msgspec import Struct

from rho_fsm.answers import Decision
from rho_fsm.core._setup import ModelInfo
from rho_fsm.core.calls._call_state import Guest
from rho_fsm.formats.records import Fragile
from rho_fsm.messages import ToolCall, ToolResultMessage
from rho_fsm.outcomes import Approval, Objection
from rho_fsm.rules.engine import Attempt
from rho_fsm.rules.judge import Finding, Question
from rho_fsm.rules.rule import Label


class CallModel(Struct, frozen=True):
    """Answer with any number of `ModelDelta`, then `ModelReplied` or `ModelFailed`."""

    id: int
    leaf: str | None  # The last entry of the context.
    model: ModelInfo
    effort: str | None
    toolset: int
    prompt_hash: str
    max_output_tokens: int | None
    room: int | None
    hidden: tuple[str, ...] = ()  # Tools of the toolset that are not to be offered.
    without: tuple[Fragile, ...] = ()  # For `build_messages`, after the history was refused.


class Summarize(Struct, frozen=True):
    """Answer with `ModelReplied` or `ModelFailed`."""

    id: int
    leaf: str | None
    model: ModelInfo
    first_kept_id: str  # The entries before this one are to be summarised.
    instructions: str | None
    max_input_tokens: int | None
    halvings: int  # How many times to halve the input, after it was refused as too long.
    max_output_tokens: int | None
    shorter: bool = False  # The last summary was cut off.


class Wait(Struct, frozen=True):
    """Answer with `TimerFired`."""

    id: int
    seconds: float


class CheckCall(Struct, frozen=True):
    """Validate the arguments and run `before_tool_call`. Answer with `CallChecked`."""

    id: int
    call: ToolCall
    toolset: int
    # What the tool was to receive when a person was asked. It is to receive the same, if it can.
    shown: dict[str, Any] | None = None


class Evaluate(Struct, frozen=True):
    """Call the rules' functions that the questions name. Answer with `Evaluated`."""

    id: int
    call: Attempt
    via: tuple[str, ...]  # For a sub-agent's call, the tools that lead to that agent.
    toolset: int
    questions: tuple[Question, ...]
    now: int


class Reserve(Struct, frozen=True):
    """Put the call to the ledger or the parent agent. Answer with `Reserved`.

    If `request.hold` is true and its approvals overrule every objection, the call now counts there
    as started, until a `Settle` says how it ended.
    """

    id: int
    call: Attempt
    request: Guest
    findings: tuple[Finding, ...]
    labels: dict[str, Label]
    now: int


class Settle(Struct, frozen=True):
    """Tell the ledger or the parent how a call ended. Answer with `Settled`, even if that fails."""

    id: int
    call: Attempt
    via: tuple[str, ...]
    message: ToolResultMessage
    now: int


class AnswerChild(Struct, frozen=True):
    """Give a sub-agent the answer to its `ChildAsks`. This effect itself gets no answer."""

    id: int
    host: int  # The `RunTool` effect in which the sub-agent runs.
    ticket: int
    objections: tuple[Objection, ...]
    unavailable: str | None
    again: bool = False


class RunTool(Struct, frozen=True):
    """Answer with any number of `ToolProgress` and `ToolSpent`, then `ToolFinished`.

    A sub-agent also sends `ChildAsks` and `ChildEnded`. A nested one that has paused answers with
    `ToolSuspended` in place of `ToolFinished`.
    """

    id: int
    call: ToolCall
    toolset: int
    budget: float | None  # USD left under the run's cap.
    tokens_left: int | None = None
    # For a call that was suspended: its result from outside, or the answers for its nested agent.
    given: tuple[Decision, ...] = ()
    received: dict[str, Any] | None = None  # What was checked, if not the call's own arguments.
    approvals: tuple[Approval, ...] = ()


class StopTools(Struct, frozen=True):
    """Tell the running tools to stop, and answer with `TimerFired` after the grace period."""

    id: int
    seconds: float


class NextTurn(Struct, frozen=True):
    """Answer with `TimerFired`, once the commands that subscribers gave have been stepped."""

    id: int


Effect: TypeAlias = (
    CallModel
    | Summarize
    | Wait
    | CheckCall
    | Evaluate
    | Reserve
    | Settle
    | AnswerChild
    | RunTool
    | StopTools
    | NextTurn
)
