"""A ledger in a SQLite file, for the processes of one machine. One writer goes at a time."""

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Final

from rho_fsm.ledger import _database
from rho_fsm.ledger._database import FOREIGN, LedgerError, Mode, Query, Row, T, Transaction, Trouble

MEMORY: Final = ":memory:"
# SQLite's own waits grow to 100 ms, which would let busy writers starve one that has waited long.
_POLL_SECONDS = 0.01
_SCHEMA = _database.schema("integer PRIMARY KEY AUTOINCREMENT", clustered="WITHOUT ROWID")
_TROUBLES: dict[int, Trouble] = {
    sqlite3.SQLITE_BUSY: "is locked",
    sqlite3.SQLITE_FULL: "is full",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_NOTADB: FOREIGN,
    sqlite3.SQLITE_CORRUPT: FOREIGN,
    sqlite3.SQLITE_ERROR: FOREIGN,  # A table or a column is missing.
}
# Closing any descriptor of a file drops all of the process's locks on it, SQLite's included.
_creating = threading.Lock()
_registering = threading.Lock()


class _Line:
    """A connection, which one thread uses at a time."""

    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.connection: sqlite3.Connection | None = None
        self.identity: object = None

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

    __del__ = close


_file_lines = weakref.WeakSet[_Line]()
_closed_for_fork: list[_Line] = []


def _before_fork() -> None:
    """A child that inherits a connection believes that it has the parent's locks on the file."""
    _registering.acquire()
    for line in _file_lines:
        line.mutex.acquire()
        _closed_for_fork.append(line)
        line.close()


def _after_fork() -> None:
    while _closed_for_fork:
        _closed_for_fork.pop().mutex.release()
    _registering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


class _Transaction:
    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._execute, self._name, self.tallies = connection.cursor().execute, name, ""

    def read(self, *queries: Query) -> list[list[Row]]:
        if not self.tallies:
            head = self._execute(*_database.READ_HEAD).fetchall()
            self.tallies = _database.tallies_in_head(self._name, head)
        return [self._execute(sql, values).fetchall() for sql, values in queries]

    def write(self, sql: str, *values: Any) -> None:
        if not self.tallies:
            self.read()
        self._execute(sql, values)

    def insert(self, table: str, rows: Sequence[Row], ending: str = "") -> None:
        # A statement of several rows would keep a journal of its own.
        sql = f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))}) {ending}"
        for row in rows:
            self.write(sql, *row)

    def finish(self, sql: str, *values: Any) -> int:
        return self._execute(sql, values).rowcount

    def lock(self, kind: str, names: Iterable[str]) -> None:
        pass  # A writer has the whole file.


class SQLite:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = None if path == MEMORY else Path(path).expanduser().absolute()
        self.name = str(self._path or MEMORY)
        self._has_seen_file = False
        self._writer = _Line()
        self._reader = _Line() if self._path else self._writer
        with _registering:
            _file_lines.update([self._reader, self._writer] if self._path else [])

    def run(self, mode: Mode, work: Callable[[Transaction], T]) -> T:
        line = self._reader if mode == "read" else self._writer
        deadline = time.monotonic() + _database.LOCK_SECONDS
        if not line.mutex.acquire(timeout=_database.LOCK_SECONDS):
            raise LedgerError(self.name, "is locked", "other calls of this process are using it")
        try:
            while True:
                try:
                    return self._attempt(self._connected(line), mode, work)
                except sqlite3.Error as error:
                    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                    if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        trouble = _TROUBLES.get(code, "cannot be reached")
                        raise LedgerError(self.name, trouble, str(error)) from error
                    time.sleep(0.001)  # Some conflicts are reported without any wait.
        finally:
            line.mutex.release()

    def close(self) -> None:
        self._has_seen_file = False
        for line in (self._reader, self._writer):
            with line.mutex:
                line.close()

    def _attempt(
        self, connection: sqlite3.Connection, mode: Mode, work: Callable[[Transaction], T]
    ) -> T:
        connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
        with connection:
            result = work(_Transaction(connection, self.name))
            connection.execute("COMMIT")  # Unlike the implicit one, this is compiled only once.
            return result

    def _connected(self, line: _Line) -> sqlite3.Connection:
        # A connection is of no use once its file has been replaced, and never gains rights to it.
        identity = self._identity()
        if line.connection is None or identity != line.identity:
            line.close()
            line.connection, line.identity = self._connect(), identity
        return line.connection

    def _identity(self) -> object:
        if self._path is None:
            return None
        try:
            try:
                found = os.stat(self.name)
            except FileNotFoundError:
                if self._has_seen_file:  # An empty one in its place would free every limit.
                    raise
                with _creating, contextlib.suppress(FileExistsError):
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    # SQLite gives its other files the mode of this one.
                    os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
                found = os.stat(self.name)
            self._has_seen_file = True
            return found.st_ino, found.st_mode
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise LedgerError(self.name, "cannot be reached", cause) from error

    def _connect(self) -> sqlite3.Connection:
        with _creating:
            connection = sqlite3.connect(
                self.name, timeout=_POLL_SECONDS, isolation_level=None, check_same_thread=False
            )
        try:
            connection.execute("PRAGMA synchronous = FULL")  # A reservation outlives a power cut.
            if not self._has_tables(connection):
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("BEGIN IMMEDIATE")
                with connection:
                    if not self._has_tables(connection):
                        for statement in _SCHEMA:
                            connection.execute(statement)
        except BaseException:
            connection.close()
            raise
        return connection

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
        if names and "rho_fsm_ledger" not in names:
            detail = f"it has the table {names[0]!r}. Give the ledger a file of its own."
            raise LedgerError(self.name, FOREIGN, detail)
        return bool(names)
