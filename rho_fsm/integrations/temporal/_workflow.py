"""The Temporal driver: one workflow a session. It steps inputs one at a time, and carries out each
step in order: store the entries, tell the events, start the effects.

Stored histories are replayed through this code and the core. A change to which activities or
timers start, or in what order, needs `workflow.patched`.
"""

import asyncio
import json
from collections import deque
from datetime import timedelta
from typing import Any

from attrs import astuple, evolve
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from rho_fsm import core
from rho_fsm.codec import to_json
from rho_fsm.core import State, Step, codec, effects, inputs
from rho_fsm.errors import FormatError, RefusedError, RhoError, SessionError, SessionLockedError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._effects import SILENCE, Effects, explain
from rho_fsm.integrations.temporal._feed import Feed
from rho_fsm.integrations.temporal._mailbox import Mailbox
from rho_fsm.integrations.temporal._wire import Json

_WRITE = inputs.Opening | inputs.Notify
_FROM_CLIENTS = _WRITE | inputs.Stop | inputs.Pause | inputs.Approve | inputs.Deny

_FEED_BYTES = 8 * 2**20  # Payloads kept in the database fill the feed, but not the history.
_OVERFULL = 10  # A history this full starts no more activities, so that those under way can end.
# Temporal fails a workflow task that computes for 2 s, so work is counted: a delta is 1.
_WORK_AT_ONCE = 5_000
_STEP_WORK = 25
_STORE_ATTEMPTS = {_wire.OPEN: 4, _wire.APPEND: 10}  # Ten outlast a lost worker's lock.


