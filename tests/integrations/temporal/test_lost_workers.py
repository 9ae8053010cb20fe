"""Two worker processes, of which one is killed. The other finishes the run."""

import asyncio
import os
import signal

import pytest

pytest.importorskip("temporalio")

from rho_fsm.testing import assert_valid
from tests.integrations.temporal.refunding import PLACES
from tests.integrations.temporal.rig import doers, in_loop, of_type, record, until

pytestmark = pytest.mark.slow


async def finished(running, events):
    result = await asyncio.wait_for(running, 60)
    assert result.reason == "done"
    assert_valid(events)
    return result


@in_loop
async def test_a_model_call_lost_in_mid_stream_is_retried_by_the_core(site):
    with site.processes(2) as workers:
        async with site.connect() as agent:
            events = record(agent)
            running = asyncio.create_task(agent.run("talk"))
            await until(lambda: of_type(events, "message_update"))
            workers[doers(site, "talk")[0]].kill()
            result = await finished(running, events)
    assert result.text == "A second try."
    assert ["worker was lost" in retry.error for retry in of_type(events, "retry")] == [True]
    assert sorted(doers(site, "talk")) == sorted(workers)


@in_loop
async def test_a_lost_tool_is_interrupted_and_only_an_idempotent_one_runs_again(site):
    with site.processes(1) as doomed:
        async with site.connect() as agent:
            events = record(agent)
            running = asyncio.create_task(agent.run("charge look"))
            await until(lambda: doers(site, "charge") and doers(site, "look"))
            with site.processes(1) as survivor:
                doomed[doers(site, "charge")[0]].kill()
                await finished(running, events)
    ends = {event.name: event for event in of_type(events, "tool_execution_end")}
    assert ends["charge"].is_error and "interrupted" in ends["charge"].text
    assert ends["look"].text == "looked"
    assert (doers(site, "charge"), doers(site, "look")) == ([*doomed], [*doomed, *survivor])


@in_loop
async def test_an_approval_holds_no_worker_and_outlives_the_one_that_asked(site):
    with site.processes(1) as doomed:
        async with site.connect() as agent:
            events = record(agent)
            running = asyncio.create_task(agent.run("deploy", wait_for_approval=True))
            await until(lambda: of_type(events, "tool_approval_request"))
            described = await (await site.handle(agent.session_id)).describe()
            assert not described.raw_description.pending_activities
            with site.processes(1) as survivor:
                doomed[doers(site, "model")[0]].kill()
                agent.approve(of_type(events, "tool_approval_request")[0].id)
                result = await finished(running, events)
    assert result.text == "It said: deployed"
    assert doers(site, "deploy") == [*survivor]


@in_loop
async def test_a_client_outwaits_its_timeout_once_its_run_has_started(site):
    with site.processes(1) as first:
        async with site.connect(timeout=5) as agent:
            events = record(agent)
            running = asyncio.create_task(agent.run("deploy", wait_for_approval=True))
            await until(lambda: of_type(events, "tool_approval_request"))
            [worker] = first.values()
            os.kill(worker.pid, signal.SIGTERM)
            assert await asyncio.to_thread(worker.wait) == 0
            agent.approve(of_type(events, "tool_approval_request")[0].id)
            assert not (await asyncio.wait([running], timeout=6))[0]
            with site.processes(1):
                await finished(running, events)


@in_loop
async def test_a_worker_killed_before_during_or_after_a_refund_never_causes_a_second(site):
    options = {"factory": "tests.integrations.temporal.refunding:make", "flags": ["--lost-after=5"]}

    async def refund(place):
        async with site.connect() as agent:
            events = record(agent)
            await finished(agent.run(place), events)
            refused = [end for end in of_type(events, "tool_execution_end") if end.details]
            return len(doers(site, f"refund-{place}")), len(refused), len(await agent.unresolved())

    with site.processes(1, **options) as doomed:
        running = asyncio.gather(*map(refund, PLACES))
        await until(lambda: all(doers(site, f"hang-{place}") for place in PLACES))
        [worker] = doomed.values()
        worker.send_signal(signal.SIGKILL)
        with site.processes(1, **options):
            outcomes = dict(zip(PLACES, await running, strict=True))
    # Refunds made, calls refused by the rule, and calls of unknown outcome.
    assert outcomes == {
        "check": (1, 2, 0),
        "before": (0, 2, 1),
        "during": (1, 2, 1),
        "after": (1, 2, 0),
    }
