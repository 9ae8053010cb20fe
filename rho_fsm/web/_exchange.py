"""Handles one request for one agent, from locking the session to unlocking it."""

import asyncio
import contextlib
import copy
import logging
import math
import time
from collections.abc import AsyncGenerator, Sequence

from attrs import define, field
from starlette.exceptions import HTTPException

from rho_fsm import events
from rho_fsm.base.threads import in_thread
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError, RefusedError, RhoError, SessionLockedError
from rho_fsm.messages import ToolOutput
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.job import EventStream
from rho_fsm.web import _leaving, _page_tools
from rho_fsm.web._answers import MayAnswer, answers_in
from rho_fsm.web._branching import Plan, may_be_new, plan_for
from rho_fsm.web._context import context_notices
from rho_fsm.web._following import Run, follow, followable, running
from rho_fsm.web._held_store import HeldStore
from rho_fsm.web._items import Json
from rho_fsm.web._late import late_results
from rho_fsm.web._leaving import Audience, taking_up
from rho_fsm.web._pages import Page, latest_page, tools_of_reply
from rho_fsm.web._receipts import latest_receipt, message_ids
from rho_fsm.web._refusals import Refusals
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


@define
class Exchange:
    agent: Agent[object]
    request: ClientRequest
    may_answer: MayAnswer | None
    left: "asyncio.Future[None]"
    stop_on_disconnect: bool
    # When the page came to load the thread. Never, if it asks for more: a client may repeat a
    # request by itself, which must not undo a stop.
    _came: float = field(init=False, default=math.inf)
    _left_out: HTTPException | None = field(init=False, default=None)  # Its message's refusal.

    async def batches(self) -> AsyncGenerator[list[Json], None]:
        """Carry out the request. If it asks for nothing new, follow any run that is under way."""
        intent, store, began = self.request.intent, own_store(self.agent), time.monotonic()
        answers = intent.has_approvals or intent.has_results
        if not (intent.message or answers):
            self._came = time.time()
        while True:
            try:
                async with contextlib.aclosing(self._carry_out(self.request)) as own_turn:
                    async for batch in own_turn:
                        yield batch
                return
            except HTTPException as refusal:
                if not self._leaves_out_message(refusal, await in_thread(store.load)):
                    raise
                continue
            except _BusyError:
                log = await thread_log(store, intent.thread_id)
            if not (answers or self._left_out or may_be_new(intent, log)):
                break
            patience = BUSY_SECONDS
            if run := running.get((store.session_id, latest_receipt(log))):
                run.audience.give_way()
            elif self.stop_on_disconnect:  # The run is elsewhere, and may be in its grace period.
                patience += _leaving.GRACE_SECONDS
            if time.monotonic() - began > patience:
                raise HTTPException(409, "This thread has a run under way.")
            await asyncio.sleep(0.1)
        following = follow(self.agent, self.request, self.left, self._came, self._take_up)
        async with contextlib.aclosing(following):
            async for batch in following:
                yield batch

    def _leaves_out_message(self, refusal: HTTPException, log: Sequence[Entry]) -> bool:
        """A message that was refused stays in the page's history. It must not block an answer."""
        intent, refusals = self.request.intent, Refusals(latest_receipt(log))
        if (message := intent.message) is None or message.id in message_ids(log).values():
            return False
        if refusal.status_code == 429 or refusal.status_code >= 500:  # It may pass next time.
            return False
        if not intent.continues:
            # Beside a message that may be new, a bare cancellation is not meant as a denial.
            is_doubtful = intent.only_cancels and not refusals.are_known
            if refusals.is_new(message.id, refusal) or is_doubtful:
                return False
            self._left_out = refusal
        intent.message = None
        return True

    async def _take_up(self) -> None:
        """Go on with a stopped run for a page that follows it, and so has its own encoder."""
        with contextlib.suppress(_BusyError):
            async for _ in self._carry_out(copy.copy(self.request)):
                pass

    async def _carry_out(self, request: ClientRequest) -> AsyncGenerator[list[Json], None]:
        """Yield the response's events in batches. `HTTPException` is raised only before the first.

        The last batch comes after the session is unlocked, since a client may post on seeing it.
        """
        agent, started, reason = self.agent, False, None
        transcript = transcript_for(agent)
        audience = Audience(agent, self.left if self.stop_on_disconnect else asyncio.Future())
        try:
            async with contextlib.AsyncExitStack() as stack:
                held = _borrow(agent, stack)
                stream = await self._begin(held, request, transcript)
                stack.enter_context(audience.watching())
                if held.is_held:
                    stack.enter_context(followable(held.session_id, Run(transcript, audience)))
                async for event in await stack.enter_async_context(contextlib.aclosing(stream)):
                    if isinstance(event, events.Error):
                        _log.error("a run of session %s failed: %s", held.session_id, event.message)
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
                if audience.has_stopped_it and reason == "stopped":
                    await in_thread(lambda: held.append([audience.record(held.load()[-1].id)]))
        except Exception:
            if not started:
                raise
            _log.exception("a run of session %s failed", agent.session_id)
            reason = "error"
        yield transcript.translate([events.AgentEnd(reason or "error", [])])

    async def _begin(
        self, held: HeldStore, request: ClientRequest, transcript: SessionTranscript
    ) -> AsyncGenerator[events.Event, None]:
        """Decide what the request means, and return the events that answer it."""
        agent, may_answer, intent = self.agent, self.may_answer, request.intent
        log = await thread_log(held, intent.thread_id)
        # Otherwise the request can change nothing, and no run is under way.
        if intent.message or intent.has_results or not ends_with_an_answer(log):
            try:
                await in_thread(held.hold)
            except SessionLockedError:
                raise _BusyError from None
            log = await thread_log(held, intent.thread_id)
        await reload(agent)
        if intent.message and intent.message.fault:
            raise intent.message.fault
        if intent.has_approvals and not log and (intent.continues or not intent.message):
            raise HTTPException(404, "This thread is empty, so it has no call to answer.")
        refusals = Refusals(latest_receipt(log))
        if returning := taking_up(log, self._came):
            page = latest_page(log)
            plan, intent.tools = Plan(returning), [*page.tools] if page else []
        else:
            plan = await plan_for(intent, log, agent)
        if plan.entries:
            held.staged, log = [*plan.entries], [*log, *plan.entries]
            await reload(agent)
        await in_thread(lambda: transcript.restore(log))
        transcript.wait_for(pending := agent.pending)
        transcript.prompt_ids += [plan.prompt.id] if plan.prompt else []
        page_tools = _page_tools.not_the_servers(agent, tools_of_reply(log))
        waiting = {call.call_id: call for call in transcript.waiting}
        answers = await answers_in(
            request, agent, waiting, may_answer, page_tools, bool(plan.prompt), refusals
        )
        asks_for_more = bool(plan.entries or answers)
        late = {}
        if held.is_held:
            late = await late_results(agent, log, transcript, request, may_answer, asks_for_more)
        if self._left_out and not (answers or late):
            raise self._left_out
        # A crash or a deadline may leave calls open that are not pending. This run finishes them.
        cut_short = (
            bool(intent.message or intent.has_approvals)
            and not pending
            and transcript.has_open_calls
        )
        runs = bool(asks_for_more or late or cut_short)
        if not runs:
            transcript.show_interrupted(agent.tools)
        await in_thread(lambda: request.attach_encoder(transcript, plan.prompt, runs))
        if not runs:
            return _empty_run("paused" if pending else last_ending(log))
        if plan.entries and not returning:
            refusals.go_on_to(plan.entries[0].id, bool(pending))
        check = agent.adapters.check_input
        notices = await context_notices(intent.context, log, check, bool(plan.prompt))
        offered = await _page_tools.offer(agent, intent.tools, page_tools, pending)
        held.staged += notices
        if (page := Page(held.session_id, intent.thread_id, offered)) != latest_page(log):
            held.staged.append(page.record((notices or log)[-1].id))
        if held.staged != (plan.entries or []):
            await reload(agent)
        return _run(agent, held, plan, answers, late)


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
    if held.staged and not (plan.prompt or answers):  # A page that loads is to see the new branch.
        await in_thread(lambda: held.append([]))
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
