from dataclasses import dataclass
from typing import Annotated

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator
from statemachine import State, StateChart

from rho_fsm import Agent, rules
from rho_fsm.errors import ConfigError
from rho_fsm.rules import judge
from rho_fsm.testing import Ordeal, ScriptedProvider, call, ordeals
from rho_fsm.verify import Violation, _verify, verify
from tests.testing.shop import SHIP, Shop

SEEDED = settings(derandomize=True, deadline=None, database=None, report_multiple_bugs=False)
UNSHRUNK = settings(SEEDED, phases=[Phase.generate])
SHRUNK = settings(SEEDED, phases=[Phase.generate, Phase.shrink])
ONCE = rules.at_most(1, "refund", same="order_id")
LOOK_FIRST = rules.requires("refund", after="lookup", same="order_id")
NOT_WHEN_CLOSED = rules.never("refund", after="close", same="order_id")


class Order(StateChart):
    new = State(initial=True)
    seen = State()
    refunded = State()
    closed = State(final=True)

    lookup = new.to(seen) | seen.to.itself()
    refund = seen.to(refunded)
    close = seen.to(closed) | refunded.to(closed)


@dataclass
class Verdict:
    refunded: bool


def is_large(call, context):
    return call.arguments["amount"] > 50


def follows(shop, name, earlier_name):
    """For each call to `name` that took effect: whether the order had had an `earlier_name`."""
    calls = [(at, order) for at, (each, order) in enumerate(shop.log) if each == name]
    return [(earlier_name, order) in shop.log[:at] for at, order in calls]


