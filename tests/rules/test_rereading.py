"""A session's earlier calls count under a tool that has changed since."""

from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from rho_fsm import Agent, rules, tool
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call

Upper = Annotated[str, AfterValidator(str.upper)]
Prefixed = Annotated[str, AfterValidator(lambda text: f"shop-{text}")]


def plain(order: str, cents: int): ...
def with_a_default(order: str, cents: int, note: str = ""): ...
def upper(order: Upper, cents: int): ...
def upper_and_bounded(order: Upper, cents: Annotated[int, Field(le=500)]): ...
def prefixed(order: Prefixed, cents: int): ...
def in_a_shop(order: str, cents: int, shop: str = "main"): ...
def clamped(order: str, cents: Annotated[int, AfterValidator(lambda cents: min(cents, 500))]): ...


def refund(function, stated, store, cents):
    provider = ScriptedProvider([call("refund", order="a7", cents=cents)], default="Done.")
    tools = [tool(function, name="refund", description="Refund.")]
    agent = Agent("m", provider=provider, tools=tools, rules=stated, session=store)
    agent.run_sync("Go.")
    return agent


@pytest.mark.parametrize("before", [plain, with_a_default])
@pytest.mark.parametrize(
    ("after", "rule"),
    [
        (upper, rules.at_most(1, "refund", same="order")),
        (upper_and_bounded, rules.at_most(1, "refund", same="order")),
        (prefixed, rules.at_most(1, "refund", same="order")),
        (in_a_shop, rules.at_most(1, "refund", same=("order", "shop"))),
        (clamped, rules.at_most(1000, "refund", of="cents")),
    ],
)
def test_a_changed_tool_does_not_make_room(before, after, rule):
    refund(before, [], store := MemoryStore(), 1000)
    assert refund(after, [rule], store, 500).entries[-2].message.cause == "refused"
    unruled = refund(after, [], store, 500)
    assert len(rules.audit([rule], store, tools=unruled.ruled_tools)) == 1


def test_a_key_that_a_tool_changes_each_time_is_not_changed_twice():
    rule = rules.at_most(1, "refund", same="order")
    refund(prefixed, [rule], store := MemoryStore(), 1)
    assert refund(prefixed, [rule], store, 1).entries[-2].message.cause == "refused"
