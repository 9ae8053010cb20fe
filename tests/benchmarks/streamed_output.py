"""How the CPU time of `stream_output` grows with the size of the typed result.

Run it with `python -m tests.benchmarks.streamed_output`. The arguments come in pieces of 16
characters. A linear cost makes the ratio 10, and parsing at every piece would make it near 100.
"""

import asyncio
import json
import time
from dataclasses import dataclass

from rho_fsm import Agent
from rho_fsm.testing import ScriptedProvider, call

SIZES = (100_000, 1_000_000)
REPEATS = 3


@dataclass
class Row:
    number: int
    text: str


async def measure(size):
    """Seconds of CPU, and the number of values yielded."""
    row = {"number": 1000, "text": "word " * 15}
    rows = [row] * (size // len(json.dumps(row, separators=(",", ":")) + ","))
    model = ScriptedProvider([call("final_result", value=rows)])
    agent = Agent("scripted", provider=model, output=list[Row])
    began, yielded, last = time.process_time(), 0, None
    async for value in agent.stream_output("Report."):
        yielded, last = yielded + 1, value
    seconds = time.process_time() - began
    assert last == [Row(**row)] * len(rows)
    return seconds, yielded


async def main():
    await measure(1000)  # Imports are not to be counted.
    best = [min([await measure(size) for _ in range(REPEATS)]) for size in SIZES]
    for size, (seconds, yielded) in zip(SIZES, best, strict=True):
        print(f"{size:>9,} bytes: {seconds:.2f} s of CPU, {yielded} values")
    print(f"ratio: {best[1][0] / best[0][0]:.1f}")


if __name__ == "__main__":
    asyncio.run(main())
