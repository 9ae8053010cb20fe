"""Sessions in PostgreSQL, which any machine can open. Needs the `postgres` extra."""

import contextlib
import hashlib
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from rho_fsm.base import recent
from rho_fsm.entries import Entry
from rho_fsm.errors import (
    ConfigError,
    FormatError,
    MissingExtraError,
    SessionError,
    SessionLockedError,
)
from rho_fsm.sessions import _lines
from rho_fsm.sessions._file import FileStore, header_of, with_header
from rho_fsm.sessions._fork import fill
from rho_fsm.sessions._log import Log

try:
    import psycopg
except ImportError as error:
    raise MissingExtraError("postgres") from error

from rho_fsm.base.postgres import CREATE_SCHEMA, Pool, has_schema
from rho_fsm.sessions._pg_channel import LostError, UnreachableError, Wait, channel_for
from rho_fsm.sessions._pg_connection import LockConnection

__all__ = ["PostgresStore"]

# A long session is read in pages, so that each query is quick and other sessions get turns.
_PAGE_ROWS = 2_000
_PAGE_BYTES = 8 * 2**20
# A large write, such as an import, gets an extra second for each of these.
_SLOWEST_BYTES_A_SECOND = 2**20
_RETRY_SECONDS = 0.1

_END = "SELECT coalesce(max(position), -1) FROM rho_fsm_lines WHERE session_id = %s"

# A row's xmin is the transaction that wrote it, so these sums change if any row is written again.
_VERSIONS = """
    SELECT sum(xmin::text::bigint) FILTER (WHERE position <= %s), sum(xmin::text::bigint)
    FROM rho_fsm_lines WHERE session_id = %s AND position <= %s
"""

# The last known row is returned as a digest, which shows whether this is still the same session. A
# page ends with the row that reaches the byte limit. The query uses a range and not LIMIT, because
# with stale statistics the server would sort the rest of the session for every page.
_FETCH = """
    SELECT position, line FROM (
        SELECT *, sum(octet_length(line)) OVER (ORDER BY position) AS bytes FROM (
            SELECT position, CASE WHEN position = %s THEN sha256(line) ELSE line END AS line
            FROM rho_fsm_lines WHERE session_id = %s AND position BETWEEN %s AND %s
        ) AS candidates
    ) AS counted
    WHERE bytes - octet_length(line) < %s ORDER BY position
"""

# A single statement is atomic. The primary key refuses a writer whose copy is out of date.
_INSERT = """
    INSERT INTO rho_fsm_lines (session_id, position, line)
    SELECT %s, %s + number, line FROM unnest(%b::bytea[]) WITH ORDINALITY AS new(line, number)
"""


_NOT_LOCKED = "its lock is not held, or was lost. Call lock(), then load()."


class _Row(NamedTuple):
    position: int  # Row 0 is the header.
    digest: bytes

    @classmethod
    def of(cls, position: int, line: bytes) -> Self:
        return cls(position, hashlib.sha256(line).digest())


_NO_ROW = _Row(-1, b"")


class _Reading(NamedTuple):
    header: dict[str, Any]
    log: Log
    last: _Row
    size: int
    versions: object  # Of its rows, from before they were read.

    def copy(self) -> "_Reading":
        return self._replace(log=self.log.copy())


