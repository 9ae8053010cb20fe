"""Reading traces and journals, which are JSON Lines."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import msgspec

from rho_fsm import limits
from rho_fsm.errors import FormatError


def read_lines(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Each line that is not blank: its number, and its value or a `FormatError`."""
    decode, most = msgspec.json.Decoder().decode, limits.SESSION_LINE_BYTES
    for number, line in enumerate(iter(partial(file.readline, most + 1), b""), 1):
        if len(line) > most:
            raise FormatError(f"line {number} is longer than {most:,} bytes")
        try:
            yield number, decode(line)
        except (msgspec.DecodeError, ValueError, RecursionError):
            yield from _read_slowly(number, line)


def _read_slowly(number: int, line: bytes) -> Iterator[tuple[int, Any]]:
    """msgspec refuses a byte-order mark, and the lone surrogates that pi can write."""
    try:
        if text := line.decode("utf-8-sig").strip():
            yield number, json.loads(text)
    except UnicodeDecodeError:
        yield number, FormatError("it is not UTF-8 text")
    except (ValueError, RecursionError) as error:
        yield number, FormatError(f"it is not JSON ({getattr(error, 'msg', error)})")
