"""What the rules would say to a call, and which calls could change that.

This only steers an ordeal's model. It may be wrong, since the agent still judges each call.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rho_fsm.base import times
from rho_fsm.base.text import plain
from rho_fsm.core import effects
from rho_fsm.outcomes import Objection
from rho_fsm.rules.engine import Attempt, Ending, Rulebook
from rho_fsm.rules.judge import Finding, Judge, objection
from rho_fsm.rules.keyed import Touch
from rho_fsm.rules.registers import Machine, blank_register
from rho_fsm.rules.rule import ANY, Function, Rule, key_of
from rho_fsm.testing._members import Member, Placed
from rho_fsm.testing._quiet import unlogged

_NO_LIMIT = 10**18


class Remedy(NamedTuple):
    """A call to make first. `arguments` has those that must have certain values."""

    tool: str
    arguments: dict[str, Any]


class Obstacle(NamedTuple):
    objection: Objection
    remedies: list[Remedy]


class Foresight:
    """One instance serves all the sessions of an ordeal, and keeps the shared rules' registers."""

    def __init__(self) -> None:
        self._shared: dict[tuple[str, str | None], Any] = {}  # By the rule's name and the key.

    def note(self, book: Rulebook, settled: effects.Settle) -> None:
        """Take in what the ledger is told."""
        call, message = settled.call, settled.message
        ending = Ending(message.outcome or "unknown", settled.now, result=message.result)
        for touch in book.touches(call):
            rule = book.watches[touch.watch]
            if isinstance(rule, Rule) and rule.scope == "shared":
                known = (
                    book.touch_by_result(touch, call, ending.result) if touch.key is None else touch
                )
                if mark := book.mark(known, call, ending):
                    register = self._shared_register(rule, known)
                    self._shared[rule.name, known.key] = register.added(rule, mark)

    def obstacles(self, placed: Placed, arguments: dict[str, Any]) -> list[Obstacle]:
        """What stands in the way of a call with these arguments, which must be valid."""
        if not placed.rules:
            return []
        tool = placed.tool
        call = Attempt("", tool.name, plain(tool.received(plain(arguments))), arguments)
        return [each for judge in placed.owner.lineage for each in self._by(judge, placed, call)]

    def _by(self, judge: Member, placed: Placed, call: Attempt) -> Iterator[Obstacle]:
        state, now = judge.driver.state, times.now()
        book, memory = state.setup.rulebook, state.outline.memory
        for touch in book.touches(call):
            rule = book.watches[touch.watch]
            if not isinstance(rule, Rule) or touch.key is None:
                continue
            if rule.scope == "shared":
                register = self._shared_register(rule, touch)
            else:
                register = book.register(memory, touch.watch, touch.key, touch.values)
            is_machine = isinstance(register, Machine)
            states = register.states(rule, now) if is_machine else ()
            barred = [each for each in states if not rule.allows(each, touch.column)]
            if is_machine and not barred:
                continue
            found = {each.id: _finding(judge, placed, each, call) for each in rule.functions}
            if against := objection(rule, register, touch.column, call, found, now):
                moves = _first_moves(rule, barred[0], touch.column) if barred else []
                remedies = [_remedy(rule, column, touch) for column in moves]
                yield Obstacle(against, [*remedies, *_look_ups(judge, rule, call)])

    def _shared_register(self, rule: Rule, touch: Touch) -> Any:
        return self._shared.get((rule.name, touch.key)) or blank_register(rule, touch.values)


def _finding(judge: Member, placed: Placed, function: Function, call: Attempt) -> Finding:
    driver, now = judge.driver, times.now()
    book, memory = driver.state.setup.rulebook, driver.state.outline.memory
    if isinstance(question := Judge(book, memory, now).question(function, call), Finding):
        return question
    # A function that waits, or that looks at the back end, is called by the agent alone.
    if inspect.iscoroutinefunction(function.run) or any(f.kind == "deps" for f in function.facts):
        return Finding(function.id, number=_NO_LIMIT if function.gives == "limit" else 0)
    evaluator = driver.adapters.evaluator(driver.stepper.toolset.version).with_tool(placed.tool)
    with unlogged():  # A function that fails on a call which is never made is no news.
        return evaluator.answer(call, [question], now)[0]


def _first_moves(rule: Rule, start: int, wanted: int) -> list[int]:
    """The columns that begin a shortest way to a state in which the column `wanted` is allowed."""
    seen, paths = {start}, [(start, list[int]())]
    while paths:
        paths = [
            (target, [*path, column])
            for state, path in paths
            for column, target in enumerate(rule.table[state])
            if target is not None and target not in seen
        ]
        if arrived := [path[0] for state, path in paths if rule.allows(state, wanted)]:
            return list(dict.fromkeys(arrived))
        seen.update(state for state, _ in paths)
        paths = list(dict(paths).items())
    return []


def _remedy(rule: Rule, column: int, touch: Touch) -> Remedy:
    names = rule.same[column] if rule.same else ()
    return Remedy(rule.tools[column], _named(names, touch.values))


def _look_ups(judge: Member, rule: Rule, call: Attempt) -> Iterator[Remedy]:
    """The calls that would give the rule the facts that it lacks."""
    state = judge.driver.state
    book = state.setup.rulebook
    for fact, index in (pair for each in rule.functions for pair in book.facts_of[each.id]):
        if index is not None and fact.kind == "latest":
            values = [call.arguments.get(name) for name in fact.compared(call.name)]
            register = book.register(state.outline.memory, index, key_of(values), values)
            if register.known(fact, times.now()) is None:
                yield from (Remedy(t, _named(fact.compared(t), values)) for t in fact.sources)


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    pairs = zip(names, values, strict=False)
    return {name: value for name, value in pairs if name != ANY and value is not None}
