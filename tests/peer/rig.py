"""A hub in this process, and a real `rho-fsm serve`, each with a client that keeps all it gets."""

import asyncio
import contextlib
import functools
import json
import socket
import subprocess
import sys
import threading
import time

from rho_fsm import Policy, tool
from rho_fsm.peer import Client, Hub, wire
from rho_fsm.testing import ScriptedProvider

FOREVER = 3600.0
SERVE = [sys.executable, "-m", "rho_fsm", "serve"]


def on_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def until(holds):
    while not holds():
        await asyncio.sleep(0.001)


class Watcher(Client):
    def __init__(self, *streams):
        super().__init__(*streams)
        self.seen = []
        self.subscribe(lambda session, event: self.seen.append((session, event)))

    def of(self, kind, session="root"):
        return [e for origin, e in self.seen if origin == session and isinstance(e, kind)]

    async def next(self, kind, count=1, session="root"):
        await until(lambda: len(self.of(kind, session)) >= count)
        return self.of(kind, session)[count - 1]

    async def said(self, session="root"):
        """The text of each user message in the history."""
        history = await self.get_history(session=session)
        return [m.content[0].text for m in history.messages if isinstance(m, wire.User)]


@contextlib.asynccontextmanager
async def served(*script, default="ok", policy=None, **settings):
    provider = ScriptedProvider(script, default=default)
    policy = Policy(retry_base=0, **(policy or {}))
    hub = Hub("m", provider=provider, policy=policy, **settings)
    async with hub, Watcher.attach(hub) as client:
        client.hub, client.provider = hub, provider
        yield client


class Gate:
    """`hold` is a tool that ends when the gate is opened."""

    def __init__(self):
        self.open = asyncio.Event()

        @tool(name="hold")
        async def hold() -> str:
            await self.open.wait()
            return "held"

        self.hold = hold


def offered(request):
    return [spec.name for spec in request.tools]


class Line:
    """A client in plain JSON, over any pair of files."""

    def __init__(self, source, sink):
        self.frames, self.bytes, self.last_id = [], 0, 0
        self._source, self._sink = source, sink
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with contextlib.suppress(ConnectionError), self._source:
            for line in self._source:
                self.bytes += len(line)
                self.frames.append(json.loads(line))

    def write(self, data):
        self._sink.write(data)
        self._sink.flush()

    def send(self, type, **fields):
        self.last_id += 1
        self.write(request(self.last_id, type, **fields))
        return self.last_id

    def wait(self, **wanted):
        index, deadline = 0, time.monotonic() + 60
        while True:
            alive = self.reader.is_alive()
            for frame in self.frames[index:]:
                index += 1
                if wanted.items() <= frame.items():
                    return frame
            assert alive and time.monotonic() < deadline, (wanted, self.frames[-5:])
            time.sleep(0.002)

    def ask(self, type, **fields):
        return self.wait(reply_to=self.send(type, **fields))


def request(id, type, **fields):
    return json.dumps({"v": 1, "id": id, "session": "root", "type": type} | fields).encode() + b"\n"


@contextlib.contextmanager
def process(*options, command=SERVE, **popen):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, *map(str, options)], **pipes | popen) as child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def on_stdio(server, *options, **popen):
    with process("--base-url", server.base_url(), *options, **popen) as child:
        line = Line(child.stdout, child.stdin)
        line.child = child
        try:
            yield line
        finally:
            child.kill()
            line.reader.join()


def dial(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(path))
    return connection
