"""Tries every move from a world. Each process of a search does this for its share of the worlds."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct

from rho_fsm.core import State, Step, effects, inputs, phases_entered
from rho_fsm.stepper import Tell
from rho_fsm.verify._report import Transition
from rho_fsm.verify.explorer import _moves
from rho_fsm.verify.explorer._key import Key, Keys
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.explorer._world import Choice, Move, World
from rho_fsm.verify.monitor._violation import Violation, expect

# Takes the previous state, the input and its step. It fails by returning False or by raising
# AssertionError.
Invariant: TypeAlias = Callable[[State, inputs.Input, Step], object]
# The path from the first world: each choice, with the key of the world that it leads to.
Path: TypeAlias = list[tuple[Choice, Key]]
# A world to expand. It comes with its path unless the same process has just found it.
Task: TypeAlias = tuple[Key, Path | None]

_STOP = inputs.Stop()


class Expansion(Struct):
    """The results of trying the moves from one world, up to the first violation."""

    key: Key
    found: list[tuple[Choice, Key]] = []  # The worlds that this process had not met before.
    answered: list[Key] = []  # The worlds that answers lead to, leaving out commands.
    steps: int = 0
    transitions: list[Transition] = []
    violation: Violation | None = None
    last_choice: Choice | None = None  # The choice that caused the violation, if there is one.


class Expander:
    """Expands worlds, and keeps those found in one level until it gets its share of the next."""

    def __init__(self, scenario: Scenario, invariants: Sequence[Invariant]) -> None:
        self._scenario, self._invariants = scenario, invariants
        self._first = World.of(scenario)
        self._key_of = Keys(scenario).of
        self._seen: set[Key] = set()
        self._found: dict[Key, World] = {}
        self._kinds_of_step: set[Hashable] = set()

    def expand(self, tasks: Iterable[Task]) -> Iterator[Expansion]:
        own, self._found = self._found, {}
        replayed: dict[Key, World] = {}
        for key, path in tasks:
            expansion = Expansion(key)
            try:
                world = own.pop(key) if path is None else self._replay(path, replayed)
                self._try_all(world, expansion)
            except Exception as error:
                expansion.violation = _as_violation(error)
            yield expansion
            if expansion.violation:
                return

    def _replay(self, path: Path, replayed: dict[Key, World]) -> World:
        """Rebuild a world from its path. That beats sending it, because paths share prefixes."""
        world = self._first
        for choice, key in path:
            if key not in replayed:
                replayed[key] = world.after_choosing(choice, [])
            world = replayed[key]
        return world

    def _try_all(self, world: World, expansion: Expansion) -> None:
        if world.stepper.inbox:  # A command that was given during a write that succeeded.
            started = world
            answers: Sequence[Move | None] = [world.stepper.inbox[0].input]
        else:
            started = world.with_effects_started()
            own = [posted.input for posted in started.stepper.inbox]
            answers = own or list(_moves.answers(started))
        for move in filter(None, answers):
            reached = self._try(started, Choice(move), expansion)
            # People may edit each other's edits for ever, so an edit counts as a command.
            if not (isinstance(move, inputs.Approve) and move.arguments is not None):
                expansion.answered += reached
        stuck = world.monitor.busy and not expansion.answered
        expect(not stuck, "always-ends", "a busy agent to have something that can answer it")
        if world.stepper.inbox:
            return
        commands = list(_moves.commands(world))
        if started.stepper.inbox:  # A subscriber may answer before the automatic pause.
            commands += _moves.answers_to_pending(world)
        for command in commands:
            self._try(world, Choice(command, after_effects=False), expansion)
        if not started.stepper.inbox:
            # Stop is the only command that behaves differently once the tools have started.
            starts_tools = any(
                isinstance(each, effects.RunTool | effects.AnswerChild)
                for each in world.stepper.unstarted
            )
            late = [each for each in commands if starts_tools and each == _STOP]
            for other in itertools.chain(late, _moves.asides(started)):
                self._try(started, Choice(other), expansion)

    def _try(self, world: World, choice: Choice, expansion: Expansion) -> list[Key]:
        """Try the move. If it stores something, also try each way in which the write can fail."""
        expansion.steps += 1
        expansion.last_choice = choice
        told: list[Tell] = []
        after = world.after(choice, told)
        for each in told:
            self._check_user_invariants(each.before, each.input, each.step)
            self._note_transitions(each.before, each.input, each.step, expansion)
        expansion.last_choice = None

        is_aside = (
            after.state is world.state
            and after.outside is world.outside
            and (after.monitor, after.left) == (world.monitor, world.left)
            and not isinstance(choice.move, inputs.Command)
            and not world.stepper.inbox
        )
        key = expansion.key if is_aside else self._key_of(after)
        if key not in self._seen:
            self._seen.add(key)
            self._found[key] = after
            expansion.found.append((choice, key))
        was_refused = not told and isinstance(choice.move, inputs.Approve)
        reached = [] if was_refused else [key]
        stores = told and told[-1].step.entries
        if stores and choice.write == "stored" and world.left.store_failures:
            durable = self._scenario.revision > 1
            arrivals = [None, *(_moves.during_a_write(world, choice.move) if durable else ())]
            for write in ("refused", "answer lost") if durable else ("refused",):
                for command in arrivals:
                    failing = Choice(choice.move, choice.after_effects, write, command)
                    reached += self._try(world, failing, expansion)
        return reached

    def _check_user_invariants(self, state: State, input: inputs.Input, step: Step) -> None:
        for invariant in self._invariants:
            name = getattr(invariant, "__name__", repr(invariant))
            try:
                holds = invariant(state, input, step)
            except Exception as error:
                raise Violation(name, f"it to hold, but it raised {error!r}") from error
            expect(holds is not False, name, "it to hold")

    def _note_transitions(
        self, state: State, input: inputs.Input, step: Step, expansion: Expansion
    ) -> None:
        # Asking the chart takes a second step, so ask only once for each pattern of events.
        kind = (state.phase, step.state.phase, *[event.type for event in step.events])
        if kind not in self._kinds_of_step:
            self._kinds_of_step.add(kind)
            path = [state.phase, *phases_entered(state, input)]
            expansion.transitions += itertools.pairwise(path)


def _as_violation(error: Exception) -> Violation:
    if isinstance(error, Violation):
        return error
    return Violation("always-ends", f"a step, but it raised {error!r}")
