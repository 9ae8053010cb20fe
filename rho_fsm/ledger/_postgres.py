"""A ledger in PostgreSQL, for many machines.

Nothing outlasts a transaction, neither a lock nor a setting nor a prepared statement, so a pooler
may give each transaction another server connection.
"""

import contextlib
import os
import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Final

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row

from rho_fsm.base import postgres
from rho_fsm.ledger import _database
from rho_fsm.ledger._database import LedgerError, Mode, Query, Row, T, Transaction, Trouble

_CONNECTIONS = 8  # The most that a ledger opens for a URL.
# The first halves of the advisory locks' keys. They follow `postgres.SCHEMA_LOCK`.
_LOCKS: Final = {"ledger": 0x726870, "session": 0x726871, "key": 0x726872}
_FOREIGN: Final = "is damaged, or is another program's database"
_TROUBLES: dict[type[psycopg.Error], Trouble] = {
    errors.LockNotAvailable: "is locked",
    errors.DiskFull: "is full",
    errors.ReadOnlySqlTransaction: "is read-only",
    errors.UndefinedTable: _FOREIGN,
    errors.UndefinedColumn: _FOREIGN,
    errors.DuplicateTable: _FOREIGN,
}


class _Transaction:
    """Statements are held back until rows are needed, and then sent in one round trip."""

    def __init__(self, connection: postgres.Connection, name: str, mode: Mode) -> None:
        self._cursor = psycopg.ClientCursor(connection, row_factory=tuple_row)
        self._name = name
        wait = round(_database.LOCK_SECONDS * 1000)
        # After a wait for a lock, only this level sees what the lock's holder has written. The
        # second timeout frees the locks of a process that has frozen.
        opening = f"""BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {wait};
            SET LOCAL idle_in_transaction_session_timeout = {max(3 * wait, 30_000)}"""
        if mode != "read":
            shared = "_shared" if mode == "write" else ""
            opening += f"; SELECT pg_advisory_xact_lock{shared}({_LOCKS['ledger']}, 0)"
        self._held: list[Query] = [(opening, ())]
        self._has_begun = False

    def read(self, *queries: Query) -> list[list[Row]]:
        if self._has_begun:
            return self._send(*queries)
        self._has_begun = True
        version, *rows = self._send(_database.READ_VERSION, *queries)
        _database.check_version(self._name, version)
        return rows

    def write(self, sql: str, *values: Any) -> None:
        self._held.append((sql, values))

    def lock(self, kind: str, names: Iterable[str]) -> None:
        # Everyone takes locks in the same order, so there is no deadlock.
        for number in sorted({zlib.crc32(name.encode()) >> 1 for name in names}):
            self.write("SELECT pg_advisory_xact_lock(?, ?)", _LOCKS[kind], number)

    def commit(self) -> None:
        if not self._has_begun:
            self.read()
        self.write("COMMIT")
        self._send()

    def create_tables(self) -> None:
        [[(found,)]] = self._send(("SELECT to_regclass('rho_fsm_ledger') IS NOT NULL", ()))
        for statement in _database.schema("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY"):
            if not found:
                self.write(statement)

    def _send(self, *queries: Query) -> list[list[Row]]:
        statements, self._held, cursor = [*self._held, *queries], [], self._cursor
        sql = ";".join([text for text, _ in statements]).replace("?", "%s")
        cursor.execute(sql, [value for _, values in statements for value in values])
        rows = []
        if queries:
            for _ in range(sql.count(";") + 1 - len(queries)):
                cursor.nextset()
            for _ in queries:
                rows.append(cursor.fetchall())
                cursor.nextset()
        return rows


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
