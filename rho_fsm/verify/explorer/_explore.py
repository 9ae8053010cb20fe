"""Breadth-first exploration of the real stepper and core, to a fixed point."""

import contextlib
import graphlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from rho_fsm.core import inputs
from rho_fsm.events import Event
from rho_fsm.stepper import Tell
from rho_fsm.verify._report import Counterexample, Report
from rho_fsm.verify.explorer._expansion import Expansion, Invariant, Path, Task
from rho_fsm.verify.explorer._key import Key, Keys
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.explorer._workers import Worker, workers
from rho_fsm.verify.explorer._world import Choice, Move, World
from rho_fsm.verify.monitor._violation import Violation

Progress: TypeAlias = Callable[[Scenario, Report], None]

# A worker may get this multiple of an even share, because moving a world to another has a cost.
_LARGEST_SHARE = 1.05


def explore(
    report: Report, invariants: Sequence[Invariant], progress: Progress, processes: int = 1
) -> bool:
    """Explore each of the report's bounds, in order. Returns False at the first violation."""
    known = len(report.violations)
    with workers(processes) as pool:
        for scenario in report.bounds:
            for worker in pool:
                worker.begin(scenario, invariants)
            for _ in _Search(scenario, pool, report).run():
                progress(scenario, report)
            if len(report.violations) > known:
                return False
    return True


class _Search:
    """Worlds are numbered as they are found, and are expanded a level at a time. The search ends
    when a level finds nothing new, or at the first violation.

    Each level is divided among the workers. Their results are read in the order of the worlds'
    numbers, so the report does not depend on the number of workers.
    """

    def __init__(self, scenario: Scenario, pool: Sequence[Worker], report: Report) -> None:
        self.scenario, self.pool, self.report = scenario, pool, report
        self.numbers: dict[Key, int] = {}
        self.keys: list[Key] = []
        self.reached_by: list[tuple[int, Choice] | None] = []
        self.finders: list[int | None] = []  # The worker that found each world, and so has it.
        self.answered: list[tuple[int, ...]] = []  # Where each expanded world's answers lead.

    def run(self) -> Iterator[None]:
        """Run the search, and yield regularly so that the caller can report progress."""
        self._add(Keys(self.scenario).of(World.of(self.scenario)), None, None)
        while level := range(len(self.answered), len(self.keys)):
            owners, shares = self._share_out(level)
            results = [
                worker.expand(share) for worker, share in zip(self.pool, shares, strict=True)
            ]
            for number, owner in zip(level, owners, strict=True):
                expansion = next(results[owner])
                self._record(number, owner, expansion)
                if expansion.violation:
                    last = [expansion.last_choice] if expansion.last_choice else []
                    self._fail(expansion.violation, self._choices_to(number) + last)
                    yield
                    return
                if number % 100 == 0:
                    yield
        self._look_for_livelock()
        yield

    def _share_out(self, level: range) -> tuple[list[int], list[list[Task]]]:
        """Each world stays with the worker that found it, until that worker has its share."""
        most = math.ceil(_LARGEST_SHARE * len(level) / len(self.pool))
        owners: list[int] = []
        shares: list[list[Task]] = [[] for _ in self.pool]
        for number in level:
            owner, path = self.finders[number], None
            if owner is None or len(shares[owner]) >= most:
                owner = min(range(len(shares)), key=lambda each: len(shares[each]))
                path = self._path_to(number)
            owners.append(owner)
            shares[owner].append((self.keys[number], path))
        return owners, shares

    def _record(self, number: int, owner: int, expansion: Expansion) -> None:
        for choice, key in expansion.found:
            if key not in self.numbers:
                self._add(key, (number, choice), owner)
        self.answered.append(tuple({self.numbers[key] for key in expansion.answered}))
        self.report.steps += expansion.steps
        self.report.transitions_taken.update(expansion.transitions)

    def _add(self, key: Key, reached_by: tuple[int, Choice] | None, finder: int | None) -> None:
        self.numbers[key] = len(self.keys)
        self.keys.append(key)
        self.reached_by.append(reached_by)
        self.finders.append(finder)
        self.report.states += 1

    def _look_for_livelock(self) -> None:
        """Without a circle, every series of answers ends, and only an idle world has none."""
        try:
            graphlib.TopologicalSorter(dict(enumerate(self.answered))).prepare()
        except graphlib.CycleError as error:
            expected = "answers to lead to idle, but from here they can go round for ever"
            self._fail(Violation("always-ends", expected), self._choices_to(min(error.args[1])))

    def _path_to(self, number: int) -> Path:
        path = []
        while link := self.reached_by[number]:
            path.append((link[1], self.keys[number]))
            number = link[0]
        return path[::-1]

    def _choices_to(self, number: int) -> list[Choice]:
        return [choice for choice, _ in self._path_to(number)]

    def _fail(self, error: Violation, choices: list[Choice]) -> None:
        story = _story(World.of(self.scenario), choices)
        calls = [
            (e.name, e.arguments)
            for _, events in story
            for e in events
            if e.type == "tool_execution_start"
        ]
        found = Counterexample(error.invariant, error.expected, self.scenario.name, story, calls)
        self.report.violations.append(found)


def _story(world: World, choices: list[Choice]) -> list[tuple[Move, list[Event]]]:
    """Each move with its events. The step into the next turn is part of the move before it."""
    story: list[tuple[Move, list[Event]]] = []
    for choice in choices:
        told: list[Tell] = []
        between_turns = world.state.phase == "turn_end" and isinstance(
            choice.move, inputs.TimerFired
        )
        with contextlib.suppress(Exception):  # The last move fails again, as it did in the search.
            world = world.after_choosing(choice, told)
        events = [event for each in told for event in each.step.events]
        if between_turns and choice.write == "stored":
            story[-1][1].extend(events)
        else:
            story.append((told[-1].input if told else choice.move, events))
    return story
