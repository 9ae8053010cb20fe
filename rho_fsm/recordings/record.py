"""`Record`, the common form of one step of any recorded source."""

from typing import Any

import msgspec

from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.events import Compaction, Event, MessageEnd
from rho_fsm.formats.pi import read_message
from rho_fsm.messages import NO_USAGE, AssistantMessage, Usage

# The `type`s of the two records that are neither an event nor an entry.
SESSION_HEADER = "session"
TORN_LINE = "torn_line"
# A key in the header that stands before a list of messages, which is read as if it were a session.
CONVERSATION = "conversation"
LEFT_OUT = "left_out"  # Another key there, which counts what the reader passed over, by name.

LATEST = 1e11  # Unix seconds. A comparison with this rejects impossible times, including NaN.


class Record(msgspec.Struct, gc=False):
    line: int
    session_id: str | None
    data: dict[str, Any]  # The record as JSON, which always has a `type`.
    # None for an event of pi's that has no counterpart, for an entry that stands for no event,
    # for a session's header and for a torn last line.
    event: Event | None
    pi: bool = False
    raw: bytes = b""  # The line that `data` was read from, unless `data` was derived.
    stored: bool = False  # Whether the source is a session, whose events are derived from entries.
    entry: Entry | None = None  # The session entry that this record came from, if any.
    caller: tuple[str | None, str] | None = None  # For a sub-agent: the parent's session and call.
    is_last: bool = False  # Whether it is known that its session has no later record.

    @property
    def foreign(self) -> bool:
        """Whether its event was translated from another program's."""
        return self.pi

    @property
    def time(self) -> float | None:
        """The time in Unix seconds, or None if it is missing or impossible."""
        time: Any = self.data.get("time")
        return time if type(time) in (int, float) and abs(time) < LATEST else None

    @property
    def usage(self) -> Usage:
        """The usage of the reply or the compaction that this record ends."""
        match self.event:
            case MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                return _pi_usage(self.data) if self.pi else reply.usage
            case Compaction(entry):
                return entry.usage
        return NO_USAGE


def _pi_usage(data: dict[str, Any]) -> Usage:
    """Read the usage on demand. It is slow to read, so the translation of pi's events skips it."""
    try:
        message = read_message(data["message"])
    except FormatError:
        return NO_USAGE
    return message.usage if isinstance(message, AssistantMessage) else NO_USAGE


def is_recovery(start: AssistantMessage) -> bool:
    """Whether a reply is being announced again. Only then does its start have a stop reason."""
    return start.stop_reason in ("toolUse", "length")
