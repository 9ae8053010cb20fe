"""The ASGI layer. It reads the request's body, gets the thread's agent and picks the status."""

import asyncio
import contextlib
import inspect
import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from attrs import frozen
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from rho_fsm.answers import PendingCall
from rho_fsm.errors import ConfigError, SessionError
from rho_fsm.runtime import Agent
from rho_fsm.runtime._settings import DefaultStore
from rho_fsm.runtime.driving.hooks import resolved
from rho_fsm.web._body import LEFT_OUT, ReadRequest, check_whole, read_body
from rho_fsm.web._exchange import exchange
from rho_fsm.web._request import ClientRequest, needs_own_session
from rho_fsm.web._response import EventResponse

_log = logging.getLogger("rho_fsm")
_runs: set["asyncio.Task[None]"] = set()  # The loop holds its tasks only weakly.
_thread_of: WeakKeyDictionary[Agent[Any], str] = WeakKeyDictionary()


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
        if not (self.may_answer is None or callable(self.may_answer)):
            raise ConfigError("may_answer must be a function of a request and a pending call")
        if not (self.max_body_bytes > 0 and self.keep_alive > 0):
            raise ConfigError("max_body_bytes and keep_alive must be above 0")

    def as_app(self) -> ASGIApp:
        """Return a plain router and not an application, so that `request.app` stays the user's."""
        return Router([Route("/", self, methods=["POST"])])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_body(Request(scope, receive), self.max_body_bytes)
            client = await run_in_threadpool(self._parse, body)
            request = ReadRequest(scope, body)
            agent = await self._agent(request, client.intent.thread_id)
            return await self._respond(request, client, agent, receive, send)
        except ClientDisconnect:
            return
        except HTTPException as error:
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        except SessionError:
            _log.exception("a thread's session could not be opened")
            refusal = JSONResponse({"detail": "The conversation is not available now."}, 503)
        await refusal(scope, receive, send)

    async def _agent(self, request: Request, thread_id: str) -> Agent[Any]:
        agent = await _call_user_function(self.make_agent, request, thread_id)
        if not isinstance(agent, Agent):
            raise ConfigError(f"make_agent must return an Agent, not {type(agent).__name__}")
        if isinstance(agent.store, DefaultStore):
            raise needs_own_session("an agent without a session")
        if _thread_of.setdefault(agent, thread_id) != thread_id:
            raise needs_own_session("the agent of another thread")
        return agent

    async def _respond(
        self,
        request: Request,
        client: ClientRequest,
        agent: Agent[Any],
        receive: Receive,
        send: Send,
    ) -> None:
        """The run has its own task, since a server may cancel this one when the client leaves."""
        response = EventResponse(self.keep_alive)
        run = asyncio.create_task(self._run(request, client, agent, response))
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

    async def _run(
        self, request: Request, client: ClientRequest, agent: Agent[Any], response: EventResponse
    ) -> None:
        may_answer = self.may_answer and partial(_call_user_function, self.may_answer, request)
        left = response.left if self.stop_on_disconnect else None
        try:
            async with contextlib.aclosing(exchange(agent, client, may_answer, left)) as batches:
                async for batch in batches:
                    response.write(batch)
        finally:
            response.end()

    def _parse(self, body: bytes) -> ClientRequest:
        try:
            data = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"The body cannot be read as JSON: {error}") from None
        client = self.read_request(data)
        if LEFT_OUT.encode() in body:  # The host may read the rest, so that has to be whole.
            check_whole(json.dumps({**data, "messages": None}))
        if not self.client_tools:
            client.intent.tools = []
        return client


async def _call_user_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. A sync one runs on a thread, since it may block to open a session."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    return await resolved(await run_in_threadpool(function, *arguments))