# The sandbox would import the core afresh for each session, to guard what is pure already.
@workflow.defn(name=_wire.WORKFLOW, sandboxed=False)
class SessionWorkflow:
    """Public so that it can be given to Temporal's `Replayer`."""

    @workflow.init
    def __init__(self, start: Json) -> None:
        self._session_id: str = start["session"]
        # There is none until a worker has said which agent it serves.
        self._state: State | None = start.get("state") and codec.load(start["state"], State)
        self._stale: bool = start.get("stale", True)  # The log may not be as the state has it.
        self._inbox: deque[Json] = deque(start.get("inbox", ()))
        self._unstarted: deque[effects.Effect] = deque(
            codec.load(each, effects.Effect) for each in start.get("unstarted", ())
        )
        self._job: Json = start.get("job", {"id": None, "position": 0})  # The latest.
        self._blocked_at: int | None = start.get("blocked_at")
        self._feed = Feed(start.get("feed", {}))
        self._mailbox = Mailbox(start.get("mailbox", []))
        self._effects = Effects(self._session_id, lambda data: self._inbox.append({"input": data}))
        self._cancelled = False
        self._work = (0, 0)  # A workflow task, by the history's length, and the work done in it.

    @workflow.run
    async def run(self, start: Json) -> None:
        driving = asyncio.create_task(self._drive())
        try:
            await asyncio.shield(driving)
        except asyncio.CancelledError:
            self._cancelled = True
            self._inbox.append({"input": codec.dump(inputs.Stop())})
            await driving
            raise
        workflow.continue_as_new(_wire.payload(self._carry()))

    @workflow.signal(name=_wire.COMMAND)
    def command(self, piece: Json) -> None:
        try:
            if (text := self._mailbox.receive(piece)) is not None:
                self._inbox.append(
                    {**json.loads(text), "id": f"{piece['client']}:{piece['serial']}"}
                )
        except (KeyError, TypeError, ValueError):  # Raising would fail every later task too.
            workflow.logger.warning("a signal that is not a command was ignored")

    @workflow.signal(name=_wire.PROGRESS)
    def progress(self, batch: Json) -> None:
        self._effects.hear(batch)

    @workflow.query(name=_wire.READ)
    def read(self, position: int | None, skip: int) -> bytes:
        """A line that says where things stand, and then a piece of the feed."""
        head, text = ({}, "") if position is None else self._feed.read(position, skip)
        head |= {
            "end": self._feed.end,
            "job": self._job["position"],
            "idle": self._idle,
            "settled": self._idle and not any("id" in letter for letter in self._inbox),
            "chain": workflow.info().first_execution_run_id,
        }
        return f"{_wire.encode(head)}\n{text}".encode()

    @property
    def _idle(self) -> bool:
        return self._state is None or self._state.phase == "idle"

    async def _drive(self) -> None:
        """Returns when it is time to continue as new or, if cancelled, to end."""
        while not self._may_leave():
            if self._inbox:
                work = await self._take(self._inbox[0])
                self._inbox.popleft()
                await self._pace(work)
            elif self._may_start_next():
                self._start(self._unstarted.popleft())
                await self._pace(_STEP_WORK)
            else:
                if self._blocked_at is None and self._blocked:
                    self._blocked_at = self._feed.end
                    self._feed.add("blocked", self._blocked_at)
                await workflow.wait_condition(lambda: bool(self._inbox))

    @property
    def _blocked(self) -> bool:
        return self._state is not None and core.blocked_on_approval(self._state)

    def _fullness(self) -> float:
        info = workflow.info()
        history = _wire.fullness(info.get_current_history_length(), info.get_current_history_size())
        return max(history, info.is_continue_as_new_suggested())

    def _may_leave(self) -> bool:
        if self._cancelled:
            return self._idle
        if self._effects.under_way:  # An activity cannot answer the next workflow run.
            return False
        return self._fullness() >= 1 or self._feed.size >= _FEED_BYTES

    def _may_start_next(self) -> bool:
        if not self._unstarted:
            return False
        assert self._state is not None
        return self._cancelled or self._state.run.stop == "now" or self._fullness() < _OVERFULL

    def _start(self, effect: effects.Effect) -> None:
        assert self._state is not None
        if core.may_start(self._state, effect):
            self._effects.start(effect, self._state)
        else:
            self._inbox.append({"input": codec.dump(inputs.NotStarted(effect.id))})

    async def _pace(self, work: int) -> None:
        task = workflow.info().get_current_history_length()
        self._work = task, work + (self._work[1] if task == self._work[0] else 0)
        if self._work[1] >= _WORK_AT_ONCE:
            await workflow.sleep(0.001)

    async def _take(self, letter: Json) -> int:
        """Step one input, and answer the client that sent it, if any. Returns the work done."""
        if "id" in letter:
            error = None
            try:
                await self._obey(letter)
            except RhoError as refusal:
                error = _as_json(refusal)
            self._feed.add("answer", {"id": letter["id"], "error": error})
        elif self._state is not None:
            input = codec.load(letter["input"], inputs.Input)
            if isinstance(input, inputs.Progress):
                self._commit(core.step(self._state, input))
                return 1
            await self._step(input)
        return _STEP_WORK

    async def _obey(self, letter: Json) -> None:
        command = codec.load(letter.get("input"), inputs.Input)
        if not isinstance(command, _FROM_CLIENTS):
            raise FormatError(f"{type(command).__name__} is not a command that a client may give")
        # A client's stop or pause may be meant for one job, or one wait, that is over by now.
        meant_for = letter.get("job", self._job["id"]), letter.get("blocked_at", self._blocked_at)
        if meant_for != (self._job["id"], self._blocked_at):
            return
        if self._state is None or (self._idle and isinstance(command, _WRITE)):
            await self._open()
        assert self._state is not None
        if why := core.refusal(self._state, command):
            raise RefusedError(why)
        begins = self._idle and isinstance(command, inputs.Opening)
        await self._step(command, job=letter["id"] if begins else None)

    async def _open(self) -> None:
        """Take up the agent that the workers serve now, and the log as it is now."""
        state = None if self._stale else self._state
        opened = await self._store(_wire.OPEN, {"known": state and [state.outline.leaf]})
        fresh: State = codec.load(opened["state"], State)
        self._state = evolve(self._state or fresh, setup=fresh.setup)
        if opened["changed"]:
            self._commit(core.step(self._state, inputs.Load(fresh.outline)))
        self._stale = False

    async def _step(self, given: inputs.Command | inputs.Outcome, job: str | None = None) -> None:
        state, failure = self._state, None
        assert state is not None
        input = evolve(given, at=workflow.time_ns() // 1_000_000)
        step = core.step(state, input)
        if step.entries:
            try:
                await self._store(_wire.APPEND, {"entries": list(map(to_json, step.entries))})
            except SessionError as error:
                self._stale = True
                step = core.step(state, inputs.StoreFailed(input, str(error)))
                if not any(event.type == "agent_end" for event in step.events):
                    failure = error  # No run's result will say so.
        if job:
            self._job = {"id": job, "position": self._feed.end}
            self._feed.add("begin", {"id": job, "output_tool": state.setup.output_tool})
        self._commit(step)
        self._effects.follow(step.state)
        if self._idle and (job or state.phase != "idle"):
            usage = astuple(step.state.run.usage)
            self._feed.add("end", {"usage": usage, "error": failure and _as_json(failure)})
        elif failure and isinstance(input, inputs.Notify):
            raise failure

    def _commit(self, step: Step) -> None:
        self._state = step.state
        self._unstarted += step.effects
        for entry in step.entries:
            self._feed.add("entry", to_json(entry))
        for event in step.events:
            self._feed.add("event", to_json(event))
            self._blocked_at = None

    async def _store(self, activity: str, request: Json) -> Any:
        retries = RetryPolicy(
            initial_interval=timedelta(seconds=0.25),
            maximum_interval=timedelta(seconds=5),
            maximum_attempts=_STORE_ATTEMPTS[activity],
        )
        try:
            return await workflow.execute_activity(
                activity,
                _wire.payload({"session": self._session_id, **request}),
                start_to_close_timeout=timedelta(minutes=5),
                heartbeat_timeout=SILENCE,
                retry_policy=retries,
            )
        except ActivityError as error:
            kind = error.cause.type if isinstance(error.cause, ApplicationError) else None
            locked = kind == SessionLockedError.__name__
            raise (SessionLockedError if locked else SessionError)(explain(error)) from None

    def _carry(self) -> Json:
        """All that the next workflow run needs. Temporal lets no signal slip between the two."""
        return {
            "session": self._session_id,
            "state": self._state and codec.dump(self._state),
            "stale": self._stale,
            "inbox": list(self._inbox),
            "unstarted": [codec.dump(effect) for effect in self._unstarted],
            "job": self._job,
            "blocked_at": self._blocked_at,
            "feed": self._feed.close(workflow.info().run_id),
            "mailbox": self._mailbox.carry(),
        }


def _as_json(error: RhoError) -> Json:
    return {"type": type(error).__name__, "message": str(error)}
