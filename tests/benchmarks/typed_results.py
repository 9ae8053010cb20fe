"""How many of 20 tasks give a valid typed result on a small local model, and in how many requests.

python -m tests.benchmarks.typed_results FILE.gguf
"""

import asyncio
import functools
import sys
from dataclasses import dataclass
from typing import Literal
from unittest import mock

from rho_fsm import Agent, Policy, RunError
from rho_fsm.providers import _local

POLICY = Policy(max_iterations=4, max_output_tokens=60)


@dataclass
class Place:
    city: str
    country: str


@dataclass
class Refund:
    order_id: int
    cents: int


@dataclass
class Review:
    sentiment: Literal["positive", "negative"]


@dataclass
class Basket:
    items: list[str]


SIGHTS = "the Eiffel Tower", "the Colosseum", "Big Ben", "the Acropolis", "the Kremlin"
OPINIONS = "I love it", "It broke at once", "Best kettle ever", "A waste of money", "Works well"
GOODS = "milk and eggs", "tea", "rice, oil and salt", "two pens", "soap and bread"
TASKS = [
    *[(f"Where is {sight}?", Place) for sight in SIGHTS],
    *[(f"Refund {n * 350} cents for order {n + 10}.", Refund) for n in range(1, 6)],
    *[(f"Classify this review: {opinion}.", Review) for opinion in OPINIONS],
    *[(f"List what I need to buy: {goods}.", Basket) for goods in GOODS],
]


async def main(path):
    valid = requests = 0
    for prompt, kind in TASKS:
        async with Agent(f"local:{path}", output=kind, policy=POLICY) as agent:
            try:
                valid += isinstance((await agent.run(prompt)).output, kind)
            except RunError as error:
                print(f"{prompt} {error}", file=sys.stderr)
            messages = [each.message for each in agent.entries if each.type == "message"]
            requests += sum(each.role == "assistant" for each in messages)
    print(f"{valid} of {len(TASKS)} are valid, after {requests} requests")


if __name__ == "__main__":
    # `local:` has no setting for the temperature.
    greedy = functools.partial(_local._Loopback, extra_body={"temperature": 0})
    with mock.patch.object(_local, "_Loopback", greedy):
        asyncio.run(main(sys.argv[1]))
