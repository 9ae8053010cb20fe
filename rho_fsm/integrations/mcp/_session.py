"""One connection to an MCP server, from its handshake to its end."""

import asyncio
from collections.abc import Callable
from typing import Any

import anyio
from mcp import Client, types
from mcp.shared.exceptions import MCPError

from rho_fsm.base.text import describe
from rho_fsm.errors import ConfigError
from rho_fsm.integrations.mcp._transport import Delivery, Transport, delivery

_MAX_PAGES = 1_000


class Session:
    """One connection. It is opening, then open, then possibly retired, and finally closed.

    A retired session takes no new calls, and closes when its running calls have ended. A session
    also closes by itself if its transport fails.

    The SDK's client lives in a separate task, `holder`. It must be closed by the task that opened
    it, and its task groups would otherwise cancel the user's block and wrap its exceptions.
    """

    def __init__(self, transport: Transport, on_tools_changed: Callable[[], object]) -> None:
        async def on_message(message: Any) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                on_tools_changed()

        self.client = Client(transport.open(), message_handler=on_message, cache=None)
        self._transport, self._label = transport, transport.label
        self._calls = 0
        self._retired = False
        self.handshake = Delivery()
        self._listed: asyncio.Future[list[types.Tool]] = asyncio.Future()
        self._closing = asyncio.Event()
        self._opening = anyio.CancelScope()
        self.holder = asyncio.create_task(self._hold())

    @property
    def is_open(self) -> bool:
        return self._listed.done() and not self._retired and not self.holder.done()

    async def opened(self, timeout: float) -> list[types.Tool]:
        """Wait for the handshake, and return the server's tools."""
        outcomes: list[asyncio.Future[Any]] = [self._listed, self.holder]
        try:
            await asyncio.wait(outcomes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not self._listed.done():
                self.close()
        if self._listed.done():
            return self._listed.result()
        if self.holder.done() and (error := self.holder.result()):
            why = self._transport.without_secrets(cause_of(error, self.handshake))
            raise ConfigError(f"cannot connect to {self._label}: {why}") from error
        raise ConfigError(
            f"{self._label} did not answer in {timeout:g} seconds: "
            "check that it speaks MCP, or raise connect_timeout"
        )

    async def list_tools(self) -> list[types.Tool]:
        found: dict[str, types.Tool] = {}
        cursor: str | None = None
        for _ in range(_MAX_PAGES):
            try:
                page = await self.client.list_tools(cursor=cursor)
            except MCPError as error:
                has_none = cursor is None and not self.client.server_capabilities.tools
                if has_none and error.code == types.METHOD_NOT_FOUND:
                    return []
                if cursor == "" and error.code == types.INVALID_PARAMS:
                    return list(found.values())
                raise
            known = len(found)
            found |= {item.name: item for item in page.tools}
            # An empty cursor is a cursor like any other. Some servers mean the end by it, though,
            # and then refuse it or start again.
            is_again = len(found) == known and (page.tools or page.next_cursor == "")
            if page.next_cursor is None or (cursor == "" and is_again):
                return list(found.values())
            cursor = page.next_cursor
        raise ConfigError(f"its list of tools has more than {_MAX_PAGES} pages")

    async def call(self, name: str, arguments: dict[str, Any], report: Any) -> types.CallToolResult:
        self._calls += 1
        try:
            return await self.client.call_tool(name, arguments, progress_callback=report)
        finally:
            self._calls -= 1
            if self._retired:
                self.retire()

    def retire(self) -> None:
        self._retired = True
        if not self._calls:
            self.close()

    def close(self) -> None:
        """Start closing. The session is closed once `holder` is done."""
        self._retired = True
        self._closing.set()
        if not self._listed.done():
            self._opening.cancel()  # Unlike Task.cancel, this lets the SDK end its process.

    async def _hold(self) -> Exception | None:
        delivery.set(self.handshake)
        try:
            with self._opening:
                async with self.client:
                    self._listed.set_result(await self.list_tools())
                    await self._closing.wait()
        except Exception as error:
            return error
        return None


def cause_of(error: BaseException, record: Delivery) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error) or describe(error)
    if status := record.explain():
        # Leave out the SDK's default texts, which add nothing to the status.
        is_stock = text in ("Server returned an error response", "Not Found")
        return status if is_stock else f"{status}: {text}"
    return text
