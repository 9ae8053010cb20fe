"""Starting a new session from part of another."""

import os
import uuid
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, TypeAlias

from attrs import evolve

from rho_fsm.base import times
from rho_fsm.entries import Entry, MessageEntry, is_reply
from rho_fsm.errors import SessionError
from rho_fsm.formats import records
from rho_fsm.messages import Text, ToolResultMessage
from rho_fsm.sessions import _lines
from rho_fsm.sessions._file import FileStore, with_header
from rho_fsm.sessions._memory import MemoryStore
from rho_fsm.sessions._store import SessionStore

if TYPE_CHECKING:
    from rho_fsm.core import OpenCalls

Place: TypeAlias = SessionStore | str | os.PathLike[str]

_NOT_RUN = "This call was not run."
_IN_DOUBT = (
    "This conversation was forked while the call was open, so its outcome is unknown. Check before "
    "you repeat it."
)


def fork(source: Place, target: Place | None = None, *, at: str | None = None) -> SessionStore:
    """Copy the branch of `source` that ends at the entry with id `at` (by default, the last).

    `target` is a new path, an empty store, or None for memory. Returns its store. A call that is
    open at that entry is closed in the copy, as of unknown outcome.
    """
    # Imported late, so that reading a session does not load the state chart.
    from rho_fsm.core import branch, outline_of

    if isinstance(source, str | os.PathLike):
        source = FileStore(source)
    entries = source.load()
    if not entries:
        raise SessionError(f"{_name(source)} is missing or empty, so there is nothing to fork")
    if at is not None and all(entry.id != at for entry in entries):
        raise SessionError(f"{_name(source)} has no entry with the id {at!r}")
    if target is None:
        target = MemoryStore()
    elif isinstance(target, str | os.PathLike):
        header = _lines.new_header(str(uuid.uuid4()))
        if isinstance(source, FileStore):
            header["parentSession"] = str(source.path)
        target = with_header(target, header)
    copied = branch(entries, at)
    if open := outline_of(copied).open:
        _close(open, copied, branch(entries))
    fill(target, copied)
    return target


def _close(open: "OpenCalls", copied: list[Entry], source: Sequence[Entry]) -> None:
    """End the open calls, which the source may have run since, or may yet run."""
    answers = {answer.message.call_id: answer for answer in open.answers}
    start = next((at for at, e in enumerate(source) if e.id == copied[-1].id), len(source))
    later = list(takewhile(lambda entry: not is_reply(entry), source[start + 1 :]))
    for entry in later:  # These say with which arguments and approvals the source ran a call.
        if isinstance(
            records.record_in(entry), records.Asked | records.Decided | records.ToolStart
        ):
            copied.append(evolve(entry, id=_new_id(), parent_id=copied[-1].id))
    ends = {
        entry.message.call_id: (entry.message.outcome, entry.timestamp)
        for entry in later
        if isinstance(entry, MessageEntry) and entry.message.role == "toolResult"
    }
    for call in open.calls:
        if (answer := answers.get(call.id)) and answer.entry:
            continue
        outcome, ended = ends.get(call.id, ("unknown", times.now()))
        never_acts = outcome == "no_effect"
        closed = ToolResultMessage(
            call.id,
            call.name,
            (Text(_NOT_RUN if never_acts else _IN_DOUBT),),
            is_error=True,
            outcome="no_effect" if never_acts else "unknown",
            cause="cancelled" if never_acts else "interrupted",
        )
        place = _new_id(), copied[-1].id, ended
        copied.append(MessageEntry(*place, answer.message if answer else closed))


def _new_id() -> str:
    return f"fork-{uuid.uuid4().hex[:12]}"


def fill(target: SessionStore, entries: Sequence[Entry]) -> None:
    target.lock()
    try:
        if target.load():
            raise SessionError(f"{_name(target)} already has entries. Give a new one.")
        target.append(entries)
    finally:
        target.unlock()


def _name(store: SessionStore) -> str:
    return str(store.path) if isinstance(store, FileStore) else f"session {store.session_id}"
