"""Reads a session file's entries with their line numbers, in one pass, so a pipe works too."""

from collections.abc import Iterator

from rho_fsm.entries import CompactionEntry, Entry, ModelChangeEntry
from rho_fsm.errors import FormatError
from rho_fsm.formats.pi import Json, read_entry
from rho_fsm.recordings.record import SESSION_HEADER, Record
from rho_fsm.recordings.session_events import session_records

_NEWEST_VERSION = 3


class SessionFile:
    """Collects lines with `take`, and parses them in `records`.

    Nothing is validated until then, because the file may still turn out to be a trace.
    """

    def __init__(self) -> None:
        self._lines: list[tuple[int, Json]] = []

    @property
    def has_header(self) -> bool:
        return bool(self._lines) and self._lines[0][1]["type"] == SESSION_HEADER

    def take(self, line: int, data: Json, named_as_event: bool) -> bool:
        """Keep the line if it belongs to a session, and return whether it does."""
        if "parentId" in data or data["type"] == SESSION_HEADER:
            ours = True
        # Two entry types share their names with events, and in version 1 they have no `parentId`.
        elif named_as_event:
            shared = data["type"] in (CompactionEntry.type, ModelChangeEntry.type)
            ours = shared and self.has_header and "timestamp" in data
        else:
            ours = self.has_header
        if ours:
            self._lines.append((line, data))
        return ours

    def records(self) -> Iterator[Record]:
        if not self._lines:
            return
        (line, header), *rest = self._lines
        if not self.has_header:
            raise FormatError(f"line {line}: this session file lacks its header line")
        if self._version not in range(1, _NEWEST_VERSION + 1):
            raise FormatError(
                f"line {line}: the session's version is {self._version!r}, and this rho-fsm reads "
                f"versions 1 to {_NEWEST_VERSION}"
            )
        if not rest:
            raise FormatError("the session is empty: it holds no event or entry")
        entries = [(at, self._entry(at, index, data)) for index, (at, data) in enumerate(rest, 1)]
        yield from session_records(line, header, entries)

    @property
    def _version(self) -> object:
        return self._lines[0][1].get("version", 1)

    def _entry(self, line: int, index: int, data: Json) -> Entry:
        if data["type"] == SESSION_HEADER:
            raise FormatError(f"line {line}: a second session starts here. Give one at a time")
        if self._version == 1:
            data |= {"id": f"{index:08x}", "parentId": f"{index - 1:08x}" if index > 1 else None}
        try:
            return read_entry(data)
        except FormatError as error:
            raise FormatError(f"line {line}: {error}") from None
