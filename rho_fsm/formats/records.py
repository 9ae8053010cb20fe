"""The records that the core keeps in a session beside the messages.

They are pi's `custom` entries, which pi keeps and never sends to a model. A field that has its
default is not written, and one that cannot be read gets its default.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, ClassVar, Final, Literal, NamedTuple, TypeAlias, TypeVar, get_args

import attrs
import msgspec
from msgspec import Struct, field

from rho_fsm.answers import Need
from rho_fsm.entries import CustomEntry, Entry
from rho_fsm.formats.pi import Json, read_message, write_message
from rho_fsm.messages import Message, ToolResultMessage, UserMessage
from rho_fsm.outcomes import Approval, Outcome

# What a provider may refuse in a history, in the order in which a request gives each up: signed
# blocks; the messages at which an earlier request failed; calls, results and attachments as such.
Fragile: TypeAlias = Literal["signatures", "failed_messages", "structure"]
QueueName: TypeAlias = Literal["steering", "follow_up", "notice", "prompt"]

# The `custom_type` of the notice that tells the model of a `Resolved`. Its `details` is that.
RESOLVED_NOTICE: Final = "rho.resolved"
STORED_OUTCOMES: Final[dict[str, Outcome]] = {
    "happened": "took_effect",
    "not_happened": "no_effect",
    "unknown": "unknown",
}


class ToolStart(Struct, frozen=True):
    """The call is about to run, or to be handed over."""

    kind: ClassVar[str] = "rho.tool_start"
    call_id: str
    arguments: Json | None = None  # As the tool receives them, if that differs from the call.
    amounts: dict[str, int | str] = field(default_factory=dict)  # From the rules' `of=` functions.
    read_only: bool = False
    reserved_by: str = ""  # The id of the session, if it has reserved the call in a ledger.


class ToolResult(Struct, frozen=True):
    """A call has ended before the rest of its batch."""

    kind: ClassVar[str] = "rho.tool_result"
    message: ToolResultMessage
    terminate: bool


class Resolved(Struct, frozen=True):
    """What became of a call, as the host found out. Up to revision 2 the core wrote it too."""

    kind: ClassVar[str] = "rho.outcome"
    call_id: str
    outcome: Outcome
    message: ToolResultMessage | None = None  # A result that came after the call was closed.
    tell: bool = False  # The model is to be told.


class Asked(Struct, frozen=True):
    """A call waits. The fields are those of its `PendingCall`."""

    kind: ClassVar[str] = "rho.approval_request"
    call_id: str
    needs: Need
    rule: str | None = None  # Revision 2 named one rule at most, and no arguments of its own calls.
    parent: str | None = None
    via: tuple[str, ...] = ()
    name: str = ""
    arguments: Json | None = None
    rules: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    since: int | None = None
    expires: int | None = None
    shared: bool = False  # Shared rules follow its tool, so only an agent with those may approve.


class Decided(Struct, frozen=True):
    kind: ClassVar[str] = "rho.approval"
    call_id: str
    approved: bool
    arguments: Json | None = None
    reason: str = ""
    by: str | None = None
    role: str | None = None


class ChildLog(Struct, frozen=True):
    """A nested agent has paused. These are the lines that its session gained."""

    kind: ClassVar[str] = "rho.child_log"
    call_id: str
    entries: list[Json]


class ChildLines(Struct, frozen=True):
    """A nested agent has ended. This is what a page shows of its session since its last pause."""

    kind: ClassVar[str] = "rho.child_lines"
    call_id: str
    entries: list[Json]


class ChildStart(Struct, frozen=True):
    """A sub-agent's call is about to run. The fields are those of its `ChildCall`."""

    kind: ClassVar[str] = "rho.child_start"
    call_id: str
    name: str
    arguments: Json
    via: tuple[str, ...]
    approvals: tuple[Approval, ...] = ()
    written: Json | None = None  # The arguments as they were written, if that differs.
    amounts: dict[str, int | str] = field(default_factory=dict)
    read_only: bool = False
    lasting: bool = False  # It is external, or runs an agent of its own.
    reserved_by: str = ""


class ChildEnd(Struct, frozen=True):
    """A sub-agent's call has ended. One that never started has its `arguments` and `via` here."""

    kind: ClassVar[str] = "rho.child_end"
    message: ToolResultMessage
    arguments: Json | None = None
    via: tuple[str, ...] = ()


