"""The calls that a model could make under a set of rules, reduced to the fewest tools and values.

Rules only compare values for equality, so each value is represented by a number. Arguments that
some rule compares with each other form a *family*, and share one range of numbers.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from rho_fsm.core import ToolInfo
from rho_fsm.model import ToolSpec
from rho_fsm.rules import Rule

OTHER = -1  # Stands for any value that the search does not track.
Value: TypeAlias = tuple[int, int]  # A family, and a number.
Key: TypeAlias = tuple[Value | str, ...]  # With same="*", the tool's name comes first.


class Known(NamedTuple):
    """One of the agent's tools."""

    info: ToolInfo
    spec: ToolSpec

    @property
    def parameters(self) -> dict[str, Any]:
        properties: dict[str, Any] = self.spec.parameters.get("properties", {})
        return properties


class Touch(NamedTuple):
    """How a tool's calls affect one rule."""

    rule: int
    column: int
    arguments: tuple[int, ...]  # Which of the tool's compared arguments form the key, by position.
    prefix: tuple[str, ...] = ()


class Action(NamedTuple):
    """A tool that represents all the tools that the rules treat the same way."""

    tool: Known
    alike: tuple[str, ...]
    names: tuple[str, ...]  # The names of its compared arguments.
    families: tuple[int, ...]
    touches: tuple[Touch, ...]
    spare: str | None  # An argument that gets a new value each time, to get past same="*".


class Call(NamedTuple):
    action: Action
    numbers: tuple[int, ...]

    def key(self, touch: Touch) -> Key:
        families = self.action.families
        return (*touch.prefix, *[(families[at], self.numbers[at]) for at in touch.arguments])


def actions_of(
    rules: Sequence[Rule], tools: Sequence[Known], exact: Rule | None = None
) -> list[Action]:
    """The tools that the rules govern, one for each kind. `exact` is a claim among the rules."""
    families, kinds = _families(rules, tools), dict[Any, Action]()
    for tool in tools:
        action = _action(rules, tool, families, exact)
        effects = tuple(
            (touch._replace(column=0), tuple(row[touch.column] for row in rules[touch.rule].table))
            for touch in action.touches
        )
        kind = (effects, action.families, _always_asks(tool))
        if any(rule.column(tool.info.name) is not None for rule in rules):
            first = kinds.setdefault(kind, action)
            kinds[kind] = first._replace(alike=(*first.alike, tool.info.name))
    return list(kinds.values())


def calls_of(actions: Sequence[Action], numbers: dict[int, list[int]]) -> Iterator[Call]:
    """Every call whose arguments are from `numbers`, by family."""
    for action in actions:
        for chosen in itertools.product(*[numbers[family] for family in action.families]):
            yield Call(action, chosen)


def values_needed(actions: Sequence[Action]) -> dict[int, int]:
    """For each family, the largest number of its values that one call can use."""
    needed: dict[int, int] = {}
    for action in actions:
        for family in action.families:
            needed[family] = max(needed.get(family, 0), action.families.count(family))
    return needed


def arguments_of(call: Call, serial: int = 0) -> dict[str, Any]:
    """The compared arguments, as values of the types that the tool takes."""
    action, numbers = call.action, dict(zip(call.action.names, call.numbers, strict=True))
    numbers |= {action.spare: serial} if action.spare else {}
    return {name: _example(action.tool.parameters.get(name), n) for name, n in numbers.items()}


def always_asks(action: Action) -> bool:
    return _always_asks(action.tool)


def _always_asks(tool: Known) -> bool:
    return tool.info.needs_approval and not tool.info.asks_by_call


def _compared(rule: Rule, tool: Known) -> tuple[str, ...] | None:
    """The arguments by which the rule tells the tool's calls apart, or None if it ignores them."""
    if (column := rule.column(tool.info.name)) is None:
        return None
    names = rule.same[column] if rule.same else ()
    return names if names == ("*",) or set(names) <= set(tool.parameters) else None


def _action(
    rules: Sequence[Rule], tool: Known, families: dict[tuple[str, str], int], exact: Rule | None
) -> Action:
    name, compared = tool.info.name, [_compared(rule, tool) for rule in rules]
    named = [each for names in compared if names and names != ("*",) for each in names]
    names = list(dict.fromkeys(named))
    spare = next((each for each in tool.parameters if each not in names), None)
    whole = [rule for rule, each in zip(rules, compared, strict=True) if each == ("*",)]
    # A model can always evade a same="*" rule by changing an argument that no other rule compares.
    evades = spare is not None and all(
        _allows_any_new_call(r, name) and r is not exact for r in whole
    )
    if whole and spare and not evades:
        names.append(spare)
    touches = []
    for index, (rule, arguments) in enumerate(zip(rules, compared, strict=True)):
        column = rule.column(name)
        if column is None or arguments is None:
            continue
        if arguments != ("*",):
            touches.append(Touch(index, column, tuple(map(names.index, arguments))))
        elif not evades:
            touches.append(Touch(index, column, tuple(range(len(names))), (name,)))
    found = tuple(families.setdefault((name, each), len(families)) for each in names)
    return Action(
        tool, (), tuple(names), found, tuple(touches), spare if whole and evades else None
    )


def _allows_any_new_call(rule: Rule, tool: str) -> bool:
    column = rule.column(tool) or 0
    return rule.allows(0, column) and rule.may_end(rule.after(0, column))


def _families(rules: Sequence[Rule], tools: Sequence[Known]) -> dict[tuple[str, str], int]:
    families: dict[tuple[str, str], int] = {}
    for rule in rules:
        compared = [(tool.info.name, _compared(rule, tool)) for tool in tools]
        keyed = [
            [(tool, n) for n in names] for tool, names in compared if names and names != ("*",)
        ]
        for linked in zip(*keyed, strict=True):
            merged = {families.setdefault(each, len(families)) for each in linked}
            families = {
                k: min(merged) if family in merged else family for k, family in families.items()
            }
    return families


def _example(schema: Any, number: int) -> Any:
    """A value that fits a plain schema, and differs for each number."""
    schema = schema if isinstance(schema, dict) else {}
    schema = next(iter(schema.get("anyOf", ())), schema)
    kind, choices = schema.get("type"), schema.get("enum", ())
    if number < len(choices):
        return choices[number]
    if kind in ("integer", "number"):
        return int(max(schema.get("minimum", 1), schema.get("exclusiveMinimum", 0) + 1)) + number
    if kind == "boolean" and number < 2:
        return not number
    if kind == "array":
        return [_example(schema.get("items"), number)]
    if schema.get("format") == "uuid":
        return f"00000000-0000-4000-8000-{number + 1:012}"
    return {"value": number + 1} if kind == "object" else str(number + 1)
