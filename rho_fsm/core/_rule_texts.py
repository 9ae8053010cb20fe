"""What the model is told when a rule stands in its way: which rule, and what it can do."""

import json
from collections import deque
from collections.abc import Callable, Sequence

from rho_fsm.base.text import clip
from rho_fsm.core._rule import ANY, Rule
from rho_fsm.core._rule_memory import Standing

_DEBTS_LISTED = 10
_STEPS_LISTED = 5
_STATES_SEARCHED = 1_000
_VALUE_CHARS = 200


def refusal(rule: Rule, key: str, standing: Standing, tool: str) -> str:
    column = rule.column(tool)
    assert column is not None
    lead = f'This call was not run, because of the rule "{rule.name}".{_unknown_note(standing)}'
    way = _shortest_path(rule, standing, lambda state: rule.allows(state, column))
    if way is None:
        # Small models are sensitive to these words: see tests/benchmarks/rules_with_a_model.py.
        return f"{lead} Calling it again will fail. Reply to the user in plain text now."
    return f"{lead} First call {_steps(rule, key, way)}. After that, call {tool} again."


def reminder(debts: Sequence[tuple[Rule, str, Standing]]) -> str:
    lines = []
    for rule, key, standing in debts[:_DEBTS_LISTED]:
        way = _shortest_path(rule, standing, rule.may_end_in.__contains__)
        advice = f"Call {_steps(rule, key, way)}." if way else "No call can satisfy it now."
        lines.append(
            f'The rule "{rule.name}" is not yet satisfied.{_unknown_note(standing)} {advice}'
        )
    if more := len(debts[_DEBTS_LISTED:]):
        lines.append(f"There are {more} more like these.")
    return "\n".join(["You cannot finish yet.", *lines])


def _unknown_note(standing: Standing) -> str:
    names = [past.unresolved.name for past in standing.since if past.unresolved]
    return f" The outcome of an earlier call to {names[-1]} is unknown." if names else ""


def _shortest_path(
    rule: Rule, standing: Standing, goal: Callable[[int], bool]
) -> list[list[int]] | None:
    """The fewest allowed calls after which every possible state is a goal.

    Each step lists the columns that would do equally well.
    """
    ways: dict[frozenset[int], list[list[int]]] = {frozenset(standing.states): []}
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


def _steps(rule: Rule, key: str, way: list[list[int]]) -> str:
    steps = [" or ".join(_call(rule, key, column) for column in step) for step in way]
    return ", then ".join(steps[:_STEPS_LISTED]) + (", and so on" if steps[_STEPS_LISTED:] else "")


def _call(rule: Rule, key: str, column: int) -> str:
    tool = "another tool" if rule.tools[column] == ANY else rule.tools[column]
    if not rule.same or rule.same[column] == (ANY,):
        return tool
    values = [
        clip(json.dumps(value, ensure_ascii=False), _VALUE_CHARS) for value in json.loads(key)
    ]
    pairs = [f"{name}={value}" for name, value in zip(rule.same[column], values, strict=True)]
    return f"{tool} with {' and '.join(pairs)}"
