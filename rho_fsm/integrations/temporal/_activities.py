"""What a worker does for workflows: the asyncio driver's own adapters, behind activities."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar, cast

from attrs import evolve
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from rho_fsm._driving import model_call, tool_call
from rho_fsm._driving.adapters import Adapters
from rho_fsm._driving.hooks import resolved
from rho_fsm._driving.screening import check_edits, with_checked_text
from rho_fsm._driving.tool_call import CLEANUP_SECONDS, failed_outcome
from rho_fsm._driving.tool_context import CallContext
from rho_fsm._text import clip, describe
from rho_fsm.codec import from_json
from rho_fsm.core import (
    LATEST_REVISION,
    PendingCall,
    Setup,
    State,
    codec,
    effects,
    inputs,
    stored_call,
)
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError, RhoError, SessionError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._relay import Relay
from rho_fsm.integrations.temporal._sessions import OvertakenError
from rho_fsm.integrations.temporal._wire import Json
from rho_fsm.messages import ToolOutput

if TYPE_CHECKING:
    from rho_fsm.integrations.temporal._database import Database

T = TypeVar("T")
CallEffect = TypeVar("CallEffect", effects.CheckCall, effects.RunTool)


class Activities:
    def __init__(self, adapters: Adapters, setup: Setup, database: "Database") -> None:
        self._adapters, self._setup, self._database = adapters, setup, database
        self._toolset = setup.toolset.version

    @property
    def all(self) -> list[Callable[..., Any]]:
        return [
            self.open,
            self.screen,
            self.append,
            self.call_model,
            self.check_call,
            self.run_tool,
        ]

    @activity.defn(name=_wire.OPEN)
    async def open(self, request: Json) -> RawValue:
        def read() -> Json:
            log, rules = session.load_as_writer(), _wire.digest_of_rules(self._setup)
            current, supported = request.get("revisions", (1, 1))
            revision = min(supported, LATEST_REVISION)
            changed = (
                request["known"] != [log[-1].id if log else None]
                or request.get("rules", rules) != rules
                or revision > current
            )
            outline = self._adapters.outline_of(log if changed else (), self._toolset)
            state = State(self._setup, outline, revision=revision, session=request["session"])
            return {"state": codec.dump(state), "changed": changed}

        session = self._database.session(request["session"])
        return _wire.payload(await _attend(self._database.call(read)))

    @activity.defn(name=_wire.SCREEN)
    async def screen(self, request: Json) -> RawValue:
        async def screened() -> inputs.Command:
            command: inputs.Command = codec.load(request["input"], inputs.Input)
            edited = codec.load(request["edited"], list[PendingCall])
            check_edits(self._adapters.offers[self._toolset].tools, edited)
            check = self._adapters.check_input
            if check and isinstance(command, inputs.Prompt | inputs.Steer | inputs.FollowUp):
                try:
                    return with_checked_text(command, await resolved(check(command.text)))
                except Exception as error:  # The client may not have the exception's class.
                    raise RefusedError(f"the message was refused: {describe(error)}") from None
            return command

        return _wire.payload(codec.dump(await _attend(screened())))

    @activity.defn(name=_wire.APPEND)
    async def append(self, request: Json) -> None:
        entries = cast(list[Entry], [from_json(entry) for entry in request["entries"]])
        session = self._database.session(request["session"])
        await _attend(self._database.call(session.append, entries))

    @activity.defn(name=_wire.CALL_MODEL)
    async def call_model(self, request: Json) -> RawValue:
        effect = codec.load(request["effect"], effects.Effect)
        if isinstance(effect, effects.CallModel):
            effect = evolve(effect, toolset=self._toolset)
        relay, session_id = Relay(effect.id), request["session"]
        relay.wants_arguments = self._adapters.policy.stream_tool_calls
        session = self._database.session(session_id)

        async def call() -> inputs.Outcome:
            log = await self._database.call(session.load)
            conversation = session.conversation(log, request["entry"])
            return await model_call.call_model(
                self._adapters, conversation, effect, relay, session_id, session.request_cache
            )

        return await _answer(effect, call(), relay)

    @activity.defn(name=_wire.CHECK_CALL)
    async def check_call(self, request: Json) -> RawValue:
        effect: effects.CheckCall = codec.load(request["effect"], effects.Effect)

        async def check() -> inputs.Outcome:
            return await tool_call.check_call(self._adapters, *await self._whole(effect, request))

        return await _answer(effect, check(), Relay(effect.id))

    @activity.defn(name=_wire.RUN_TOOL)
    async def run_tool(self, request: Json) -> RawValue:
        effect: effects.RunTool = codec.load(request["effect"], effects.Effect)
        relay, context = Relay(effect.id), None

        async def run() -> inputs.Outcome:
            nonlocal context
            try:
                whole, context = await self._whole(effect, request)
                if not await self._may_run(effect.call.name):
                    return failed_outcome(effect, _wire.WORKER_LOST)
            except SessionError as error:
                if activity.info().attempt > 1:  # An earlier attempt may have run it.
                    raise
                output = ToolOutput(f"This call was not run: {error}", is_error=True)
                return inputs.ToolFinished(effect.id, output)
            context.update = lambda partial: relay.add(inputs.ToolProgress(effect.id, partial))
            context.caught_up = relay.caught_up
            context.report_spending_to(lambda usage: relay.add(inputs.ToolSpent(effect.id, usage)))
            return await tool_call.run_tool(self._adapters, whole, context)

        def wind_up() -> float:
            if context is None:  # The tool has not begun, so it needs no grace.
                return 0
            context.stop()
            return self._adapters.policy.stop_grace

        return await _answer(effect, run(), relay, wind_up)

    async def _may_run(self, name: str) -> bool:
        """Of an activity's attempts, only the first to get here runs a tool, unless idempotent."""
        tool, info = self._setup.toolset.find(name), activity.info()
        if tool and tool.idempotent:
            return True
        return await self._database.claim(f"{info.workflow_run_id}/{info.activity_id}")

    async def _whole(self, effect: CallEffect, request: Json) -> tuple[CallEffect, CallContext]:
        """The effect with its call's arguments and for this worker's tools, and its context."""
        session = self._database.session(request["session"])
        log = await self._database.call(session.load)
        call = stored_call(log[session.index_of(log, request["entry"]) :], effect.call.id)
        context = self._adapters.context(request["session"], log, call.id)
        return evolve(effect, call=call, toolset=self._toolset), context


