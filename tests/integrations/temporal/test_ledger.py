"""Sessions on Temporal that share a ledger."""

import asyncio

import pytest

pytest.importorskip("temporalio")

from rho_fsm import Approve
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
