"""A remote agent behaves as a local one does."""

import asyncio
import dataclasses

import pytest

pytest.importorskip("temporalio")

from rho_fsm import Agent, Policy, Price, RunError, ToolContext, ToolOutput, to_json, tool
from rho_fsm.errors import RefusedError
from rho_fsm.messages import Thinking, Usage
from rho_fsm.model import Delta, ProviderError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import assert_valid, call
from tests.integrations.temporal.rig import in_loop, of_type, record, scripted, until

pytestmark = pytest.mark.slow


def subtract(b: int, a: int, context: ToolContext) -> ToolOutput:
    """Subtract."""
    context.update({"z": "half\0way", "a": 1})
    context.spend(Usage(1, 1, cost=0.5))
    return ToolOutput(str(a - b), details={"exact": True})


@tool(needs_approval=True)
def deploy() -> str:
    """Deploy."""
    return "deployed"


def eventful(**settings):
    return scripted(
        ["Half a ", ProviderError("busy", "transient", retry_after=0.01)],
        [Thinking("Let me see."), "Subtracting é\0.", call("subtract", b=2, a=5), Usage(10, 5)],
        call("subtract", a="five"),
        call("nonesuch"),
        call("deploy"),
        ProviderError("too long", "overflow"),
        "A summary.",
        ["It is 3.", Usage(20, 5)],
        tools=[subtract, deploy],
        prices={"scripted": Price(1, 2)},
        keep_details=lambda name, details: details,
        **settings,
    )


def timeless(data):
    if isinstance(data, dict):
        return [
            (k, timeless(v))
            for k, v in data.items()
            if k not in ("timestamp", "duration_ms", "since")
        ]
    return [timeless(item) for item in data] if isinstance(data, list) else data


async def run_approving(agent):
    events = record(agent)
    agent.subscribe(lambda _, e: e.type == "tool_approval_request" and agent.approve(e.id))
    return await agent.run("What is 5 - 2?"), events


@in_loop
async def test_a_run_gives_the_same_events_and_result_as_under_asyncio(site):
    async with site.remote(eventful()) as agent:
        result, events = await run_approving(agent)
    store = MemoryStore()
    store.session_id = agent.session_id  # The ids of calls are made from it.
    expected, expected_events = await run_approving(eventful(session=store))

    kinds = {event.type for event in events}
    assert kinds >= {"retry", "compaction", "tool_execution_update", "tool_approval_request"}
    assert timeless(list(map(to_json, events))) == timeless(list(map(to_json, expected_events)))
    assert (result.text, result.reason, result.usage) == ("It is 3.", "done", expected.usage)
    assert result.entries == site.stored(agent.session_id)
    assert len(result.entries) == len(expected.entries)


@in_loop
async def test_a_failed_run_raises_run_error_and_the_next_one_works(site):
    async with site.remote(scripted(ProviderError("no such model"), "Fine.")) as agent:
        with pytest.raises(RunError, match="no such model") as failure:
            await agent.run("Hello")
        assert failure.value.result.reason == "error"
        assert (await agent.run("Again")).text == "Fine."


@in_loop
async def test_a_typed_result_is_read_by_the_client(site):
    @dataclasses.dataclass
    class City:
        name: str

    served = scripted(default=call("final_result", name="Oslo"), output=City)
    async with site.remote(served, output=City) as typed, site.connect() as untyped:
        assert (await typed.run("Where?")).output == City("Oslo")
        assert (await untyped.run("Where?")).output == {"name": "Oslo"}


@in_loop
async def test_an_unanswered_approval_pauses_and_another_client_resumes(site):
    async with site.remote(scripted(call("deploy"), "Done.", tools=[deploy])) as first:
        paused = await first.run("Deploy")
        assert (paused.reason, [each.name for each in paused.pending]) == ("paused", ["deploy"])
        with pytest.raises(RefusedError, match="use resume"):
            await first.approve(paused.pending[0].id)
        async with site.connect(first.session_id) as second:
            result = await second.resume({paused.pending[0].id: True})
    assert result.text == "Done."
    assert "deployed" in str(site.stored(first.session_id))


