"""What the core is given: commands from its user, and the answers to its effects."""

from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from rho_fsm.core._outline import Outline
from rho_fsm.core._setup import ModelInfo, Toolset
from rho_fsm.core._state import Failure
from rho_fsm.messages import NO_USAGE, Image, ToolOutput, Usage
from rho_fsm.model import Reply


@frozen
class _Timed:
    at: int = field(default=0, kw_only=True)  # Unix milliseconds; the core has no clock.


@frozen
class Prompt(_Timed):
    text: str
    images: tuple[Image, ...] = ()


@frozen
class Resume(_Timed):
    approvals: dict[str, bool] = field(factory=dict)


@frozen
class Steer(_Timed):
    text: str


@frozen
class FollowUp(_Timed):
    text: str


@frozen
class Notify(_Timed):
    text: str


@frozen
class Stop(_Timed):
    after_turn: bool = False


@frozen
class Pause(_Timed):
    pass


@frozen
class Approve(_Timed):
    call_id: str


@frozen
class Deny(_Timed):
    call_id: str
    reason: str = ""


@frozen
class Compact(_Timed):
    instructions: str | None = None


@frozen
class SetModel(_Timed):
    model: ModelInfo


@frozen
class SetEffort(_Timed):
    effort: str | None


@frozen
class SetTools(_Timed):
    toolset: Toolset


@frozen
class Load(_Timed):
    """The log is not as the idle core last saw it."""

    outline: Outline


@frozen
class ModelDelta:
    effect: int
    kind: Literal["text", "thinking"]
    text: str
    more: tuple[str, ...] = ()  # Deltas that came right behind it, which spares a step for each.


@frozen
class ModelReplied(_Timed):
    """Answers `CallModel` or `Summarize`."""

    effect: int
    reply: Reply


@frozen
class ModelFailed(_Timed):
    """Answers `CallModel` or `Summarize`."""

    effect: int
    failure: Failure
    usage: Usage = NO_USAGE


@frozen
class TimerFired(_Timed):
    """Answers `Wait` or `StopTools`."""

    effect: int


@frozen
class CallChecked(_Timed):
    effect: int
    refusal: str | None = None  # Why the call must not run, in words for the model.


@frozen
class ToolProgress:
    effect: int
    partial: Any


@frozen
class ToolSpent:
    """A running tool, such as a sub-agent, has made a model call of its own."""

    effect: int
    usage: Usage


@frozen
class ToolFinished(_Timed):
    effect: int
    output: ToolOutput
    duration_ms: int = 0
    kept_details: Any = None  # JSON, for the session.


@frozen
class NotStarted(_Timed):
    """The driver did not start this effect, because `may_start` said no."""

    effect: int


Command: TypeAlias = (
    Prompt
    | Resume
    | Steer
    | FollowUp
    | Notify
    | Stop
    | Pause
    | Approve
    | Deny
    | Compact
    | SetModel
    | SetEffort
    | SetTools
    | Load
)
# The commands with which an idle core becomes busy.
Opening: TypeAlias = Prompt | Resume | Compact | Steer | FollowUp
Outcome: TypeAlias = (
    ModelReplied | ModelFailed | TimerFired | CallChecked | ToolFinished | NotStarted
)
# These neither store anything nor change the phase.
Progress: TypeAlias = ModelDelta | ToolProgress | ToolSpent


@frozen
class StoreFailed:
    """The store refused the entries of the step that `input` caused. Give this to the old state."""

    input: Command | Outcome
    error: str = "the store refused a write"


Input: TypeAlias = Command | Outcome | Progress | StoreFailed
