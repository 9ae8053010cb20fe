"""An event loop whose clock jumps to the next timer, so that waits take no time."""

import asyncio
import math
import selectors
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from rho_fsm.base.loops import run_blocking

T = TypeVar("T")

_THREAD_WAIT = 0.05  # Real seconds to wait for a sync tool before the clock moves on.


class _Selector(selectors.DefaultSelector):
    """Holds the virtual clock, and advances it instead of blocking.

    While a thread is running, the clock advances in limited jumps, to give the thread time to end.
    """

    now = 0.0
    _max_jump = 1.0  # The longest jump, in seconds, while a thread is running.

    def __init__(self) -> None:
        super().__init__()
        self._older_threads = set(threading.enumerate())

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            return super().select()
        threads_at_work = timeout and not self._older_threads.issuperset(threading.enumerate())
        ready = super().select(_THREAD_WAIT if threads_at_work else 0)
        if ready:
            self._max_jump = 1.0
        # The jumps grow, so that a thread which never ends cannot hold up the clock for long.
        else:
            self._max_jump *= 1.05 if threads_at_work else 1
            jump = min(timeout, self._max_jump) if threads_at_work else timeout
            # `nextafter` keeps rounding from stalling the clock.
            self.now = math.nextafter(self.now + jump, math.inf)
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


def run_on_virtual_time(coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but every sleep and timeout ends as soon as nothing else can happen."""
    return run_blocking(coroutine, VirtualLoop)
