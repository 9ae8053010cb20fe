"""The ASGI layer. It reads the request's body, picks the status and streams server-sent events."""

import asyncio
import contextlib
import inspect
import json
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

import anyio
import msgspec
from attrs import frozen
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from rho_fsm.base.text import plain
from rho_fsm.core import PendingCall
from rho_fsm.errors import ConfigError, FormatError, SessionError
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.hooks import resolved
from rho_fsm.web._exchange import exchange
from rho_fsm.web._items import Json
from rho_fsm.web._request import ClientRequest

_log = logging.getLogger("rho_fsm")
_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",  # nginx would otherwise hold the events back.
}


@frozen(kw_only=True)
class Endpoint:
    read_request: Callable[[Any], ClientRequest]
    make_agent: Callable[[Request, str], Any]
    may_answer: Callable[[Request, PendingCall], Any] | None
    client_tools: bool
    stop_on_disconnect: bool
    max_body_bytes: int
    keep_alive: float

    def __attrs_post_init__(self) -> None:
        if not callable(self.make_agent):
            raise ConfigError("make_agent must be a function of a request and a thread's id")
        if not (self.max_body_bytes > 0 and self.keep_alive > 0):
            raise ConfigError("max_body_bytes and keep_alive must be above 0")

    def as_app(self) -> ASGIApp:
        """Return a plain router and not an application, so that `request.app` stays the user's."""
        return Router([Route("/", self, methods=["POST"])])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Middleware cancels every await again, which would cut the clean-up short. A separate task
        # is cancelled only once.
        task = asyncio.create_task(self._respond(Request(scope, receive), send))
        try:
            await asyncio.shield(task)
        finally:
            if task.cancel():
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])

    async def _respond(self, request: Request, send: Send) -> None:
        try:
            body = await self._body(request)
            client = await run_in_threadpool(self._parse, body)
            agent = await _call_user_function(self.make_agent, request, client.intent.thread_id)
            if not isinstance(agent, Agent):
                raise ConfigError(f"make_agent must return an Agent, not {type(agent).__name__}")

            async def may_answer(call: PendingCall) -> Any:
                return self.may_answer is None or await _call_user_function(
                    self.may_answer, request, call
                )

            batches = exchange(agent, client, may_answer)
            first = await anext(batches)
        except ClientDisconnect:
            return
        except HTTPException as error:
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        except SessionError:
            _log.exception("a thread's session could not be opened")
            refusal = JSONResponse({"detail": "The conversation is not available now."}, 503)
        else:
            async with contextlib.aclosing(batches):
                on_disconnect = agent.stop if self.stop_on_disconnect else lambda: None
                response = _Response(request.receive, send, on_disconnect, self.keep_alive)
                return await response.stream(client, first, batches)
        await refusal(request.scope, request.receive, send)

    async def _body(self, request: Request) -> bytearray:
        too_large = HTTPException(413, f"The body is over {self.max_body_bytes:,} bytes.")
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > self.max_body_bytes:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self.max_body_bytes:
                raise too_large
        # Another site can make a browser post other content types with the user's cookies.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HTTPException(400, "The body must be sent as application/json.")
        return body

    def _parse(self, body: bytearray) -> ClientRequest:
        try:
            data = plain(json.loads(body))
        except (ValueError, FormatError, RecursionError) as error:
            raise HTTPException(400, f"The body cannot be read as JSON: {error}") from None
        client = self.read_request(data)
        if not self.client_tools:
            client.intent.tools = []
        return client


async def _call_user_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. A sync one runs on a thread, since it may block to open a session."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    return await resolved(await run_in_threadpool(function, *arguments))


class _Response:
    """A streaming response, which is open until the client disconnects and `_gone` is set.

    The run's remaining events are then read but not sent, so that the session is left complete.
    """

    def __init__(
        self, receive: Receive, send: Send, on_disconnect: Callable[[], None], keep_alive: float
    ) -> None:
        self._receive, self._send = receive, send
        self._on_disconnect, self._keep_alive = on_disconnect, keep_alive
        self._gone = False

    async def stream(
        self, client: ClientRequest, first: list[Json], rest: AsyncGenerator[list[Json], None]
    ) -> None:
        headers = [(k.encode(), v.encode()) for k, v in (_HEADERS | client.headers).items()]
        await self._post({"type": "http.response.start", "status": 200, "headers": headers})
        helpers = [asyncio.create_task(each) for each in (self._watch(), self._ping())]
        try:
            await self._write(_frames(first))
            async for batch in rest:
                await self._write(_frames(batch))
        finally:
            for helper in helpers:
                helper.cancel()
            await asyncio.wait(helpers)
        await self._post({"type": "http.response.body", "body": client.last_bytes})

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._disconnect()

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(self._keep_alive)
            await self._write(b": keep-alive\n\n")

    async def _write(self, data: bytes) -> None:
        await self._post({"type": "http.response.body", "body": data, "more_body": True})

    async def _post(self, message: Json) -> None:
        try:
            if not self._gone:
                await self._send(message)
        except OSError:
            self._disconnect()

    def _disconnect(self) -> None:
        self._gone = True
        self._on_disconnect()


def _frames(batch: list[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(event) for event in batch])
