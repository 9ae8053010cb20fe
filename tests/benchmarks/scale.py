"""How time and memory grow with size: python -m tests.benchmarks.scale

Each workload runs at a usual size and at ten times that. Linear growth is a ratio of 10.
"""

import asyncio
import gc
import json
import tempfile
import time
import timeit
import tracemalloc
from functools import partial
from pathlib import Path

from rho_fsm import Agent, core
from rho_fsm.core import ModelInfo, Setup, State, inputs
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage, Text, UserMessage
from rho_fsm.providers import OpenAIChat
from rho_fsm.sessions import FileStore
from tests.benchmarks.race import bench_server


def session_of(size, folder):
    """Writes a session, and gives the work of opening it and running one more turn."""
    path = Path(folder) / f"{size}.jsonl"
    said = (UserMessage, AssistantMessage)
    store = FileStore(path)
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
    return lambda provider: Agent("stream-1", provider=provider, session=path).run_sync("Go.")


def lines_of(size, folder):
    """The least that any reader of that session does, to show what is the machine's own growth."""
    path = Path(folder) / f"{size}.jsonl"
    return lambda provider: [json.loads(line) for line in path.read_bytes().splitlines()]


def reply_of(size, folder):
    async def read(provider):
        events = Agent(f"stream-{size}", provider=provider).stream("Go.")
        assert sum([event.type == "message_update" async for event in events]) == size

    return lambda provider: asyncio.run(read(provider))


def cpu_seconds(work, collector):
    """The least of five runs, with Python's cycle collector on or off."""
    seconds = []
    for _ in range(5):
        gc.collect()
        seconds.append(timeit.timeit(work, collector, time.process_time, 1))
    return min(seconds)


def peak_megabytes(work):
    gc.collect()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure(work):
    return {
        "CPU s": cpu_seconds(work, gc.enable),
        "CPU s, collector off": cpu_seconds(work, gc.disable),
        "peak MB": peak_megabytes(work),
    }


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
    workloads = [
        ("entries", session_of, 10_000),
        ("entries, json.loads alone", lines_of, 10_000),
        ("deltas", reply_of, 20_000),
    ]
    with bench_server(0) as url, tempfile.TemporaryDirectory() as folder:
        provider = OpenAIChat(base_url=url)
        for name, make, size in workloads:
            usual, large = (measure(partial(make(n, folder), provider)) for n in (size, 10 * size))
            print(f"{size:,} and {10 * size:,} {name}")
            for figure, before in usual.items():
                after = large[figure]
                print(f"  {figure}: {before:.2f}, {after:.2f} ({after / before:.1f}x)")


if __name__ == "__main__":
    main()
