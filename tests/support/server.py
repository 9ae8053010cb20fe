"""A scripted model server on loopback, which speaks all three protocols.

    with Server(Fail(503), Say(calls=[Call("add", {"a": 1})]), Say(["Hel", "lo"])) as server:
        provider = server.provider("anthropic")
        ...
        assert server.requests[-1].body["messages"]

Each request takes the script's next reply, and then `default`. A reply may also be a string, or
a function from the `Received` request to a reply. The server runs on threads of its own.
"""

import json
import select
import socket
import socketserver
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from http.server import BaseHTTPRequestHandler

from tests.support import wire
from tests.support.strict import history_fault
from tests.support.wire import APIS, Call

__all__ = ["APIS", "Call", "Drop", "Fail", "Raw", "Received", "Say", "Server", "overflow"]


@dataclass
class Say:
    """A streamed reply. Text and thinking are a string, or a list with one string per delta.

    A fault's place is the count of events sent before it; a negative one counts from the end.
    """

    text: str | Sequence[str] = ""
    _: KW_ONLY
    thinking: str | Sequence[str] = ""
    signature: str = "signed"
    calls: Sequence[Call] = ()
    usage: tuple[int, int] | None = (10, 5)  # Input and output tokens.
    truncated: bool = False
    cut: int | None = None  # The connection drops.
    end: int | None = None  # The body ends cleanly.
    garble: int | None = None  # That event's JSON is damaged.
    stall: int | None = None  # Silence, until `until` is set or the client leaves.
    until: threading.Event | None = None
    pings: bool = False  # Keep-alives during the stall.
    keep_open: bool = False  # The body never ends after the last event.
    gap: float = 0  # Seconds between events.


@dataclass
class Fail:
    """An error status. A string becomes the message of the usual JSON; bytes go as they are."""

    status: int = 500
    body: str | bytes | dict | list = "scripted failure"
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    """A 200 whose body is exactly these HTTP chunks."""

    chunks: Sequence[bytes]
    headers: dict = field(default_factory=dict)


class Drop:
    """The connection closes before any response."""


def overflow():
    return Fail(400, "prompt is too long: 9000 tokens > 8000 maximum")


@dataclass
class Received:
    api: str
    path: str
    headers: dict  # Names are in lower case.
    body: dict
    connection: int  # Counts from 1.


class Server:
    """With `strict`, a broken conversation gets a 400, and the reason is added to `rejected`."""

    def __init__(self, *script, default=None, strict=True, record=True, tls=None):
        self.script = deque(script)
        self.default = default or Fail(400, "the script has no more replies")
        self.requests = []
        self.rejected = []
        self.connections = 0  # Ever accepted.
        self._strict, self._record, self._served = strict, record, 0
        self._open = set()
        self._lock = threading.Lock()
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.owner, self._listener.tls = self, tls
        self._thread = threading.Thread(target=self._listener.serve_forever, args=(0.005,))
        self.port = self._listener.server_address[1]
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._listener.shutdown()
        self._thread.join()
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.server_close()

    def base_url(self, api="chat"):
        return self.address if api == "anthropic" else f"{self.address}/v1"

    def provider(self, api="chat", **options):
        return adapter(api)(base_url=self.base_url(api), **options)

    @property
    def open_connections(self):
        return len(self._open)

    def wait_for(self, holds, seconds=20):
        """Block until `holds()`. On an event loop, use `asyncio.to_thread`."""
        deadline = time.monotonic() + seconds
        while not holds():
            assert time.monotonic() < deadline, "the server never saw what was waited for"
            time.sleep(0.002)

    def wait_until_quiet(self):
        self.wait_for(lambda: not self._open)

    def _reply_to(self, request):
        with self._lock:
            serial = self._served = self._served + 1
            if self._record:
                self.requests.append(request)
            if self._strict and (fault := history_fault(request.api, request.body)):
                self.rejected.append(fault)
                return Fail(400, fault), serial
            reply = self.script.popleft() if self.script else self.default
        reply = reply(request) if callable(reply) else reply
        return Say(reply) if isinstance(reply, str) else reply, serial


def adapter(api):
    from rho_fsm.providers import Anthropic, OpenAIChat, OpenAIResponses

    return {"chat": OpenAIChat, "responses": OpenAIResponses, "anthropic": Anthropic}[api]


class _Listener(socketserver.ThreadingTCPServer):
    request_queue_size = 1024

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        self.owner.connections += 1
        self.owner._open.add(connection)
        return connection, (*address, self.owner.connections)

    def close_request(self, request):
        super().close_request(request)
        self.owner._open.discard(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(OSError):  # The client may leave at any moment.
            super().handle()

    def do_POST(self):
        length = int(self.headers["content-length"])
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        last = self.path.partition("?")[0].rpartition("/")[2]
        api = {"responses": "responses", "messages": "anthropic"}.get(last, "chat")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(api, self.path, headers, json.loads(body), self.client_address[2])
        reply, serial = self.server.owner._reply_to(request)
        match reply:
            case Fail():
                self._fail(reply)
            case Raw():
                self._begin(reply.headers)
                for piece in filter(None, reply.chunks):
                    self._send(piece)
                self._send(b"")
            case Say():
                self._say(api, reply, wire.events(api, reply, serial))
            case Drop():
                raise ConnectionAbortedError

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _fail(self, reply):
        body = {"error": {"message": reply.body}} if isinstance(reply.body, str) else reply.body
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._head(reply.status, {"content-length": len(data)} | reply.headers)
        self.wfile.write(data)

    def _begin(self, headers):
        usual = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self._head(200, usual | headers)

    def _send(self, *pieces):
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces))

    def _say(self, api, say, events):
        self._begin({})
        for count, event in enumerate(events):
            here = (count, count - len(events))
            if say.stall in here:
                self._stall(say.until, wire.ping(api) if say.pings else None)
            if say.cut in here:
                raise ConnectionAbortedError
            if say.end in here:
                return self._send(b"")
            if say.garble in here:
                event = event[:-4] + b"\n\n"
            # In one write, so that a client's reuse of the connection does not hang on timing.
            ends = count == len(events) - 1 and not say.keep_open
            self._send(event, *[b""] * ends)
            if say.gap:
                time.sleep(say.gap)
        if say.keep_open:
            self._stall(None, None)

    def _stall(self, until, ping):
        while not (until and until.is_set()):
            if select.select([self.connection], [], [], 0.01)[0]:
                raise ConnectionAbortedError
            if ping:
                self._send(ping)
