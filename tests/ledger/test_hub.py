"""Behind the peer protocol, a run begins only after its session has caught up with the ledger."""

import asyncio

import pytest

from rho_fsm.peer import PeerError
from rho_fsm.sessions import FileStore
from rho_fsm.testing import call
from tests.peer.rig import on_loop
from tests.peer.test_own_agent import serving


@on_loop
async def test_each_request_gets_its_reply_in_order(shop):
    refund = call("refund", order="A")
    async with serving(shop.agent(refund, "Paid.", refund)) as client:
        replies = await asyncio.gather(*[client.submit(text) for text in ("one", "two", "three")])
        assert [reply.stop_reason for reply in replies] == ["stop"] * 3
        assert await client.said() == ["one", "two", "three"]
    assert len(shop.paid) == 1


@on_loop
async def test_a_run_that_cannot_begin_is_refused(shop, tmp_path):
    other = FileStore(tmp_path / "chat.jsonl")
    async with serving(shop.agent(session=other.path)) as client:
        await client.submit("one")
        other.lock()
        with pytest.raises(PeerError, match="another writer"):
            await client.submit("two")
        other.unlock()
        assert (await client.submit("three")).stop_reason == "stop"
