"""Loads the agent or the list of rules that `MODULE:NAME` names on the command line."""

import asyncio
import contextlib
import difflib
import importlib
import inspect
import os
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar, cast

import click

from rho_fsm.base.text import describe
from rho_fsm.errors import ConfigError, RhoError
from rho_fsm.providers._credentials import KEY_REQUIRED
from rho_fsm.rules import Rule
from rho_fsm.rules.binding import as_rules
from rho_fsm.runtime import Agent

T = TypeVar("T")


@contextlib.asynccontextmanager
async def own_agent(target: str) -> AsyncIterator[Agent[Any]]:
    """`target` names an agent, an async context manager of one, or a function that gives either."""
    async with _opened(target, "app:make") as agent:
        if not isinstance(agent, Agent):
            raise ConfigError(
                f"{target} must be an Agent or must return an Agent, not {type(agent).__name__}"
            )
        yield agent


def load_agent(target: str) -> Agent[Any]:
    """Open `own_agent` for the rest of a command that has no event loop and calls no model."""
    return click.get_current_context().with_resource(_held(own_agent(target)))


def load_rules(target: str) -> tuple[Rule, ...]:
    """`target` names a list of rules, an agent that has some, or a function that returns either."""
    return load_rules_with_agent(target)[0]


def load_rules_with_agent(target: str) -> tuple[tuple[Rule, ...], Agent[Any] | None]:
    value = click.get_current_context().with_resource(_held(_opened(target, "app:RULES")))
    agent = value if isinstance(value, Agent) else None
    value = agent.setup.rules if agent else value
    value = [value] if isinstance(value, Rule) else value
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{target} must be or return a list of rules, not {type(value).__name__}")
    if not value:
        raise ConfigError(f"{target} has no rules, so there is nothing to check")
    return as_rules(value), agent


@contextlib.contextmanager
def _held(opening: contextlib.AbstractAsyncContextManager[T]) -> Iterator[T]:
    """Enter on a loop that then stands still, so that the `deps` which rules read stay open."""

    async def hold() -> None:  # One task enters and leaves, as a task group demands.
        KEY_REQUIRED.set(False)
        async with opening as value:
            entered.set_result(value)
            await leave.wait()

    async def leave_it() -> None:
        leave.set()
        await holder

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        entered: asyncio.Future[T] = runner.get_loop().create_future()
        leave, holder = asyncio.Event(), runner.get_loop().create_task(hold())
        either: list[asyncio.Future[Any]] = [entered, holder]
        # What the user's module prints is kept out of the command's output.
        with contextlib.redirect_stdout(sys.stderr):
            runner.run(asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))
        try:
            yield entered.result() if entered.done() else cast(T, holder.result())
        finally:
            with contextlib.redirect_stdout(sys.stderr):
                runner.run(leave_it())


@contextlib.asynccontextmanager
async def _opened(target: str, example: str) -> AsyncIterator[object]:
    value = _named(target, example)
    async with contextlib.AsyncExitStack() as stack:
        try:
            if callable(value) and not _is_to_be_entered(value):
                value = value()
                value = await value if inspect.isawaitable(value) else value
            if _is_to_be_entered(value):
                value = await stack.enter_async_context(value)
        except RhoError:
            raise
        except Exception as error:
            raise ConfigError(f"{target}() failed: {describe(error)}") from None
        if inspect.isasyncgen(value):
            raise ConfigError(f"{target} yields: put @contextlib.asynccontextmanager above it")
        yield value


def _is_to_be_entered(value: object) -> bool:
    """An agent is entered later, once the options have changed it."""
    return hasattr(type(value), "__aenter__") and not isinstance(value, Agent)


def _named(target: str, example: str) -> Any:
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
    return getattr(module, name)
