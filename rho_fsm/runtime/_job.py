"""A run or a compaction that somebody waits for, and perhaps reads the events of."""

import asyncio
from collections import deque

from rho_fsm import limits
from rho_fsm._driving.result import ResultBuilder
from rho_fsm.core import Step
from rho_fsm.events import Compaction, CompactionSkipped, Event
from rho_fsm.messages import NO_USAGE


class Job:
    def __init__(
        self, tally: ResultBuilder | None = None, *, pauses: bool = False, read: bool = False
    ) -> None:
        self.tally = tally or ResultBuilder()
        self.pauses = pauses  # At an approval that nobody answered on the spot.
        self.usage = NO_USAGE
        self.compaction: Compaction | CompactionSkipped | None = None
        self.error: BaseException | None = None
        self.over = False
        self.abandoned = False  # Its owner has gone, and it is being stopped.

        self.unread: deque[Event] = deque()
        self._read = read
        self._reader: asyncio.Future[None] | None = None
        self._caught_up = asyncio.Event()

    def see(self, step: Step) -> None:
        self.tally.entries += step.entries
        for event in step.events:
            self.tally.see(event)
            if self.compaction is None and isinstance(event, Compaction | CompactionSkipped):
                self.compaction = event
        self.usage = step.state.run.usage
        self.offer(step.events)

    def offer(self, events: tuple[Event, ...]) -> None:
        if self._read:
            self.unread += events
            if self._reader:
                self._wake_reader()

    def end(self, error: BaseException | None = None) -> None:
        self.over, self.error = True, self.error or error
        self._wake_reader()

    @property
    def backlogged(self) -> bool:
        return len(self.unread) >= limits.STREAM_BACKLOG

    async def caught_up(self) -> None:
        self._caught_up.clear()
        if self.backlogged:
            await self._caught_up.wait()

    def more(self) -> "asyncio.Future[None]":
        """The reader has read everything, and waits for this."""
        self._caught_up.set()
        self._reader = asyncio.get_running_loop().create_future()
        return self._reader

    def stop_reading(self) -> None:
        self._read, self.abandoned = False, True
        self.unread.clear()

    def release_writers(self) -> None:
        self._caught_up.set()

    def _wake_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader and not reader.done() and not reader.get_loop().is_closed():
            reader.set_result(None)
