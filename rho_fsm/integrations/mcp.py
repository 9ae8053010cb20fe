"""The tools of an MCP server, through the official SDK."""

import asyncio
import hashlib
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from attrs import evolve

from rho_fsm import limits
from rho_fsm._text import describe, plain
from rho_fsm._tool_schema import NAME_CHARS, NAME_LENGTH
from rho_fsm.errors import ConfigError, MissingExtraError
from rho_fsm.messages import Image, ToolOutput
from rho_fsm.tools import Tool, ToolContext, external_tool, to_tool

try:
    import anyio
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client, types
    from mcp.client.streamable_http import streamable_http_client
except ImportError as error:
    raise MissingExtraError("mcp") from error

__all__ = ["mcp_tools"]

_MAX_PAGES = 1_000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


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
) -> AsyncIterator[list[Tool]]:
    """Connect to an MCP server for the length of the block, and give its tools.

    Args:
        server: A command as a list of words, or the URL of a streamable HTTP server.
        needs_approval: True for every tool, or the server's names for those that need it.
        prefix: Put before each name, to tell two servers' tools apart.
        timeout: Seconds that a call may take.
        connect_timeout: Seconds in which the server must start and list its tools.
        env: Variables for the command, which inherits only a few, such as PATH and HOME.
        cwd: The folder in which the command starts.
        headers: Sent with each HTTP request.
    """
    if isinstance(server, str):
        connection = _Connection(_host(server), _http(server, headers))
    elif words := [os.fspath(word) for word in server]:
        launch = StdioServerParameters(
            command=words[0], args=words[1:], env=dict(env or {}), cwd=Path(cwd or ".")
        )
        # The real stderr: a notebook's stand-in has no descriptor for a process to inherit.
        connection = _Connection(words[0], stdio_client(launch, sys.__stderr__ or sys.stderr))
    else:
        raise ConfigError("the MCP server's command is empty: give a list such as ['my-server']")
    try:
        listed = await connection.open(connect_timeout)
        names = _legal_names([item.name for item in listed], prefix)
        guarded = _guarded(needs_approval, names)
        yield [
            to_tool(connection.tool(item, names[item.name], item.name in guarded, timeout))
            for item in listed
        ]
    finally:
        await connection.close()


def _host(url: str) -> str:
    """What errors call the server. The rest of a URL may hold a secret."""
    if not re.match(r"(?i)https?://[^/?#]", url):
        raise ConfigError(
            "an MCP server is an http(s) URL, or a command as a list: ['python', 'server.py']"
        )
    try:
        return urlsplit(url).netloc.rpartition("@")[2]
    except ValueError as error:
        raise ConfigError(f"the MCP server's URL is not valid: {error}") from None


