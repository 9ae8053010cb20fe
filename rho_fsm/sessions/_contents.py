"""The parsed contents of a session file, updated incrementally as the file grows."""

import codecs
import copy
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from rho_fsm import limits
from rho_fsm.entries import Entry
from rho_fsm.errors import FormatError, SessionError
from rho_fsm.formats.pi import Json
from rho_fsm.sessions import _lines
from rho_fsm.sessions._log import Log

_BLOCK_BYTES = 2**18


class Contents:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.header: Json | None = None
        self.version = _lines.VERSION
        self.log = Log()
        self.end = 0  # The offset after the last whole line.
        self.torn = b""  # An incomplete record after that offset.
        self.lacks_newline = False
        self._line_count = 0
        self._checksum = 0  # Of all the bytes before `end`.

    def copy(self) -> "Contents":
        twin = copy.copy(self)
        twin.log = self.log.copy()
        return twin

    def starts(self, file: BinaryIO) -> bool:
        """Whether `file` still begins with what was read."""
        if self.lacks_newline or self.header is None:
            return False
        checksum = 0
        for offset in range(0, self.end, _BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, self.end - offset)), checksum)
        return checksum == self._checksum

    def read_on(self, file: BinaryIO) -> None:
        file.seek(self.end)
        self.torn = b""
        while line := file.readline(limits.SESSION_LINE_BYTES + 1):
            record = line if self.end else line.removeprefix(codecs.BOM_UTF8)
            try:
                _lines.check_length(line)
                if record and not record.isspace():
                    self._add_record(_lines.decode(record), len(record))
            except FormatError as error:
                if not self._is_torn(record, error):
                    raise self._refusal(error) from None
                self.torn = line
                return
            self._advance_past(line)
            if self.lacks_newline:
                return  # Whatever a writer has added since belongs to this same line.

    def wrote(self, lines: Sequence[bytes], entries: Sequence[Entry]) -> None:
        """Record lines that the store has just written, without reading them back."""
        if self.lacks_newline:
            self.end, self._checksum = self.end + 1, zlib.crc32(b"\n", self._checksum)
        for line in lines:
            self._advance_past(line)
        self.log.extend(entries)
        self.torn = b""

    def _advance_past(self, line: bytes) -> None:
        self._checksum = zlib.crc32(line, self._checksum)
        self.end += len(line)
        self._line_count += 1
        self.lacks_newline = not line.endswith(b"\n")

    def _add_record(self, data: Json, line_length: int) -> None:
        if self.header is None:
            self._set_header(data)
            return
        if self.version < _lines.VERSION:
            _lines.upgrade(data, self.version, len(self.log) + 1)
        self.log.extend((_lines.read_entry(data, line_length),))

    def _set_header(self, data: Json) -> None:
        version = data.get("version", 1)
        if data.get("type") != "session":
            raise FormatError('it is not a header, with "type": "session"')
        if type(version) is not int or version < 1:
            raise FormatError("the header's version is not a whole number from 1 up")
        if version > _lines.VERSION:
            raise SessionError(
                f"{self._path} is a version {version} session, and this rho-fsm reads up to "
                f"version {_lines.VERSION}. Upgrade rho-fsm to open it."
            )
        if not isinstance(data.get("id"), str):
            raise FormatError("the header has no id")
        self.header, self.version = data, version

    def _is_torn(self, record: bytes, error: FormatError) -> bool:
        if record.endswith(b"\n") or not isinstance(error, _lines.NotJsonError):
            return False
        # Without a header, repair the file only if it begins like one. It may be some other file.
        start = _lines.HEADER_START
        return self.header is not None or start.startswith(record[: len(start)])

    def _refusal(self, error: FormatError) -> SessionError:
        line = f"line {self._line_count + 1}"
        if self.header is None:
            return SessionError(
                f"{self._path} is not a session file ({line}: {error}). "
                "Give the path of a session, or a new path to start one."
            )
        return SessionError(
            f"{self._path} is damaged at {line}: {error}. "
            "Correct that line, or cut a copy of the file off before it."
        )
