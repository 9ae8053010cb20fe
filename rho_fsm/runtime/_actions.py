"""Carrying out the stepper's actions in this process: the store, the listeners and the tasks."""

import abc
import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from attrs import evolve

from rho_fsm import core, limits, stepper
from rho_fsm.base import times
from rho_fsm.base.loops import run_blocking, running_loop
from rho_fsm.base.replace import replace
from rho_fsm.base.text import describe
from rho_fsm.core import Conversation, ModelInfo, Setup, State, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError, RhoError
from rho_fsm.model import Request
from rho_fsm.runtime._instrument import Instrument
from rho_fsm.runtime._store_handle import StoreHandle
from rho_fsm.runtime._tasks import Tasks
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.job import Job
from rho_fsm.runtime.driving.kept_work import take_noted_messages
from rho_fsm.runtime.driving.screening import check_edits
from rho_fsm.runtime.driving.subscribers import Subscribers, call_listener
from rho_fsm.runtime.driving.tool_call import with_late_results_seen
from rho_fsm.sessions import SessionStore
from rho_fsm.stepper import Stepper

T = TypeVar("T")

_ABOUT_CALLS = inputs.Opening | inputs.Resolve | inputs.GiveResult


class Receipt:
    """Accompanies a command through the stepper, and reports the outcome to its sender."""

    def __init__(self, job: Job | None) -> None:
        self.job = job
        # A run's tasks inherit the context variables of the caller that began the run.
        self.context = contextvars.copy_context()
        self.taken = threading.Event()
        self.error: BaseException | None = None
        # Once this is false, `wait` or the next run raises the error instead.
        self.caller_waits = True


