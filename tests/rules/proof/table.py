"""Claims about values, each with its rules and its verdict."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from pydantic import Field

from rho_fsm import rules, tool

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)


@dataclass
class Order:
    id: str
    cents: int
    status: str
    customer: str


def look_up(order_id: str) -> Order: ...
def refund(order_id: str, cents: int) -> str: ...
@tool(name="refund")
def positive_refund(order_id: str, cents: Annotated[int, Field(gt=0)]) -> str: ...


def eligible(order):
    return sum(map(ord, order.id + order.status)) % 7 != 3


order = rules.latest(look_up, same="order_id")
SMALL = rules.only_if(refund, lambda cents: 0 < cents <= 500)
PAID = rules.only_if(refund, lambda cents, order=order: 0 < cents <= order.cents)
ONCE = rules.at_most(1, refund, same="order_id")
ONCE_EVER = rules.at_most(1, refund, same="order_id", scope="shared")
NO_MORE_THAN_PAID = rules.at_most(lambda order=order: order.cents, refund, "cents", same="order_id")
HOURLY = rules.at_most(3, refund, within=HOUR)
TOOLS = [look_up, refund]


def times(limit):
    return rules.at_most(limit, refund, same="order_id")


def in_all(limit):
    return rules.at_most(limit, refund, of="cents", same="order_id")


ROWS = {
    "a sum from a count": (TOOLS, [SMALL, times(1000)], in_all(500_000), "proved"),
    "a sum that is too low": (TOOLS, [SMALL, times(4)], in_all(1999), "false"),
    "a limit from a result": (TOOLS, [PAID, ONCE], NO_MORE_THAN_PAID, "proved"),
    "the same, twice": (TOOLS, [PAID], NO_MORE_THAN_PAID, "false"),
    "a type's bound": (
        [positive_refund],
        [rules.only_if(refund, lambda cents: cents <= 500)],
        rules.only_if(refund, lambda cents: 0 < cents < 501),
        "proved",
    ),
    "an opaque helper": (
        TOOLS,
        [rules.only_if(refund, lambda cents, order=order: eligible(order) and cents <= 500)],
        rules.only_if(refund, lambda order=order: eligible(order)),
        "proved",
    ),
    "two sessions": (TOOLS, [ONCE], ONCE_EVER, "false"),
    "a shorter window": (TOOLS, [HOURLY], rules.at_most(3, refund, within=MINUTE), "proved"),
    "a longer window": (TOOLS, [HOURLY], rules.at_most(3, refund, within=DAY), "false"),
}
