"""Beginning a job on the asyncio driver, and seeing it to its end."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable

from rho_fsm.base.loops import run_blocking, running_loop
from rho_fsm.core import inputs
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime.driving.job import Job
from rho_fsm.runtime.driving.screening import with_checked_message, with_checked_text

_log = logging.getLogger("rho_fsm")


async def _awaited(text: Awaitable[str]) -> str:
    return await text


class Runs:
    """The asyncio driver's `JobRunner`. It also passes each message through `check_input`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._checking: asyncio.Task[None] | None = None  # The last message's async check.

    async def begin(self, command: inputs.Command, job: Job) -> None:
        driver = self._driver
        if isinstance(command, inputs.Prompt) and (check := driver.adapters.check_input):
            command = await with_checked_message(check, command)
        driver.kick()  # A message may have been left for a loop that has closed since.
        leftover = driver.job is not None and driver.job.abandoned
        if leftover or not driver.stepper.running:
            await driver.settle()
            driver.raise_failure()
            models, model = driver.adapters.models, driver.state.setup.model
            if models.is_outdated(model):
                driver.command(inputs.SetModel(models.describe(model.name)))
        driver.command(command, job)

    async def finish(self, job: Job) -> None:
        self._driver.awaited = job
        try:
            await self.wait()
        finally:
            self._driver.awaited = None
        if job.error:
            raise job.error

    async def wait(self) -> None:
        """Wait until the agent is idle. Raises an error from background work."""
        await self._driver.settle()
        while (checking := self._checking) and checking.get_loop() is running_loop():
            await asyncio.wait([checking])
            self._checking = None if self._checking is checking else self._checking
            await self._driver.settle()
        self._driver.raise_failure()

    async def complete(self, command: inputs.Command, job: Job) -> None:
        driver = self._driver
        await self.begin(command, job)
        try:
            await self.finish(job)
        except asyncio.CancelledError:
            busy = driver.state.phase != "idle"
            if job.over and driver.job is None and busy and driver.on_this_loop:
                # A queued message began another run, which no other caller would stop.
                job = driver.job = Job()
            await self.abandon(job)
            raise

    async def abandon(self, job: Job) -> None:
        """Stop the job and wait for its clean-up, even if this task is cancelled again.

        The stop's grace period limits how long the wait can take.
        """
        driver, cancelled = self._driver, None
        job.stop_reading()
        if not job.over:
            driver.interrupt(inputs.Stop())
        while True:
            try:
                # Do not wait for a run that a subscriber begins next, because it could take any
                # time.
                await driver.until(lambda: (driver.settled or driver.stepper.running) and job.over)
                await driver.tasks.wind_up()
                break
            except asyncio.CancelledError as again:
                cancelled = again
        if cancelled:
            raise cancelled

    def drop(self, job: Job) -> None:
        job.stop_reading()
        self._driver.stop_soon()

    def send(self, message: inputs.Steer | inputs.FollowUp) -> None:
        """Post a message once `check_input` has passed it."""
        if (check := self._driver.adapters.check_input) is None:
            return self._driver.command(message)
        text = check(message.text)
        if inspect.isawaitable(text):
            if loop := running_loop():
                self._checking = loop.create_task(self._send_later(message, text, self._checking))
                return None
            text = run_blocking(_awaited(text))
        self._driver.command(with_checked_text(message, text))

    async def _send_later(
        self,
        message: inputs.Steer | inputs.FollowUp,
        text: Awaitable[str],
        earlier: "asyncio.Task[None] | None",
    ) -> None:
        """Post a message after its async check. The caller has returned, so errors are logged."""
        try:
            if earlier and earlier.get_loop() is running_loop():
                await asyncio.wait([earlier])  # Messages keep their order.
            self._driver.command(with_checked_text(message, await text))
        except Exception:
            _log.exception("a message was refused, and was not sent")
