"""Checks `nothing-lost` by tracking, apart from the core, the messages that a user has sent."""

from collections.abc import Sequence

from msgspec import Struct

from rho_fsm import events, limits
from rho_fsm.core import Step, inputs
from rho_fsm.entries import Entry
from rho_fsm.formats import records
from rho_fsm.verify.monitor._violation import expect

_QUEUES = ("held", "prompt", "steering", "follow_up")  # In the order of `unsent`.


class QueueMonitor(Struct):
    """Each message is in one queue from when it is accepted until it is delivered or handed back.

    Every field is immutable, so `copy.copy` forks it.
    """

    held: tuple[str, ...] = ()  # Prompts that wait until the pending calls are answered.
    prompt: tuple[str, ...] = ()
    steering: tuple[str, ...] = ()
    follow_up: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    unstored_notices: int = 0  # How many of the last `notices` a failed write left only in memory.
    all_notices: frozenset[str] = frozenset()
    # The queues as the last `queue` event reported them.
    reported: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    left_over: bool = False  # The queues hold what a crash or a failed store left in the log.

    @classmethod
    def of(cls, log: Sequence[Entry]) -> "QueueMonitor":
        """The monitor for a process that opens this log."""
        waiting: dict[str, list[str]] = {}
        for entry in log:
            match records.record_in(entry):
                case records.Queued(queue, text, message):
                    waiting.setdefault(queue, []).append(message.text if message else text or "")
                case records.Dequeued(queue):
                    waiting.pop(queue, None)
        held, steering, follow_up, notices = (
            tuple(waiting.get(name, ())) for name in ("prompt", "steering", "follow_up", "notice")
        )
        return cls(held, (), steering, follow_up, notices, left_over=bool(steering or follow_up))

    def after_crash(self) -> "QueueMonitor":
        """The monitor after a crash. Messages that were stored must still be delivered."""
        notices = self.notices[: len(self.notices) - self.unstored_notices]
        left_over = bool(self.steering or self.follow_up)
        return QueueMonitor(
            self.held,
            (),
            self.steering,
            self.follow_up,
            notices,
            0,
            self.all_notices,
            left_over=left_over,
        )

    def take(self, command: inputs.Input, step: Step, busy: bool, store_failed: bool) -> None:
        most = limits.QUEUED_MESSAGES
        match command:
            case inputs.Prompt(text) | inputs.Steer(text) | inputs.FollowUp(text) if (
                not busy and _holds_a_prompt(step)
            ):
                self.held += (text,)
            case inputs.Prompt(text) | inputs.Steer(text) | inputs.FollowUp(text) if not (
                busy or self.prompt
            ):
                self.prompt = (text,) if step.events else ()
            case inputs.Steer(text):
                self.steering, self.left_over = (*self.steering, text)[:most], False
            case inputs.FollowUp(text):
                self.follow_up, self.left_over = (*self.follow_up, text)[:most], False
            case inputs.Notify(text) if busy or step.events or not store_failed:
                self.notices = (*self.notices, text)[:most]
                self.unstored_notices += store_failed
                self.all_notices |= {text}

    def run_starts(self, store_failed: bool) -> None:
        self.left_over = False
        self.unstored_notices *= store_failed

    def deliver_notice(self, text: str, keeps_unsent: bool) -> None:
        """With `keeps_unsent`, the run is ending, and queued messages follow the notices."""
        if keeps_unsent and not self.notices and text in self.held + self.steering + self.follow_up:
            self.deliver(text)
        elif text in self.all_notices or text in self.notices:  # The core has its own notices too.
            due = self.notices[:1] == (text,)
            expect(due, "nothing-lost", "each notice to be added once, in order")
            self.notices = self.notices[1:]
            self.unstored_notices = min(self.unstored_notices, len(self.notices))

    def deliver(self, text: str) -> None:
        queue = next((name for name in _QUEUES if getattr(self, name)[:1] == (text,)), "")
        expect(queue, "nothing-lost", "each message to be delivered once, in its queue's order")
        setattr(self, queue, getattr(self, queue)[1:])

    def run_ends(self, end: events.AgentEnd, calls_wait: bool, may_stay_in_log: bool) -> None:
        """Check `unsent`. With `may_stay_in_log`, a message may wait for the next run instead."""
        names = _QUEUES[1:] if calls_wait else _QUEUES
        due = [text for name in names for text in getattr(self, name)]
        if not may_stay_in_log:
            expect(end.unsent == due, "nothing-lost", f"unsent to be {due}, not {end.unsent}")
        for text in end.unsent:
            names_first = ("prompt", *names)
            name = next((name for name in names_first if text in getattr(self, name)), "")
            expect(name, "nothing-lost", f"unsent to hold only {due}, not {end.unsent}")
            queue = getattr(self, name)
            last = len(queue) - 1 - queue[::-1].index(text)
            setattr(self, name, queue[:last] + queue[last + 1 :])
        expect(not self.prompt, "nothing-lost", "a prompt that was not stored to come back unsent")

    def settle(self, busy: bool, may_stay_in_log: bool, notices_due: bool) -> None:
        """The checks at the end of a step."""
        queued = (self.steering, self.follow_up)
        if not self.left_over:
            expect(self.reported == queued, "nothing-lost", "a queue event for every change")
        if busy:
            return
        self.left_over = any(queued) and (self.left_over or may_stay_in_log)
        self.reported = ((), ())
        stranded = self.prompt or (any(queued) and not self.left_over)
        expect(not stranded, "nothing-lost", "a queued message to start a run")
        if notices_due:
            expect(not self.notices, "nothing-lost", "every notice to be added before going idle")


def _holds_a_prompt(step: Step) -> bool:
    first = records.record_in(step.entries[0]) if step.entries else None
    return isinstance(first, records.Queued) and first.queue == "prompt"
