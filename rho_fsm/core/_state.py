"""The state between two steps: an immutable value that does not hold the conversation."""

import operator
from typing import Annotated, Literal

from attrs import field, fields, frozen
from msgspec import Struct

from rho_fsm.answers import Decision
from rho_fsm.base.key_marks import NOT_IN_KEY, PRESENCE_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core._revision import LATEST_REVISION
from rho_fsm.core._setup import Setup
from rho_fsm.core.calls._call_state import Calls, CallState
from rho_fsm.core.log._outline import Outline
from rho_fsm.entries import MessageEntry
from rho_fsm.events import CompactionReason
from rho_fsm.formats.records import Fragile
from rho_fsm.messages import NO_USAGE, File, Image, Usage
from rho_fsm.model import FailureKind
from rho_fsm.policy import Policy


@frozen
class Failure:
    kind: FailureKind
    message: str
    retry_after: float | None = None
    jitter: float = 0.0  # From 0 to 1.
    status: int | None = None
    request_id: str | None = None


class Queues(Struct, frozen=True):
    """What waits for a turn to start and is only in memory. `Outline.queued` has the rest."""

    prompt: str | None = None
    images: tuple[Image, ...] = ()
    steering: tuple[str, ...] = ()
    follow_up: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    setup: Setup | None = None
    files: tuple[File, ...] = ()
    left_over: bool = False  # An earlier run left messages in the log. They go before a prompt.

    @property
    def messages(self) -> list[str]:
        return [*(() if self.prompt is None else (self.prompt,)), *self.steering, *self.follow_up]


class Run(Struct, frozen=True):
    """What lasts from `agent_start` to `agent_end`.

    A run goes on while `needs_reply` is set or messages are queued. `stop`, `error` and the caps
    end it at the end of the turn, and `pausing` as soon as only pending calls remain. After
    `store_failed` nothing more is stored or started.

    A manual compaction also has a `Run`. If messages are queued during the compaction, the run that
    they start continues with the same `Run`.
    """

    turns: int = 0
    iterations: int = 0  # The number of turns, not counting a recovery turn.
    needs_reply: bool = False  # The model has something to answer.
    usage: Annotated[Usage, NOT_IN_KEY] = NO_USAGE  # Kept once the run has ended.
    spent: float = 0.0
    failed_turns: int = 0  # The number of consecutive turns that failed.
    corrections: int = 0
    fallback: Literal["unused", "active", "spent"] = "unused"
    stop: Literal["after_turn", "now"] | None = None
    pausing: bool = False
    resuming: bool = False
    error: str | None = None
    store_failed: bool = False
    decisions: tuple[Decision, ...] = ()  # Given with `Resume`.
    has_messages: bool = False  # A message was stored as queued since the agent was idle.
    reminders: int = 0  # How many times the model was reminded of an unsatisfied rule.
    tokens: int = 0  # Counted only under a token cap.

    def plus(self, usage: Usage, policy: Policy) -> "Run":
        tokens = 0 if policy.max_tokens is None else self.tokens + usage.total
        spent = self.spent + (usage.cost or 0.0)
        return replace(self, usage=self.usage + usage, spent=spent, tokens=tokens)

    def tokens_left(self, policy: Policy) -> int | None:
        return None if policy.max_tokens is None else max(policy.max_tokens - self.tokens, 0)

    def budget(self, policy: Policy) -> float | None:
        """USD left under the cap, if there is one."""
        return None if policy.max_cost is None else max(policy.max_cost - self.spent, 0.0)


class Compacting(Struct, frozen=True):
    reason: CompactionReason
    instructions: str | None = None
    cut: int = 0  # Index of the first item kept.
    retries: int = 0
    halvings: int = 0
    shorter: bool = False  # The first summary was cut off.


class Turn(Struct, frozen=True):
    """What lasts from `turn_start` to the next one.

    While the reply streams, `reply_open` is set. An attempt ends in `reply` or in `failure`, which
    a retry or a compaction clears. Then `calls` move until all have their `results`. A `recovery`
    turn takes its reply from the log and calls no model.
    """

    # The id of the effect that the phase waits for: a model call, a summary or a timer.
    awaiting: Annotated[int | None, PRESENCE_IN_KEY] = None
    reply_open: bool = False
    reply: MessageEntry | None = None
    failure: Failure | None = None
    retries: int = 0
    overflowed: bool = False
    without: tuple[Fragile, ...] = ()  # What the request gives up, since the provider refused it.
    compaction: Compacting | None = None
    recovery: bool = False
    calls: Calls = Calls()
    exclusive: bool = False  # The calls go one at a time.
    results: tuple[MessageEntry, ...] = ()
    guests: tuple[CallState, ...] = ()  # The unfinished calls of sub-agents, oldest first.
    closing: bool = False  # A recovery turn that only ends the calls which a stop left waiting.


class Streamed(Struct, frozen=True):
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
    last_effect: int = field(default=0, metadata=NOT_IN_KEY)
    revision: int = LATEST_REVISION  # Of the core's behaviour.
    # The session's id. Generated call ids are derived from it.
    session: str = field(default="", metadata=NOT_IN_KEY)


STATE_FIELDS = tuple(each.name for each in fields(State))
# Copying through these is faster than `evolve`, and cannot leave out a field that is added later.
values_of = operator.attrgetter(*STATE_FIELDS)
