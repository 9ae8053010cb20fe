"""Shows a page a run that another request began, in this process or in another.

It reads the session as that grows, which gives whole replies. If the run is in this process, the
reply that is streaming is shown too.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from rho_fsm import events
from rho_fsm.base.threads import in_thread
from rho_fsm.entries import Entry
from rho_fsm.errors import SessionLockedError
from rho_fsm.runtime import Agent
from rho_fsm.web._held_store import HeldStore
from rho_fsm.web._items import Json
from rho_fsm.web._leaving import Audience, before_the_stop, taking_up
from rho_fsm.web._request import ClientRequest
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._threads import last_ending, own_store, thread_log, transcript_for

POLL_SECONDS = 0.2

_log = logging.getLogger("rho_fsm")


class Run(NamedTuple):
    transcript: SessionTranscript
    audience: Audience


# By the ids of the session and of its latest receipt. A host chooses the first, and may use it in
# two databases. The second is random, so only a reader of that session can name a run.
running: dict[tuple[str, str | None], Run] = {}


@contextmanager
def followable(session_id: str, run: Run) -> Iterator[None]:
    """Offer a run to other requests. The caller holds the session's lock."""
    key = session_id, run.transcript.latest_receipt
    if run.transcript.latest_receipt:
        running[key] = run
    try:
        yield
    finally:
        running.pop(key, None)


async def is_under_way(agent: Agent[object]) -> bool:
    """The lock is the only sign of a run that ends with its process."""
    if agent.phase != "idle" or isinstance(agent.store, HeldStore):
        return True
    store = agent.store

    def is_locked() -> bool:
        try:
            store.lock()
        except SessionLockedError:
            return True
        store.unlock()
        return False

    return await in_thread(is_locked)


async def follow(
    agent: Agent[object],
    request: ClientRequest,
    left: "asyncio.Future[None]",
    came: float,
    take_up: Callable[[], Coroutine[None, None, None]],
) -> AsyncGenerator[list[Json], None]:
    """If the run is stopped for want of a page, and this one `came` in time, it calls `take_up`."""
    store, transcript = own_store(agent), transcript_for(agent)
    # A stop is shown only once it is final, since a page cannot take back what it has shown.
    log = before_the_stop(await thread_log(store, request.intent.thread_id))

    def so_far() -> list[Json]:
        transcript.restore(log)
        request.attach_encoder(transcript, None, runs=False)
        start = transcript.translate([events.AgentStart()])
        request.catch_up()
        return start + transcript.encoder.take()

    yield await in_thread(so_far)
    own_run: asyncio.Task[None] | None = None
    goes_on = is_on_its_branch = True
    try:
        while goes_on and is_on_its_branch:
            if run := running.get((store.session_id, transcript.latest_receipt)):
                run.audience.join(left, came)
                transcript.mirror(run.transcript)
            if batch := transcript.encoder.take():
                yield batch
            if (await asyncio.wait([left], timeout=POLL_SECONDS))[0]:
                return
            if own_run and own_run.done():
                ended, own_run = own_run, None
                ended.result()
            goes_on = bool(own_run) or await is_under_way(agent)
            stored = await in_thread(store.load)  # Only now, so that no last entry is missed.
            if not goes_on and taking_up(stored, came):
                own_run, goes_on = asyncio.create_task(take_up()), True
            last, log = log[-1:], before_the_stop(stored) if goes_on else stored
            if log[-1:] != last:
                is_on_its_branch = await in_thread(partial(transcript.restore, log))
        reason = await _ending(agent, transcript, log) if is_on_its_branch else "stopped"
    except Exception:
        _log.exception("the session %s could not be followed", store.session_id)
        reason = "error"
    finally:
        if own_run:
            await own_run
    yield transcript.translate([events.AgentEnd(reason, [])])


async def _ending(
    agent: Agent[object], transcript: SessionTranscript, log: Sequence[Entry]
) -> events.EndReason:
    await agent.load()
    transcript.wait_for(pending := agent.pending)
    transcript.show_interrupted(agent.tools)
    for call in transcript.waiting:
        transcript.encoder.call_waits(call)
    return "paused" if pending else last_ending(log)
