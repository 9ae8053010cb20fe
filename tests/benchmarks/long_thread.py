"""A web request on a thread of 10,000 entries against one of 100, in a warm process.

python -m tests.benchmarks.long_thread [file|postgres]

Each request posts one new message, and gets a new agent, as in the manual. The model answers at
once. Beside it stands the same message given to a new agent without a server. Times are processor
time, and a stall is that of the loop's own thread.
"""

import asyncio
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
import tracemalloc
import uuid
from pathlib import Path

import httpx

from rho_fsm import Agent
from rho_fsm.messages import Text, ToolCall
from rho_fsm.model import Reply
from rho_fsm.sessions import FileStore, MemoryStore
from rho_fsm.web import ag_ui, vercel
from tests.web.support import chat_input, run_input, ui_user, user

SIZES, ROUNDS = (100, 10_000), 4
serials = itertools.count()


class Model:
    name = api = "scripted"

    async def stream(self, request):
        if request.messages[-1].text == "Look":
            yield Reply((ToolCall(f"call_{next(serials)}", "look_up", {"order": 7}),))
        else:
            yield Reply((Text("It has shipped."),))


async def look_up(order: int) -> str:
    return "Shipped."


def agent_on(store):
    return Agent("m", provider=Model(), tools=[look_up], session=store)


async def conversation(size):
    agent = agent_on(store := MemoryStore())
    while len(store.load()) < size:
        await agent.run("Look")
    return store.load()


async def timed(deed):
    """The seconds of processor time that `deed` takes, and the longest that it held the loop."""
    longest = 0.0

    async def watch():
        nonlocal longest
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.thread_time() - before)

    watcher, began = asyncio.create_task(watch()), time.process_time()
    await asyncio.sleep(0)
    await deed()
    seconds = time.process_time() - began
    await asyncio.sleep(0.002)
    watcher.cancel()
    return seconds, longest


async def main(open_store):
    def poster(app, body):
        transport = httpx.ASGITransport(app(lambda request, thread: agent_on(open_store(thread))))

        async def post(thread):
            async with httpx.AsyncClient(transport=transport) as client:
                response = await client.post("http://site/", json=body(f"m{next(serials)}", thread))
                assert "It has shipped." in response.text[-1000:]

        return post

    async def without_a_server(thread):
        agent = await asyncio.to_thread(agent_on, open_store(thread))
        await agent.run("Hi")

    ways = {
        "no server": without_a_server,
        "AG-UI": poster(ag_ui, lambda id, thread: run_input(user("Hi", id), thread=thread)),
        "AI SDK": poster(vercel, lambda id, thread: chat_input(ui_user("Hi", id), thread=thread)),
    }
    logs = [await conversation(size) for size in SIZES]
    for name, way in ways.items():
        threads = [str(uuid.uuid4()) for _ in SIZES]
        for thread, log in zip(threads, logs, strict=True):
            store = open_store(thread)
            store.lock()
            store.append(log)
            store.unlock()
        rounds = [[await timed(lambda t=t: way(t)) for t in threads] for _ in range(ROUNDS)]  # noqa: B023
        short, long = (statistics.median(each[at][0] for each in rounds[1:]) for at in (0, 1))
        stall = max(each[1][1] for each in rounds)
        tracemalloc.start()
        await way(threads[1])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(
            f"{name}: {long / short:.1f} times ({long * 1e3:.0f} ms against {short * 1e3:.1f} ms), "
            f"longest stall {stall * 1e3:.0f} ms, peak {peak / 2**20:.0f} MiB",
            flush=True,
        )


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
