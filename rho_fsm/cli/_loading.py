"""Loads the agent or the list of rules that `MODULE:NAME` names on the command line."""

import asyncio
import contextlib
import difflib
import importlib
import inspect
import os
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from rho_fsm.base.text import describe
from rho_fsm.errors import ConfigError, RhoError
from rho_fsm.rules import Rule
from rho_fsm.rules.binding import as_rules
from rho_fsm.runtime import Agent

T = TypeVar("T")


async def make_agent(target: str) -> Agent[Any]:
    """`target` names an agent, or a function without parameters that returns one."""
    agent = await _value_of(target, "app:make")
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"{target} must be an Agent or must return an Agent, not {type(agent).__name__}"
        )
    return agent


def load_agent(target: str) -> Agent[Any]:
    """Call `make_agent` from a command that has no event loop."""
    return _quietly(make_agent(target))


def load_rules(target: str) -> tuple[Rule, ...]:
    """`target` names a list of rules, an agent that has some, or a function that returns either."""
    return load_rules_with_agent(target)[0]


def load_rules_with_agent(target: str) -> tuple[tuple[Rule, ...], Agent[Any] | None]:
    value = _quietly(_value_of(target, "app:RULES"))
    agent = value if isinstance(value, Agent) else None
    value = agent.setup.rules if agent else value
    value = [value] if isinstance(value, Rule) else value
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{target} must be or return a list of rules, not {type(value).__name__}")
    if not value:
        raise ConfigError(f"{target} has no rules, so there is nothing to check")
    return as_rules(value), agent


def _quietly(loading: Coroutine[Any, Any, T]) -> T:
    """Keep what the user's module prints out of the command's output."""
    with contextlib.redirect_stdout(sys.stderr):
        return asyncio.run(loading)


async def _value_of(target: str, example: str) -> object:
    module_name, _, name = target.partition(":")
    if not module_name or not name:
        raise ConfigError(
            f"expected MODULE:NAME or MODULE:FACTORY, such as {example}, not {target!r}"
        )
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        hint = " (leave out the .py)" if module_name.endswith(".py") else ""
        raise ConfigError(f"cannot import {module_name!r}{hint}: {describe(error)}") from None
    if not hasattr(module, name):
        nearest = difflib.get_close_matches(name, list(vars(module)), n=1)
        hint = f": the nearest is {nearest[0]!r}" if nearest else ""
        raise ConfigError(f"{module_name} has no function {name!r}, and no such value{hint}")
    value = getattr(module, name)
    if not callable(value):
        return value
    try:
        made = value()
        return await made if inspect.isawaitable(made) else made
    except RhoError:
        raise
    except Exception as error:
        raise ConfigError(f"{target}() failed: {describe(error)}") from None
