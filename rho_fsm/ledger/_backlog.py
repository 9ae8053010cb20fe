"""Endings that the ledger could not take, which are offered again in the background.

Otherwise each short outage would leave its calls unresolved until their sessions next ran.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import LedgerError

_MOST = 10_000
_PAUSE_SECONDS = 0.5
_GIVE_UP_SECONDS = 600


class Backlog:
    """It may drop an ending, since the session's log has it too."""

    def __init__(self, settle: Callable[[Booking], None]) -> None:
        self._settle = settle
        self._queue: deque[tuple[Booking, float]] = deque(maxlen=_MOST)
        self._mutex = threading.Lock()
        self._is_working = False

    def add(self, booking: Booking) -> None:
        with self._mutex:
            self._queue.append((booking, time.monotonic() + _GIVE_UP_SECONDS))
            if not self._is_working:
                self._is_working = True
                threading.Thread(target=self._work, name="rho-fsm ledger", daemon=True).start()

    def clear(self) -> None:
        with self._mutex:
            self._queue.clear()

    def _work(self) -> None:
        time.sleep(_PAUSE_SECONDS)
        while True:
            with self._mutex:
                if not self._queue:
                    self._is_working = False
                    return
                booking, deadline = self._queue.popleft()
            try:
                if time.monotonic() < deadline:
                    self._settle(booking)
            except LedgerError:
                self._queue.append((booking, deadline))
                time.sleep(_PAUSE_SECONDS)
