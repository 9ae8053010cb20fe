"""What the core is given: commands from its user, and the answers to its effects."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from rho_fsm import outcomes
from rho_fsm.answers import Decision, PendingCall
from rho_fsm.core._revision import LATEST_REVISION
from rho_fsm.core._setup import ModelInfo, Setup, Toolset
from rho_fsm.core._state import Failure
from rho_fsm.core.calls._call_state import Guest
from rho_fsm.core.log._outline import Outline
from rho_fsm.messages import NO_USAGE, File, Image, ToolOutput, ToolResultMessage, Usage
from rho_fsm.model import Reply
from rho_fsm.outcomes import Cause, Objection
from rho_fsm.rules.engine import Attempt
from rho_fsm.rules.judge import Finding

# None means "queue" if a call waits only for other roles than the user, and "cancel" otherwise.
OnPending: TypeAlias = Literal["cancel", "refuse", "queue"] | None


class _Timed(Struct, frozen=True, kw_only=True):
    at: int = 0  # Unix milliseconds; the core has no clock.


class Prompt(_Timed, frozen=True):
    text: str
    images: tuple[Image, ...] = ()
    files: tuple[File, ...] = ()
    on_pending: OnPending = None  # What to do if calls wait for an answer.


class Resume(_Timed, frozen=True):
    decisions: tuple[Decision, ...] = ()


class Steer(_Timed, frozen=True):
    text: str


class FollowUp(_Timed, frozen=True):
    text: str


class Notify(_Timed, frozen=True):
    text: str


class Stop(_Timed, frozen=True):
    after_turn: bool = False
    no_grace: bool = False  # Running tools are abandoned at once.


class Pause(_Timed, frozen=True):
    pass


class Approve(_Timed, frozen=True):
    call_id: str
    arguments: dict[str, Any] | None = None  # Edited arguments, already validated by the driver.
    by: str | None = None
    role: str | None = None
    shown: PendingCall | None = None


class Deny(_Timed, frozen=True):
    call_id: str
    reason: str = ""
    by: str | None = None
    nobody_to_ask: bool = False


class GiveResult(_Timed, frozen=True):
    """The result of a call to an external tool, which may have been closed meanwhile."""

    call_id: str
    output: ToolOutput


class Resolve(_Timed, frozen=True):
    """What the host has found out about a call of unknown outcome."""

    call_id: str
    happened: bool


class Compact(_Timed, frozen=True):
    instructions: str | None = None


class SetModel(_Timed, frozen=True):
    model: ModelInfo


class SetEffort(_Timed, frozen=True):
    effort: str | None


class SetTools(_Timed, frozen=True):
    toolset: Toolset


class Flush(_Timed, frozen=True):
    """Store the notices and changes of setup that a failed store left in memory."""


class Load(_Timed, frozen=True):
    """Replace an idle core's outline of the log. The other fields apply only if they are given."""

    outline: Outline
    session: str = ""
    setup: Setup | None = None
    revision: int = LATEST_REVISION  # The state's is raised to this one, and is never lowered.


class ModelDelta(Struct, frozen=True):
    effect: int
    kind: Literal["text", "thinking"]
    text: str
    # Deltas that arrived right after `text`. Batching them saves a step for each.
    more: tuple[str, ...] = ()


class ArgumentsDelta(Struct, frozen=True):
    """A piece of a tool call's arguments. A driver sends it only if the policy asks for them."""

    effect: int
    index: int
    name: str
    text: str


class ModelReplied(_Timed, frozen=True):
    """Answers `CallModel` or `Summarize`."""

    effect: int
    reply: Reply


class ModelFailed(_Timed, frozen=True):
    """Answers `CallModel` or `Summarize`."""

    effect: int
    failure: Failure
    usage: Usage = NO_USAGE
    fees: float = 0.0


class TimerFired(_Timed, frozen=True):
    """Answers `Wait`, `StopTools` or `NextTurn`."""

    effect: int


class CallChecked(_Timed, frozen=True):
    effect: int
    refusal: str | None = None  # Why the call must not run, in words for the model.
    needs_approval: bool | None = None  # For a tool that decides this for each call.
    received: dict[str, Any] | None = None  # The arguments as the tool gets them.
    cause: Cause = "invalid"  # Of the refusal.


class Evaluated(_Timed, frozen=True):
    effect: int
    findings: tuple[Finding, ...]  # One for each question.


class Reserved(_Timed, frozen=True):
    effect: int
    objections: tuple[Objection, ...] = ()  # With those that are overruled.
    unavailable: str | None = None  # Why there is no verdict, in words for the model.
    again: bool = False  # A perishable call has waited. It holds no place, and is to ask again.


class Settled(_Timed, frozen=True):
    effect: int


class ChildAsks(_Timed, frozen=True):
    """The sub-agent that a tool runs has a `Reserve`. The tool's effect goes on."""

    effect: int
    call: Attempt
    request: Guest


class ChildEnded(_Timed, frozen=True):
    """The sub-agent that a tool runs has a `Settle`. The tool's effect goes on."""

    effect: int
    call: Attempt
    via: tuple[str, ...]
    message: ToolResultMessage


class ToolProgress(Struct, frozen=True):
    effect: int
    partial: Any


class ToolSpent(Struct, frozen=True):
    """A running tool, such as a sub-agent, has made a model call of its own."""

    effect: int
    usage: Usage


class ToolFinished(_Timed, frozen=True):
    effect: int
    output: ToolOutput
    duration_ms: int = 0
    kept_details: Any = None  # JSON, for the session.
    # If None, the call counts as having taken effect unless the output is an error.
    outcome: outcomes.Outcome | None = None
    cause: Cause | None = None
    clipped: bool = False  # The driver has already shortened the output's text.
    child_lines: tuple[dict[str, Any], ...] = ()  # For `records.ChildLines`.


class ToolSuspended(_Timed, frozen=True):
    """The nested agent that a tool runs has paused."""

    effect: int
    entries: tuple[dict[str, Any], ...]  # The lines that its session has gained.
    pending: tuple[PendingCall, ...]


class NotStarted(_Timed, frozen=True):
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
    | GiveResult
    | Resolve
    | Compact
    | SetModel
    | SetEffort
    | SetTools
    | Flush
    | Load
)
# The commands with which an idle core becomes busy.
Opening: TypeAlias = Prompt | Resume | Compact | Steer | FollowUp
Outcome: TypeAlias = (
    ModelReplied
    | ModelFailed
    | TimerFired
    | CallChecked
    | Evaluated
    | Reserved
    | Settled
    | ChildAsks
    | ChildEnded
    | ToolFinished
    | ToolSuspended
    | NotStarted
)
# These neither store anything nor change the phase.
Progress: TypeAlias = ModelDelta | ArgumentsDelta | ToolProgress | ToolSpent
# The commands that take effect at a later turn. A failing run must keep or return them.
Deferred: TypeAlias = Steer | FollowUp | Notify | SetModel | SetEffort | SetTools


class StoreFailed(Struct, frozen=True):
    """The store failed to write the entries of the step that `input` caused.

    Give this input to the state from before that step.
    """

    input: Command | Outcome
    error: str = "the store refused a write"
    landed: bool = False  # The entries were written, and only the store's acknowledgement was lost.
    arrived: tuple[Deferred, ...] = ()  # Commands that were given during the write.


Input: TypeAlias = Command | Outcome | Progress | StoreFailed
