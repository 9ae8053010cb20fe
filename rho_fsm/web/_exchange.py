"""Handles one request for one agent, from locking the session to unlocking it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator

from starlette.exceptions import HTTPException

from rho_fsm import events
from rho_fsm.base.threads import in_thread
from rho_fsm.errors import ConfigError, RefusedError, RhoError, SessionLockedError
from rho_fsm.messages import ToolOutput
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.job import EventStream
from rho_fsm.web import _page_tools
from rho_fsm.web._answers import MayAnswer, answers_in
from rho_fsm.web._branching import Plan, may_be_new, plan_for
from rho_fsm.web._context import context_notices
from rho_fsm.web._following import follow, followable
from rho_fsm.web._held_store import HeldStore
from rho_fsm.web._items import Json
from rho_fsm.web._late import late_results
from rho_fsm.web._leaving import stopping_after
from rho_fsm.web._pages import Page, latest_page, tools_of_reply
from rho_fsm.web._request import ClientRequest, Message, PageAnswer, invalid
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._threads import (
    ends_with_an_answer,
    last_ending,
    own_store,
    reload,
    thread_log,
    transcript_for,
)

_log = logging.getLogger("rho_fsm")

BUSY_SECONDS = 2.0  # How long a request waits for a run that was just stopped to wind down.


class _BusyError(Exception):
    """The session has another writer."""


async def exchange(
    agent: Agent[object],
    request: ClientRequest,
    may_answer: MayAnswer | None,
    left: "asyncio.Future[None]",
    stop_on_disconnect: bool,
) -> AsyncGenerator[list[Json], None]:
    """Carry out the request. If a run is under way and it asks for nothing new, follow that run."""
    intent, deadline = request.intent, time.monotonic() + BUSY_SECONDS
    while True:
        own_turn = _carry_out(agent, request, may_answer, left if stop_on_disconnect else None)
        try:
            async with contextlib.aclosing(own_turn):
                async for batch in own_turn:
                    yield batch
            return
        except HTTPException as refusal:
            # A message that was refused stays in the page's history. It must not block an answer.
            if not (intent.message and intent.continues and refusal.status_code in (413, 422)):
                raise
            intent.message = None
            continue
        except _BusyError:
            pass
        log = await thread_log(own_store(agent), intent.thread_id)
        if not (intent.has_approvals or intent.has_results or may_be_new(intent, log)):
            break
        if time.monotonic() > deadline:
            raise HTTPException(409, "This thread has a run under way.")
        await asyncio.sleep(0.1)
    async for batch in follow(agent, request, left):
        yield batch


async def _carry_out(
    agent: Agent[object],
    request: ClientRequest,
    may_answer: MayAnswer | None,
    left: "asyncio.Future[None] | None",
) -> AsyncGenerator[list[Json], None]:
    """Yield the response's events in batches. `HTTPException` is raised only before the first.

    The last batch comes after the session is unlocked, since a client may post again on seeing it.
    Once `left` is resolved, the run is stopped as soon as that is safe.
    """
    transcript, reason = transcript_for(agent), None
    started = False
    try:
        async with contextlib.AsyncExitStack() as stack:
            held = _borrow(agent, stack)
            if left is not None:
                stack.enter_context(stopping_after(left, agent))
            stream = await _begin(agent, held, request, transcript, may_answer)
            if held.is_held:
                stack.enter_context(followable(held.session_id, transcript))
            async for event in await stack.enter_async_context(contextlib.aclosing(stream)):
                if isinstance(event, events.Error):
                    _log.error("a run of session %s failed: %s", agent.session_id, event.message)
                if isinstance(event, events.AgentEnd):
                    reason = event.reason
                    continue
                batch = transcript.translate([event])
                if isinstance(event, events.AgentStart):
                    started = True
                    await in_thread(request.catch_up)
                    batch += transcript.encoder.take()
                if batch:
                    yield batch
    except Exception:
        if not started:
            raise
        _log.exception("a run of session %s failed", agent.session_id)
        reason = "error"
    yield transcript.translate([events.AgentEnd(reason or "error", [])])


def _borrow(agent: Agent[object], stack: contextlib.AsyncExitStack) -> HeldStore:
    """Take over the agent until `stack` closes, then restore it, since the caller may reuse it."""
    held = HeldStore(agent.store)
    try:
        stack.enter_context(agent.hosted(held))
    except RefusedError:
        raise _BusyError from None
    own_tools = agent.tools

    async def restore_tools() -> None:
        names = {tool.name for tool in own_tools}
        if any(tool.external and tool.name not in names for tool in agent.tools):
            agent.set_tools(t for t in agent.tools if t.name in names or not t.external)
            await agent.wait()

    stack.push_async_callback(in_thread, held.release)
    stack.push_async_callback(restore_tools)
    stack.push_async_callback(agent.aclose)
    return held


async def _begin(
    agent: Agent[object],
    held: HeldStore,
    request: ClientRequest,
    transcript: SessionTranscript,
    may_answer: MayAnswer | None,
) -> AsyncGenerator[events.Event, None]:
    """Decide what the request means, and return the events that answer it."""
    intent = request.intent
    log = await thread_log(held, intent.thread_id)
    # Otherwise the request can change nothing, and no run is under way.
    if intent.message or intent.has_results or not ends_with_an_answer(log):
        try:
            await in_thread(held.hold)
        except SessionLockedError:
            raise _BusyError from None
        log = await thread_log(held, intent.thread_id)
    await reload(agent)
    plan = await plan_for(intent, log, agent)
    if plan.entries:
        held.staged, log = [*plan.entries], [*log, *plan.entries]
        await reload(agent)
    await in_thread(lambda: transcript.restore(log))
    transcript.wait_for(pending := agent.pending)
    queued = transcript.queued
    transcript.prompt_ids += [plan.prompt.id] if plan.prompt else []
    page_tools = _page_tools.not_the_servers(agent, tools_of_reply(log))
    waiting = {call.call_id: call for call in transcript.waiting}
    answers = await answers_in(request, agent, waiting, may_answer, page_tools, bool(plan.prompt))
    asks_for_more = bool(plan.entries or answers)
    late = {}
    if held.is_held:
        late = await late_results(agent, log, transcript, request, may_answer, asks_for_more)
    # After a crash or a deadline, calls may be open without being pending. This run finishes them.
    cut_short = (
        bool(intent.message or intent.has_approvals) and transcript.has_open_calls and not pending
    )
    runs = bool(asks_for_more or late or cut_short)
    await in_thread(lambda: request.attach_encoder(transcript, queued, plan.prompt, runs))
    if not runs:
        return _empty_run("paused" if pending else last_ending(log))
    check = agent.adapters.check_input
    notices = await context_notices(intent.context, log, check, bool(plan.prompt))
    offered = await _page_tools.offer(agent, intent.tools, page_tools, pending)
    held.staged += notices
    if (page := Page(held.session_id, intent.thread_id, offered)) != latest_page(log):
        held.staged.append(page.record((notices or log)[-1].id))
    if held.staged != (plan.entries or []):
        await reload(agent)
    return _run(agent, held, plan, answers, late)


async def _run(
    agent: Agent[object],
    held: HeldStore,
    plan: Plan,
    answers: dict[str, PageAnswer],
    late: dict[str, ToolOutput],
) -> AsyncGenerator[events.Event, None]:
    held.defers = True
    if plan.prompt:  # The model is to know of these before it reads the message.
        for call_id, output in late.items():
            agent.give_result(call_id, output)
            await agent.wait()
    else:
        answers = {**answers, **late}
    if plan.prompt and answers:  # The message waits in the session until the answers are in.
        async with contextlib.aclosing(_prompted(agent, plan.prompt, queue=True)) as queueing:
            async for _ in queueing:
                pass
    held.defers = False
    prompt = None if answers else plan.prompt
    stream = _prompted(agent, prompt, queue=False) if prompt else _resumed(agent, answers)
    async with contextlib.aclosing(stream):
        async for event in stream:
            yield event


async def _prompted(
    agent: Agent[object], message: Message, queue: bool
) -> AsyncGenerator[events.Event, None]:
    if not (message.text.strip() or message.files):
        raise invalid("the message is empty")
    try:
        stream: EventStream[object] = agent.stream(
            message.text,
            files=message.files,
            wait_for_approval=False,
            on_pending="queue" if queue else None,
        )
    except ConfigError as error:
        raise invalid(str(error)) from None
    async with contextlib.aclosing(stream):
        try:
            first = await anext(stream, None)
        except (HTTPException, RhoError):
            raise
        except Exception:
            if agent.adapters.check_input is None:
                raise
            _log.info("check_input refused a message", exc_info=True)
            raise invalid("The message was refused.") from None
        if first:
            yield first
        async for event in stream:
            yield event


async def _resumed(
    agent: Agent[object], answers: dict[str, PageAnswer]
) -> AsyncGenerator[events.Event, None]:
    try:
        async with contextlib.aclosing(agent.stream_resume(answers)) as stream:
            async for event in stream:
                yield event
    except (RefusedError, ConfigError) as error:  # Such as edited arguments that are invalid.
        raise invalid(str(error)) from None


async def _empty_run(reason: events.EndReason) -> AsyncGenerator[events.Event, None]:
    yield events.AgentStart()
    yield events.AgentEnd(reason, [])
