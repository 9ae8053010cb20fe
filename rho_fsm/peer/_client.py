"""A typed client, for a hub in this process, on a socket, or in a child process."""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import os
import socket
import sys
from asyncio import Future, StreamReader, StreamWriter
from collections.abc import AsyncIterator, Callable
from typing import Any, Self, TypedDict, Unpack

import msgspec

from rho_fsm.errors import RhoError
from rho_fsm.peer import _frames, _requests, _socket, wire
from rho_fsm.peer._connection import CHUNK_BYTES
from rho_fsm.peer._frames import ROOT
from rho_fsm.peer._hub import Hub

_log = logging.getLogger("rho_fsm")


class PeerError(RhoError):
    """The server refused a request, or disconnected before it answered."""


class _Worker(TypedDict, total=False):
    model: str
    role: str
    tools: list[str]
    read_only: bool
    effort: str
    base_url: str
    api_key: str


class Client:
    """A connection to a hub. It is open until either side closes it, and then requests fail.

    Each method sends its request at once and returns a future of the reply, which may raise
    `PeerError`. The methods are not coroutines, so a subscriber can call them too.
    """

    def __init__(self, reader: StreamReader, writer: StreamWriter) -> None:
        self._writer = writer
        self._ids = itertools.count(1)
        self._replies: dict[int, Future[Any]] = {}
        self._subscribers: list[Callable[[str, wire.Event], object]] = []
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    @contextlib.asynccontextmanager
    async def attach(cls, hub: Hub) -> AsyncIterator[Self]:
        """Connect to a hub that runs on this event loop."""
        ours, theirs = socket.socketpair()
        streams = await asyncio.open_connection(sock=theirs)
        serving = asyncio.create_task(_socket.serve_streams(hub._serve, *streams))
        try:
            async with cls._over(*await asyncio.open_connection(sock=ours)) as client:
                yield client
        finally:
            serving.cancel()
            await asyncio.wait([serving])

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, path: str | os.PathLike[str]) -> AsyncIterator[Self]:
        """Connect to the socket of `rho-fsm serve --socket` or `Hub.listen`."""
        _socket.require_unix_sockets()
        async with cls._over(*await asyncio.open_unix_connection(os.fspath(path))) as client:
            yield client

    @classmethod
    @contextlib.asynccontextmanager
    async def spawn(cls, *options: str) -> AsyncIterator[Self]:
        """Start `rho-fsm serve` with these options and connect to it. It exits with the block."""
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "rho_fsm", "serve", *options, stdin=pipe, stdout=pipe
        )
        assert child.stdin and child.stdout
        client = cls(child.stdout, child.stdin)
        try:
            yield client
        finally:
            child.stdin.close()
            await client._reading
            await child.wait()

    def subscribe(self, subscriber: Callable[[str, wire.Event], object]) -> Callable[[], None]:
        """Call `subscriber(session, event)` for each event. Returns a function to unsubscribe."""
        self._subscribers.append(own := functools.partial(subscriber))

        def unsubscribe() -> None:
            self._subscribers = [each for each in self._subscribers if each is not own]

        return unsubscribe

    def submit(self, text: str, *, session: str = ROOT) -> Future[wire.Stopped]:
        return self._ask(_requests.Submit(text), session)

    def notify(
        self, content: str, *, session: str = ROOT, sender: str | None = None
    ) -> Future[wire.Ack]:
        return self._ask(_requests.Notify(content), session, sender)

    def interrupt(
        self, content: str, *, session: str = ROOT, sender: str | None = None
    ) -> Future[wire.Ack]:
        return self._ask(_requests.Interrupt(content), session, sender)

    def wake(
        self, content: str, *, session: str = ROOT, sender: str | None = None
    ) -> Future[wire.Ack]:
        return self._ask(_requests.Wake(content), session, sender)

    def cancel(self, *, session: str = ROOT) -> Future[wire.Ack]:
        return self._ask(_requests.Cancel(), session)

    def approve(
        self,
        call_id: str,
        arguments: dict[str, Any] | None = None,
        *,
        by: str | None = None,
        role: str | None = None,
        request_id: str | None = None,
        session: str = ROOT,
    ) -> Future[wire.Ack]:
        return self._ask(_requests.Approve(call_id, arguments, by, role, request_id), session)

    def deny(
        self, call_id: str, reason: str | None = None, *, by: str | None = None, session: str = ROOT
    ) -> Future[wire.Ack]:
        return self._ask(_requests.Deny(call_id, reason, by), session)

    def give_result(
        self, call_id: str, content: str, *, is_error: bool = False, session: str = ROOT
    ) -> Future[wire.Stopped]:
        return self._ask(_requests.GiveResult(call_id, content, is_error), session)

    def set_model(self, model: str, *, session: str = ROOT) -> Future[wire.Ack]:
        return self._ask(_requests.SetModel(model), session)

    def set_effort(self, effort: str | None, *, session: str = ROOT) -> Future[wire.Ack]:
        return self._ask(_requests.SetEffort(effort), session)

    def set_plan_mode(self, on: bool, *, session: str = ROOT) -> Future[wire.Ack]:
        return self._ask(_requests.SetPlanMode(on), session)

    def compact(
        self, instructions: str | None = None, *, session: str = ROOT
    ) -> Future[wire.Compaction | wire.Ack]:
        return self._ask(_requests.Compact(instructions), session)

    def side_ask(self, text: str, *, session: str = ROOT) -> Future[wire.SideAnswer]:
        return self._ask(_requests.SideAsk(text), session)

    def get_history(self, *, session: str = ROOT) -> Future[wire.History]:
        return self._ask(_requests.GetHistory(), session)

    def list_sessions(self) -> Future[wire.Sessions]:
        return self._ask(_requests.ListSessions(), ROOT)

    def define(self, name: str | None = None, **worker: Unpack[_Worker]) -> Future[wire.Spawned]:
        return self._ask(_requests.Define(name, **worker), ROOT)

    @classmethod
    @contextlib.asynccontextmanager
    async def _over(cls, reader: StreamReader, writer: StreamWriter) -> AsyncIterator[Self]:
        client = cls(reader, writer)
        try:
            yield client
        finally:
            writer.close()
            await client._reading

    def _ask(
        self, request: _requests.Request, session: str, sender: str | None = None
    ) -> Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        if self._reading.done() or self._writer.is_closing():
            reply.set_exception(PeerError("the connection is closed"))
            return reply
        request_id, body = next(self._ids), _frames.body_of(request)
        self._writer.write(_frames.frame(body, id=request_id, session=session, sender=sender))
        self._replies[request_id] = reply
        return reply

    async def _read(self, reader: StreamReader) -> None:
        splitter = _frames.Splitter(math.inf)
        try:
            with contextlib.suppress(OSError):
                while chunk := await reader.read(CHUNK_BYTES):
                    for line in splitter.feed(chunk):
                        self._take(line.parse())
        finally:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(PeerError("the connection closed before the reply came"))

    def _take(self, fields: dict[str, Any]) -> None:
        try:
            event = msgspec.convert(fields, wire.Event)
        except msgspec.ValidationError as error:
            if "reply_to" not in fields:
                return  # Ignore an unknown event, which may come from a newer server.
            event = wire.Error(f"the reply cannot be read: {error}")
        if "reply_to" not in fields:
            for subscriber in list(self._subscribers):
                try:
                    subscriber(fields["session"], event)
                except Exception:
                    _log.exception("a subscriber failed; the client goes on")
        elif (reply := self._replies.pop(fields["reply_to"], None)) and not reply.done():
            if isinstance(event, wire.Error):
                reply.set_exception(PeerError(event.message))
            else:
                reply.set_result(event)