@in_loop
async def test_a_stream_takes_commands_and_refuses_a_second_run(site):
    served = scripted(call("deploy"), "Steered.", "Followed.", tools=[deploy])
    async with site.remote(served) as agent:
        events = []
        async for event in agent.stream("Deploy"):
            events.append(event)
            if event.type == "tool_approval_request":
                with pytest.raises(RefusedError, match="busy"):
                    await agent.run("Me too")
                agent.follow_up("Then this")
                agent.steer("First this")
                agent.notify("A notice")
                await agent.deny(event.id, "not today")
    assert_valid(events)
    said = [getattr(e.entry, "message", e.entry).text for e in of_type(events, "message_end")]
    denied = "The user denied this call: not today"
    assert said[2:] == [denied, "A notice", "First this", "Steered.", "Then this", "Followed."]


@in_loop
async def test_an_idle_session_takes_a_notice_a_steer_and_a_compaction(site):
    served = scripted("One.", "A summary.", policy=Policy(keep_recent_tokens=1))
    async with site.remote(served) as agent:
        with pytest.raises(RefusedError, match="nothing to resume"):
            await agent.resume()
        await agent.notify("It is Friday.")
        assert site.stored(agent.session_id)[0].text == "It is Friday."
        agent.steer("Count")
        assert (await agent.join()).text == "One."
        assert (await agent.compact()).entry.summary == "A summary."


@in_loop
async def test_deltas_come_live_and_a_stop_keeps_them_and_cancels_the_call(site):
    cancelled = asyncio.Event()

    class Endless:
        async def stream(self, request):
            try:
                while True:
                    yield Delta("text", "word ")
                    await asyncio.sleep(0.001)
            finally:
                cancelled.set()

    async with site.remote(Agent("endless", provider=Endless())) as agent:
        events = record(agent)
        running = asyncio.create_task(agent.run("Talk"))
        await until(lambda: len(of_type(events, "message_update")) > 1000)
        await agent.stop()
        result = await running
        await asyncio.wait_for(cancelled.wait(), 10)  # Less than a heartbeat's default throttle.
    assert_valid(events)
    deltas = of_type(events, "message_update")
    assert (result.reason, result.text) == ("stopped", "word " * len(deltas))
    [history] = await site.histories(agent.session_id)
    assert len(history.events) < len(deltas) / 3


@in_loop
async def test_a_stop_gives_tools_their_grace_and_then_cancels_them(site):
    started, cancelled = [], asyncio.Event()

    async def polite(context: ToolContext) -> str:
        """Winds up when told."""
        started.append("polite")
        await until(lambda: context.stopping)
        return "wound up"

    async def deaf() -> str:
        """Does not."""
        started.append("deaf")
        try:
            return await asyncio.sleep(600)
        finally:
            cancelled.set()

    served = scripted(
        [call("polite"), call("deaf")], tools=[polite, deaf], policy=Policy(stop_grace=3)
    )
    async with site.remote(served) as agent:
        events = record(agent)
        running = asyncio.create_task(agent.run("Work"))
        await until(lambda: len(started) == 2)
        agent.stop()
        assert (await running).reason == "stopped"
        await asyncio.wait_for(cancelled.wait(), 10)
    assert_valid(events)
    ends = {event.name: event.text for event in of_type(events, "tool_execution_end")}
    assert ends["polite"] == "wound up" and "interrupted" in ends["deaf"]


@in_loop
async def test_cancelling_a_run_or_leaving_a_stream_stops_it(site):
    slow = ["Slow ", 600.0]
    async with site.remote(scripted(slow, slow, "Quick.")) as agent:
        events = record(agent)
        running = asyncio.create_task(agent.run("One"))
        await until(lambda: of_type(events, "message_update"))
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        async for event in agent.stream("Two"):
            if event.type == "message_update":
                break
        assert (await agent.run("Three")).text == "Quick."
    assert_valid(events)
    assert [end.reason for end in of_type(events, "agent_end")] == ["stopped", "stopped", "done"]
