"""A driver's access to its session store. A remote store is called on a separate thread."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from rho_fsm.base.loops import running_loop
from rho_fsm.base.threads import ON_THE_LOOP
from rho_fsm.entries import Entry
from rho_fsm.formats import pi
from rho_fsm.sessions import SessionStore

if TYPE_CHECKING:
    from rho_fsm.runtime.driving.ledger_log import LedgerLog

T = TypeVar("T")

_log = logging.getLogger("rho_fsm")
_running_tasks: set["asyncio.Task[Any]"] = set()  # The loop holds its tasks only weakly.


class StoreHandle:
    """A handle is unlocked, locked, or locked and `in_doubt`.

    `in_doubt` means that a store call has failed, so the lock may be lost and the log may differ
    from the driver's copy.

    During a call to a remote store or to the ledger, the handle is also `busy` and accepts no
    other call.
    """

    def __init__(self, store: SessionStore, ledger: "LedgerLog | None" = None) -> None:
        self.store, self._ledger = store, ledger
        self.locked = self.in_doubt = self.busy = self._has_caught_up = False
        # A closing loop will not wait for a thread, so store calls must then run on the loop
        # itself.
        self.loop_is_closing = False
        self._mutex = threading.RLock()  # A call may outlive the loop that made it.

    def is_open(self, about_calls: bool) -> bool:
        """Whether the driver's log is as `read` would give it."""
        is_behind = about_calls and self._ledger and not self._has_caught_up
        return self.locked and not (self.in_doubt or is_behind)

    def read(
        self,
        to_write: bool,
        about_calls: bool,
        done: Callable[[Sequence[Entry] | Exception], object],
    ) -> None:
        """Only a command that is `about_calls` waits for the ledger."""
        ledger = self._ledger if about_calls else None
        self.call(lambda: self._read(to_write, ledger), done, slow=ledger is not None)

    def append(
        self,
        log: Sequence[Entry],
        entries: Sequence[Entry],
        done: Callable[[tuple[Exception | None, bool]], object],
    ) -> None:
        ledger = self._ledger if self._ledger and self._ledger.is_concerned(log, entries) else None
        self.call(lambda: self._append(log, entries, ledger), done, slow=ledger is not None)

    # These block, and never raise. `call` runs them in the right place.

    def _read(self, to_write: bool, ledger: "LedgerLog | None") -> Sequence[Entry] | Exception:
        try:
            if not to_write:
                return self.store.load()
            if self.in_doubt or not self.locked:
                self.unlock()
                self.store.lock()
            self.locked = self.in_doubt = True
            entries = self.store.load()
            if ledger:
                entries = ledger.catch_up(self.store, entries)
        except Exception as error:
            return error
        self.in_doubt, self._has_caught_up = False, ledger is not None
        return entries

    def _append(
        self, log: Sequence[Entry], entries: Sequence[Entry], ledger: "LedgerLog | None"
    ) -> tuple[Exception | None, bool]:
        """The failure, if there was one, and whether the log has the entries."""
        try:
            if ledger:
                ledger.around(self.store, log, entries, lambda: self.store.append(entries))
            else:
                self.store.append(entries)
            return None, True
        except Exception as error:
            self.in_doubt = True
            return error, self._log_ends_with(entries)

    def unlock(self) -> None:
        with self._mutex:
            locked, self.locked, self.in_doubt = self.locked, False, False
            try:
                if locked:
                    self.store.unlock()
            except Exception:
                _log.exception("the session could not be unlocked")

    def _log_ends_with(self, entries: Sequence[Entry]) -> bool:
        """Whether the log ends with `entries`. A write may commit even though its call failed."""
        try:
            last = self.store.load()[-len(entries) :]
            return list(map(pi.write_entry, last)) == list(map(pi.write_entry, entries))
        except Exception:
            return False

    def call(self, work: Callable[[], T], done: Callable[[T], object], slow: bool = False) -> None:
        """Do `work`, and give its outcome to `done`: at once, or later on this thread's loop."""
        slow = slow and not ON_THE_LOOP.get()
        if not (slow or self.store.remote) or self.loop_is_closing or not (loop := running_loop()):
            with self._mutex:
                result = work()
            done(result)
            return

        outcome: Future[T] = Future()

        def run() -> None:
            with self._mutex:
                outcome.set_result(work())

        def finish(task: "asyncio.Task[Any]") -> None:
            _running_tasks.discard(task)
            self.loop_is_closing = self.loop_is_closing or task.cancelled()
            result = outcome.result()  # If the loop is closing, this waits for the thread.
            self.busy = False
            done(result)

        # Each call gets its own thread. In a shared pool, calls that wait for a connection could
        # take all the threads, and starve the calls that hold a connection.
        self.busy = True
        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        task = loop.create_task(_until_done(outcome))
        _running_tasks.add(task)
        task.add_done_callback(finish)


async def _until_done(outcome: "Future[Any]") -> None:
    await asyncio.wait([asyncio.wrap_future(outcome)])  # Cancelling this leaves `outcome` alone.
