"""How time and memory grow with size: python -m tests.benchmarks.scale

Each workload runs at a usual size and at ten times that. Linear growth is a ratio of 10.
"""

import asyncio
import gc
import tempfile
import time
import timeit
import tracemalloc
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


def reply_of(size, folder):
    async def read(provider):
        events = Agent(f"stream-{size}", provider=provider).stream("Go.")
        assert sum([event.type == "message_update" async for event in events]) == size

    return lambda provider: asyncio.run(read(provider))


def measure(work, provider):
    """The least CPU seconds of three runs, and the peak megabytes of a fourth."""
    gc.collect()
    seconds = min(timeit.repeat(lambda: work(provider), gc.enable, time.process_time, 3, 1))
    tracemalloc.start()
    work(provider)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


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
    with bench_server(0) as url, tempfile.TemporaryDirectory() as folder:
        provider = OpenAIChat(base_url=url)
        for name, make, size in [("entries", session_of, 10_000), ("deltas", reply_of, 20_000)]:
            (t1, m1), (t2, m2) = (measure(make(n, folder), provider) for n in (size, 10 * size))
            print(f"{size:,} {name}: {t1:.2f} s, {m1:.1f} MB")
            print(
                f"{10 * size:,} {name}: {t2:.2f} s ({t2 / t1:.1f}x), {m2:.1f} MB ({m2 / m1:.1f}x)"
            )


if __name__ == "__main__":
    main()