class Queued(Struct, frozen=True):
    kind: ClassVar[str] = "rho.queued"
    queue: QueueName
    text: str | None = None
    message: UserMessage | None = None  # In place of `text`, for a prompt.


class Dequeued(Struct, frozen=True):
    """The queue's messages were delivered or handed back."""

    kind: ClassVar[str] = "rho.dequeued"
    queue: QueueName


class Owed(Struct, frozen=True):
    """The model stopped while these rules were unsatisfied, so the run is not done."""

    kind: ClassVar[str] = "rho.owed"
    rules: tuple[str, ...]


class Simplified(Struct, frozen=True):
    """The provider refused the history so far, and took it without these. It stays in that form."""

    kind: ClassVar[str] = "rho.simplified"
    without: tuple[Fragile, ...]


class Labelled(Struct, frozen=True):
    kind: ClassVar[str] = "rho.labels"
    labels: dict[str, str | int | float]


Record: TypeAlias = (
    ToolStart
    | ToolResult
    | Resolved
    | Asked
    | Decided
    | ChildLog
    | ChildLines
    | ChildStart
    | ChildEnd
    | Queued
    | Dequeued
    | Owed
    | Simplified
    | Labelled
)
R = TypeVar("R", bound=Record)
_BY_KIND: Final = {each.kind: each for each in get_args(Record)}


def as_entry(record: Record, entry_id: str, parent_id: str | None, timestamp: int) -> CustomEntry:
    return CustomEntry(entry_id, parent_id, timestamp, record.kind, write(record))


def record_in(entry: Entry | None) -> Record | None:
    """None for any other entry, and for a record that lacks a field which it needs."""
    return read(entry.custom_type, entry.data) if isinstance(entry, CustomEntry) else None


def of_kind(kind: type[R], entries: Iterable[Entry]) -> Iterator[R]:
    """The records of one kind. The others are passed over without the cost of reading them."""
    for entry in entries:
        is_of_kind = isinstance(entry, CustomEntry) and entry.custom_type == kind.kind
        if is_of_kind and isinstance(record := record_in(entry), kind):
            yield record


def by_call(entries: Iterable[Entry], *kinds: type[Record]) -> Iterator[tuple[str, CustomEntry]]:
    """The entries of these kinds with the ids of their calls, without the cost of reading more."""
    names = [kind.kind for kind in kinds]
    for entry in entries:
        if isinstance(entry, CustomEntry) and entry.custom_type in names:
            data = entry.data.get("message", entry.data) if isinstance(entry.data, dict) else None
            if isinstance(data, dict) and isinstance(call_id := data.get("toolCallId"), str):
                yield call_id, entry


def write(record: Record) -> Json:
    return {
        each.key: each.write(value)
        for each in _fields(_BY_KIND[record.kind])
        if (value := getattr(record, each.name)) != each.default
    }


def read(kind: str, data: Any) -> Record | None:
    if (cls := _BY_KIND.get(kind)) is None or not isinstance(data, dict):
        return None
    values = {}
    for each in _fields(cls):
        try:
            if each.key in data or each.default is msgspec.NODEFAULT:
                values[each.name] = each.read(data[each.key])
        except (KeyError, TypeError, ValueError, msgspec.ValidationError):
            if each.default is msgspec.NODEFAULT:
                return None
    record: Record = cls(**values)
    return record


class _Field(NamedTuple):
    name: str
    key: str
    default: Any
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


@cache
def _fields(cls: Any) -> list[_Field]:
    return [
        _Field(
            each.name,
            "toolCallId" if each.name == "call_id" else each.name,
            each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory(),
            *_codec(each.type),
        )
        for each in msgspec.structs.fields(cls)
    ]


def _codec(hint: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    def message(data: Any) -> Message | None:
        if not isinstance(found := read_message(data), hint):
            raise TypeError
        return found  # type: ignore[no-any-return]

    if {ToolResultMessage, UserMessage} & {hint, *get_args(hint)}:
        return write_message, message
    if hint == Outcome:
        return {new: old for old, new in STORED_OUTCOMES.items()}.get, STORED_OUTCOMES.__getitem__
    return _as_json, lambda data: msgspec.convert(data, hint)


def _as_json(value: Any) -> Any:
    if attrs.has(type(value)):
        return {name: _as_json(item) for name, item in attrs.asdict(value, recurse=False).items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value


def labels_in(log: Iterable[Entry]) -> dict[str, str | int | float]:
    labels: dict[str, str | int | float] = {}
    for record in of_kind(Labelled, log):
        labels |= record.labels
    return labels
