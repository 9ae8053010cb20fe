"""Requests that meet a busy session."""

import asyncio

import pytest

from rho_fsm import tool
from rho_fsm.messages import Text
from rho_fsm.model import ProviderError, Reply
from rho_fsm.peer import PeerError, _limits, wire
from rho_fsm.sessions import FileStore
from rho_fsm.testing import call
from tests.peer.rig import FOREVER, Gate, Watcher, on_loop, served, until

STALL = ["so far", FOREVER]


@tool(needs_approval=True)
async def risky() -> str:
    return "ran"


@on_loop
async def test_submits_wait_their_turn_behind_a_woken_run():
    gate = Gate()
    async with served(call("hold"), tools=[gate.hold]) as client:
        await client.wake("woken")
        first, second = client.submit("first"), client.submit("second")
        await client.next(wire.ToolExecutionStart)
        assert await client.said() == ["woken"] and not first.done()
        gate.open.set()
        assert await first == await second == wire.Stopped("stop")
        assert await client.said() == ["woken", "first", "second"]
        assert len(client.of(wire.AgentEnd)) == 3


@on_loop
async def test_cancel_withdraws_only_the_askers_waiting_requests():
    async with served(STALL) as client, Watcher.attach(client.hub) as other:
        running, mine, compaction = client.submit("a"), client.submit("mine"), client.compact()
        await client.next(wire.MessageUpdate)
        theirs = other.submit("theirs")
        await other.list_sessions()
        await client.cancel()
        assert await running == await mine == wire.Stopped("aborted")
        with pytest.raises(PeerError, match="cancelled"):
            await compaction
        assert await theirs == wire.Stopped("stop")
        assert await client.said() == ["a", "theirs"]
        assert await client.cancel() == wire.Ack()


@on_loop
async def test_messages_that_a_cancelled_run_did_not_read_reach_the_next():
    async with served(STALL) as client:
        run = client.submit("go")
        await client.next(wire.MessageUpdate)
        await asyncio.gather(client.interrupt("i"), client.wake("w", sender="agent:x"))
        client.cancel()
        await run
        assert await client.said() == ["go", "i", "[Message from agent:x]\nw"]
        assert len(client.of(wire.AgentStart)) == 1
        await client.submit("again")
        assert [m.text for m in client.provider.requests[-1].messages][1] == "i"


@on_loop
async def test_a_wake_during_a_slow_stop_gets_a_run_of_its_own():
    gate = Gate()
    async with served(call("hold"), tools=[gate.hold], policy={"stop_grace": 60}) as client:
        run = client.submit("go")
        await client.next(wire.ToolExecutionStart)
        _, woken = client.cancel(), client.wake("next")
        await client.list_sessions()
        assert not woken.done()
        gate.open.set()
        assert (await run, await woken) == (wire.Stopped("aborted"), wire.Ack())
        await client.next(wire.AgentEnd, 2)
        assert client.provider.requests[-1].messages[-1].text == "next"


@on_loop
async def test_an_idle_session_takes_notify_and_interrupt_without_a_turn():
    async with served() as client:
        await client.notify("n")
        await client.interrupt("i", sender="agent:x")
        assert await client.said() == ["n", "[Message from agent:x]\ni"]
        assert client.seen[0] == ("root", wire.MessageReceived("user", "n"))
        assert client.of(wire.MessageReceived)[1].from_ == "agent:x"
        assert not client.provider.requests


@on_loop
async def test_a_message_that_cannot_be_stored_is_refused_and_not_announced(tmp_path):
    async with served(sessions=tmp_path) as client:
        (other := FileStore(tmp_path / "root.jsonl")).lock()
        for ask in (client.wake, client.notify, client.submit, client.compact):
            with pytest.raises(PeerError, match="another writer"):
                await ask("x")
        other.unlock()
        assert not client.seen
        assert await client.submit("x") == wire.Stopped("stop")


@pytest.mark.posix
@on_loop
async def test_accepted_messages_outlast_a_failing_store(tmp_path):
    gate, log = Gate(), tmp_path / "root.jsonl"
    async with served(call("hold"), tools=[gate.hold], sessions=tmp_path) as client:
        run = client.submit("go")
        await client.next(wire.ToolExecutionStart)
        await client.wake("keep me")
        log.rename(tmp_path / "aside")
        log.mkdir()
        gate.open.set()
        assert await run == wire.Stopped("error")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_limits, "WAITING_REQUESTS", 1)
            with pytest.raises(PeerError, match="waiting to be stored"):
                await client.wake("one too many")
        log.rmdir()
        (tmp_path / "aside").rename(log)
        await client.submit("again")
        assert await client.said() == ["go", "keep me", "again"]


