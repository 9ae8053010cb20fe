"""The rules that every driver follows around `step`, as one synchronous object with no I/O.

A driver posts inputs, asks for the next action, carries it out, and reports back. The stepper
enforces the order: a step's entries are stored, then its events are delivered, then the commands
that subscribers gave are stepped, and only then do its effects start.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Self, TypeAlias, TypeVar

from msgspec import Struct

from rho_fsm import core
from rho_fsm.answers import PendingCall
from rho_fsm.base.replace import replace
from rho_fsm.core import State, Step, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError
from rho_fsm.messages import ToolCall

__all__ = [
    "Action",
    "Answered",
    "Open",
    "Posted",
    "Reply",
    "Screen",
    "Start",
    "Stepper",
    "Tell",
    "Write",
]

Timed = TypeVar("Timed", bound=inputs.Command | inputs.Outcome)

_WRITES = inputs.Opening | inputs.Deferred | inputs.Resolve | inputs.Flush
_ANSWERS = inputs.Approve | inputs.Deny | inputs.GiveResult
_MESSAGES = inputs.Prompt | inputs.Steer | inputs.FollowUp


class Posted(Struct, eq=False):
    """An input in the inbox."""

    input: inputs.Input | None  # None asks only for the log to be read again.
    # Any value that the driver chooses. It is returned in the `Tell` or `Reply`.
    sender: Any = None
    # For a command that begins a run: whether to pause at an approval that no subscriber answers.
    # If None, a run that directly follows another keeps the earlier run's setting.
    pauses: bool | None = None
    text_checked: bool = True  # False if `check_input` has yet to see it.


class Open(Struct, frozen=True):
    """Read the log, as its one writer if `to_write`. Report with `opened`, or with `reject`."""

    to_write: bool


class Screen(Struct, frozen=True):
    """Run `check_input` on the message, validate the edited calls, and run `after_tool_call` on
    the results of the late ones. Report with `screened`, or with `reject`.
    """

    command: inputs.Command
    edited: list[PendingCall]
    late: list[ToolCall] = []


class Write(Struct, frozen=True):
    """Append the entries. Report with `stored`, or with `store_failed`."""

    entries: tuple[Entry, ...]


class Tell(Struct, frozen=True):
    """A step was taken. Cancel the effects that it no longer awaits, and deliver its events."""

    before: State
    input: inputs.Input
    step: Step
    # The input's sender, followed by the senders of any commands included in a `StoreFailed`.
    senders: tuple[Any, ...] = ()
    error: Exception | None = None  # A failure to store that no run's result will report.

    @property
    def begins_job(self) -> bool:
        """Whether it begins a run or a manual compaction."""
        input = self.input.input if isinstance(self.input, inputs.StoreFailed) else self.input
        return self.before.phase == "idle" and isinstance(input, inputs.Opening)


class Reply(Struct, frozen=True):
    """The input has left the inbox without a step. `error` says why, if it was refused."""

    sender: Any
    input: inputs.Input | None
    error: Exception | None


class Start(Struct, frozen=True):
    """Begin the effect, and post its answers."""

    effect: effects.Effect


class Answered(Struct, frozen=True):
    """The stepper has posted an input of its own. The driver only needs to call `next` again."""

    input: inputs.Input


Action: TypeAlias = Open | Screen | Write | Tell | Reply | Start | Answered


class Stepper:
    """Processes the input at the head of the inbox, which stays there until its step is committed.

    That input goes through up to three waits, each ended by the driver's report: for the log to be
    opened (a write from idle), for it to be screened, and for its entries to be stored. `waiting`
    holds the action under way. Inputs may be posted at any time, from any thread. Everything else
    must be called by one thread at a time.
    """

    def __init__(
        self,
        state: State,
        clock: Callable[[], int] | None = None,
        step: Callable[[State, inputs.Input], Step] = core.step,
        always_pauses: bool = False,
    ) -> None:
        """`clock` gives Unix milliseconds. Without one, inputs keep the times that they have.

        `always_pauses` is for a driver that has nobody to answer an approval during a run.
        """
        self.state = state
        self.inbox: deque[Posted] = deque()
        self.unstarted: deque[effects.Effect] = deque()
        self.waiting: Open | Screen | Write | None = None
        self.pauses = self._always_pauses = always_pauses
        self.needs_setup = False  # The state is a placeholder, so any command opens the log first.
        self._clock, self._step = clock, step
        self._opened = self._screened = False  # For the input at the head.
        self._unstored: tuple[inputs.Command | inputs.Outcome, Step] | None = None
        self._due: Tell | Reply | None = None

    def fork(self) -> Self:
        """An independent copy, for exploring different continuations from the same state."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.inbox, twin.unstarted = self.inbox.copy(), self.unstarted.copy()
        return twin

    def post(self, input: inputs.Input | None, sender: Any = None) -> None:
        self.inbox.append(Posted(input, sender))

    def refusal(self, command: inputs.Command) -> str | None:
        """Why `command` would be refused if it were posted now, as far as that is known yet."""
        ahead = [posted.input for posted in list(self.inbox)]
        if isinstance(command, _ANSWERS) and any(
            isinstance(each, _ANSWERS) and each.call_id == command.call_id for each in ahead
        ):
            return f"the call {command.call_id!r} has already been answered"
        of_its_kind = [each for each in ahead if type(each) is type(command)]
        return core.refusal(self.state, self._timed(command), len(of_its_kind))

    @property
    def running(self) -> bool:
        """Whether a run or a compaction is under way, or about to be."""
        opening = any(isinstance(posted.input, inputs.Opening) for posted in list(self.inbox))
        return opening or self.state.phase != "idle"

    @property
    def has_report(self) -> bool:
        """Whether the next action is the outcome of the driver's last report."""
        return self._due is not None

    @property
    def toolset(self) -> core.Toolset:
        """The tools and system prompt that the next turn will have, if no command is refused."""
        for posted in reversed(list(self.inbox)):
            if isinstance(posted.input, inputs.SetTools):
                return posted.input.toolset
        return (self.state.queues.setup or self.state.setup).toolset

    def next(self) -> Action | None:
        """The next thing to do. None means that there is nothing until a post or a report."""
        if self._due:
            due, self._due = self._due, None
            return due
        if self.waiting is not None:
            return None
        if self.inbox:
            return self._take(self.inbox[0])
        if self.unstarted:
            return self._start(self.unstarted.popleft())
        if self.state.phase == "tools_running" and self._should_pause():
            return self._answer(inputs.Pause())
        if self.state.phase == "idle":
            self.pauses = self._always_pauses
        return None

    # The driver's reports

    def opened(self, load: inputs.Load | None) -> None:
        """Report that the log was read. `load` is None if the state already matches the log."""
        self.waiting, self._opened, self.needs_setup = None, True, False
        if load:
            self._due = self._commit(load, self._step(self.state, load))

    def screened(self, command: inputs.Command) -> None:
        """`command` is the one to step: the same, or with the text that `check_input` gave."""
        self.waiting, self._screened = None, True
        self.inbox[0] = replace(self.inbox[0], input=command)

    def reject(self, error: Exception | None) -> None:
        """Drop the input at the head. Nothing has been changed for it."""
        self.waiting = None
        self._due = self._reply(error)

    def stored(self) -> None:
        assert self._unstored is not None
        (input, step), self._unstored, self.waiting = self._unstored, None, None
        self._due = self._commit(input, step, (self.inbox[0].sender,))

    def store_failed(self, error: Exception, why: str, landed: bool = False) -> None:
        """Report a failed write. `why` describes it. `landed` means it was written anyway."""
        assert self._unstored is not None
        input, step = self._unstored
        pauses = step.state.phase == "turn_end" and core.pending_calls(step.state)
        if landed and (pauses or step.state.phase == "idle"):  # Nothing is left that could fail.
            return self.stored()
        self._unstored = self.waiting = None
        arrived = self._arrived_during_write(input)
        commands = tuple(each.input for each in arrived if isinstance(each.input, inputs.Deferred))
        failed = inputs.StoreFailed(input, why, landed, commands)
        step = self._step(self.state, failed)
        for each in arrived:
            self.inbox.remove(each)
        senders = (self.inbox[0].sender, *(each.sender for each in arrived))
        reported = any(event.type == "agent_end" for event in step.events)
        # What a failed flush could not store stays in memory. The run has already reported a
        # failure.
        quiet = reported or isinstance(input, inputs.Flush)
        self._due = self._commit(failed, step, senders, None if quiet else error)
        # The store still works, so store the notices now, in case this process exits soon.
        if landed and step.state.queues.notices:
            self.post(inputs.Flush())

    # The work

    def _take(self, posted: Posted) -> Action:
        input, state = posted.input, self.state
        if isinstance(input, inputs.Progress):
            return self._commit(input, self._step(state, input), (self.inbox[0].sender,))
        assert not isinstance(input, inputs.StoreFailed)
        input = input and self._timed(input)
        if not isinstance(input, inputs.Outcome):
            if not self._opened and self._must_open(input):
                self.waiting = Open(to_write=input is not None)
                return self.waiting
            if input is None:
                return self._reply(None)
            if why := core.refusal(state, input):
                return self._reply(RefusedError(why))
            if not self._screened and (screen := self._screen(posted, input)):
                self.waiting = screen
                return screen
            if state.phase == "idle" and posted.pauses is not None:
                self.pauses = posted.pauses
        step = self._step(state, input)
        if not step.entries:
            return self._commit(input, step, (self.inbox[0].sender,))
        self._unstored, self.waiting = (input, step), Write(step.entries)
        return self.waiting

    def _timed(self, input: Timed) -> Timed:
        return replace(input, at=self._clock()) if self._clock else input

    def _must_open(self, command: inputs.Command | None) -> bool:
        """Between runs nobody holds the session, so another writer may have added to it."""
        reads_or_writes = command is None or isinstance(command, _WRITES)
        if isinstance(command, inputs.GiveResult):  # It may be late, and then it is stored.
            reads_or_writes = core.BEHAVIOURS[self.state.revision].tracks_doubt
        return self.needs_setup or (self.state.phase == "idle" and reads_or_writes)

    def _screen(self, posted: Posted, command: inputs.Command) -> Screen | None:
        edited = core.edited_calls(self.state, command)
        decisions = core.decisions_in(command) if self.state.setup.changes_results else ()
        late = core.late_calls(self.state, decisions)
        needed = edited or late or self._text_unchecked(posted)
        return Screen(command, edited, late) if needed else None

    def _text_unchecked(self, posted: Posted) -> bool:
        is_message = isinstance(posted.input, _MESSAGES)
        return is_message and self.state.setup.checks_input and not posted.text_checked

    def _arrived_during_write(self, input: inputs.Input) -> list[Posted]:
        """The commands that the failing run has to keep or hand back.

        If they were left in the inbox, each would find the agent idle and try the store again.
        """
        in_job = self.state.phase != "idle" or isinstance(input, inputs.Opening)
        if not (in_job and core.BEHAVIOURS[self.state.revision].logs_what_waits):
            return []
        later = list(self.inbox)[1:]
        return [
            p for p in later if isinstance(p.input, inputs.Deferred) and not self._text_unchecked(p)
        ]

    def _start(self, effect: effects.Effect) -> Start | Answered:
        if not core.may_start(self.state, effect):
            return self._answer(inputs.NotStarted(effect.id))
        if isinstance(effect, effects.NextTurn):
            return self._answer(inputs.TimerFired(effect.id))
        return Start(effect)

    def _should_pause(self) -> bool:
        """A result from outside may take hours, so no run waits for that alone."""
        if not core.blocked_on_approval(self.state):
            return False
        return self.pauses or all(call.needs == "result" for call in core.pending_calls(self.state))

    def _answer(self, input: inputs.Input) -> Answered:
        self.post(input)
        return Answered(input)

    def _commit(
        self,
        input: inputs.Input,
        step: Step,
        senders: tuple[Any, ...] = (),
        error: Exception | None = None,
    ) -> Tell:
        """Adopt the step's state. If there are `senders`, also remove the input at the head."""
        before, self.state = self.state, step.state
        # Remove the input only after updating the state, so that no other thread sees an idle agent
        # with an empty inbox while a run is starting.
        if senders:
            self.inbox.popleft()
            self._opened = self._screened = False
        self.unstarted += step.effects
        return Tell(before, input, step, senders, error)

    def _reply(self, error: Exception | None) -> Reply:
        posted = self.inbox.popleft()
        error = None if isinstance(posted.input, inputs.Flush) else error
        self._opened = self._screened = False
        return Reply(posted.sender, posted.input, error)
