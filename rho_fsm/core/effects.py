"""The work that the core asks a driver to do. The answer to an effect carries its `id`.

Start one only if `may_start` allows it. Cancel it once its id has left `awaited(state)`.
"""

from typing import TypeAlias

from attrs import frozen

from rho_fsm.core._records import Decision
from rho_fsm.core._setup import ModelInfo
from rho_fsm.messages import ToolCall


@frozen
class CallModel:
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


@frozen
class Summarize:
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


@frozen
class Wait:
    """Answer with `TimerFired`."""

    id: int
    seconds: float


@frozen
class CheckCall:
    """Validate the arguments and run `before_tool_call`. Answer with `CallChecked`."""

    id: int
    call: ToolCall
    toolset: int


@frozen
class RunTool:
    """Answer with any number of `ToolProgress` and `ToolSpent`, then `ToolFinished`.

    A nested agent that has paused answers with `ToolSuspended` instead.
    """

    id: int
    call: ToolCall
    toolset: int
    budget: float | None  # USD left under the run's cap.
    tokens_left: int | None = None
    # For a call that was suspended: its result from outside, or the answers for its nested agent.
    given: tuple[Decision, ...] = ()


@frozen
class StopTools:
    """Tell the running tools to stop, and answer with `TimerFired` after the grace period."""

    id: int
    seconds: float


@frozen
class NextTurn:
    """Answer with `TimerFired`, once the commands that subscribers gave have been stepped."""

    id: int


Effect: TypeAlias = CallModel | Summarize | Wait | CheckCall | RunTool | StopTools | NextTurn
