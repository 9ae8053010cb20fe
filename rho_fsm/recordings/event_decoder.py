"""Decodes well-formed events several times faster than `from_json`.

Anything else falls back to `from_json`, which alone decides what is refused and with which message.
"""

from collections.abc import Callable
from typing import Any, cast

import attrs
import msgspec

from rho_fsm import events
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.formats.codec import EVENT_TYPES, from_json
from rho_fsm.formats.pi import Json, read_entry

_RECENT = 64


class _TurnEnd(msgspec.Struct):
    turn: int
    entry: Any
    tool_results: list[Any]
    error: str | None


def _plain_reader(kind: Any) -> Callable[[Json], Any]:
    """Decode through an equivalent struct, since msgspec caches structs but not attrs classes."""
    struct = msgspec.defstruct(
        kind.__name__, [(each.name, each.type) for each in attrs.fields(kind)]
    )
    convert, values = msgspec.convert, msgspec.structs.astuple
    return lambda data: kind(*values(convert(data, struct)))


_PLAIN_READERS = {
    name: _plain_reader(kind) for name, kind in EVENT_TYPES.items() if not hasattr(kind, "entry")
}


class EventDecoder:
    """Decodes the events of one trace, with a small cache of recent entries."""

    def __init__(self) -> None:
        self._recent: dict[str, Entry] = {}
        self._readers: dict[str, Callable[[Json], Any]] = {
            **_PLAIN_READERS,
            "message_start": lambda data: events.MessageStart(self._cached_entry(data["entry"])),
            "message_end": lambda data: events.MessageEnd(self._cached_entry(data["entry"])),
            "turn_end": self._turn_end,
            "compaction": from_json,
        }

    def decode(self, kind: str, data: Json) -> events.Event:
        try:
            event: events.Event = self._readers[kind](data)
        except (msgspec.ValidationError, ValueError, KeyError, TypeError):
            event = cast(events.Event, from_json(data))
        return event

    def _turn_end(self, data: Json) -> events.TurnEnd:
        end = msgspec.convert(data, _TurnEnd)
        reply = None if end.entry is None else self._message(end.entry)
        return events.TurnEnd(end.turn, reply, [*map(self._message, end.tool_results)], end.error)

    def _message(self, data: Json) -> MessageEntry:
        if isinstance(entry := self._cached_entry(data), MessageEntry):
            return entry
        raise TypeError

    def _cached_entry(self, data: Json) -> MessageEntry | NoticeEntry:
        """Read an entry through the cache. It appears in a start, an end and a `turn_end` event."""
        entry = self._recent.get(data["id"])
        if entry is None or entry.source != data:
            if len(self._recent) == _RECENT:
                self._recent.clear()
            entry = self._recent[data["id"]] = read_entry(data)
        if isinstance(entry, (MessageEntry, NoticeEntry)):
            return entry
        raise TypeError
