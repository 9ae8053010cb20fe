"""The asyncio driver: on which thread, and when, the stepper's actions are carried out."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable

from rho_fsm import core
from rho_fsm.base import times
from rho_fsm.base.loops import Waiters, run_blocking, running_loop
from rho_fsm.core import Setup, State, inputs
from rho_fsm.errors import RefusedError
from rho_fsm.runtime._actions import Actions, Receipt
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.job import Job
from rho_fsm.runtime.driving.screening import check_edits
from rho_fsm.sessions import SessionStore
from rho_fsm.stepper import Posted, Stepper


class Driver(Actions):
    """Any thread may post inputs. Only the thread that holds `_working` carries out actions.

    While the agent is busy it belongs to one event loop, and other threads only post and wake
    that loop. While it is idle, a command that begins no run is carried out where it is given. A
    command that begins one chooses the loop: its caller's, or else a new one in its own thread.
    If the loop is closed under a run, the driver starts over from the log, as after a crash.

    A signal handler may post between any two lines here. It cannot take `_working` from the code
    that it interrupted, which finds the input in the inbox before it finishes.
    """

    def __init__(self, adapters: Adapters, setup: Setup, store: SessionStore) -> None:
        super().__init__(adapters, setup, store)
        # Guards the choice of event loop. It is never held while the user's code runs.
        self._mutex = threading.RLock()
        self._working = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters = Waiters()
        # The job of a caller who waits for the agent to be idle, and so for any run that follows.
        self.awaited: Job | None = None

    # Commands

    def command(self, command: inputs.Command | None, job: Job | None = None) -> None:
        """Post a command. Raises if it is refused, or if it ran at once and was not stored.

        A job receives either failure in its `error`. A command of None only reloads the log.
        """
        if command and not job and (edited := core.edited_calls(self.state, command)):
            check_edits(self.adapters.offers[self.state.setup.toolset.version].tools, edited)
        receipt = Receipt(job)
        with self._mutex:
            self._forget_dead_loop()
            if job and self.stepper.running:
                raise RefusedError("the agent is busy: wait for it, or use steer or follow_up")
            # An idle agent can judge a resume or a late answer only once it has read the log again.
            reads_first = job or (
                isinstance(command, inputs.Resolve | inputs.GiveResult)
                and self.state.phase == "idle"
            )
            if command and not reads_first and (why := self.stepper.refusal(command)):
                raise RefusedError(why)
            if job:
                self._loop = running_loop()
            owner = job or self.awaited
            self.stepper.inbox.append(Posted(command, receipt, owner.pauses if owner else None))
        try:
            if self.kick() and not running_loop():
                receipt.taken.wait()  # The caller may exit next, so its message is stored first.
        finally:
            receipt.caller_waits = False
        self._wake_loop()
        if receipt.error:
            raise receipt.error

    def interrupt(self, command: inputs.Stop | inputs.Pause) -> None:
        """Does nothing if the agent is idle."""
        self.post(command)
        if isinstance(command, inputs.Stop) and not command.after_turn and self.handle.busy:
            # Signal the tools now, so that a slow write does not delay their stop.
            self._on_loop(self.tasks.tell_tools_to_stop)
        self._wake_loop()

    def stop_soon(self) -> None:
        """Stop from code that must do no work itself, such as a finalizer."""
        if self.stepper.running:
            self.stepper.post(inputs.Stop())
            self._on_loop(self.kick)

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    # Waiting

    @property
    def settled(self) -> bool:
        with self._mutex:
            self._forget_dead_loop()
            working = self.stepper.inbox or self._working.locked() or self.handle.busy
            return not working and self.state.phase == "idle" and not self.handle.locked

    @property
    def on_this_loop(self) -> bool:
        return self._loop is running_loop()

    async def until(self, holds: Callable[[], bool]) -> None:
        """Wait for a condition, which is checked again each time the agent becomes idle."""
        while not holds():
            with self._mutex:
                change = self._waiters.add()
            self.kick()
            if holds():
                change.cancel()
                return
            await change

    async def settle(self) -> None:
        """Wait until the agent is idle, everything is stored, and cancelled tasks have ended.

        A cancelled task that does not end in time is abandoned.
        """
        await self.until(lambda: self.settled)
        while self.tasks.winding_up:
            await self.tasks.wind_up()
            await self.until(lambda: self.settled)

    async def leave_loop(self) -> None:
        """Wait for the agent to settle, then detach it from this loop, which is about to close."""
        while True:
            await self.settle()
            with self._mutex:
                if self.settled:
                    self._loop = None if self.on_this_loop else self._loop
                    return

    async def load(self, again: bool = False) -> None:
        """Read the log if it has not been read. With `again`, an idle agent rereads it."""
        await self.until(lambda: self.loaded or self.settled)
        if not self.loaded or (again and self.settled):
            self.command(None, job := Job())
            await self.until(lambda: job.over)
            if job.error:
                raise job.error

    def wake_waiters(self) -> None:
        with self._mutex:
            self._waiters.wake()

    # Getting the work done on the right thread

    def kick(self) -> bool:
        """Carry out pending actions, or hand them off. Returns whether a thread was started."""
        while not self._working.locked():
            if not self._on_its_loop():
                with self._mutex:
                    if not self._may_work_here():
                        return self._hand_over()
            if not self._working.acquire(blocking=False):
                break
            try:
                self._work()
            except BaseException as error:
                self._start_over(error)
                raise
            finally:
                self._working.release()
            if self.stepper.state.phase == "idle":
                self.wake_waiters()
            if not self.stepper.inbox or self.handle.busy or self.stepper.waiting:
                break
        return False

    def _work(self) -> None:
        stepper, handle = self.stepper, self.handle
        while not handle.busy:
            if stepper.state.phase == "idle" and stepper.inbox and not stepper.has_report:
                with self._mutex:
                    if not self._may_work_here():
                        return
            if (action := stepper.next()) is not None:
                self.perform(action)
            elif stepper.state.phase == "idle" and handle.locked and not stepper.waiting:
                self.adapters.forget_toolsets_before(stepper.state.setup.toolset.version)
                handle.call(handle.unlock, lambda _: self.kick())
            else:
                handle.loop_is_closing &= stepper.state.phase != "idle"
                return

    def _on_its_loop(self) -> bool:
        return self._loop is not None and self._loop is running_loop()

    def _may_work_here(self) -> bool:
        if self._on_its_loop():
            return True
        if self.state.phase != "idle" or self.handle.busy:
            return False
        waiting = list(self.stepper.inbox)
        has_job = [bool(posted.sender and posted.sender.job) for posted in waiting]
        # A job must run on the loop on which its owner is waiting.
        if (here := running_loop()) and not any(has_job):
            self._loop = here if waiting else self._loop
            return True
        return not waiting or not (has_job[0] or isinstance(waiting[0].input, inputs.Opening))

    def _hand_over(self) -> bool:
        if self._loop and (self._loop.is_running() or self.state.phase != "idle"):
            self._on_loop(self.kick)
            return False
        if self.state.phase != "idle" or self.handle.busy:
            return False
        # A synchronous method such as `steer` has started a run, and there is no loop to run it on.
        threading.Thread(target=lambda: run_blocking(self.leave_loop()), daemon=True).start()
        return True

    def _on_loop(self, callback: Callable[[], object]) -> None:
        if loop := self._loop:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(callback, context=contextvars.copy_context())

    def _wake_loop(self) -> None:
        """Wake the loop, which may have been asleep while a signal handler scheduled work."""
        if self._on_its_loop() and not self._working.locked():
            self._on_loop(lambda: None)

    def _forget_dead_loop(self) -> None:
        if self._loop and self._loop.is_closed():
            self._loop = None
            if self.state.phase != "idle" or self.handle.busy:
                self._start_over(RefusedError("the run's event loop was closed"))

    def _start_over(self, error: BaseException) -> None:
        """As after a crash: keep only the log, from which the next run recovers."""
        old = self.stepper
        setup = old.state.queues.setup or old.state.setup
        state = State(
            setup,
            self.adapters.outline_of(self.log, setup),
            last_effect=old.state.last_effect,
            session=old.state.session,
        )
        self.stepper = Stepper(state, times.now)
        self.tasks.follow(state)
        receipts: list[Receipt] = [posted.sender for posted in list(old.inbox) if posted.sender]
        for job in filter(None, [self.job, *(receipt.job for receipt in receipts)]):
            job.end(error)
        for receipt in receipts:
            receipt.taken.set()
        self.handle.unlock()
        self.job, self.handle.busy = None, False
        self.wake_waiters()
