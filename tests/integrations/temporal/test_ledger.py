"""Sessions on Temporal that share a ledger."""

import asyncio

import pytest

pytest.importorskip("temporalio")

from rho_fsm import Approve, RunError
from rho_fsm.integrations.temporal._sessions import Session
from rho_fsm.ledger import Ledger
from rho_fsm.testing import call
from tests.integrations.temporal.rig import in_loop
from tests.ledger.shop import LEAD, ONCE, Shop

pytestmark = pytest.mark.slow


def reply(request):
    if len(request.messages) > 1:
        return "Done."
    return call("refund", order="A", cents=900, how="crash")


@in_loop
async def test_two_sessions_wait_for_the_lead_and_one_refund_is_paid(site):
    shop = Shop(ledger := Ledger(site.url))
    served = shop.agent(*[reply] * 9, rules=[ONCE, LEAD])
    async with site.serve(served), site.connect() as one, site.connect() as other:
        chats = {chat.session_id: chat for chat in (one, other)}
        await asyncio.gather(one.run("Refund A."), other.run("Refund A."))
        waiting = await ledger.waiting_async("lead")
        assert {each.session_id for each in waiting} == set(chats)
        approval = Approve(role="lead")
        await asyncio.gather(*(chats[c.session_id].resume({c.id: approval}) for c in waiting))
        assert (shop.paid, await ledger.waiting_async()) == ([("A", 900)], [])

        [doubt] = await ledger.unresolved_async()
        await ledger.resolve_async(doubt.session_id, doubt.id, happened=True)
        payer = chats[doubt.session_id]
        assert len(await payer.unresolved()) == 1
        await payer.run("Well?")
        assert await payer.unresolved() == []


@in_loop
async def test_an_approval_whose_write_is_tried_again_is_not_refused(site, monkeypatch):
    append = Session.append
    monkeypatch.setattr(Session, "append", lambda *given: append(*given) or append(*given))
    shop = Shop(ledger := Ledger(site.url))
    served = shop.agent(call("refund", order="B", cents=900), rules=[ONCE, LEAD])
    async with site.remote(served) as chat:
        [waiting] = (await chat.run("Refund B.")).pending
        await chat.resume({waiting.id: Approve(role="lead")})
    assert (shop.paid, await ledger.waiting_async()) == ([("B", 900)], [])


@in_loop
async def test_an_approval_that_the_ledger_does_not_list_fails_without_retries(site, caplog):
    shop = Shop(ledger := Ledger(site.url))
    served = shop.agent(call("refund", order="C", cents=900), rules=[ONCE, LEAD])
    async with site.remote(served) as chat:
        [waiting] = (await chat.run("Refund C.")).pending
        ledger.unlist(chat.session_id)
        with pytest.raises(RunError, match="does not list it"):
            await chat.resume({waiting.id: Approve(role="lead")})
        await chat.resume({waiting.id: False})
    assert shop.paid == [] and caplog.text.count("Completing activity as failed") == 1


@in_loop
async def test_a_refund_from_before_the_ledger_counts(site):
    shop, refund = Shop(Ledger(site.url)), call("refund", order="D")
    async with site.remote(shop.agent(refund, rules=(), ledger=None)) as chat:
        await chat.run("Refund D.")
    async with site.remote(shop.agent(refund), session_id=chat.session_id) as chat:
        await chat.run("Refund D again.")
    last = [each.message for each in site.stored(chat.session_id) if each.type == "message"][-2]
    assert (last.cause, shop.paid) == ("refused", [("D", 100)])
