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
from rho_fsm.integrations.temporal._server import client_for
from rho_fsm.integrations.temporal._workflow import SessionWorkflow
from rho_fsm.runtime import Agent

_HEARTBEAT = timedelta(seconds=_wire.HEARTBEAT_SECONDS)
_OPTIONS: dict[str, Any] = {
    "max_concurrent_activities": 500,  # Most of them only wait for a model.
    "max_concurrent_workflow_tasks": 40,
    # Tasks are short and many, so with the default of 5 a worker mostly waits for its polls.
    "workflow_task_poller_behavior": PollerBehaviorSimpleMaximum(20),
    "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(10),
    "max_heartbeat_throttle_interval": _HEARTBEAT,
    "default_heartbeat_throttle_interval": _HEARTBEAT,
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
    **worker_options: Any,
) -> AsyncIterator[Worker]:
    """Serve sessions with `agent`'s model, tools, hooks and policy for the length of the block.

    `worker_options` go to Temporal's `Worker`.
    """
    # Imported here because a client needs no database.
    from rho_fsm.integrations.temporal._database import Database, LargePayloads

    if not isinstance(agent, Agent):
        raise ConfigError(f"a worker serves an Agent, not {type(agent).__name__}")
    database = Database(postgres)
    config = (await client_for(temporal)).config()
    converter = config["data_converter"]
    codec = LargePayloads(database, converter.payload_codec)
    config["data_converter"] = dataclasses.replace(converter, payload_codec=codec)
    activities = Activities(agent.adapters, agent.setup, database)
    async with (
        database.opened(),
        Worker(
            Client(**config),
            task_queue=task_queue,
            workflows=[SessionWorkflow],
            activities=activities.all,
            **_OPTIONS | worker_options,
        ) as worker,
    ):
        yield worker