@asynccontextmanager
async def _http(url: str, headers: Mapping[str, str] | None) -> AsyncIterator[Any]:
    async with (
        httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(30, read=300)) as http,
        streamable_http_client(
            url,
            http_client=http,
            max_sse_event_size=limits.SSE_EVENT_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


class _Connection:
    """Holds the SDK's client in a task of its own. It must be closed by the task that opened it,
    and its task groups would otherwise cancel the user's block and wrap its exceptions.
    """

    def __init__(self, label: str, transport: AbstractAsyncContextManager[Any]) -> None:
        self._label = f"the MCP server {label}"
        self._client = Client(transport)
        self._listed: asyncio.Future[list[types.Tool]] = asyncio.Future()
        self._closing = asyncio.Event()
        self._opening = anyio.CancelScope()
        self._holder = asyncio.create_task(self._hold())

    async def _hold(self) -> Exception | None:
        try:
            with self._opening:
                async with self._client:
                    self._listed.set_result(await self._list())
                    await self._closing.wait()
        except Exception as error:
            return error
        return None

    async def _list(self) -> list[types.Tool]:
        found: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            found |= {item.name: item for item in page.tools}
            if not (cursor := page.next_cursor):
                return list(found.values())
        raise ConfigError(f"its list of tools has more than {_MAX_PAGES} pages")

    async def open(self, timeout: float) -> list[types.Tool]:
        outcomes: list[asyncio.Future[Any]] = [self._listed, self._holder]
        await asyncio.wait(outcomes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._listed.done():
            return self._listed.result()
        if self._holder.done() and (error := self._holder.result()):
            raise ConfigError(f"cannot connect to {self._label}: {_cause(error)}") from error
        raise ConfigError(
            f"{self._label} did not answer in {timeout:g} seconds: "
            "check that it speaks MCP, or raise connect_timeout"
        )

    async def close(self) -> None:
        self._closing.set()
        if not self._listed.done():
            self._opening.cancel()  # Unlike Task.cancel, this lets the SDK end its process.
        await asyncio.wait([self._holder])

    def tool(self, listed: types.Tool, name: str, guarded: bool, timeout: float | None) -> Tool:
        async def invoke(arguments: dict[str, Any], ctx: ToolContext) -> ToolOutput:
            return await self._call(listed.name, arguments, ctx)

        declared = external_tool(
            name, listed.description or listed.title or "", listed.input_schema
        )
        return evolve(
            declared, external=False, invoke=invoke, needs_approval=guarded, timeout=timeout
        )

    async def _call(self, name: str, arguments: dict[str, Any], ctx: ToolContext) -> ToolOutput:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            ctx.update({"progress": progress, "total": total, "message": message})

        if self._closing.is_set() or self._holder.done():
            return ToolOutput(f"the connection to {self._label} is closed", is_error=True)
        if asyncio.get_running_loop() is not self._holder.get_loop():
            raise ConfigError("MCP tools work on the loop that opened them: use `await agent.run`")
        try:
            result = await self._client.call_tool(name, plain(arguments), progress_callback=report)
        except Exception as error:
            return ToolOutput(f"the call to {self._label} failed: {_cause(error)}", is_error=True)
        return _output(result)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or describe(error)


def _guarded(needs_approval: bool | Collection[str], names: Collection[str]) -> Collection[str]:
    if isinstance(needs_approval, bool):
        return names if needs_approval else ()
    wanted = [needs_approval] if isinstance(needs_approval, str) else needs_approval
    for name in wanted:
        if name not in names:  # A slip of the pen must not leave a tool unguarded.
            raise ConfigError(f"needs_approval names {name!r}; the server has {', '.join(names)}")
    return wanted


def _legal_names(names: list[str], prefix: str) -> dict[str, str]:
    """A name that is too long, or that would clash once changed, ends in a hash of itself."""
    legal = {}
    taken = {prefix + name for name in names}
    for name in names:
        changed = re.sub(f"[^{NAME_CHARS}]", "_", prefix + name)
        if not 0 < len(changed) <= NAME_LENGTH or (changed != prefix + name and changed in taken):
            digest = hashlib.sha256(name.encode()).hexdigest()[:8]
            changed = f"{changed[: NAME_LENGTH - len(digest) - 1]}_{digest}"
        taken.add(changed)
        legal[name] = changed
    return legal


def _output(result: types.CallToolResult) -> ToolOutput:
    texts, images = [], []
    for block in result.content:
        item = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(item, types.TextContent | types.TextResourceContents):
            texts.append(item.text)
        elif isinstance(item, types.ResourceLink):
            texts.append(f"[{item.name}: {item.uri}]")
        elif item.mime_type in _IMAGE_TYPES:
            data = item.blob if isinstance(item, types.BlobResourceContents) else item.data
            images.append(Image(data, item.mime_type))
        else:
            texts.append(f"[Content of type {item.mime_type} cannot be shown.]")
    structured = result.structured_content
    if structured is not None and not texts:
        texts.append(json.dumps(structured, ensure_ascii=False, separators=(",", ":")))
    return ToolOutput("\n".join(texts), details=structured, is_error=result.is_error, images=images)
