"""A web request on a thread of 10,000 entries against one of 100, in a warm process.

python -m tests.benchmarks.long_thread [file|postgres]

Each request brings one new message, and gets a new agent, as in the manual. The message is posted
alone, or after the whole history, as both clients post it by default. The model is a real adapter
on a mock transport, which answers at once. Beside them stand an edit, a page's load, and the same
message given to a new agent without a server.

Times are the process's processor time, without the making of the body. A stall is the most of it
that passes between two turns of the loop, so it counts a thread that holds the interpreter's lock.
Python's full collections stall it too, for as long as the whole heap takes, and are listed apart.
The first request on each thread is cold, and is left out of the median.
"""

import asyncio
import contextlib
import gc
import itertools
import statistics
import sys
import tempfile
import time
import timeit
import tracemalloc
import uuid
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec

from rho_fsm import Agent
from rho_fsm.providers import OpenAIChat
from rho_fsm.sessions import FileStore, MemoryStore
from rho_fsm.web import ag_ui, vercel
from tests.web.support import chat_input, events_in, of_type, run_input, ui_user, user

SIZES, ROUNDS = (100, 10_000), 21
SHIPPED = "It has shipped."
JSON = {"content-type": "application/json"}
serials = itertools.count()


def answer(request):
    delta = {"content": SHIPPED}
    if request.content.endswith(b'"Look"}]}'):
        function = {"name": "look_up", "arguments": '{"order": 7}'}
        delta = {"tool_calls": [{"index": 0, "id": f"call_{next(serials)}", "function": function}]}
    chunk = msgspec.json.encode({"choices": [{"delta": delta, "finish_reason": "stop"}]})
    return httpx.Response(200, content=b"data: %b\n\ndata: [DONE]\n\n" % chunk)


MODEL = OpenAIChat(
    base_url="http://model/v1",
    api_key="unused",
    client=httpx.AsyncClient(transport=httpx.MockTransport(answer)),
)


async def look_up(order: int) -> str:
    return "Shipped."


def agent_on(store):
    return Agent("m", provider=MODEL, tools=[look_up], session=store)


async def conversation(size):
    agent = agent_on(store := MemoryStore())
    while len(store.load()) < size:
        await agent.run("Look")
    return store.load()


class Cost(NamedTuple):
    seconds: float
    stall: float  # The longest outside a full collection.
    collections: int
    collection_stall: float


async def timed(deed):
    phases, plain, collecting = [], [0.0], [0.0]

    def on_collection(phase, info):
        if info["generation"] == 2:
            phases.append(phase)

    async def watch():
        while True:
            ended, before = phases.count("stop"), time.process_time()
            await asyncio.sleep(0.001)
            stall = time.process_time() - before
            (collecting if phases.count("start") > ended else plain).append(stall)

    gc.callbacks.append(on_collection)
    watcher, began = asyncio.create_task(watch()), time.process_time()
    await asyncio.sleep(0)
    await deed()
    seconds = time.process_time() - began
    await asyncio.sleep(0.002)
    watcher.cancel()
    gc.callbacks.remove(on_collection)
    return Cost(seconds, max(plain), phases.count("start"), max(collecting))


def filled(store, log):
    store.lock()
    store.append(log)
    store.unlock()
    return store


class NoServer:
    def __init__(self, open_store, thread):
        self.open_store, self.thread = open_store, thread

    async def load(self, log):
        pass

    def prepare(self):
        return self.run

    async def run(self):
        agent = await asyncio.to_thread(agent_on, self.open_store(self.thread))
        await agent.run("Hi")


class Page:
    """Keeps its messages encoded, so that it gives the server's collector no work."""

    def __init__(self, open_store, thread, posts_history):
        self.open_store, self.thread, self.posts_history = open_store, thread, posts_history
        self.history, self.body = [], b""

    def client(self, open_store):
        app = self.protocol(lambda request, thread: agent_on(open_store(thread)))
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://site")

    def keep(self, *messages):
        if self.posts_history:
            self.history += [msgspec.Raw(msgspec.json.encode(each)) for each in messages]

    async def load(self, log):
        """From a copy, so that the server has yet to read the thread itself."""
        async with self.client(lambda thread: filled(MemoryStore(), log)) as client:
            self.keep(*await self.loaded(client))

    def prepare(self):
        message = self.message("Hi", f"m{next(serials)}")
        self.body = msgspec.json.encode(self.input(*self.history, message, thread=self.thread))
        self.keep(message)
        return self.post

    async def post(self):
        async with self.client(self.open_store) as client:
            response = await client.post("/", content=self.body, headers=JSON)
        ending = response.content[-1000:].decode()
        assert SHIPPED in ending
        if self.posts_history:
            assert len(ending) < 1000  # The server found nothing that the page lacked.
            self.keep(self.reply(events_in(ending)))