@pytest.mark.parametrize(
    ("line", "policy", "reason"),
    [
        (Reply([Text("cut")], truncated=True), {}, "length"),
        (call("nothing"), {"max_iterations": 1}, "length"),
        (ProviderError("no"), {}, "error"),
    ],
)
@on_loop
async def test_stopped_says_why(line, policy, reason):
    async with served(line, policy=policy) as client:
        assert await client.submit("go") == wire.Stopped(reason)


@on_loop
async def test_compact_waits_for_the_run_and_answers_in_three_ways():
    gate = Gate()
    script = [call("hold"), "done", ProviderError("no summary"), "summary"]
    async with served(*script, tools=[gate.hold], policy={"keep_recent_tokens": 1}) as client:
        assert await client.compact() == wire.Ack()
        client.submit("go")
        failing, working = client.compact(), client.compact("be brief")
        await client.next(wire.ToolExecutionStart)
        gate.open.set()
        with pytest.raises(PeerError, match="no summary"):
            await failing
        assert await working == wire.Compaction(3, 1)
        assert "summary" in (await client.said())[0]
        assert not client.of(wire.CompactionSkipped)


@on_loop
async def test_cancel_ends_a_compaction_and_keeps_the_wake_behind_it():
    async with served("one", FOREVER, policy={"keep_recent_tokens": 1}) as client:
        await client.submit("go")
        compaction = client.compact()
        await until(lambda: len(client.provider.requests) == 2)
        assert await asyncio.gather(client.wake("later"), client.cancel()) == [wire.Ack()] * 2
        with pytest.raises(PeerError, match="cancelled"):
            await compaction
        assert await client.said() == ["go", "later"]


@on_loop
async def test_a_side_question_neither_waits_nor_leaves_a_trace():
    async with served(STALL, "aside", default=ProviderError("down", "transient")) as client:
        run = client.submit("go")
        await client.next(wire.MessageUpdate)
        assert (await client.side_ask("what?")).text == "aside"
        assert not client.provider.requests[-1].tools
        with pytest.raises(PeerError, match="down"):
            await client.side_ask("and?")
        assert await client.said() == ["go"]
        client.cancel()
        await run


@on_loop
async def test_an_approval_waits_for_its_client_to_come_back():
    async with served(call("risky"), tools=[risky]) as bystander:
        async with Watcher.attach(bystander.hub) as first:
            await first.wake("go")
            await first.next(wire.ToolApprovalRequest)
        async with Watcher.attach(bystander.hub) as second:
            request = await second.next(wire.ToolApprovalRequest)
            await second.approve(request.call_id)
            assert (await second.next(wire.ToolExecutionEnd)).output == "ran"
            with pytest.raises(PeerError, match="no call"):
                await second.deny(request.call_id)


@pytest.mark.parametrize("kind", ["submit", "wake"])
@on_loop
async def test_an_approval_whose_client_has_gone_gives_way_to_others(kind):
    async with served(call("risky"), tools=[risky]) as other:
        async with Watcher.attach(other.hub) as first:
            await first.wake("go")
            await first.next(wire.ToolApprovalRequest)
            reply = getattr(other, kind)("mine")
            await other.list_sessions()
            assert not other.of(wire.ToolExecutionEnd)
        await reply
        assert "has gone" in (await other.next(wire.ToolExecutionEnd)).output
        await other.next(wire.AgentEnd)
        assert await other.said() == ["go", "mine"]


@on_loop
async def test_closing_answers_everything(monkeypatch):
    monkeypatch.setattr(_limits, "WAITING_REQUESTS", 1)
    monkeypatch.setattr(_limits, "SIDE_ASKS", 1)
    async with served(default=STALL) as client:
        runs, aside = [client.submit("a"), client.submit("b")], client.side_ask("c")
        for refused in (client.submit("d"), client.side_ask("e")):
            with pytest.raises(PeerError, match="already"):
                await refused
        await client.hub.aclose()
        assert await asyncio.gather(*runs) == [wire.Stopped("aborted")] * 2
        with pytest.raises(PeerError, match="stopping"):
            await aside
