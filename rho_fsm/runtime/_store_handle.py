"""A driver's hold on its session store. A remote store is called off the event loop."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from rho_fsm import _pi
from rho_fsm._loops import running_loop
from rho_fsm.entries import Entry
from rho_fsm.sessions import SessionStore

T = TypeVar("T")

_log = logging.getLogger("rho_fsm")
_under_way: set["asyncio.Task[Any]"] = set()  # The loop holds its tasks only weakly.


class StoreHandle:
    """It is unlocked, locked, or locked and `in_doubt`: a call has failed, so the lock may be
    lost and the log may not be what the driver takes it for.

    While a call to a remote store is under way it is also `busy`, and takes no other.
    """

    def __init__(self, store: SessionStore) -> None:
        self.store = store
        self.locked = self.in_doubt = self.busy = False
        self.loop_is_closing = False  # It will not wait for a thread, so calls have to block it.
        self._mutex = threading.RLock()  # A call may outlive the loop that made it.

    # These block, and never raise. `call` runs them in the right place.

    def read(self, to_write: bool) -> Sequence[Entry] | Exception:
        try:
            if not to_write:
                return self.store.load()
            self.unlock()
            self.store.lock()
            self.locked = self.in_doubt = True
            entries = self.store.load()
        except Exception as error:
            return error
        self.in_doubt = False
        return entries

    def append(self, entries: Sequence[Entry]) -> tuple[Exception | None, bool]:
        """The failure, if there was one, and whether the log has the entries."""
        try:
            self.store.append(entries)
            return None, True
        except Exception as error:
            self.in_doubt = True
            return error, self._has(entries)

    def unlock(self) -> None:
        with self._mutex:
            locked, self.locked, self.in_doubt = self.locked, False, False
            try:
                if locked:
                    self.store.unlock()
            except Exception:
                _log.exception("the session could not be unlocked")

    def _has(self, entries: Sequence[Entry]) -> bool:
        """A store may commit a write and then lose its answer."""
        try:
            last = self.store.load()[-len(entries) :]
            return list(map(_pi.write_entry, last)) == list(map(_pi.write_entry, entries))
        except Exception:
            return False

    def call(self, work: Callable[[], T], done: Callable[[T], object]) -> None:
        """Do `work`, and give its outcome to `done`: at once, or later on this thread's loop."""
        if not self.store.remote or self.loop_is_closing or not (loop := running_loop()):
            with self._mutex:
                result = work()
            done(result)
            return

        outcome: Future[T] = Future()

        def run() -> None:
            with self._mutex:
                outcome.set_result(work())

        def finish(task: "asyncio.Task[Any]") -> None:
            _under_way.discard(task)
            self.loop_is_closing = self.loop_is_closing or task.cancelled()
            result = outcome.result()  # If the loop is closing, this waits for the thread.
            self.busy = False
            done(result)

        # A thread of its own: in a shared pool, calls that wait for a connection would take the
        # threads that the calls holding one need.
        self.busy = True
        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        task = loop.create_task(_until_done(outcome))
        _under_way.add(task)
        task.add_done_callback(finish)


async def _until_done(outcome: "Future[Any]") -> None:
    await asyncio.wait([asyncio.wrap_future(outcome)])  # Cancelling this leaves `outcome` alone.
