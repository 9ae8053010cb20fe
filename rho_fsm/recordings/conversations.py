"""Reads files of other programs' conversations, which are JSON Lines of `{"messages": [...]}`."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, cast

from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.formats.foreign_messages import read_messages
from rho_fsm.formats.jsonl import read_lines
from rho_fsm.messages import Message
from rho_fsm.recordings.reader import Source, Store

_EVENTS_WITH_MESSAGES = ("agent_end", "MESSAGES_SNAPSHOT")  # pi's and AG-UI's.
_FORM = 'each line must be one whole conversation, as {"messages": [...]}'


@contextlib.contextmanager
def rewindable(source: Source) -> Iterator[BinaryIO | Store]:
    """Yield the source in a form that can be read more than once. A pipe is copied to disk."""
    if isinstance(source, Store):
        yield source
        return
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(open(source, "rb"))
        elif isinstance(source, io.TextIOBase) or not hasattr(source, "readline"):
            raise ConfigError(
                "the source is a path, a file opened with 'rb' or a session's store, not a "
                f"{type(source).__name__}. `sessions.from_messages` makes a store of messages"
            )
        if not source.seekable():
            copy = cast(BinaryIO, stack.enter_context(tempfile.TemporaryFile()))
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            source = copy
        yield source


def holds_conversations(source: BinaryIO | Store) -> bool:
    """Whether the first line is meant as a conversation, and not as an event or an entry."""
    if isinstance(source, Store):
        return False
    start = source.tell()
    _, first = next(read_lines(source), (0, None))
    source.seek(start)
    if isinstance(first, FormatError):
        opening = source.readline(8).decode("utf-8-sig", "replace").strip()
        source.seek(start)
        # Indented JSON. `read_conversations` explains the right format.
        return opening in ("{", "[")
    if not isinstance(first, dict):
        return isinstance(first, list)
    if "messages" in first:
        return first.get("type") not in _EVENTS_WITH_MESSAGES
    return "type" not in first and "journal" not in first


def read_conversations(file: BinaryIO) -> Iterator[tuple[int, list[Message]]]:
    """Yield each conversation with its line number."""
    for line, data in read_lines(file):
        try:
            if isinstance(data, FormatError):
                raise FormatError(f"{data}: {_FORM}")
            if not isinstance(data, dict) or "messages" not in data:
                raise FormatError(f"it has no 'messages': {_FORM}")
            messages = read_messages(data["messages"])
        except FormatError as error:
            raise FormatError(f"line {line}: {error}") from None
        yield line, messages
