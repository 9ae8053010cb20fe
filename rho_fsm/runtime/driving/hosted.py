"""Refusing what cannot be upheld for a tool that the vendor runs.

Such a call has already happened when we hear of it. So it can count for an agent's own rules, but
nothing can stop it, and no parent or ledger is asked before it.
"""

from collections.abc import Collection, Iterable, Sequence

from rho_fsm.core import ModelInfo
from rho_fsm.errors import ConfigError
from rho_fsm.model import CODE_EXECUTION, WEB_SEARCH, HostedSpec, Provider
from rho_fsm.rules.rule import ANY, Rule
from rho_fsm.tools import Tool

_ELSE = "or use a tool of your own in its place"


def hosted_among(tools: Iterable[Tool]) -> list[Tool]:
    return [tool for tool in tools if isinstance(tool.spec, HostedSpec)]


def check_provider(provider: Provider, model: ModelInfo, tools: Collection[Tool]) -> None:
    if not (hosted := hosted_among(tools)):
        return
    why_not = getattr(provider, "why_not_hosted", lambda *_: "its provider has no hosted tools")
    if why := why_not(model.id, [tool.spec for tool in tools]):
        names = " and ".join([f"{tool.name}()" for tool in hosted])
        raise ConfigError(f"{model.name!r} cannot have {names}: {why}. Change the model, {_ELSE}")


def check_options(tools: Iterable[Tool]) -> None:
    for tool in hosted_among(tools):
        if tool.name not in (WEB_SEARCH, CODE_EXECUTION):
            raise ConfigError(f"a hosted tool cannot be renamed to {tool.name!r}: leave out name=")
        if tool.needs_approval or tool.approval_check or tool.timeout:
            raise ConfigError(
                f"the vendor runs {tool.name} without asking, so it can have no approval or "
                f"timeout: leave that option out, {_ELSE}"
            )


def check_rules(rules: Sequence[Rule], own: Iterable[Tool], of_children: Iterable[Tool]) -> None:
    for tools, is_own in ((own, True), (of_children, False)):
        for tool in hosted_among(tools):
            for rule in rules:
                if why := _why_not(rule, tool.name, is_own):
                    fix = (
                        f'name the tools in place of "{ANY}"' if ANY in rule.tools else "change it"
                    )
                    raise ConfigError(f'the rule "{rule.name}" {why}: {fix}, {_ELSE}')


def _why_not(rule: Rule, name: str, is_own: bool) -> str | None:
    facts = rule.facts
    if any(fact.column(name) is not None for fact in facts):
        return (
            f"reads a fact about {name}, whose arguments and result the vendor shows only in part"
        )
    if (column := rule.column(name)) is None:
        return None
    if rule.form == "at_most" or any(row[column] is None for row in rule.table):
        return f"could object to a call of {name}, which the vendor runs without asking"
    if rule.scope == "shared":
        return f"is shared, but the vendor runs {name} without the ledger"
    if not is_own:
        return f"follows {name}, which the vendor runs for a sub-agent without telling its parent"
    if rule.same and rule.same[column]:
        return f"compares arguments of {name}, which differ from vendor to vendor"
    return None
