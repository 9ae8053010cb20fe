"""Sums, windows, `since`, `after_reading` and `unless`."""

from datetime import timedelta
from decimal import Decimal

import pytest

from rho_fsm import rules
from rho_fsm.errors import ConfigError
from rho_fsm.ledger import Ledger
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.judge import Judge
from rho_fsm.testing import call
from tests.rules.bank import AS_PAID, ORDER, Bank, Order, causes, run, told
from tests.rules.rig import Shop, refusers

LOOK, HOUR = call("look_up", order_id="7"), 3_600_000


def refund(cents, **more):
    return call("refund", order_id="7", cents=cents, **more)


class Clocked:
    """One rule in the engine, at times that a test chooses."""

    def __init__(self, rule):
        self.book, self.memory, self.count = Rulebook([rule]), Memory(), 0

    def objection(self, at, name="pay", **arguments):
        verdict = Judge(self.book, self.memory, at).verdict(Attempt("new", name, arguments))
        return verdict.objections[0].text if verdict.objections else None

    def did(self, at, name="pay", outcome="took_effect", **arguments):
        self.count += 1
        memory = self.book.started(self.memory, Attempt(str(self.count), name, arguments))
        self.memory = self.book.ended(memory, str(self.count), Ending(outcome, at))
        return self


def test_parallel_refunds_never_pass_what_was_paid():
    bank, script = Bank(), [LOOK, *(refund(n, seconds=1) for n in (3000, 3000, 2000, 1))]
    result = run(bank.agent(script, rules=[AS_PAID]))
    assert bank.paid == [("7", 3000), ("7", 2000)]
    assert "It asks for 3000, and 2000 of 5000 is left." in told(result)[2]


def test_an_amount_in_doubt_counts_in_full_until_it_is_resolved():
    agent = Bank().agent(
        LOOK, refund(4000, breaks=True), refund(2000), "Hm.", refund(2000), rules=[AS_PAID]
    )
    assert causes(run(agent))[-1] == "refused"
    assert agent.rule_states["as paid"][0].states == ("0 used", "4000 used")
    agent.resolve(agent.unresolved[0].id, happened=False)
    assert causes(run(agent)) == ["returned"]


@pytest.mark.parametrize("limit", [0.3, Decimal("0.3")])
def test_a_sum_is_exact(limit):
    paying = Clocked(rules.at_most(limit, "pay", of="amount")).did(0, amount=0.1)
    assert paying.objection(0, amount=0.2) is None
    assert paying.did(0, amount="0.2").objection(0, amount=1e-300)


@pytest.mark.parametrize("amount", [-1, "nan", "inf", None, True, "lots", "1e999999999", [1]])
def test_an_amount_that_is_negative_or_no_number_is_refused(amount):
    paying = Clocked(rules.at_most(10, "pay", of="amount", otherwise="ask"))
    assert "must be a finite number" in paying.objection(0, amount=amount)


def test_a_function_cannot_make_room_with_a_negative_amount():
    rule = rules.at_most(10, "refund", of=lambda cents: cents, otherwise="ask")
    assert causes(run(Bank().agent(refund(-5), rules=[rule]))) == ["refused"]


def test_a_limit_has_no_ceiling():
    assert Clocked(rules.at_most(10**30, "pay")).did(0).objection(0) is None


def test_a_window_slides_and_a_refusal_says_when_it_frees():
    paying = Clocked(rules.at_most(2, "pay", within=timedelta(hours=1))).did(0).did(600_000)
    assert "frees in 40 minutes, at 1970-01-01T01:00:00+00:00" in paying.objection(1_200_000)
    assert paying.objection(HOUR - 1) and not paying.objection(HOUR)
    assert paying.did(HOUR).objection(HOUR + 599_999) and not paying.objection(HOUR + 600_000)


