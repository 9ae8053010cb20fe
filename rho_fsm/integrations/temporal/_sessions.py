"""A worker's access to the session store.

No lock is held between activities, so any worker can run a session's next activity.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rho_fsm.core import Conversation
from rho_fsm.entries import Entry
from rho_fsm.errors import SessionError
from rho_fsm.formats.codec import to_json
from rho_fsm.sessions import SessionStore

if TYPE_CHECKING:
    from rho_fsm.runtime.driving.ledger_log import LedgerLog


class OvertakenError(SessionError):
    """The log is not the one that the workflow knows. Trying again cannot help."""


class Session:
    """What a worker keeps between a session's activities, so that each reads only what is new."""

    def __init__(self, store: SessionStore) -> None:
        self.request_cache: dict[Any, Any] = {}
        self._store = store
        self._conversation = Conversation()
        self._mutex = threading.Lock()

    def load(self) -> Sequence[Entry]:
        with self._mutex:
            return self._store.load()

    def load_as_writer(self, ledger: "LedgerLog | None" = None) -> Sequence[Entry]:
        with self._locked() as log:
            return ledger.catch_up(self._store, log) if ledger else log

    def append(self, entries: Sequence[Entry], ledger: "LedgerLog | None" = None) -> None:
        """Append the entries, unless an earlier attempt has already written them."""
        with self._locked() as log:
            parent = entries[0].parent_id
            start = 0 if parent is None else self.index_of(log, parent) + 1
            earlier, later = log[:start], log[start:]
            if later and list(map(to_json, later[: len(entries)])) != list(map(to_json, entries)):
                raise OvertakenError(
                    f"another writer added to session {self._store.session_id} during this run"
                )
            write = None if later else partial(self._store.append, entries)
            # If the log has gone on past these entries, so has the ledger.
            if ledger and len(later) <= len(entries) and ledger.is_concerned(earlier, entries):
                ledger.around(self._store, earlier, entries, write)
            elif write:
                write()

    def conversation(self, log: Sequence[Entry], leaf: str | None) -> Conversation:
        """The log up to `leaf`. If the log has only grown, messages built earlier are reused."""
        wanted = log[: 0 if leaf is None else self.index_of(log, leaf) + 1]
        known = self._conversation.entries
        new = wanted[len(known) :]
        in_line = known and all(
            child.parent_id == parent.id
            for parent, child in zip([known[-1], *new], new, strict=False)
        )
        if in_line and len(known) <= len(wanted) and wanted[len(known) - 1] is known[-1]:
            known += new
        else:
            self._conversation = Conversation(wanted)
        return self._conversation

    def index_of(self, log: Sequence[Entry], entry_id: str) -> int:
        for index in reversed(range(len(log))):
            if log[index].id == entry_id:
                return index
        raise OvertakenError(
            f"session {self._store.session_id} has no entry {entry_id} in this worker's database: "
            "it was deleted, or the workers do not share one database"
        )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Sequence[Entry]]:
        with self._mutex:
            self._store.lock()
            try:
                yield self._store.load()
            finally:
                self._store.unlock()
