"""A ledger in memory, which the explored session shares with a rival.

It stands for any ledger that keeps to `Reserve` and `Settle`. Its verdicts are the real engine's.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated

from attrs import evolve
from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core import effects, inputs
from rho_fsm.messages import ToolCall
from rho_fsm.outcomes import STARTED, Approval, Objection
from rho_fsm.policy import Policy
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.judge import Judge
from rho_fsm.rules.rule import Rule
from rho_fsm.verify.explorer._companion import Companion
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.monitor._approval_monitor import overrules
from rho_fsm.verify.monitor._history import History, Past
from rho_fsm.verify.monitor._rule_monitor import Moment, expect_allowed
from rho_fsm.verify.monitor._violation import expect

_RIVALS_CALL = "rival"


class Row(Struct, frozen=True):
    call: Attempt
    approvals: tuple[Approval, ...]
    ending: Ending | None = None


class Heard(Struct, frozen=True):
    """A request that the ledger has carried out, and whose answer is on its way."""

    effect: Annotated[int, NOT_IN_KEY]  # A call has one request at a time, so `call_id` will do.
    call_id: str
    objections: tuple[Objection, ...] = ()


class Ledger(Struct, frozen=True):
    shared: Annotated[tuple[Rule, ...], NOT_IN_KEY]  # They never change.
    rival: Companion | None = None
    rows: tuple[Row, ...] = ()  # Only the calls that a shared rule follows, in the order reserved.
    heard: tuple[Heard, ...] = ()

    @classmethod
    def of(cls, scenario: Scenario) -> "Ledger":
        shared = tuple(rule for rule in scenario.rules if rule.scope == "shared")
        if scenario.rival is None:
            return cls(shared)
        setup = evolve(scenario.setup(), policy=Policy(), rules=shared, output_tool=None)
        call = ToolCall(_RIVALS_CALL, scenario.rival, scenario.tool(scenario.rival).arguments[0])
        return cls(shared, Companion.of(setup, [call], False).after(inputs.Prompt("prompt"), 0))

    def answer_to(self, effect: effects.Reserve | effects.Settle) -> inputs.Outcome | None:
        """None until the ledger has carried the request out."""
        heard = next((each for each in self.heard if each.effect == effect.id), None)
        if heard and isinstance(effect, effects.Reserve):
            return inputs.Reserved(effect.id, heard.objections)
        return inputs.Settled(effect.id) if heard else None

    def hears(self, effect: effects.Reserve | effects.Settle, now: int) -> "Ledger":
        rows, objections = self._carry_out(effect, now)
        heard = (*self.heard, Heard(effect.id, effect.call.id, objections))
        return replace(self, rows=rows, heard=tuple(sorted(heard, key=lambda each: each.call_id)))

    def answering_only(self, outstanding: Iterable[effects.Effect]) -> "Ledger":
        ids = [effect.id for effect in outstanding]
        heard = tuple([each for each in self.heard if each.effect in ids])
        return self if heard == self.heard else replace(self, heard=heard)

    def after_rival(self, input: inputs.Outcome | None, now: int) -> "Ledger":
        """The rival's tool ends with `input`. With None, its next request reaches the ledger."""
        assert self.rival is not None
        if input is not None:
            return replace(self, rival=self.rival.after(input, now))
        request, rival = self.rival.outbox[0], self.rival.sent()
        rows, objections = self._carry_out(request, now)
        if isinstance(request, effects.Reserve):
            rival = rival.after(inputs.Reserved(request.id, objections), now)
        return replace(self, rows=rows, rival=rival)

    def caught_up(self, log: History) -> "Ledger":
        """The session is opened. Its log settles its reservations, or shows that they never ran."""
        rows, calls = self.rows, {call.id: call for call in log.calls}
        for call_id in [row.call.id for row in rows if row.call.id != _RIVALS_CALL]:
            if (call := calls.get(call_id)) is None:
                rows = _settled(rows, call_id, Ending("no_effect", ran=False))
            elif call.ended is not None:
                ending = Ending(call.outcome, call.ended, call.ran, call.result)
                rows = _settled(rows, call_id, ending)
        return self if rows == self.rows else replace(self, rows=rows)

    def expect_sound(self, own: History, before: "Ledger", own_before: History, now: int) -> None:
        """Hold the ledger, and the shared rules, to what both sessions' logs say has run."""
        calls, earlier = self._calls(own), before._calls(own_before)
        rows = {row.call.id: row for row in self.rows}
        for call in calls.values():
            if call.outcome == "no_effect" or not self._follows(call.name):
                continue
            row = rows.get(call.id)
            counts = row is not None and not (row.ending and row.ending.outcome == "no_effect")
            expect(counts, "reserved-first", f"the ledger to count call {call.id!r}")
            if call.id not in earlier:
                ahead = list(rows)[: list(rows).index(call.id)]
                others = tuple(calls[each] for each in ahead if each in calls)
                self._expect_allowed(call, rows[call.id].approvals, others, now)

    def _expect_allowed(
        self, call: Past, approvals: Sequence[Approval], others: tuple[Past, ...], now: int
    ) -> None:
        def is_overruled(rule: Rule, call_id: str) -> bool:
            return rule.otherwise == "ask" and overrules(approvals, rule.name, rule.role)

        for rule in self.shared:
            if not rule.functions:
                expect_allowed(rule, call, Moment(History(earlier=others), now), is_overruled)

    def _follows(self, tool: str) -> bool:
        return any(rule.column(tool) is not None for rule in self.shared)

    def _calls(self, own: History) -> dict[str, Past]:
        rivals = self.rival.monitor.calls.history.calls if self.rival else ()
        return {call.id: call for call in (*own.calls, *rivals)}

    def _carry_out(
        self, effect: effects.Reserve | effects.Settle, now: int
    ) -> tuple[tuple[Row, ...], tuple[Objection, ...]]:
        if isinstance(effect, effects.Settle):
            result = effect.message
            ran = result.cause in STARTED
            ending = Ending(result.outcome or "unknown", effect.now, ran, result.result)
            return _settled(self.rows, effect.call.id, ending), ()
        book, memory, request = _book(self.shared), Memory(), effect.request
        others = tuple(row for row in self.rows if row.call.id != effect.call.id)
        for row in others:
            memory = book.started(memory, row.call)
            memory = book.ended(memory, row.call.id, row.ending) if row.ending else memory
        objections = Judge(book, memory, now).verdict(effect.call, effect.findings).objections
        granted = all(any(a.overrules(each) for a in request.approvals) for each in objections)
        if granted and request.hold and self._follows(effect.call.name):
            return (*others, Row(effect.call, request.approvals)), tuple(objections)
        return self.rows, tuple(objections)


def _settled(rows: tuple[Row, ...], call_id: str, ending: Ending) -> tuple[Row, ...]:
    if not ending.ran:
        return tuple(row for row in rows if row.call.id != call_id)
    return tuple(replace(row, ending=ending) if row.call.id == call_id else row for row in rows)


@lru_cache(maxsize=1)
def _book(shared: tuple[Rule, ...]) -> Rulebook:
    """To the engine, a ledger is one long session."""
    return Rulebook([evolve(rule, scope="session") for rule in shared])
