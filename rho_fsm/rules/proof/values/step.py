"""One step of a run as formulas: a new message, or one call with its verdicts and its effects.

It mirrors `engine` and `judge`, one call at a time. After an unknown outcome the engine allows a
call only if it is allowed either way, so here such a call either happened or did not.
"""

from collections.abc import Iterator
from typing import NamedTuple

import z3

from rho_fsm.rules.proof.subject import covers, judges
from rho_fsm.rules.proof.values.calls import Call, Moment, Number, Run
from rho_fsm.rules.proof.values.question import Part
from rho_fsm.rules.proof.values.stores import Key
from rho_fsm.rules.proof.values.symbols import Truth, both, choose, either, no, real
from rho_fsm.rules.rule import ANY, Fact, Rule

PROMPT = -1
# How a call may end. The last is a call that ran, and later turned out to have had no effect.
TOOK_EFFECT, FAILED, UNKNOWN_BUT_DID, UNKNOWN_BUT_DID_NOT, RESOLVED_AS_NOTHING = range(5)


class Verdict(NamedTuple):
    allows: Truth
    forbids: Truth  # A person may overrule this, and not a fault or a missing fact.


class Step:
    def __init__(self, run: Run, number: int) -> None:
        self._run, self._store, symbols, question = run, run.store, run.symbols, run.question
        self.chosen, self.outcome, self.now = symbols.fresh(), symbols.fresh(), symbols.fresh()
        self.session = symbols.fresh() if question.several else z3.IntVal(0)
        # A proof must allow for a call that lasts, and for a result that no earlier call had.
        self._end = symbols.fresh() if symbols.flat else self.now
        self._result = symbols.fresh() if symbols.flat else z3.IntVal(number)
        self._is = [self.outcome == each for each in range(5)]
        self._happens = either(self._is[TOOK_EFFECT], self._is[UNKNOWN_BUT_DID])
        self._in_doubt = either(self._is[UNKNOWN_BUT_DID], self._is[UNKNOWN_BUT_DID_NOT])
        symbols.assume(both(either(*self._is), self._end >= self.now, self._result > 0))
        self.claimed_amount = z3.RealVal(0)
        moment = Moment(number, self.now, self.session)
        self.calls = [Call(run, moment, each) for each in question.tools]
        # One breach for each of `calls`. No verdict depends on how the call itself will end.
        ways, self.breaches = [self._prompt()], list[Truth]()
        for at, call in enumerate(self.calls):
            passes, breaks = self._judge(call, is_chosen := self.chosen == at)
            ways.append(both(is_chosen, passes))
            self.breaches.append(both(is_chosen, passes, breaks, self._is[TOOK_EFFECT]))
        self.is_allowed = either(*ways)

    def keys(self, call: Call) -> Iterator[tuple[int, Key]]:
        for index, parts in self._run.question.keyed_by(call.offered.name):
            yield index, [call.part(each) for each in parts]

    def _prompt(self) -> Truth:
        question, is_prompt = self._run.question, False
        for index, watch in enumerate(question.watches):
            if isinstance(watch, Rule) and watch.scope == "prompt":
                is_prompt, size = self.chosen == PROMPT, len(question.slots[index])
                key = [None] * (size - question.several) + [self.session] * question.several
                self._store.clear(index, key[:size], is_prompt)
        return is_prompt

    def _judge(self, call: Call, is_chosen: Truth) -> tuple[Truth, Truth]:
        """Whether the rules let the call through, and whether it then breaks the claim."""
        question, name = self._run.question, call.offered.name
        passes, breaks, forbids = list[Truth](), False, False
        excuses = [call.offered.always_asks and covers(question.claim)]
        for index, watch in enumerate(question.watches):
            if (column := watch.column(name)) is None:
                continue
            parts = question.parts(watch, name)
            is_keyed = both(*[call.has(each.name) for each in parts if each.source == "argument"])
            if isinstance(watch, Fact):
                self._remember(call, index, watch, parts, is_chosen, is_keyed)
                continue
            from_result = watch.takes_key_from_result(column)
            applies = is_keyed if watch.tools[column] == ANY and not from_result else True
            act = self._count if watch.form == "at_most" else self._move
            verdict = act(call, index, watch, parts, both(is_chosen, applies), is_keyed)
            if index == 0:
                breaks, forbids = both(applies, no(verdict.allows)), verdict.forbids
                continue
            asks = both(watch.otherwise == "ask", applies, verdict.forbids)
            passes.append(either(no(applies), verdict.allows, asks))
            excuses.append(both(asks, covers(question.claim, watch.role, watch.expires)))
        return both(*passes), both(breaks, no(both(forbids, either(*excuses))))

    def _count(
        self, call: Call, index: int, rule: Rule, parts: list[Part], when: Truth, is_keyed: Truth
    ) -> Verdict:
        key, cell = [call.part(each) for each in parts], (index, "total")
        source = rule.amount_by or rule.of
        amount = call.number(source) if source else Number(True, z3.IntVal(1))
        limit = call.number(rule.limit_by) if rule.limit_by else Number(True, rule.limit)
        most = limit.term if rule.limit_by or type(rule.limit) is int else real(limit.term)
        is_amount = both(amount.is_valid, not source or amount.term >= 0)
        fits = self._store.total(cell, key, self.now, rule.within) + amount.term <= most
        # A call without an amount breaks the claim, so what it adds does not matter.
        added = choose(is_amount, amount.term, 0)
        if index == 0:
            self.claimed_amount = choose(when, added, self.claimed_amount)
        self._store.add(cell, key, both(when, self._happens), added, self._end, rule.within)
        is_valid = both(is_amount, limit.is_valid)
        return Verdict(both(is_valid, fits), both(is_valid, no(fits)))

    def _move(
        self, call: Call, index: int, rule: Rule, parts: list[Part], when: Truth, is_keyed: Truth
    ) -> Verdict:
        column, store = rule.column(call.offered.name) or 0, self._store
        from_result = rule.takes_key_from_result(column)
        states, allowed = range(len(rule.states)), rule.allows(0, column)
        if len(states) > 1:
            key = [(call.part_or_result if from_result else call.part)(each) for each in parts]
            state, at = (
                store.read((index, "state"), key),
                store.read((index, "at"), key) if rule.within else None,
            )
            seen = choose(at > self.now - rule.within, state, 0) if rule.within else state
            refusing = [seen == each for each in states if not rule.allows(each, column)]
            allowed = no(either(*refusing))
            moves = both(when, column in rule.reading or self._happens)
            target = state
            for each in states:
                if rule.after(each, column) != each:
                    target = choose(state == each, rule.after(each, column), target)
            if target is not state:
                store.write((index, "state"), key, moves, target)
            if rule.within and rule.after(0, column):
                renewed = z3.If(both(state != 0, at > self._end), at, self._end)
                store.write((index, "at"), key, moves, renewed)
            if from_result and column in rule.undoing:
                everywhere = both(moves, no(is_keyed), self._lacks_a_part(parts, key))
                store.write((index, "state"), _every(parts, key), everywhere, z3.IntVal(0))
        if rule.condition is None or not judges(rule, call.offered.name):
            return Verdict(allowed, no(allowed))
        holds, forbids = call.holds(rule.condition), call.forbids(rule.condition)
        return Verdict(either(allowed, holds), both(no(allowed), forbids))

    def _remember(
        self, call: Call, index: int, fact: Fact, parts: list[Part], when: Truth, is_keyed: Truth
    ) -> None:
        column, store, zero = fact.column(call.offered.name), self._store, z3.IntVal(0)
        key = [call.part_or_result(each) for each in parts]
        is_lost = both(no(is_keyed), self._lacks_a_part(parts, key))
        took_effect, doubted = both(when, self._is[TOOK_EFFECT]), both(when, self._in_doubt)
        if fact.kind == "history":
            counts = both(when, self._happens, no(is_lost))
            store.add((index, "count"), key, counts, z3.IntVal(1), self._end, fact.within)
            store.write((index, "doubt"), key, both(doubted, is_keyed), z3.IntVal(1))
            store.write(
                (index, "doubt"), _every(parts, key), both(doubted, no(is_keyed)), z3.IntVal(1)
            )
            return
        cell, is_source = (index, "result"), column not in fact.updating | fact.undoing
        result = zero if column in fact.undoing else self._result
        store.write(cell, key, both(took_effect, no(is_lost)), result)
        if fact.within:
            store.write((index, "at"), key, both(took_effect, no(is_lost)), self._end)
        failed = both(when, self._is[FAILED], is_source)
        store.write(cell, key, both(is_keyed, either(doubted, failed)), zero)
        everywhere = either(both(took_effect, is_lost), both(doubted, no(is_keyed)))
        store.write(cell, _every(parts, key), both(not is_source, everywhere), zero)

    def _lacks_a_part(self, parts: list[Part], key: Key) -> Truth:
        pairs = zip(parts, key, strict=True)
        return either(
            *[each == self._run.null for part, each in pairs if part.source == "argument"]
        )


def _every(parts: list[Part], key: Key) -> Key:
    """Every key of the call's session, or of the whole ledger."""
    return [
        each if part.source == "session" else None for part, each in zip(parts, key, strict=True)
    ]
