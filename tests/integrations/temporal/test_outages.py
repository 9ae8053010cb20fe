"""Temporal or PostgreSQL fails, a workflow is reset, or a tool floods its worker."""

import asyncio
import os
import subprocess
import threading

import pytest

pytest.importorskip("temporalio")

from rho_fsm import Agent, Policy, ToolContext, tool
from rho_fsm.testing import ScriptedProvider, assert_valid, call
from tests.integrations.temporal.rig import as_bytes, in_loop, of_type, record, scripted, until
from tests.support.postgres import running_postgres, sql
from tests.support.temporal import gate_before

pytestmark = pytest.mark.slow
MIB = 2**20


@in_loop
async def test_a_reset_while_a_tool_runs_does_not_run_it_again(site):
    runs = []

    async def charge(context: ToolContext) -> str:
        """Charge."""
        runs.append("charged")
        await until(lambda: context.stopping or len(runs) > 1)
        return "charged"

    served = scripted(call("charge"), lambda request: request.messages[-1].text, tools=[charge])
    async with site.serve(served, lost_after=5):
        async with site.connect() as agent:
            await agent.steer("Charge")
            await until(lambda: runs)
        command = ["temporal", "workflow", "reset", "--type=LastWorkflowTask", "--reason=a test"]
        command += [f"--address={site.address}", f"--workflow-id=rho-fsm-{agent.session_id}"]
        await asyncio.to_thread(subprocess.run, command, check=True)
        async with site.connect(agent.session_id, after=0) as again:
            result = await asyncio.wait_for(again.join(), 30)
    assert runs == ["charged"] and "outcome is unknown" in result.text


@in_loop
async def test_a_large_result_is_kept_while_postgres_is_away(site):
    text, runs, away = os.urandom(100_000).hex(), [], asyncio.Event()

    async def export() -> str:
        """Export."""
        runs.append("exported")
        await away.wait()
        return text

    served = scripted(call("export"), "Done.", tools=[export], policy=Policy(max_tool_output=MIB))
    with running_postgres() as postgres:
        site.url = postgres.url
        async with site.remote(served) as agent:
            events = record(agent)
            running = asyncio.create_task(agent.run("Export"))
            await until(lambda: runs)
            await asyncio.to_thread(postgres.stop)
            away.set()
            await asyncio.sleep(11)  # The worker waits 5 s for a connection, and does so twice.
            await asyncio.to_thread(postgres.start)
            assert (await running).text == "Done."
    assert [end.text for end in of_type(events, "tool_execution_end")] == [text]
    assert runs == ["exported"]


@in_loop
async def test_exclusive_calls_do_not_overlap_when_the_server_has_been_away(site):
    log, go_on = [], threading.Event()

    @tool(exclusive=True)
    def migrate(step: int) -> str:
        """In a thread, which nothing can cancel."""
        log.append(f"begin {step}")
        go_on.wait(60 if step == 1 else 0)
        log.append(f"end {step}")
        return "migrated"

    batch = [call("migrate", step=1), call("migrate", step=2)]
    served = scripted(batch, "Done.", tools=[migrate], policy=Policy(stop_grace=0.1))
    async with gate_before(site.address) as (address, is_open):
        site.address = address
        async with site.serve(served, lost_after=3), site.connect() as agent:
            events = record(agent)
            running = asyncio.create_task(agent.run("Migrate"))
            await until(lambda: log)
            is_open.clear()
            await asyncio.sleep(5)
            is_open.set()
            await asyncio.sleep(7)  # Longer than a lease, which therefore has to be renewed.
            go_on.set()
            await running
    assert_valid(events)
    assert log == ["begin 1", "end 1", "begin 2", "end 2"]
    # The server did give up on the first call, which is what let the second begin too soon.
    assert "outcome is unknown" in of_type(events, "tool_execution_end")[0].text


@in_loop
async def test_100_mb_of_progress_and_of_result_are_bounded_before_they_are_stored(site):
    async def dump(context: ToolContext) -> str:
        """Print 100 MB, as `bash` would."""
        for _ in range(2_000):
            context.update(os.urandom(25_000).hex())
            await context.caught_up()
        return "x" * 100_000_000

    def stored_bytes():
        return sql(site.url, "SELECT coalesce(sum(length(payload)), 0) FROM rho_fsm_payloads")[0][0]

    async with site.remote(scripted(call("dump"), "Done.", tools=[dump])) as agent:
        before, events = stored_bytes(), record(agent)
        assert (await agent.run("Dump")).text == "Done."
    *updates, last = [event.partial for event in of_type(events, "tool_execution_update")]
    assert 7 * MIB < sum(map(len, updates)) <= 8 * MIB and "not sent" in last
    assert "cut from 100000000 characters" in of_type(events, "tool_execution_end")[0].text
    in_history = sum(len(as_bytes(each)) for each in await site.histories(agent.session_id))
    assert stored_bytes() - before + in_history < 20 * MIB


@in_loop
async def test_a_sub_agents_call_does_not_wait_for_the_next_batch_of_progress(site):
    def look() -> str:
        return "Seen."

    child = Agent("m", provider=ScriptedProvider([call("look"), "Looked."]), tools=[look])
    model = ScriptedProvider([call("ask", task="Look."), "Done."])
    served = Agent("m", provider=model, tools=[child.as_tool("ask", "Ask.")])
    async with site.serve(served, progress_interval=600), site.connect() as agent:
        assert (await agent.run("Go.")).text == "Done."
    assert model.requests[-1].messages[-1].text == "Looked."


@in_loop
async def test_longer_intervals_mean_fewer_heartbeats_and_signals(site, monkeypatch):
    beats = []
    monkeypatch.setattr("temporalio.activity.heartbeat", lambda: beats.append("beat"))
    served = scripted(["word ", 0.1] * 15)
    serving = site.serve(served, heartbeat_interval=60, progress_interval=60)
    async with serving, site.connect() as agent:
        events = record(agent)
        await agent.run("Talk")
    [history] = await site.histories(agent.session_id)
    signals = [e.workflow_execution_signaled_event_attributes.signal_name for e in history.events]
    scheduled = [e.activity_task_scheduled_event_attributes for e in history.events]
    assert "progress" not in signals and len(of_type(events, "message_update")) == 30
    assert not beats and max(each.heartbeat_timeout.seconds for each in scheduled) == 180
