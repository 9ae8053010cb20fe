"""Reads any recorded source: a trace (native, pi's or AG-UI), a session file or a store."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, Protocol, TypeAlias, cast, runtime_checkable

from rho_fsm.entries import Entry
from rho_fsm.errors import FormatError
from rho_fsm.formats.codec import EVENT_TYPES
from rho_fsm.formats.foreign.conversation import FORMS, is_item
from rho_fsm.formats.jsonl import read_lines
from rho_fsm.recordings import ag_ui_wire, documents
from rho_fsm.recordings.ag_ui_events import AgUiReader
from rho_fsm.recordings.event_decoder import EventDecoder
from rho_fsm.recordings.pi_events import is_pi, translate
from rho_fsm.recordings.record import SESSION_HEADER, TORN_LINE, Record
from rho_fsm.recordings.session_events import session_records
from rho_fsm.recordings.session_file import SessionFile
from rho_fsm.recordings.sse_lines import SseLines, is_sse

_logger = logging.getLogger("rho_fsm")
_CONVERSATION = "this is a conversation, which has no events. To audit it, pass --rules to `check`"


@runtime_checkable
class Store(Protocol):
    """The part of a `SessionStore` that reading needs."""

    def load(self) -> Sequence[Entry]: ...


Source: TypeAlias = str | os.PathLike[str] | BinaryIO | Store


def read_trace(source: Source, *, partial: bool = False) -> Iterator[Record]:
    """Yield the events of a trace as they are read, or those derived from a session's last branch.

    A last line that was cut off becomes a `TORN_LINE` record: always in a session, and in a trace
    with `partial`. Raises `FormatError` for anything else that cannot be read, or for no events.
    """
    if isinstance(source, Store):
        yield from _read_store(source)
        return
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(open(source, "rb"))
        yield from _read_file(source, partial)


def is_event_or_entry(data: dict[str, Any]) -> bool:
    if not isinstance(kind := data.get("type"), str):
        return "journal" in data
    is_entry = kind == SESSION_HEADER or ("parentId" in data and "role" not in data)
    return is_entry or kind in EVENT_TYPES or kind in ag_ui_wire.TYPES or is_pi(kind, data)


def _read_store(store: Store) -> Iterator[Record]:
    entries, session_id = store.load(), getattr(store, "session_id", None)
    if not entries:
        raise FormatError(f"the session {session_id} does not exist, or is empty")
    # Number the entries as in a session file, where line 1 is the header.
    yield from session_records(1, {"id": session_id}, list(enumerate(entries, 2)))


class _LineReader:
    """Reads a file's lines, and keeps the raw bytes of the latest in `line`.

    The first line that is not blank sets the mode. If it is part of a server-sent event, the
    events' data is read from then on. If it opens an array or indented JSON, each value becomes a
    line. Otherwise lines are passed through unchanged.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._blanks = file, 0
        self._readline: Callable[[int], bytes] = self._read_first
        self.line = b""

    def _read_first(self, size: int) -> bytes:
        line = self._file.readline(size)
        if documents.is_blank(line):
            self._blanks += 1
        elif is_sse(line):
            self._readline = SseLines(self._file, line, self._blanks + 1).readline
            return self._readline(size)
        elif documents.opens_an_array(line) or documents.opens_a_document(line):
            self._readline = documents.as_lines(line, self._file, self._blanks).readline
            return self._readline(size)
        else:
            self._readline = self._file.readline
        return line

    def readline(self, size: int) -> bytes:
        self.line = line = self._readline(size)
        return line


def _read_file(file: BinaryIO, partial: bool) -> Iterator[Record]:
    decode, lines = EventDecoder().decode, _LineReader(file)
    last: Record | None = None
    torn: Record | None = None
    # pi's traces also start with a session header, so a file is a session only if it has no events.
    session = SessionFile()
    ag_ui: AgUiReader | None = None
    unknown: dict[str, Any] | None = None  # The first line that is neither an event nor an entry.
    for line, data in read_lines(cast(BinaryIO, lines)):
        if type(data) is not dict or type(kind := data.get("type")) is not str:
            cut_off = isinstance(data, FormatError) and not lines.line.endswith(b"\n")
            in_event = cut_off and last is not None and lines.line.startswith(b"{")
            if (in_event and partial) or (cut_off and last is None and session.has_header):
                torn = Record(line, None, {"type": TORN_LINE}, None, raw=lines.line)
                break
            hint = ". If it is still being written, pass --partial" if in_event else ""
            raise FormatError(f"line {line}: {_fault(data)}{hint}")
        if last is None and kind in ag_ui_wire.TYPES and not session.has_header:
            ag_ui = AgUiReader()
        if ag_ui:
            for last in ag_ui.read(line, data, lines.line):
                yield last
            continue
        is_event = (pi := is_pi(kind, data)) or kind in EVENT_TYPES
        if last is None and session.take(line, data, is_event):
            continue
        if is_event and "parentId" not in data:
            try:
                event = translate(kind, data) if pi else decode(kind, data)
            except FormatError as error:
                raise FormatError(f"line {line}: {error}") from None
            name = data.get("session_id")
            last = Record(line, None if name is None else str(name), data, event, pi, lines.line)
            yield last
        elif last is None and (unknown is None or is_item(data)):
            unknown = data
    if last is None:
        for last in session.records():
            yield last
    if last is None:
        raise FormatError(_why_empty(unknown))
    if torn:
        _logger.warning("line %d, the last, is incomplete and is left out", torn.line)
        torn.session_id, torn.stored = last.session_id, last.stored
        yield torn


def _fault(data: Any) -> str:
    if isinstance(data, FormatError):
        return str(data)
    if type(data) is dict and "journal" in data:
        return "this is a journal. `rho-fsm replay` makes a trace of it"
    is_list = type(data) is list and any(map(is_item, data))
    if is_list or is_item(data) or (type(data) is dict and "messages" in data):
        return _CONVERSATION
    return "an event or an entry is a JSON object with a 'type'"


def _why_empty(unknown: dict[str, Any] | None) -> str:
    if unknown and is_item(unknown):
        return _CONVERSATION
    why = "not a trace or a session: it holds no event or entry of rho-fsm, pi or AG-UI. "
    if unknown:
        why += f"The type {unknown['type'][:80]!r} is of a form that rho-fsm does not know. "
        return f"{why}It also reads {FORMS}"
    return f"{why}`rho-fsm run --json` writes a trace, and `--session` a session"
