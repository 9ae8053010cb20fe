"""How fast `rho-fsm check` reads a million events, and in how much memory.

Run it with `python -m tests.benchmarks.check_speed`. Each run of a trace is a session of its own.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.verify import traces


async def long_replies(make):
    words = "word " * 100
    await make([[words, traces.call("add", a=1, b=2)], words]).run("Go")


def write(path, run, count):
    text = traces.encoded([event | {"session_id": "@session@"} for event in run])
    runs = -(-count // len(run))
    with path.open("wb") as file:
        for number in range(runs):
            file.write(text.replace(b"@session@", b"%036d" % number))
    return runs * len(run)


def measure(*arguments):
    """Seconds by the clock, seconds of CPU, and peak MiB."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    shapes = {
        "replies of 100 deltas": traces.record(long_replies),
        "short replies, tools, retries": traces.our_trace("tour"),
        "pi": traces.pi_trace("pi-two-tools"),
    }
    parse = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.jsonl")
        for (name, run), count in itertools.product(shapes.items(), (50_000, 1_000_000)):
            events = write(path, run, count)
            wall, cpu, memory = measure("-m", "rho_fsm", "check", path)
            figures = {
                "events": events,
                "file_mib": path.stat().st_size / 2**20,
                "seconds": wall,
                "cpu_seconds": cpu,
                "times_json_loads": cpu / measure("-c", parse, path)[1],
                "peak_mib": memory,
            }
            print(name, json.dumps({key: round(value, 1) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
