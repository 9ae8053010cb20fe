"""Batching deltas that arrive together into one step. Each delta still gets its own event."""

import asyncio
from collections.abc import Awaitable
from typing import Literal

from rho_fsm.core import inputs
from rho_fsm.runtime._host import Host

_LARGEST_BATCH = 100


class DeltaBatcher:
    """Posts the first delta at once, and holds those that follow until the stream next waits."""

    def __init__(self, host: Host, effect_id: int) -> None:
        self._host, self._effect_id, self._job = host, effect_id, host.job
        self._kind: Literal["text", "thinking"] | None = None  # The current batch's kind.
        self._held: list[str] = []
        job_wants_them = bool(host.job and host.job.wants_arguments)
        self.wants_arguments = host.adapters.policy.stream_tool_calls or job_wants_them

    def delta(self, kind: Literal["text", "thinking"], text: str) -> Awaitable[None] | None:
        if kind == self._kind and len(self._held) < _LARGEST_BATCH:
            self._held.append(text)
            return None
        host, begins = self._host, self._kind is None
        self.flush()
        # Do not batch if there are listeners. A listener may stop the run at any delta, and the
        # stop must be stepped before the next delta.
        if not host.has_listeners:
            self._kind = kind
            if begins:
                asyncio.get_running_loop().call_soon(self.flush)
        host.post(inputs.ModelDelta(self._effect_id, kind, text))
        return host.reader_behind()

    def arguments(self, index: int, name: str, text: str) -> Awaitable[None] | None:
        self.flush()
        self._host.post(inputs.ArgumentsDelta(self._effect_id, index, name, text))
        return self._host.reader_behind()

    def failed(self, error: BaseException) -> None:
        if self._job:
            self._job.builder.cause = error

    def flush(self) -> None:
        kind, self._kind = self._kind, None
        if kind and self._held:
            (first, *more), self._held = self._held, []
            self._host.post(inputs.ModelDelta(self._effect_id, kind, first, tuple(more)))
