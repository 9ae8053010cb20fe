"""Histories stay small, hold no secret, and replay; clients lose nothing as they turn over."""

import asyncio
import os

import pytest

pytest.importorskip("temporalio")

from temporalio.worker import Replayer

from rho_fsm import Agent, Policy, RunError, ToolContext, ToolOutput, tool
from rho_fsm.errors import SessionError
from rho_fsm.integrations.temporal import SessionWorkflow, _feed, _wire
from rho_fsm.messages import ToolCall
from rho_fsm.model import Delta, Reply
from rho_fsm.providers import OpenAIChat
from rho_fsm.testing import assert_valid, call
from tests.integrations.temporal.rig import as_bytes, in_loop, of_type, record, scripted, until
from tests.support.postgres import PASSWORD
from tests.support.server import Fail, Server

pytestmark = pytest.mark.slow
MIB = 2**20


def fetch() -> str:
    """20 kB that will not compress."""
    return os.urandom(10_000).hex()


@tool(needs_approval=True)
def deploy() -> str:
    """Deploy."""
    return "deployed"


@pytest.mark.timeout(900)
@in_loop
async def test_300_turns_with_20_kb_results_stay_far_within_the_limits_and_replay(site):
    script = [call("fetch")] * 299 + ["Done."]
    async with site.remote(
        scripted(*script, tools=[fetch], policy=Policy(max_iterations=300))
    ) as a:
        events = record(a)
        result = await a.run("Fetch")
    assert_valid(events)
    assert (result.reason, len(of_type(events, "turn_end"))) == ("done", 300)
    assert result.entries == site.stored(a.session_id)

    histories = await site.histories(a.session_id)
    sizes = [len(as_bytes(history)) for history in histories]
    assert max(sizes) < 2.5 * MIB and sum(sizes) < 300 * 3 * 20_000
    assert max(len(history.events) for history in histories) < 1_100
    assert max(event.ByteSize() for history in histories for event in history.events) < 130 * 1024
    for history in histories[:2]:  # Later ones start from a payload in the database.
        await Replayer(workflows=[SessionWorkflow]).replay_workflow(history)


@in_loop
async def test_no_command_or_event_is_lost_around_continue_as_new(site, monkeypatch):
    monkeypatch.setattr(_wire, "HISTORY_EVENTS", 12)
    served = scripted(*[call("fetch")] * 3, call("deploy"), default="Ok.", tools=[fetch, deploy])
    async with site.remote(served) as agent:
        events, sent = record(agent), []
        running = asyncio.create_task(agent.run("Go", wait_for_approval=True))
        await until(lambda: events)
        while len(sent) < 15 or not of_type(events, "tool_approval_request"):
            sent.append(f"message {len(sent)}")
            await agent.follow_up(sent[-1])
        await agent.approve(of_type(events, "tool_approval_request")[0].id)
        result = await running
        _feed._closed.clear()  # As on a worker that has not seen this session.
        async with site.connect(agent.session_id, after=0) as late:
            again = record(late)
            assert await late.join() == result
    assert_valid(events)
    assert again == events
    messages = [event.entry.message for event in of_type(events, "message_end")]
    assert [message.text for message in messages if message.role == "user"] == ["Go", *sent]
    assert len(await site.histories(agent.session_id)) > 10


@in_loop
async def test_a_client_that_reconnects_gets_each_event_once_and_the_result(site):
    served = scripted(["Let me ", 0.3, "deploy.", call("deploy")], "Done.", tools=[deploy])
    events, places = [], []
    async with site.serve(served):
        async with site.connect() as first:
            unsubscribe = first.subscribe(lambda _, event: keep(event))

            def keep(event):
                events.append(event)
                places.append(first.position)
                if event.type == "message_update":
                    unsubscribe()

            first.steer("Deploy")
            await until(lambda: of_type(events, "message_update"))
        async with site.connect(first.session_id, after=places[-1]) as second:
            second.subscribe(lambda _, event: events.append(event))
            await until(lambda: of_type(events, "tool_approval_request"))
            await second.approve(of_type(events, "tool_approval_request")[0].id)
            result = await second.join()
        async with site.connect(first.session_id, after=0) as third:
            whole = record(third)
            await third.wait()
    assert_valid(events)
    assert events == whole
    assert (result.text, result.entries) == ("Done.", site.stored(first.session_id))


@in_loop
async def test_payloads_past_temporals_limit_go_through_whole(site):
    large, image = "é" + "x" * 3 * MIB, b"\x89PNG" + os.urandom(3 * MIB)

    def echo(text: str, context: ToolContext) -> ToolOutput:
        """Echo."""
        context.update(text)
        return ToolOutput(text, details=text, images=[image])

    served = scripted(
        [large, 0.3, call("echo", text=large)],
        "Done.",
        tools=[echo],
        policy=Policy(max_tool_output=4 * MIB),
    )
    async with site.remote(served) as agent:
        events = record(agent)
        result = await agent.run(large, images=[image])
    assert_valid(events)
    [update], [end] = (of_type(events, f"tool_execution_{k}") for k in ("update", "end"))
    assert {update.partial, end.text, end.details, result.entries[0].message.text} == {large}
    assert result.entries == site.stored(agent.session_id) and result.text == "Done."


@in_loop
async def test_a_flood_of_deltas_or_calls_does_not_wedge_the_workflow(site):
    class Flood:
        async def stream(self, request):
            if len(request.messages) == 1:
                yield Reply([ToolCall("", "fetch", {"junk": "x" * 50_000})] * 100)
            else:
                for _ in range(60_000):
                    yield Delta("text", "a")
                yield Reply(())

    async with site.remote(Agent("flood", provider=Flood(), tools=[fetch])) as agent:
        events = record(agent)
        assert (await agent.run("Go")).text == "a" * 60_000
    assert_valid(events)
    assert len(of_type(events, "tool_execution_end")) == 100


@in_loop
async def test_neither_a_key_nor_the_database_password_enters_the_history(site):
    key = "sk-a-key-for-this-test-0123456789"
    with Server("Hello.", Fail(401, f"Incorrect API key provided: {key}")) as server:
        provider = OpenAIChat(base_url=server.base_url(), api_key=key)
        async with site.remote(Agent("any", provider=provider)) as agent:
            await agent.run("Hi")
            with pytest.raises(RunError):
                await agent.run("Again")
        await provider.aclose()
    [history] = map(as_bytes, await site.histories(agent.session_id))
    assert key in server.requests[0].headers["authorization"] and b"Incorrect API key" in history
    assert key.encode() not in history and PASSWORD.encode() not in history


@in_loop
async def test_cancelling_the_workflow_stops_its_run_and_a_new_one_goes_on(site):
    async with site.remote(scripted(["Slow ", 600.0], "Again.")) as agent:
        events = record(agent)
        running = asyncio.create_task(agent.run("Hello"))
        await until(lambda: of_type(events, "message_update"))
        handle = await site.handle(agent.session_id)
        await handle.signal(_wire.COMMAND, "not a command")
        await handle.cancel()
        assert (await running).reason == "stopped"
        with pytest.raises(SessionError, match="connect again"):
            await agent.run("Hello")
        async with site.connect(agent.session_id) as again:
            assert (await again.run("Hello")).text == "Again."
    assert len(site.stored(agent.session_id)) == 4
