"""What an agent needs of the place where its session is kept."""

from collections.abc import Sequence
from typing import Protocol

from rho_fsm.entries import Entry


class SessionStore(Protocol):
    """An append-only log with one writer at a time. Methods raise `SessionError`.

    An agent calls `lock`, `load`, any number of `append`, then `unlock`: one at a time, but not
    always from the same thread. It holds the lock only while it is writing or not idle.
    """

    @property
    def session_id(self) -> str: ...

    @property
    def remote(self) -> bool:
        """Whether calls can be slow. If so, the agent makes them off the event loop."""

    def load(self) -> Sequence[Entry]:
        """Every entry, oldest first. Needs no lock, changes nothing, and is cheap when the log
        has not grown since this store last read or wrote it.
        """

    def lock(self) -> None:
        """Become the one writer, or raise `SessionLockedError` without waiting."""

    def append(self, entries: Sequence[Entry]) -> None:
        """Store all of `entries` or, raising, none. Once it returns they outlive the process."""

    def unlock(self) -> None:
        """Give up the lock and whatever else is held open. Harmless without the lock."""