def _no_grace() -> float:
    return 0


class _SelfCancelledError(ApplicationError):
    """The user's code raised `CancelledError`, though nothing had cancelled it."""


async def _answer(
    effect: effects.Effect,
    work: Coroutine[Any, Any, inputs.Outcome],
    relay: Relay,
    wind_up: Callable[[], float] = _no_grace,
) -> RawValue:
    sending = asyncio.create_task(relay.send_until_cancelled())
    try:
        outcome = await _attend(work, wind_up)
    except _SelfCancelledError as error:
        outcome = failed_outcome(effect, error.message)
    finally:
        sending.cancel()
    return _wire.payload({"progress": relay.batch(), "outcome": codec.dump(outcome)})


async def _attend(work: Coroutine[Any, Any, T], wind_up: Callable[[], float] = _no_grace) -> T:
    """Do `work` while showing that this worker lives. If cancelled, give it `wind_up()` seconds.

    It fails only with a short message: Temporal would put a traceback in the history.
    """
    task, beating = asyncio.create_task(work), asyncio.create_task(_beat())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task], timeout=wind_up())
        if task.cancel():
            await asyncio.wait([task], timeout=CLEANUP_SECONDS)
            why = "its worker was shut down" if activity.is_worker_shutdown() else "it was stopped"
            raise ApplicationError(why) from None
    finally:
        beating.cancel()
    if task.cancelled():
        raise _SelfCancelledError("it was cancelled")
    if error := task.exception():
        raise ApplicationError(
            clip(str(error) if isinstance(error, RhoError) else describe(error), 2000),
            type=type(error).__name__,
            non_retryable=isinstance(error, OvertakenError | RefusedError),
        )
    return task.result()


async def _beat() -> None:
    while True:
        # Twice as often as the worker sends them, so that it always has one to send.
        await asyncio.sleep(_wire.HEARTBEAT_SECONDS / 2)
        activity.heartbeat()
