"""One connection to PostgreSQL, configured to hold advisory locks for a long time."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, LiteralString

import psycopg
from psycopg.pq import TransactionStatus

from rho_fsm.base.postgres import Connection, query

# How long past its deadline a statement may go unanswered before the connection is cut.
GRACE_SECONDS = 3.0
_WATCH_SECONDS = 0.25

_SETTINGS = {
    # With these, the server frees the locks of a machine that has gone silent.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    # The connection is idle while a model or a tool works, so the server must not close it then.
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "transaction_timeout": "0",
}
# A setting that this version of the server lacks reads as NULL.
_READ_SETTINGS = """
    SELECT pg_backend_pid(), name, current_setting(name, true) FROM unnest(%s::text[]) AS name
"""
_WRITE_SETTINGS = """
    SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS new(name, value)
"""


class LockConnection:
    """A connection that is usable from `prepare` until it is `lost` or finished.

    It never reconnects, so a statement that succeeds on it proves that every key in `locks` was
    still held.

    Behind a pooler the connection is pinned, which means that it always stays inside a transaction.
    A pooler in transaction mode would otherwise lend the server connection, with its locks, to
    another client.

    One thread uses it at a time. A watchdog thread enforces `deadline`, and calls `when_idle` while
    no deadline is set.
    """

    def __init__(self, raw: Connection, when_idle: Callable[[], None]) -> None:
        self.raw = raw
        self.locks: set[int] = set()
        self.deadline: float | None = None  # On the monotonic clock.
        self.timed_out = False
        self._pinned = False
        self._settings_before: dict[str, str] = {}
        self._statement_seconds = 0
        # Duplicate the socket, because libpq may close its own at any time, and that descriptor's
        # number can then be reused.
        self._socket = socket.socket(fileno=socket.dup(raw.fileno()))
        self._finished = threading.Event()
        name = "rho-fsm postgres watchdog"
        threading.Thread(target=self._watch, args=(when_idle,), name=name, daemon=True).start()

    @property
    def lost(self) -> bool:
        # A transaction status of ACTIVE means that an interrupt left a statement unfinished.
        return self.raw.closed or self.raw.info.transaction_status == TransactionStatus.ACTIVE

    def prepare(self) -> None:
        rows = query(self.raw, _READ_SETTINGS, [*_SETTINGS, "statement_timeout"])
        self._settings_before = {name: value for _, name, value in rows if value is not None}
        # A pooler reports a made-up process id, which differs from the server's real one.
        if rows[0][0] != self.raw.info.backend_pid:
            self._pin()
        self._statement_seconds = self._seconds_left()
        self._set(_SETTINGS | {"statement_timeout": f"{self._statement_seconds}s"})

    def query(self, sql: LiteralString, *values: Any) -> list[tuple[Any, ...]]:
        """Run and commit one statement. The server cancels it at the deadline."""
        if (seconds := self._seconds_left()) != self._statement_seconds:
            self._set({"statement_timeout": f"{seconds}s"})
            self._statement_seconds = seconds
        return self._commit(sql, *values)

    def try_lock(self, key: int) -> bool:
        if key not in self.locks:
            try:
                [(granted,)] = self.query("SELECT pg_try_advisory_lock(%s::bigint)", key)
            except (psycopg.errors.QueryCanceled, KeyboardInterrupt):
                # The lock may already have been granted, and a rollback would not release it.
                self.raw.close()
                raise
            if granted:
                self.locks.add(key)
        return key in self.locks

    def unlock(self, keys: set[int]) -> None:
        if held := list(keys & self.locks):
            self._commit("SELECT pg_advisory_unlock(key) FROM unnest(%s::bigint[]) AS key", held)
            self.locks -= keys

    def restore(self) -> None:
        """Leave the connection as it was found, for the next user of a pool or a pooler."""
        self._set(self._settings_before)
        if self._pinned:
            query(self.raw, "COMMIT")

    def finish(self) -> None:
        self._finished.set()
        self._socket.close()

    def disown(self) -> None:
        """In a forked child, drop the socket without sending anything to the server."""
        self._socket.close()
        if not self.raw.closed:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self.raw.fileno(), inheritable=False)

    def _seconds_left(self) -> int:
        assert self.deadline is not None
        return max(1, math.ceil(self.deadline - time.monotonic()))

    def _set(self, settings: dict[str, str]) -> None:
        names = [name for name in settings if name in self._settings_before]
        self._commit(_WRITE_SETTINGS, names, [settings[name] for name in names])

    def _pin(self) -> None:
        try:
            query(self.raw, "BEGIN")
        except psycopg.errors.ProtocolViolation as error:
            raise psycopg.NotSupportedError(
                "this address is a pooler, such as PgBouncer, that refuses transactions. Put it in "
                f"session or transaction mode, or connect directly. ({error})"
            ) from None
        self._pinned = True

    def _commit(self, sql: LiteralString, *values: Any) -> list[tuple[Any, ...]]:
        if not self._pinned:
            return query(self.raw, sql, *values)
        try:
            return query(self.raw, sql, *values)
        finally:
            try:
                if not self.lost:
                    query(self.raw, "COMMIT AND CHAIN")  # After an error, this rolls back.
            finally:
                if self.raw.info.transaction_status != TransactionStatus.INTRANS:
                    self.raw.close()

    def _watch(self, when_idle: Callable[[], None]) -> None:
        # A frozen server, or a pooler with no free connection, does not enforce statement_timeout.
        while not self._finished.wait(_WATCH_SECONDS):
            if (deadline := self.deadline) is None:
                when_idle()
            elif time.monotonic() > deadline + GRACE_SECONDS:
                self.timed_out = True
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
