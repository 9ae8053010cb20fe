"""A world is the stepper and its environment. The explorer drives it without doing any I/O."""

from typing import Literal, TypeAlias

from attrs import evolve, frozen
from msgspec import Struct

from rho_fsm import core, stepper
from rho_fsm.base.replace import replace
from rho_fsm.core import State, effects, inputs
from rho_fsm.errors import SessionError
from rho_fsm.messages import ToolCall
from rho_fsm.stepper import Posted, Stepper, Tell
from rho_fsm.verify.explorer._outside import InChild, Outside, OutsideMove, Tick
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.monitor._monitor import Monitor
from rho_fsm.verify.monitor._violation import expect

CALL_ID = "call@"  # An explored call's id starts with this, and ends with "#" and its position.


@frozen
class Crash:
    """The process dies. The next one has the log, and nothing else."""


Move: TypeAlias = inputs.Input | Crash | OutsideMove


class Choice(Struct, frozen=True):
    """A move, and how the world treats it."""

    move: Move
    # Whether the last step's effects start first. If not, the move is a subscriber's command.
    after_effects: bool = True
    write: Literal["stored", "refused", "answer lost"] = "stored"
    during_write: inputs.Deferred | None = None


class Allowance(Struct, frozen=True):
    """What is left of a scenario's bounds."""

    runs: int
    crashes: int
    store_failures: int
    messages: int
    notices: int
    model_changes: int
    resolutions: int
    ticks: int
    lost_answers: int
    batches: int | None

    def less(self, move: Move, idle: bool) -> "Allowance":
        match move:
            case Crash():
                return replace(self, crashes=self.crashes - 1)
            case Tick():
                return replace(self, ticks=self.ticks - 1)
            case inputs.Steer() | inputs.FollowUp():
                return replace(self, messages=self.messages - 1, runs=self.runs - idle)
            case inputs.Prompt() | inputs.Resume() | inputs.Compact() if idle:
                return replace(self, runs=self.runs - 1)
            case inputs.Notify():
                return replace(self, notices=self.notices - 1)
            case inputs.SetModel():
                return replace(self, model_changes=self.model_changes - 1)
            case inputs.Resolve():
                return replace(self, resolutions=self.resolutions - 1)
            case inputs.ModelReplied(_, reply) if self.batches and isinstance(
                reply.content[-1], ToolCall
            ):
                return replace(self, batches=self.batches - 1)
        return self


def _stepper_at(state: State, now: int = 0) -> Stepper:
    """A stepper that caches its last step.

    A move that stores something is tried again for each way in which its write can fail, and all
    those tries begin with the same step.
    """
    last: tuple[State, inputs.Input, core.Step] | None = None

    def step(state: State, input: inputs.Input) -> core.Step:
        nonlocal last
        if type(input) is inputs.StoreFailed:
            return core.step_by_table(state, input)
        if last is None or last[0] is not state or last[1] is not input:
            last = state, input, core.step_by_table(state, input)
        return last[2]

    return Stepper(state, (lambda: now) if now else None, step)


