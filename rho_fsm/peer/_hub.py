"""`Hub` holds the sessions and the connections, and routes each request to its session."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from typing import Any, Literal, Self

from attrs import evolve

from rho_fsm.base.text import describe
from rho_fsm.errors import ConfigError, FormatError, RefusedError, RhoError
from rho_fsm.model import Provider
from rho_fsm.peer import _frames, _limits, _requests, _socket, wire
from rho_fsm.peer._connection import Connection, Read, Responder, Write
from rho_fsm.peer._folder import Folder
from rho_fsm.peer._roster import Roster, WorkerProvider, provider_at
from rho_fsm.peer._session import HubContext
from rho_fsm.peer._translate import NativeTranslator, Translator
from rho_fsm.policy import Policy, Price
from rho_fsm.runtime import Agent
from rho_fsm.tools import READ_ONLY_TOOLS, Tool, to_tool

_log = logging.getLogger("rho_fsm")
_TRANSLATORS = {"peer": Translator, "native": NativeTranslator}
_STOPPING = "the server is stopping"
_SLOT_POLL_SECONDS = 0.02


class Hub:
    """A root session and its workers, served to any number of clients on one event loop.

    The hub serves until `aclose`, or the end of `async with`. It then refuses new requests, stops
    the runs, answers the outstanding requests and disconnects the clients.
    """

    def __init__(
        self,
        model: str | Agent[Any],
        *,
        provider: Provider | None = None,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        system: str | None = None,
        policy: Policy = Policy(),  # noqa: B008 - it is frozen
        effort: str | None = None,
        prices: Mapping[str, Price] | None = None,
        sessions: str | os.PathLike[str] | None = None,
        events: Literal["peer", "native"] = "peer",
        read_only_tools: Collection[str] = READ_ONLY_TOOLS,
        worker_provider: WorkerProvider = provider_at,
        max_workers: int | None = None,
        approve_all: bool = False,
    ) -> None:
        """`model` is a model's name, or an agent of your own. An agent becomes the root session,
        the hub takes ownership of it, and each worker gets its settings.
        """
        if not isinstance(model, Agent):
            root, policy = (
                None,
                evolve(policy, on_compaction_failure="skip", max_consecutive_errors=3),
            )
            settings: dict[str, Any] = {
                "provider": provider,
                "tools": [to_tool(tool) for tool in tools],
            }
            settings |= {"system": system, "policy": policy, "effort": effort, "prices": prices}
        elif provider or tools or system or effort or prices or policy != Policy():
            raise ConfigError(
                "an agent brings its own provider, tools, system, policy, effort and prices: "
                "change them with agent.configure"
            )
        elif sessions is None and model.settings["session"].remote:
            # `Schedule` relies on a command taking effect before the next request is read.
            raise ConfigError(
                "an agent whose session is in a remote store, such as PostgreSQL, cannot be "
                "served: keep it in a folder, with sessions= (to the command, --sessions DIR)"
            )
        else:
            root, settings, model = model, model.settings, model.model
        if events not in _TRANSLATORS:
            raise ConfigError(f"events= takes 'peer' or 'native', not {events!r}")
        if isinstance(read_only_tools, str):
            raise ConfigError("read_only_tools takes a list of names")
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._stopping = False
        self._folder = None if sessions is None else Folder(sessions)
        try:
            self._roster = Roster(
                hub=HubContext(
                    model, self._folder, _TRANSLATORS[events], self._broadcast, approve_all
                ),
                settings=settings,
                worker_provider=worker_provider,
                read_only_tools=read_only_tools,
                max_workers=max_workers,
            )
            self._roster.restore(root)
        except BaseException:
            if self._folder:
                self._folder.close()
            raise
        self._sessions = self._roster.sessions

    @contextlib.asynccontextmanager
    async def listen(self, path: str | os.PathLike[str]) -> AsyncIterator[None]:
        """Accept clients on a Unix socket until the block ends. Only its owner can connect."""
        async with _socket.listening(path, self._serve):
            yield

    async def aclose(self) -> None:
        self._stopping = True
        sessions = self._sessions.values()
        failures = await asyncio.gather(*(s.aclose() for s in sessions), return_exceptions=True)
        for failure in filter(None, failures):
            _log.warning("a session did not close cleanly: %s", failure)
        for provider in self._roster.own_providers:
            if close := getattr(provider, "aclose", None):
                await close()
        if self._folder:
            self._folder.close()
        for connection in self._connections:
            connection.close()
        await asyncio.gather(*self._connections.values(), return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _serve(
        self, read: Read, write: Write, on_input_end: Callable[[], object] | None = None
    ) -> Connection:
        """Serve one client, and disconnect it once its input has ended and its requests are
        answered.

        If `on_input_end` is given, it is called when the input ends, and the client keeps receiving
        events until the hub closes.
        """

        def input_ended(_: object) -> None:
            for session in self._sessions.values():
                session.schedule.advance()
            if on_input_end:
                on_input_end()

        await self._wait_for_a_slot()
        connection = Connection(self._handle, keep_open=on_input_end is not None)
        if self._stopping or len(self._connections) >= _limits.CLIENTS:
            why = _STOPPING if self._stopping else f"{_limits.CLIENTS} clients are connected"
            connection.send(_frames.ROOT, _frames.body_of(wire.Error(why)))
            connection.close()
        for address, session in self._sessions.items():
            for event in session.catch_up_events():
                connection.send(address, _frames.body_of(event))
        receiving = asyncio.create_task(connection.receive(read))
        receiving.add_done_callback(input_ended)
        self._connections[connection] = asyncio.create_task(connection.transmit(write))
        try:
            await self._connections[connection]
        finally:
            del self._connections[connection]
            receiving.cancel()
        return connection

    def _broadcast(self, address: str, event: wire.Event) -> None:
        if self._connections:
            body = _frames.body_of(event)
            unread_limit = _unread_limit(event)
            for connection in self._connections:
                if unread_limit is None:
                    connection.send(address, body)
                else:
                    connection.send_update(address, body, unread_limit)

    async def _wait_for_a_slot(self) -> None:
        """Wait briefly for a free slot, since clients may have left without being noticed yet."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_limits.SLOT_SECONDS):
                while len(self._connections) >= _limits.CLIENTS and not self._stopping:
                    await asyncio.sleep(_SLOT_POLL_SECONDS)

    def _handle(self, responder: Responder, fields: dict[str, Any]) -> None:
        try:
            if (reply := self._reply(responder, fields)) is not None:
                responder.answer(reply)
        except RhoError as error:
            responder.refuse(error)
        except Exception as error:
            _log.exception("a request failed; the server goes on")
            responder.refuse(describe(error))

    def _reply(self, responder: Responder, fields: dict[str, Any]) -> wire.Event | None:
        address = _frames.address_in(fields, "session")
        responder.session = address or _frames.ROOT
        _frames.check_envelope(fields)
        responder.sender = _frames.address_in(fields, "sender") or _frames.USER
        request = _requests.read(fields)
        if self._stopping:
            raise RefusedError(_STOPPING)
        if responder.session not in self._sessions:
            raise RefusedError(f"there is no session {address!r}: list_sessions names them")
        match request:
            case None:
                return wire.Ack()
            case _requests.ListSessions():
                listed = [wire.SessionInfo(s.address, s.model) for s in self._sessions.values()]
                return wire.Sessions(listed)
            case _requests.Define():
                return wire.Spawned(self._roster.define(request))
        if address is None:
            raise FormatError("this request needs a `session`, such as root")
        return self._sessions[address].handle(request, responder)


def _unread_limit(event: wire.Event) -> int | None:
    """Return the unread bytes above which this event is dropped, or None if it never is."""
    match event:
        case wire.MessageUpdate():  # The next update, or message_end, repeats this one's content.
            return _limits.BEHIND_BYTES
        case wire.ToolExecutionUpdate() | wire.Native({"type": "tool_execution_update"}):
            return _limits.SHED_BYTES
    return None
