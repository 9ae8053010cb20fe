"""The step being written: the chart's model, and the only mutable thing in the core."""

from collections.abc import Sequence
from typing import NamedTuple

from attrs import evolve

from rho_fsm.base.replace import replace
from rho_fsm.core._revision import BEHAVIOURS
from rho_fsm.core._setup import ModelInfo, Setup
from rho_fsm.core._state import Queues, Run, State, Streamed, Turn, values_of
from rho_fsm.core.effects import Effect
from rho_fsm.core.log._outline import Outline
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.events import Event, MessageEnd, MessageStart
from rho_fsm.formats.records import Record, as_entry
from rho_fsm.messages import Text, Usage
from rho_fsm.rules.judge import Finding


class Step(NamedTuple):
    """A step's result. Store the entries, then emit the events, then start the effects."""

    state: State
    entries: tuple[Entry, ...] = ()
    events: tuple[Event, ...] = ()
    effects: tuple[Effect, ...] = ()


class Draft:
    """The fields of the next `State`, from `open` to `close`, and what the step has gathered."""

    phase: str | None = None  # Written by the chart alone.
    setup: Setup
    outline: Outline
    queues: Queues
    run: Run
    turn: Turn
    streamed: Streamed
    last_effect: int
    revision: int
    session: str

    def open(self, state: State, now: int) -> None:
        (
            self.setup,
            self.outline,
            self.phase,
            self.queues,
            self.run,
            self.turn,
            self.streamed,
            self.last_effect,
            self.revision,
            self.session,
        ) = values_of(state)
        self.behaviour = BEHAVIOURS[state.revision]
        self.now = now
        self.entries: list[Entry] = []
        self.events: list[Event] = []
        self.effects: list[Effect] = []
        # By call id. They are good for this step alone, since time passes and back ends change.
        self.findings: dict[str, tuple[Finding, ...]] = {}

    def close(self) -> Step:
        state = State(*values_of(self))
        return Step(state, tuple(self.entries), tuple(self.events), tuple(self.effects))

    @property
    def model(self) -> ModelInfo:
        fallback = self.setup.fallback
        return fallback if fallback and self.run.fallback == "active" else self.setup.model

    @property
    def window(self) -> int | None:
        return self.setup.policy.context_window or self.model.context_window

    @property
    def estimated_tokens(self) -> int:
        outline = self.outline
        return self.setup.toolset.prompt_tokens + outline.summary_tokens + outline.item_tokens

    @property
    def context_tokens(self) -> int:
        return self.outline.measured or self.estimated_tokens

    @property
    def budget(self) -> float | None:
        return self.run.budget(self.setup.policy)

    @property
    def interrupted(self) -> bool:
        return self.run.stop == "now" or self.run.store_failed

    @property
    def capped(self) -> bool:
        """Whether the run has used up its cost or its tokens."""
        return self.budget == 0 or self.run.tokens_left(self.setup.policy) == 0

    def next_place(self, unstored: Sequence[Entry] = ()) -> tuple[str, str | None, int]:
        """The id, parent and time of the next entry, after any that are about to be stored."""
        parent = unstored[-1].id if unstored and not self.run.store_failed else self.outline.leaf
        return f"{self.outline.next_id + len(unstored):08x}", parent, self.now

    def store(self, *entries: Entry) -> None:
        """Add entries to the step. Every new entry must pass through here to use up its id."""
        if self.run.store_failed:
            self.outline = evolve(self.outline, next_id=self.outline.next_id + len(entries))
        else:
            self.entries += entries
            self.outline = self.outline.extended(entries, self.setup.rulebook)

    def record(self, record: Record) -> None:
        self.store(as_entry(record, *self.next_place()))

    def emit(self, event: Event) -> None:
        self.events.append(event)

    def announce(self, entry: MessageEntry | NoticeEntry) -> None:
        self.events += (MessageStart(entry), MessageEnd(entry))

    def add_notice(self, text: str) -> None:
        self.store(entry := NoticeEntry(*self.next_place(), (Text(text),)))
        self.announce(entry)

    def defer_notice(self, text: str) -> None:
        self.queues = replace(self.queues, notices=(*self.queues.notices, text))

    def effect_id(self) -> int:
        self.last_effect += 1
        return self.last_effect

    def start(self, effect: Effect) -> None:
        self.effects.append(effect)

    def wait_for(self, effect: Effect) -> None:
        """Start the effect that the phase cannot end without."""
        self.start(effect)
        self.turn = replace(self.turn, awaiting=effect.id)

    def spend(self, usage: Usage, model: ModelInfo, fees: float = 0.0) -> Usage:
        """Add `usage` to the run's total, and return it priced at `model`'s rates if known."""
        if model.price and (usage.total or fees or not self.behaviour.estimates_usage):
            usage = model.price.charge(usage)
        if fees and usage.cost is not None:
            usage = evolve(usage, cost=usage.cost + fees)
        self.run = self.run.plus(usage, self.setup.policy)
        return usage
