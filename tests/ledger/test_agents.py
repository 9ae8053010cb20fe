"""Agents that share a ledger."""

import pytest

from rho_fsm import Approve
from rho_fsm.errors import RefusedError
from rho_fsm.testing import call
from tests.ledger.shop import LEAD, ONCE, results


def test_a_second_session_cannot_refund_the_same_order(shop):
    causes = [shop.refund(order).cause for order in "AAB"]
    assert causes == ["returned", "refused", "returned"]
    assert shop.paid == [("A", 100), ("B", 100)]
    assert shop.ledger.unresolved() == []


def test_a_call_that_failed_frees_its_place(shop):
    assert [shop.refund(how=how).cause for how in ("fail", "pay")] == ["failed", "returned"]


def test_two_chats_wait_for_the_lead_who_approves_both_and_one_is_paid(shop):
    settings = {"rules": [ONCE, LEAD], "labels": {"customer": "c7"}}
    chats = [shop.agent(call("refund", order="A", cents=900), **settings) for _ in range(2)]
    assert [chat.run_sync("Refund it.").reason for chat in chats] == ["paused", "paused"]
    waiting = shop.ledger.waiting("lead", customer="c7")
    assert [(each.session_id, each.arguments["cents"]) for each in waiting] == [
        (chat.session_id, 900) for chat in chats
    ]
    assert shop.ledger.waiting("finance") == shop.ledger.waiting(customer="c8") == []
    for chat, each in zip(chats, waiting, strict=True):
        chat.resume_sync({each.id: Approve(by="lead@example.com", role="lead")})
    assert [results(chat)[0].cause for chat in chats] == ["returned", "refused"]
    assert (shop.paid, shop.ledger.waiting()) == ([("A", 900)], [])


@pytest.mark.parametrize("happened", [True, False])
def test_the_session_takes_up_what_the_ledger_was_told(shop, happened):
    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Refund it.")
    [doubt] = shop.ledger.unresolved()
    assert (doubt.session_id, doubt.name, doubt.may_be_running) == (
        agent.session_id,
        "refund",
        False,
    )
    assert not shop.refund().objections[0].certain

    shop.ledger.resolve(doubt.session_id, doubt.id, happened=happened)
    shop.ledger.resolve(doubt.session_id, doubt.id, happened=happened)
    with pytest.raises(RefusedError, match="is not unresolved"):
        shop.ledger.resolve(doubt.session_id, doubt.id, happened=not happened)
    assert shop.ledger.unresolved() == []
    assert shop.refund().cause == ("refused" if happened else "returned")

    agent.run_sync("Well?")
    agent.run_sync("And now?")
    assert agent.unresolved == []
    assert [e.custom_type for e in agent.entries if e.type == "custom_message"] == ["rho.resolved"]


def test_the_ledger_hears_what_the_session_was_told(shop):
    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Refund it.")
    agent.resolve(agent.unresolved[0].id, happened=False)
    assert shop.ledger.unresolved() == []
    assert shop.refund().cause == "returned"
