"""The cost of a turn on Temporal, beside the same turn under asyncio with the same database.

    python -m tests.benchmarks.temporal_cost HOST:PORT POSTGRES_URL

A turn is a model call and a tool call with a 2 kB result. Both take no time themselves.
"""

import asyncio
import contextlib
import sys
import tempfile
import time
import uuid

from temporalio.client import Client

from rho_fsm import Agent, ToolOutput
from rho_fsm.integrations.temporal import connect
from rho_fsm.sessions.postgres import PostgresStore
from rho_fsm.testing import ScriptedProvider, call
from tests.support.temporal import worker_processes

TURNS, SESSIONS, TURNS_EACH = 20, 100, 3


def fetch(last: bool):
    """Fetch."""
    return ToolOutput("x" * 2000, terminate=last)


def answer(request):
    turn = len(request.messages) // 2 + 1
    return ["Fetching it now.", call("fetch", last=turn == int(request.messages[0].text))]


def make(**settings):
    return Agent("scripted", provider=ScriptedProvider(default=answer), tools=[fetch], **settings)


async def timed(agents, turns):
    began = time.perf_counter()
    results = await asyncio.gather(*[agent.run(str(turns)) for agent in agents])
    assert all(len(result.entries) == 1 + 3 * turns for result in results)
    return time.perf_counter() - began


async def measure(address, url, queue):
    client = await Client.connect(address)

    async def remote(sessions, turns):
        async with contextlib.AsyncExitStack() as stack:
            opening = [connect(client, task_queue=queue) for _ in range(sessions)]
            agents = [await stack.enter_async_context(each) for each in opening]
            return await timed(agents, turns), agents[0].session_id

    await remote(4, 2)  # Warms both workers up.
    local = min([await timed([make(session=PostgresStore(url))], TURNS) for _ in range(3)])
    alone, session_id = min([await remote(1, TURNS) for _ in range(3)])
    info = (await client.get_workflow_handle(f"rho-fsm-{session_id}").describe()).raw_info
    together, _ = await remote(SESSIONS, TURNS_EACH)

    print(f"asyncio, best of 3:  {local / TURNS * 1000:.1f} ms a turn")
    print(f"Temporal, best of 3: {alone / TURNS * 1000:.0f} ms a turn ({alone / local:.0f} times)")
    size = info.history_size_bytes / TURNS / 1000
    print(f"history:             {info.history_length / TURNS:.0f} events, {size:.0f} kB a turn")
    print(f"{SESSIONS} sessions at once: {SESSIONS * TURNS_EACH / together:.1f} turns a second")


def main(address, url):
    queue, factory = f"cost-{uuid.uuid4().hex[:8]}", "tests.benchmarks.temporal_cost:make"
    with (
        tempfile.TemporaryDirectory() as folder,
        worker_processes(2, factory, address, url, queue, folder),
    ):
        asyncio.run(measure(address, url, queue))


if __name__ == "__main__":
    main(*sys.argv[1:])
