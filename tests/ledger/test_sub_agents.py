"""A sub-agent's calls reach the ledger through the root, once, under the rules of both."""

import pytest

from rho_fsm import Approve, ToolContext, rules
from rho_fsm.errors import ConfigError
from rho_fsm.testing import call
from tests.ledger.shop import LEAD, ONCE, results

DELEGATE = call("clerk", task="Refund A.")


def clerk(shop, *script, nested=False, **settings):
    child = shop.agent(*script or [call("refund", order="A")], **settings)
    return child.as_tool("clerk", "Handles refunds.", nested=nested)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stated_on", ["root", "child", "both"])
def test_a_shared_rule_holds_wherever_it_is_stated(shop, nested, stated_on):
    twice = rules.at_most(2, "refund", scope="shared")
    has, lacks = {"rules": [twice]}, {"rules": [], "ledger": None}
    for _ in range(3):
        child = clerk(shop, nested=nested, **lacks if stated_on == "root" else has)
        root = shop.agent(DELEGATE, tools=[child], **lacks if stated_on == "child" else has)
        root.run_sync("Go.")
    assert (len(shop.paid), shop.ledger.unresolved()) == (2, [])


def test_a_grandchilds_rule_and_label_reach_the_root(shop):
    rule = rules.at_most(1, "refund", same=rules.label("customer"), scope="shared")
    bare = {"rules": [], "ledger": None}
    for _ in range(2):
        middle = shop.agent(
            DELEGATE, tools=[clerk(shop, rules=[rule], labels={"customer": 7})], **bare
        )
        root = shop.agent(call("desk", task="Go."), tools=[middle.as_tool("desk", "Desk.")], **bare)
        root.run_sync("Go.")
    assert (len(shop.paid), root.ledger, root.settings["rules"]) == (1, shop.ledger, ())


def test_a_nested_agents_call_waits_in_the_roots_session(shop):
    script = call("refund", order="A", cents=900, how="crash")
    root = shop.agent(DELEGATE, tools=[clerk(shop, script, nested=True, rules=[ONCE, LEAD])])
    root.run_sync("Go.")
    [listed] = shop.ledger.waiting("lead")
    assert (listed.session_id, listed.via) == (root.session_id, ("clerk",))
    assert shop.ledger.unresolved() == []
    root.resume_sync({listed.id: Approve(role="lead")})
    assert (shop.ledger.waiting(), [c.id for c in shop.ledger.unresolved()]) == ([], [listed.id])
    shop.ledger.resolve(root.session_id, listed.id, happened=True)
    root.run_sync("Well?")
    assert root.unresolved == []


def test_a_child_that_its_parent_cannot_hold_to_its_rules_is_refused(shop, tmp_path):
    with pytest.raises(ConfigError, match="pass the same ledger= to both"):
        shop.agent(tools=[clerk(shop)], ledger=tmp_path / "other.ledger")
    with pytest.raises(ConfigError, match=r"build the parent with it in tools="):
        shop.agent(rules=[]).set_tools([clerk(shop)])

    mine = rules.at_most(1, "refund", same=rules.label("customer"), scope="shared")
    with pytest.raises(ConfigError, match=r"pass labels=\{'customer': 8\} to both"):
        shop.agent(
            tools=[clerk(shop, rules=[mine], labels={"customer": 7})], labels={"customer": 8}
        )
    capped = rules.at_most(lambda cap=rules.DEPS: cap, "refund", scope="shared")
    with pytest.raises(ConfigError, match="pass the same deps= to both"):
        shop.agent(tools=[clerk(shop, rules=[capped], deps=1)], deps=2)


def test_a_child_hidden_in_another_tool_does_not_escape_its_rules(shop):
    hidden = clerk(shop)

    async def desk(context: ToolContext) -> str:
        return await hidden.invoke({"task": "Go."}, context)

    root = shop.agent(call("desk"), tools=[desk], rules=[])
    root.run_sync("Go.")
    assert "shared rules that its parent lacks" in results(root)[0].text
    assert shop.paid == []


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("nested", [False, True])
def test_a_tool_has_the_ids_that_the_ledger_lists(shop, tmp_path, depth, nested):
    booked = []

    def refund(order: str, cents: int, context: ToolContext) -> str:
        """Refund an order."""
        booked.append((context.session_id, context.call_id))
        raise OSError("the line went dead")

    def root(*, has_begun):
        script, tools = [call("refund", order="A", cents=900)], [refund]
        for _ in range(depth):
            child = shop.agent(*[] if has_begun else script, tools=tools, rules=[], ledger=None)
            script, tools = [DELEGATE], [child.as_tool("clerk", "Refunds.", nested=nested)]
        settings = {"rules": [ONCE, LEAD] if nested else [ONCE], "session": tmp_path / "s.jsonl"}
        return shop.agent(*[] if has_begun else script, tools=tools, **settings)

    root(has_begun=False).run_sync("Go.")
    for listed in shop.ledger.waiting():
        root(has_begun=True).resume_sync({listed.id: Approve(role="lead")})
    [unknown] = shop.ledger.unresolved()
    assert booked == [(unknown.session_id, unknown.id)]
