"""A session's store, locked for the whole of one request."""

import threading
from collections.abc import Sequence

from rho_fsm.entries import Entry
from rho_fsm.sessions import SessionStore


class HeldStore:
    """Wraps a store for one request. It is "new", then "held" after `hold`, and then "released".

    `lock` and `unlock`, which the agent calls, do nothing. No other process can therefore write
    between the decision on what a request means and the run that carries it out.

    The `staged` entries are loaded as part of the log at once, but are written only with the
    agent's first entries. While it `defers`, the agent's entries are staged too, so a request
    that takes several commands stores nothing if the last is refused.
    """

    def __init__(self, store: SessionStore) -> None:
        self.store = store
        self.staged: list[Entry] = []
        self.defers = False
        self._mutex = threading.Lock()  # A cancelled request may call `release` during `hold`.
        self._state = "new"

    def hold(self) -> None:
        with self._mutex:
            if self._state == "new":
                self.store.lock()
                self._state = "held"

    def release(self) -> None:
        with self._mutex:
            was, self._state = self._state, "released"
            if was == "held":
                self.store.unlock()

    @property
    def is_held(self) -> bool:
        return self._state == "held"

    @property
    def session_id(self) -> str:
        return self.store.session_id

    @property
    def path(self) -> object:
        """For the inbox, if the session is a file."""
        return getattr(self.store, "path", None)

    @property
    def remote(self) -> bool:
        return self.store.remote

    def load(self) -> Sequence[Entry]:
        return [*self.store.load(), *self.staged] if self.staged else self.store.load()

    def append(self, entries: Sequence[Entry]) -> None:
        if self.defers:
            return self.staged.extend(entries)
        self.store.append([*self.staged, *entries])
        self.staged = []

    def lock(self) -> None:
        pass

    def unlock(self) -> None:
        pass
