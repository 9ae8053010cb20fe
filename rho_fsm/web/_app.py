"""The ASGI layer. It reads the request's body, gets the thread's agent and picks the status."""

import asyncio
import contextlib
import inspect
import json
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from attrs import frozen
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from rho_fsm import limits
from rho_fsm.answers import PendingCall
from rho_fsm.base.recent import Recent
from rho_fsm.errors import ConfigError, SessionError
from rho_fsm.runtime import Agent
from rho_fsm.runtime._settings import DefaultStore
from rho_fsm.runtime.driving.hooks import resolved
from rho_fsm.web._answers import MayAnswer
from rho_fsm.web._body import LEFT_OUT, ReadRequest, as_json, check_whole, read_body
from rho_fsm.web._exchange import Exchange
from rho_fsm.web._following import is_under_way
from rho_fsm.web._items import Json
from rho_fsm.web._leaving import taking_up
from rho_fsm.web._request import ClientRequest, needs_own_session
from rho_fsm.web._response import EventResponse
from rho_fsm.web._threads import ends_with_an_answer, own_store, thread_log
from rho_fsm.web._vercel_messages import ui_messages

_log = logging.getLogger("rho_fsm")
_runs: set["asyncio.Task[None]"] = set()  # The loop holds its tasks only weakly.
_thread_of: WeakKeyDictionary[Agent[Any], str] = WeakKeyDictionary()
_recent = Recent(limits.RECENT_SESSION_BYTES)
_UNCACHED = {"cache-control": "no-store"}

_Batches = AsyncGenerator[list[Json], None]
_Handler = Callable[[Request, Send], Awaitable[None]]


@frozen
class _Refusing:
    """An ASGI application that turns its handler's refusals into responses."""

    handle: _Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with _recent.in_use():
                return await self.handle(Request(scope, receive), send)
        except ClientDisconnect:
            return
        except HTTPException as error:
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        except SessionError:
            _log.exception("a thread's session could not be opened")
            refusal = JSONResponse({"detail": "The conversation is not available now."}, 503)
        await refusal(scope, receive, send)


@frozen
class Endpoint:
    read_request: Callable[[bytes], ClientRequest]
    make_agent: Callable[[Request, str], Any]
    may_answer: Callable[[Request, PendingCall], Any] | None = None
    client_tools: bool = True
    stop_on_disconnect: bool = True
    max_body_bytes: int = 16 * 2**20  # Without old attachments, which are left out to fit.
    keep_alive: float = 15.0  # Seconds. Proxies commonly drop a response that is silent for 60.

    def __attrs_post_init__(self) -> None:
        if not callable(self.make_agent):
            raise ConfigError("make_agent must be a function of a request and a thread's id")
        if not (self.may_answer is None or callable(self.may_answer)):
            raise ConfigError("may_answer must be a function of a request and a pending call")
        if not (self.max_body_bytes > 0 and self.keep_alive > 0):
            raise ConfigError("max_body_bytes and keep_alive must be above 0")

    def as_app(self, for_use_chat: bool = False) -> ASGIApp:
        """Return a plain router and not an application, so that `request.app` stays the user's."""
        routes = [Route("/", _Refusing(self._post), methods=["POST"])]
        if for_use_chat:  # AG-UI does both with a POST that has no message.
            routes += [
                Route("/{id}/messages", _Refusing(self._load), methods=["GET"]),
                Route("/{id}/stream", _Refusing(self._resume), methods=["GET"]),
                # Older versions of the SDK add this path to an `api` that ends with a slash.
                Route("//{id}/stream", _Refusing(self._resume), methods=["GET"]),
            ]
        return Router(routes)

    async def _post(self, given: Request, send: Send) -> None:
        body = await read_body(given, self.max_body_bytes)
        client = await run_in_threadpool(self._parse, body)
        request = ReadRequest(given.scope, body)
        agent = await self._agent(request, client.intent.thread_id)
        may_answer = self.may_answer and partial(_call_user_function, self.may_answer, request)
        await self._respond(agent, client, may_answer, given.receive, send)

    async def _load(self, request: Request, send: Send) -> None:
        client, agent = await self._named_in_path(request)
        messages = await ui_messages(agent, client.intent.thread_id)
        response = Response(messages, 200, _UNCACHED, "application/json")
        await response(request.scope, request.receive, send)

    async def _resume(self, request: Request, send: Send) -> None:
        client, agent = await self._named_in_path(request)
        read = partial(thread_log, own_store(agent), client.intent.thread_id)
        if ends_with_an_answer(await read()) or not (
            await is_under_way(agent) or taking_up(await read(), time.time())
        ):
            return await Response(None, 204, _UNCACHED)(request.scope, request.receive, send)
        await self._respond(agent, client, None, request.receive, send)

    async def _respond(
        self,
        agent: Agent[object],
        client: ClientRequest,
        may_answer: MayAnswer | None,
        receive: Receive,
        send: Send,
    ) -> None:
        """The run has its own task, since a server may cancel this one when the client leaves."""
        response = EventResponse(self.keep_alive)
        exchange = Exchange(agent, client, may_answer, response.left, self.stop_on_disconnect)
        run = asyncio.create_task(_write(response, exchange.batches()))
        _runs.add(run)
        run.add_done_callback(_runs.discard)
        watcher = asyncio.create_task(response.watch(receive))
        try:
            if await response.has_events():
                with contextlib.suppress(OSError):  # The client has gone.
                    await response.send(send, client.headers, client.last_bytes)
        finally:
            response.leave()
            watcher.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([run, watcher])
        run.result()

    async def _named_in_path(self, request: Request) -> tuple[ClientRequest, Agent[Any]]:
        """A GET stands for a body without messages, which is also what the host reads."""
        body = json.dumps({"id": request.path_params["id"], "messages": []}).encode()
        client = self.read_request(body)
        readable = ReadRequest(request.scope, body)
        return client, await self._agent(readable, client.intent.thread_id)

    async def _agent(self, request: Request, thread_id: str) -> Agent[Any]:
        agent = await _call_user_function(self.make_agent, request, thread_id)
        if not isinstance(agent, Agent):
            raise ConfigError(f"make_agent must return an Agent, not {type(agent).__name__}")
        if isinstance(agent.store, DefaultStore):
            raise needs_own_session("an agent without a session")
        if _thread_of.setdefault(agent, thread_id) != thread_id:
            raise needs_own_session("the agent of another thread")
        return agent

    def _parse(self, body: bytes) -> ClientRequest:
        client = self.read_request(body)
        if LEFT_OUT.encode() in body:  # The host may read the rest, so that has to be whole.
            check_whole(json.dumps({**as_json(body), "messages": None}))
        if not self.client_tools:
            client.intent.tools = []
        return client


async def _write(response: EventResponse, batches: _Batches) -> None:
    try:
        async with contextlib.aclosing(batches):
            async for batch in batches:
                response.write(batch)
    finally:
        response.end()


async def _call_user_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. A sync one runs on a thread, since it may block to open a session."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    return await resolved(await run_in_threadpool(function, *arguments))
