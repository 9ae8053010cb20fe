"""The options that give `check` and `view` some rules, and what those need beside a recording."""

import functools
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import click
from attrs import frozen

from rho_fsm.cli._labels import label_option
from rho_fsm.errors import ConfigError
from rho_fsm.rules import Rule
from rho_fsm.rules.rule import Label

_OPTIONS = (
    click.option("--rules", metavar="MODULE:NAME", help="A list of rules, or an agent with some."),
    click.option(
        "--agent",
        metavar="MODULE:NAME",
        help="An agent whose tools give values their types, and whose deps conditions get. "
        "Without --rules, its rules are used.",
    ),
    label_option("A label, for conversations that lack it."),
    click.option(
        "--now", metavar="TIME", help="The time, for a file that has none: 2030-01-31T12:00 (UTC)."
    ),
)


@frozen
class GivenRules:
    rules: Sequence[Rule]
    needs: dict[str, Any]  # `tools`, `labels`, `now` and `deps`, as `rules.audit` takes them.


def rule_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options. The command gets them as `given`, which is None if there are no rules."""

    @functools.wraps(command)
    def with_rules(
        rules: str | None,
        agent: str | None,
        label: dict[str, Label],
        now: str | None,
        **others: Any,
    ) -> None:
        if rules is None and agent is None and (label or now):
            raise ConfigError("--label and --now are for rules: add --rules MODULE:NAME")
        command(given=_given(rules, agent, label, now), **others)

    return functools.reduce(lambda made, option: option(made), reversed(_OPTIONS), with_rules)


def _given(
    target: str | None, agent_target: str | None, labels: dict[str, Label], now: str | None
) -> GivenRules | None:
    if (target := agent_target if target is None else target) is None:
        return None
    # Imported late, because it loads the whole runtime.
    from rho_fsm.cli._loading import load_agent, load_rules_with_agent

    needs: dict[str, Any] = {"labels": labels, "now": _time(now)}
    rules, agent = load_rules_with_agent(target)
    if agent_target is not None and (agent is None or agent_target != target):
        agent = load_agent(agent_target)
    if agent is not None:
        needs |= {"tools": agent.ruled_tools, "deps": agent.adapters.deps}
    return GivenRules(rules, needs)


def _time(text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"--now takes a time such as 2030-01-31T12:00, not {text!r}") from None
