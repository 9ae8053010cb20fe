"""Where the rules stand, for a host or a reader."""

from typing import Any

from attrs import frozen

from rho_fsm.rules.amounts import UNMEASURED, written
from rho_fsm.rules.engine import Memory, Rulebook
from rho_fsm.rules.registers import Machine, Total
from rho_fsm.rules.rule import Rule


@frozen
class RuleState:
    """Where one of a rule's machines or totals stands."""

    rule: str
    # The values of the arguments that the rule's `same` names. Empty if it names none.
    values: tuple[Any, ...]
    states: tuple[str, ...]  # Several, after a call of unknown outcome.
    may_end: bool


def rule_states(book: Rulebook, memory: Memory, now: int) -> dict[str, list[RuleState]]:
    """By rule name. With `same`, only the values that a call has changed are listed.

    A shared rule has none, because the ledger holds them.
    """
    found = {}
    for index, rule in enumerate(book.rules):
        keys = sorted(memory.of(index).registers) if rule.same or rule.scope == "shared" else [""]
        found[rule.name] = [state_of(rule, book.register(memory, index, key), now) for key in keys]
    return found


def state_of(rule: Rule, register: Machine | Total, now: int) -> RuleState:
    if isinstance(register, Machine):
        names = [rule.states[state] for state in register.states(rule, now)]
        return RuleState(rule.name, register.values, tuple(names), register.may_end(rule))
    least, most = register.used(rule, now)
    possible = range(int(least), int(most) + 1) if rule.counts else sorted({least, most})
    names = [f"{written(n) if n < UNMEASURED else 'an unknown amount'} used" for n in possible]
    return RuleState(rule.name, register.values, tuple(names), True)
