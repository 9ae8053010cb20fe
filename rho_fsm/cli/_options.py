"""The options that `run`, `chat` and `serve` share, and the agent settings that they produce."""

import contextlib
import os
import re
import shlex
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from attrs import field, frozen

from rho_fsm.cli._labels import label_option
from rho_fsm.errors import ConfigError
from rho_fsm.model import Provider
from rho_fsm.policy import Policy, Price
from rho_fsm.rules.rule import Label
from rho_fsm.tools import Tool, workspace_tools

if TYPE_CHECKING:
    from rho_fsm.integrations.mcp import McpTools

F = TypeVar("F", bound=Callable[..., Any])

KEY_VARIABLE = "RHO_API_KEY"
POLICY_OPTIONS = (
    "max_iterations",
    "max_cost",
    "max_output_tokens",
    "max_retries",
    "context_window",
)
_APIS = {"chat": "OpenAIChat", "responses": "OpenAIResponses", "anthropic": "Anthropic"}
_SIGN_IN_SECONDS = 300
_COUNT = click.IntRange(min=1)
_OPTIONS = [
    click.option(
        "--agent",
        metavar="MODULE:NAME",
        help="Your own agent, a function that returns it, or an async context manager that "
        "yields it. Other options change it only if you give them, and --tools and --mcp add to "
        "its tools.",
    ),
    click.option(
        "--model",
        envvar="RHO_MODEL",
        show_envvar=True,
        help="PREFIX:NAME, such as anthropic:claude-sonnet-5-5; with --base-url, any name.",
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
    click.option(
        "--context-window", type=_COUNT, metavar="N", help="The model's context window, in tokens."
    ),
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
    click.option(
        "--mcp-header",
        multiple=True,
        metavar="'[URL ]NAME: VALUE'",
        help="A header for an MCP server; ${VARIABLE} is read from the environment. "
        "May be repeated.",
    ),
    click.option(
        "--mcp-oauth", is_flag=True, help="Sign in through the browser if an MCP server asks."
    ),
    click.option(
        "--yes", is_flag=True, help="Approve each call that its tool asks about. A rule still asks."
    ),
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
        help="The most retries of a failed model call.",
    ),
    click.option(
        "--price",
        type=(float, float),
        metavar="IN OUT",
        help="The model's price, in USD per million tokens.",
    ),
    click.option("--ledger", metavar="FILE|URL", help="The ledger that its sessions share."),
    label_option("Label the session."),
]

# For `run` and `chat`.
file_option = click.option(
    "--file",
    "files",
    multiple=True,
    metavar="PATH",
    help="Attach a PDF, an image or a text to the prompt. May be repeated.",
)
role_option = click.option(
    "--role",
    "roles",
    multiple=True,
    metavar="NAME",
    help="A role in which you approve calls, besides user. May be repeated.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print each event as a line of JSON."
)
journal_option = click.option(
    "--journal",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Record the core's inputs, for `rho-fsm replay`.",
)


