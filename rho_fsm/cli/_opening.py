"""Builds the agent that a command's options describe: the user's own, or a new one."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from attrs import evolve

from rho_fsm.base.text import describe
from rho_fsm.cli._loading import own_agent
from rho_fsm.cli._options import POLICY_OPTIONS, AgentOptions
from rho_fsm.errors import RefusedError, RhoError
from rho_fsm.policy import Price
from rho_fsm.runtime import Agent
from rho_fsm.sessions import FileStore, MemoryStore
from rho_fsm.tools import Tool, keep_todos


@contextlib.asynccontextmanager
async def open_agent(
    options: AgentOptions,
    session: FileStore | None = None,
    journal: Path | None = None,
    follow_mcp: bool = True,
) -> AsyncIterator[Agent[Any]]:
    """Open the agent. With `follow_mcp`, its tools change when an MCP server's list does."""
    async with contextlib.AsyncExitStack() as stack:
        agent = None
        if options.agent is not None:
            agent = await stack.enter_async_context(own_agent(options.agent))
        model = agent.model if agent and "model" not in options.typed else options.model_name
        provider, own_tools = options.provider(), agent.tools if agent else []

        def set_tools(added: list[Tool]) -> None:
            if agent and follow_mcp:
                agent.set_tools([*own_tools, *added])

        if close := getattr(provider, "aclose", None):
            stack.push_async_callback(close)
        added = await stack.enter_async_context(options.open_tools(set_tools))
        if agent is None:
            agent = Agent(
                model,
                provider=provider,
                tools=added,
                session=session,
                journal=journal,
                keep_details=keep_todos,
                ledger=options.ledger,
                labels=options.label,
                **options.settings(),
            )
        else:
            changes = _changes(agent, model, options)
            changes |= {"provider": provider} if options.typed & {"model", "base_url"} else {}
            changes |= {"tools": [*own_tools, *added]} if added else {}
            changes |= {"session": session} if session else {}
            changes |= {"journal": journal} if journal else {}
            if changes:
                agent.configure(model, **changes)
        yield await stack.enter_async_context(agent)


def _changes(agent: Agent[Any], model: str, options: AgentOptions) -> dict[str, Any]:
    def typed(*names: str) -> dict[str, Any]:
        return {name: getattr(options, name) for name in names if name in options.typed}

    changes, settings = typed("system", "effort", "ledger"), agent.settings
    if limits := typed(*POLICY_OPTIONS):
        changes["policy"] = evolve(settings["policy"], **limits)
    if options.label:
        changes["labels"] = settings["labels"] | options.label
    if options.price:
        changes["prices"] = {**(settings["prices"] or {}), model: Price(*options.price)}
    if "todo" in options.tool_names and not settings["keep_details"]:
        changes["keep_details"] = keep_todos
    return changes


def keeps_session(agent: Agent[Any]) -> bool:
    return not isinstance(agent.settings["session"], MemoryStore)


@contextlib.contextmanager
def refusing_input(agent: object) -> Iterator[None]:
    """Turn any exception from `check_input` into a refusal, so that no traceback is printed."""
    try:
        yield
    except Exception as error:
        checks = isinstance(agent, Agent) and agent.setup.checks_input
        if checks and not isinstance(error, RhoError):
            raise RefusedError(f"the message was refused: {describe(error)}") from None
        raise
