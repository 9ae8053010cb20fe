"""What `verify` finds."""

import itertools
import textwrap
from typing import Any, TypeAlias

from attrs import define, field, frozen

from rho_fsm.core import Lifecycle
from rho_fsm.events import Event
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.explorer._world import Move

Transition: TypeAlias = tuple[str, str]

_MOST_REPEATS = 4  # More of one line in a row are written once, with their number.


@frozen
class Counterexample:
    """A shortest way to break an invariant: each move, with the events that it caused."""

    invariant: str
    expected: str
    scenario: str
    moves: list[tuple[Move, list[Event]]]
    calls: list[tuple[str, dict[str, Any]]] = field(factory=list)  # Tools' names and arguments.
    # For a claim or a trap, which has no moves: the calls in words, with approvals and prompts.
    story: list[str] = field(factory=list)
    results: list[Any] = field(factory=list)  # What each of `calls` returns, or None if it fails.

    def __str__(self) -> str:
        if self.story:
            steps, number = [], 1
            for line, same in itertools.groupby(self.story):
                count = len(list(same))
                lines = [line] * count if count <= _MOST_REPEATS else [f"{line}, {count:,} times"]
                steps += [f"{number + at:>3}. {each}" for at, each in enumerate(lines)]
                number += count
            return "\n".join([self.expected, *steps])
        lines = [f"{self.invariant}: expected {self.expected} (in {self.scenario!r})"]
        for number, (move, events) in enumerate(self.moves, 1):
            lines.append(f"{number:>3}. {textwrap.shorten(repr(move), 200)}")
            lines += [f"       {' '.join(event.type for event in events)}"] if events else []
        return "\n".join(lines)


@define
class Report:
    bounds: tuple[Scenario, ...]
    complete: bool = False  # Every search reached its end.
    states: int = 0
    steps: int = 0
    violations: list[Counterexample] = field(factory=list)
    transitions_taken: set[Transition] = field(factory=set)
    transitions_declared: set[Transition] = field(
        factory=lambda: {
            (state.id, target.id)
            for state in Lifecycle.states
            for transition in state.transitions
            for target in transition.targets
        }
    )
    # The rest is filled in only for an agent.
    dead_tools: list[str] = field(factory=list)  # Tools that can never run.
    traps: list[Counterexample] = field(factory=list)  # Paths after which no run can be done.
    proved: list[str] = field(factory=list)  # The names of the claims that hold.
    undecided: list[str] = field(factory=list)  # The open questions, each with its reason.
    shared: list[str] = field(factory=list)  # Those of `proved` that hold across all sessions.
    warnings: list[str] = field(factory=list)  # Of rules that are pointless as they stand.
    outside: list[str] = field(factory=list)  # What the proofs do not cover.

    @property
    def ok(self) -> bool:
        return self.complete and not (self.violations or self.dead_tools or self.traps)

    def __str__(self) -> str:
        lines = [f"Proved: {name}" for name in self.proved]
        lines += map(str, (*self.violations, *self.traps))
        lines += [f"Can never run: {name}" for name in self.dead_tools]
        lines += [f"Undecided: {question}" for question in self.undecided]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([*lines, f"{'ok' if self.ok else 'not ok'}, in {self.states:,} states"])
