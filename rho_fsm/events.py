"""What an agent tells its subscribers. A run holds turns; a turn holds messages and tools."""

from datetime import datetime
from typing import Any, ClassVar, Final, Literal, TypeAlias

from attrs import field, frozen

from rho_fsm.entries import CompactionEntry, MessageEntry, NoticeEntry
from rho_fsm.messages import ToolResultMessage
from rho_fsm.outcomes import Approval, Cause, Objection, Outcome

# A field with this mark is left out of an event's JSON while it has its default.
IF_SET: Final = {"if_set": True}

EndReason: TypeAlias = Literal[
    "done", "stopped", "error", "max_iterations", "cost_cap", "paused", "token_cap"
]
CompactionReason: TypeAlias = Literal["threshold", "overflow", "manual"]
SkipCause: TypeAlias = Literal["failed", "stopped", "nothing_to_cut"]


@frozen
class AgentStart:
    type: ClassVar[Literal["agent_start"]] = "agent_start"


@frozen
class TurnStart:
    type: ClassVar[Literal["turn_start"]] = "turn_start"
    turn: int


@frozen
class MessageStart:
    """A message begins. For an assistant message, `entry` is an empty, unstored placeholder."""

    type: ClassVar[Literal["message_start"]] = "message_start"
    entry: MessageEntry | NoticeEntry
    # A stored reply is announced again, because this run goes on with its calls.
    again: bool = field(default=False, metadata=IF_SET)


@frozen
class MessageUpdate:
    type: ClassVar[Literal["message_update"]] = "message_update"
    kind: Literal["text", "thinking"]
    delta: str


@frozen
class ToolCallUpdate:
    """The next piece of a call's JSON arguments. Only with `Policy(stream_tool_calls=True)`."""

    type: ClassVar[Literal["tool_call_update"]] = "tool_call_update"
    index: int  # The call's place among the reply's calls, from 0.
    name: str
    delta: str


@frozen
class MessageEnd:
    type: ClassVar[Literal["message_end"]] = "message_end"
    entry: MessageEntry | NoticeEntry
    again: bool = field(default=False, metadata=IF_SET)


@frozen
class ToolApprovalRequest:
    type: ClassVar[Literal["tool_approval_request"]] = "tool_approval_request"
    id: str
    name: str
    arguments: dict[str, Any]
    # These are as in `PendingCall`.
    rules: tuple[str, ...] = field(default=(), metadata=IF_SET)
    roles: tuple[str, ...] = field(default=(), metadata=IF_SET)
    since: datetime | None = field(default=None, eq=False, metadata=IF_SET)
    expires: datetime | None = field(default=None, metadata=IF_SET)


@frozen
class ToolResultRequest:
    """A call to an external tool now waits for its result."""

    type: ClassVar[Literal["tool_result_request"]] = "tool_result_request"
    id: str
    name: str
    arguments: dict[str, Any]
    approvals: tuple[Approval, ...] = field(default=(), metadata=IF_SET)


@frozen
class ToolExecutionStart:
    """Every call has one, even a call that never runs."""

    type: ClassVar[Literal["tool_execution_start"]] = "tool_execution_start"
    id: str
    name: str
    arguments: dict[str, Any]  # As the tool receives them, unless they are invalid.
    approvals: tuple[Approval, ...] = field(default=(), metadata=IF_SET)


@frozen
class ChildCall:
    """A call by a sub-agent, at any depth. Its id is the ids that lead to it, joined by slashes."""

    id: str
    name: str
    arguments: dict[str, Any]
    via: tuple[str, ...]  # The tools that lead to its agent.
    approvals: tuple[Approval, ...] = ()
    result: ToolResultMessage | None = None  # None as the call starts.


@frozen
class ToolExecutionUpdate:
    type: ClassVar[Literal["tool_execution_update"]] = "tool_execution_update"
    id: str
    name: str
    partial: Any
    # For a sub-agent that is not nested, whose own events are not passed on.
    child: ChildCall | None = field(default=None, metadata=IF_SET)


@frozen
class ToolExecutionEnd:
    type: ClassVar[Literal["tool_execution_end"]] = "tool_execution_end"
    id: str
    name: str
    text: str
    is_error: bool
    details: Any = None
    duration_ms: int | None = None  # None if the call did not run.
    # These two are None only in a recording by another program or an older release.
    outcome: Outcome | None = field(default=None, metadata=IF_SET)
    cause: Cause | None = field(default=None, metadata=IF_SET)
    objections: tuple[Objection, ...] = field(default=(), metadata=IF_SET)  # If it was refused.


@frozen
class TurnEnd:
    type: ClassVar[Literal["turn_end"]] = "turn_end"
    turn: int
    entry: MessageEntry | None
    tool_results: list[MessageEntry]
    error: str | None = None


@frozen
class Retry:
    """Discards the assistant message being streamed."""

    type: ClassVar[Literal["retry"]] = "retry"
    attempt: int
    max: int
    delay_ms: int
    error: str


@frozen
class Queue:
    type: ClassVar[Literal["queue"]] = "queue"
    steering: list[str]
    follow_up: list[str]


@frozen
class ModelChange:
    type: ClassVar[Literal["model_change"]] = "model_change"
    model: str


@frozen
class CompactionStart:
    """For an overflow, this discards the assistant message being streamed."""

    type: ClassVar[Literal["compaction_start"]] = "compaction_start"
    reason: CompactionReason
    tokens: int


@frozen
class Compaction:
    type: ClassVar[Literal["compaction"]] = "compaction"
    entry: CompactionEntry
    summarized: int  # The number of messages that the summary replaces.
    kept: int


@frozen
class CompactionSkipped:
    type: ClassVar[Literal["compaction_skipped"]] = "compaction_skipped"
    cause: SkipCause
    reason: str


@frozen
class Error:
    type: ClassVar[Literal["error"]] = "error"
    message: str


@frozen
class AgentEnd:
    type: ClassVar[Literal["agent_end"]] = "agent_end"
    reason: EndReason
    unsent: list[str]


Event: TypeAlias = (
    AgentStart
    | TurnStart
    | MessageStart
    | MessageUpdate
    | ToolCallUpdate
    | MessageEnd
    | ToolApprovalRequest
    | ToolResultRequest
    | ToolExecutionStart
    | ToolExecutionUpdate
    | ToolExecutionEnd
    | TurnEnd
    | Retry
    | Queue
    | ModelChange
    | CompactionStart
    | Compaction
    | CompactionSkipped
    | Error
    | AgentEnd
)
