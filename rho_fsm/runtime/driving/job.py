"""A run or a compaction that somebody waits for, and the stream of its events."""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol, Self

from rho_fsm import limits
from rho_fsm.base.loops import Waiters
from rho_fsm.core import inputs
from rho_fsm.errors import RefusedError
from rho_fsm.events import Compaction, CompactionSkipped, Event
from rho_fsm.runtime.driving.copies import copy_event
from rho_fsm.runtime.driving.result import Output, OutputType, Result, ResultBuilder

_COMPACTED = (Compaction, CompactionSkipped)


class Job:
    """A job is created before its command is posted, and collects events until it is `over`.

    It ends with an `error` if the command was refused or no result could report a failure. If its
    owner goes away first it is `abandoned`: nobody reads it any more, and it is being stopped.
    """

    def __init__(self, *, pauses: bool = False, read: bool = False) -> None:
        self.builder = ResultBuilder()
        # Whether to pause at an approval that no subscriber answers immediately.
        self.pauses = pauses
        self.wants_arguments = False  # Its reader needs tool calls' arguments as they stream.
        self.compaction: Compaction | CompactionSkipped | None = None
        self.error: BaseException | None = None
        self.over = False
        self.abandoned = False

        self.unread: deque[Event] = deque()
        self._read = read
        self._reader: asyncio.Future[None] | None = None
        self._writers = Waiters()  # Those that wait for the reader to catch up.

    def see(self, events: Sequence[Event]) -> None:
        for event in events:
            self.builder.see(event)
            if self.compaction is None and isinstance(event, _COMPACTED):
                self.compaction = event
        self.pass_on(map(copy_event, events))

    def pass_on(self, events: Iterable[Event]) -> None:
        """Give events straight to the reader. Message updates need no inspection or copying."""
        if self._read:
            self.unread.extend(events)
            if self._reader and self.unread:
                self._wake_reader()

    def end(self, error: BaseException | None = None) -> None:
        self.over, self.error = True, self.error or error
        self._wake_reader()

    @property
    def backlogged(self) -> bool:
        return len(self.unread) >= limits.STREAM_BACKLOG

    async def caught_up(self) -> None:
        if self.backlogged:
            await self._writers.add()

    def more(self) -> "asyncio.Future[None]":
        """A future that resolves at the next event or the job's end, for a reader with
        none left.
        """
        self._writers.wake()
        self._reader = reader = asyncio.get_running_loop().create_future()
        if self.unread or self.over:  # A signal handler has run since the reader looked.
            self._wake_reader()
        return reader

    def stop_reading(self) -> None:
        self._read, self.abandoned = False, True
        self.unread.clear()

    def release_writers(self) -> None:
        self._writers.wake()

    def _wake_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader and not reader.done() and not reader.get_loop().is_closed():
            reader.set_result(None)


class JobRunner(Protocol):
    """What a driver does for a job's owner."""

    async def begin(self, command: inputs.Command, job: Job) -> None:
        """Post the command that begins the job."""

    async def finish(self, job: Job) -> None:
        """Wait until the job is over and the agent has settled. Raises the job's error."""

    async def complete(self, command: inputs.Command, job: Job) -> None:
        """`begin` and `finish`. If this is cancelled, the job is abandoned."""

    async def abandon(self, job: Job) -> None:
        """Stop the job if it is still going, and wait for its end."""

    def drop(self, job: Job) -> None:
        """`abandon`, without waiting. It may be called in the middle of any other code."""


class EventStream(Generic[Output]):
    """One run's events. The run begins at the first read, and stops if the stream is dropped.

    This is not an async generator, because a generator is closed too long after a `break`: the next
    run could begin before this one was stopped.
    """

    def __init__(
        self, driver: JobRunner, command: inputs.Command, job: Job, output: OutputType | None = None
    ) -> None:
        self._runner, self._job, self._unread, self._output = driver, job, job.unread, output
        self._command: inputs.Command | None = command
        self._begun = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._unread:
            return self._unread.popleft()
        job = self._job
        if command := self._command:
            self._command = None
            await self._runner.begin(command, job)
            self._begun = True
        try:
            while self._begun and not self._unread:
                if not job.over:
                    await job.more()
                elif not self._unread:
                    self._begun = False
                    await self._runner.finish(job)
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.popleft()

    def result(self) -> Result[Output]:
        """What `run` would have returned or raised, once the run has ended."""
        if self._job.builder.end is None:
            raise RefusedError("the run has not ended: read the stream to its end first")
        result: Result[Any] = self._job.builder.result(self._output)
        return result

    async def aclose(self) -> None:
        """Stop the run, if it is still going, and wait for its end."""
        begun, self._begun, self._command = self._begun, False, None
        if begun:
            await self._runner.abandon(self._job)

    def __del__(self) -> None:
        if self._begun and not self._job.over:
            self._runner.drop(self._job)
