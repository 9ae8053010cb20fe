"""The step being written: the chart's model, and the only mutable thing in the core."""

from typing import NamedTuple

from attrs import evolve

from rho_fsm.core._setup import ModelInfo
from rho_fsm.core._state import State
from rho_fsm.core.effects import Effect
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.events import Event, MessageEnd, MessageStart
from rho_fsm.messages import Text, Usage


class Step(NamedTuple):
    """Carry it out in this order: store the entries, tell the events, start the effects."""

    state: State
    entries: tuple[Entry, ...] = ()
    events: tuple[Event, ...] = ()
    effects: tuple[Effect, ...] = ()


class Draft:
    phase: str | None = None  # Written by the chart alone.

    def open(self, state: State, now: int) -> None:
        self.phase = state.phase
        self.setup = state.setup
        self.outline = state.outline
        self.queues = state.queues
        self.run = state.run
        self.turn = state.turn
        self.streamed = state.streamed
        self.last_effect = state.last_effect
        self.now = now
        self.entries: list[Entry] = []
        self.events: list[Event] = []
        self.effects: list[Effect] = []

    def close(self) -> Step:
        assert self.phase is not None
        state = State(
            self.setup,
            self.outline,
            self.phase,
            self.queues,
            self.run,
            self.turn,
            self.streamed,
            self.last_effect,
        )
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

    def next_place(self) -> tuple[str, str | None, int]:
        """The id, parent and time of the next entry."""
        return f"{self.outline.next_id:08x}", self.outline.leaf, self.now

    def store(self, entry: Entry) -> None:
        """Every entry that is made must come here, so that the next gets another id."""
        if self.run.store_failed:
            self.outline = evolve(self.outline, next_id=self.outline.next_id + 1)
        else:
            self.entries.append(entry)
            self.outline = self.outline.extended((entry,))

    def emit(self, event: Event) -> None:
        self.events.append(event)

    def announce(self, entry: MessageEntry | NoticeEntry) -> None:
        self.events += (MessageStart(entry), MessageEnd(entry))

    def add_notice(self, text: str) -> None:
        self.store(entry := NoticeEntry(*self.next_place(), (Text(text),)))
        self.announce(entry)

    def defer_notice(self, text: str) -> None:
        self.queues = evolve(self.queues, notices=(*self.queues.notices, text))

    def effect_id(self) -> int:
        self.last_effect += 1
        return self.last_effect

    def start(self, effect: Effect) -> None:
        self.effects.append(effect)

    def wait_for(self, effect: Effect) -> None:
        """Start the effect that the phase cannot end without."""
        self.start(effect)
        self.turn = evolve(self.turn, awaiting=effect.id)

    def spend(self, usage: Usage, model: ModelInfo) -> Usage:
        """Count `usage` toward the run, at `model`'s price if it has one, and return it so."""
        if model.price:
            usage = model.price.charge(usage)
        self.run = self.run.plus(usage)
        return usage
