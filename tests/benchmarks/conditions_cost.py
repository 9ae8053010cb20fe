"""What rules about values cost, as ratios of CPU time from one run. It needs cedarpy.

python -m tests.benchmarks.conditions_cost
"""

import json
import time
from dataclasses import dataclass
from datetime import timedelta

import cedarpy

from rho_fsm import Agent, Policy, rules
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.evaluator import Evaluator
from rho_fsm.rules.judge import Judge
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.tools import to_tool

ROUNDS, REPEATS, TURNS = 15, 500, 100


@dataclass
class Order:
    cents: int
    status: str
    customer: str


def look_up(order_id: str) -> Order:
    return Order(5000, "delivered", "c7")


def refund(order_id: str, cents: int) -> str:
    return "Refunded."


ORDER, ME = rules.latest(look_up, same="order_id"), rules.label("customer")
RESULT = json.dumps(vars(look_up("")))
CONDITION = rules.only_if(
    refund,
    lambda cents, order=ORDER, me=ME: (
        order.status == "delivered" and order.customer == me and cents <= order.cents
    ),
)
CEDAR = """permit(principal, action == Action::"refund", resource) when {
    resource.status == "delivered" && resource.customer == principal.name
    && context.cents <= resource.cents };"""
TEN = [
    CONDITION,
    rules.only_if(refund, lambda cents: cents > 0),
    rules.only_if(refund, lambda cents: cents <= 5000),
    rules.only_if(refund, lambda cents: cents % 5 == 0),
    rules.only_if(refund, lambda order_id: len(order_id) < 10),
    rules.only_if(refund, lambda order_id: not order_id.startswith("gift")),
    rules.only_if(refund, lambda order=ORDER: order.status in ("delivered", "returned")),
    rules.only_if(refund, lambda order=ORDER, me=ME: order.customer == me),
    rules.only_if(refund, lambda cents, order=ORDER: cents * 2 <= order.cents),
    rules.only_if(refund, lambda now=rules.NOW: now.year > 2000),
]


def least(*works):
    """The least time of each. They take turns, so that a slow moment hits them alike."""

    def seconds(work):
        began = time.process_time()
        work()
        return time.process_time() - began

    return [min(each) for each in zip(*[map(seconds, works) for _ in range(ROUNDS)], strict=True)]


def repeated(work):
    return lambda: [work() for _ in range(REPEATS)]


def engine(rule, earlier):
    """A function that gives the whole verdict on a refund, after so many calls."""
    book, memory = Rulebook([rule], {"customer": "c7"}), Memory()
    for n in range(earlier):
        name, arguments = ("refund", "look_up")[n % 2], {"order_id": str(n // 2), "cents": 1}
        memory = book.started(memory, Attempt(str(n), name, arguments))
        memory = book.ended(memory, str(n), Ending("took_effect", n, result=RESULT))
    evaluator = Evaluator(book, {each.name: each for each in map(to_tool, (look_up, refund))})

    def verdict():
        new, judge = (
            Attempt("new", "refund", {"order_id": "3", "cents": 5}),
            Judge(book, memory, earlier),
        )
        found = judge.verdict(new)
        if found.questions:
            found = judge.concluded(new, found, evaluator.answer(new, found.questions, earlier))
        assert not found.objections

    return verdict


def cedar(parsed_entities):
    policies = cedarpy.PolicySet.from_str(CEDAR)
    entities = [
        {"uid": {"type": "User", "id": "c7"}, "attrs": {"name": "c7"}, "parents": []},
        {"uid": {"type": "Order", "id": "3"}, "attrs": json.loads(RESULT), "parents": []},
    ]
    entities = cedarpy.Entities.from_json_str(json.dumps(entities)) if parsed_entities else entities
    request = {"principal": 'User::"c7"', "action": 'Action::"refund"', "resource": 'Order::"3"'}

    def verdict():
        assert cedarpy.is_authorized(
            request | {"context": {"cents": 5}}, policies, entities
        ).allowed

    return verdict


def turns(stated):
    refunds = [call("refund", order_id="7", cents=5)] * TURNS
    settings = {"tools": [look_up, refund], "rules": stated, "labels": {"customer": "c7"}}

    def run():
        model = ScriptedProvider([call("look_up", order_id="7"), *refunds, "Done."])
        agent = Agent("m", provider=model, policy=Policy(max_iterations=10**6), **settings)
        assert agent.run_sync("Go").entries[-2].message.text == "Refunded."

    return run


def main():
    few, many, fresh, parsed = least(
        *map(
            repeated, (engine(CONDITION, 10), engine(CONDITION, 10_000), cedar(False), cedar(True))
        )
    )
    print(f"A verdict with a look-up and a condition: {few / REPEATS * 1e6:.0f} us")
    for name, cost in (("given the order", fresh), ("with it parsed already", parsed)):
        print(f"  times cedarpy {name}: {few / cost:.2f}, and {many / cost:.2f} after 10,000 calls")
    for rule in (
        rules.at_most(10**6, refund, of="cents"),
        rules.at_most(10**6, refund, of="cents", within=timedelta(days=1)),
    ):
        few, many = least(repeated(engine(rule, 10)), repeated(engine(rule, 10_000)))
        print(f"{rule}: {many / few:.2f} times as much after 10,000 calls as after 10")
    plain, ruled = least(turns([]), turns(TEN))
    print(f"A turn with ten conditions: {ruled / plain:.2f} times one without")


if __name__ == "__main__":
    main()
