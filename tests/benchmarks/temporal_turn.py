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
from rho_fsm.integrations.temporal._database import Database
from rho_fsm.integrations.temporal._worker import _OPTIONS
from tests.benchmarks.temporal_cost import TURNS, make

ROUNDS = 9


@activity.defn
async def nothing() -> str:
    return "x" * 2000


@workflow.defn(sandboxed=False)
class Bare:
    @workflow.run
    async def run(self, activities: int, local: int) -> None:
        limit = timedelta(minutes=1)
        for _ in range(TURNS):
            for _ in range(activities):
                await workflow.execute_activity(nothing, start_to_close_timeout=limit)
            for _ in range(local):
                await workflow.execute_local_activity(nothing, start_to_close_timeout=limit)


async def main(address, url):
    client, queue = await Client.connect(address), f"turn-{uuid.uuid4().hex[:8]}"
    seconds, actions = collections.defaultdict(list), collections.Counter()

    async def bare(activities, local=0):
        began = time.perf_counter()
        await client.execute_workflow(
            Bare.run, args=[activities, local], id=str(uuid.uuid4()), task_queue=f"{queue}-bare"
        )
        name = f"bare, {activities} activities" + (f" and {local} local" if local else "")
        seconds[name].append(time.perf_counter() - began)

    async def timed_call(database, *arguments, call=Database.call):
        began = time.perf_counter()
        try:
            return await call(database, *arguments)
        finally:
            seconds["rho-fsm, in PostgreSQL"][-1] += time.perf_counter() - began

    async def ours():
        async with connect(client, task_queue=queue) as agent:
            query = WorkflowHandle.query
            seconds["rho-fsm, in PostgreSQL"].append(0)
            with (
                mock.patch.object(Database, "call", timed_call),
                mock.patch.object(WorkflowHandle, "query", autospec=True, side_effect=query) as spy,
            ):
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
            for contender in (bare(2), bare(3), bare(5), bare(2, local=3), ours()):
                await contender

    floor = statistics.median(seconds["bare, 2 activities"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:32} {median / TURNS * 1000:4.0f} ms a turn, {median / floor:.1f} times")
    for name, count in actions.items():
        print(f"{name:32} {count / ROUNDS / TURNS:4.1f} a turn")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
