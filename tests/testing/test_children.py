"""Ordeals reach into sub-agents."""

import pytest

from rho_fsm import Agent, rules
from rho_fsm.rules import judge
from rho_fsm.testing import Ordeal, ScriptedProvider, call
from rho_fsm.verify import Violation
from tests.testing.shop import Shop
from tests.testing.trials import each_of

ONCE = rules.at_most(1, "refund", same="order_id")
LOOK_FIRST = rules.requires("refund", after="lookup", same="order_id")
REFUND = ("allowed", 0, 0)


def tree(shop, nested, depth=1, own_rules=(), refund_options=None, **settings):
    """The shop's tools belong to the lowest agent, whose own model would fail if it were asked."""

    def make_agent(provider, session=None, **more):
        child = shop.factory(refund_options, rules=own_rules)(ScriptedProvider())
        for _ in range(depth - 1):
            tools = [child.as_tool("clerk", "Helps.", nested=nested)]
            child = Agent("m", provider=ScriptedProvider(), tools=tools)
        tools = [child.as_tool("helper", "Helps.", nested=nested)]
        return Agent("m", provider=provider, session=session, tools=tools, **settings, **more)

    return make_agent


@pytest.mark.parametrize("nested", [False, True])
def test_a_grandchild_gets_the_generated_model_and_its_calls_are_in_the_story(nested):
    shop = Shop()
    outcome = Ordeal(replies=[REFUND]).run(tree(shop, nested, 2, [LOOK_FIRST], rules=[ONCE]))
    assert shop.log == [("lookup", "a"), ("refund", "a")]
    assert "[helper > clerk] The model calls refund(order_id='a')." in outcome.story
    assert "[helper > clerk] refund(amount=1, order_id='a') returns 'refunded'." in outcome.story


@pytest.mark.parametrize("nested", [False, True])
def test_a_childs_model_fails_and_its_tool_is_cut_short_by_a_crash(nested):
    shop = Shop()
    ordeal = Ordeal([None, ("cut", 0)], replies=[REFUND], crashes=[("after_tool", 1)])
    story = ordeal.run(tree(shop, nested, rules=[ONCE])).story
    assert "[helper] The model call fails and is retried" in story
    assert "crashes after refund(order_id='a') has run" in story
    assert shop.count("refund", "a") == 1


def test_children_contend_for_one_limit():
    def refunds(*given):
        shop = Shop()
        make_agent = tree(shop, False, refund_options={"needs_approval": False}, rules=given)
        story = Ordeal(replies=[("many", 0, 0)]).run(make_agent).story
        assert "[helper 2] The model calls refund" in story
        return shop.count("refund", "a")

    assert refunds(ONCE) == 1
    assert refunds(LOOK_FIRST) > 1


def test_a_child_that_outlives_the_ordeal_gets_its_own_model_back():
    child = Agent("m", provider=(own := ScriptedProvider(["Mine."])))

    def make_agent(provider):
        return Agent("m", provider=provider, tools=[child.as_tool("helper", "Helps.")])

    assert "helper(task='a') returns 'Done.'" in Ordeal(replies=[[(0, [0])]]).run(make_agent).story
    assert not own.requests
    assert "returns 'Mine.'" in Ordeal().run(make_agent, [call("helper", task="Go")]).story


def test_a_fault_in_a_childs_own_rules_is_a_violation(monkeypatch):
    monkeypatch.setattr(judge.Judge, "verdict", lambda *arguments: judge.Verdict())
    with pytest.raises(Violation, match="rules-hold"):
        Ordeal(replies=[("many", 0, 0)]).run(tree(Shop(), False, own_rules=[ONCE]))


@pytest.mark.slow
@pytest.mark.parametrize(("nested", "depth"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_a_parents_limit_holds_for_its_descendants_under_any_ordeal(nested, depth):
    def refunded(ordeal):
        shop, options = Shop(), {"needs_approval": nested}
        ordeal.run(tree(shop, nested, depth, [LOOK_FIRST], options, rules=[ONCE]))
        assert not shop.refunded_twice()
        return any(name == "refund" for name, _ in shop.log)

    assert sum(each_of(40, refunded, crashes=True)) >= 10
