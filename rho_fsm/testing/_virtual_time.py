"""An event loop whose clock jumps to the next timer, so that waits take no time."""

import asyncio
import math
import selectors
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from rho_fsm.runtime._loops import run_blocking

T = TypeVar("T")

_THREAD_PATIENCE = 0.05  # Real seconds for a sync tool to end before the clock moves on.


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def __init__(self) -> None:
        super().__init__()
        self._older_threads = set(threading.enumerate())

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            return super().select()
        threads_at_work = timeout and not self._older_threads.issuperset(threading.enumerate())
        ready = super().select(_THREAD_PATIENCE if threads_at_work else 0)
        if not ready:
            jump = min(timeout, 1.0) if threads_at_work else timeout
            self.now = math.nextafter(self.now + jump, math.inf)  # Rounding must not stall it.
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


def run_on_virtual_time(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, with every sleep and timeout over as soon as nothing else can happen."""
    return run_blocking(coroutine, _Loop)
