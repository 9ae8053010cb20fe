"""Orders the jobs of one agent. Each request gets one reply, and no accepted message is lost.

Runs are started with the agent's synchronous methods, which act at once, so requests take effect in
the order in which they were read. The subscriber only records what it sees, because a command given
from a subscriber is deferred, and nobody would learn of its failure.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeGuard

from attrs import frozen

from rho_fsm import events
from rho_fsm.answers import PendingCall
from rho_fsm.errors import RefusedError, RhoError
from rho_fsm.messages import ToolOutput
from rho_fsm.peer import _limits, _translate, wire
from rho_fsm.peer._chain import Chain
from rho_fsm.peer._connection import Connection, Responder
from rho_fsm.peer._receipts import Receipt, Receipts
from rho_fsm.peer._requests import Mode
from rho_fsm.runtime import Agent
from rho_fsm.runtime.asking import is_for_others
from rho_fsm.runtime.yes import YES, yes_answers

_RESULT_WITHDRAWN = "the request was cancelled, and the call still waits for its result"


@frozen
class Run:
    chain: Chain
    text: str
    responder: Responder


@frozen
class Wake:
    """A wake that no run can take yet. It is only in memory, so it has not been acknowledged."""

    chain: Chain
    text: str
    receipt: Receipt


@frozen
class Compact:
    chain: Chain
    instructions: str | None
    responder: Responder


@frozen
class Resume:
    """Continues a run that paused for the results of external tools."""

    chain: Chain
    results: dict[str, ToolOutput]
    responder: Responder


Job: TypeAlias = Run | Wake | Compact | Resume


class Schedule:
    """The queue of one agent's jobs. A job is a run, a compaction or a resume.

    - Free: no job is in progress, and `advance` starts the next one.
    - Busy: one job is in progress, and the others wait. A compaction or a resume runs in a task, so
      the schedule is busy for a moment while the agent is still idle. So it is while a message
      waits for the agent's ledger before it begins a run.
    - Stopping: the current run was cancelled, and new wakes wait for its end.
    - Closed: waiting jobs are withdrawn, and new messages are only stored.
    """

    def __init__(
        self, agent: Agent[Any], send: Callable[[wire.Event], None], approve_all: bool
    ) -> None:
        self.chain: Chain | None = None  # The chain of the latest run.
        self._agent, self._send, self._approve_all = agent, send, approve_all
        self._waiting: deque[Job] = deque()
        self._submitter: Responder | None = None
        self._compaction: asyncio.Task[Any] | None = None
        self._resumption: asyncio.Task[Any] | None = None
        self._opening: asyncio.Task[None] | None = None
        self._task_began = self._stopping = self._has_follow_ups = self._closed = False
        self._last_turn: events.TurnEnd | None = None
        self._end: events.AgentEnd | None = None  # Kept until `_finish_run` handles it.
        self._queued = 0
        self.receipts = Receipts(agent)
        agent.subscribe(self._on_event)

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that a client can answer. An approval counts only while a run waits for it."""
        live = self._agent.phase != "idle"
        return [call for call in self._agent.pending if live or call.needs == "result"]

    @property
    def approvals(self) -> list[PendingCall]:
        return [call for call in self.pending if call.needs == "approval"]

    def add(self, job: Job) -> None:
        goes_to_the_run = isinstance(job, Wake) and self._running
        if len(self._waiting) >= _limits.WAITING_REQUESTS and not goes_to_the_run:
            raise RefusedError(f"{_limits.WAITING_REQUESTS:,} requests are waiting already")
        # Results go ahead of other jobs, in order of arrival, since a new run would cancel their
        # calls.
        ahead = (
            len([each for each in self._waiting if isinstance(each, Resume)])
            if isinstance(job, Resume)
            else len(self._waiting)
        )
        self._waiting.insert(ahead, job)
        self.advance()

    def deliver(self, mode: Mode, text: str, chain: Chain, receipt: Receipt) -> None:
        """Deliver `text` to the agent. Unless this raises, `receipt` will get its outcome."""
        # A run whose store failed leaves its queued messages in the log, for the next run.
        waiting = self._queued if self._agent.phase == "idle" else 0
        if waiting >= _limits.WAITING_REQUESTS:
            raise RefusedError(f"{waiting:,} messages are waiting to be stored or read already")
        if mode == "notify" or self._closed or (mode == "interrupt" and not self._running):
            self.receipts.give(self._agent.notify, text, receipt)
        elif mode == "interrupt":
            self.receipts.give(self._agent.steer, text, receipt)
        else:
            self.add(Wake(chain, text, receipt))

    def cancel(self, client: Connection | None) -> None:
        """Stop the current job, and withdraw the waiting jobs of `client`, or all if it is None."""
        jobs, self._waiting = self._waiting, deque()
        for job in jobs:
            if client and job.chain.client is not client:
                self._waiting.append(job)
            elif isinstance(job, Compact):
                job.responder.refuse("the compaction was cancelled")
            elif isinstance(job, Resume):
                job.responder.refuse(_RESULT_WITHDRAWN)
            elif isinstance(job, Run):
                job.responder.answer(wire.Stopped("aborted"))
            else:
                with _refusing(job):
                    self.receipts.give(self._agent.notify, job.text, job.receipt)
        if (task := self._compaction or self._resumption) and not self._task_began:
            task.cancel()
        self._stopping = self._in_a_job and not self._compaction
        # Closing the server must not cancel what a lead has yet to decide.
        if keeps_waiting := self._closed and any(map(is_for_others, self.approvals)):
            self._agent.pause()
        self._agent.stop(after_turn=keeps_waiting)
        self.advance()

    def close(self) -> None:
        """Stop the current job, and start no more."""
        self._closed = True
        self.cancel(None)

    async def wait_closed(self) -> None:
        if task := self._compaction or self._resumption:
            await asyncio.wait([task])
        try:
            with contextlib.suppress(RhoError):  # Closing the agent would stop it at once.
                await self._agent.wait()
            await self._agent.aclose()
        finally:
            self.receipts.refuse_the_rest()
            self.advance()

    def advance(self) -> None:
        """Finish an ended job and start the next. Safe to call anywhere except in a subscriber."""
        while self._free:
            self._finish_run()
            if self.receipts.are_open:
                self._opening = asyncio.create_task(self._agent.wait())
                self._opening.add_done_callback(self._not_begun)
            elif self._waiting:
                with _refusing(job := self._waiting.popleft()):
                    self._start(job)
            else:
                return
        self._add_wakes_to_the_run()
        self._deny_abandoned_approvals()

    @property
    def _in_a_job(self) -> bool:
        return self._agent.phase != "idle" or self._opening is not None

    @property
    def _running(self) -> bool:
        """Whether a run is under way that will read a new message."""
        return self._in_a_job and not (self._stopping or self._compaction)

    @property
    def _free(self) -> bool:
        return not (self._in_a_job or self._compaction or self._resumption)

    def _start(self, job: Job) -> None:
        self.chain, self._task_began = job.chain, False
        if isinstance(job, Resume):
            resuming = self._agent.resume(job.results, wait_for_approval=True)
            self._resumption = asyncio.create_task(resuming)
            self._resumption.add_done_callback(lambda task: self._resumed(task, job.responder))
            return
        if isinstance(job, Compact):
            self._compaction = asyncio.create_task(self._agent.compact(job.instructions))
            self._compaction.add_done_callback(lambda task: self._compacted(task, job.responder))
            return
        if isinstance(job, Wake):
            self.receipts.give(self._agent.follow_up, job.text, job.receipt)
        else:
            # Its receipt only keeps the schedule busy until the run has begun.
            self.receipts.give(self._agent.follow_up, job.text, Receipt())
            self._submitter = job.responder

    def _not_begun(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or task is not self._opening:
            return
        error = task.exception()
        if self._submitter:
            self._submitter.refuse(error or "the run could not begin")
        self._opening = self._submitter = None
        self.receipts.refuse_the_rest(error)
        self.advance()

    def _add_wakes_to_the_run(self) -> None:
        while self._running and (wake := next(filter(_is_wake, self._waiting), None)):
            self._waiting.remove(wake)
            with _refusing(wake):
                self.receipts.give(self._agent.follow_up, wake.text, wake.receipt)
                self.chain = self.chain and self.chain.joined_by(wake.chain)

    def _finish_run(self) -> None:
        end, self._end, self._stopping = self._end, None, False
        if end and self._submitter:
            submitter, self._submitter = self._submitter, None
            submitter.answer(_translate.stopped(end, self._last_turn))

    def _compacted(self, task: asyncio.Task[Any], responder: Responder) -> None:
        self._compaction = None
        match None if task.cancelled() else task.exception() or task.result():
            case events.Compaction(summarized=summarized, kept=kept):
                responder.answer(wire.Compaction(summarized, kept))
            case events.CompactionSkipped("nothing_to_cut"):
                responder.answer(wire.Ack())
            case events.CompactionSkipped("failed", why) | (Exception() as why):
                responder.refuse(f"the compaction failed: {why}")
            case _:
                responder.refuse("the compaction was cancelled")
        self.advance()

    def _resumed(self, task: asyncio.Task[Any], responder: Responder) -> None:
        self._resumption = None
        error = _RESULT_WITHDRAWN if task.cancelled() else task.exception()
        if self._end:
            self._submitter = responder
        else:
            responder.refuse(error or "there was nothing to resume")
        self.advance()

    def _deny_abandoned_approvals(self) -> None:
        """Deny the approvals of a client that has gone, but only once they hold up other work.

        Until then they stay pending, since the client may reconnect. A call that waits for another
        role was never that client's to answer.
        """
        if (
            self.chain
            and not self.chain.client.input_open
            and (self._waiting or self._has_follow_ups)
        ):
            its_own = [call for call in self.approvals if not is_for_others(call)]
            self.deny(its_own, "the client that could approve it has gone")

    def deny(self, calls: list[PendingCall], reason: str) -> None:
        for call in calls:
            with contextlib.suppress(RefusedError):  # The call has been answered already.
                self._agent.deny(call.id, reason)

    def _approve(self, call_id: str) -> None:
        if any(call.id == call_id and yes_answers(call) for call in self.approvals):
            with contextlib.suppress(RefusedError):  # The run is ending.
                self._agent.approve(call_id, by=YES)
        self.advance()

    def _on_event(self, _: str, event: events.Event) -> None:
        match event:
            case events.MessageUpdate():
                pass
            case events.ToolApprovalRequest(call_id) if self._approve_all:
                asyncio.get_running_loop().call_soon(self._approve, call_id)
            case events.ToolApprovalRequest():
                asyncio.get_running_loop().call_soon(self.advance)
            case events.Queue(steering, follow_ups):
                self._has_follow_ups, self._queued = (
                    bool(follow_ups),
                    len(steering) + len(follow_ups),
                )
            case events.CompactionStart() | events.AgentStart():
                self._task_began, opening, self._opening = True, self._opening, None
                if opening:
                    opening.cancel()
                if self._waiting:
                    asyncio.get_running_loop().call_soon(self.advance)
            case events.TurnEnd():
                self._last_turn = event
            case events.AgentEnd():
                self._end = event
                self.receipts.refuse_unsent(event.unsent)
                asyncio.get_running_loop().call_soon(self.advance)


def _is_wake(job: Job) -> TypeGuard[Wake]:
    return isinstance(job, Wake)


@contextlib.contextmanager
def _refusing(job: Job) -> Iterator[None]:
    """Make an error in the block the job's reply."""
    try:
        yield
    except RhoError as error:
        (job.receipt if isinstance(job, Wake) else job.responder).refuse(error)