class HttpAgent(Page):
    protocol, message, input = map(staticmethod, (ag_ui, user, run_input))

    async def loaded(self, client):
        events = events_in((await client.post("/", json=run_input(thread=self.thread))).text)
        return of_type(events, "MESSAGES_SNAPSHOT")[-1]["messages"]

    def reply(self, events):
        [start] = of_type(events, "TEXT_MESSAGE_START")
        return {"id": start["messageId"], "role": "assistant", "content": SHIPPED}


class UseChat(Page):
    protocol, message, input = map(staticmethod, (vercel, ui_user, chat_input))

    async def loaded(self, client):
        return (await client.get(f"/{self.thread}/messages")).json()

    def reply(self, events):
        parts = [{"type": "step-start"}, {"type": "text", "text": SHIPPED, "state": "done"}]
        return {"id": events[0]["messageId"], "role": "assistant", "parts": parts}


class Editing(UseChat):
    """Its first request brings a message, and each later one an edit of that."""

    def prepare(self):
        message = ui_user(f"Hi {next(serials)}", "edited")
        self.body = msgspec.json.encode(chat_input(message, thread=self.thread, messageId="edited"))
        return self.post


class Loading(UseChat):
    def prepare(self):
        return self.get

    async def get(self):
        async with self.client(self.open_store) as client:
            assert SHIPPED.encode() in (await client.get(f"/{self.thread}/messages")).content


WAYS = {
    "no server": NoServer,
    "AG-UI, one message": partial(HttpAgent, posts_history=False),
    "AI SDK, one message": partial(UseChat, posts_history=False),
    "AG-UI, whole history": partial(HttpAgent, posts_history=True),
    "AI SDK, whole history": partial(UseChat, posts_history=True),
    "AI SDK, an edit": partial(Editing, posts_history=False),
    "AI SDK, a page that loads": partial(Loading, posts_history=False),
}


async def peak_bytes(deed):
    tracemalloc.start()
    await deed()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def stalls_in(costs):
    _, stalls, counts, collection_stalls = zip(*costs, strict=True)
    longest = f", of up to {max(collection_stalls) * 1e3:.0f} ms" if any(counts) else ""
    return f"longest stall {max(stalls) * 1e3:.0f} ms; full collections: {sum(counts)}{longest}"


async def main(open_store):
    bare = min(timeit.repeat(gc.collect, timer=time.process_time, number=1))
    print(f"a full collection, before any thread: {bare * 1e3:.0f} ms")
    logs = [await conversation(size) for size in SIZES]
    for name, way in WAYS.items():
        users = [way(open_store, str(uuid.uuid4())) for _ in SIZES]
        for each, log in zip(users, logs, strict=True):
            filled(open_store(each.thread), log)
            await each.load(log)
        gc.collect()
        (_, *on_short), (cold, *on_long) = [
            [await timed(each.prepare()) for _ in range(ROUNDS)] for each in users
        ]
        short, long = (statistics.median(c.seconds for c in each) for each in (on_short, on_long))
        peak = await peak_bytes(users[1].prepare())
        print(
            f"{name}: {long / short:.1f} times ({long * 1e3:.0f} ms against {short * 1e3:.1f} ms), "
            f"peak {peak / 2**20:.0f} MiB"
        )
        print(f"  {len(on_long)} warm: {stalls_in(on_long)}")
        print(f"  1 cold: {stalls_in([cold])}", flush=True)
        if getattr(users[1], "posts_history", False):
            decode = partial(msgspec.json.decode, body := users[1].body)
            floor = min(timeit.repeat(decode, timer=time.process_time, number=1))
            print(f"  floor: msgspec decodes its {len(body) / 1e3:.0f} kB in {floor * 1e3:.1f} ms")


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        if sys.argv[1:] == ["postgres"]:
            from rho_fsm.sessions.postgres import PostgresStore
            from tests.support.postgres import running_postgres

            url = stack.enter_context(running_postgres()).url
            asyncio.run(main(lambda thread: PostgresStore(url, thread)))
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            asyncio.run(main(lambda thread: FileStore(folder / thread)))
