"""Beginning a job and seeing it to its end, as one result or as a stream of events."""

import asyncio
from typing import Generic, Self

from rho_fsm._driving.result import Output, Result
from rho_fsm.core import inputs
from rho_fsm.errors import RefusedError
from rho_fsm.events import Event
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime._job import Job


async def begin(driver: Driver, command: inputs.Command, job: Job) -> None:
    driver.kick()  # A message may have been left for a loop that has closed since.
    leftover = driver.job is not None and driver.job.abandoned
    if leftover or not driver.running:
        await driver.settle()
        driver.raise_failure()
        models, model = driver.adapters.models, driver.state.setup.model
        if models.is_outdated(model):
            driver.command(inputs.SetModel(models.describe(model.name)))
    driver.command(command, job)


async def complete(driver: Driver, command: inputs.Command, job: Job) -> None:
    await begin(driver, command, job)
    try:
        await driver.settle()
    except asyncio.CancelledError:
        if job.over and driver.job is None and driver.state.phase != "idle" and driver.on_this_loop:
            job = driver.job = Job()  # A run that followed on, which nobody else is there to stop.
        await abandon(driver, job)
        raise
    driver.raise_failure()
    if job.error:
        raise job.error


async def abandon(driver: Driver, job: Job) -> None:
    """Stop, and wait for the clean-up even if cancelled again. The stop's grace bounds the wait."""
    job.stop_reading()
    if not job.over:
        driver.answer(inputs.Stop())
    cancelled = None
    while True:
        try:  # Not for a run that a subscriber may begin next, which nothing bounds.
            await driver.until(lambda: (driver.settled or driver.running) and job.over)
            await driver.tasks.wind_up()
            break
        except asyncio.CancelledError as again:
            cancelled = again
    if cancelled:
        raise cancelled


class EventStream(Generic[Output]):
    """One run's events. The run begins at the first read, and stops if the stream is dropped.

    It is no async generator because one of those learns of a `break` too late for the next run.
    """

    def __init__(self, driver: Driver, command: inputs.Command, job: Job) -> None:
        self._driver, self._job, self._unread = driver, job, job.unread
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
            await begin(self._driver, command, job)
            self._begun = True
        try:
            while self._begun and not self._unread:
                if job.over:
                    self._begun = False
                    await self._driver.settle()
                    self._driver.raise_failure()
                    if job.error:
                        raise job.error
                else:
                    await job.more()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.popleft()

    def result(self) -> Result[Output]:
        """What `run` would have returned or raised, once the run has ended."""
        if self._job.tally.end is None:
            raise RefusedError("the run has not ended: read the stream to its end first")
        return self._job.tally.result(self._job.usage, self._driver.adapters.read_output)

    async def aclose(self) -> None:
        """Stop the run, if it is still going, and wait for its end."""
        begun, self._begun, self._command = self._begun, False, None
        if begun:
            await abandon(self._driver, self._job)

    def __del__(self) -> None:
        if self._begun and not self._job.over:
            self._job.stop_reading()
            self._driver.answer(inputs.Stop(), later=True)  # This may run amid any other code.
