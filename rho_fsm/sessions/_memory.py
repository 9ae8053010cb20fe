"""A session that lasts as long as the process."""

import threading
import uuid
from collections.abc import Iterable, Sequence

from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError, FormatError, SessionError, SessionLockedError
from rho_fsm.sessions._log import Log


class MemoryStore:
    """A session in memory, which starts with `entries`. Agents may take turns on one."""

    remote = False

    def __init__(self, entries: Iterable[Entry] = (), session_id: str | None = None) -> None:
        self.session_id = session_id or str(uuid.uuid4())
        self._log = Log()
        self._mutex = threading.Lock()
        self._locked = False
        entries = tuple(entries)
        for entry in entries:
            if not isinstance(entry, Entry):
                raise ConfigError(
                    f"MemoryStore takes a session's entries, not a {type(entry).__name__}. For an "
                    "OpenAI or Anthropic message list, call sessions.from_messages(messages)."
                )
        self._extend(entries)
        self._made_up_id = self.session_id if entries and session_id is None else None

    @property
    def lost_its_id(self) -> bool:
        """Whether it was given the entries of a session, and not that session's id."""
        return self.session_id == self._made_up_id

    def load(self) -> Sequence[Entry]:
        with self._mutex:
            return self._log.entries

    def lock(self) -> None:
        with self._mutex:
            if self._locked:
                raise SessionLockedError(f"session {self.session_id} has another writer")
            self._locked = True

    def append(self, entries: Sequence[Entry]) -> None:
        with self._mutex:
            if not self._locked:
                raise SessionError(f"call lock() before appending to session {self.session_id}")
            self._extend(entries)

    def unlock(self) -> None:
        self._locked = False

    def _extend(self, entries: Sequence[Entry]) -> None:
        try:
            self._log.extend(entries)
        except FormatError as error:
            raise SessionError(f"cannot add to session {self.session_id}: {error}") from None
