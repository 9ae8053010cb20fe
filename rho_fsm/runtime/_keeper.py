"""A driver's hold on its session store. A remote store is called off the event loop."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from rho_fsm._loops import running_loop
from rho_fsm.entries import Entry
from rho_fsm.sessions import SessionStore

T = TypeVar("T")

_log = logging.getLogger("rho_fsm")


class Keeper:
    def __init__(self, store: SessionStore) -> None:
        self._store = store
        self.locked = False
        self.in_doubt = False  # The log may not be what the driver takes it for.

    async def load(self) -> Sequence[Entry]:
        return await self._call(self._store.load)

    async def lock_and_load(self) -> Sequence[Entry]:
        await self._call(self._store.lock)
        self.locked = self.in_doubt = True
        entries = await self.load()
        self.in_doubt = False
        return entries

    async def append(self, entries: Sequence[Entry]) -> None:
        self.in_doubt, before = True, self.in_doubt
        await self._call(lambda: self._store.append(entries))
        self.in_doubt = before

    async def unlock(self) -> None:
        await self._call(self.unlock_now)

    def unlock_now(self) -> None:
        locked, self.locked = self.locked, False
        try:
            if locked:
                self._store.unlock()
        except Exception:
            _log.exception("the session could not be unlocked")

    async def _call(self, call: Callable[[], T]) -> T:
        pending = None
        if self._store.remote and (loop := running_loop()):
            with contextlib.suppress(RuntimeError):  # A loop that is closing has no more threads.
                pending = loop.run_in_executor(None, contextvars.copy_context().run, call)
        if pending is None:
            return call()
        # This suspends even if the call is over, so who hears of a failure is not left to a race.
        await asyncio.wait([pending])
        return pending.result()
