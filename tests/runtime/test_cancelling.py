import asyncio
import contextlib

import pytest

from rho_fsm import Policy, ToolContext
from rho_fsm.model import ProviderError
from rho_fsm.testing import call, monitored
from tests.runtime.rig import (
    FOREVER,
    RemoteStore,
    ends,
    event_of,
    hang,
    on_loop,
    on_virtual_time,
    other_tasks,
    pay,
    said,
    scripted,
    when,
)

BUSY = ProviderError("busy", "transient", retry_after=50)
WAITS = pytest.mark.parametrize(
    ("line", "waiting"),
    [
        (["Half", FOREVER], "message_update"),
        (BUSY, "retry"),
        (call("hang"), "tool_execution_start"),
        (call("pay", amount=1), "tool_approval_request"),
    ],
)
STORES = pytest.mark.parametrize("store", [lambda: None, RemoteStore], ids=["local", "remote"])
QUICK = {"tools": [hang, pay], "policy": Policy(stop_grace=0.01)}


@WAITS
@STORES
@pytest.mark.parametrize("times", [1, 5])
@on_loop
async def test_cancelling_run_stops_it_cleanly(line, waiting, store, times):
    agent, _ = scripted(line, "Fine", session=store(), **QUICK)
    with monitored(agent) as events:
        run = asyncio.create_task(agent.run("Go", wait_for_approval=True))
        await event_of(agent, waiting)
        for _ in range(times):
            run.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([run])
        assert (run.cancelled(), agent.phase, other_tasks()) == (True, "idle", 0)
        await agent.run("Again")
    assert ends(events) == ["stopped", "done"]


@WAITS
@STORES
@pytest.mark.parametrize("way", ["break", "raise", "aclose"])
@on_loop
async def test_leaving_a_stream_stops_it_and_the_next_run_works(line, waiting, store, way):
    agent, _ = scripted(line, "Fine", session=store(), **QUICK)
    with monitored(agent) as events:
        if way == "aclose":
            async with contextlib.aclosing(agent.stream("Go")) as stream:
                while (await anext(stream)).type != waiting:
                    pass
            assert agent.phase == "idle"
        else:
            with contextlib.suppress(KeyError):
                async for event in agent.stream("Go"):
                    if event.type == waiting and way == "raise":
                        raise KeyError
                    if event.type == waiting:
                        break
        await agent.run("Again")
    assert ends(events) == ["stopped", "done"]


@on_virtual_time
async def test_a_stream_begins_at_its_first_read_and_gives_failures_as_events():
    agent, _ = scripted(ProviderError("no such model"))
    with monitored(agent) as events:
        agent.stream("Never read")
        assert [event async for event in agent.stream("Go")] == events
    assert (ends(events), said(agent.entries, "user")) == (["error"], ["Go"])


@on_virtual_time
async def test_a_stream_waits_for_its_reader_to_approve():
    agent, _ = scripted(call("pay", amount=1), "Done", tools=[pay])
    async for event in agent.stream("Go"):
        if event.type == "tool_approval_request":
            await asyncio.sleep(60)
            agent.approve(event.id)
    assert said(agent.entries, "toolResult") == ["paid 1"]


@on_virtual_time
async def test_a_cancelled_run_does_not_wait_for_the_run_that_a_subscriber_begins_next():
    agent, _ = scripted(default=["Half", FOREVER])
    when(agent, "agent_end", lambda event: agent.follow_up("Next"))
    with monitored(agent) as events:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.run("Go"), 1)
        assert ends(events) == ["stopped"]
        await agent.aclose()


@on_virtual_time
async def test_cancelling_run_stops_the_run_that_followed_on_from_it():
    agent, _ = scripted("First", ["Half", FOREVER], "Fine")
    when(agent, "agent_end", lambda event: agent.follow_up("Next"))
    with monitored(agent) as events:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.run("Go"), 1)
        await agent.run("Again")
    assert ends(events) == ["done", "stopped", "done"]


@on_virtual_time
async def test_run_pauses_a_run_that_follows_on_from_it_rather_than_wait_for_ever():
    agent, _ = scripted("First", call("pay", amount=1), tools=[pay])
    when(agent, "agent_end", lambda event: agent.follow_up("Next"))
    with monitored(agent) as events:
        assert (await agent.run("Go")).text == "First"
    assert ends(events) == ["done", "paused"]


@on_virtual_time
async def test_a_tool_that_heeds_a_stop_keeps_its_result():
    async def count(context: ToolContext) -> str:
        while not context.stopping:
            await asyncio.sleep(0.5)
        return "got this far"

    agent, _ = scripted([call("count"), call("hang")], tools=[count, hang])
    asyncio.get_running_loop().call_later(3, agent.stop)
    with monitored(agent):
        heeded, cancelled = said((await agent.run("Go")).entries, "toolResult")
    assert heeded == "got this far" and "unknown" in cancelled


@on_virtual_time
async def test_a_stop_after_the_turn_lets_it_finish_and_returns_what_was_queued():
    agent, _ = scripted("One two three")
    when(agent, "message_update", lambda event: (agent.steer("More"), agent.stop(after_turn=True)))
    with monitored(agent):
        result = await agent.run("Go")
    assert (result.text, result.reason, result.unsent) == ("One two three", "stopped", ["More"])


@on_virtual_time
async def test_leaving_the_agents_block_stops_its_run_and_leaves_it_usable():
    agent, _ = scripted(["Half", FOREVER], "Fine")
    with monitored(agent) as events:
        async with agent:
            agent.steer("Go")
            await event_of(agent, "message_update")
        assert other_tasks() == 0
        await agent.run("Again")
    assert ends(events) == ["stopped", "done"]
