"""The options that `run` and `serve` share, and the agent settings that they amount to."""

import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from attrs import evolve, frozen

from rho_fsm.errors import ConfigError
from rho_fsm.model import Provider
from rho_fsm.policy import Policy, Price
from rho_fsm.tools import Tool, workspace_tools

F = TypeVar("F", bound=Callable[..., Any])

KEY_VARIABLE = "RHO_API_KEY"
_APIS = {"chat": "OpenAIChat", "responses": "OpenAIResponses", "anthropic": "Anthropic"}
_COUNT = click.IntRange(min=1)
_OPTIONS = [
    click.option(
        "--model",
        envvar="RHO_MODEL",
        show_envvar=True,
        help="PREFIX:NAME, such as anthropic:claude-sonnet-4-5; with --base-url, any name.",
    ),
    click.option(
        "--base-url",
        metavar="URL",
        help=f"A compatible server. Its key, if it needs one, is read from {KEY_VARIABLE}.",
    ),
    click.option(
        "--api",
        type=click.Choice(list(_APIS)),
        help="The protocol that the server speaks.  [default: chat]",
    ),
    click.option("--context-window", type=_COUNT, metavar="N", help="In tokens."),
    click.option("--effort", help="Reasoning effort, such as low or high."),
    click.option("--system", help="The system prompt."),
    click.option(
        "--tools",
        default="read",
        show_default=True,
        metavar="A,B",
        help="Any of read, write, edit, bash, todo; or none.",
    ),
    click.option(
        "--cwd",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        default=".",
        help="The tools' workspace.",
    ),
    click.option(
        "--mcp",
        multiple=True,
        metavar="COMMAND|URL",
        help="Add an MCP server's tools, which need approval. May be repeated.",
    ),
    click.option("--yes", is_flag=True, help="Approve every tool call."),
    click.option(
        "--max-iterations",
        type=_COUNT,
        default=Policy().max_iterations,
        metavar="N",
        help="The most turns in a run.",
    ),
    click.option(
        "--max-cost",
        type=click.FloatRange(min=0),
        metavar="USD",
        help="The most that a run may cost.",
    ),
    click.option(
        "--max-output-tokens", type=_COUNT, metavar="N", help="The most tokens in a reply."
    ),
    click.option(
        "--max-retries",
        type=click.IntRange(min=0),
        default=Policy().max_retries,
        metavar="N",
        help="Of a failed model call.",
    ),
    click.option(
        "--price",
        type=(float, float),
        metavar="IN OUT",
        help="The model's price, in USD per million tokens.",
    ),
]


def agent_options(command: F) -> F:
    """Add the options to a command, which passes them on as `AgentOptions(**options)`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@frozen(kw_only=True)
class AgentOptions:
    model: str | None
    base_url: str | None
    api: str | None
    context_window: int | None
    effort: str | None
    system: str | None
    tools: str
    cwd: Path
    mcp: tuple[str, ...]
    yes: bool
    max_iterations: int
    max_cost: float | None
    max_output_tokens: int | None
    max_retries: int
    price: tuple[float, float] | None

    @property
    def model_name(self) -> str:
        if not self.model and not self.base_url:
            raise ConfigError(
                "no model is given: pass --model, such as --model anthropic:claude-sonnet-4-5, "
                "or --base-url for a server of your own. `rho-fsm demo` needs neither."
            )
        return self.model or "default"

    @property
    def adapter(self) -> str:
        return _APIS[self.api or "chat"]

    def provider(self) -> Provider | None:
        if self.base_url is None:
            if self.api:
                raise ConfigError(
                    "--api goes with --base-url; otherwise the model's prefix decides"
                )
            return None
        from rho_fsm import providers

        adapter = getattr(providers, self.adapter)
        provider: Provider = adapter(
            base_url=self.base_url, api_key=os.getenv(KEY_VARIABLE) or None
        )
        return provider

    def policy(self) -> Policy:
        return Policy(
            max_iterations=self.max_iterations,
            max_cost=self.max_cost,
            max_output_tokens=self.max_output_tokens,
            max_retries=self.max_retries,
            context_window=self.context_window,
        )

    def prices(self) -> dict[str, Price]:
        return {self.model_name: Price(*self.price)} if self.price else {}

    @property
    def tool_names(self) -> list[str]:
        return [name for name in map(str.strip, self.tools.split(",")) if name not in ("", "none")]

    @contextlib.asynccontextmanager
    async def open_tools(self) -> AsyncIterator[list[Tool]]:
        tools = workspace_tools(self.cwd, self.tool_names)
        async with contextlib.AsyncExitStack() as servers:
            for server in self.mcp:
                from rho_fsm.integrations.mcp import mcp_tools

                opening = mcp_tools(_command_or_url(server), needs_approval=True)
                served = await servers.enter_async_context(opening)
                if both := {tool.name for tool in served} & {*self.tool_names}:
                    raise ConfigError(
                        f"an MCP server has a tool named {min(both)} too: "
                        "leave ours out of --tools, or pass --tools none"
                    )
                tools += served
            yield [evolve(tool, needs_approval=False) for tool in tools] if self.yes else tools


def _command_or_url(server: str) -> str | list[str]:
    try:
        return server if server.startswith(("http://", "https://")) else shlex.split(server)
    except ValueError as error:
        raise ConfigError(f"--mcp {server!r} is not a command: {error}") from None
