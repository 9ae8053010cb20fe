"""A worker: it runs the workflows and activities of any number of sessions, for one agent."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from rho_fsm.errors import ConfigError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._activities import Activities
from rho_fsm.integrations.temporal._errands import ErrandWorkflow
from rho_fsm.integrations.temporal._served import Served
from rho_fsm.integrations.temporal._server import client_for
from rho_fsm.integrations.temporal._wire import Intervals
from rho_fsm.integrations.temporal._workflow import SessionWorkflow
from rho_fsm.runtime import Agent

_DEFAULT_INTERVALS = Intervals()
_OPTIONS: dict[str, Any] = {
    "max_concurrent_activities": 500,  # Most of them only wait for a model.
    "max_concurrent_workflow_tasks": 40,
    # Tasks are short and many, so with the default of 5 a worker mostly waits for its polls.
    "workflow_task_poller_behavior": PollerBehaviorSimpleMaximum(20),
    "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(10),
    # How long a session waits for the worker that has it in memory, which may be gone.
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=5),
    "graceful_shutdown_timeout": timedelta(seconds=20),
}


@contextlib.asynccontextmanager
async def serve(
    agent: Agent[Any],
    temporal: str | Client,
    postgres: str,
    *,
    task_queue: str = _wire.TASK_QUEUE,
    heartbeat_interval: float = _DEFAULT_INTERVALS.heartbeat,
    progress_interval: float = _DEFAULT_INTERVALS.progress,
    lost_after: float | None = None,
    **worker_options: Any,
) -> AsyncIterator[Worker]:
    """Serve sessions with `agent`'s model, tools, hooks and policy for the length of the block.

    The intervals are in seconds. `lost_after` is the silence after which a worker counts as lost:
    by default 15, or three heartbeats if that is longer.

    `worker_options` go to Temporal's `Worker`.
    """
    # Imported here because a client needs no database.
    from rho_fsm.integrations.temporal._database import Database, LargePayloads

    if not isinstance(agent, Agent):
        raise ConfigError(f"a worker serves an Agent, not {type(agent).__name__}")
    intervals = _intervals(heartbeat_interval, progress_interval, lost_after)
    throttle = timedelta(seconds=intervals.heartbeat)
    worker_options.setdefault("max_heartbeat_throttle_interval", throttle)
    database = Database(postgres)
    config = (await client_for(temporal)).config()
    converter = config["data_converter"]
    codec = LargePayloads(database, converter.payload_codec)
    config["data_converter"] = dataclasses.replace(converter, payload_codec=codec)
    activities = Activities(Served(agent.adapters, agent.setup), intervals, database, codec)
    async with (
        database.opened(),
        Worker(
            Client(**config),
            task_queue=task_queue,
            workflows=[SessionWorkflow, ErrandWorkflow],
            activities=activities.all,
            **_OPTIONS | worker_options,
        ) as worker,
    ):
        yield worker


def _intervals(heartbeat: float, progress: float, lost_after: float | None) -> Intervals:
    _check_seconds("the heartbeat interval", heartbeat, 0.01, 600)
    _check_seconds("the progress interval", progress, 0.01, 600)
    if lost_after is None:
        return Intervals(heartbeat, progress, max(_DEFAULT_INTERVALS.lost_after, 3 * heartbeat))
    what = "the silence after which a worker is lost, which must last three heartbeats,"
    _check_seconds(what, lost_after, max(3 * heartbeat, 1), 3600)
    return Intervals(heartbeat, progress, lost_after)


def _check_seconds(what: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, int | float) or not least <= value <= most:
        raise ConfigError(f"{what} takes from {least:g} to {most:g} seconds, not {value!r}")