class PostgresStore:
    """The session `session_id` (by default a new one) in the database at `url`.

    `url` may be a `psycopg_pool.ConnectionPool` instead. A call that gets no answer for `timeout`
    seconds raises `SessionError`. A process's stores share a few connections.

    A store is in one of three states:

    - A reader has no lock. `lock` makes it a writer, which is at first unconfirmed.
    - A confirmed writer has read the log to its end on the connection that holds its lock, and
      writes only on that connection. Losing the connection makes it unconfirmed.
    - An unconfirmed writer takes the lock again and reads on. It is confirmed if the log ends
      where it left it. If another writer came in between, it is fenced out: it becomes a reader.
    """

    remote = True

    def __init__(
        self, url: str | Pool, session_id: str | uuid.UUID | None = None, *, timeout: float = 10.0
    ) -> None:
        try:
            self._id = uuid.uuid4() if session_id is None else uuid.UUID(str(session_id))
        except ValueError:
            raise ConfigError(f"session_id should be a UUID, not {session_id!r}") from None
        if not (isinstance(timeout, int | float) and 1 <= timeout <= 86_400):
            raise ConfigError(f"timeout should be from 1 to 86,400 seconds, not {timeout!r}")
        self._timeout = timeout
        self._key = int.from_bytes(hashlib.sha256(self._id.bytes).digest()[:8], signed=True)
        self._channel = channel_for(url, self._key)
        self._header = _lines.new_header(self.session_id)
        self._release: weakref.finalize[Any, Any] | None = None  # A writer calls it to unlock.
        self._confirmed_on: LockConnection | None = None
        # The rows at which the log may end if no other writer has written. The set is empty until a
        # new writer has read the log.
        self._expected_ends: set[_Row] = set()
        self._mutex = threading.RLock()
        self._log = Log()
        self._last = _NO_ROW  # The last row that we know.
        self._size = 0  # The bytes of the rows up to it.

    def __repr__(self) -> str:
        return f"PostgresStore(session_id={self.session_id!r})"

    @property
    def session_id(self) -> str:
        return str(self._id)

    @classmethod
    def import_jsonl(
        cls,
        url: str | Pool,
        path: str | os.PathLike[str],
        session_id: str | uuid.UUID | None = None,
    ) -> Self:
        """Copy a session file, with every branch, into the database. By default it keeps its id."""
        source = FileStore(path)
        entries = source.load()
        if not entries:
            raise SessionError(f"{source.path} is missing or empty, so there is nothing to import")
        store = cls(url, session_id or source.session_id)
        store._header = header_of(source) | {"id": store.session_id}
        fill(store, entries)
        return store

    def export_jsonl(self, path: str | os.PathLike[str]) -> None:
        """Copy the session, with its id and every branch, into a new file."""
        entries = self.load()
        if not entries:
            raise SessionError(f"the database has no session {self._id} to export")
        fill(with_header(path, self._header), entries)

    def load(self) -> Sequence[Entry]:
        with self._operation("read"):
            self._retrying(self._load)
            return self._log.entries

    def lock(self) -> None:
        with self._operation("lock"):
            self._retrying(self._lock)

    def append(self, entries: Sequence[Entry]) -> None:
        with self._operation("write"):
            if not self._is_writer:
                raise FormatError(_NOT_LOCKED)
            lines, stored = _lines.encode_entries(entries)
            sent: list[_Row] = []
            extra_seconds = sum(map(len, lines)) // _SLOWEST_BYTES_A_SECOND
            try:
                self._retrying(partial(self._append, lines, stored, sent), extra_seconds)
            except psycopg.OperationalError as error:
                if len(self._expected_ends) > 1:
                    message = f"{error}. The next load shows whether this write arrived."
                    raise psycopg.OperationalError(message) from None
                raise

    def unlock(self) -> None:
        with self._mutex:
            self._unlock(Wait(self._timeout))

    @property
    def _is_writer(self) -> bool:
        # The channel has no writers in a forked child, whose parent keeps the lock.
        return self._release is not None and self._key in self._channel.writers

    @contextlib.contextmanager
    def _operation(self, verb: str) -> Iterator[None]:
        with self._mutex:
            try:
                yield
            except (psycopg.Error, FormatError) as error:
                database = self._channel.database
                cause = database.explain(error) if isinstance(error, psycopg.Error) else error
                message = f"cannot {verb} session {self._id} in PostgreSQL: {cause}"
                raise SessionError(message) from None

    def _retrying(self, attempt: Callable[[Wait], None], extra_seconds: int = 0) -> None:
        """Retry after a broken connection. Only a writer also waits for an unreachable server,
        because its run would otherwise fail.
        """
        wait = Wait(self._timeout + extra_seconds)
        while True:
            try:
                return attempt(wait)
            except (LostError, UnreachableError) as error:
                if isinstance(error, UnreachableError) and not self._is_writer:
                    raise
                time.sleep(_RETRY_SECONDS if isinstance(error, UnreachableError) else 0.01)
                if time.monotonic() + _RETRY_SECONDS >= self._channel.deadline(wait):
                    raise

    def _lock(self, wait: Wait) -> None:
        with self._channel.turn(wait) as connection:
            if not has_schema(connection.query):
                connection.query(CREATE_SCHEMA)
            # The server would grant one connection the same lock twice.
            if self._key in self._channel.writers or not connection.try_lock(self._key):
                raise SessionLockedError(
                    f"session {self._id} has another writer. Wait for its run to end, or fork the "
                    "session."
                )
            self._channel.writers.add(self._key)
            self._release = weakref.finalize(self, self._channel.release, self._key)
        self._confirmed_on, self._expected_ends = None, set()

    def _unlock(self, wait: Wait) -> None:
        release, self._release, self._confirmed_on = self._release, None, None
        self._expected_ends = set()
        if release:
            release()
            self._channel.tidy(wait)

    def _load(self, wait: Wait) -> None:
        if not self._is_writer:
            return self._fetch(wait)
        if self._confirmed_on:
            # Holding the lock proves that nothing new was written, even if the table cannot be
            # read.
            with self._channel.turn(wait) as connection:
                if connection is self._confirmed_on:
                    connection.query("SELECT")
                    return
        self._confirm(wait)

    def _confirm(self, wait: Wait) -> None:
        """Read the log to its end, and become either a confirmed writer or a reader."""
        self._confirmed_on = None
        with self._channel.turn(wait) as connection:
            granted = connection.try_lock(self._key)
        self._fetch(wait)
        if self._expected_ends and self._last not in self._expected_ends:
            self._unlock(wait)
        elif granted:
            self._confirmed_on, self._expected_ends = connection, {self._last}
        else:
            # The server process of our lost connection may still hold the lock, and be writing.
            worth_waiting = time.monotonic() < wait.began + wait.seconds
            kind = UnreachableError if worth_waiting else psycopg.OperationalError
            raise kind("its lock was lost, and another connection holds it")

    def _append(
        self, lines: list[bytes], stored: list[Entry], sent: list[_Row], wait: Wait
    ) -> None:
        """One attempt. `sent` has the last row of each earlier attempt whose answer was lost."""
        if not self._confirmed_on:
            self._confirm(wait)
        if not self._is_writer:
            raise FormatError(
                "its lock was lost with a connection, and the session has changed since. Run again "
                "to go on from what is stored."
            )
        if not lines or self._last in sent:
            return
        self._log.check(stored)
        if self._last == _NO_ROW:
            lines = [_lines.encode(self._header), *lines]
        end = _Row.of(self._last.position + len(lines), lines[-1])
        with self._channel.turn(wait) as connection:
            confirmed_on, self._confirmed_on = self._confirmed_on, None
            if connection is confirmed_on:
                sent.append(end)
                self._insert(connection, lines, end)
        if not self._confirmed_on:
            raise LostError("the connection was lost")
        self._log.extend(stored)
        self._last, self._size = end, self._size + sum(map(len, lines))

    def _insert(self, connection: LockConnection, lines: list[bytes], end: _Row) -> None:
        self._expected_ends.add(end)
        try:
            connection.query(_INSERT, self._id, self._last.position, lines)
        except psycopg.Error as error:
            if not connection.lost:  # The server has said that it stored nothing.
                self._expected_ends.remove(end)
                if not isinstance(error, psycopg.errors.UniqueViolation):
                    self._confirmed_on = connection
            raise
        self._channel.note_progress()
        self._confirmed_on, self._expected_ends = connection, {end}

    def _forget(self) -> None:
        self._log, self._last, self._size = Log(), _NO_ROW, 0

    def _fetch(self, wait: Wait) -> None:
        """Read new rows up to the log's current end, which is never in the middle of an append."""
        with self._channel.turn(wait) as connection:
            exists = self._is_writer or has_schema(connection.query)
            [(end,)] = connection.query(_END, self._id) if exists else [(-1,)]
            is_first = self._last == _NO_ROW and end >= 0
            versions = self._recall(connection, end) if is_first else None
            rows = self._next_page(connection, end)
        while True:
            self._add_page(rows, end)
            if self._last.position == end:
                if is_first:
                    reading = _Reading(self._header, self._log, self._last, self._size, versions)
                    recent.keep((self._channel, self._id), reading, self._log.entries, self._size)
                return
            wait.began = time.monotonic()  # Each page has the whole timeout.
            with self._channel.turn(wait) as connection:
                rows = self._next_page(connection, end)

    def _recall(self, connection: LockConnection, end: int) -> object:
        """Start from this process's last reading if it holds. Return the versions up to `end`."""
        earlier = recent.recall((self._channel, self._id))
        known = earlier.last.position if earlier else -1
        [(of_known, of_all)] = connection.query(_VERSIONS, known, self._id, end)
        if earlier and earlier.versions == of_known:
            self._header, self._log, self._last, self._size, _ = earlier.copy()
        return of_all

    def _next_page(self, connection: LockConnection, end: int) -> list[tuple[Any, ...]]:
        start = self._last.position
        stop = min(end, start + _PAGE_ROWS)
        rows = (
            connection.query(_FETCH, start, self._id, start, stop, _PAGE_BYTES) if end >= 0 else []
        )
        self._channel.note_progress()
        return rows

    def _add_page(self, rows: list[tuple[Any, ...]], end: int) -> None:
        if self._last != _NO_ROW:
            if rows[:1] != [self._last]:  # The session was deleted, or restored from a backup.
                return self._forget()
            rows = rows[1:]
        try:
            if not rows and self._last.position < end:
                raise FormatError("the row is missing")
            for position, line in rows:
                self._add_row(position, line)
        except FormatError as error:
            place = self._last.position + 1
            raise FormatError(f"it is damaged at position {place}: {error}") from None

    def _add_row(self, position: int, line: bytes) -> None:
        if position != self._last.position + 1:
            raise FormatError("the row is missing")
        _lines.check_length(line)
        if position:
            self._log.extend((_lines.read_entry(_lines.decode(line), len(line)),))
        else:
            self._header = _lines.decode(line)
        self._last, self._size = _Row.of(position, line), self._size + len(line)
