"""Reading a trace: JSON Lines of our events or of pi's, from any number of sessions."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias

import msgspec

from rho_fsm._jsonl import read_lines
from rho_fsm._traces.event_decoder import EventDecoder
from rho_fsm._traces.pi_events import is_pi, translate
from rho_fsm.codec import EVENT_TYPES
from rho_fsm.errors import FormatError
from rho_fsm.events import Event

Source: TypeAlias = str | os.PathLike[str] | BinaryIO


class Record(msgspec.Struct, gc=False):
    line: int
    session_id: str | None
    data: dict[str, Any]
    event: Event | None  # None for an event of pi's that has no counterpart.
    pi: bool


def read_trace(source: Source) -> Iterator[Record]:
    """The events that we know, as they are read. Raises `FormatError` if there are none."""
    any_event = any_entry = False
    decode = EventDecoder().decode
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(open(source, "rb"))
        for line, data in read_lines(source):
            if type(data) is not dict or type(kind := data.get("type")) is not str:
                shape = "an event is a JSON object with a 'type'"
                if type(data) is dict and "journal" in data:
                    shape = "this is a journal. `rho-fsm replay` makes a trace of it"
                raise FormatError(
                    f"line {line}: {data if isinstance(data, FormatError) else shape}"
                )
            if "parentId" in data:  # Two types of entry share their names with events.
                any_entry = True
            elif (pi := is_pi(kind, data)) or kind in EVENT_TYPES:
                try:
                    event = translate(kind, data) if pi else decode(kind, data)
                except FormatError as error:
                    raise FormatError(f"line {line}: {error}") from None
                any_event, session_id = True, data.get("session_id")
                yield Record(line, None if session_id is None else str(session_id), data, event, pi)
    if not any_event:
        cause = "this is a session file" if any_entry else "it holds no event of rho-fsm or pi"
        raise FormatError(f"not a trace: {cause}. `rho-fsm run --json` writes one")
