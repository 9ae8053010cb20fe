"""A ledger in PostgreSQL, for many machines.

Nothing outlasts a transaction, neither a lock nor a setting nor a prepared statement, so a pooler
may give each transaction another server connection.
"""

import contextlib
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Final

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row

from rho_fsm.base import postgres
from rho_fsm.ledger import _database
from rho_fsm.ledger._database import FOREIGN, LedgerError, Mode, Query, Row, T, Transaction, Trouble

_CONNECTIONS = 8  # The most that a ledger opens for a URL.
# The first halves of the advisory locks' keys. They follow `postgres.SCHEMA_LOCK`.
_LOCKS: Final = {"ledger": 0x726870, "session": 0x726871, "key": 0x726872}
_SCHEMA = _database.schema("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", 'text COLLATE "C"')
_TROUBLES: dict[type[psycopg.Error], Trouble] = {
    errors.LockNotAvailable: "is locked",
    errors.DiskFull: "is full",
    errors.ReadOnlySqlTransaction: "is read-only",
    errors.UndefinedTable: FOREIGN,
    errors.UndefinedColumn: FOREIGN,
    errors.DuplicateTable: FOREIGN,
}


class _Transaction:
    """Statements are held back until rows are needed, and then sent in one round trip."""

    def __init__(self, connection: postgres.Connection, name: str, mode: Mode) -> None:
        self._cursor = psycopg.ClientCursor(connection, row_factory=tuple_row)
        self._name = name
        wait = round(_database.LOCK_SECONDS * 1000)
        # After a wait for a lock, only this level sees what the lock's holder has written. The
        # second timeout frees the locks of a process that has frozen.
        self._held: list[Query] = [
            ("BEGIN ISOLATION LEVEL READ COMMITTED", ()),
            (f"SET LOCAL lock_timeout = {wait}", ()),
            (f"SET LOCAL idle_in_transaction_session_timeout = {max(3 * wait, 30_000)}", ()),
        ]
        shared = "_shared" if mode == "write" else ""
        whole = f"pg_advisory_xact_lock{shared}({_LOCKS['ledger']}, 0)"
        self._locks = [] if mode == "read" else [whole]
        self.tallies, self._is_committed = "", False

    def read(self, *queries: Query) -> list[list[Row]]:
        if self.tallies:
            return self._fetch(*queries)
        head, *rows = self._fetch(_database.READ_HEAD, *queries)
        self.tallies = _database.tallies_in_head(self._name, head)
        return rows

    def write(self, sql: str, *values: Any) -> None:
        if self._locks:  # A SELECT calls its functions from left to right.
            self._held.append((f"SELECT {','.join(self._locks)}", ()))
            self._locks = []
        self._held.append((sql, values))

    def insert(self, table: str, rows: Sequence[Row], ending: str = "") -> None:
        marks = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
        self.write(f"INSERT INTO {table} VALUES {marks} {ending}", *chain(*rows))

    def finish(self, sql: str, *values: Any) -> int:
        self._is_committed = True
        return self._send((sql, values), ("COMMIT", ())).rowcount

    def lock(self, kind: str, names: Iterable[str]) -> None:
        # Everyone takes locks in the same order, so there is no deadlock.
        for number in sorted({zlib.crc32(name.encode()) >> 1 for name in names}):
            self._locks.append(f"pg_advisory_xact_lock({_LOCKS[kind]}, {number})")

    def commit(self) -> None:
        if not self._is_committed:
            if not self.tallies:
                self.read()
            self._send(("COMMIT", ()))

    def create_tables(self) -> None:
        [[(found,)]] = self._fetch(("SELECT to_regclass('rho_fsm_ledger') IS NOT NULL", ()))
        for statement in _SCHEMA:
            if not found:
                self.write(statement)

    def _fetch(self, *queries: Query) -> list[list[Row]]:
        cursor, rows = self._send(*queries), []
        for _ in queries:
            rows.append(cursor.fetchall())
            cursor.nextset()
        return rows

    def _send(self, *queries: Query) -> psycopg.ClientCursor[Row]:
        """Returns the cursor, at the result of the first of these."""
        for sql, values in queries:
            self.write(sql, *values)
        statements, self._held = self._held, []
        sql = ";".join([text for text, _ in statements]).replace("?", "%s")
        self._cursor.execute(sql, [value for _, values in statements for value in values])
        for _ in range(len(statements) - len(queries)):
            self._cursor.nextset()
        return self._cursor


class PostgreSQL:
    def __init__(self, source: str | postgres.Pool) -> None:
        self._idle: dict[int, list[postgres.Connection]] = {}  # By process, because of forks.
        self._source = postgres.Database(source)
        settings = self._source.settings
        place = "/".join([settings[key] for key in ("host", "dbname") if key in settings])
        self.name = f"in PostgreSQL ({place})" if place else "in PostgreSQL"
        self._slots = threading.Semaphore(_CONNECTIONS)

    def run(self, mode: Mode, work: Callable[[Transaction], T]) -> T:
        if not self._slots.acquire(timeout=_database.LOCK_SECONDS):
            raise LedgerError(self.name, "is locked", "all its connections are in use")
        try:
            try:
                return self._attempt(mode, work)
            except errors.UndefinedTable:
                self._attempt("alone", _Transaction.create_tables)
                return self._attempt(mode, work)
        except psycopg.Error as error:
            trouble = _TROUBLES.get(type(error), "cannot be reached")
            raise LedgerError(self.name, trouble, self._source.explain(error)) from None
        finally:
            self._slots.release()

    def close(self) -> None:
        for connection in self._idle.pop(os.getpid(), []):
            connection.close()

    def __del__(self) -> None:
        self.close()

    def _attempt(self, mode: Mode, work: Callable[[_Transaction], T]) -> T:
        """After a restart of the server, every idle connection turns out to be dead."""
        retries = getattr(self._source.pool, "max_size", _CONNECTIONS)
        while True:
            connection = self._borrow()
            try:
                result = work(transaction := _Transaction(connection, self.name, mode))
                transaction.commit()
                return result
            except BaseException as error:
                if not (isinstance(error, psycopg.Error) and connection.closed and retries):
                    with contextlib.suppress(psycopg.Error):
                        connection.rollback()
                    raise
                retries -= 1
            finally:
                self._give_back(connection)

    def _borrow(self) -> postgres.Connection:
        try:
            return self._idle[os.getpid()].pop()
        except LookupError:
            return self._source.borrow()

    def _give_back(self, connection: postgres.Connection) -> None:
        is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        if is_idle and self._source.pool is None:
            self._idle.setdefault(os.getpid(), []).append(connection)
        else:
            self._source.give_back(connection)
