"""The Temporal driver: one workflow a session. It carries out the stepper's actions as activities
and timers, and publishes each step in a feed that clients read.

Stored histories are replayed through this code and the core. A change here to which activities or
timers start, or in what order, needs `workflow.patched`. A change in the core needs a revision.

Each write is a full activity, because the history must hold the entries before the database does.
If a worker died just after a local one, the workflow could decide that step again, differently.
"""

import asyncio
import json
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from attrs import astuple
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from rho_fsm import core, stepper
from rho_fsm.base import times
from rho_fsm.core import LATEST_REVISION, ModelInfo, Setup, State, codec, effects, inputs
from rho_fsm.core._stored import pending_as_at_revision_2
from rho_fsm.errors import (
    ConfigError,
    FormatError,
    RefusedError,
    RhoError,
    SessionError,
    SessionLockedError,
)
from rho_fsm.formats.codec import to_json
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._effects import Effects, explain
from rho_fsm.integrations.temporal._feed import Feed
from rho_fsm.integrations.temporal._mailbox import Mailbox
from rho_fsm.integrations.temporal._wire import PIECE_BYTES, Intervals, Json
from rho_fsm.stepper import Posted, Stepper

_FROM_CLIENTS = (
    inputs.Opening
    | inputs.Notify
    | inputs.Stop
    | inputs.Pause
    | inputs.Approve
    | inputs.Deny
    | inputs.GiveResult
    | inputs.Resolve
)
# Until a worker has said which agent it serves, and at which revision.
_PLACEHOLDER = State(Setup(ModelInfo("", "")), revision=1)

# The feed has its own limit, because payloads that are moved to the database fill the feed but not
# the history.
_FEED_BYTES = 8 * 2**20
# At this fullness no more activities are started, so that the running ones can finish.
_OVERFULL = 10
# Temporal fails a workflow task that computes for 2 s, so the workflow yields after this much work.
# A progress input, such as a delta, counts as 1, and anything else as `_STEP_WORK`.
_WORK_AT_ONCE = 5_000
_STEP_WORK = 25
# Ten attempts take longer than PostgreSQL needs to free a dead worker's lock.
_ATTEMPTS = {_wire.OPEN: 4, _wire.SCREEN: 4, _wire.CHOOSE: 4, _wire.APPEND: 10}
_ERRORS = {each.__name__: each for each in (SessionLockedError, RefusedError, ConfigError)}
_VIEWS: dict[str, Callable[[State, int], Any]] = {
    "phase": lambda state, now: state.phase,
    "model": lambda state, now: state.setup.model.name,
    "pending": core.pending_calls,
    "unresolved": lambda state, now: core.unresolved_calls(state),
    "rule_states": core.rule_states,
}