class Actions(abc.ABC):
    """The half of the driver that performs the stepper's actions.

    `Driver` decides when they are performed, and on which thread. `job` is the current run, if a
    caller is waiting for it.
    """

    def __init__(self, adapters: Adapters, setup: Setup, store: SessionStore) -> None:
        self.adapters = adapters
        self.stepper = Stepper(State(setup), times.now)
        self.handle = StoreHandle(store, adapters.ledger_log)
        self.conversation = Conversation()
        self.subscribers = Subscribers()
        self.instruments: tuple[Instrument, ...] = ()
        self.tasks = Tasks(self)
        self.job: Job | None = None
        self.uplink: object = None  # If it runs as a nested agent. See `Bypass`.
        self.loaded = False
        self._screening: asyncio.Task[inputs.Command] | None = None  # A loop holds it only weakly.
        # An error from background work. The next wait() or run() raises it.
        self.failure: BaseException | None = None

    # What `Driver` adds

    @abc.abstractmethod
    def kick(self) -> object:
        """Have the stepper's actions carried out, on this thread or on the agent's loop."""

    @abc.abstractmethod
    def wake_waiters(self) -> None: ...

    # What tasks and instruments use

    @property
    def state(self) -> State:
        return self.stepper.state

    @property
    def session_id(self) -> str:
        return self.handle.store.session_id

    @property
    def log(self) -> Sequence[Entry]:
        return self.conversation.entries

    @property
    def has_listeners(self) -> bool:
        return bool(self.subscribers.all or self.instruments)

    @property
    def backlogged(self) -> bool:
        job = self.job  # Read once, because tool threads also use this property.
        return len(self.stepper.inbox) >= limits.STREAM_BACKLOG or bool(job and job.backlogged)

    def reader_behind(self) -> Awaitable[None] | None:
        return self.job.caught_up() if self.job and self.job.backlogged else None

    def url_for(self, model: ModelInfo) -> str | None:
        url_for = getattr(self.adapters.models.provider(model.name), "url_for", None)
        return url_for(model.id) if url_for else None

    def request_for(self, effect: effects.CallModel) -> Request:
        take_noted_messages(self.conversation)
        messages = self.conversation.messages(effect.model, effect.prompt_hash, effect.without)
        return Request(effect.model.id, messages, self.adapters.offers[effect.toolset].system)

    def post(self, input: inputs.Input) -> None:
        """Post an input without reporting its outcome. An idle agent ignores the input."""
        if self.stepper.state.phase != "idle" or self.stepper.running:
            self.stepper.post(input)
            self.kick()

    def loop_is_closing(self) -> None:
        self.handle.loop_is_closing = True
        self.post(inputs.Stop())

    # The actions

    def perform(self, action: stepper.Action) -> None:
        if type(action) is stepper.Tell:
            self._tell(action)
        elif isinstance(action, stepper.Start):
            for instrument in self.instruments:
                call_listener(self._exit_later, instrument.starting, action.effect)
            self.tasks.start(action.effect)
        elif isinstance(action, stepper.Write):
            self.handle.append(self.log, action.entries, self._report(self._written))
        elif isinstance(action, stepper.Open):
            about_calls = isinstance(self.stepper.inbox[0].input, _ABOUT_CALLS)
            if self.handle.is_open(about_calls):
                self.stepper.opened(None)
            else:
                self.handle.read(action.to_write, about_calls, self._report(self._read))
        elif isinstance(action, stepper.Screen):
            self._screen(action)
        elif isinstance(action, stepper.Reply):
            # An approval, denial or result that arrives after a stop is not an agent failure.
            is_answer = isinstance(action.input, inputs.Approve | inputs.Deny | inputs.GiveResult)
            self._settle(action.sender, action.error, ends_job=True, keep_error=not is_answer)

    def load_now(self, used_ids: frozenset[str] = frozenset()) -> None:
        """Read the log on this thread. It must be done before the driver is in use."""
        if load := self.load_from(self.handle.store.load()):
            retired = load.outline.retired_call_ids | used_ids
            load = replace(load, outline=evolve(load.outline, retired_call_ids=retired))
            self.stepper = Stepper(core.step(self.state, load).state, times.now)

    def take_over_from(self, earlier: "Actions") -> None:
        """In place of `load_now`: adopt the log as an idle driver with the same rules knows it."""
        self.conversation, self.loaded = earlier.conversation, True
        self.tasks.paused_children = earlier.tasks.paused_children
        load = inputs.Load(earlier.state.outline, self.session_id)
        self.stepper = Stepper(core.step(self.state, load).state, times.now)

    def load_from(self, entries: Sequence[Entry]) -> inputs.Load | None:
        """Adopt the store's log. Returns a `Load` input if the core's view is out of date."""
        known, state, self.loaded = self.conversation.entries, self.state, True
        same = len(entries) == len(known) and (not known or entries[-1] == known[-1])
        if same and state.session == self.session_id:
            return None
        self.conversation = Conversation(entries)
        self.tasks.paused_children.clear()  # Another writer may have taken them further.
        outline = self.adapters.outline_of(entries, state.setup)
        return inputs.Load(outline, self.session_id)

    def _report(self, report: Callable[[T], None]) -> Callable[[T], None]:
        asked = self.stepper

        def done(outcome: T) -> None:
            if asked is self.stepper:  # Otherwise the driver has started over meanwhile.
                report(outcome)
            self.kick()

        return done

    def _read(self, outcome: Sequence[Entry] | Exception) -> None:
        try:
            if isinstance(outcome, Exception):
                raise outcome
            self.stepper.opened(self.load_from(outcome))
        except Exception as error:
            self.stepper.reject(error)
        self.wake_waiters()

    def _written(self, outcome: tuple[Exception | None, bool]) -> None:
        error, landed = outcome
        if error is None:
            return self.stepper.stored()
        receipt = self.stepper.inbox[0].sender
        if job := self.job or (receipt and receipt.job):
            job.builder.cause = error
        why = str(error) if isinstance(error, RhoError) else describe(error)
        self.stepper.store_failed(error, why, landed)

    def _screen(self, action: stepper.Screen) -> None:
        """Messages were checked when they were given, so only answers come here."""
        try:
            check_edits(self.adapters.offers[self.state.setup.toolset.version].tools, action.edited)
        except RefusedError as error:
            return self.stepper.reject(error)
        if not action.late:
            return self.stepper.screened(action.command)
        context = self.adapters.context(self.session_id, self.log)
        seen = with_late_results_seen(self.adapters, action.command, action.late, context)
        if (loop := running_loop()) is None:
            return self.stepper.screened(run_blocking(seen))
        self._screening = loop.create_task(seen)
        self._screening.add_done_callback(self._report(self._screened))

    def _screened(self, task: "asyncio.Task[inputs.Command]") -> None:
        if task.cancelled():
            return self.stepper.reject(RefusedError("the result was not stored: its loop closed"))
        self.stepper.screened(task.result())

    def _tell(self, told: stepper.Tell) -> None:
        step = told.step
        # Deltas are very frequent and never end a job, so they take a shorter path.
        if type(told.input) is inputs.ModelDelta:
            if self.job:
                self.job.pass_on(step.events)
        else:
            self._follow(told)
        if self.instruments:
            now, run_in_context = time.time(), self.tasks.context.copy().run
            for instrument in self.instruments:
                arguments = (self, told.before, told.input, step, now)
                run_in_context(call_listener, self._exit_later, instrument.stepped, *arguments)
        if self.subscribers.all and step.events:
            self.subscribers.tell(self.session_id, step.events, self._exit_later)

    def _follow(self, told: stepper.Tell) -> None:
        state, error = told.step.state, told.error
        if told.begins_job and (receipt := told.senders[0]):
            self.job, self.tasks.context = receipt.job, receipt.context
        self.conversation.entries += told.step.entries
        self.tasks.follow(state)
        if job := self.job:
            builder = job.builder
            builder.output_tool, builder.usage = state.setup.output_tool, state.run.usage
            builder.entries += told.step.entries
            if isinstance(told.input, inputs.ModelReplied):
                builder.cause = None  # An earlier attempt's failure no longer explains anything.
            job.see(told.step.events)
            if state.run.stop == "now":
                job.release_writers()
            if state.phase == "idle":
                builder.pending, self.job = core.pending_calls(state, times.now()), None
                job.end(error)
                error = None
                self.wake_waiters()
        for receipt in told.senders:
            self._settle(receipt, error)
            error = None

    def _settle(
        self,
        receipt: Receipt | None,
        error: BaseException | None,
        ends_job: bool = False,
        keep_error: bool = True,
    ) -> None:
        if receipt and receipt.job and ends_job:
            receipt.job.end(error)
            self.wake_waiters()
        elif receipt and receipt.caller_waits:
            receipt.error = error
        elif keep_error:
            self.failure = self.failure or error
        if receipt:
            receipt.taken.set()

    def _exit_later(self, error: BaseException) -> None:
        """A listener raised an exit exception. Stop the run, and raise the exception afterwards."""
        self.failure = error
        self.post(inputs.Stop())
