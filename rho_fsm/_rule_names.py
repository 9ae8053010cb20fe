"""Checking that rules name only tools and arguments that exist."""

import difflib
from collections.abc import Collection, Iterable, Sequence

from rho_fsm.core import Rule
from rho_fsm.errors import ConfigError
from rho_fsm.model import ToolSpec


def as_rules(given: Iterable[Rule], what: str = "rules") -> tuple[Rule, ...]:
    """The rules, each once. `what` is the name of the parameter that they were given as."""
    if isinstance(given, Rule | str) or not isinstance(given, Iterable):
        raise ConfigError(f"{what}= takes a list: write {what}=[rules.requires(...)]")
    by_name: dict[str, Rule] = {}
    for rule in given:
        if not isinstance(rule, Rule):
            chart = ": wrap a chart in rules.machine(...)" if hasattr(rule, "states") else ""
            raise ConfigError(f"{what}= takes what rho_fsm.rules makes, not {rule!r}{chart}")
        if by_name.setdefault(rule.name, rule) != rule:
            raise ConfigError(f"two {what} are named {rule.name!r}: give one another name=")
    return tuple(by_name.values())


def check_rules(rules: Sequence[Rule], specs: Sequence[ToolSpec], may_lack_tools: bool) -> None:
    """With `may_lack_tools`, a rule may name a tool that is absent, as after `set_tools`."""
    parameters = {spec.name: spec.parameters.get("properties", {}) for spec in specs}
    for rule in rules:
        for column, tool in enumerate(rule.tools):
            if tool == "*":
                others = [name for name in parameters if rule.column(name) == column]
                known = {each for name in others for each in parameters[name]}
                owner = "no other tool has"
            elif tool in parameters:
                known, owner = set(parameters[tool]), f"the tool {tool!r} does not have"
            elif may_lack_tools:
                continue
            else:
                raise _unknown(rule, "tool", tool, "the agent does not have", parameters)
            for argument in rule.same[column] if rule.same else ():
                if argument not in (*known, "*") and not (may_lack_tools and tool == "*"):
                    raise _unknown(rule, "argument", argument, owner, known)


def _unknown(rule: Rule, kind: str, name: str, owner: str, known: Collection[str]) -> ConfigError:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
    hint = f"the nearest is {nearest[0]!r}" if nearest else f"there is no {kind}"
    return ConfigError(f'the rule "{rule.name}" names the {kind} {name!r}, which {owner}: {hint}')
