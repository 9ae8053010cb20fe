"""Ways in which a payment could be made twice, or past its limit."""

import shutil
from datetime import timedelta

import pytest

from rho_fsm import Agent, Approve, ToolOutput, external_tool, rules, tool
from rho_fsm.base import times
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.ledger import Ledger
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call, monitored

SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}
OUTSIDE, PAY = external_tool("pay", "Pay.", SCHEMA), call("pay", cents=90)
HUNDRED = rules.at_most(100, "pay", of="cents", scope="shared")
LEAD = rules.never("pay", otherwise=rules.ask("lead"))


def agent(*script, **settings):
    return Agent("m", provider=ScriptedProvider(script, default="Done."), **settings)


@pytest.fixture
def ledger():
    with Ledger(":memory:") as opened:
        yield opened


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(cents: int) -> str:
        paid.append(cents)
        return "Paid."

    return pay


def test_the_model_cannot_replace_a_constant_that_a_condition_binds():
    small = rules.only_if("pay", lambda cents, cap=50: cents <= cap)
    greedy = agent(call("pay", cents=90, cap=1000), tools=[OUTSIDE], rules=[small])
    assert not greedy.run_sync("Go.").pending


@pytest.mark.parametrize("scope", ["session", "shared"])
@pytest.mark.parametrize("answered", [False, True])
def test_an_outside_call_stays_in_its_window_until_it_has_ended(ledger, scope, answered):
    daily = rules.at_most(100, "pay", of="cents", within=timedelta(days=1), scope=scope)
    script = PAY, "No news.", *["Thanks."] * answered, PAY, "Refused.", PAY
    payer = agent(*script, tools=[OUTSIDE], rules=[daily], ledger=ledger)
    (first,) = payer.run_sync("Go.").pending
    payer.run_sync("Any news?")
    days, now = [2], times.now()
    token = times.CLOCK.set(lambda: now + days[0] * 86_400_000)
    try:
        if answered:
            payer.resume_sync({first.id: ToolOutput("Paid just now.")})
        assert not payer.run_sync("Again.").pending
        days[0] = 4
        assert bool(payer.run_sync("Again.").pending) == answered
    finally:
        times.CLOCK.reset(token)


@pytest.mark.parametrize("ends", [True, False])
def test_a_session_restored_from_a_backup_does_not_pay_again(
    ledger, paid, tmp_path, monkeypatch, ends
):
    def pay(cents: int) -> str:
        paid.append(cents)
        raise ConnectionError

    def opened(*script):
        session = tmp_path / "s.jsonl"
        return agent(*script, tools=[pay], rules=[LEAD], ledger=ledger, session=session)

    (waiting,) = opened(PAY).run_sync("Go.").pending
    shutil.copy(tmp_path / "s.jsonl", tmp_path / "backup")
    with monkeypatch.context() as patch:
        if not ends:  # As after a crash in the tool.
            patch.setattr(ledger.book, "settle", lambda booking: None)
        opened().resume_sync({waiting.id: Approve(role="lead")})
    shutil.copy(tmp_path / "backup", tmp_path / "s.jsonl")
    opened().resume_sync({waiting.id: Approve(role="lead")})
    assert (paid, len(ledger.unresolved())) == ([90], 1)


def test_a_later_rule_counts_calls_by_a_label_of_their_sub_agent(ledger, pay, paid):
    each = rules.at_most(100, "pay", of="cents", same=rules.label("customer"), scope="shared")
    for stated in ([], [each]):
        child = agent(PAY, tools=[pay], labels={"customer": "c7"}, ledger=ledger, rules=stated)
        agent(call("bill", task="Go."), tools=[child.as_tool("bill", "Bills.")]).run_sync("Go.")
    assert paid == [90]


def test_calls_from_before_an_amount_was_renamed_leave_no_room(ledger):
    def pay(amount: int) -> str:
        return "Paid."

    agent(call("pay", amount=90), tools=[pay], ledger=ledger).run_sync("Go.")
    assert not agent(PAY, tools=[OUTSIDE], rules=[HUNDRED], ledger=ledger).run_sync("Go.").pending


@pytest.mark.parametrize("check", ["the tool's own", "a rule with no role"])
def test_the_users_confirmation_does_not_stand_in_for_other_approvals(pay, paid, check):
    own = check == "the tool's own"
    stated = [rules.never("pay", otherwise=rules.ask("user"))]
    stated += [] if own else [rules.at_most(50, "pay", of="cents", otherwise="ask")]
    payer = agent(PAY, tools=[tool(pay, needs_approval=own)], rules=stated)
    with monitored(payer):
        (first,) = payer.run_sync("Go.").pending
        (second,) = payer.resume_sync({first.id: Approve(role="user")}).pending
        assert (first.roles, second.roles, paid) == (("user",), (), [])
        payer.resume_sync({second.id: Approve(by="staff")})
    assert paid == [90]


def test_entries_with_an_open_call_need_their_sessions_id(ledger, pay, paid):
    store, settings = MemoryStore(), {"tools": [pay], "rules": [LEAD], "ledger": ledger}
    (waiting,) = agent(PAY, session=store, **settings).run_sync("Go.").pending
    with pytest.raises(ConfigError, match="session_id="):
        agent(session=MemoryStore(store.load()), **settings)
    for _ in range(2):
        copy = MemoryStore(store.load(), store.session_id)
        agent(session=copy, **settings).resume_sync({waiting.id: Approve(role="lead")})
    assert paid == [90]


def test_settings_that_would_have_no_effect_are_refused(pay):
    child = agent(tools=[pay])
    child.as_tool("bill", "Bills.")
    with pytest.raises(RefusedError, match="before as_tool"):
        child.configure(rules=[rules.never("pay")])
    with pytest.raises(ConfigError, match="make one Ledger"):
        agent(tools=[pay], rules=[HUNDRED], ledger=":memory:")