def agent_options(command: F) -> F:
    """Add the options to a command, which passes them on as `AgentOptions(**options)`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def typed_options() -> frozenset[str]:
    """Return the names of the options that were given on the command line."""
    context, typed = click.get_current_context(), click.core.ParameterSource.COMMANDLINE
    return frozenset(name for name in context.params if context.get_parameter_source(name) is typed)


@frozen(kw_only=True)
class AgentOptions:
    agent: str | None
    model: str | None
    base_url: str | None
    api: str | None
    context_window: int | None
    effort: str | None
    system: str | None
    tools: str
    cwd: Path
    mcp: tuple[str, ...]
    mcp_header: tuple[str, ...]
    mcp_oauth: bool
    yes: bool
    max_iterations: int
    max_cost: float | None
    max_output_tokens: int | None
    max_retries: int
    price: tuple[float, float] | None
    ledger: str | None
    label: dict[str, Label]
    # Only these options change a user's own agent. Defaults and environment variables do not.
    typed: frozenset[str] = field(factory=typed_options)

    def __attrs_post_init__(self) -> None:
        if self.agent is not None and "cwd" in self.typed and not self.tool_names:
            raise ConfigError("with --agent, --cwd goes with --tools: it is their workspace")

    @property
    def model_name(self) -> str:
        if not self.model and not self.base_url:
            raise ConfigError(
                "no model is given: pass --model, such as --model anthropic:claude-sonnet-5-5, "
                "--base-url for a server of your own, or --agent. `rho-fsm demo` needs none."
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

    def settings(self) -> dict[str, Any]:
        """Return the arguments to `Agent` that the options give, except provider and tools."""
        return {
            "system": self.system,
            "effort": self.effort,
            "policy": Policy(**{name: getattr(self, name) for name in POLICY_OPTIONS}),
            "prices": {self.model_name: Price(*self.price)} if self.price else {},
        }

    @property
    def tool_names(self) -> list[str]:
        if self.agent is not None and "tools" not in self.typed:
            return []
        return [name for name in map(str.strip, self.tools.split(",")) if name not in ("", "none")]

    @contextlib.asynccontextmanager
    async def open_tools(
        self, on_change: Callable[[list[Tool]], object] | None = None
    ) -> AsyncIterator[list[Tool]]:
        """Yield all the tools. When an MCP server's list changes, `on_change` gets the new list."""
        ours = workspace_tools(self.cwd, self.tool_names)
        urls = list(filter(_is_url, self.mcp))
        headers = _headers_by_url(self.mcp_header, urls)
        if self.mcp_oauth and not urls:
            raise ConfigError("--mcp-oauth goes with --mcp URL")
        served: list[McpTools] = []

        def all_tools() -> list[Tool]:
            theirs = [tool for tools in served for tool in tools]
            if both := {tool.name for tool in theirs} & {*self.tool_names}:
                raise ConfigError(
                    f"an MCP server has a tool named {min(both)} too: "
                    "leave ours out of --tools, or pass --tools none"
                )
            return ours + theirs

        async with contextlib.AsyncExitStack() as stack:
            for server in self.mcp:
                opening = self._open_mcp(server, headers.get(server))
                served.append(await stack.enter_async_context(opening))
            if on_change:
                for tools in served:
                    tools.subscribe(lambda _: on_change(all_tools()))
            yield all_tools()

    def _open_mcp(
        self, server: str, headers: dict[str, str] | None
    ) -> "contextlib.AbstractAsyncContextManager[McpTools]":
        from rho_fsm.integrations.mcp import mcp_tools

        options: dict[str, Any] = {}
        if self.mcp_oauth and _is_url(server):
            from mcp.client.oauth import BrowserAuth

            options = {"auth": BrowserAuth("rho-fsm"), "connect_timeout": _SIGN_IN_SECONDS}
        return mcp_tools(_command_or_url(server), needs_approval=True, headers=headers, **options)


def _is_url(server: str) -> bool:
    return server.lower().startswith(("http://", "https://"))


def _command_or_url(server: str) -> str | list[str]:
    if _is_url(server):
        return server
    try:
        # On Windows a backslash is part of a path, and escapes nothing.
        return shlex.split(server.replace("\\", "\\\\") if os.name == "nt" else server)
    except ValueError as error:
        raise ConfigError(f"--mcp {server!r} is not a command: {error}") from None


def _headers_by_url(given: tuple[str, ...], urls: list[str]) -> dict[str, dict[str, str]]:
    """Assign each header to one server. Errors never quote a header, since it may hold a key."""
    headers: dict[str, dict[str, str]] = {url: {} for url in urls}
    for text in given:
        if _is_url(text):
            url, _, text = text.partition(" ")
            if url not in headers:
                raise ConfigError("--mcp-header starts with a URL that no --mcp gives")
        elif len(headers) == 1:
            (url,) = headers
        elif headers:
            raise ConfigError("say which server a header is for: --mcp-header 'URL NAME: VALUE'")
        else:
            raise ConfigError("--mcp-header goes with --mcp URL")
        name, colon, value = text.partition(":")
        if not colon:
            raise ConfigError("--mcp-header takes 'NAME: VALUE', with a colon")
        headers[url][name.strip()] = re.sub(r"\$\{(\w+)\}", _variable, value).strip()
    return headers


def _variable(reference: re.Match[str]) -> str:
    if not (value := os.getenv(reference[1], "").strip()):
        raise ConfigError(f"--mcp-header uses the variable {reference[1]}, which is not set")
    return value
