"""Stepping together the deltas that arrive together. Each is still an event of its own."""

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Literal

from rho_fsm.core import inputs

if TYPE_CHECKING:
    from rho_fsm.runtime._driver import Driver

_MOST = 100


class Bursts:
    """A delta goes in at once. Those right behind it go in when the stream next waits."""

    def __init__(self, driver: "Driver", effect_id: int) -> None:
        self._driver, self._effect_id = driver, effect_id
        self._kind: Literal["text", "thinking"] | None = None  # Of the burst under way.
        self._held: list[str] = []

    def add(self, kind: Literal["text", "thinking"], text: str) -> Awaitable[None] | None:
        if kind == self._kind and len(self._held) < _MOST:
            self._held.append(text)
            return None
        driver, begins = self._driver, self._kind is None
        self.flush()
        # A subscriber may answer any one delta with a stop, which must come before the next.
        if not (driver.subscribers or driver.observers):
            self._kind = kind
            if begins:
                asyncio.get_running_loop().call_soon(self.flush)
        driver.add_delta(inputs.ModelDelta(self._effect_id, kind, text))
        return driver.reader_behind()

    def flush(self) -> None:
        kind, self._kind = self._kind, None
        if kind and self._held:
            (first, *more), self._held = self._held, []
            self._driver.add_delta(inputs.ModelDelta(self._effect_id, kind, first, tuple(more)))
