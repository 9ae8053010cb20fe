"""The lines of a session as bytes: a header, then entries."""

import json
import os
import time
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec

from rho_fsm import limits
from rho_fsm.base.text import mend
from rho_fsm.entries import Entry
from rho_fsm.errors import FormatError
from rho_fsm.formats import pi
from rho_fsm.formats.pi import Json

VERSION = 3
HEADER_START = b'{"type":"session"'

# Leaves room for the entry that wraps a value of the maximum depth.
_DEPTH = 2 * limits.JSON_DEPTH
_TOO_DEEP = f"JSON is nested more than {_DEPTH} levels deep"
# A longer line is mostly text, which its entry and its parsed JSON share.
_SHORT_LINE_BYTES = 2_000
_BAD_NUMBER = "it holds a number that is not finite, or too large"


class NotJsonError(FormatError):
    """The line does not start with a complete JSON value, as after an interrupted write."""


def check_length(line: bytes) -> None:
    if len(line) > limits.SESSION_LINE_BYTES:
        raise FormatError(f"a line is longer than {limits.SESSION_LINE_BYTES:,} bytes")


def encode(data: Json) -> bytes:
    try:
        line = msgspec.json.encode(data)
    except UnicodeEncodeError:
        line = _mended(data)
    line += b"\n"
    check_length(line)
    return line


def decode(line: bytes) -> Json:
    try:
        data = _parse(line)
    except RecursionError:
        raise FormatError(_TOO_DEEP) from None
    if not isinstance(data, dict):
        raise FormatError("it is not a JSON object")
    if line.count(b"{") + line.count(b"[") > _DEPTH:
        _check_depth(data)
    return data


def _parse(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except ValueError:
        pass  # msgspec refuses the escape of a lone surrogate, which pi can write.
    try:
        text = line.decode().lstrip()
        data, end = json.JSONDecoder().raw_decode(text)
    except UnicodeDecodeError:
        raise NotJsonError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise NotJsonError(f"it is not JSON ({error.msg}, column {error.pos + 1})") from None
    except ValueError:
        raise FormatError(_BAD_NUMBER) from None
    if text[end:].strip():
        raise FormatError("more follows its JSON value, with no line feed between")
    try:
        return msgspec.json.decode(_mended(data))
    except ValueError:
        raise FormatError(_BAD_NUMBER) from None


def _mended(data: Any) -> bytes:
    return mend(json.dumps(data, ensure_ascii=False, separators=(",", ":"))).encode()


def _check_depth(data: Json) -> None:
    level: list[Any] = [data]
    for _ in range(_DEPTH):
        level = [
            item
            for holder in level
            for item in (holder.values() if isinstance(holder, dict) else holder)
            if isinstance(item, (dict, list))
        ]
        if not level:
            return
    raise FormatError(_TOO_DEEP)


def read_entry(data: Json, line_length: int) -> Entry:
    if data.get("type") == "session":
        raise FormatError("it is a second session header")
    entry = pi.read_entry(data)
    if line_length < _SHORT_LINE_BYTES:
        pi.pack_source(entry)
    return entry


def encode_entries(entries: Sequence[Entry]) -> tuple[list[bytes], list[Entry]]:
    """The lines, and the entries as a reader will find them.

    Each line is read back, so that we never write one that would make the session unreadable.
    """
    lines, stored = [], []
    for entry in entries:
        try:
            line = encode(pi.line_of(entry))
        except RecursionError:
            raise FormatError(_TOO_DEEP) from None
        except (TypeError, OverflowError) as error:
            raise FormatError(f"entry {entry.id} has no JSON form ({error})") from None
        read_back = read_entry(decode(line), len(line))
        lines.append(line)
        stored.append(entry if read_back == entry else read_back)
    return lines, stored


def new_header(session_id: str | None = None) -> Json:
    try:
        folder = os.getcwd()
    except FileNotFoundError:  # The working directory has been deleted.
        folder = os.sep
    now = pi.iso(time.time_ns() // 1_000_000)
    return {
        "type": "session",
        "version": VERSION,
        "id": session_id or str(uuid.uuid4()),
        "timestamp": now,
        "cwd": folder,
    }


def current_header(header: Json) -> Json:
    return {"type": "session"} | header | {"version": VERSION}


def upgrade(data: Json, version: int, index: int) -> None:
    """Make the `index`th entry of an older file, counting from 1, one of version 3."""
    if version < 2:
        # Derive the id from the entry's position, so that every reader gets the same id.
        data["id"] = f"{index:08x}"
        data["parentId"] = f"{index - 1:08x}" if index > 1 else None
        if data.get("type") == "compaction" and type(data.get("firstKeptEntryIndex")) is int:
            data["firstKeptEntryId"] = f"{data.pop('firstKeptEntryIndex'):08x}"
    message = data.get("message")
    if isinstance(message, dict) and message.get("role") == "hookMessage":
        message["role"] = "custom"