def test_a_resolved_call_keeps_its_place_in_a_window():
    paying = Clocked(rules.at_most(10, "pay", of="n", within=timedelta(hours=1)))
    paying.did(0, outcome="unknown", n=6).did(1000, n=3)
    paying.memory = paying.book.ended(paying.memory, "1", Ending("took_effect", HOUR - 5))
    assert paying.objection(HOUR - 1, n=2) and not paying.objection(HOUR, n=7)
    assert paying.objection(HOUR, n=8)


def test_windows_on_requires_and_never():
    fresh = Clocked(rules.requires("pay", after="sign_in", within=timedelta(hours=1)))
    fresh.did(0, "sign_in").did(HOUR - 1).did(HOUR - 1, "sign_in", "unknown")
    assert not fresh.objection(HOUR - 1) and "First call sign_in" in fresh.objection(HOUR)
    cooling = Clocked(rules.never("pay", after="reset", within=timedelta(hours=1)))
    cooling.did(0, "reset").did(5000, "reset", "unknown")
    assert "frees in 5 seconds" in cooling.objection(HOUR) and not cooling.objection(HOUR + 5000)


@pytest.mark.parametrize("outcome", ["took_effect", "unknown"])
def test_since_undoes_after_for_its_own_key_or_for_all(outcome):
    pushing = Clocked(rules.requires("push", after="test", since=["edit", "pull"], same="repo"))
    pushing.did(0, "test", repo="a").did(0, "test", repo="b").did(0, "edit", outcome, repo="a")
    assert pushing.objection(0, "push", repo="a") and not pushing.objection(0, "push", repo="b")
    assert pushing.did(0, "pull", outcome).objection(0, "push", repo="b")
    assert not pushing.did(0, "test", repo="b").objection(0, "push", repo="b")


@pytest.mark.parametrize(
    ("read", "sends"),
    [(LOOK, False), (call("look_up", order_id="none"), False), (call("look_up"), True)],
)
def test_after_reading_counts_an_error_and_not_a_call_that_never_ran(read, sends):
    bank = Bank()
    run(bank.agent(read, refund(1), rules=[rules.never("refund", after_reading="look_up")]))
    assert bool(bank.paid) == sends


def test_unless_lets_a_call_through_and_is_asked_only_when_needed():
    bank, small = Bank(), rules.requires("refund", after="book", unless=lambda cents: cents < 10)
    late = rules.never("refund", after="cancel", unless=lambda order=ORDER: False)
    run(bank.agent([refund(5), refund(50), call("book"), refund(60)], rules=[small, late]))
    assert bank.paid == [("7", 5), ("7", 60)]


def test_never_alone_can_be_a_confirmation():
    agent = Bank().agent(refund(1), rules=[rules.never("refund", otherwise=rules.ask("user"))])
    assert run(agent).pending[0].roles == ("user",)


def test_a_shared_rule_cannot_name_the_typed_result():
    once = rules.at_most(1, "final_result", scope="shared")
    with pytest.raises(ConfigError, match="not recorded in the ledger"):
        Bank().agent(rules=[once], output=Order, ledger=Ledger(":memory:"))


def test_amounts_from_one_source_with_other_constants_are_kept_apart():
    def at(rate):
        return lambda order: order * rate

    stated = [
        rules.at_most(10, "refund", of=at(Decimal(1)), name="in dollars"),
        rules.at_most(250, "refund", of=at(Decimal(100)), name="in cents"),
    ]
    agent = Shop().agent(*[call("refund")] * 3, rules=stated)
    assert refusers(agent.run_sync("Go").entries) == [None, None, "in cents"]


@pytest.mark.parametrize(("names", "why"), [("ab", "tells them apart"), ("aa", "another name")])
def test_functions_that_differ_only_in_a_captured_object_are_not_taken_for_one(names, why):
    def limit(name, rates):
        return rules.at_most(100, "refund", of=lambda cents: cents * rates["eur"], name=name)

    with pytest.raises(ConfigError, match=why):
        Bank().agent(rules=[limit(names[0], {"eur": 1}), limit(names[1], {"eur": 2})])
