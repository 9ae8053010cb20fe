"""Events, stops and queues."""

import asyncio
import contextlib
import json
import threading

import httpx
import pytest

from rho_fsm import Agent, ToolContext, to_json, tool
from rho_fsm.errors import ConfigError
from rho_fsm.testing import monitored
from tests.field.rig import counted, every_api, quick, scene
from tests.runtime.rig import ends, event_of, on_loop, other_tasks, until, when
from tests.support.server import Call, Fail, Say, Server, overflow

LONG = "word " * 400
ENDLESS = Say(["Hel", "lo"], stall=-3, pings=True)


def test_one_agent_end_follows_all_retries_compaction_and_queued_turns():
    with scene(LONG, Fail(503), overflow(), "Gist", "Second", "Third") as s:
        s.run(LONG)
        s.events.clear()
        when(s.agent, "retry", lambda event: s.agent.follow_up("More"))
        assert s.run().text == "Third"
    assert s.only("compaction") and s.only("agent_end") == s.events[-1:]


@pytest.mark.parametrize("broken", ["key", "transform", "adapter"])
@on_loop
async def test_a_fault_in_host_code_ends_the_run_and_wakes_every_waiter(broken):
    faults = [broken]

    def passing(part, value=None):
        if part in faults:
            raise LookupError(faults.pop())
        return value

    class Adapter:
        def stream(self, request):
            return passing("adapter", inner).stream(request)

    with Server("Fine") as server:
        async with httpx.AsyncClient(auth=lambda request: passing("key", request)) as client:
            inner = server.provider(client=client)
            agent = Agent(
                "m", provider=Adapter(), transform_context=lambda m: passing("transform", m)
            )
            with monitored(agent) as events:
                stream = agent.stream("Go")
                await anext(stream)
                waiters = asyncio.gather(agent.wait(), agent.wait())
                assert broken in [event async for event in stream][-2].error
                await waiters
                await agent.run("Again")
    assert ends(events) == ["error", "done"]


def test_a_faulty_listener_costs_no_result_and_no_event(caplog):
    act, calls = counted()
    heard, stored = [], []

    def faulty(event):
        stored.append(to_json(s.agent.entries[-1]))
        raise ValueError("faulty listener")

    with scene(Say(calls=[Call("act", {"path": "a"})]), "Done", tools=[act]) as s:
        when(s.agent, "tool_execution_end", faulty)
        s.agent.subscribe(lambda session_id, event: heard.append(event))
        assert s.run().reason == "done"
    assert (calls, heard) == (["a"], s.events)
    assert "did a" in json.dumps(stored) and "faulty listener" in caplog.text


@every_api
@pytest.mark.parametrize("cut_short_by", ["stop", "crash"])
def test_each_call_of_a_batch_cut_short_gets_a_true_result(api, cut_short_by, tmp_path):
    path, copy, ran = tmp_path / "chat.jsonl", tmp_path / "copy.jsonl", []

    @tool(exclusive=True)
    async def act(name: str) -> str:
        ran.append(name)
        if name == "B":
            copy.write_bytes(path.read_bytes())
            s.agent.stop()
            await asyncio.Event().wait()
        return "real"

    batch = Say(calls=[Call("act", {"name": name}) for name in "ABC"])
    with scene(batch, api=api, tools=[act], session=path) as s:
        s.run()
    with scene("Fine", api=api, tools=[act], session=path if cut_short_by == "stop" else copy) as s:
        assert s.run("Again").text == "Fine"
    a, b, c = s.said("toolResult")
    assert a == "real" and "outcome is unknown" in b and "not run" in c
    assert ran == ["A", "B"]


def test_a_stop_at_a_failed_message_starts_no_compaction():
    policy = quick(context_window=1000, max_retries=0, max_consecutive_errors=3)
    with scene(Fail(503), policy=policy) as s:
        when(s.agent, "error", lambda event: s.agent.stop())
        s.run(LONG * 2)
    assert (len(s.server.requests), s.only("compaction")) == (1, [])


@pytest.mark.parametrize(
    "held", [[Fail(503, headers={"retry-after": 50})], [overflow(), ENDLESS], [ENDLESS]]
)
@on_loop
async def test_one_stop_covers_a_retry_wait_a_summary_and_a_reply(held):
    with scene(LONG, *held) as s:
        await s.agent.run(LONG)
        run = asyncio.create_task(s.agent.run("Go"))
        await until(lambda: not s.server.script and (held[-1] is ENDLESS or s.only("retry")))
        s.agent.stop()
        assert (await run).reason == "stopped"
    assert len(s.server.requests) == 1 + len(held)
    assert "compaction" not in [entry.type for entry in s.agent.entries]


