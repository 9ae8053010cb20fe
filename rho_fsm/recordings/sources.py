"""Chooses the reader for a recording of any format."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, TypeAlias, cast

from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.formats.foreign.conversation import is_item
from rho_fsm.formats.jsonl import read_lines
from rho_fsm.recordings.conversations import (
    Saved,
    conversation_records,
    holds_conversations,
    read_conversations,
)
from rho_fsm.recordings.reader import Source, Store, read_trace
from rho_fsm.recordings.record import Record

# A conversation in memory is a list of messages, or `{"messages": [...]}` with its labels.
Sources: TypeAlias = Source | Mapping[str, Any] | Iterable[Any]


def read_recording(
    source: Source, *, partial: bool = False, in_full: bool = False
) -> Iterator[Record]:
    """The records of a trace, a session or a file of conversations.

    `partial` is as for `read_trace`, and `in_full` as for `session_records`.
    """
    with rewindable(source) as opened:
        if holds_conversations(opened):
            yield from read_conversations(cast(BinaryIO, opened), partial, in_full)
            return
        last_lines = {} if isinstance(opened, Store) else _last_lines(opened)
        for record in read_trace(opened, partial=partial):
            record.is_last = bool(record.raw) and record.line == last_lines.get(record.session_id)
            yield record


def _last_lines(file: BinaryIO) -> dict[str | None, int]:
    """Where each session of our own trace ends, so that an audit need not keep them all."""
    start = file.tell()
    found: dict[str | None, int] = {}
    for line, data in read_lines(file):
        if type(data) is dict and (name := data.get("session_id")) is not None:
            found[str(name)] = line
        elif not found and (type(data) is not dict or "parentId" in data or "threadId" in data):
            break  # It is in another format.
    file.seek(start)
    return found


def read_each(sources: Sources, *, partial: bool) -> Iterator[tuple[str | None, Iterator[Record]]]:
    """The records of each source, with its path if it is one file among several."""
    if _is_file_or_store(sources) or not isinstance(sources, Iterable):
        yield None, read_recording(cast(Source, sources), partial=partial)
        return
    listed = [sources] if isinstance(sources, Mapping) else list(sources)
    if not listed:
        raise ConfigError("the list of sources is empty, so there is nothing to audit")
    items: list[Any] = [listed] if _is_one_conversation(listed) else listed
    for index, each in enumerate(items):
        if isinstance(each, Mapping | list | tuple):
            try:
                found = conversation_records(Saved(each, index + 1), index + 1)
            except FormatError as error:
                raise FormatError(f"conversation {index + 1}: {error}") from None
            yield None, found
        else:
            path = os.fspath(each) if isinstance(each, str | os.PathLike) else None
            yield path, read_recording(each, partial=partial)


def _is_file_or_store(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike | Store) or hasattr(source, "readline")


def _is_one_conversation(listed: list[Any]) -> bool:
    """Whether the list holds messages, and not sources."""
    if isinstance(first := listed[0], Mapping):
        return "messages" not in first and (any(map(is_item, listed)) or "resourceSpans" in first)
    return not isinstance(first, list | tuple) and any(
        hasattr(first, name) for name in ("role", "type", "kind")
    )


def only_conversation(source: Iterable[Record], number: int) -> Iterator[Record]:
    """The records of the conversation that has this place in an audit of the source."""
    met: dict[str | None, int] = {}
    for record in source:
        place = met.setdefault(record.session_id, len(met) + 1)
        if place == number:
            yield record
        elif record.stored and place > number:
            return
    if not 0 < number <= len(met):
        raise ConfigError(f"there is no conversation {number}: the file has {len(met):,}")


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
                f"{type(source).__name__}"
            )
        if not source.seekable():
            copy = cast(BinaryIO, stack.enter_context(tempfile.TemporaryFile()))
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            source = copy
        yield source
