"""`RemoteAgent`: `Agent`'s verbs, for a session that workers run."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Self

from temporalio.client import Client

from rho_fsm._driving.arguments import (
    as_optional_text,
    as_prompt,
    as_resume,
    as_text,
    check_subscriber,
)
from rho_fsm.core import inputs
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.events import Compaction, CompactionSkipped, Event
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._follower import Follower, Job
from rho_fsm.integrations.temporal._link import Link
from rho_fsm.integrations.temporal._server import client_for
from rho_fsm.messages import ImageSource
from rho_fsm.runtime import Result
from rho_fsm.runtime._driver import Subscriber
from rho_fsm.tools import output_tool


@contextlib.asynccontextmanager
async def connect(
    temporal: str | Client,
    session_id: str | uuid.UUID | None = None,
    *,
    task_queue: str = _wire.TASK_QUEUE,
    after: int | None = None,
    output: object = None,
    timeout: float = 30.0,
) -> AsyncIterator["RemoteAgent"]:
    """A client of the session `session_id`, by default a new one. Leaving it stops no run.

    `after` is an earlier client's `position`, from which subscribers are to go on. `output` is the
    type of the workers' typed results. `timeout` is how long a worker may take to answer at first.
    """
    try:
        session = str(uuid.uuid4() if session_id is None else uuid.UUID(str(session_id)))
    except ValueError:
        raise ConfigError(f"a session on Temporal is named by a UUID, not {session_id!r}") from None
    read_output = dict if output is None else output_tool(output)[1]
    link = Link(await client_for(temporal), session, task_queue, timeout)
    status = await link.open()
    if after is not None and not 0 <= after <= status["end"]:
        raise ConfigError(f"after={after} is no position of this workflow, now at {status['end']}")
    follower = Follower(link, session, status, after)
    try:
        yield RemoteAgent(follower, read_output)
    finally:
        await follower.close()


class RemoteAgent:
    """Made by `connect`, and used on its event loop.

    A command such as `steer` is sent whether or not it is awaited, so subscribers can give one.
    Awaiting it waits until it is carried out, and raises `RefusedError` if it cannot be.
    """

    def __init__(self, follower: Follower, read_output: Callable[[dict[str, Any]], Any]) -> None:
        self._follower, self._read_output = follower, read_output

    def __repr__(self) -> str:
        return f"<RemoteAgent {self.session_id}>"

    @property
    def session_id(self) -> str:
        return self._follower.session_id

    @property
    def position(self) -> int:
        """How far subscribers have been told, the event in hand included. For `connect(after=)`."""
        return self._follower.told

    async def run(
        self, text: str, *, images: Iterable[ImageSource] = (), wait_for_approval: bool = False
    ) -> Result[Any]:
        """Run until the session is idle. Raises `RunError` if the run ends in an error."""
        return await self._run(as_prompt(text, images), wait_for_approval)

    async def resume(
        self, approvals: Mapping[str, bool] | None = None, *, wait_for_approval: bool = False
    ) -> Result[Any]:
        """Go on with a session that was paused, stopped or cut short."""
        return await self._run(as_resume(approvals), wait_for_approval)

    def stream(self, text: str, *, images: Iterable[ImageSource] = ()) -> "EventStream":
        """A run as its events, failures among them. It waits at approvals; leaving it stops it."""
        return EventStream(self._follower, as_prompt(text, images))

    async def compact(self, instructions: str | None = None) -> Compaction | CompactionSkipped:
        job = Job()
        await self._complete(inputs.Compact(as_optional_text(instructions, "instructions")), job)
        assert job.compaction is not None
        return job.compaction

    async def wait(self) -> None:
        """Wait until the session is idle."""
        await self._follower.settle()

    async def join(self) -> Result[Any]:
        """Wait until the session is idle, and give the result of its last run, whoever began it."""
        await self.wait()
        job = self._follower.latest
        if job is None or job.tally.end is None:
            raise RefusedError("there is no run to join: this client has seen none")
        return job.tally.result(job.usage, self._read_output)

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Have `subscriber(session_id, event)` called with each event. Returns the way to stop."""
        check_subscriber(subscriber)
        follower, own = self._follower, functools.partial(subscriber)

        def unsubscribe() -> None:
            follower.subscribers = tuple(each for each in follower.subscribers if each is not own)

        follower.subscribers += (own,)
        follower.start()
        return unsubscribe

    def steer(self, text: str) -> Awaitable[None]:
        return self._follower.command(inputs.Steer(as_text(text)))

    def follow_up(self, text: str) -> Awaitable[None]:
        return self._follower.command(inputs.FollowUp(as_text(text)))

    def notify(self, text: str) -> Awaitable[None]:
        return self._follower.command(inputs.Notify(as_text(text)))

    def stop(self, after_turn: bool = False) -> Awaitable[None]:
        return self._follower.command(inputs.Stop(bool(after_turn)))

    def pause(self) -> Awaitable[None]:
        return self._follower.command(inputs.Pause())

    def approve(self, call_id: str) -> Awaitable[None]:
        return self._follower.command(inputs.Approve(call_id))

    def deny(self, call_id: str, reason: str = "") -> Awaitable[None]:
        return self._follower.command(inputs.Deny(call_id, as_text(reason or "", "reason")))

    async def _run(self, command: inputs.Command, wait_for_approval: bool) -> Result[Any]:
        job = Job(pauses=not wait_for_approval)
        await self._complete(command, job)
        return job.tally.result(job.usage, self._read_output)

    async def _complete(self, command: inputs.Command, job: Job) -> None:
        await _begin(self._follower, command, job)
        try:
            await self._follower.until(lambda: job.over)
        except asyncio.CancelledError:
            await _abandon(self._follower, job)
            raise
        if job.error:
            raise job.error


class EventStream:
    """One run's events. The run begins at the first read, and stops if the stream is dropped."""

    def __init__(self, follower: Follower, command: inputs.Command) -> None:
        self._follower, self._job = follower, Job(read=True)
        self._command: inputs.Command | None = command

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        job, command, self._command = self._job, self._command, None
        if command:
            await _begin(self._follower, command, job)
        try:
            await self._follower.until(lambda: job.unread or job.over or job.abandoned)
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if job.unread:
            return job.unread.popleft()
        error, job.error = job.error, None
        raise error or StopAsyncIteration

    async def aclose(self) -> None:
        """Stop the run, if it is still going, and wait for its end."""
        self._command = None
        await _abandon(self._follower, self._job)

    def __del__(self) -> None:
        self._follower.abandon(self._job)


async def _begin(follower: Follower, command: inputs.Command, job: Job) -> None:
    await follower.until(lambda: not any(each.abandoned for each in follower.jobs.values()))
    follower.begin(command, job)


async def _abandon(follower: Follower, job: Job) -> None:
    follower.abandon(job)
    with contextlib.suppress(TimeoutError):  # With no worker, the stop waits in the history.
        ending = follower.until(lambda: job.over or job.id is None)
        await asyncio.wait_for(ending, follower.link.patience)
