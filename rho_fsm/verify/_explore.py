"""Breadth-first exploration of the real stepper and core, to a fixed point."""

import contextlib
import functools
import itertools
import multiprocessing
import textwrap
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from attrs import define, field, frozen

from rho_fsm.core import Lifecycle, State, Step, effects, inputs, phases_entered
from rho_fsm.events import Event
from rho_fsm.stepper import Tell
from rho_fsm.verify import _moves
from rho_fsm.verify._key import Keys
from rho_fsm.verify._scenario import Scenario
from rho_fsm.verify._violation import Violation, expect
from rho_fsm.verify._world import Choice, Move, World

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
    calls: list[tuple[str, dict[str, Any]]] = field(factory=list)  # Tools' names and arguments.
    # For a claim or a trap, which has no moves: the calls in words, with approvals and prompts.
    story: list[str] = field(factory=list)

    def __str__(self) -> str:
        if self.story:
            steps = [f"{number:>3}. {line}" for number, line in enumerate(self.story, 1)]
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
    dead_tools: list[str] = field(factory=list)  # They can never run.
    traps: list[Counterexample] = field(factory=list)  # From there the run can never be done.
    proved: list[str] = field(factory=list)  # The names of the claims that hold.
    undecided: list[str] = field(factory=list)  # The questions whose search was too large.

    @property
    def ok(self) -> bool:
        return self.complete and not (self.violations or self.dead_tools or self.traps)


Progress: TypeAlias = Callable[[Scenario, Report], None]


def explore(
    report: Report, invariants: Sequence[Invariant], progress: Progress, processes: int = 1
) -> bool:
    """Explore each of the report's bounds, in order. Returns False at the first violation."""
    known = len(report.violations)
    if processes > 1:
        # Each scenario is searched whole by one process, so their number changes no result.
        with multiprocessing.get_context("spawn").Pool(processes) as pool:
            parts = pool.imap(functools.partial(_explored, invariants=invariants), report.bounds)
            for scenario, part in zip(report.bounds, parts, strict=True):
                report.states += part.states
                report.steps += part.steps
                report.violations += part.violations
                report.transitions_taken |= part.transitions_taken
                progress(scenario, report)
                if part.violations:
                    return False
        return True
    for scenario in report.bounds:
        for _ in _Search(scenario, invariants, report).run():
            progress(scenario, report)
        if len(report.violations) > known:
            return False
    return True


def _explored(scenario: Scenario, invariants: Sequence[Invariant]) -> Report:
    explore(report := Report((scenario,)), invariants, lambda scenario, report: None)
    return report


class _Search:
    """Worlds are numbered as they are found, and wait in `frontier` until every move from them
    has been tried. The search ends when that is empty, or at the first violation.
    """

    def __init__(self, scenario: Scenario, invariants: Sequence[Invariant], report: Report) -> None:
        self.scenario, self.invariants, self.report = scenario, invariants, report
        self.numbers: dict[Hashable, int] = {}
        self.reached_by: list[tuple[int, Choice] | None] = []
        self.answered: list[set[int]] = []  # Where each world's answers lead.
        self.frontier: deque[tuple[int, World]] = deque()
        self.kinds_of_step: set[Hashable] = set()
        self.key_of = Keys(scenario.compacts).of
        self.failed = False

    def run(self) -> Iterator[None]:
        """Yield now and then, for progress."""
        self._add(World.of(self.scenario), None)
        while self.frontier and not self.failed:
            number, world = self.frontier.popleft()
            try:
                self._expand(number, world)
            except Exception as error:
                self._fail(error, self._choices_to(number))
            if number % 100 == 0:
                yield
        if not self.failed:
            self._look_for_livelock()
        yield

    def _expand(self, number: int, world: World) -> None:
        if world.stepper.inbox:  # A command that was given during a write that succeeded.
            started, answers = world, [world.stepper.inbox[0].input]
        else:
            started = world.with_effects_started()
            own = [posted.input for posted in started.stepper.inbox]
            answers = own or list(_moves.answers(started))
        for move in filter(None, answers):
            self.answered[number].update(self._try(number, started, Choice(move)))
        if world.stepper.inbox:
            return
        commands = list(_moves.commands(world))
        if started.stepper.inbox:  # A subscriber may answer before the automatic pause.
            commands += _moves.answers_to_pending(world)
        for command in commands:
            self._try(number, world, Choice(command, after_effects=False))
        if not started.stepper.inbox:
            # Only a stop does something else once the tools have started.
            starts_tools = any(
                isinstance(each, effects.RunTool) for each in world.stepper.unstarted
            )
            late = [each for each in commands if starts_tools and each == inputs.Stop()]
            for other in itertools.chain(late, _moves.asides(started)):
                self._try(number, started, Choice(other))

    def _try(self, number: int, world: World, choice: Choice) -> list[int]:
        """Make the move and, if it stores something, those in which the write fails."""
        if self.failed:
            return []
        self.report.steps += 1
        told: list[Tell] = []
        try:
            after = world.after(choice, told)
            for each in told:
                self._hold_users_invariants(each.before, each.input, each.step)
                self._note_transitions(each.before, each.input, each.step)
        except Exception as error:
            self._fail(error, [*self._choices_to(number), choice])
            return []
        unmoved = after.state is world.state and (after.monitor, after.left) == (
            world.monitor,
            world.left,
        )
        is_aside = (
            unmoved and not isinstance(choice.move, inputs.Command) and not world.stepper.inbox
        )
        reached = [number if is_aside else self._add(after, (number, choice))]
        if (
            choice.write == "stored"
            and world.left.store_failures
            and told
            and told[-1].step.entries
        ):
            durable = self.scenario.revision > 1
            arrivals = [None, *(_moves.during_a_write(world, choice.move) if durable else ())]
            for write in ("refused", "answer lost") if durable else ("refused",):
                for command in arrivals:
                    failing = Choice(choice.move, choice.after_effects, write, command)
                    reached += self._try(number, world, failing)
        return reached

    def _add(self, world: World, reached_by: tuple[int, Choice] | None) -> int:
        number = self.numbers.setdefault(self.key_of(world), len(self.reached_by))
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
            self._fail(Violation("always-ends", expected), self._choices_to(walk[-1]))

    def _choices_to(self, number: int) -> list[Choice]:
        choices = []
        while link := self.reached_by[number]:
            number, choice = link
            choices.append(choice)
        return choices[::-1]

    def _fail(self, error: Exception, choices: list[Choice]) -> None:
        if not isinstance(error, Violation):
            error = Violation("always-ends", f"a step, but it raised {error!r}")
        story = _story(World.of(self.scenario), choices)
        calls = [
            (e.name, e.arguments)
            for _, events in story
            for e in events
            if e.type == "tool_execution_start"
        ]
        found = Counterexample(error.invariant, error.expected, self.scenario.name, story, calls)
        self.report.violations.append(found)
        self.failed = True


def _story(world: World, choices: list[Choice]) -> list[tuple[Move, list[Event]]]:
    """Each move with its events. The step into the next turn is part of the move before it."""
    story: list[tuple[Move, list[Event]]] = []
    for choice in choices:
        told: list[Tell] = []
        between_turns = world.state.phase == "turn_end" and isinstance(
            choice.move, inputs.TimerFired
        )
        with contextlib.suppress(Exception):  # The last move fails again, as it did in the search.
            if choice.after_effects:
                world = world.with_effects_started()
            world = world.after(choice, told)
        events = [event for each in told for event in each.step.events]
        if between_turns and choice.write == "stored":
            story[-1][1].extend(events)
        else:
            story.append((told[-1].input if told else choice.move, events))
    return story
