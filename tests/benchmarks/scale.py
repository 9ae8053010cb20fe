"""How time and memory grow with size: python -m tests.benchmarks.scale

Each workload runs at a usual size and at ten times that. Linear growth is a ratio of 10.
CPU time and memory are this process's own, so only the wall time includes PostgreSQL's work.
"""

import asyncio
import gc
import json
import statistics
import tempfile
import time
import timeit
import tracemalloc
import uuid
from collections import deque
from functools import partial
from pathlib import Path

from rho_fsm import Agent, Policy, core
from rho_fsm.core import ModelInfo, Setup, State, inputs
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage, Text, UserMessage
from rho_fsm.providers import OpenAIChat
from rho_fsm.sessions import FileStore
from rho_fsm.sessions.postgres import PostgresStore
from rho_fsm.testing import ScriptedProvider, call
from tests.benchmarks.race import bench_server
from tests.support.postgres import running_postgres

ROUNDS = 7


def new_path(folder):
    return Path(folder) / f"{uuid.uuid4()}.jsonl"


def session_of(size, folder):
    """Writes a session, and gives the work of opening it and running one more turn."""
    return one_more_turn(size, partial(FileStore, new_path(folder)))


def postgres_session_of(url, size, folder):
    return one_more_turn(size, partial(PostgresStore, url, uuid.uuid4()))


def run_of(new_store, turns, folder):
    """A run of that many turns, each of which calls a tool."""

    async def step() -> str:
        return "x" * 200

    def work(provider):
        script = ScriptedProvider([*[call("step")] * turns, "Done."])
        script.requests = deque(maxlen=0)  # Keeping each request would itself be quadratic.
        settings = {"tools": [step], "policy": Policy(max_iterations=turns + 1)}
        result = Agent("m", provider=script, session=new_store(), **settings).run_sync("Go.")
        assert result.text == "Done."

    return work


def one_more_turn(size, open_store):
    said = (UserMessage, AssistantMessage)
    store = open_store()
    store.lock()
    store.load()
    store.append(
        [
            MessageEntry(
                f"{n + 1:08x}", f"{n:08x}" if n else None, 0, said[n % 2]((Text(f"{n:<200}"),))
            )
            for n in range(size)
        ]
    )
    store.unlock()
    return lambda provider: Agent("stream-1", provider=provider, session=open_store()).run_sync(
        "Go."
    )


def lines_of(size, folder):
    """The least that any reader of that session does, to show what is the machine's own growth."""
    path = new_path(folder)
    one_more_turn(size, partial(FileStore, path))
    return lambda provider: [json.loads(line) for line in path.read_bytes().splitlines()]


def reply_of(size, folder):
    async def read(provider):
        events = Agent(f"stream-{size}", provider=provider).stream("Go.")
        assert sum([event.type == "message_update" async for event in events]) == size

    return lambda provider: asyncio.run(read(provider))


def seconds(work, times):
    """The CPU and wall time of one run, from that many in a row."""
    cpu = wall = 0
    for _ in range(times):
        gc.collect()
        cpu, wall = cpu - time.process_time(), wall - time.perf_counter()
        work()
        cpu, wall = cpu + time.process_time(), wall + time.perf_counter()
    return cpu / times, wall / times


def peak_megabytes(work):
    gc.collect()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure(usual, large):
    """Ten usual runs take turns with a large one, so that both meet as much of any slow spell."""
    rounds = [(seconds(usual, 10), seconds(large, 1)) for _ in range(ROUNDS)]
    cpu, wall = (
        [statistics.mean(r[size][clock] for r in rounds) for size in (0, 1)] for clock in (0, 1)
    )
    return {"CPU s": cpu, "wall s": wall, "peak MB": [peak_megabytes(usual), peak_megabytes(large)]}


def core_microseconds_a_delta(count=20_000):
    def stream():
        state = first.state
        for _ in range(count):
            state = core.step(state, delta).state

    first = core.step(State(Setup(ModelInfo("m", "m"))), inputs.Prompt("Go."))
    delta = inputs.ModelDelta(first.effects[0].id, "text", " word")
    return min(timeit.repeat(stream, gc.enable, time.process_time, 5, 1)) / count * 1e6


def main():
    print(f"the core: {core_microseconds_a_delta():.1f} us a delta")
    with (
        bench_server(0) as url,
        tempfile.TemporaryDirectory() as folder,
        running_postgres() as server,
    ):
        provider = OpenAIChat(base_url=url)

        def new_file():
            return FileStore(new_path(folder))

        workloads = [
            ("entries", session_of, 1_000),
            ("entries in PostgreSQL", partial(postgres_session_of, server.url), 1_000),
            ("entries", session_of, 10_000),
            ("entries, json.loads alone", lines_of, 10_000),
            ("entries in PostgreSQL", partial(postgres_session_of, server.url), 10_000),
            ("turns in a file", partial(run_of, new_file), 100),
            ("turns in PostgreSQL", partial(run_of, partial(PostgresStore, server.url)), 100),
            ("deltas", reply_of, 20_000),
        ]
        for name, make, size in workloads:
            figures = measure(*(partial(make(n, folder), provider) for n in (size, 10 * size)))
            print(f"{size:,} and {10 * size:,} {name}", flush=True)
            for figure, (before, after) in figures.items():
                print(f"  {figure}: {before:.3f}, {after:.3f} ({after / before:.1f}x)")


if __name__ == "__main__":
    main()
