"""Starting a new session from part of another."""

import os
import uuid
from collections.abc import Sequence
from typing import TypeAlias

from rho_fsm.entries import Entry
from rho_fsm.errors import SessionError
from rho_fsm.sessions import _lines
from rho_fsm.sessions._file import FileStore, with_header
from rho_fsm.sessions._memory import MemoryStore
from rho_fsm.sessions._store import SessionStore

Place: TypeAlias = SessionStore | str | os.PathLike[str]


def fork(source: Place, target: Place | None = None, *, at: str | None = None) -> SessionStore:
    """Copy the branch of `source` that ends at the entry with id `at` (by default, the last).

    `target` is a new path, an empty store, or None for memory. Returns its store.
    """
    # Imported late, so that reading a session does not load the state chart.
    from rho_fsm.core import branch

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
    fill(target, branch(entries, at))
    return target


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
