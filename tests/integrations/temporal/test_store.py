"""Activities that are repeated, refused, lost and slow."""

import asyncio
import threading

import pytest

pytest.importorskip("temporalio")

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from rho_fsm import RunError, tool
from rho_fsm.errors import SessionError, SessionLockedError
from rho_fsm.sessions.postgres import PostgresStore
from rho_fsm.testing import assert_valid, call
from tests.integrations.temporal.rig import in_loop, of_type, record, scripted, until

pytestmark = pytest.mark.slow


@tool(needs_approval=True)
def deploy() -> str:
    """Deploy."""
    return "deployed"


@in_loop
async def test_an_append_whose_answer_was_lost_is_not_made_twice(site, monkeypatch):
    append, made = PostgresStore.append, []

    def lands_but_fails(store, entries):
        append(store, entries)
        made.extend(entries)
        raise SessionError("the connection was lost")

    monkeypatch.setattr(PostgresStore, "append", lands_but_fails)
    async with site.remote(scripted(call("nonesuch", n=1.5), "Done.")) as agent:
        result = await agent.run("Hello")
    assert result.reason == "done"
    assert result.entries == made == site.stored(agent.session_id)


@in_loop
async def test_a_tool_whose_task_was_lost_before_it_began_still_runs_once(site):
    ran = []

    def charge() -> None:
        """Charge."""
        ran.append(activity.info().attempt)

    class LoseFirstAttempts(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            info = activity.info()
            if info.activity_type.endswith("run_tool") and info.attempt == 1:
                raise ConnectionError("lost on the way")
            return await super().execute_activity(input)

    class Lossy(Interceptor):
        def intercept_activity(self, next):
            return LoseFirstAttempts(next)

    served = scripted(call("charge"), "Done.", tools=[charge])
    async with site.serve(served, interceptors=[Lossy()]), site.connect() as agent:
        result = await agent.run("Charge")
    assert ran == [2] and "interrupted" not in str(result.entries)


@in_loop
async def test_commands_that_come_during_a_write_are_carried_out_after_it(site, monkeypatch):
    append, writing, go_on = PostgresStore.append, threading.Event(), threading.Event()

    def slowly(store, entries):
        writing.set()
        go_on.wait(60)
        append(store, entries)

    monkeypatch.setattr(PostgresStore, "append", slowly)
    async with site.remote(scripted(default="Never said.")) as agent:
        running = asyncio.create_task(agent.run("Hello"))
        await until(writing.is_set)
        answers = [agent.steer("one"), agent.follow_up("two"), agent.stop()]
        handle, signals = await site.handle(agent.session_id), 0
        while signals < 4:
            events = (await handle.fetch_history()).events
            signals = sum(
                e.HasField("workflow_execution_signaled_event_attributes") for e in events
            )
        go_on.set()
        result, *_ = await asyncio.gather(running, *answers)
    assert (result.reason, result.unsent, result.text) == ("stopped", ["one", "two"], "")


@in_loop
async def test_another_writer_fails_the_run_and_the_next_run_sees_its_entries(site):
    served = scripted(call("deploy"), lambda request: request.messages[-2].text, tools=[deploy])
    async with site.remote(served) as agent:
        events = record(agent)
        running = asyncio.create_task(agent.run("Deploy", wait_for_approval=True))
        await until(lambda: of_type(events, "tool_approval_request"))
        async with scripted("Local.", session=PostgresStore(site.url, agent.session_id)) as local:
            await local.run("Never mind")
        agent.approve(of_type(events, "tool_approval_request")[0].id)
        with pytest.raises(RunError, match="another writer added"):
            await running
        assert (await agent.run("What did you say?")).text == "Local."
    assert_valid(events)
    assert "deployed" not in str(events)


@in_loop
async def test_a_locked_session_refuses_a_run_and_changes_nothing(site):
    async with site.remote(scripted("Hi.")) as agent:
        holder = PostgresStore(site.url, agent.session_id)
        holder.lock()
        with pytest.raises(SessionLockedError, match="another writer"):
            await agent.run("Hello")
        holder.unlock()
        assert (await agent.run("Hello")).entries == site.stored(agent.session_id)
