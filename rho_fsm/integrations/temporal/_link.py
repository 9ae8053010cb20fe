"""A client's connection to a session's workflow. Commands and feed reads survive outages."""

import asyncio
import contextlib
import functools
import json
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar

from temporalio.api.enums.v1 import EventType
from temporalio.client import Client, WorkflowFailureError, WorkflowQueryFailedError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from rho_fsm import errors
from rho_fsm.errors import ConfigError, RefusedError, SessionError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._server import UnavailableError, may_pass
from rho_fsm.integrations.temporal._wire import PIECE_BYTES, Json

T = TypeVar("T")

_RETRY_SECONDS = 0.5
_MAX_POLL_DELAY = 3.0
_HISTORY_ROOM = 40 * 2**20  # Temporal ends a workflow whose history passes 50 MiB.


class Link:
    def __init__(
        self, client: Client, session_id: str, task_queue: str, patience: float, labels: Json
    ) -> None:
        self.name = uuid.uuid4().hex[:16]
        self.patience, self._labels = patience, labels
        self._client, self._session_id, self._task_queue = client, session_id, task_queue
        self._handle = client.get_workflow_handle(_wire.workflow_id(session_id))
        # The id of the first run, which distinguishes this workflow from a later one with its id.
        self._chain: str | None = None
        self._changed = asyncio.Event()
        self._ended = False

    async def open(self) -> Json:
        """Start the workflow unless it is running, and return its status."""

        async def start() -> str:
            await self._client.start_workflow(
                _wire.WORKFLOW,
                {"session": self._session_id},
                id=self._handle.id,
                task_queue=self._task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            )
            return (await self._handle.describe()).task_queue

        try:
            task_queue = await asyncio.wait_for(start(), self.patience)
        except (RPCError, TimeoutError) as error:
            raise self._unreachable(error) from None
        if task_queue != self._task_queue:
            raise ConfigError(
                f"session {self._session_id} is served on the task queue {task_queue!r}, "
                f"not {self._task_queue!r}"
            )
        return await self.ask_for_worker()

    async def ask_for_worker(self) -> Json:
        return await self._from_a_worker(self.status())

    async def view(self, name: str) -> Any:
        text, checksum = b"", b""
        while True:
            arguments = [name, len(text)]
            query = functools.partial(self._handle.query, _wire.VIEW, args=arguments)
            latest, _, piece = (await self._from_a_worker(self._retry(query))).partition(b"\n")
            if text and latest != checksum:  # The value has changed between two pieces.
                text = b""
                continue
            text, checksum = text + piece, latest
            if len(piece) < PIECE_BYTES:
                return json.loads(text)

    async def run_errand(self, request: Json) -> bytes:
        await self.ask_for_worker()
        start = functools.partial(
            self._client.start_workflow,
            _wire.ERRAND,
            {"session": self._session_id, **request},
            id=f"{self._handle.id}-errand-{uuid.uuid4().hex[:16]}",
            task_queue=self._task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            execution_timeout=_wire.ERRAND_TIME,
        )
        errand = await self._retry(start)
        try:
            answer: bytes = await self._retry(errand.result)
        except asyncio.CancelledError:
            with contextlib.suppress(RPCError, TimeoutError):
                await asyncio.wait_for(errand.cancel(), 2)
            raise
        except WorkflowFailureError as failure:
            cause = failure.cause.__cause__ or failure.cause
            if isinstance(cause, ApplicationError):
                raise _error(cause.type or "", cause.message) from None
            raise UnavailableError(f"no worker finished the request: {cause}") from None
        return answer

    async def _from_a_worker(self, answer: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(answer, self.patience)
        except TimeoutError:
            pass
        try:
            await asyncio.wait_for(self._handle.describe(), 2)
        except (RPCError, TimeoutError) as error:
            raise self._unreachable(error) from None
        raise UnavailableError(
            f"no worker answered on the task queue {self._task_queue!r} within "
            f"{self.patience:g} s: start one with `rho-fsm worker`"
        )

    async def status(self) -> Json:
        return (await self._read(None, 0, None))[0]

    async def send(self, serial: int, message: Json) -> None:
        text = _wire.encode(message | {"labels": self._labels} if self._labels else message)
        if len(text) > PIECE_BYTES:
            used = (await self._retry(self._handle.describe)).raw_info.history_size_bytes
            if len(text) * 1.01 > (room := _HISTORY_ROOM - used):
                raise RefusedError(
                    f"the message takes {len(text):,} bytes, and the session's workflow has room "
                    f"for {max(room, 0):,}: give large data to a tool by reference"
                )
        for index, start in enumerate(range(0, len(text), PIECE_BYTES)):
            end = start + PIECE_BYTES
            place = {"client": self.name, "serial": serial, "index": index}
            piece = place | {"text": text[start:end], "more": end < len(text)}
            await self._retry(self._handle.signal, _wire.COMMAND, piece)

    async def records(self, position: int) -> AsyncGenerator[tuple[str, Any], None]:
        """The feed from `position` on, for as long as the workflow lasts."""
        watching = asyncio.create_task(self._watch())
        partial, run_id = bytearray(), None
        try:
            while True:
                self._changed.clear()
                ended, asked_at = self._ended, time.monotonic()
                head, text = await self._read(position, len(partial), run_id)
                took = time.monotonic() - asked_at
                *whole, rest = text.split(b"\n")
                for line in whole:
                    kind, value = json.loads(partial + line)
                    position, partial = position + 1, bytearray()
                    yield kind, value
                partial += rest
                asked, run_id = run_id, head.get("ask")
                if asked or position < head["end"]:
                    continue
                if ended:
                    raise self._gone()
                # Queries compete with the run itself, so wait longer when the worker is slow.
                await asyncio.sleep(min(2 * took, _MAX_POLL_DELAY))
                await self._changed.wait()
        finally:
            watching.cancel()

    async def _watch(self) -> None:
        """Watch the history for changes. Unlike a query, this can long-poll and needs no worker."""
        while not self._ended:
            try:
                async for event in self._handle.fetch_history_events(wait_new_event=True):
                    if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
                        self._changed.set()
                continued = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW
                self._ended = event.event_type != continued
            except RPCError:
                await asyncio.sleep(_RETRY_SECONDS)
            self._changed.set()

    async def _read(
        self, position: int | None, skip: int, run_id: str | None
    ) -> tuple[Json, bytes]:
        handle = self._client.get_workflow_handle(self._handle.id, run_id=run_id)
        page: bytes = await self._retry(lambda: handle.query(_wire.READ, args=[position, skip]))
        line, _, text = page.partition(b"\n")
        head = json.loads(line)
        self._chain = self._chain or head["chain"]
        if head["chain"] != self._chain:
            raise self._gone()
        return head, text

    async def _retry(self, call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        while True:
            try:
                # A query fails while a worker cannot replay, as when its database is down.
                with contextlib.suppress(WorkflowQueryFailedError):
                    return await call(*arguments)
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    raise self._gone() from None
                if not may_pass(error):
                    raise self._unreachable(error) from None
            await asyncio.sleep(_RETRY_SECONDS)

    def _gone(self) -> SessionError:
        return SessionError(
            f"the workflow of session {self._session_id} was ended, or its history has expired. "
            "What it stored is safe: connect again, and resume if a run was under way."
        )

    def _unreachable(self, error: Exception) -> UnavailableError:
        address = self._client.service_client.config.target_host
        why = str(error) or "it does not answer"
        return UnavailableError(f"cannot use the Temporal server at {address}: {why}")


def error_from(data: Json | None) -> errors.RhoError | None:
    return None if data is None else _error(data["type"], data["message"])


def _error(name: str, message: str) -> errors.RhoError:
    kind: type[errors.RhoError] = getattr(errors, name, errors.RhoError)
    return kind(message)
