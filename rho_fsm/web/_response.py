"""Streams server-sent events to a client, without letting the client hold up the run."""

import asyncio

import msgspec
from starlette.types import Receive, Send

from rho_fsm.web._items import Json

UNREAD_BYTES = 32 * 2**20  # A client that falls this far behind counts as having left.

_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",  # nginx would otherwise hold the events back.
}


class EventResponse:
    """The run's task calls `write` and `end`, which never wait. The request's task sends.

    `left` is resolved when the client has gone, and whatever is written after that is dropped.
    """

    def __init__(self, keep_alive: float) -> None:
        self.left: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._keep_alive = keep_alive
        self._unread = bytearray()
        self._begun = self._ended = False
        self._changed = asyncio.Event()

    def write(self, batch: list[Json]) -> None:
        if len(self._unread) > UNREAD_BYTES:
            self.leave()
        if not self.left.done():
            self._unread += b"".join([b"data: %b\n\n" % msgspec.json.encode(e) for e in batch])
        self._begun = True
        self._changed.set()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    def leave(self) -> None:
        if not self.left.done():
            self.left.set_result(None)
        self._unread.clear()
        self._changed.set()

    async def has_events(self) -> bool:
        """Wait for the first events. There are none if the request is refused."""
        while not (self._begun or self._ended):
            self._changed.clear()
            await self._changed.wait()
        return self._begun

    async def watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.leave()

    async def send(self, send: Send, headers: dict[str, str], last_bytes: bytes) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in (_HEADERS | headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        while data := await self._next():
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"" if self.left.done() else last_bytes})

    async def _next(self) -> bytes:
        """Return the next bytes to send, which are empty at the end."""
        while not (self._unread or self._ended or self.left.done()):
            self._changed.clear()
            try:
                async with asyncio.timeout(self._keep_alive):
                    await self._changed.wait()
            except TimeoutError:
                return b": keep-alive\n\n"
        data = bytes(self._unread)
        self._unread.clear()
        return data
