"""Reads a saved response of server-sent events as if it were JSON Lines."""

import re
from typing import BinaryIO

from rho_fsm import limits
from rho_fsm.errors import FormatError

_BOM = b"\xef\xbb\xbf"
_is_field = re.compile(rb"(data|event|id|retry)?:").match


def is_sse(first_line: bytes) -> bool:
    return bool(_is_field(first_line.removeprefix(_BOM)))


class SseLines:
    """Returns each event's data as one line.

    Every other line is returned as a blank, so that line numbers still match the file. The last
    event has no line end if the file has none.
    """

    def __init__(self, file: BinaryIO, first_line: bytes, number: int) -> None:
        self._readline, self._number = file.readline, number - 1
        self._ahead = first_line.removeprefix(_BOM)
        self._blanks = 0  # Blank lines still to return, one for each line that was joined.

    def readline(self, size: int) -> bytes:
        if self._blanks:
            self._blanks -= 1
            return b"\n"
        if not (line := self._next(size)).startswith(b"data:"):
            if line.strip() and not _is_field(line) and line.endswith(b"\n"):
                raise FormatError(f"line {self._number}: it is not part of a server-sent event")
            return line if len(line) >= size else line and b"\n"
        data, last = bytearray(line[5:].strip()), line
        while (line := self._next(size)).strip():
            self._blanks += 1
            if line.startswith(b"data:"):
                data += b" " + line[5:].strip()
                last = line
            if max(len(data), len(line)) > limits.SESSION_LINE_BYTES:
                raise FormatError(f"line {self._number}: its event is too long")
        self._blanks += bool(line)
        if bytes(data) in (b"", b"[DONE]"):
            return b"\n"
        return bytes(data) + b"\n" * last.endswith(b"\n")

    def _next(self, size: int) -> bytes:
        line, self._ahead = self._ahead or self._readline(size), b""
        self._number += 1
        return line
