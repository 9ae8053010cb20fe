"""A client's view of a session: it reads the feed, tells subscribers, and sends commands."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any, cast

from rho_fsm import errors
from rho_fsm.answers import PendingCall
from rho_fsm.core import codec, inputs
from rho_fsm.entries import Entry
from rho_fsm.events import Event
from rho_fsm.formats.codec import from_json
from rho_fsm.integrations.temporal._link import Link, error_from
from rho_fsm.integrations.temporal._wire import Json
from rho_fsm.messages import Usage
from rho_fsm.runtime.driving.job import Job
from rho_fsm.runtime.driving.subscribers import Subscribers


class Follower:
    """Follows one session's feed for a client.

    `read` is the position up to which the feed has been read, and `told` is the position up to
    which subscribers have been notified. `latest` is the most recent job in the feed, whichever
    client began it. Once `_failure` is set, no more commands are accepted.
    """

    def __init__(self, link: Link, session_id: str, status: Json, after: int | None) -> None:
        self.link, self.session_id = link, session_id
        self.subscribers = Subscribers()
        self.latest: Job | None = None
        self.jobs: dict[str, Job] = {}  # The jobs that this client began, until they are over.
        start: int = status["end" if status["idle"] and after is None else "job"]
        self.told = start if after is None else after
        # A result needs all of a run's records, even those that subscribers have had.
        self.read = min(self.told, start)

        self._latest_id = ""
        self._sent_jobs: set[str] = set()
        self._serials = itertools.count(1)
        self._outbox: asyncio.Queue[tuple[int, Json, Job | None]] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[None]] = {}
        self._news = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Start reading and sending. This waits for first use, so no subscriber misses an event."""
        if not self._tasks and not self._failure:
            self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._send())]
            for task in self._tasks:
                task.add_done_callback(self._task_ended)

    async def close(self) -> None:
        if self._answers or self.jobs:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._outbox.join(), self.link.patience)
        for answer in self._answers.values():
            answer.cancel()
        self._fail(errors.RefusedError("this client is closed"))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def command(self, command: inputs.Command) -> "asyncio.Future[None]":
        """Queue a command to be sent in order. The future resolves once it is carried out."""
        return self.request({"input": codec.dump(command)})

    def request(self, message: Json) -> "asyncio.Future[None]":
        answer = asyncio.get_running_loop().create_future()
        self._answers[self._post(message)] = answer
        return answer

    async def catch_up(self) -> None:
        """Wait until the commands that this client has given so far are carried out or refused."""
        if unanswered := list(self._answers):
            await self.until(lambda: self._answers.keys().isdisjoint(unanswered))

    async def view(self, name: str) -> Any:
        await self.catch_up()
        while (value := await self.link.view(name)) is None:
            await self.request({"load": True})
        return value

    # As a `JobRunner`

    async def begin(self, command: inputs.Command, job: Job) -> None:
        await self.until(lambda: not any(each.abandoned for each in self.jobs.values()))
        message = {"input": codec.dump(command), "arguments": job.wants_arguments}
        self.jobs[self._post(message, job)] = job

    async def finish(self, job: Job) -> None:
        await self.until(lambda: job.over)
        if job.error:
            raise job.error

    async def complete(self, command: inputs.Command, job: Job) -> None:
        await self.begin(command, job)
        try:
            await self.finish(job)
        except asyncio.CancelledError:
            await self.abandon(job)
            raise

    async def abandon(self, job: Job) -> None:
        self.drop(job)
        with contextlib.suppress(TimeoutError):  # With no worker, the stop waits in the history.
            await asyncio.wait_for(self.until(lambda: job.over), self.link.patience)

    def drop(self, job: Job) -> None:
        job.stop_reading()
        for job_id in [key for key, each in self.jobs.items() if each is job]:
            if job_id in self._sent_jobs:
                self._post({"input": codec.dump(inputs.Stop()), "job": job_id})
            else:
                self._settle(job_id, errors.RefusedError("it was cancelled"))

    async def until(self, condition: Callable[[], object]) -> None:
        self.start()
        while not condition():
            if self._failure:
                raise self._failure
            self._news.clear()
            await self._news.wait()

    async def settle(self) -> None:
        """Wait until the session is idle, and subscribers know of it."""
        while True:
            await self.until(lambda: not self._answers and not self.jobs)
            status = await self.link.status()
            goal = status["end"] + (not status["settled"])
            await self.until(lambda: self.read >= goal)  # noqa: B023 - it is used at once
            await self.until(lambda: self.latest is None or self.latest.over)
            if status["settled"] and not self._answers:
                return

    def _post(self, message: Json, job: Job | None = None) -> str:
        if self._failure:
            raise self._failure
        self.start()
        serial = next(self._serials)
        self._outbox.put_nowait((serial, message, job))
        return f"{self.link.name}:{serial}"

    async def _send(self) -> None:
        while True:
            serial, message, job = await self._outbox.get()
            command_id = f"{self.link.name}:{serial}"
            try:
                if job and not job.over:
                    # Check for a worker first, because a command cannot be withdrawn once sent.
                    await self.link.ask_for_worker()
                    self._sent_jobs |= set() if job.over else {command_id}
                if job is None or command_id in self._sent_jobs:
                    await self.link.send(serial, message)
            except errors.RhoError as error:
                self._settle(command_id, error)
            finally:
                self._outbox.task_done()

    async def _follow(self) -> None:
        async with contextlib.aclosing(self.link.records(self.read)) as records:
            async for kind, value in records:
                self.read += 1
                is_news, self.told = self.read > self.told, max(self.read, self.told)
                if kind == "event":
                    self._see(cast(Event, from_json(value)), is_news)
                else:
                    self._note(kind, value)
                self._news.set()

    def _see(self, event: Event, is_news: bool) -> None:
        if self.latest and not self.latest.over:
            self.latest.see([event])
        if is_news:
            self.subscribers.tell(self.session_id, [event], self._fail)

    def _note(self, kind: str, value: Any) -> None:
        job = self.latest if self.latest and not self.latest.over else None
        if kind == "answer":
            self._settle(value["id"], error_from(value["error"]))
        elif kind == "begin":
            self.latest = self.jobs.get(value["id"]) or Job()
            self._latest_id, self.latest.builder.output_tool = value["id"], value["output_tool"]
        elif job and kind == "entry":
            job.builder.entries.append(cast(Entry, from_json(value)))
        elif job and kind == "blocked" and job.pauses:
            # The pause is sent after any answer that a subscriber has just given. If there was such
            # an answer, the workflow ignores the pause.
            self._post({"input": codec.dump(inputs.Pause()), "blocked_at": value})
        elif job and kind == "end":
            *counts, cost_parts = value["usage"]
            job.builder.usage = Usage(*counts, tuple(cost_parts))  # type: ignore[call-arg]
            if "pending" in value:
                job.builder.pending = codec.load(value["pending"], list[PendingCall])
            job.end(error_from(value["error"]))
            self.jobs.pop(self._latest_id, None)
            self._sent_jobs.discard(self._latest_id)

    def _settle(self, command_id: str, error: BaseException | None) -> None:
        if error and (job := self.jobs.pop(command_id, None)):
            self._sent_jobs.discard(command_id)
            job.end(error)
        if (answer := self._answers.pop(command_id, None)) and not answer.done():
            answer.set_exception(error) if error else answer.set_result(None)
        self._news.set()

    def _task_ended(self, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        self._fail(error or errors.RefusedError("this client is closed"))

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        for command_id in [*self._answers, *self.jobs]:
            self._settle(command_id, self._failure)
        for task in self._tasks:
            task.cancel()
        self._news.set()
