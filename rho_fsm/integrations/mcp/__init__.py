"""The tools of an MCP server, through the official SDK."""

import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager

from rho_fsm.errors import ConfigError, MissingExtraError

try:
    import httpx2

    from rho_fsm.integrations.mcp._server import Server
    from rho_fsm.integrations.mcp._tools import McpTools
    from rho_fsm.integrations.mcp._transport import over_http, over_stdio
except ImportError as error:
    raise MissingExtraError("mcp") from error

__all__ = ["McpTools", "mcp_tools"]


@asynccontextmanager
async def mcp_tools(
    server: Sequence[str | os.PathLike[str]] | str,
    *,
    needs_approval: bool | Collection[str] = False,
    prefix: str = "",
    timeout: float | None = None,
    connect_timeout: float = 60.0,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | None = None,
    auth: httpx2.Auth | None = None,
) -> AsyncIterator[McpTools]:
    """Connect to an MCP server until the block ends, and yield the list of its tools.

    Args:
        server: A command as a list of words, or the URL of a streamable HTTP server.
        needs_approval: True for every tool, or the server's names for those that need it.
        prefix: Put before each name, to tell two servers' tools apart.
        timeout: Seconds that a call may take.
        connect_timeout: Seconds in which the server must start and list its tools.
        env: Variables for the command, which inherits only a few, such as PATH and HOME.
        cwd: The folder in which the command starts.
        headers: Sent with each HTTP request.
        auth: Authenticates each HTTP request: a class of `mcp.client.oauth`, or any `httpx2.Auth`.
    """
    if isinstance(server, str):
        transport = over_http(server, headers or {}, auth)
    elif auth is not None:
        raise ConfigError("auth= is for a server with a URL: give a command its keys in env=")
    else:
        transport = over_stdio(server, env or {}, cwd)
    connection = Server(transport, connect_timeout)
    try:
        listed = await connection.open()
        yield McpTools(connection, listed, prefix, needs_approval, timeout)
    finally:
        await connection.close()
