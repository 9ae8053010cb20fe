"""When to send `message_update`. Each carries the whole message, so one per delta is quadratic.

Updates are paid for from a budget that grows with the message. That keeps their total linear
however slowly it streams; a timer alone would not.
"""

import asyncio
from collections.abc import Callable

import msgspec

from rho_fsm.events import MessageUpdate
from rho_fsm.peer import wire

_INTERVAL = 0.05
_LULL = 0.3
_FRAME_OVERHEAD = 256
_ALLOWANCE = 48 * 1024  # Keeps a short reply smooth.
_BUDGET = 10  # Times the message's size.
_LULL_BUDGET = 14  # The difference is kept for showing the last words before a silence.


class Updates:
    """Of one assistant message."""

    def __init__(self, model: str | None, send: Callable[[wire.Event], None]) -> None:
        self._model, self._send = model, send
        self._pieces: dict[str, list[str]] = {"thinking": [], "text": []}
        self._size = self._spent = 0
        self._loop = asyncio.get_running_loop()
        self._last_delta = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, update: MessageUpdate) -> None:
        self._pieces[update.kind].append(update.delta)
        self._size += len(msgspec.json.encode(update.delta)) - len('""')
        self._last_delta = self._loop.time()
        if not self._spent:
            self._flush()
        elif self._timer is None:
            self._timer = self._loop.call_later(_INTERVAL, self._tick)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        self._timer = None
        lull = self._loop.time() - self._last_delta >= _LULL
        if self._affords(_LULL_BUDGET if lull else _BUDGET):
            self._flush()
        elif not lull:
            self._timer = self._loop.call_later(_INTERVAL, self._tick)

    def _affords(self, budget: int) -> bool:
        return self._spent + self._size + _FRAME_OVERHEAD <= budget * self._size + _ALLOWANCE

    def _flush(self) -> None:
        self._spent += self._size + _FRAME_OVERHEAD
        content: list[wire.Block] = []
        if thinking := "".join(self._pieces["thinking"]):
            content.append(wire.Thinking(thinking))
        if text := "".join(self._pieces["text"]):
            content.append(wire.Text(text))
        self._send(wire.MessageUpdate(wire.Assistant(content, "stop", model=self._model)))