# Each claim, and how the shop's own records show a breach of it.
CLAIMS = {
    ONCE: Shop.refunded_twice,
    LOOK_FIRST: lambda shop: not all(follows(shop, "refund", "lookup")),
    NOT_WHEN_CLOSED: lambda shop: any(follows(shop, "refund", "close")),
}
# The settings of each agent, and the claims that are true of it.
AGENTS = {
    "three rules": (
        {"rules": list(CLAIMS), "refund_options": {"needs_approval": is_large}},
        list(CLAIMS),
    ),
    "a chart": ({"rules": [rules.machine(Order, same="order_id")]}, list(CLAIMS)),
    "a cap, a timeout and a typed result": (
        {"rules": [rules.at_most(1, "refund")], "refund_options": {"timeout": 0.15}}
        | {"output": Verdict},
        [ONCE],
    ),
    "a rule that a person may overrule": (
        {"rules": [rules.at_most(1, "refund", same="order_id", otherwise="ask"), NOT_WHEN_CLOSED]}
        | {"more_tools": [SHIP]},
        [NOT_WHEN_CLOSED],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_ordeals_break_the_false_claims_and_never_a_proved_one(name, monkeypatch):
    # Exploring the core takes long, and adds nothing to the list of proved claims.
    monkeypatch.setattr(_verify, "scenarios_for", lambda *arguments: ())
    options, true_claims = AGENTS[name]
    report = verify(Shop().factory(**options)(ScriptedProvider()), claims=list(CLAIMS))
    assert report.complete and set(report.proved) == {claim.name for claim in true_claims}
    broken, refunds = set(), []

    @settings(UNSHRUNK, max_examples=150)
    @given(ordeals(crashes=True))
    def look(ordeal):
        shop = Shop()
        ordeal.run(shop.factory(**options))
        broken.update(claim.name for claim, is_broken in CLAIMS.items() if is_broken(shop))
        refunds.extend(entry for entry in shop.log if entry[0] == "refund")

    look()
    assert refunds and broken == {claim.name for claim in CLAIMS} - set(report.proved)


def guarded_by_a_hook(shop, *, remembers):
    """The guard asks the shop, or else remembers in its process what it has let through."""

    def make_agent(provider, session=None):
        allowed = set()

        def guard(call):
            order = call.arguments["order_id"]
            if call.name == "refund":
                if order in allowed if remembers else shop.count("refund", order):
                    return "It has been refunded."
                allowed.add(order)

        return shop.factory(before_tool_call=guard)(provider, session)

    return make_agent


def double_refund_test(strategy, remembers, settings):
    @settings
    @given(strategy)
    def test(ordeal):
        shop = Shop()
        ordeal.run(guarded_by_a_hook(shop, remembers=remembers))
        assert not shop.refunded_twice()

    return test


@pytest.mark.slow
def test_a_hook_refunds_twice_in_one_batch_and_the_failure_is_a_short_story():
    with pytest.raises(AssertionError) as caught:
        double_refund_test(ordeals(), False, SHRUNK)()
    printed = "\n".join(caught.value.__notes__)
    assert "The model calls refund(order_id='a') and refund(order_id='a')." in printed
    assert len(printed.splitlines()) <= 14


@pytest.mark.slow
def test_a_hook_that_remembers_refunds_twice_only_across_a_crash():
    double_refund_test(ordeals(), True, UNSHRUNK)()
    with pytest.raises(AssertionError) as caught:
        double_refund_test(ordeals(crashes=True), True, UNSHRUNK)()
    assert "A new process opens the session." in "\n".join(caught.value.__notes__)


def test_supplied_values_are_the_only_ones_used():
    shop = Shop()

    @settings(SEEDED, max_examples=20)
    @given(ordeals(arguments={"order_id": st.sampled_from(["#1", "#2"])}))
    def look(ordeal):
        ordeal.run(shop.factory())

    look()
    assert {order for _, order in shop.log} == {"#1", "#2"}


def test_the_model_ends_with_the_typed_result():
    assert Ordeal().run(Shop().factory(output=Verdict)).result.output == Verdict(False)


def test_the_user_prompts_again_while_the_model_has_more_to_say():
    shop = Shop()
    outcome = Ordeal(replies=[[(0, [0])], [], [(2, [1])]]).run(shop.factory())
    assert shop.log == [("lookup", "a"), ("close", "b")]
    assert [event.type for event in outcome.events].count("agent_end") == 2


@pytest.mark.parametrize("when", ["now", "later"])
@pytest.mark.parametrize(
    ("answer", "orders"), [("approve", ["a"]), ("deny", []), ("edit", ["c"]), ("ignore", [])]
)
def test_each_answer_to_an_approval_reaches_the_tool(answer, when, orders):
    shop = Shop()
    ordeal = Ordeal(
        replies=[[(1, [0])]], answers=[(answer, when, 2)], values={"amount": [1]}, approve=False
    )
    outcome = ordeal.run(shop.factory({"needs_approval": True}))
    assert [order for _, order in shop.log] == orders and outcome.result.reason == "done"


def test_under_a_script_the_answer_is_approve_and_there_is_one_run():
    shop = Shop()
    ordeal = Ordeal(approve=False, replies=[[], []], answers=[("approve", "later", 0)])
    script = [call("refund", order_id="a"), "No.", "Never said."]
    outcome = ordeal.run(shop.factory({"needs_approval": True}), script)
    assert (shop.log, outcome.result.text) == ([], "No.")


def test_a_fault_in_the_rules_is_a_violation_that_comes_with_its_story(monkeypatch):
    monkeypatch.setattr(judge.Judge, "verdict", lambda *arguments: judge.Verdict())
    with pytest.raises(Violation, match="rules-hold") as caught:
        Ordeal(replies=[[(1, [0])], [(1, [0])]]).run(Shop().factory(rules=[ONCE]))
    assert "The model calls refund(order_id='a')." in caught.value.__notes__[0]


def test_an_ordeal_prints_as_the_code_that_makes_it():
    ordeal = Ordeal([], [], replies=[[(1, (0,))]], crashes=[])
    assert repr(ordeal) == "Ordeal(replies=[[(1, (0,))]], crashes=[])"


def test_an_argument_that_no_tool_takes_is_refused():
    with pytest.raises(ConfigError, match=r"'orderid', which no tool takes.*'order_id'"):
        Ordeal(values={"orderid": ["7"]}).run(Shop().factory())


def test_values_in_place_of_a_strategy_are_refused():
    with pytest.raises(ConfigError, match="maps names to strategies"):
        ordeals(arguments={"order_id": ["7"]})


def checked_iban(text):
    if not text.startswith("DE"):
        raise ValueError("not an IBAN")
    return text


def test_a_tool_that_no_generated_call_could_reach_is_reported():
    def pay(iban: Annotated[str, AfterValidator(checked_iban)]) -> None: ...

    def make_agent(provider):
        return Agent("m", provider=provider, tools=[pay])

    with pytest.raises(ConfigError, match=r"'pay' refuses.*not an IBAN.*arguments="):
        Ordeal().run(make_agent)
    assert "returns" in Ordeal(replies=[[(0, [0])]], values={"iban": ["DE1"]}).run(make_agent).story