class World(Struct, frozen=True):
    """The moment after a step's events have been emitted, and before its effects have started."""

    scenario: Scenario
    stepper: Stepper
    monitor: Monitor
    left: Allowance
    outside: Outside
    # The effects that the last move superseded. Their answers may still arrive.
    superseded: tuple[effects.Effect, ...] = ()

    @staticmethod
    def of(scenario: Scenario) -> "World":
        setup = scenario.setup()
        left = Allowance(*(getattr(scenario, name) for name in Allowance.__struct_fields__))
        # Nothing calls a claim's functions, so only the prover can decide such a claim.
        claims = [claim for claim in scenario.claims if not claim.functions]
        monitor = Monitor.of(setup, revision=scenario.revision, claims=claims)
        driven = _stepper_at(State(setup, revision=scenario.revision))
        return World(scenario, driven, monitor, left, Outside.of(scenario))

    @property
    def state(self) -> State:
        return self.stepper.state

    def with_effects_started(self) -> "World":
        """Start the effects until the stepper posts an input, which is then the next move."""
        driven, outside = self.stepper.fork(), self.outside
        while not driven.inbox and (action := driven.next()):
            if isinstance(action, stepper.Start):
                self.monitor.starts(action.effect)
                outside = outside.starting(action.effect, self.scenario, self.monitor)
            elif isinstance(action, stepper.Answered) and self._is_too_late(action.input):
                driven.next()
        return replace(self, stepper=driven, outside=outside)

    def after_choosing(self, choice: Choice, told: list[Tell]) -> "World":
        """`after`, with the effects started first if the choice says so."""
        return (self.with_effects_started() if choice.after_effects else self).after(choice, told)

    def after(self, choice: Choice, told: list[Tell]) -> "World":
        """The world after a move, whose steps are added to `told`. Raises `Violation`."""
        after = self._after(choice, told)
        if (ledger := after.outside.ledger) and self.outside.ledger:
            own, earlier = after.monitor.calls.history, self.monitor.calls.history
            ledger.expect_sound(own, self.outside.ledger, earlier, after.outside.now)
        return after

    def _after(self, choice: Choice, told: list[Tell]) -> "World":
        move, idle = choice.move, not self.monitor.busy
        left = self.left if self.stepper.inbox else self.left.less(move, idle)
        if isinstance(move, Crash):
            return self._reopened(left)
        if isinstance(move, OutsideMove):
            return replace(self, left=left)._after_outside(move, choice, told)
        if self._is_lost(move):
            left = replace(left, lost_answers=left.lost_answers - 1)
        if choice.write != "stored":
            left = replace(left, store_failures=left.store_failures - 1)
        if choice.during_write:
            left = left.less(choice.during_write, idle=False)
        driven, monitor = self.stepper.fork(), self.monitor.fork()
        if not driven.inbox:
            driven.inbox.append(Posted(move, pauses=self.scenario.automatic_pause))
        outside = self._drive(driven, monitor, choice, told).after_step(move, monitor.outstanding)
        settled = {effect.id for effect in monitor.outstanding} | {getattr(move, "effect", None)}
        superseded = tuple(each for each in self.monitor.outstanding if each.id not in settled)
        return World(self.scenario, driven, monitor, left, outside, superseded)

    def _after_outside(self, move: OutsideMove, choice: Choice, told: list[Tell]) -> "World":
        world = replace(self, outside=self.outside.after(move, self.scenario), superseded=())
        if isinstance(move, Tick):
            world = replace(world, stepper=_stepper_at(self.state, world.outside.now))
            world.stepper.pauses = self.stepper.pauses
        child = world.outside.child(move.host) if isinstance(move, InChild) else None
        # Nobody sees a sub-agent's tool end until its parent is told, so the two are one move.
        message = child.message if child else None
        return world._after(replace(choice, move=message), told) if message else world

    def _is_lost(self, move: Move) -> bool:
        """Whether it is the driver's own answer to a request that the ledger did not answer."""
        if not isinstance(move, inputs.Reserved | inputs.Settled) or not self.outside.ledger:
            return False
        for effect in self.monitor.outstanding:
            if effect.id == move.effect and isinstance(effect, effects.Reserve | effects.Settle):
                return move != self.outside.ledger.answer_to(effect)
        return False

    def _drive(
        self, driven: Stepper, monitor: Monitor, choice: Choice, told: list[Tell]
    ) -> Outside:
        """Carry out the stepper's actions until the move has been told, or refused."""
        written: tuple[object, ...] = ()
        outside = self.outside
        while not isinstance(action := driven.next(), stepper.Reply):
            match action:
                case stepper.Open():
                    outside = outside.opening(monitor)
                    driven.opened(None)  # No other writer is explored.
                case stepper.Screen(command):
                    driven.screened(command)
                case stepper.Write(entries):
                    written = () if choice.write == "refused" else entries
                    if choice.during_write:
                        driven.post(choice.during_write)
                    if choice.write == "stored":
                        driven.stored()
                    else:
                        why = "the store refused a write"
                        driven.store_failed(SessionError(why), why, landed=bool(written))
                case Tell(_, input, step):
                    told.append(action)
                    monitor.see(input, step)
                    expect(
                        step.entries == written, "nothing-lost", "the step to be what was stored"
                    )
                    run_failed = isinstance(input, inputs.StoreFailed) and action.error is None
                    stranded = run_failed and any(
                        isinstance(each.input, inputs.Deferred) for each in driven.inbox
                    )
                    expect(
                        not stranded, "nothing-lost", "a failed run to account for every message"
                    )
                    break
                case _:
                    raise AssertionError(f"the stepper gave {action} with a move in its inbox")
        return outside

    def _reopened(self, left: Allowance) -> "World":
        setup = evolve(self.state.setup, toolset=self.scenario.toolset(reopened=True))
        outline = core.outline_of(self.monitor.log, setup.rules)
        state = State(setup, outline, revision=self.state.revision)
        driven, outside = _stepper_at(state, self.outside.now), self.outside.after_step(None, ())
        return World(self.scenario, driven, self.monitor.after_crash(setup.toolset), left, outside)

    def _is_too_late(self, input: inputs.Input) -> bool:
        return isinstance(input, inputs.Outcome) and input.effect not in core.awaited(self.state)
