"""A record of the core's inputs, from which a run can be stepped again.

JSON Lines: `{"journal": 1, "session_id", "state"}`, then `{"time", "input"}` for each step. Another
header starts afresh, as when a later process adds to the file.
"""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from rho_fsm.core import State, Step, inputs, step
from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.events import Event
from rho_fsm.formats.jsonl import read_lines
from rho_fsm.runtime._instrument import Instrument, SessionView

VERSION = 1
_HEADER_START = b'{"journal":'
# A full disk or a kill may have cut the first header short.
_STARTS_OF_A_HEADER = {_HEADER_START[:length] for length in range(len(_HEADER_START) + 1)}
_BATCH = 1000
_HOW_TO_RECORD = "record a journal with run --journal FILE"
_log = logging.getLogger("rho_fsm")


class Journal(Instrument):
    """Deltas are written in batches, and all else at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self._state: State | None = None
        self._unwritten: list[bytes] = []
        if not self._path.parent.is_dir() or self._path.is_dir():
            raise ConfigError(f"the journal {path} must be a file in a folder that exists")
        if not os.access(self._path if self._path.exists() else self._path.parent, os.W_OK):
            raise ConfigError(f"cannot write the journal {path}: permission denied")
        if self._path.exists():
            with self._path.open("rb") as file:
                if file.read(len(_HEADER_START)).partition(b"\n")[0] not in _STARTS_OF_A_HEADER:
                    raise ConfigError(f"{path} is not a journal: choose another file to record in")

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        codec = _codec()
        if before is not self._state:
            session_id = session.session_id
            self._add({"journal": VERSION, "session_id": session_id, "state": codec.dump(before)})
        self._add({"time": now, "input": codec.dump(input)})
        self._state = step.state
        if (
            not isinstance(input, inputs.ModelDelta | inputs.ArgumentsDelta)
            or len(self._unwritten) >= _BATCH
        ):
            try:
                self._write()
            except OSError as error:
                _log.warning("the journal %s has a gap: %s", self._path, error.strerror)

    def _add(self, record: dict[str, Any]) -> None:
        self._unwritten.append(msgspec.json.encode(record) + b"\n")

    def _write(self) -> None:
        lines, self._unwritten = self._unwritten, []
        state, self._state = self._state, None  # If this fails, the next step gets a header.
        with open(self._path, "a+b", 0, opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            # A killed process may have left an incomplete last line.
            torn = file.read(1) not in (b"", b"\n")
            data = memoryview(b"\n" * torn + b"".join(lines))
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)  # A part of a line would spoil the replay of later runs.
                raise
        self._state = state


def replay(path: str | os.PathLike[str]) -> Iterator[tuple[str, float, Event]]:
    """Step a journal's inputs again. Yields each event with its session's id and its time."""
    state: State | None = None
    session_id, torn = "", None
    with open(path, "rb") as file:
        for number, record in read_lines(file):
            header = isinstance(record, dict) and "journal" in record
            # A killed process leaves only its last line incomplete, so a header must follow.
            if torn and not header:
                raise torn
            _warn_if_torn(torn)
            torn = None
            try:
                if isinstance(record, FormatError) and state is not None:
                    torn = FormatError(f"{path}, line {number}: {record}")
                    continue
                if header:
                    state, session_id = _read_header(record), str(record.get("session_id"))
                    continue
                if state is None or not isinstance(record, dict) or "input" not in record:
                    cause = f": {record}" if isinstance(record, FormatError) else ""
                    raise FormatError(f"this is not a journal{cause}; {_HOW_TO_RECORD}")
                state, _, events, _ = step(state, _codec().load(record["input"], inputs.Input))
                time = msgspec.convert(record.get("time", 0.0), float)
            except (ValueError, AssertionError, LookupError) as error:
                raise FormatError(f"{path}, line {number}: {error}") from None
            for event in events:
                yield session_id, time, event
    _warn_if_torn(torn)
    if state is None:
        raise FormatError(f"{path} is empty; {_HOW_TO_RECORD}")


def _codec() -> ModuleType:
    """Imported late, because most programs keep no journal and cattrs is slow to load."""
    from rho_fsm.core import codec

    return codec


def _warn_if_torn(torn: FormatError | None) -> None:
    if torn:
        _log.warning("%s. It was passed over, as a line torn by a kill", torn)


def _read_header(record: dict[str, Any]) -> State:
    if not isinstance(version := record["journal"], int | float) or version < VERSION:
        raise FormatError(f"the journal's version should be a number from 1, not {version!r}")
    if version != VERSION:
        raise FormatError(f"journal version {version} needs a newer rho-fsm")
    state: State = _codec().load(record.get("state"), State)
    return state
