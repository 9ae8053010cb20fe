"""What the core is given: commands from its user, and the answers to its effects."""

from typing import Any, Literal, TypeAlias

from attrs import field, frozen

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


@frozen
class _Timed:
    at: int = field(default=0, kw_only=True)  # Unix milliseconds; the core has no clock.


@frozen
class Prompt(_Timed):
    text: str
    images: tuple[Image, ...] = ()
    files: tuple[File, ...] = ()
    on_pending: OnPending = None  # What to do if calls wait for an answer.


@frozen
class Resume(_Timed):
    decisions: tuple[Decision, ...] = ()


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
    no_grace: bool = False  # Running tools are abandoned at once.


@frozen
class Pause(_Timed):
    pass


@frozen
class Approve(_Timed):
    call_id: str
    arguments: dict[str, Any] | None = None  # Edited arguments, already validated by the driver.
    by: str | None = None
    role: str | None = None
    shown: PendingCall | None = None


@frozen
class Deny(_Timed):
    call_id: str
    reason: str = ""
    by: str | None = None
    nobody_to_ask: bool = False


@frozen
class GiveResult(_Timed):
    """The result of a call to an external tool, which may have been closed meanwhile."""

    call_id: str
    output: ToolOutput


@frozen
class Resolve(_Timed):
    """What the host has found out about a call of unknown outcome."""

    call_id: str
    happened: bool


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
class Flush(_Timed):
    """Store the notices and changes of setup that a failed store left in memory."""


@frozen
class Load(_Timed):
    """Replace an idle core's outline of the log. The other fields apply only if they are given."""

    outline: Outline
    session: str = ""
    setup: Setup | None = None
    revision: int = LATEST_REVISION  # The state's is raised to this one, and is never lowered.


@frozen
class ModelDelta:
    effect: int
    kind: Literal["text", "thinking"]
    text: str
    # Deltas that arrived right after `text`. Batching them saves a step for each.
    more: tuple[str, ...] = ()


@frozen
class ArgumentsDelta:
    """A piece of a tool call's arguments. A driver sends it only if the policy asks for them."""

    effect: int
    index: int
    name: str
    text: str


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
    fees: float = 0.0


@frozen
class TimerFired(_Timed):
    """Answers `Wait`, `StopTools` or `NextTurn`."""

    effect: int


@frozen
class CallChecked(_Timed):
    effect: int
    refusal: str | None = None  # Why the call must not run, in words for the model.
    needs_approval: bool | None = None  # For a tool that decides this for each call.
    received: dict[str, Any] | None = None  # The arguments as the tool gets them.
    cause: Cause = "invalid"  # Of the refusal.


@frozen
class Evaluated(_Timed):
    effect: int
    findings: tuple[Finding, ...]  # One for each question.


@frozen
class Reserved(_Timed):
    effect: int
    objections: tuple[Objection, ...] = ()  # With those that are overruled.
    unavailable: str | None = None  # Why there is no verdict, in words for the model.
    again: bool = False  # A perishable call has waited. It holds no place, and is to ask again.


@frozen
class Settled(_Timed):
    effect: int


@frozen
class ChildAsks(_Timed):
    """The sub-agent that a tool runs has a `Reserve`. The tool's effect goes on."""

    effect: int
    call: Attempt
    request: Guest


@frozen
class ChildEnded(_Timed):
    """The sub-agent that a tool runs has a `Settle`. The tool's effect goes on."""

    effect: int
    call: Attempt
    via: tuple[str, ...]
    message: ToolResultMessage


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
    # If None, the call counts as having taken effect unless the output is an error.
    outcome: outcomes.Outcome | None = None
    cause: Cause | None = None
    clipped: bool = False  # The driver has already shortened the output's text.
    child_lines: tuple[dict[str, Any], ...] = ()  # For `records.ChildLines`.


@frozen
class ToolSuspended(_Timed):
    """The nested agent that a tool runs has paused."""

    effect: int
    entries: tuple[dict[str, Any], ...]  # The lines that its session has gained.
    pending: tuple[PendingCall, ...]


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


@frozen
class StoreFailed:
    """The store failed to write the entries of the step that `input` caused.

    Give this input to the state from before that step.
    """

    input: Command | Outcome
    error: str = "the store refused a write"
    landed: bool = False  # The entries were written, and only the store's acknowledgement was lost.
    arrived: tuple[Deferred, ...] = ()  # Commands that were given during the write.


Input: TypeAlias = Command | Outcome | Progress | StoreFailed