# The sandbox is off. It would import the core again for each session, and the core is already pure.
@workflow.defn(name=_wire.WORKFLOW, sandboxed=False)
class SessionWorkflow:
    """The workflow of one session. It is public so that it can be given to Temporal's `Replayer`.

    Each input is posted with the JSON message that it came in. A client's message has an `id`,
    and gets an answer in the feed. `_job` is the latest run or compaction, and `_blocked_at` the
    place in the feed at which it came to wait for an approval, for as long as it does.
    `_choices` are the settings that clients have changed, and `_turn_choices` are those of them
    that the core has applied, which it does only between turns.
    """

    @workflow.init
    def __init__(self, start: Json) -> None:
        self._session_id: str = start["session"]
        state = codec.load(start["state"], State) if start.get("state") else _PLACEHOLDER
        self._stepper = Stepper(state, lambda: workflow.time_ns() // 1_000_000)
        self._stepper.needs_setup = state is _PLACEHOLDER
        self._stepper.unstarted += [
            codec.load(e, effects.Effect) for e in start.get("unstarted", ())
        ]
        for message in start.get("inbox", ()):
            self._post(message)
        # Whether the log may differ from the state's outline of it.
        self._stale: bool = start.get("stale", True)
        self._job: Json = start.get("job", {"id": None, "position": 0})
        self._blocked_at: int | None = start.get("blocked_at")
        self._feed = Feed(start.get("feed", {}))
        self._mailbox = Mailbox(start.get("mailbox", []))
        self._choices: Json = start.get("choices", {})
        self._turn_choices: Json = start.get("turn_choices", {})
        self._effects = Effects(
            self._session_id,
            Intervals(*start.get("intervals", ())),
            lambda data: self._post({"input": data}),
        )
        self._cancelled = False
        # The current workflow task, identified by the history's length, and the work done in it.
        self._work = (0, 0)

    @workflow.run
    async def run(self, start: Json) -> None:
        driving = asyncio.create_task(self._drive())
        try:
            await asyncio.shield(driving)
        except asyncio.CancelledError:
            self._cancelled = True
            self._stepper.post(inputs.Stop())
            await driving
            raise
        workflow.continue_as_new(_wire.payload(self._carry()))

    @workflow.signal(name=_wire.COMMAND)
    def command(self, piece: Json) -> None:
        try:
            if (text := self._mailbox.receive(piece)) is not None:
                self._post({**json.loads(text), "id": f"{piece['client']}:{piece['serial']}"})
        except (KeyError, TypeError, ValueError):  # Raising would fail every later task too.
            workflow.logger.warning("a signal that is not a command was ignored")

    @workflow.signal(name=_wire.PROGRESS)
    def progress(self, batch: Json) -> None:
        self._effects.hear(batch)

    @workflow.query(name=_wire.READ)
    def read(self, position: int | None, skip: int) -> bytes:
        """One page of the feed, preceded by a line of JSON with the session's status."""
        head, text = ({}, "") if position is None else self._feed.read(position, skip)
        head |= {
            "end": self._feed.end,
            "job": self._job["position"],
            "idle": self._idle,
            "settled": self._idle and not any(_id(each.sender) for each in self._stepper.inbox),
            "chain": workflow.info().first_execution_run_id,
        }
        return f"{_wire.encode(head)}\n{text}".encode()

    @workflow.query(name=_wire.VIEW)
    def view(self, name: str, skip: int) -> bytes:
        """A line with the value's checksum, and then a piece of its JSON. The value is null if
        the log has to be read first.
        """
        # A query is never replayed, so it may read the real clock. The workflow's stands still.
        state, now = self._stepper.state, times.now()
        value = self._turn_choices if name == "choices" else _VIEWS[name](state, now)
        text = _wire.encode(None if self._stale and self._idle else codec.dump(value)).encode()
        return b"%d\n%b" % (zlib.crc32(text), text[skip : skip + PIECE_BYTES])

    @workflow.query(name=_wire.VERDICT)
    def verdict(self, host: int, ticket: int) -> bytes:
        return _wire.encode(self._effects.verdicts.get((host, ticket))).encode()

    @property
    def _idle(self) -> bool:
        return self._stepper.state.phase == "idle"

    def _post(self, message: Json) -> None:
        if "load" in message or "set" in message:  # A worker will turn a setting into a command.
            return self._stepper.post(None, message)
        try:
            input = codec.load(message.get("input"), inputs.Input)
            if "id" in message and not isinstance(input, _FROM_CLIENTS):
                raise FormatError(f"{type(input).__name__} is not a command that a client may give")
        except FormatError as error:
            input, message = None, {**message, "fault": str(error)}
        self._stepper.inbox.append(Posted(input, message, text_checked=False))

    async def _drive(self) -> None:
        """Returns when it is time to continue as new or, if cancelled, to end."""
        inbox = self._stepper.inbox
        while not self._may_end_workflow_run():
            if inbox:
                is_progress = isinstance(inbox[0].input, inputs.Progress)
                await self._take_one()
                await self._yield_if_busy(1 if is_progress else _STEP_WORK)
            elif self._may_start_more() and (action := self._stepper.next()):
                if isinstance(action, stepper.Start):
                    for_model = {
                        "choices": self._turn_choices,
                        "arguments": "arguments" in self._job,
                    }
                    self._effects.start(action.effect, self._stepper.state, for_model)
                await self._yield_if_busy(_STEP_WORK)
            else:
                # Subscribers are in the clients, so a client says whether to pause.
                if self._blocked_at is None and core.blocked_on_approval(self._stepper.state):
                    self._blocked_at = self._feed.end
                    self._feed.add("blocked", self._blocked_at)
                await workflow.wait_condition(lambda: bool(inbox))

    def _fullness(self) -> float:
        info = workflow.info()
        history = _wire.fullness(info.get_current_history_length(), info.get_current_history_size())
        return max(history, info.is_continue_as_new_suggested())

    def _may_end_workflow_run(self) -> bool:
        if self._cancelled:
            return self._idle
        if self._effects.under_way:  # An activity cannot answer the next workflow run.
            return False
        return self._fullness() >= 1 or self._feed.size >= _FEED_BYTES

    def _may_start_more(self) -> bool:
        stopping = self._cancelled or self._stepper.state.run.stop == "now"
        return stopping or self._fullness() < _OVERFULL

    async def _yield_if_busy(self, work: int) -> None:
        task = workflow.info().get_current_history_length()
        self._work = task, work + (self._work[1] if task == self._work[0] else 0)
        if self._work[1] >= _WORK_AT_ONCE:
            await workflow.sleep(0.001)

    async def _take_one(self) -> None:
        """Carry out the stepper's actions until the input at the head has left the inbox."""
        message = self._stepper.inbox[0].sender or {}
        # A client's stop or pause may be meant for one job, or one wait, that is over by now.
        now = {"job": self._job["id"], "blocked_at": self._blocked_at}
        chosen = None
        if "fault" in message:
            self._stepper.reject(FormatError(message["fault"]))
        elif any(message.get(key, value) != value for key, value in now.items()):
            self._stepper.reject(None)
        elif why := core.why_not_labels(message.get("labels", {}), self._stepper.state.outline):
            self._stepper.reject(ConfigError(why))
        elif "set" in message:
            chosen = await self._choose(message["set"])
        while True:
            match self._stepper.next():
                case stepper.Open(to_write):
                    await self._open(to_write, chosen is not None, message.get("labels", {}))
                case stepper.Screen() as screen:
                    await self._screen(screen)
                case stepper.Write(entries):
                    await self._append(list(map(to_json, entries)))
                case stepper.Reply(sender, _, error):
                    return self._answer(sender, error)
                case stepper.Tell() as told:
                    self._publish(told)
                    if told.senders:
                        self._keep_choices(None if told.error else chosen)
                        return

    async def _choose(self, change: Json) -> Json | None:
        """The session's choices as they will be with `change`, unless a worker refuses it."""
        try:
            chosen = await self._call(_wire.CHOOSE, {"choices": self._choices, "set": change})
        except RhoError as error:
            self._stepper.reject(error)
            return None
        self._stepper.screened(codec.load(chosen["input"], inputs.Input))
        return dict(chosen["choices"])

    def _keep_choices(self, chosen: Json | None) -> None:
        self._choices = chosen or self._choices
        if self._stepper.state.queues.setup is None:
            self._turn_choices = self._choices

    async def _open(self, to_write: bool, choosing: bool, labels: Json) -> None:
        """Load the workers' current setup and the current log."""
        state = self._stepper.state
        request = {
            "known": None if self._stale else [state.outline.leaf],
            "rules": _wire.digest_of_rules(state.setup),
            # The answer is in the history, so a replay changes revision at the same point.
            "revisions": [state.revision, LATEST_REVISION],
            "to_write": to_write,
            "choices": self._choices,
            "choosing": choosing,
            "given_labels": labels,
        }
        try:
            opened = await self._call(_wire.OPEN, request)
        except RhoError as error:
            return self._stepper.reject(error)
        self._effects.intervals = Intervals(*opened.get("intervals", ()))
        fresh: State = codec.load(opened["state"], State)
        outline = fresh.outline if opened["changed"] else state.outline
        self._stepper.opened(inputs.Load(outline, fresh.session, fresh.setup, fresh.revision))
        self._stale = False

    async def _screen(self, screen: stepper.Screen) -> None:
        request = {
            "input": codec.dump(screen.command),
            "edited": list(map(codec.dump, screen.edited)),
            "late": list(map(codec.dump, screen.late)),
        }
        try:
            self._stepper.screened(
                codec.load(await self._call(_wire.SCREEN, request), inputs.Input)
            )
        except RhoError as error:
            self._stepper.reject(error)

    async def _append(self, lines: list[Json]) -> None:
        """An attempt that finds the entries there already counts as a success."""
        try:
            labels = self._stepper.state.setup.labels
            await self._call(_wire.APPEND, {"entries": lines, "labels": labels})
        except RhoError as error:
            self._stale = True
            return self._stepper.store_failed(error, str(error))
        self._stepper.stored()

    def _publish(self, told: stepper.Tell) -> None:
        step, error = told.step, told.error
        if told.begins_job:
            self._job = {"id": _id(told.senders[0]), "position": self._feed.end}
            if told.senders[0] and told.senders[0].get("arguments"):
                self._job["arguments"] = True  # Its reader needs calls' arguments as they stream.
            output_tool = told.before.setup.output_tool
            self._feed.add("begin", {"id": self._job["id"], "output_tool": output_tool})
        for entry in step.entries:
            self._feed.add("entry", to_json(entry))
        for event in step.events:
            self._feed.add("event", to_json(event))
            self._blocked_at = None
        if not isinstance(told.input, inputs.Progress):
            self._effects.follow(step.state)
        if self._idle and (told.begins_job or told.before.phase != "idle"):
            end: Json = {"usage": astuple(step.state.run.usage), "error": _as_json(error)}
            if step.state.revision > 1:  # The feed's size is part of what a replay must match.
                dump = pending_as_at_revision_2 if step.state.revision == 2 else codec.dump
                end["pending"] = list(map(dump, core.pending_calls(step.state)))
            self._feed.add("end", end)
            error = None
        for sender in told.senders:
            self._answer(sender, error)

    def _answer(self, message: Json | None, error: Exception | None) -> None:
        if _id(message):
            self._feed.add("answer", {"id": _id(message), "error": _as_json(error)})

    async def _call(self, activity: str, request: Json) -> Any:
        retries = RetryPolicy(
            initial_interval=timedelta(seconds=0.25),
            maximum_interval=timedelta(seconds=5),
            maximum_attempts=_ATTEMPTS[activity],
        )
        try:
            return await workflow.execute_activity(
                activity,
                _wire.payload({"session": self._session_id, **request}),
                start_to_close_timeout=timedelta(minutes=5),
                heartbeat_timeout=timedelta(seconds=self._effects.intervals.lost_after),
                retry_policy=retries,
            )
        except ActivityError as error:
            kind = error.cause.type if isinstance(error.cause, ApplicationError) else None
            raise _ERRORS.get(kind or "", SessionError)(explain(error)) from None

    def _carry(self) -> Json:
        """All that the next workflow run needs. Temporal loses no signal between the two runs."""
        current = self._stepper
        return {
            "session": self._session_id,
            "state": None if current.needs_setup else codec.dump(current.state),
            "stale": self._stale,
            "inbox": [each.sender or {"input": codec.dump(each.input)} for each in current.inbox],
            "unstarted": [codec.dump(effect) for effect in current.unstarted],
            "job": self._job,
            "blocked_at": self._blocked_at,
            "feed": self._feed.close(workflow.info().run_id),
            "mailbox": self._mailbox.carry(),
            "choices": self._choices,
            "turn_choices": self._turn_choices,
            "intervals": self._effects.intervals,
        }


def _id(message: Json | None) -> str | None:
    return message.get("id") if message else None


def _as_json(error: Exception | None) -> Json | None:
    return None if error is None else {"type": type(error).__name__, "message": str(error)}
