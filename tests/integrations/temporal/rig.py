"""What the Temporal tests share: a pair of servers, and ways to look at a session."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

from temporalio.client import Client

from rho_fsm import Agent
from rho_fsm.integrations.temporal import connect, serve
from rho_fsm.sessions.postgres import PostgresStore
from rho_fsm.testing import ScriptedProvider
from tests.support.temporal import worker_processes


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


def scripted(*script, default=None, **settings):
    return Agent("scripted", provider=ScriptedProvider(script, default=default), **settings)


def record(agent):
    events = []
    agent.subscribe(lambda _, event: events.append(event))
    return events


def of_type(events, kind):
    return [event for event in events if event.type == kind]


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.01)


def doers(site, deed):
    """The processes that have done `deed`, once for each time."""
    path = site.folder / deed
    return [int(line) for line in path.read_text().split()] if path.exists() else []


@dataclass
class Site:
    address: str
    url: str
    queue: str
    folder: Path

    def serve(self, agent, **options):
        return serve(agent, self.address, self.url, task_queue=self.queue, **options)

    def connect(self, session_id=None, **options):
        return connect(self.address, session_id, task_queue=self.queue, **options)

    @contextlib.asynccontextmanager
    async def remote(self, agent, **options):
        """A client of `agent`, which this process serves."""
        async with self.serve(agent), self.connect(**options) as client:
            yield client

    def processes(self, count, factory="tests.integrations.temporal.served:make", **options):
        return worker_processes(
            count, factory, self.address, self.url, self.queue, self.folder, **options
        )

    def stored(self, session_id):
        return list(PostgresStore(self.url, session_id).load())

    async def handle(self, session_id):
        return (await Client.connect(self.address)).get_workflow_handle(f"rho-fsm-{session_id}")

    async def histories(self, session_id):
        """Of each run of the session's workflow, the first one first."""
        client, histories, run_id = await Client.connect(self.address), [], None
        while run_id != "":
            handle = client.get_workflow_handle(f"rho-fsm-{session_id}", run_id=run_id)
            histories.insert(0, await handle.fetch_history())
            started = histories[0].events[0].workflow_execution_started_event_attributes
            run_id = started.continued_execution_run_id
        return histories


def as_bytes(history):
    return b"".join(event.SerializeToString() for event in history.events)
