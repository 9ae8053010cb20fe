"""Decodes the events of a trace, in about four fifths of the time that `from_json` takes.

It is the codec's own converter, without the work of explaining a fault, and it reads each entry
once. `from_json` alone says why an event is refused.
"""

from typing import Any, cast

from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.events import Event
from rho_fsm.formats.codec import EVENT_TYPES, from_json, make_converter
from rho_fsm.formats.pi import Json, read_entry

_RECENT = 64


def _already_read(entry: object, kind: Any) -> object:
    if not isinstance(entry, kind):
        raise TypeError
    return entry


_converter = make_converter().copy(detailed_validation=False)
for _kind in (MessageEntry, MessageEntry | NoticeEntry):
    _converter.register_structure_hook(_kind, _already_read)


class EventDecoder:
    """Keeps the recent entries, since each appears in a start, an end and a `turn_end` event."""

    def __init__(self) -> None:
        self._recent: dict[str, Entry] = {}

    def decode(self, kind: str, data: Json) -> Event:
        try:
            return _converter.structure(self._with_entries_read(data), EVENT_TYPES[kind])
        except Exception:  # Without detailed validation, cattrs lets any error through.
            return cast(Event, from_json(data))

    def _with_entries_read(self, data: Json) -> Json:
        if data.get("entry"):
            data = data | {"entry": self._entry(data["entry"])}
        if data.get("tool_results"):
            data = data | {"tool_results": [*map(self._entry, data["tool_results"])]}
        return data

    def _entry(self, data: Json) -> Entry:
        entry = self._recent.get(data["id"])
        if entry is None or entry.source != data:
            if len(self._recent) == _RECENT:
                self._recent.clear()
            entry = self._recent[data["id"]] = read_entry(data)
        return entry
