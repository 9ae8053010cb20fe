"""Ordeals with time, roles, late results and several sessions."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import strategies as st

from rho_fsm import Agent, rules
from rho_fsm.core.calls import _pending
from rho_fsm.errors import ConfigError
from rho_fsm.testing import Ordeal, call, now, ordeals
from rho_fsm.verify import Violation
from tests.testing.shop import SHIP, Shop
from tests.testing.trials import each_of

HOUR = timedelta(hours=1)
REFUND, AGAIN = ("allowed", 0, 0), ("again", 0, 0)
LEAD = rules.never("refund", otherwise=rules.ask("lead", expires=HOUR), name="a lead agrees")
AUDITOR = rules.never("refund", otherwise=rules.ask("auditor"), name="an auditor agrees")


def shared(shop, *given, **options):
    def make_agent(provider, session, **more):
        return shop.factory(rules=given, **options, **more)(provider, session)

    return make_agent


@pytest.mark.parametrize(("waits", "refunds"), [([], 1), ([(1, 0)], 2), ([(1, 1)], 1)])
def test_the_clock_jumps_to_either_side_of_a_window(waits, refunds):
    shop, hourly = Shop(), rules.at_most(1, "refund", within=HOUR)
    Ordeal(replies=[REFUND, AGAIN], waits=waits).run(shop.factory(rules=[hourly]))
    assert shop.count("refund", "a") == refunds


def test_a_back_end_sees_the_ordeals_time_and_nothing_else_does():
    seen = []

    def stamp() -> None:
        seen.append(now())

    rule = rules.at_most(9, stamp, within=HOUR)
    ordeal = Ordeal(replies=[REFUND, AGAIN], waits=[(1, 0)], crashes=[("before_write", 3)])
    ordeal.run(
        lambda provider, session: Agent(
            "m", provider=provider, session=session, tools=[stamp], rules=[rule]
        )
    )
    assert HOUR < seen[-1] - seen[0] < HOUR + timedelta(minutes=1)
    assert abs(now() - datetime.now(UTC)) < timedelta(minutes=1)


@pytest.mark.parametrize("when", ["now", "later"])
def test_each_role_that_a_call_needs_is_given(when):
    shop = Shop()
    ordeal = Ordeal(replies=[REFUND], answers=[("approve", when, 0)])
    story = ordeal.run(shop.factory(rules=[LEAD, AUDITOR])).story
    assert "The lead approves" in story and "The auditor approves" in story
    assert shop.log == [("refund", "a")]


@pytest.mark.parametrize("when", ["now", "later"])
@pytest.mark.parametrize("answer", ["wrong_role", "too_late"])
def test_a_bad_approval_is_tried_and_must_be_refused(answer, when, monkeypatch):
    shop = Shop()
    ordeal = Ordeal(replies=[[(1, [0])]], answers=[(answer, when, 0)], approve=False)
    outcome = ordeal.run(shop.factory(rules=[LEAD]))
    assert "Somebody tries to approve refund" in outcome.story
    assert not shop.log and outcome.result.reason == "done"
    monkeypatch.setattr(_pending, "_misfit", lambda *arguments: None)
    with pytest.raises(Violation, match=r"approval-first|to be asked about again"):
        ordeal.run(Shop().factory(rules=[LEAD]))


def test_a_result_comes_after_its_call_was_closed():
    agents = []

    def make_agent(provider):
        agents.append(Agent("m", provider=provider, tools=[SHIP]))
        return agents[-1]

    outcome = Ordeal(replies=[[(0, [0])]], answers=[("too_late", "now", 0)]).run(make_agent)
    assert "may have taken effect" in outcome.story and "after it was closed" in outcome.story
    assert agents[0].unresolved == [] and outcome.result.reason == "done"


@pytest.mark.parametrize("when", ["after", "together"])
@pytest.mark.parametrize(("scope", "refunds"), [("session", 2), ("shared", 1)])
def test_a_second_session_refunds_again_unless_the_rule_is_shared(when, scope, refunds):
    shop, once = Shop(), rules.at_most(1, "refund", same="order_id", scope=scope)
    ordeal = Ordeal(others=[(when, {}, None)])
    outcome = ordeal.run(shared(shop, once), [call("refund", order_id="a")])
    assert shop.count("refund", "a") == refunds
    assert [each.result.reason for each in (outcome, *outcome.others)] == ["done", "done"]
    overlap = outcome.story.index("[session 2]") < outcome.story.index("[session 1] The run ends")
    assert overlap == (when == "together")


def test_each_session_has_its_labels():
    shop = Shop()
    once = rules.at_most(1, "refund", same=rules.label("customer"), scope="shared")
    others = [("after", {"customer": name}, None) for name in "xy"]
    Ordeal(replies=[[(1, [0])]], labels={"customer": "x"}, others=others).run(shared(shop, once))
    assert shop.count("refund", "a") == 2


@pytest.mark.parametrize(
    ("make_agent", "complaint"),
    [
        (lambda provider, session: None, r"make_agent\(provider, session, ledger\)"),
        (
            lambda provider, session, ledger: Agent("m", provider=provider, session=session),
            "must pass its ledger on",
        ),
    ],
)
def test_a_factory_that_would_not_share_the_ledger_is_refused(make_agent, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Ordeal(others=[]).run(make_agent)


@pytest.mark.parametrize("options", [{"sessions": 0}, {"labels": {"a": "b"}}, {"reach": []}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        ordeals(**options)


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["session", "shared"])
def test_generated_sessions_break_a_limit_only_if_it_is_not_shared(scope):
    given = [
        rules.at_most(1, "refund", same="order_id", scope=scope),
        rules.requires("refund", after="lookup", same="order_id"),
        rules.at_most(
            1,
            "refund",
            same=rules.label("customer"),
            within=HOUR,
            scope=scope,
            otherwise=rules.ask("lead", HOUR),
        ),
    ]

    def refunded_twice(ordeal):
        shop = Shop()
        ordeal.run(shared(shop, *given, more_tools=[SHIP]))
        return shop.refunded_twice()

    labels = {"customer": st.sampled_from(["x", "y"])}
    found = each_of(40, refunded_twice, crashes=True, sessions=3, labels=labels)
    assert any(found) == (scope == "session")


def test_a_factory_whose_parameters_have_other_names_is_told_that_names_matter():
    with pytest.raises(ConfigError, match="given `ledger` by keyword, so its parameters' names"):
        each_of(1, lambda ordeal: ordeal.run(lambda model, store, book: None), sessions=2)
