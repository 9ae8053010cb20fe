"""Reads a file that is JSON, indented or an array, as if it were JSON Lines."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from rho_fsm import limits
from rho_fsm.errors import FormatError
from rho_fsm.formats.jsonl import read_lines

_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder().raw_decode


def opens_an_array(first_line: bytes) -> bool:
    return first_line.decode("utf-8-sig", "replace").lstrip().startswith("[")


def opens_a_document(first_line: bytes) -> bool:
    """Whether the line begins a value that goes on in the next."""
    text = first_line.decode("utf-8-sig", "replace").lstrip()
    if not text.startswith(("{", "[")):
        return False
    try:
        _decode(text)
    except json.JSONDecodeError as error:
        return error.pos == len(text) and text.endswith("\n")
    except (ValueError, RecursionError):
        pass
    return False


def read_values(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """As `read_lines`, for JSON too. An array that is the whole file gives its items."""
    start = file.tell()
    while (first := file.readline(limits.SESSION_LINE_BYTES)) and is_blank(first):
        pass
    if opens_a_document(first) or (opens_an_array(first) and not next(read_lines(file), None)):
        file.seek(start)
        return ((line, value) for line, value, _ in _split(b"", file))
    file.seek(start)
    return read_lines(file)


def as_lines(start: bytes, rest: BinaryIO, blanks: int) -> BinaryIO:
    """Each value on the line where it begins, or on the next that is free."""
    lines: list[str] = [""] * blanks
    for line, _, text in _split(b"\n" * blanks + start, rest):
        lines += [""] * (line - 1 - len(lines))
        lines.append(text.replace("\n", " "))
    return io.BytesIO("".join([f"{each}\n" for each in lines[blanks:]]).encode())


def is_blank(line: bytes) -> bool:
    return not line.decode("utf-8-sig", "replace").strip()


def _split(start: bytes, rest: BinaryIO) -> list[tuple[int, Any, str]]:
    """Each value's line, the value and its text. Values may follow each other, as from `jq`."""
    most = limits.SESSION_LINE_BYTES
    if len(data := start + rest.read(most + 1)) > most:
        raise FormatError(
            f"it is JSON of over {most:,} bytes. Save it as JSON Lines, which may have any size"
        )
    try:
        text = data.decode("utf-8-sig")
        found = list(_values(text, 0, len(text), 0))
        if len(found) == 1 and isinstance(found[0][1], list):
            found = list(_values(text, text.index("[") + 1, text.rindex("]"), 1))
    except UnicodeDecodeError:
        raise FormatError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise FormatError(f"line {error.lineno}: it is not JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not JSON ({error})") from None
    return found


def _values(text: str, at: int, stop: int, commas: int) -> Iterator[tuple[int, Any, str]]:
    line, counted = 1, 0
    while (at := _after_space(text, at)) < stop:
        value, end = _decode(text, at)
        line, counted = line + text.count("\n", counted, at), at
        yield line, value, text[at:end]
        at = _after_space(text, end) + commas


def _after_space(text: str, at: int) -> int:
    return match.end() if (match := _SPACE.match(text, at)) else at
