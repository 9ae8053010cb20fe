"""A turn on Temporal, beside bare workflows whose activities do nothing, and what a turn is billed.

    python -m tests.benchmarks.temporal_turn HOST:PORT POSTGRES_URL

All of them run on one worker process, in turns, so that they meet the same load.
"""

import asyncio
import collections
import statistics
import sys
import time
import uuid
from datetime import timedelta
from unittest import mock

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowHandle
from temporalio.worker import Worker

from rho_fsm.integrations.temporal import connect, serve
from rho_fsm.integrations.temporal._worker import _OPTIONS
from tests.benchmarks.temporal_cost import TURNS, make

ROUNDS = 5


@activity.defn
async def nothing() -> str:
    return "x" * 2000


@workflow.defn(sandboxed=False)
class Bare:
    @workflow.run
    async def run(self, count: int) -> None:
        for _ in range(count):
            await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(minutes=1))


async def main(address, url):
    client, queue = await Client.connect(address), f"turn-{uuid.uuid4().hex[:8]}"
    seconds, actions = collections.defaultdict(list), collections.Counter()

    async def bare(activities):
        began = time.perf_counter()
        await client.execute_workflow(
            Bare.run, activities * TURNS, id=str(uuid.uuid4()), task_queue=f"{queue}-bare"
        )
        seconds[f"bare, {activities} activities"].append(time.perf_counter() - began)

    async def ours():
        async with connect(client, task_queue=queue) as agent:
            query = WorkflowHandle.query
            with mock.patch.object(
                WorkflowHandle, "query", autospec=True, side_effect=query
            ) as spy:
                began = time.perf_counter()
                result = await agent.run(str(TURNS))
                seconds["rho-fsm"].append(time.perf_counter() - began)
        assert len(result.entries) == 1 + 3 * TURNS
        actions["query"] += spy.call_count
        async for event in client.get_workflow_handle(
            f"rho-fsm-{agent.session_id}"
        ).fetch_history_events():
            if name := event.activity_task_scheduled_event_attributes.activity_type.name:
                actions[name] += 1
            actions["signal"] += event.HasField("workflow_execution_signaled_event_attributes")
            actions["timer"] += event.HasField("timer_started_event_attributes")

    async with (
        serve(make(), client, url, task_queue=queue),
        Worker(
            client, task_queue=f"{queue}-bare", workflows=[Bare], activities=[nothing], **_OPTIONS
        ),
    ):
        for _ in range(ROUNDS):
            for contender in (bare(2), bare(4), bare(6), ours()):
                await contender

    floor = statistics.median(seconds["bare, 2 activities"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:20} {median / TURNS * 1000:4.0f} ms a turn, {median / floor:.1f} times")
    for name, count in actions.items():
        print(f"{name:20} {count / ROUNDS / TURNS:4.1f} a turn")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
