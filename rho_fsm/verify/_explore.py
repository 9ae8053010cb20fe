"""Breadth-first exploration of the real `step`, to a fixed point."""

import itertools
import textwrap
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

from attrs import define, field, frozen

from rho_fsm.core import Lifecycle, State, Step, inputs, phases_entered
from rho_fsm.events import Event
from rho_fsm.policy import Policy
from rho_fsm.verify._key import key_of
from rho_fsm.verify._scenario import DEEP, STANDARD, Scenario
from rho_fsm.verify._violation import Violation, expect
from rho_fsm.verify._world import Crash, Move, World

# Given the state before, the input and its step, it returns False or raises AssertionError.
Invariant: TypeAlias = Callable[[State, inputs.Input, Step], object]
Transition: TypeAlias = tuple[str, str]


@frozen
class Counterexample:
    """A shortest way to break an invariant: each move, with the events that it caused."""

    invariant: str
    expected: str
    scenario: str
    moves: list[tuple[Move, list[Event]]]

    def __str__(self) -> str:
        lines = [f"{self.invariant}: expected {self.expected} (in {self.scenario!r})"]
        for number, (move, events) in enumerate(self.moves, 1):
            lines.append(f"{number:>3}. {textwrap.shorten(repr(move), 200)}")
            lines += [f"       {' '.join(event.type for event in events)}"] if events else []
        return "\n".join(lines)


@define
class Report:
    bounds: tuple[Scenario, ...]
    complete: bool = False  # Every scenario reached its fixed point.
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

    @property
    def ok(self) -> bool:
        return self.complete and not self.violations


def verify(
    policy: Policy | None = None,
    *,
    invariants: Sequence[Invariant] = (),
    deep: bool = False,
    scenarios: Sequence[Scenario] | None = None,
    progress: Callable[[Scenario, Report], None] = lambda scenario, report: None,
) -> Report:
    """Try every order of commands, answers and faults within the bounds. Stop at a violation."""
    chosen = scenarios or (DEEP if deep else STANDARD)
    report = Report(tuple(each.under(policy) if policy else each for each in chosen))
    for scenario in report.bounds:
        for _ in _Search(scenario, invariants, report).run():
            progress(scenario, report)
        if report.violations:
            return report
    report.complete = True
    return report


class _Search:
    def __init__(self, scenario: Scenario, invariants: Sequence[Invariant], report: Report) -> None:
        self.scenario, self.invariants, self.report = scenario, invariants, report
        self.numbers: dict[Hashable, int] = {}
        self.reached_by: list[tuple[int, Move] | None] = []
        self.answered: list[set[int]] = []  # Where each world's answers lead.
        self.frontier: deque[tuple[int, World]] = deque()
        self.kinds_of_step: set[Hashable] = set()

    def run(self) -> Iterator[None]:
        """Yield now and then, for progress."""
        self._add(World.of(self.scenario), None)
        while self.frontier and not self.report.violations:
            number, world = self.frontier.popleft()
            for move in world.answers():
                self.answered[number].update(self._try(number, world, move))
            for other in itertools.chain(world.commands(), world.asides()):
                self._try(number, world, other)
            if number % 100 == 0:
                yield
        if not self.report.violations:
            self._look_for_livelock()
        yield

    def _try(self, number: int, world: World, move: Move) -> list[int]:
        """Make the move and, if it stores something, the one where the store refuses."""
        if self.report.violations:
            return []
        self.report.steps += 1
        try:
            step = world.step(move)
            after = world.after(move, step)
            if not isinstance(move, Crash):
                self._hold_users_invariants(world.state, move, step)
                self._note_transitions(world.state, move, step)
        except Exception as error:
            if not isinstance(error, Violation):
                error = Violation("always-ends", f"a step, but it raised {error!r}")
            self._fail(error, [*self._moves_to(number), move])
            return []
        unmoved = (after.state, after.monitor, after.left) == (
            world.state,
            world.monitor,
            world.left,
        )
        reached = [number if unmoved else self._add(after, (number, move))]
        if step.entries and world.left.store_failures:
            assert isinstance(move, inputs.Command | inputs.Outcome)
            reached += self._try(number, world, inputs.StoreFailed(move))
        return reached

    def _add(self, world: World, reached_by: tuple[int, Move] | None) -> int:
        number = self.numbers.setdefault(key_of(world), len(self.reached_by))
        if number == len(self.reached_by):
            self.reached_by.append(reached_by)
            self.answered.append(set())
            self.frontier.append((number, world))
            self.report.states += 1
        return number

    def _hold_users_invariants(self, state: State, input: inputs.Input, step: Step) -> None:
        for invariant in self.invariants:
            name = getattr(invariant, "__name__", repr(invariant))
            try:
                holds = invariant(state, input, step)
            except Exception as error:
                raise Violation(name, f"it to hold, but it raised {error!r}") from error
            expect(holds is not False, name, "it to hold")

    def _note_transitions(self, state: State, input: inputs.Input, step: Step) -> None:
        # Asking the chart costs a second step, so ask once for each pattern of events.
        kind = (state.phase, step.state.phase, *[event.type for event in step.events])
        if kind not in self.kinds_of_step:
            self.kinds_of_step.add(kind)
            path = [state.phase, *phases_entered(state, input)]
            self.report.transitions_taken.update(itertools.pairwise(path))

    def _look_for_livelock(self) -> None:
        """Peel off the worlds whose every answer leads to idle. What remains can go on for ever."""
        sources: list[list[int]] = [[] for _ in self.answered]
        for number, targets in enumerate(self.answered):
            for target in targets:
                sources[target].append(number)
        open_ends = [len(targets) for targets in self.answered]
        ending = [number for number, count in enumerate(open_ends) if count == 0]
        while ending:
            for source in sources[ending.pop()]:
                open_ends[source] -= 1
                if open_ends[source] == 0:
                    ending.append(source)
        if endless := [number for number, count in enumerate(open_ends) if count]:
            walk = [endless[0]]
            while walk[-1] not in walk[:-1]:
                walk.append(min(n for n in self.answered[walk[-1]] if open_ends[n]))
            expected = "answers to lead to idle, but from here they can go round for ever"
            self._fail(Violation("always-ends", expected), self._moves_to(walk[-1]))

    def _moves_to(self, number: int) -> list[Move]:
        moves = []
        while link := self.reached_by[number]:
            number, move = link
            moves.append(move)
        return moves[::-1]

    def _fail(self, violation: Violation, moves: list[Move]) -> None:
        world = World.of(self.scenario)
        story: list[tuple[Move, list[Event]]] = [(move, []) for move in moves]
        try:
            for move, events in story:
                events += (step := world.step(move)).events
                world = world.after(move, step)
        except Exception:
            pass  # The last move fails again, as it did in the search.
        name = self.scenario.name
        found = Counterexample(violation.invariant, violation.expected, name, story)
        self.report.violations.append(found)
