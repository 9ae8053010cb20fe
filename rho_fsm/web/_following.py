"""Shows a page a run that another request began, in this process or in another.

It reads the session as that grows, which gives whole replies. If the run is in this process, the
reply that is streaming is shown too. A follower writes nothing, and its leaving stops nothing.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rho_fsm import events
from rho_fsm.base.threads import in_thread
from rho_fsm.entries import Entry
from rho_fsm.errors import SessionError, SessionLockedError
from rho_fsm.runtime import Agent
from rho_fsm.web._held_store import HeldStore
from rho_fsm.web._items import Json
from rho_fsm.web._request import ClientRequest
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._threads import last_ending, own_store, thread_log, transcript_for
from rho_fsm.web._transcript import Transcript

POLL_SECONDS = 0.2

_log = logging.getLogger("rho_fsm")
# By the ids of the session and of its latest receipt. A host chooses the first, and may use it in
# two databases. The second is random, so only a reader of that session can name a run.
_running: dict[tuple[str, str | None], Transcript] = {}


@contextmanager
def followable(session_id: str, transcript: SessionTranscript) -> Iterator[None]:
    """Offer a run's transcript to followers. The caller holds the session's lock."""
    key = session_id, transcript.latest_receipt
    if transcript.latest_receipt:
        _running[key] = transcript
    try:
        yield
    finally:
        _running.pop(key, None)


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
    agent: Agent[object], request: ClientRequest, left: "asyncio.Future[None]"
) -> AsyncGenerator[list[Json], None]:
    store, thread_id = own_store(agent), request.intent.thread_id
    log, transcript = await thread_log(store, thread_id), transcript_for(agent)

    def so_far() -> list[Json]:
        transcript.restore(log)
        request.attach_encoder(transcript, transcript.queued, None, runs=False)
        start = transcript.translate([events.AgentStart()])
        request.catch_up()
        return start + transcript.encoder.take()

    yield await in_thread(so_far)
    try:
        async for batch in _news(agent, transcript, log, left):
            yield batch
    except SessionError:
        _log.exception("the session %s could not be followed", store.session_id)
        yield transcript.translate([events.AgentEnd("error", [])])


async def _news(
    agent: Agent[object],
    transcript: SessionTranscript,
    log: Sequence[Entry],
    left: "asyncio.Future[None]",
) -> AsyncGenerator[list[Json], None]:
    store, goes_on, is_on_its_branch = own_store(agent), True, True
    while goes_on and is_on_its_branch:
        if running := _running.get((store.session_id, transcript.latest_receipt)):
            transcript.mirror(running)
        if batch := transcript.encoder.take():
            yield batch
        if (await asyncio.wait([left], timeout=POLL_SECONDS))[0]:
            return
        goes_on = await is_under_way(agent)  # Before reading, so that no last entry is missed.
        count, log = len(log), await in_thread(store.load)
        is_on_its_branch = len(log) == count or await in_thread(partial(transcript.restore, log))
    reason: events.EndReason = "stopped"
    if is_on_its_branch:
        await agent.load()
        transcript.wait_for(pending := agent.pending)
        for call in transcript.waiting:
            transcript.encoder.call_waits(call)
        reason = "paused" if pending else last_ending(log)
    yield transcript.translate([events.AgentEnd(reason, [])])
