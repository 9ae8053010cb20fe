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


def unchecked_default(order: str, cents: int, shop: Upper = "main"): ...
def stripped(order: Annotated[str, AfterValidator(lambda text: text[1:] or text)], cents: int): ...
def in_units(order: str, cents: Annotated[int, AfterValidator(lambda cents: cents // 100)]): ...


@pytest.mark.parametrize("function", [unchecked_default, stripped, in_units])
def test_a_tool_that_has_not_changed_gives_the_same_keys(function):
    rule = rules.at_most(1, "refund", same="*")
    refund(function, [rule], store := MemoryStore(), 1700)
    assert refund(function, [rule], store, 1700).entries[-2].message.cause == "refused"


def test_a_sub_agents_call_is_read_by_its_own_tool():
    rule, store = rules.at_most(1, "refund", same="order"), MemoryStore()

    def run():
        script = ScriptedProvider([call("refund", order="a7", cents=1)], default="Done.")
        child = Agent("m", provider=script, tools=[tool(plain, name="refund")])
        tools = [tool(upper, name="refund"), child.as_tool("ask", "Ask.")]
        script = ScriptedProvider([call("ask", task="Go.")], default="Done.")
        agent = Agent("m", provider=script, tools=tools, rules=[rule], session=store)
        agent.run_sync("Go.")
        return agent

    run()
    agent = run()
    [machine] = agent.rule_states[rule.name]
    assert (list(machine.values), list(machine.states)) == (["a7"], ["1 used"])
    refund(upper, [], store, 1)
    assert rules.audit([rule], store, tools=agent.ruled_tools) == []
