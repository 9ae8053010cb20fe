"""Calls an MCP server's tools, reconnects to it, and follows changes to its list of tools."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import httpx2
from attrs import evolve
from mcp import types
from mcp.client.oauth import OAuthError
from mcp.client.subscriptions import ListenNotSupportedError
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from rho_fsm.errors import ConfigError, ToolError, UnknownOutcomeError
from rho_fsm.integrations.mcp._content import output_of
from rho_fsm.integrations.mcp._session import Session, cause_of
from rho_fsm.integrations.mcp._transport import Delivery, Transport, delivery
from rho_fsm.messages import ToolOutput
from rho_fsm.tools import ToolContext

_log = logging.getLogger("rho_fsm")
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# The errors with which a server turns a request away before any tool runs.
_TURNED_AWAY = (
    types.METHOD_NOT_FOUND,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
)
_LISTEN_AGAIN_SECONDS = (1, 60)  # The first wait, which doubles, and the longest.


class Server:
    """One MCP server. It is new until `open`, and then open until `close`.

    While it is open, a lost HTTP session is replaced when it is next needed. A command is never
    restarted, because its in-memory state would be lost without anyone knowing. After `follow`, the
    tools are listed again whenever they may have changed.
    """

    def __init__(self, transport: Transport, connect_timeout: float) -> None:
        self._transport, self._connect_timeout = transport, connect_timeout
        self.label = transport.label
        self._loop = asyncio.get_running_loop()
        self._sessions: list[Session] = []  # The last is the current one.
        self._connecting, self._listing = asyncio.Lock(), asyncio.Lock()
        self._on_list: Callable[[list[types.Tool]], None] | None = None
        self._queued_listing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def open(self) -> list[types.Tool]:
        session = Session(self._transport, self._list_soon)
        self._sessions = [*(each for each in self._sessions if not each.holder.done()), session]
        return await session.opened(self._connect_timeout)

    @property
    def instructions(self) -> str | None:
        return self._sessions[-1].client.instructions

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for session in self._sessions:
            session.close()
        if ending := [*self._tasks, *(session.holder for session in self._sessions)]:
            await asyncio.wait(ending)

    async def call(self, name: str, arguments: dict[str, Any], ctx: ToolContext) -> ToolOutput:
        """Call a tool. Without a result, it raises `ToolError` or `UnknownOutcomeError`."""

        async def report(progress: float, total: float | None, message: str | None) -> None:
            record.progressed = True
            ctx.update({"progress": progress, "total": total, "message": message})

        if asyncio.get_running_loop() is not self._loop and not self._closed:
            raise ToolError("MCP tools work on the loop that opened them: use `await agent.run`")
        for is_last_try in (False, True):
            try:
                session = await self._session()
            except ConfigError as error:
                _log.warning("%s", error)
                closed = f"the connection to {self.label} is closed"
                status = self._sessions[-1].handshake.explain()
                raise ToolError(f"{closed}: {status}" if status else closed) from error
            token = delivery.set(record := Delivery())
            try:
                output = output_of(await session.call(name, arguments, report))
                hide = self._transport.without_secrets
                return evolve(output, text=hide(output.text)) if output.is_error else output
            except Exception as error:
                why = self._reason(error, record)
                if isinstance(error, ConnectionClosedError) and not self._transport.is_http:
                    session.retire()
                if not _had_no_effect(error, record):
                    raise UnknownOutcomeError(
                        f"the call reached {self.label}, or may have, but gave no result ({why})"
                    ) from error
                if not _session_expired(error, record):
                    break
                session.retire()
                if is_last_try:
                    break
            finally:
                delivery.reset(token)
        raise ToolError(f"the call to {self.label} was not run: {why}")

    def _reason(self, error: Exception, record: Delivery) -> str:
        """Why a call failed, for the model. Only the protocol's own errors keep their text."""
        cause = self._transport.without_secrets(cause_of(error, record))
        if type(error) is MCPError and error.__cause__ is None:
            return cause
        _log.warning("a call to %s failed: %s", self.label, cause)
        return record.explain() or type(error.__cause__ or error).__name__

    async def _session(self) -> Session:
        if not self._closed and self._transport.is_http:
            async with self._connecting:
                if not self._closed and not self._sessions[-1].is_open:
                    await self.open()
                    self._list_soon()  # A server that has restarted may have other tools.
        if not self._sessions[-1].is_open:
            raise ConfigError(f"the connection to {self.label} is closed")
        return self._sessions[-1]

    # Following the list of tools.

    def follow(self, on_list: Callable[[list[types.Tool]], None]) -> None:
        if self._on_list is None and not self._closed:
            self._on_list = on_list
            self._start(self._listen())
            self._list_soon()

    async def catch_up(self, timeout: float) -> None:
        """Refresh the list of tools now, since a notification may be too late for the next turn."""
        if self._tools_may_change() and (listing := self._list_soon()):
            await asyncio.wait([listing], timeout=timeout)

    def _tools_may_change(self) -> bool:
        session = self._sessions[-1]
        declared = session.is_open and session.client.server_capabilities.tools
        return bool(declared and declared.list_changed)

    def _list_soon(self) -> asyncio.Task[None] | None:
        """Schedule a listing that starts after this call. Callers share a queued listing."""
        if self._on_list and not self._closed and not self._queued_listing:
            self._queued_listing = self._start(self._list(self._on_list))
        return self._queued_listing

    async def _list(self, on_list: Callable[[list[types.Tool]], None]) -> None:
        async with self._listing:
            self._queued_listing = None
            delivery.set(record := Delivery())
            try:
                async with asyncio.timeout(self._connect_timeout):
                    on_list(await (await self._session()).list_tools())
            except Exception as error:
                why = self._transport.without_secrets(cause_of(error, record))
                _log.warning("cannot list the tools of %s, so they stay: %s", self.label, why)

    async def _listen(self) -> None:
        """Subscribe to changes, as a client must from protocol 2026-07-28 on."""
        delivery.set(Delivery())
        first, longest = _LISTEN_AGAIN_SECONDS
        pause = first
        while True:
            try:
                if self._tools_may_change():
                    async with self._sessions[-1].client.listen(tools_list_changed=True) as changes:
                        pause = first
                        # The server does not report changes from before the subscription.
                        self._list_soon()
                        async for _ in changes:
                            self._list_soon()
            except ListenNotSupportedError:
                return
            except Exception:
                _log.debug("lost the notifications of %s", self.label, exc_info=True)
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _had_no_effect(error: Exception, record: Delivery) -> bool:
    """True only with evidence that the tool did not start."""
    code = error.code if type(error) is MCPError else None
    # A handler's own error may come with the status 400, except in a protocol with sessions.
    if record.progressed or code == types.INVALID_PARAMS:
        return False
    if code in (types.INVALID_REQUEST, types.PARSE_ERROR) and not record.had_session:
        return False
    if code in _TURNED_AWAY and (record.status or 0) < 500:
        return True
    if record.accepted:
        return False
    if record.unanswered:
        return record.unanswered == 1 and isinstance(error.__cause__, _NEVER_SENT)
    return record.status is not None or isinstance(error, OAuthError)


def _session_expired(error: Exception, record: Delivery) -> bool:
    """Whether the server no longer has the session. The protocol says 404, and many say 400."""
    if not record.had_session or record.accepted or record.unanswered:
        return False
    return record.status == 404 or (record.status == 400 and "session" in str(error).lower())
