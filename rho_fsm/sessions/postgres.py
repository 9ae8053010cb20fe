"""Sessions in PostgreSQL, which any machine can open. Needs the `postgres` extra."""

import contextlib
import hashlib
import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Self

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

from rho_fsm._postgres import Connection, Database, Pool, create_schema, has_schema, query

__all__ = ["PostgresStore"]

# The keepalives have the server free the lock of a machine that has gone silent.
_LOCK = """
    SELECT pg_try_advisory_lock(%s::bigint), set_config('tcp_keepalives_idle', '10', false),
        set_config('tcp_keepalives_interval', '5', false),
        set_config('tcp_keepalives_count', '3', false)
"""
_UNLOCK = "SELECT pg_advisory_unlock(%s::bigint)"

# The last row that we know comes as a digest, which shows whether it is still the same session.
_FETCH = """
    SELECT position, CASE WHEN position = %s THEN sha256(line) ELSE line END
    FROM rho_fsm_lines WHERE session_id = %s AND position >= %s ORDER BY position
"""

# One statement, so all or nothing. The primary key refuses a writer that is behind.
_INSERT = """
    INSERT INTO rho_fsm_lines (session_id, position, line)
    SELECT %s, %s + number, line FROM unnest(%b::bytea[]) WITH ORDINALITY AS new(line, number)
"""


class PostgresStore:
    """The session `session_id` (by default a new one) in the database at `url`.

    `url` may be a `psycopg_pool.ConnectionPool` instead. A connection is held only from `lock`
    to `unlock`. It carries both the lock and the writes, so a writer that has lost one cannot
    make the other.
    """

    remote = True

    def __init__(self, url: str | Pool, session_id: str | uuid.UUID | None = None) -> None:
        self._database = Database(url)
        try:
            self._id = uuid.uuid4() if session_id is None else uuid.UUID(str(session_id))
        except ValueError:
            raise ConfigError(f"session_id should be a UUID, not {session_id!r}") from None
        self._key = int.from_bytes(hashlib.sha256(self._id.bytes).digest()[:8], signed=True)
        self._header = _lines.new_header(self.session_id)
        self._writer: Connection | None = None
        self._current = False  # Whether we have fetched since taking the lock.
        self._mutex = threading.RLock()
        self._forget()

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
        with self._doing("read"):
            if self._writer and not self._writer.closed:
                try:
                    self._fetch(self._writer)
                    self._current = True
                    return self._log.entries
                except psycopg.Error:
                    if not self._writer.closed:
                        raise
            self._release()  # A lost lock's connection may be the last that a pool has.
            connection = self._database.borrow()
            try:
                if has_schema(connection):
                    self._fetch(connection)
                else:
                    self._forget()
            finally:
                self._database.give_back(connection)
            return self._log.entries

    def lock(self) -> None:
        with self._doing("lock"):
            if self._writer and not self._writer.closed:
                raise self._taken()
            self._release()
            connection = self._database.borrow()
            try:
                if not has_schema(connection):
                    create_schema(connection)
                granted = query(connection, _LOCK, self._key)[0][0]
            except BaseException:
                connection.close()  # It may have got the lock.
                self._database.give_back(connection)
                raise
            if not granted:
                self._database.give_back(connection)
                raise self._taken()
            self._writer, self._current = connection, False

    def append(self, entries: Sequence[Entry]) -> None:
        with self._doing("write"):
            if not self._writer or self._writer.closed:
                raise FormatError("its lock is not held, or was lost. Call lock(), then load().")
            if not self._current:
                self._fetch(self._writer)
                self._current = True
            lines, stored = _lines.encode_entries(entries)
            self._log.check(stored)
            if not lines:
                return
            if self._last < 0:
                lines.insert(0, _lines.encode(self._header))
            try:
                query(self._writer, _INSERT, self._id, self._last, lines)
            except psycopg.Error as error:
                if not self._writer.closed:
                    raise
                raise FormatError(
                    "the connection was lost, and with it the lock. The next load shows whether "
                    f"this write arrived. ({self._database.explain(error)})"
                ) from None
            self._log.extend(stored)
            self._reached(self._last + len(lines), lines[-1])

    def unlock(self) -> None:
        with self._mutex:
            if self._writer and not self._writer.closed:
                try:
                    # Closing frees it too, but only some time after we have returned.
                    query(self._writer, _UNLOCK, self._key)
                except psycopg.Error:
                    self._writer.close()
            self._release()

    @contextlib.contextmanager
    def _doing(self, verb: str) -> Iterator[None]:
        with self._mutex:
            try:
                yield
            except (psycopg.Error, FormatError) as error:
                cause = self._database.explain(error) if isinstance(error, psycopg.Error) else error
                message = f"cannot {verb} session {self._id} in PostgreSQL: {cause}"
                raise SessionError(message) from None

    def _taken(self) -> SessionLockedError:
        return SessionLockedError(
            f"session {self._id} has another writer. Wait for its run to end, or fork the session."
        )

    def _release(self) -> None:
        connection, self._writer = self._writer, None
        if connection:
            self._database.give_back(connection)

    def _forget(self) -> None:
        self._log = Log()
        self._last, self._digest = -1, b""  # Of the last row that we know. Row 0 is the header.

    def _reached(self, position: int, line: bytes) -> None:
        self._last, self._digest = position, hashlib.sha256(line).digest()

    def _fetch(self, connection: Connection) -> None:
        rows = query(connection, _FETCH, self._last, self._id, self._last)
        if self._last >= 0:
            if rows[:1] != [(self._last, self._digest)]:  # Deleted, or restored from a backup.
                self._forget()
                return self._fetch(connection)
            del rows[0]
        for position, line in rows:
            try:
                self._take(position, line)
            except FormatError as error:
                raise FormatError(f"it is damaged at position {self._last + 1}: {error}") from None

    def _take(self, position: int, line: bytes) -> None:
        if position != self._last + 1:
            raise FormatError("the row is missing")
        _lines.check_length(line)
        if position:
            self._log.extend((_lines.read_entry(_lines.decode(line)),))
        else:
            self._header = _lines.decode(line)
        self._reached(position, line)
