import asyncio

import pytest

from rho_fsm import RunError, ToolContext, limits
from rho_fsm.errors import RefusedError
from rho_fsm.testing import call, monitored
from tests.runtime.rig import FOREVER, RemoteStore, on_loop, only, scripted, until

BACKLOG, MANY = 20, 300
WORDS = "word " * MANY


def in_a_thread(context: ToolContext) -> None:
    for number in range(MANY):
        context.update(number)


async def on_the_loop(context: ToolContext) -> None:
    for number in range(MANY):
        context.update(number)
        await context.caught_up()


@pytest.fixture(params=["deltas", "in_a_thread", "on_the_loop", "sub_agent"])
def talkative(request, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_BACKLOG", BACKLOG)
    tools = [in_a_thread, on_the_loop, scripted(WORDS)[0].as_tool("sub_agent", "Talks.")]
    arguments = {"task": "Talk"} if request.param == "sub_agent" else {}
    line = WORDS if request.param == "deltas" else call(request.param, **arguments)
    return scripted(line, "Done", tools=tools)[0]


@on_loop
async def test_a_slow_reader_loses_no_event_and_its_backlog_is_bounded(talkative):
    read, backlog = [], 0
    with monitored(talkative) as events:
        async for event in talkative.stream("Go"):
            read.append(event)
            for _ in range(10):
                await asyncio.sleep(0)
            backlog = max(backlog, len(events) - len(read))
    assert read == events and len(events) > MANY
    assert backlog <= 3 * BACKLOG


@on_loop
async def test_a_stop_gets_past_a_reader_that_reads_no_more(talkative):
    with monitored(talkative) as events:
        stream = talkative.stream("Go")
        first = await anext(stream)
        await until(lambda: len(events) > BACKLOG)
        talkative.stop()
        await talkative.wait()
    assert [first, *[event async for event in stream]] == events
    assert events[-1].reason == "stopped"


@pytest.mark.parametrize("store", [lambda: None, RemoteStore])
@pytest.mark.parametrize("method", ["steer", "follow_up", "notify"])
@on_loop
async def test_a_full_queue_refuses_and_keeps_what_it_took(method, store, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_MESSAGES", 5)
    agent, _ = scripted(FOREVER, session=store())
    with monitored(agent) as events:
        agent.steer("Go")
        await until(lambda: events)
        for number in range(5):
            getattr(agent, method)(str(number))
        with pytest.raises(RefusedError, match="queue is full"):
            getattr(agent, method)("One too many")
        await agent.aclose()
    notices = [entry.text for entry in agent.entries if entry.type == "custom_message"]
    assert notices + events[-1].unsent == list("01234")


@pytest.mark.parametrize(
    ("line", "cause"),
    [(WORDS, "100 characters"), ([call("f")] * 4, "3 tool calls")],
    ids=["deltas", "calls"],
)
def test_a_reply_past_a_limit_fails_without_a_retry(line, cause, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_CHARS", 100)
    monkeypatch.setattr(limits, "TOOL_CALLS", 3)
    agent, _ = scripted(line)
    with monitored(agent) as events, pytest.raises(RunError, match=cause):
        agent.run_sync("Go")
    assert only(events, "retry") == only(events, "tool_execution_start") == []
