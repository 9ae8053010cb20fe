"""The few connections that all of a process's sessions in one database share.

A session's lock and its writes go through the same connection. So the lock ends with the process,
and a writer that has lost the lock has also lost the means to write.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterator

import psycopg
from attrs import define, field

from rho_fsm.base.postgres import Database, Pool
from rho_fsm.sessions._pg_connection import LockConnection

CONNECTIONS = 8  # The maximum. At most half of a pool is used, because the host may need the rest.
# The longest that a call may queue behind successful calls, as a multiple of the timeout.
QUEUE_TIMEOUTS = 6


class LostError(psycopg.OperationalError):
    """The connection broke and its locks are lost. A new connection may work immediately."""


class UnreachableError(psycopg.OperationalError):
    """No connection could be made."""


@define
class Wait:
    """How long one call to a store may take, and when it began."""

    seconds: float
    began: float = field(factory=time.monotonic)

    def expired(self) -> psycopg.OperationalError:
        return psycopg.OperationalError(f"no answer within the timeout of {self.seconds:g} s")


class Channel:
    """Holds at most one connection, which sessions take turns to use.

    The first turn opens the connection. The channel keeps it while there are `writers` or waiting
    callers, and then gives it back. If the connection is lost, the channel keeps its `writers`, and
    each one takes its lock again in its next turn.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.reset()

    def reset(self) -> None:
        self.writers: set[int] = set()  # The keys of locked sessions. Changed only in a turn.
        self._connection: LockConnection | None = None
        self._turn = threading.Lock()
        self._callers: set[object] = set()
        self._released: deque[int] = deque()
        self._last_progress = 0.0

    def deadline(self, wait: Wait) -> float:
        """When `wait` expires. Successful calls by other sessions postpone it, because queueing
        behind them is load and not an outage.
        """
        quiet_since = max(wait.began, self._last_progress)
        return min(quiet_since + wait.seconds, wait.began + QUEUE_TIMEOUTS * wait.seconds)

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    @contextlib.contextmanager
    def turn(self, wait: Wait) -> Iterator[LockConnection]:
        with self._exclusively(wait) as deadline:
            try:
                self._unlock_released()
                yield self._connection or self._connect(deadline)
            except psycopg.Error as error:
                connection = self._connection
                if not (connection and connection.lost):
                    raise
                if connection.timed_out:
                    raise wait.expired() from None
                if isinstance(error, psycopg.NotSupportedError):
                    raise
                raise LostError(f"the connection was lost: {error}") from None

    def release(self, key: int) -> None:
        """Have the lock freed at the end of this or the next turn. Safe in a finalizer."""
        self._released.append(key)

    def tidy(self, wait: Wait) -> None:
        """Take an empty turn to free released locks. On a timeout, the current turn frees them."""
        with contextlib.suppress(psycopg.Error), self._exclusively(wait):
            pass

    def disown(self) -> None:
        if self._connection:
            self._connection.disown()
        self.reset()

    @contextlib.contextmanager
    def _exclusively(self, wait: Wait) -> Iterator[float]:
        self._callers.add(caller := object())
        try:
            while True:
                if (left := self.deadline(wait) - time.monotonic()) <= 0:
                    raise wait.expired()
                if self._turn.acquire(timeout=left):
                    break
        finally:
            self._callers.discard(caller)
        try:
            deadline = self.deadline(wait)
            if self._connection:
                self._connection.deadline = deadline
            yield deadline
        finally:
            try:
                self._end_turn()
            finally:
                self._turn.release()

    def _connect(self, deadline: float) -> LockConnection:
        forks = _forks
        try:
            _renew_after_fork(self.database.pool)
            raw = self.database.borrow(deadline - time.monotonic())
        except psycopg.Error as error:
            raise UnreachableError(str(error)) from None
        try:
            self._connection = connection = LockConnection(raw, self._tidy_if_needed)
        except (psycopg.Error, OSError, RuntimeError) as error:  # No descriptor or thread is left.
            raw.close()
            self.database.give_back(raw)
            raise UnreachableError(str(error)) from None
        connection.deadline = deadline
        try:
            if forks != _forks:
                raise psycopg.OperationalError("a forked process has a copy of it")
            connection.prepare()
        except BaseException:
            raw.close()
            raise
        return connection

    def _unlock_released(self) -> None:
        keys = {self._released.popleft() for _ in range(len(self._released))}
        self.writers -= keys
        if self._connection:
            try:
                self._connection.unlock(keys)
            except BaseException:
                self._connection.raw.close()  # Closing the connection also frees its locks.
                raise

    def _end_turn(self) -> None:
        with contextlib.suppress(psycopg.Error):
            self._unlock_released()
        if not (connection := self._connection):
            return
        if not connection.lost and (self.writers or self._callers):
            connection.deadline = None
            return
        try:
            connection.restore()
        except psycopg.Error:
            connection.raw.close()
        finally:
            self._connection = None
            connection.finish()
            self.database.give_back(connection.raw)

    def _tidy_if_needed(self) -> None:
        """Clean up if no turn is coming: a locked store was dropped, or the last caller gave up."""
        if not (self._callers or self._turn.locked()) and (self._released or not self.writers):
            threading.Thread(target=self.tidy, args=(Wait(1),), daemon=True).start()


_channels: weakref.WeakValueDictionary[Hashable, Channel] = weakref.WeakValueDictionary()
_channels_mutex = threading.Lock()


def channel_for(source: str | Pool, key: int) -> Channel:
    """Stores for the same session get the same channel, whose `writers` keeps all but one out."""
    database = Database(source)
    if database.pool is None:
        place: Hashable = frozenset(database.settings.items())
        count = CONNECTIONS
    else:
        place = id(database.pool)
        count = max(1, min(CONNECTIONS, getattr(database.pool, "max_size", 1) // 2))
    with _channels_mutex:
        return _channels.setdefault((place, key % count), Channel(database))


# A forked child has a copy of every socket, and the server keeps a connection's locks until the
# last copy is closed. So a child drops the sockets that hold locks, and a connection that was
# open during a fork is never given a lock afterwards.

_forks = 0
_forks_at_renewal: weakref.WeakKeyDictionary[Pool, int] = weakref.WeakKeyDictionary()


def _renew_after_fork(pool: Pool | None) -> None:
    forks = _forks
    if pool is not None and hasattr(pool, "drain") and _forks_at_renewal.get(pool, 0) != forks:
        pool.drain()
        _forks_at_renewal[pool] = forks


def _count_fork() -> None:
    global _forks
    _forks += 1


def _disown_inherited() -> None:
    global _channels_mutex, _forks
    _channels_mutex, _forks = threading.Lock(), 0
    for channel in list(_channels.values()):
        channel.disown()


if sys.platform != "win32":
    # Count both before and after, because another thread may connect between `before` and the fork.
    os.register_at_fork(
        before=_count_fork, after_in_parent=_count_fork, after_in_child=_disown_inherited
    )
