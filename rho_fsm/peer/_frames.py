"""Encodes and checks the envelope of a frame, and splits a byte stream into lines."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from rho_fsm.base.text import plain
from rho_fsm.errors import FormatError

VERSION = 1
ROOT = "root"
USER = "user"

_ID = re.compile(rb'[{,]\s*"id"\s*:\s*(\d{1,20})\s*[,}]')
_ADDRESS = re.compile(r"[\w:.@/-]{1,128}")
_KEPT_END_BYTES = 4096
# JSON allows these characters unescaped, but terminals or line readers treat them as controls.
_UNSAFE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def body_of(value: msgspec.Struct) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except UnicodeEncodeError:
        data = msgspec.json.encode(plain(value))
    if data.isascii() and b"\x7f" not in data:
        return data
    return _UNSAFE.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)


def frame(body: bytes, **envelope: int | str | None) -> bytes:
    """Build one line. The body is already encoded, because many clients may get the same one."""
    present = {key: value for key, value in envelope.items() if value is not None}
    return b"%b,%b\n" % (msgspec.json.encode({"v": VERSION, **present})[:-1], body[1:])


class Line(NamedTuple):
    data: bytes  # For an oversized line, this holds only the start and the end.
    oversized: bool = False

    def parse(self) -> dict[str, Any]:
        try:
            value = msgspec.json.decode(self.data)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"the line is not JSON in UTF-8: {error}") from None
        if not isinstance(value, dict):
            raise FormatError("a frame is a JSON object")
        return value

    def salvage_id(self) -> int | None:
        found = _ID.search(self.data)
        return int(found[1]) if found else None


class Splitter:
    """Splits chunks into lines, and skips blank ones.

    It buffers the unfinished line. Once that passes `limit` bytes it is oversized, and only its
    start and end are kept until the line ends.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._held = bytearray()
        self._oversized = False

    def feed(self, chunk: bytes) -> Iterator[Line]:
        """Yield the lines that `chunk` completes. An empty chunk marks the end of the input."""
        *whole, rest = (chunk or b"\n").split(b"\n")
        for piece in whole:
            self._hold(piece)
            line = Line(bytes(self._held).removeprefix(codecs.BOM_UTF8).strip(), self._oversized)
            self._held, self._oversized = bytearray(), False
            if line.data or line.oversized:
                yield line
        self._hold(rest)

    def _hold(self, piece: bytes) -> None:
        self._held += piece
        if self._oversized or len(self._held) > self._limit:
            self._held = self._held[:_KEPT_END_BYTES] + self._held[-_KEPT_END_BYTES:]
            self._oversized = True


def id_of(fields: dict[str, Any]) -> int | None:
    value = fields.get("id")
    return value if type(value) is int and 0 <= value < 2**64 else None


def address_in(fields: dict[str, Any], key: str) -> str | None:
    value = fields.get(key)
    if value is None or (isinstance(value, str) and _ADDRESS.fullmatch(value)):
        return value
    raise FormatError(f"`{key}` must be an address, such as root or agent:w1")


def check_envelope(fields: dict[str, Any]) -> None:
    if type(fields.get("v")) is not int or fields["v"] != VERSION:
        raise FormatError(f"this server speaks version {VERSION}: `v` must be {VERSION}")
    if id_of(fields) is None:
        raise FormatError("a request needs an `id`, which is a whole number, 0 or more")
