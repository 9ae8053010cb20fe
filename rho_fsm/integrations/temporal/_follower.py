"""A client's view of a session: it reads the feed, tells subscribers, and sends commands."""

import asyncio
import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from rho_fsm import errors
from rho_fsm._driving.result import ResultBuilder
from rho_fsm.codec import from_json
from rho_fsm.core import codec, inputs
from rho_fsm.entries import Entry
from rho_fsm.events import Compaction, CompactionSkipped, Event
from rho_fsm.integrations.temporal._link import Link
from rho_fsm.integrations.temporal._wire import Json
from rho_fsm.messages import NO_USAGE, Usage
from rho_fsm.runtime._driver import Subscriber

_log = logging.getLogger("rho_fsm")


class Job:
    """A run or a compaction, whoever began it."""

    def __init__(self, *, pauses: bool = False, read: bool = False) -> None:
        self.id: str | None = None  # Of the command that began it.
        self.pauses = pauses  # At an approval that no subscriber answered on the spot.
        self.unread: deque[Event] | None = deque() if read else None
        self.tally, self.usage = ResultBuilder(), NO_USAGE
        self.compaction: Compaction | CompactionSkipped | None = None
        self.error: BaseException | None = None
        self.sent = self.over = self.abandoned = False

    def see(self, event: Event) -> None:
        self.tally.see(event)
        if self.compaction is None and isinstance(event, Compaction | CompactionSkipped):
            self.compaction = event
        if self.unread is not None:
            self.unread.append(event)

    def end(self, error: BaseException | None) -> None:
        self.over, self.error = True, error


class Follower:
    def __init__(self, link: Link, session_id: str, status: Json, after: int | None) -> None:
        self.link, self.session_id = link, session_id
        self.subscribers: tuple[Subscriber, ...] = ()
        self.latest: Job | None = None
        self.jobs: dict[str, Job] = {}  # Our own, until they are over.
        start: int = status["end" if status["idle"] and after is None else "job"]
        self.told = start if after is None else after
        # A result needs all of a run's records, even those that subscribers have had.
        self.read = min(self.told, start)

        self._serials = itertools.count(1)
        self._outbox: asyncio.Queue[tuple[int, Json, Job | None]] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[None]] = {}
        self._news = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Not done before the first use, so that a subscriber can be there for the first event."""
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
        """Commands go in the order given. The future ends when this one is carried out."""
        answer = asyncio.get_running_loop().create_future()
        self._answers[self._post(command, {})] = answer
        return answer

    def begin(self, command: inputs.Command, job: Job) -> None:
        job.id = self._post(command, {}, job)
        self.jobs[job.id] = job

    def abandon(self, job: Job) -> None:
        job.abandoned, job.unread = True, None
        if job.id and not job.over:
            if job.sent:
                self._post(inputs.Stop(), {"job": job.id})
            else:
                self._settle(job.id, errors.RefusedError("it was cancelled"))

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

    def _post(self, command: inputs.Command, meant_for: Json, job: Job | None = None) -> str:
        if self._failure:
            raise self._failure
        self.start()
        serial = next(self._serials)
        self._outbox.put_nowait((serial, {"input": codec.dump(command), **meant_for}, job))
        return f"{self.link.name}:{serial}"

    async def _send(self) -> None:
        while True:
            serial, letter, job = await self._outbox.get()
            try:
                if job and not job.over:
                    await self.link.ask_for_worker()  # Once it is sent, there is no giving up.
                    job.sent = not job.over
                if job is None or job.sent:
                    await self.link.send(serial, letter)
            except errors.RhoError as error:
                self._settle(f"{self.link.name}:{serial}", error)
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
            self.latest.see(event)
        for subscriber in self.subscribers if is_news else ():
            try:
                subscriber(self.session_id, event)
            except Exception:
                _log.exception("a subscriber failed; the run goes on")

    def _note(self, kind: str, value: Any) -> None:
        job = self.latest if self.latest and not self.latest.over else None
        if kind == "answer":
            self._settle(value["id"], _error(value["error"]))
        elif kind == "begin":
            self.latest = self.jobs.get(value["id"]) or Job()
            self.latest.id, self.latest.tally = value["id"], ResultBuilder(value["output_tool"])
        elif job and kind == "entry":
            job.tally.entries.append(cast(Entry, from_json(value)))
        elif job and kind == "blocked" and job.pauses:
            # It follows any answer that a subscriber has just given, which makes it void.
            self._post(inputs.Pause(), {"blocked_at": value})
        elif job and kind == "end":
            *counts, cost_parts = value["usage"]
            job.usage = Usage(*counts, tuple(cost_parts))  # type: ignore[call-arg]
            job.end(_error(value["error"]))
            self.jobs.pop(job.id or "", None)

    def _settle(self, command_id: str, error: BaseException | None) -> None:
        if error and (job := self.jobs.pop(command_id, None)):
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


def _error(data: Json | None) -> errors.RhoError | None:
    if data is None:
        return None
    kind: type[errors.RhoError] = getattr(errors, data["type"], errors.RhoError)
    return kind(data["message"])
