"""Checking rules against an agent's tools and labels, so that a slip is an error and not a hole."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from rho_fsm.errors import ConfigError
from rho_fsm.model import ToolSpec
from rho_fsm.rules.rule import ANY, Fact, Function, Label, Rule
from rho_fsm.rules.source import are_confusable
from rho_fsm.schemas.reader import fields_of_result
from rho_fsm.schemas.references import options_of

_NUMBERS = {"integer", "number"}


class RuledTool(Protocol):
    """What rules need to know of a tool."""

    @property
    def spec(self) -> ToolSpec: ...
    @property
    def returns(self) -> Any: ...
    @property
    def received(self) -> Callable[[dict[str, Any]], dict[str, Any]]: ...
    @property
    def values(self) -> Callable[[dict[str, Any]], dict[str, Any]] | None: ...


def as_rules(given: Iterable[Rule], what: str = "rules") -> tuple[Rule, ...]:
    """The rules, each once. `what` is the name of the parameter that they were given as."""
    if isinstance(given, Rule | str) or not isinstance(given, Iterable):
        raise ConfigError(f"{what}= takes a list: write {what}=[rules.requires(...)]")
    by_name: dict[str, Rule] = {}
    by_amount: dict[str, Rule] = {}
    for rule in given:
        if not isinstance(rule, Rule):
            hint = ": wrap a chart in rules.machine(...)" if hasattr(rule, "states") else ""
            hint = hint or (": give a condition to rules.only_if(...)" if callable(rule) else "")
            raise ConfigError(f"{what}= takes what rho_fsm.rules makes, not {rule!r}{hint}")
        first = by_name.setdefault(rule.name, rule)
        if first != rule or any(map(are_confusable, first.functions, rule.functions)):
            raise ConfigError(f"two {what} are named {rule.name!r}: give one another name=")
        if amount := rule.amount_by:  # Amounts are stored under their function's digest.
            earlier = by_amount.setdefault(amount.digest, rule)
            if earlier.amount_by and are_confusable(earlier.amount_by, amount):
                raise ConfigError(
                    f'the of= functions of "{earlier.name}" and "{rule.name}" differ only in '
                    "objects that they use: bind a text or a number that tells them apart, as in "
                    "lambda cents, unit=unit: ..."
                )
    return tuple(by_name.values())


def as_labels(given: Mapping[str, Label] | None) -> dict[str, Label]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f'labels= takes a dict, such as {{"customer": "c7"}}, not {given!r}')
    for name, value in (given or {}).items():
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        if not isinstance(name, str) or not (type(value) is str or is_number):
            raise ConfigError(f"the label {name!r} must be a text or a number, not {value!r}")
    return dict(given or {})


def labels_read(rule: Rule) -> list[str]:
    return [*rule.labels, *(fact.name for fact in rule.facts if fact.kind == "label")]


def check_labels(rules: Sequence[Rule], labels: Collection[str]) -> None:
    for rule in rules:
        for name in labels_read(rule):
            if name not in labels:
                raise ConfigError(
                    f'the rule "{rule.name}" needs the label {name!r}, which the agent lacks: '
                    f"pass labels={{{name!r}: ...}}"
                )


def check_rules(rules: Sequence[Rule], tools: Iterable[RuledTool], may_lack_tools: bool) -> None:
    """With `may_lack_tools`, a rule may name a tool that is absent, as after `set_tools`.

    Tools of one name may come several times, from an agent and from its descendants.
    """
    given = list(tools)
    for rule in rules:
        _Check(rule, given, may_lack_tools).run()


class _Check:
    def __init__(self, rule: Rule, tools: list[RuledTool], may_lack_tools: bool) -> None:
        self._rule, self._tools, self._may_lack_tools = rule, tools, may_lack_tools

    def run(self) -> None:
        rule, compared = self._rule, []
        for column in range(len(rule.tools)):
            tools, names = self._in_column(rule, column), rule.same[column] if rule.same else ()
            if rule.tools[column] == ANY and column not in rule.undoing:
                self._some_have(tools, [name for name in names if name != ANY])
            elif column not in rule.undoing or not rule.allows(0, column):
                self._all_have(tools, names, rule.takes_key_from_result(column))
            compared += [(tool, names) for tool in tools]
            if rule.form == "at_most" or any(row[column] is None for row in rule.table):
                self._judged(tools)
        self._comparable(compared)

    def _judged(self, tools: list[RuledTool]) -> None:
        if name := self._rule.of:
            self._all_have(tools, [name])
            for tool in tools:
                kinds = _kinds(_parameters(tool)[name], tool)
                if kinds and kinds.isdisjoint({*_NUMBERS, "string"}):
                    raise self._error(f"sums {name!r} of {tool.spec.name!r}, which is no number")
        for function in self._rule.functions:
            self._function(function, tools)

    def _function(self, function: Function, judged: list[RuledTool]) -> None:
        for each in function.parameters:
            if each.fact:
                self._fact(each.fact, judged)
            elif not each.optional:
                self._all_have(judged, [each.name])
            elif not any(each.name in _parameters(tool) for tool in judged):
                self._refuse_slip(function, each.name, judged)

    def _refuse_slip(self, function: Function, name: str, judged: list[RuledTool]) -> None:
        """A default may bind a constant, as in a loop, or may hide a misspelt argument."""
        known = {each for tool in judged for each in _parameters(tool)}
        unused = known - {each.name for each in function.parameters}
        if _nearest(name, unused, cutoff=0.75):
            raise self._unknown("argument", name, "none of its tools has", unused)

    def _fact(self, fact: Fact, judged: list[RuledTool]) -> None:
        compared = [(tool, fact.compared(tool.spec.name)) for tool in judged]
        for tool, names in compared:
            if fact.same and not names:
                raise self._error(f"must say in same= which argument of {tool.spec.name!r} to use")
            self._all_have([tool], names)
        for column in range(len(fact.tools)):
            for tool in self._in_column(fact, column):
                compared.append((tool, names := fact.compared(tool.spec.name)))
                if fact.tools[column] != ANY and column not in fact.undoing:
                    self._all_have([tool], names, or_in_result=True)
        self._comparable(compared)

    def _in_column(self, watch: Rule | Fact, column: int) -> list[RuledTool]:
        found = [tool for tool in self._tools if watch.column(tool.spec.name) == column]
        if not (found or self._may_lack_tools or watch.tools[column] == ANY):
            known = [tool.spec.name for tool in self._tools]
            raise self._unknown("tool", watch.tools[column], "the agent does not have", known)
        return found

    def _all_have(
        self, tools: list[RuledTool], names: Sequence[str], or_in_result: bool = False
    ) -> None:
        for tool in tools:
            fields = fields_of_result(tool.returns) if or_in_result else set()
            known = {*_parameters(tool), *(fields or ())}
            for name in names if fields is not None else ():
                if name not in known and name != ANY:
                    owner = f"the tool {tool.spec.name!r} does not have"
                    raise self._unknown("argument", name, owner, known)

    def _some_have(self, tools: list[RuledTool], names: Sequence[str]) -> None:
        known = {name for tool in tools for name in _parameters(tool)}
        for name in () if self._may_lack_tools else names:
            if name not in known:
                raise self._unknown("argument", name, "no other tool has", known)

    def _comparable(self, compared: list[tuple[RuledTool, tuple[str, ...]]]) -> None:
        seen: dict[int, dict[frozenset[str], str]] = {}
        for tool, names in compared:
            for place, name in enumerate(names):
                if not (kinds := _kinds(_parameters(tool).get(name), tool)):
                    continue
                this = f"{name!r} of {tool.spec.name!r} ({' or '.join(sorted(kinds))})"
                for other_kinds, other in seen.setdefault(place, {}).items():
                    if not any(_may_be_equal(a, b) for a in kinds for b in other_kinds):
                        raise self._error(f"compares {other} with {this}, which are never equal")
                seen[place].setdefault(kinds, this)

    def _unknown(self, kind: str, name: str, owner: str, known: Collection[str]) -> ConfigError:
        nearest = _nearest(name, known, cutoff=0)
        hint = f"the nearest is {nearest[0]!r}" if nearest else f"there is no {kind}"
        return self._error(f"names the {kind} {name!r}, which {owner}: {hint}")

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f'the rule "{self._rule.name}" {problem}')


def _parameters(tool: RuledTool) -> dict[str, Any]:
    parameters: dict[str, Any] = tool.spec.parameters.get("properties", {})
    return parameters


def _kinds(schema: Any, tool: RuledTool) -> frozenset[str]:
    """The kinds of value that a schema takes, apart from null. Empty if it may take any."""
    kinds: set[str] = set()
    for option in options_of(schema, tool.spec.parameters):
        is_formatted = option.get("format") in ("uuid", "date", "date-time")
        named = option["format"] if is_formatted else option.get("type", "any")
        kinds.update(map(str, named if isinstance(named, list) else [named]))
    return frozenset() if "any" in kinds else frozenset(kinds - {"null"})


def _may_be_equal(one: str, other: str) -> bool:
    pair = {one, other}
    if "string" in pair:  # A text may spell any scalar.
        return pair.isdisjoint({"array", "object"})
    return one == other or pair <= _NUMBERS


def _nearest(name: str, known: Collection[str], cutoff: float) -> list[str]:
    from difflib import get_close_matches  # Every program loads this module, and few get here.

    return get_close_matches(name, known, n=1, cutoff=cutoff)
