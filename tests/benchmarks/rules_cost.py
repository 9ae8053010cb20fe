"""What rules and large batches cost, as ratios of CPU time from one run.

python -m tests.benchmarks.rules_cost
"""

import time

from rho_fsm import Agent, Policy, rules
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.verify import verify
from tests.verify.test_proof import CLAIMS, retail

RULES = [
    rules.requires("refund", after="look_up", same="order"),
    rules.at_most(1, "refund", same="order"),
]
VALUES, TURNS, ROUNDS = 3_000, 200, 7


async def look_up(order: int) -> str:
    return "found"


async def refund(order: int) -> str:
    return "refunded"


def seconds(script, stated, entries=()):
    agent = Agent(
        "m",
        provider=ScriptedProvider([*script, "Done."]),
        tools=[look_up, refund],
        rules=stated,
        policy=Policy(max_iterations=10**6),
        session=MemoryStore(entries),
    )
    began = time.process_time()
    result = agent.run_sync("Go")
    return time.process_time() - began, result


def best(*cases):
    """The least time of each case. They take turns, so that a slow moment hits them alike."""
    rounds = [[seconds(*case)[0] for case in cases] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def batch(size):
    return [[call(name, order=n) for n in range(size // 2) for name in ("look_up", "refund")]]


def main():
    seen = [[call("look_up", order=n + at) for n in range(100)] for at in range(0, VALUES, 100)]
    history = seconds(seen, RULES)[1].entries
    turns = [call("refund", order=n) for n in range(TURNS)]
    plain, ruled = best((turns, [], history), (turns, RULES, history))
    print(
        f"A turn with two rules and {VALUES:,} values seen: {ruled / plain:.2f} times one without"
    )
    for name, stated in (("without rules", []), ("with rules", RULES)):
        small, large = best((batch(100), stated), (batch(1_000), stated))
        print(f"1,000 calls in a batch, {name}: {large / small:.1f} times 100 ({large:.2f} s)")
    began = time.process_time()
    assert verify(retail(), claims=CLAIMS).ok
    print(f"A claim about the retail agent: proved in {time.process_time() - began:.1f} CPU s")


if __name__ == "__main__":
    main()
