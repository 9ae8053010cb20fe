"""The entries of a session: an append-only log in which each entry names its parent."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from attrs import field, frozen

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.messages import NO_USAGE, File, Image, Message, Text, ToolCall, Usage

__all__ = [
    "CompactionEntry",
    "CustomEntry",
    "EffortChangeEntry",
    "Entry",
    "MessageEntry",
    "ModelChangeEntry",
    "NoticeEntry",
    "OtherEntry",
]


@frozen
class _Entry:
    id: str = field(metadata=NOT_IN_KEY)
    parent_id: str | None = field(metadata=NOT_IN_KEY)
    timestamp: int = field(metadata=NOT_IN_KEY)  # Unix milliseconds.
    # The JSON that this was read from, so that fields we do not know are written back.
    # A store keeps a short line as bytes.
    source: dict[str, Any] | bytes | None = field(
        default=None, init=False, eq=False, repr=False, metadata=NOT_IN_KEY
    )


@frozen
class MessageEntry(_Entry):
    type: ClassVar[Literal["message"]] = "message"
    message: Message


@frozen
class NoticeEntry(_Entry):
    """A message to the model that does not come from the user."""

    type: ClassVar[Literal["custom_message"]] = "custom_message"
    content: tuple[Text | Image | File, ...]
    custom_type: str = "notice"
    details: Any = None  # JSON for programs. It is never sent to the model.

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, Text))


@frozen
class CompactionEntry(_Entry):
    """A summary that stands in for the context before `first_kept_id`."""

    type: ClassVar[Literal["compaction"]] = "compaction"
    summary: str
    first_kept_id: str
    tokens_before: int
    usage: Usage = NO_USAGE


@frozen
class ModelChangeEntry(_Entry):
    type: ClassVar[Literal["model_change"]] = "model_change"
    provider: str
    model: str


@frozen
class EffortChangeEntry(_Entry):
    type: ClassVar[Literal["thinking_level_change"]] = "thinking_level_change"
    effort: str | None


@frozen
class CustomEntry(_Entry):
    """A record that is never sent to the model, such as the start of a tool call."""

    type: ClassVar[Literal["custom"]] = "custom"
    custom_type: str
    data: Any = None


@frozen
class OtherEntry(_Entry):
    """An entry, or a message, of a kind that only pi writes. `fields` is its JSON."""

    type: str
    fields: dict[str, Any]


Entry: TypeAlias = (
    MessageEntry
    | NoticeEntry
    | CompactionEntry
    | ModelChangeEntry
    | EffortChangeEntry
    | CustomEntry
    | OtherEntry
)


def is_reply(entry: Entry) -> bool:
    return isinstance(entry, MessageEntry) and entry.message.role == "assistant"


def is_prompt(entry: Entry) -> bool:
    return isinstance(entry, MessageEntry) and entry.message.role == "user"


def last_reply_at(entries: Sequence[Entry]) -> int | None:
    return next((at for at in reversed(range(len(entries))) if is_reply(entries[at])), None)


def call_in(entry: Entry, call_id: str) -> ToolCall | None:
    if isinstance(entry, MessageEntry) and entry.message.role == "assistant":
        return next((call for call in entry.message.calls if call.id == call_id), None)
    return None
