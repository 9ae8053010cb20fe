"""What a server sends, as typed values. Each class's tag on the wire is its name in snake case."""

import re
from datetime import datetime
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

from rho_fsm.outcomes import Cause, Outcome

StopReason: TypeAlias = Literal["stop", "length", "tool_use", "aborted", "error"]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


class _Value(Struct, frozen=True, omit_defaults=True):
    pass


class _Tagged(_Value, frozen=True, tag=_snake_case):
    pass


class _Message(_Value, frozen=True, tag=_snake_case, tag_field="role"):
    pass


# Messages


class Text(_Tagged, frozen=True):
    text: str


class Thinking(_Tagged, frozen=True):
    text: str


class ToolCall(_Tagged, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]


Block: TypeAlias = Text | Thinking | ToolCall


class Usage(_Value, frozen=True):
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None


class User(_Message, frozen=True):
    content: list[Block]


class Assistant(_Message, frozen=True):
    content: list[Block]
    stop_reason: StopReason
    usage: Usage | None = None
    model: str | None = None


class ToolResult(_Message, frozen=True):
    tool_call_id: str
    name: str
    output: str
    is_error: bool
    outcome: Outcome | None = None
    cause: Cause | None = None


Message: TypeAlias = User | Assistant | ToolResult


# Streamed events


class AgentStart(_Tagged, frozen=True):
    pass


class TurnStart(_Tagged, frozen=True):
    pass


class MessageStart(_Tagged, frozen=True):
    message: Message


class MessageUpdate(_Tagged, frozen=True):
    message: Message  # The whole message so far.


class MessageEnd(_Tagged, frozen=True):
    message: Message


class ToolApprovalRequest(_Tagged, frozen=True):
    call_id: str
    name: str
    arguments: dict[str, Any]
    rules: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    since: datetime | None = None
    expires: datetime | None = None
    request_id: str | None = None  # Set if the call is asked about again. `approve` must give it.


class ToolResultRequest(_Tagged, frozen=True):
    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolExecutionStart(_Tagged, frozen=True):
    call_id: str
    name: str


class ToolExecutionUpdate(_Tagged, frozen=True):
    call_id: str
    name: str
    partial: str


class ToolExecutionEnd(_Tagged, frozen=True):
    call_id: str
    name: str
    output: str
    is_error: bool
    diff: str | None = None
    path: str | None = None
    duration_ms: int | None = None
    outcome: Outcome | None = None
    cause: Cause | None = None


class TurnEnd(_Tagged, frozen=True):
    message: Message


class Compaction(_Tagged, frozen=True):
    """A compaction has finished. This is also the reply to `compact`."""

    summarized: int
    kept: int


class CompactionSkipped(_Tagged, frozen=True):
    reason: str


class Retrying(_Tagged, frozen=True):
    attempt: int
    max: int
    reason: str


class MessageReceived(_Tagged, frozen=True):
    from_: str = field(name="from")
    content: str


class TodoItem(_Value, frozen=True):
    content: str
    status: Literal["pending", "in_progress", "completed"]


class Todo(_Tagged, frozen=True):
    todos: list[TodoItem]


class Error(_Tagged, frozen=True):
    """Something failed. This is also the reply to a refused request."""

    message: str


class AgentEnd(_Tagged, frozen=True):
    pass


class Native(_Tagged, frozen=True, tag="event"):
    """A native event, which `rho_fsm.from_json` can decode."""

    event: dict[str, Any]
    request_id: str | None = None  # As in `ToolApprovalRequest`.


# Replies


class Ack(_Tagged, frozen=True):
    pass


class Stopped(_Tagged, frozen=True):
    stop_reason: StopReason


class SideAnswer(_Tagged, frozen=True):
    text: str
    usage: Usage | None = None


class History(_Tagged, frozen=True):
    messages: list[Message]


class SessionInfo(_Value, frozen=True):
    id: str
    model: str | None = None


class Sessions(_Tagged, frozen=True):
    sessions: list[SessionInfo]


class Spawned(_Tagged, frozen=True):
    worker: str


Event: TypeAlias = (
    AgentStart
    | TurnStart
    | MessageStart
    | MessageUpdate
    | MessageEnd
    | ToolApprovalRequest
    | ToolResultRequest
    | ToolExecutionStart
    | ToolExecutionUpdate
    | ToolExecutionEnd
    | TurnEnd
    | Compaction
    | CompactionSkipped
    | Retrying
    | MessageReceived
    | Todo
    | Error
    | AgentEnd
    | Native
    | Ack
    | Stopped
    | SideAnswer
    | History
    | Sessions
    | Spawned
)
