"""The state between two steps: an immutable value that does not hold the conversation."""

from typing import Literal, TypeAlias

from attrs import evolve, field, frozen

from rho_fsm.core._outline import Answer, Outline
from rho_fsm.core._setup import Setup
from rho_fsm.entries import MessageEntry
from rho_fsm.events import CompactionReason
from rho_fsm.messages import NO_USAGE, Image, ToolCall, Usage
from rho_fsm.model import FailureKind
from rho_fsm.policy import Policy

CallStatus: TypeAlias = Literal["new", "checking", "asking", "ready", "running", "done"]


@frozen
class Failure:
    kind: FailureKind
    message: str
    retry_after: float | None = None
    jitter: float = 0.0  # From 0 to 1.


@frozen
class Queues:
    """What waits for a turn to start."""

    prompt: str | None = None
    images: tuple[Image, ...] = ()
    steering: tuple[str, ...] = ()
    follow_up: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    setup: Setup | None = None

    @property
    def messages(self) -> list[str]:
        return [*(() if self.prompt is None else (self.prompt,)), *self.steering, *self.follow_up]


@frozen
class Run:
    """A manual compaction has one too, which a run of the messages queued meanwhile inherits."""

    turns: int = 0
    iterations: int = 0  # Turns, less a recovery turn.
    needs_reply: bool = False  # The model has something to answer.
    usage: Usage = NO_USAGE  # Still there once the run has ended.
    spent: float = 0.0
    failed_turns: int = 0  # In a row.
    corrections: int = 0
    fallback: Literal["unused", "active", "spent"] = "unused"
    stop: Literal["after_turn", "now"] | None = None
    pausing: bool = False
    resuming: bool = False
    approvals: dict[str, bool] = field(factory=dict)  # Given with `Resume`.
    error: str | None = None
    store_failed: bool = False

    def plus(self, usage: Usage) -> "Run":
        return evolve(self, usage=self.usage + usage, spent=self.spent + (usage.cost or 0.0))

    def budget(self, policy: Policy) -> float | None:
        """USD left under the cap, if there is one."""
        return None if policy.max_cost is None else max(policy.max_cost - self.spent, 0.0)


@frozen
class Call:
    call: ToolCall
    status: CallStatus = "new"
    effect: int | None = None
    started_at: int = 0
    started_before: bool = False  # In a run that did not see it end.
    answer: Answer | None = None
    recorded: bool = False  # The answer is in the log.


@frozen
class Compacting:
    reason: CompactionReason
    instructions: str | None = None
    cut: int = 0  # Index of the first item kept.
    retries: int = 0
    halvings: int = 0


@frozen
class Turn:
    awaiting: int | None = None  # The model call, summary or timer.
    reply_open: bool = False
    reply: MessageEntry | None = None
    failure: Failure | None = None
    retries: int = 0
    overflowed: bool = False
    compaction: Compacting | None = None
    recovery: bool = False
    calls: tuple[Call, ...] = ()
    exclusive: bool = False  # The calls go one at a time.
    results: tuple[MessageEntry, ...] = ()


@frozen
class Streamed:
    """The reply so far. A delta copies only a short tail, so a long reply costs linear time."""

    text_tail: str = ""
    thinking_tail: str = ""
    older: tuple[tuple[str, str], ...] = ()

    @property
    def text(self) -> str:
        return "".join([text for text, _ in self.older]) + self.text_tail

    @property
    def thinking(self) -> str:
        return "".join([thinking for _, thinking in self.older]) + self.thinking_tail


@frozen
class State:
    setup: Setup
    outline: Outline = Outline()
    phase: str = "idle"  # The chart's own state.
    queues: Queues = Queues()
    run: Run = Run()
    turn: Turn = Turn()
    streamed: Streamed = Streamed()
    last_effect: int = 0
