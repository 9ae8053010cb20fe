"""Stating a rule: every form becomes plain data, and a wrong one says what is wrong."""

from decimal import Decimal

import pytest
from statemachine import State, StateChart, StateMachine

from rho_fsm import rules
from rho_fsm.core import codec
from rho_fsm.errors import ConfigError
from rho_fsm.rules import Rule
from tests.rules.rig import Checkout, Shop

FORMS = {
    "refund only after look_up for the same order": rules.requires(
        "refund", "look_up", same="order"
    ),
    "never pay or ship after refund, unless approved": rules.never(
        ["pay", "ship"], after="refund", otherwise="ask"
    ),
    "any tool at most twice with the same arguments in one prompt": rules.at_most(
        2, "*", same="*", scope="prompt"
    ),
    "must call test after edit": rules.must("test", after="edit"),
    "follow Checkout": rules.machine(Checkout, may_end_in=["browsing", "shipped"]),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_rule_is_plain_data_with_a_sentence_for_a_name(name):
    assert FORMS[name].name == name
    assert codec.load(codec.dump(FORMS[name]), Rule) == FORMS[name]


def test_a_chart_keeps_its_transitions():
    assert set(rules.machine(Checkout).transitions) == {
        ("browsing", "add_item", "filled"),
        ("filled", "add_item", "filled"),
        ("filled", "pay", "paid"),
        ("paid", "ship", "shipped"),
    }


def test_a_tool_may_be_given_as_itself():
    look_up, refund = Shop().tools[:2]
    by_name = rules.requires("refund", after="look_up", same={"refund": "a", "look_up": "b"})
    assert rules.requires(refund, after=[look_up], same={refund: "a", look_up: "b"}) == by_name


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [rules.requires("refnd", after="look_up")], "the nearest is 'refund'"),
        (lambda: [rules.at_most(1, "refund", same="order_id")], "the nearest is 'order'"),
        (lambda: [rules.at_most(1, "*", same="customer")], "no other tool has"),
        (lambda: [rules.at_most("refund", 1)], "whole number"),
        (lambda: [rules.at_most(-1, "refund")], "0 or more"),
        (lambda: [rules.never([], after="pay")], "at least one tool"),
        (lambda: [rules.never("pay", after=None)], "not None"),
        (lambda: [rules.must("test", otherwise="ask")], "nothing to ask"),
        (lambda: [rules.must("test", same="order")], "needs after="),
        (lambda: [rules.at_most(1, "pay", scope="run")], "'prompt' or 'shared'"),
        (lambda: [rules.requires("pay", "edit", same={"pay": "order"})], "argument of 'edit'"),
        (lambda: [rules.requires("pay", "edit", same="*")], "keeps each tool apart"),
        (lambda: [rules.machine(Checkout, may_end_in=["shiped"])], "the nearest is 'shipped'"),
        (lambda: [rules.machine(Checkout, hide=True, same="order")], "hide=True cannot"),
        (lambda: [rules.machine(Checkout())], "takes a StateChart class"),
        (lambda: [Checkout], "rules.machine"),
        (lambda: rules.must("test"), "takes a list"),
        (
            lambda: [rules.must("test", name="a"), rules.must("pay", name="a")],
            "two rules are named",
        ),
    ],
)
def test_a_wrong_rule_is_refused_with_the_cause(make, cause):
    with pytest.raises(ConfigError, match=cause):
        Shop().agent(rules=make())


def chart(base=StateChart, a=None, event=lambda a, b: a.to(b), **members):
    a, b = a or State(initial=True), State(final=True)
    return type(base)("Chart", (base,), {"a": a, "b": b, "pay": event(a, b), **members})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: chart(event=lambda a, b: a.to(b, cond=lambda: True)), "has a guard"),
        (lambda: chart(event=lambda a, b: a.to(b, unless="closed"), closed=False), "has a guard"),
        (lambda: chart(event=lambda a, b: a.to(b, on=lambda: None)), "has an action"),
        (lambda: chart(a=State(initial=True, enter=lambda: None)), "has an action"),
        (lambda: chart(on_enter_b=lambda self: None), "has an action"),
        (lambda: chart(before_pay=lambda self: None), "has an action"),
        (lambda: chart(after_transition=lambda self: None), "after_transition"),
        (lambda: chart(event=lambda a, b: a.to(b) | a.to.itself()), "to two states"),
    ],
)
def test_a_chart_that_is_not_plain_is_refused_with_the_reason(make, cause):
    with pytest.raises(ConfigError, match=cause):
        rules.machine(make())


def test_a_nested_chart_and_one_without_events_are_refused():
    class Nested(StateChart):
        class outer(State.Compound, initial=True):
            inner = State(initial=True)
            edit = inner.to.itself()

        over = State(final=True)
        pay = outer.to(over)

    class Eventless(StateChart):
        a, b = State(initial=True), State(final=True)
        a.to(b)

    for each, cause in ((Nested, "states inside it"), (Eventless, "has no event")):
        with pytest.raises(ConfigError, match=cause):
            rules.machine(each)


def test_the_librarys_older_base_class_will_do():
    assert list(rules.machine(chart(StateMachine)).transitions) == [("a", "pay", "b")]


def test_a_name_made_from_source_keeps_plain_words_and_leaves_out_other_texts():
    named = [
        rules.only_if("pay", lambda to, kind: kind == "in stock" and to not in ("DE89", "o'b@x")),
        rules.never("pay", unless=lambda to: to["is_own"] or to["iban"] == "a\\'1"),
        rules.at_most(lambda to: 5 if to == "c7" else 1, "pay", of=lambda to: len(f"#{to}")),
        rules.only_if("pay", lambda amount, to: amount <= Decimal("50.00") and to != "50.00"),
    ]
    assert [rule.name for rule in named] == [
        "pay only if kind == 'in stock' and to not in ('...', '...')",
        "never pay, unless to['is_own'] or to['iban'] == '...'",
        "pay at most 5 if to == '...' else 1 in total of len(f'...')",
        "pay only if amount <= Decimal('50.00') and to != '...'",
    ]
