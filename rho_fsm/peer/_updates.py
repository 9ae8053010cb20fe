"""Decides when to send `message_update`.

Each update carries the whole message so far, so sending one per delta would take quadratic bytes.
Updates therefore spend a budget that grows with the message. This keeps their total linear however
slowly the message streams, which a timer alone would not.
"""

import asyncio
from collections.abc import Callable

import msgspec

from rho_fsm.events import MessageUpdate
from rho_fsm.peer import wire

_INTERVAL_SECONDS = 0.05
_PAUSE_SECONDS = 0.3
_FRAME_OVERHEAD = 256
_ALLOWANCE_BYTES = 48 * 1024  # Extra bytes of budget, so that a short reply streams smoothly.
_BUDGET = 10  # The budget, as a multiple of the message's size.
# A larger budget applies in a pause, so that the last words before it are shown.
_PAUSE_BUDGET = 14


class UpdateThrottle:
    """Sends the updates of one assistant message.

    The first delta is sent at once. A later delta starts a timer, which repeats until the budget
    allows an update or the stream pauses. `close` cancels the timer.
    """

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
            self._timer = self._loop.call_later(_INTERVAL_SECONDS, self._tick)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        self._timer = None
        paused = self._loop.time() - self._last_delta >= _PAUSE_SECONDS
        if self._affords(_PAUSE_BUDGET if paused else _BUDGET):
            self._flush()
        elif not paused:
            self._timer = self._loop.call_later(_INTERVAL_SECONDS, self._tick)

    def _affords(self, budget: int) -> bool:
        return self._spent + self._size + _FRAME_OVERHEAD <= budget * self._size + _ALLOWANCE_BYTES

    def _flush(self) -> None:
        self._spent += self._size + _FRAME_OVERHEAD
        content: list[wire.Block] = []
        if thinking := "".join(self._pieces["thinking"]):
            content.append(wire.Thinking(thinking))
        if text := "".join(self._pieces["text"]):
            content.append(wire.Text(text))
        self._send(wire.MessageUpdate(wire.Assistant(content, "stop", model=self._model)))
