"""What `verify` costs as rules are added, as ratios of CPU time from one run.

python -m tests.benchmarks.proof_cost
"""

import time

from rho_fsm import rules, tool
from rho_fsm.verify import verify
from tests.rules.proof.rig import agent_with
from tests.rules.proof.table import ROWS

MANUAL = [
    rules.requires("refund", after="look_up", same="order_id"),
    rules.at_most(1, "refund", same="order_id"),
    rules.must("send_receipt", after="refund", same="order_id"),
]
CLAIM = rules.requires("refund", after="look_up")


def act(order_id: str) -> str: ...


def timed(tools, stated, claim):
    """The least time of three, and the report."""
    agent, times = agent_with(tools, stated), []
    for _ in range(3):
        began = time.process_time()
        report = verify(agent, claims=[claim])
        times.append(time.process_time() - began)
    assert not report.undecided
    return min(times), report


def of_order(stated):
    names = dict.fromkeys(name for rule in stated for name in rule.tools if name != "*")
    seconds, report = timed([tool(act, name=name) for name in names], stated, CLAIM)
    assert report.proved
    return seconds, report


def others(count):
    """Rules of each form, in groups that share four tools."""
    for n in range(count):
        a, b, c, d = (f"{letter}{n // 4}" for letter in "abcd")
        yield [
            rules.never(c, after=d, same="order_id"),
            rules.requires(b, after=a, same="order_id"),
            rules.at_most(1 + n % 7, b, same="order_id"),
            rules.must(d, after=b, same="order_id"),
        ][n % 4]


def main():
    few, many = (of_order([*MANUAL, *others(count - 3)])[0] for count in (4, 50))
    print(f"50 rules: {many / few:.1f} times 4 ({few:.1f} s)")
    plain, _ = of_order(MANUAL)
    for budget in (20, 1000):
        seconds, report = of_order([*MANUAL, rules.at_most(budget, "*", scope="prompt")])
        assert report.traps
        print(f"A budget of {budget:,} calls: {seconds / plain:.1f} times none ({plain:.1f} s)")
    for name, (tools, stated, claim, expected) in ROWS.items():
        seconds, report = timed(tools, stated, claim)
        assert report.proved if expected == "proved" else report.violations
        print(f"{name}: {expected} in {seconds:.2f} CPU s")


if __name__ == "__main__":
    main()