@pytest.mark.parametrize("way", ["cancel twice", "break"])
@on_loop
async def test_leaving_an_endless_reply_leaves_no_task_or_connection(way):
    async with httpx.AsyncClient(limits=httpx.Limits(max_connections=10)) as client:
        with scene(default=ENDLESS, options={"client": client}) as s:
            for _ in range(12):
                if way == "break":
                    async for event in s.agent.stream("Go"):
                        if event.type == "message_update":
                            break
                    continue
                run = asyncio.create_task(s.agent.run("Go"))
                await event_of(s.agent, "message_update")
                run.cancel()
                await asyncio.sleep(0)
                run.cancel()
                await asyncio.wait([run])
                assert run.cancelled() and other_tasks() == 0
            await s.agent.wait()
            assert other_tasks() == 0
            await until(lambda: not s.server.open_connections)
    assert ends(s.events) == ["stopped"] * 12


@pytest.mark.parametrize("method", ["steer", "follow_up"])
@pytest.mark.parametrize("moment", ["turn_end", "agent_end", "compaction_start", "compaction"])
def test_a_message_at_the_last_moment_is_delivered_once_and_in_order(method, moment):
    with scene(LONG, overflow(), default="Fine") as s:
        s.run(LONG)
        when(s.agent, moment, lambda event: [getattr(s.agent, method)(text) for text in "AB"])
        s.run()
    assert (s.said("user")[1:], s.agent.phase) == (["Go", "A", "B"], "idle")


@every_api
def test_steering_waits_for_the_whole_batch(api):
    @tool(exclusive=True)
    def edit(name: str) -> str:
        if name == "a":
            s.agent.steer("Careful")
        return f"edited {name}"

    batch = Say(calls=[Call("edit", {"name": name}) for name in "ab"])
    with scene(batch, "Done", api=api, tools=[edit]) as s:
        s.run()
    texts = [entry.message.text for entry in s.agent.entries if entry.type == "message"]
    assert texts == ["Go", "", "edited a", "edited b", "Careful", "Done"]


@pytest.mark.parametrize("ended_by", ["timeout", "stop"])
@pytest.mark.parametrize("kind", ["stubborn", "blocked"])
@on_loop
async def test_a_tool_that_never_returns_is_left_behind_and_its_late_result_dropped(kind, ended_by):
    release, returned = threading.Event(), []

    def finish(context):
        context.update("late")
        returned.append(True)
        return "late"

    async def stubborn(context: ToolContext) -> str:
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)
        return finish(context)

    def blocked(context: ToolContext) -> str:
        release.wait()
        return finish(context)

    timeout = 0.01 if ended_by == "timeout" else None
    tools = [tool(stubborn, timeout=timeout), tool(blocked, timeout=timeout)]
    with scene(Say(calls=[Call(kind)]), "Done", tools=tools) as s:
        if ended_by == "stop":
            later = asyncio.get_running_loop().call_later
            when(s.agent, "tool_execution_start", lambda event: later(0.01, s.agent.stop))
        await s.agent.run("Go")
        release.set()
        await until(lambda: returned)
        await asyncio.sleep(0.01)
    assert s.events[-1].type == "agent_end" and "unknown" in s.said("toolResult")[0]


@every_api
def test_run_sync_works_again_and_inside_a_loop_and_leaves_no_connection(api):
    async def cell():
        return s.run().text

    with scene("One", "Two", "Three", api=api) as s:
        assert [s.run().text, s.run().text, asyncio.run(cell())] == ["One", "Two", "Three"]
        s.server.wait_until_quiet()


@every_api
def test_a_key_is_in_no_event_error_repr_log_or_file(api, tmp_path, caplog):
    key = "sk-made-up-0123456789"
    files = {"session": tmp_path / "chat.jsonl", "journal": tmp_path / "journal.jsonl"}
    echoes = Fail(503, f"busy for {key}"), Fail(401, f"wrong key {key}")
    with caplog.at_level("DEBUG"), scene(*echoes, api=api, options={"api_key": key}, **files) as s:
        result = s.run()
    shown = [result, s.agent, s.events, caplog.text, *[path.read_text() for path in files.values()]]
    assert key in str(s.server.requests[0].headers) and "wrong key" in result.error
    assert key not in repr(shown)


@every_api
@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_message_does_not_spoil_the_session(api, empty):
    with scene(default="Fine", api=api) as s:
        try:
            s.run(empty)
        except ConfigError:
            assert s.agent.entries == []
        assert s.run().reason == "done"
