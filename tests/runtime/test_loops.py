"""Sync use, threads, and loops that come and go."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rho_fsm import Agent, Policy, ToolContext
from rho_fsm.errors import RefusedError
from rho_fsm.sessions import FileStore, MemoryStore
from rho_fsm.testing import ScriptedProvider, call, monitored
from tests.runtime.rig import (
    FOREVER,
    PATIENCE,
    RemoteStore,
    ends,
    event_of,
    hang,
    in_thread,
    on_loop,
    only,
    pay,
    said,
    scripted,
    when,
)


def test_an_agent_moves_between_sync_use_and_any_loops():
    agent, _ = scripted(default="Fine")

    async def as_in_a_notebook():
        await agent.run("3")
        agent.run_sync("4")
        await agent.run("5")

    with monitored(agent):
        agent.run_sync("1")
        in_thread(lambda: agent.run_sync("2"))
        asyncio.run(as_in_a_notebook())
        agent.run_sync("6")
    assert said(agent.entries, "user") == list("123456")


def test_run_sync_refuses_to_block_the_loop_that_it_would_wait_for():
    agent, _ = scripted(default="Fine")
    refusals = []

    def again(event):
        with pytest.raises(RefusedError, match="await run") as caught:
            agent.run_sync("Again")
        refusals.append(caught)

    when(agent, "agent_end", again)
    in_thread(lambda: agent.run_sync("Go"))
    assert len(refusals) == 1


def test_a_message_starts_a_run_where_there_is_no_loop():
    agent, _ = scripted(default="Fine")
    with monitored(agent):
        agent.notify("Note")
        assert (agent.phase, len(agent.entries)) == ("idle", 1)
        agent.steer("One")
        agent.follow_up("Two")
        asyncio.run(agent.wait())
    assert said(agent.entries, "user") == ["One", "Two"]


@pytest.mark.parametrize("store", [MemoryStore, RemoteStore])
@on_loop
async def test_messages_from_many_threads_arrive_once_and_in_order(store):
    agent, _ = scripted(default="A b c", session=store(), policy=Policy(max_iterations=999))

    def send(name, method):
        for number in range(30):
            method(f"{name} {number}")
            agent.notify("Note")

    senders = {"a": agent.steer, "b": agent.steer, "c": agent.follow_up}
    with monitored(agent):
        await agent.run("Go")
        await asyncio.gather(*[asyncio.to_thread(send, *sender) for sender in senders.items()])
        await agent.wait()
    for name in senders:
        arrived = [text for text in said(agent.entries, "user") if text[0] == name]
        assert arrived == [f"{name} {number}" for number in range(30)]
    assert sum(entry.type == "custom_message" for entry in agent.entries) == 90


def test_a_run_stays_on_its_callers_loop_whoever_else_is_at_work():
    agent, _ = scripted(default="Fine")
    loops, over = set(), threading.Event()
    when(agent, "message_update", lambda _: loops.add(asyncio.get_running_loop()), once=False)

    async def meddle():
        while not over.is_set():
            agent.set_effort(None)
            await agent.wait()

    async def main():
        for _ in range(40):
            await agent.run("Go")
        return asyncio.get_running_loop()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor() as pool:
        meddler = pool.submit(asyncio.run, meddle())
        try:
            loop = in_thread(lambda: asyncio.run(main()))
        finally:
            over.set()
            sys.setswitchinterval(interval)
        meddler.result()
    assert loops == {loop}


def test_tools_and_other_threads_command_a_sync_run():
    def delegate() -> None:
        agent.steer("From a tool")

    script = [call("delegate"), call("pay", amount=1)], ["Half", FOREVER]
    agent, _ = scripted(*script, tools=[delegate, pay])
    with ThreadPoolExecutor() as pool, monitored(agent):
        when(agent, "tool_approval_request", lambda event: pool.submit(agent.approve, event.id))
        when(agent, "message_update", lambda event: pool.submit(agent.stop))
        result = agent.run_sync("Go", wait_for_approval=True)
    assert (result.reason, said(result.entries, "user")) == ("stopped", ["Go", "From a tool"])
    assert said(result.entries, "toolResult")[1] == "paid 1"


def test_a_thread_that_floods_updates_does_not_starve_the_loop():
    def flood(context: ToolContext) -> None:
        while not context.stopping:
            context.update(".")

    agent, _ = scripted(call("flood"), tools=[flood])
    when(agent, "tool_execution_update", lambda event: sum(range(2000)), once=False)
    when(agent, "tool_execution_update", lambda _: asyncio.get_running_loop().call_soon(agent.stop))
    assert in_thread(lambda: agent.run_sync("Go")).reason == "stopped"


def test_one_provider_serves_agents_on_several_loops_at_once():
    provider = ScriptedProvider(default=lambda request: request.messages[-1].text)
    texts = [f"I am agent {number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda text: Agent("m", provider=provider).run_sync(text), texts)
    assert [result.text for result in results] == texts


@pytest.mark.parametrize("store", [FileStore, lambda path: RemoteStore()], ids=["file", "remote"])
@pytest.mark.parametrize("awaited", [True, False])
@pytest.mark.parametrize("waiting", ["agent_start", "message_update", "tool_execution_start"])
def test_a_loop_that_shuts_down_stops_the_run_and_frees_the_session(
    store, awaited, waiting, tmp_path
):
    line = call("hang") if waiting == "tool_execution_start" else ["Half", FOREVER]
    store = store(tmp_path / "chat.jsonl")
    agent, _ = scripted(line, tools=[hang], session=store, policy=Policy(stop_grace=0.01))

    async def main():
        reached = event_of(agent, waiting)
        task = asyncio.create_task(agent.run("Go")) if awaited else agent.steer("Go")
        await reached
        return task

    with monitored(agent) as events:
        in_thread(lambda: [asyncio.run(main())])
    assert ends(events) == ["stopped"]
    assert scripted("Fine", session=store)[0].run_sync("Again").text == "Fine"


def test_a_loop_that_is_closed_under_a_run_is_like_a_crash(tmp_path):
    agent, _ = scripted(call("hang"), "Fine", tools=[hang], session=tmp_path / "chat.jsonl")

    async def main():
        agent.steer("Go")
        await event_of(agent, "tool_execution_start")

    loop = asyncio.new_event_loop()
    loop.run_until_complete(main())
    loop.close()
    events = []
    agent.subscribe(lambda session_id, event: events.append(event))
    assert agent.run_sync("Again").text == "Fine"
    assert "unknown" in only(events, "tool_execution_end")[0].text


INTERRUPTED = """
import asyncio, signal, sys, threading
from rho_fsm import Agent, Policy
from rho_fsm.testing import ScriptedProvider, call, monitored

def stuck() -> None:
    print("stuck", flush=True)
    threading.Event().wait()

def main():
    with monitored(agent) as events:
        try:
            agent.run_sync("Go")
        except KeyboardInterrupt:
            print(events[-1].reason, agent.run_sync("Again").text)

async def cell():
    main()

signal.signal(signal.SIGINT, signal.default_int_handler)
provider = ScriptedProvider([call("stuck"), "Fine"])
agent = Agent("m", provider=provider, tools=[stuck], policy=Policy(stop_grace=0.01))
main() if sys.argv[1] == "script" else asyncio.new_event_loop().run_until_complete(cell())
"""


@pytest.mark.slow
@pytest.mark.parametrize("host", ["script", "notebook"])
def test_ctrl_c_stops_a_sync_run_and_a_stuck_thread_does_not_block_exit(host):
    command = [sys.executable, "-c", INTERRUPTED, host]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as child:
        try:
            assert child.stdout.readline() == "stuck\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=PATIENCE) == ("stopped Fine\n", "")
        finally:
            child.kill()
