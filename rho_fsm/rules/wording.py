"""What the model is told when a rule stands in its way: which rule, and what it can do."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from rho_fsm import limits
from rho_fsm.base.text import clip
from rho_fsm.base.times import to_datetime
from rho_fsm.outcomes import Objection
from rho_fsm.rules.amounts import UNMEASURED, Number, written
from rho_fsm.rules.registers import RUNNING, History, Latest, Machine, Mark, Total
from rho_fsm.rules.rule import ANY, Fact, Rule

_DEBTS_LISTED = 10
_STEPS_LISTED = 5
_STATES_SEARCHED = 1_000
_VALUE_CHARS = 200
_UNITS = {"day": 86_400_000, "hour": 3_600_000, "minute": 60_000, "second": 1_000}
# Small models are sensitive to these words: see tests/benchmarks/rules_with_a_model.py.
_GIVE_UP = "Calling it again will fail. Reply to the user in plain text now."
TOO_LARGE = f"was too large to keep whole (the limit is {limits.FACT_CHARS:,} characters)"


def refusal(objection: Objection) -> str:
    name = objection.rule.rstrip(".")  # A docstring's sentence has its own full stop.
    return f'This call was not run, because of the rule "{name}". {objection.text}'


def reminder(debts: Sequence[tuple[Rule, Machine]]) -> str:
    lines = []
    for rule, machine in debts[:_DEBTS_LISTED]:
        way = _shortest_path(rule, machine.states(rule, 0), rule.may_end)
        advice = f"Call {_steps(rule, machine, way)}." if way else "No call can satisfy it now."
        lines.append(
            f'The rule "{rule.name}" is not yet satisfied. {_doubt(machine.doubts)}{advice}'
        )
    if more := len(debts[_DEBTS_LISTED:]):
        lines.append(f"There are {more} more like these.")
    return "\n".join(["You cannot finish yet.", *lines])


def forbidden(rule: Rule, machine: Machine, column: int, tool: str, told: str, now: int) -> str:
    """`told` is the text that the rule's condition returned, if any."""
    if rule.form == "only_if":
        return told or "Calling it again with these arguments will fail."
    lead = _doubt(machine.doubts) + (f"{told} " if told else "")
    way = _shortest_path(rule, machine.states(rule, now), lambda state: rule.allows(state, column))
    if way is not None:
        return f"{lead}First call {_steps(rule, machine, way)}. After that, call {tool} again."
    last = max(place.at for place in machine.places)
    return lead + _frees(last + rule.within if rule.within and last < RUNNING else None, now)


def over_limit(
    rule: Rule, total: Total, amount: Number, limit: Number, now: int
) -> tuple[str, dict[str, str]]:
    """The text, and the values behind it."""
    used = total.used(rule, now)[1]
    lead, frees = _doubt(total.doubts), total.frees_at(rule, now, limit - amount)
    values = {"amount": written(amount), "limit": written(limit)}
    if used >= UNMEASURED:
        return f"The amount of an earlier call cannot be worked out. {_frees(frees, now)}", values
    values["used"] = written(used)
    if rule.counts:
        return lead + _frees(frees, now), values
    left = written(max(limit - used, 0))
    lead += f"It asks for {values['amount']}, and {left} of {values['limit']} is left."
    return (f"{lead} {_frees(frees, now)}" if frees else lead), values


def bad_amount(rule: Rule) -> str:
    return f"{f'`{rule.of}`' if rule.of else 'The amount'} must be a finite number, 0 or more."


def missing(fact: Fact, register: Latest | History, tool: str) -> str:
    if isinstance(register, History):
        return f"{_doubt(register.doubts)}The rule cannot be checked until that is known."
    if register.marks and (last := register.marks[-1]).lost:
        return f"The rule needs the result of {last.tool}, which {TOO_LARGE}."
    calls = [_call(each, fact.compared(each), register.values) for each in fact.sources]
    again = " again" if register.marks else ""
    advice = f"First call {' or '.join(calls)}{again}. After that, call {tool} again."
    return _doubt(register.doubts) + advice


def span(milliseconds: int) -> str:
    """A length of time, in the largest unit that gives a whole number."""
    for unit, size in _UNITS.items():
        if milliseconds % size == 0:
            count = milliseconds // size
            return f"{count} {unit}" if count == 1 else f"{count} {unit}s"
    return f"{milliseconds / 1000:g} seconds"


def _frees(at: int | None, now: int) -> str:
    if at is None:
        return _GIVE_UP
    seconds = -(-(at - now) // 1000)
    when = to_datetime(now + seconds * 1000).isoformat(timespec="seconds")
    return f"It frees in {span(seconds * 1000)}, at {when}. Until then it will fail."


def _doubt(marks: Sequence[Mark]) -> str:
    if marks and marks[-1].lacks_key:
        return f"An earlier call to {marks[-1].tool} lacks the argument that the rule compares. "
    return f"The outcome of an earlier call to {marks[-1].tool} is unknown. " if marks else ""


def _shortest_path(
    rule: Rule, start: Sequence[int], goal: Callable[[int], bool]
) -> list[list[int]] | None:
    """The fewest allowed calls after which every possible state is a goal.

    Each step lists the columns that would do equally well.
    """
    ways: dict[frozenset[int], list[list[int]]] = {frozenset(start): []}
    frontier = deque(ways)
    while frontier and len(ways) < _STATES_SEARCHED:
        states = frontier.popleft()
        if all(map(goal, states)):
            return ways[states]
        options: dict[frozenset[int], list[int]] = {}
        for column in range(len(rule.tools)):
            if all(rule.allows(state, column) for state in states):
                targets = frozenset(rule.after(state, column) for state in states)
                options.setdefault(targets, []).append(column)
        for targets, columns in options.items():
            if targets not in ways:
                ways[targets] = [*ways[states], columns]
                frontier.append(targets)
    return None


def _steps(rule: Rule, machine: Machine, way: list[list[int]]) -> str:
    def call(column: int) -> str:
        return _call(rule.tools[column], rule.same[column] if rule.same else (), machine.values)

    steps = [" or ".join(map(call, step)) for step in way]
    return ", then ".join(steps[:_STEPS_LISTED]) + (", and so on" if steps[_STEPS_LISTED:] else "")


def _call(tool: str, names: Sequence[str], values: Sequence[Any]) -> str:
    tool = "another tool" if tool == ANY else tool
    if not names or names == (ANY,):
        return tool
    shown = [clip(json.dumps(value, ensure_ascii=False), _VALUE_CHARS) for value in values]
    return f"{tool} with {' and '.join(f'{n}={v}' for n, v in zip(names, shown, strict=False))}"
