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
from typing import TypeAlias, TypeVar

from rho_fsm import core, limits
from rho_fsm._text import describe
from rho_fsm.core import Conversation, Setup, State, Step, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError, RhoError
from rho_fsm.events import Event
from rho_fsm.runtime._adapters import Adapters
from rho_fsm.runtime._job import Job
from rho_fsm.runtime._loops import Waiters, run_blocking, run_now, stamped
from rho_fsm.runtime._tasks import Tasks, running_loop
from rho_fsm.sessions import SessionStore

T = TypeVar("T")
Subscriber: TypeAlias = Callable[[str, Event], object]
# Sees each step before its events are told: the state before, the input, the step, the time.
Observer: TypeAlias = Callable[[State, inputs.Input, Step, float], object]

_log = logging.getLogger("rho_fsm")
_BEGIN = (inputs.Prompt, inputs.Resume, inputs.Compact, inputs.Steer, inputs.FollowUp)
_WRITE = (*_BEGIN, inputs.Notify, inputs.SetModel, inputs.SetEffort, inputs.SetTools)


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
        self._worker: asyncio.Task[None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._locked = self._store_failed = False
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
            self._inbox.append((stamped(command), job))
            at_once = self.failure is None and not self._working
        self.kick()
        if at_once and not self._working:
            self.raise_failure()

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

    def add_delta(self, delta: inputs.ModelDelta) -> Awaitable[None] | None:
        """`answer`, for the one input that comes by the thousand, and only ever on the loop."""
        if self._working or self._inbox or self.observers:
            self.answer(delta)
            return self.reader_behind()
        self.state, _, events, _ = core.step(self.state, delta)
        job = self.job
        if job:
            job.offer(events)
        if self.subscribers:
            self._working = True
            self._tell(events)
            self._working = False
            if self._inbox:
                self.kick()
        return job.caught_up() if job and len(job.unread) >= limits.STREAM_BACKLOG else None

    @property
    def running(self) -> bool:
        """A run or a compaction is under way, or about to be."""
        with self._mutex:
            waiting = list(self._inbox)
            return self.state.phase != "idle" or any(isinstance(i, _BEGIN) for i, _ in waiting)

    @property
    def backlogged(self) -> bool:
        return len(self._inbox) >= limits.STREAM_BACKLOG or bool(self.job and self.job.backlogged)

    def reader_behind(self) -> Awaitable[None] | None:
        return self.job.caught_up() if self.job and self.job.backlogged else None

    @property
    def settled(self) -> bool:
        with self._mutex:
            self._forget_dead_loop()
            return self.state.phase == "idle" and not (self._working or self._inbox)

    async def settle(self) -> None:
        """Wait until the agent is idle, has stored everything, and its tasks have let go."""
        while True:
            with self._mutex:
                change = None if self.settled else self._waiters.add()
            if change:
                self.kick()
                await change
            elif self.tasks.winding_up:
                await self.tasks.wind_up()
            else:
                return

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

    async def load(self) -> None:
        """Read a remote store's log, if that could not be done without blocking a loop."""
        if not self.loaded and self.settled:
            self._working = True
            try:
                self.adopt(await self._call_store(self.store.load))
            finally:
                self._working = False
                self._waiters.wake()
                self.kick()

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

    # Getting the work done on the right thread

    def kick(self) -> None:
        here = running_loop()
        with self._mutex:
            if self._working or not self._inbox:
                return
            idle = self.state.phase == "idle"
            if idle and here:
                self._loop = here
            elif (not idle and here is not self._loop) or (idle and self._needs_loop()):
                self._hand_over(idle)
                return
            self._working = True
        if here and self.store.remote:
            self._worker = here.create_task(self._work())
        else:
            run_now(self._work())

    def _needs_loop(self) -> bool:
        return isinstance(self._inbox[0][0], _BEGIN)

    def _hand_over(self, idle: bool) -> None:
        if self._loop and (self._loop.is_running() or not idle):
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self.kick, context=contextvars.copy_context())
        else:  # A plain method has started a run, and there is no loop to run it on.
            threading.Thread(target=lambda: run_blocking(self.leave_loop()), daemon=True).start()

    def _forget_dead_loop(self) -> None:
        if self._loop and self._loop.is_closed():
            self._loop = None
            if self.state.phase != "idle" or self._working:
                self._start_over(RefusedError("the run's event loop was closed"))

    def _start_over(self, error: BaseException) -> None:
        """As after a crash: keep only the log, from which the next run recovers."""
        setup = self.state.queues.setup or self.state.setup
        self.state = State(setup, core.outline_of(self.conversation.entries))
        self.tasks.follow(self.state)
        for job in filter(None, [self.job, *(job for _, job in self._inbox)]):
            job.end(error)
        self._inbox.clear()
        self._unstarted.clear()
        if self._locked:
            with contextlib.suppress(Exception):
                self.store.unlock()
        self.job, self._working, self._locked = None, False, False
        self._waiters.wake()

    # The work

    async def _work(self) -> None:
        """Suspends only for a remote store, so that otherwise `run_now` can run it."""
        try:
            while await self._do_next():
                pass
        except BaseException as error:
            with self._mutex:
                self._start_over(error)
            raise
        if self._inbox:
            self.kick()

    async def _do_next(self) -> bool:
        idle = self.state.phase == "idle"
        if idle and self._locked and (self._store_failed or not self._inbox):
            await self._unlock()
        elif self._inbox and not (idle and self._needs_loop() and not running_loop()):
            await self._take(*self._inbox[0])
        elif self._unstarted:
            effect = self._unstarted.popleft()
            if core.may_start(self.state, effect):
                self.tasks.start(effect)
            else:
                self.answer(inputs.NotStarted(effect.id))
        elif self.job and self.job.pauses and core.blocked_on_approval(self.state):
            self.answer(inputs.Pause())
        else:
            with self._mutex:
                self._working = False
                if idle:
                    self._waiters.wake()
            return False
        return True

    async def _take(self, input: inputs.Input, job: Job | None) -> None:
        idle = self.state.phase == "idle"
        if idle and isinstance(input, _WRITE):
            try:
                await self._lock()
                if why := core.refusal(self.state, input):
                    raise RefusedError(why)
            except Exception as error:
                self._inbox.popleft()
                self._fail(error, job)
                return
            self.job, self.tasks.context = job, contextvars.copy_context()

        step = core.step(self.state, input)
        if step.entries:
            try:
                await self._call_store(lambda: self.store.append(step.entries))
            except Exception as error:
                assert isinstance(input, inputs.Command | inputs.Outcome)
                self._store_failed = True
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
                job.end()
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

    def _fail(self, error: Exception, job: Job | None) -> None:
        if job:
            job.end(error)
        else:
            self.failure = self.failure or error

    async def _lock(self) -> None:
        if not self._locked:
            await self._call_store(self.store.lock)
            self._locked = self._store_failed = True  # Until the log is known to be read.
            self.adopt(await self._call_store(self.store.load))
            self._store_failed = False

    async def _unlock(self) -> None:
        self._locked = False
        self.adapters.forget_toolsets_before(self.state.setup.toolset.version)
        try:
            await self._call_store(self.store.unlock)
        except Exception:
            _log.exception("the session could not be unlocked")

    async def _call_store(self, call: Callable[[], T]) -> T:
        return await asyncio.to_thread(call) if self.store.remote and running_loop() else call()
