"""What lies outside the explored session: the clock, its sub-agents and its ledger."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from attrs import frozen
from msgspec import Struct

from rho_fsm.base.replace import replace
from rho_fsm.core import effects, inputs
from rho_fsm.verify.explorer._children import Child
from rho_fsm.verify.explorer._ledger import Ledger
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.monitor._monitor import Monitor


@frozen
class Tick:
    """Time passes, as far as the end of the shortest window or deadline."""


@frozen
class InChild:
    """A tool of the sub-agent that this call runs has ended, or its grace period has."""

    host: str
    input: inputs.Outcome


@frozen
class InRival:
    """The rival's tool ends. With no input, the ledger carries out the rival's next request."""

    input: inputs.Outcome | None = None


@frozen
class AtLedger:
    """The ledger carries out a request. The answer has yet to arrive."""

    effect: effects.Reserve | effects.Settle


OutsideMove: TypeAlias = Tick | InChild | InRival | AtLedger


class Outside(Struct, frozen=True):
    now: int = 0
    children: tuple[Child, ...] = ()
    ledger: Ledger | None = None

    @classmethod
    def of(cls, scenario: Scenario) -> "Outside":
        return cls(ledger=Ledger.of(scenario) if scenario.has_ledger else None)

    def child(self, host: str) -> Child | None:
        return next((each for each in self.children if each.host == host), None)

    def rivals_moves(self, scenario: Scenario) -> Iterator[InRival]:
        if rival := self.ledger and self.ledger.rival:
            yield from [InRival()] if rival.outbox else ()
            yield from map(InRival, rival.answers(scenario.tool_failures))

    def after(self, move: OutsideMove, scenario: Scenario) -> "Outside":
        match move:
            case InChild(host, input):
                return self._with(
                    each.after(input, self.now) if each.host == host else each
                    for each in self.children
                )
            case InRival(input) if self.ledger:
                return replace(self, ledger=self.ledger.after_rival(input, self.now))
            case AtLedger(effect) if self.ledger:
                return replace(self, ledger=self.ledger.hears(effect, self.now))
        return replace(self, now=self.now + scenario.tick)

    def starting(self, effect: effects.Effect, scenario: Scenario, parent: Monitor) -> "Outside":
        if isinstance(effect, effects.RunTool) and scenario.tool(effect.call.name).child:
            child = Child.run_by(effect, scenario, parent.log, self.now)
            return self._with([*self.children, child])
        stopping = parent.stop == "now"
        return self._with(each.hears(effect, stopping, self.now) for each in self.children)

    def opening(self, session: Monitor) -> "Outside":
        ledger = self.ledger and self.ledger.caught_up(session.calls.history)
        return self if ledger is self.ledger else replace(self, ledger=ledger)

    def after_step(self, input: object, outstanding: Iterable[effects.Effect]) -> "Outside":
        """Take a delivered message from its sender, and forget whatever is no longer awaited."""
        if not (self.children or self.ledger):
            return self
        sender = input.effect if isinstance(input, inputs.ChildAsks | inputs.ChildEnded) else None
        ids = [effect.id for effect in outstanding]
        outside = self._with(
            replace(each, agent=each.agent.sent()) if each.effect == sender else each
            for each in self.children
            if each.effect in ids
        )
        ledger = self.ledger and self.ledger.answering_only(outstanding)
        return outside if ledger is self.ledger else replace(outside, ledger=ledger)

    def _with(self, children: Iterable[Child]) -> "Outside":
        ordered = tuple(sorted(children, key=lambda each: each.host))
        return self if ordered == self.children else replace(self, children=ordered)
