"""The asyncio driver. It steps inputs one at a time, and carries out each step in order: store the
entries, tell the events, step the commands that subscribers gave, start the effects.

Inputs come from any thread, but while the agent is busy they are stepped only on its event loop.
"""

import asyncio
import contextlib
import contextvars
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from attrs import evolve

from rho_fsm import core, limits
from rho_fsm._driving.adapters import Adapters
from rho_fsm._loops import Waiters, run_blocking, run_now, running_loop
from rho_fsm._text import describe
from rho_fsm.core import Conversation, Setup, State, Step, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError, RhoError
from rho_fsm.events import Event
from rho_fsm.runtime._job import Job
from rho_fsm.runtime._keeper import Keeper
from rho_fsm.runtime._tasks import Tasks
from rho_fsm.sessions import SessionStore

Subscriber: TypeAlias = Callable[[str, Event], object]
# Sees each step before its events are told: the state before, the input, the step, the time.
Observer: TypeAlias = Callable[[State, inputs.Input, Step, float], object]

_log = logging.getLogger("rho_fsm")
_WRITE = inputs.Opening | inputs.Notify | inputs.SetModel | inputs.SetEffort | inputs.SetTools


def stamped(input: inputs.Input) -> inputs.Input:
    if isinstance(input, inputs.Progress | inputs.StoreFailed):
        return input
    return evolve(input, at=time.time_ns() // 1_000_000)


class Driver:
    def __init__(self, adapters: Adapters, setup: Setup, store: SessionStore) -> None:
        self.adapters, self.store = adapters, store
        self.state = State(setup)
        self.conversation = Conversation()
        self.subscribers: tuple[Subscriber, ...] = ()
        self.observers: tuple[Observer, ...] = ()
        self.tasks = Tasks(self)
        self.job: Job | None = None
        self.failure: BaseException | None = None  # That no caller has been told of yet.
        self.loaded = False

        self._mutex = threading.RLock()  # For the inbox and the flags; never held over user code.
        self._inbox: deque[tuple[inputs.Input, Job | None]] = deque()
        self._unstarted: deque[effects.Effect] = deque()
        self._working = False
        self._pauses = False  # The job's choice, which holds for the runs that follow on from it.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._keeper = Keeper(store)
        self._waiters = Waiters()

    # What callers use

    def command(self, command: inputs.Command, job: Job | None = None) -> None:
        """Raises if it is refused or, having been carried out at once, it could not be stored."""
        with self._mutex:
            self._forget_dead_loop()
            ahead = sum(type(each) is type(command) for each, _ in list(self._inbox))
            # Whether there is something to resume is known only once the log is read again.
            if why := (None if job else core.refusal(self.state, command, ahead)):
                raise RefusedError(why)
            if job and self.running:
                raise RefusedError("the agent is busy: wait for it, or use steer or follow_up")
            if job:
                self._loop = running_loop()
            self._inbox.append(letter := (stamped(command), job))
            at_once = not self._working
            earlier, self.failure = self.failure, None  # That one is for `wait` or the next run.
        try:
            in_new_thread = self.kick() and not running_loop()
            while in_new_thread and any(each is letter for each in list(self._inbox)):
                time.sleep(0.001)  # The caller may exit next, so its message is stored first.
            if in_new_thread or (at_once and not self._working):
                self.raise_failure()
        finally:
            self.failure = earlier or self.failure

    def answer(self, input: inputs.Input, *, later: bool = False) -> None:
        """Give an input whose sender does not care what becomes of it."""
        with self._mutex:
            if not self.running:
                return
            self._inbox.append((stamped(input), None))
        if not later:
            self.kick()
        elif self._loop:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self.kick)

    def add_delta(self, delta: inputs.ModelDelta) -> None:
        """`answer`, for the one input that comes by the thousand, and only ever on the loop."""
        if self._working or self._inbox or self.observers:
            return self.answer(delta)
        self.state, _, events, _ = core.step(self.state, delta)
        if self.job:
            self.job.offer(events)
        if self.subscribers:
            self._working = True
            self._tell(events)
            self._working = False
            if self._inbox:
                self.kick()

    @property
    def running(self) -> bool:
        """A run or a compaction is under way, or about to be."""
        with self._mutex:
            busy = self.state.phase != "idle"
            return busy or any(isinstance(input, inputs.Opening) for input, _ in list(self._inbox))

    @property
    def backlogged(self) -> bool:
        job = self.job  # Tools' threads ask too.
        return len(self._inbox) >= limits.STREAM_BACKLOG or bool(job and job.backlogged)

    def reader_behind(self) -> Awaitable[None] | None:
        return self.job.caught_up() if self.job and self.job.backlogged else None

    @property
    def settled(self) -> bool:
        with self._mutex:
            self._forget_dead_loop()
            return self.state.phase == "idle" and not (self._working or self._inbox)

    async def until(self, holds: Callable[[], bool]) -> None:
        """Wait for a condition, which is looked at again whenever the agent has been idle."""
        while True:
            with self._mutex:
                if holds():
                    return
                change = self._waiters.add()
            self.kick()
            await change

    async def settle(self) -> None:
        """Wait until the agent is idle, has stored everything, and its tasks have let go."""
        await self.until(lambda: self.settled)
        while self.tasks.winding_up:
            await self.tasks.wind_up()
            await self.until(lambda: self.settled)

    async def leave_loop(self) -> None:
        """Settle, and see to it that nothing more is sent to this loop, which is about to close."""
        while True:
            await self.settle()
            with self._mutex:
                if self.settled:
                    self._loop = None if self.on_this_loop else self._loop
                    return

    @property
    def on_this_loop(self) -> bool:
        return self._loop is running_loop()

    async def load(self, again: bool = False) -> None:
        """Read the log, if that is yet to be done or, with `again`, if the agent is idle."""
        await self.until(lambda: self.loaded or self.settled)
        if not self.loaded or (again and self.settled):
            self.command(inputs.Load(self.state.outline), job := Job())
            await self.until(lambda: job.over)
            if job.error:
                raise job.error

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        own = functools.partial(subscriber)  # The same function may subscribe twice.

        def unsubscribe() -> None:
            with self._mutex:
                self.subscribers = tuple(each for each in self.subscribers if each is not own)

        with self._mutex:
            self.subscribers += (own,)
        return unsubscribe

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    def adopt(self, entries: Sequence[Entry]) -> None:
        """Take over the store's log, if it is not the one that we have."""
        known, self.loaded = self.conversation.entries, True
        if len(entries) != len(known) or (known and entries[-1] != known[-1]):
            self.conversation = Conversation(entries)
            load = inputs.Load(core.outline_of(entries))
            self._commit(load, core.step(self.state, load))
        self._wake()

    # Getting the work done on the right thread

    def kick(self) -> bool:
        """Returns whether the work was given a thread of its own."""
        here = running_loop()
        with self._mutex:
            if self._working or not self._inbox:
                return False
            idle = self.state.phase == "idle"
            if idle and here and not any(job for _, job in list(self._inbox)):
                self._loop = here  # A job stays on the loop where its owner waits.
            if not self._may_step_here():
                return self._hand_over(idle)
            self._working = True
        run_now(self._work())
        return False

    def _may_step_here(self) -> bool:
        if self._loop and self.on_this_loop:
            return True
        input, job = self._inbox[0]
        return self.state.phase == "idle" and not (job or isinstance(input, inputs.Opening))

    def _hand_over(self, idle: bool) -> bool:
        if self._loop and (self._loop.is_running() or not idle):
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self.kick, context=contextvars.copy_context())
            return False
        # A plain method has started a run, and there is no loop to run it on.
        threading.Thread(target=lambda: run_blocking(self.leave_loop()), daemon=True).start()
        return True

    def _forget_dead_loop(self) -> None:
        if self._loop and self._loop.is_closed():
            self._loop = None
            if self.state.phase != "idle" or self._working:
                self._start_over(RefusedError("the run's event loop was closed"))

    def _start_over(self, error: BaseException) -> None:
        """As after a crash: keep only the log, from which the next run recovers."""
        setup = self.state.queues.setup or self.state.setup
        outline = core.outline_of(self.conversation.entries)
        self.state = State(setup, outline, last_effect=self.state.last_effect)
        self.tasks.follow(self.state)
        for job in filter(None, [self.job, *(job for _, job in self._inbox)]):
            job.end(error)
        self._inbox.clear()
        self._unstarted.clear()
        self._keeper.unlock_now()
        self.job, self._working, self._pauses = None, False, False
        self._wake()

    def _wake(self) -> None:
        with self._mutex:
            self._waiters.wake()

    # The work

    async def _work(self) -> None:
        """Suspends only for a remote store."""
        try:
            while await self._do_next():
                pass
        except GeneratorExit:  # Its loop is closed, and by now another may be at work.
            raise
        except BaseException as error:
            with self._mutex:
                self._start_over(error)
            raise
        if self._inbox:
            self.kick()

    async def _do_next(self) -> bool:
        idle = self.state.phase == "idle"
        if idle and self._keeper.locked and (self._keeper.in_doubt or not self._inbox):
            self.adapters.forget_toolsets_before(self.state.setup.toolset.version)
            await self._keeper.unlock()
        elif self._inbox and self._may_step_here():
            await self._take(*self._inbox[0])
        elif self._unstarted:
            effect = self._unstarted.popleft()
            if core.may_start(self.state, effect):
                self.tasks.start(effect)
            else:
                self.answer(inputs.NotStarted(effect.id))
        elif self._pauses and core.blocked_on_approval(self.state):
            self.answer(inputs.Pause())
        else:
            with self._mutex:
                self._working = False
                if idle:
                    self._pauses = False
                    self._waiters.wake()
            return False
        return True

    async def _take(self, input: inputs.Input, job: Job | None) -> None:
        if isinstance(input, inputs.Load):
            try:
                self.adopt(await self._keeper.load())
            except Exception as error:
                self._fail(error, job)
            self._inbox.popleft()
            return self._end(job)
        if self.state.phase == "idle" and isinstance(input, _WRITE):
            try:
                if not self._keeper.locked:
                    self.adopt(await self._keeper.lock_and_load())
                if why := core.refusal(self.state, input):
                    raise RefusedError(why)
            except Exception as error:
                self._fail(error, job)
                self._inbox.popleft()
                return None
            self.job, self.tasks.context = job, contextvars.copy_context()
            self._pauses = job.pauses if job else self._pauses

        step = core.step(self.state, input)
        if step.entries:
            try:
                await self._keeper.append(step.entries)
            except Exception as error:
                assert isinstance(input, inputs.Command | inputs.Outcome)
                why = str(error) if isinstance(error, RhoError) else describe(error)
                step = core.step(self.state, input := inputs.StoreFailed(input, why))
                if not any(event.type == "agent_end" for event in step.events):
                    self._fail(error, self.job)  # No run's result will say so.
        self._commit(input, step, from_inbox=True)

    def _commit(self, input: inputs.Input, step: Step, from_inbox: bool = False) -> None:
        with self._mutex:
            before, self.state = self.state, step.state
            if from_inbox:
                self._inbox.popleft()
        self.conversation.entries += step.entries
        self.tasks.follow(step.state)
        self._unstarted += step.effects
        if job := self.job:
            job.see(step)
            if step.state.run.stop == "now":
                job.release_writers()
            if step.state.phase == "idle":
                self.job = None
                self._end(job)
        now = time.time()
        for observer in self.observers:
            self._call(observer, before, input, step, now)
        if self.subscribers:
            self._tell(step.events)

    def _tell(self, events: Sequence[Event]) -> None:
        session_id = self.store.session_id
        for event in events:
            for subscriber in self.subscribers:
                self._call(subscriber, session_id, event)

    def _call(self, listener: Callable[..., object], *arguments: object) -> None:
        try:
            listener(*arguments)
        except (KeyboardInterrupt, SystemExit) as error:  # Honoured once the run has ended.
            self.failure = error
            self.answer(inputs.Stop())
        except BaseException:
            _log.exception("a subscriber failed; the run goes on")

    def _end(self, job: Job | None, error: Exception | None = None) -> None:
        if job:
            job.end(error)
            self._wake()

    def _fail(self, error: Exception, job: Job | None) -> None:
        self._end(job, error)
        if not job:
            self.failure = self.failure or error
