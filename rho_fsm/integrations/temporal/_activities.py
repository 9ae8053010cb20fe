"""The activities that workflows call. They use the same adapters as the asyncio driver."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from attrs import evolve
from temporalio import activity
from temporalio.common import RawValue

from rho_fsm import limits
from rho_fsm.answers import PendingCall
from rho_fsm.base.replace import replace
from rho_fsm.base.text import clip, describe
from rho_fsm.core import LATEST_REVISION, State, codec, effects, inputs, stored_call
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError, RefusedError, SessionError
from rho_fsm.formats.codec import from_json
from rho_fsm.integrations.temporal import _errands, _wire
from rho_fsm.integrations.temporal._attending import SelfCancelledError, WindUp, attend, is_disowned
from rho_fsm.integrations.temporal._claims import Claim
from rho_fsm.integrations.temporal._relay import Relay
from rho_fsm.integrations.temporal._served import Served
from rho_fsm.integrations.temporal._wire import Intervals, Json
from rho_fsm.messages import AssistantMessage, ToolCall, ToolOutput
from rho_fsm.runtime.driving import judging, model_call, tool_call
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.gates import ParentGate
from rho_fsm.runtime.driving.screening import check_edits, with_checked_message
from rho_fsm.runtime.driving.tool_call import failed_outcome
from rho_fsm.runtime.driving.tool_context import CallContext

if TYPE_CHECKING:
    from rho_fsm.integrations.temporal._database import Database, LargePayloads

CallEffect = TypeVar("CallEffect", effects.CheckCall, effects.RunTool)

# Seconds allowed for storing a finished outcome, so that a stop does not discard it.
_STORING_GRACE = 5


class Activities:
    def __init__(
        self, served: Served, intervals: Intervals, database: "Database", payloads: "LargePayloads"
    ) -> None:
        self._served, self._adapters, self._toolset = served, served.adapters, served.toolset
        self._intervals, self._database, self._payloads = intervals, database, payloads

    @property
    def all(self) -> list[Callable[..., Any]]:
        return [
            self.open,
            self.screen,
            self.choose,
            self.append,
            self.call_model,
            self.check_call,
            self.judge,
            self.run_tool,
            self.errand,
        ]

    @activity.defn(name=_wire.OPEN)
    async def open(self, request: Json) -> RawValue:
        def read() -> Json:
            to_write, given = request.get("to_write", True), request.get("given_labels", {})
            stored = session.load() if given or self._served.setup.labels else ()
            served = self._served.labelled(self._served.labels_of(stored, given, to_write))
            log = session.load_as_writer(served.adapters.ledger_log) if to_write else session.load()
            try:
                setup = served.setup_for(request.get("choices", {}))
            except ConfigError:  # The chosen model can no longer be served.
                if not request["choosing"]:
                    raise
                setup = served.setup
            rules = _wire.digest_of_rules(setup)
            current, supported = request.get("revisions", (1, 1))
            revision = min(supported, LATEST_REVISION)
            changed = (
                request["known"] != [log[-1].id if log else None]
                or request.get("rules", rules) != rules
                or revision > current
            )
            outline = served.adapters.outline_of(log if changed else (), served.setup)
            state = State(setup, outline, revision=revision, session=request["session"])
            return {"state": codec.dump(state), "changed": changed, "intervals": self._intervals}

        session = self._database.session(request["session"])
        return _wire.payload(await attend(self._database.call(read), self._intervals))

    @activity.defn(name=_wire.SCREEN)
    async def screen(self, request: Json) -> RawValue:
        async def screened() -> inputs.Command:
            command: inputs.Command = codec.load(request["input"], inputs.Input)
            edited = codec.load(request["edited"], list[PendingCall])
            check_edits(self._adapters.offers[self._toolset].tools, edited)
            if late := codec.load(request.get("late", ()), list[ToolCall]):
                context = self._adapters.context(request["session"], await self._log(request))
                return await tool_call.with_late_results_seen(
                    self._adapters, command, late, context
                )
            check = self._adapters.check_input
            if check and isinstance(command, inputs.Prompt | inputs.Steer | inputs.FollowUp):
                try:
                    return await with_checked_message(check, command)
                except Exception as error:  # The client may not have the exception's class.
                    raise RefusedError(f"the message was refused: {describe(error)}") from None
            return command

        return _wire.payload(codec.dump(await attend(screened(), self._intervals)))

    @activity.defn(name=_wire.CHOOSE)
    async def choose(self, request: Json) -> RawValue:
        async def chosen() -> Json:
            choices, change = request["choices"], request["set"]
            command = self._served.command_for(choices, change)
            return {"input": codec.dump(command), "choices": choices | change}

        return _wire.payload(await attend(chosen(), self._intervals))

    @activity.defn(name=_wire.APPEND)
    async def append(self, request: Json) -> None:
        entries = cast(list[Entry], [from_json(entry) for entry in request["entries"]])
        session = self._database.session(request["session"])
        appended = self._database.call(session.append, entries, self._for(request).ledger_log)
        await attend(appended, self._intervals)

    @activity.defn(name=_wire.CALL_MODEL)
    async def call_model(self, request: Json) -> RawValue:
        effect = codec.load(request["effect"], effects.Effect)
        relay, session_id = Relay(effect.id, self._intervals.progress), request["session"]
        relay.wants_arguments = request.get("arguments") or self._adapters.policy.stream_tool_calls
        session = self._database.session(session_id)

        async def call() -> inputs.Outcome:
            adapters, toolset = self._served.offering(request.get("choices", {}))
            is_turn = isinstance(effect, effects.CallModel)
            ours = replace(effect, toolset=toolset) if is_turn else effect
            conversation = session.conversation(await self._log(request), request["entry"])
            return await model_call.call_model(
                adapters, conversation, ours, relay, session_id, session.request_cache
            )

        return await self._answer(effect, call(), relay)

    @activity.defn(name=_wire.CHECK_CALL)
    async def check_call(self, request: Json) -> RawValue:
        effect: effects.CheckCall = codec.load(request["effect"], effects.Effect)

        async def check() -> inputs.Outcome:
            whole, context, _ = await self._restore_effect(effect, request)
            return await tool_call.check_call(self._adapters, whole, context)

        return await self._answer(effect, check(), Relay(effect.id, self._intervals.progress))

    @activity.defn(name=_wire.JUDGE)
    async def judge(self, request: Json) -> RawValue:
        effect = codec.load(request["effect"], effects.Effect)
        ours = (
            replace(effect, toolset=self._toolset) if type(effect) is effects.Evaluate else effect
        )
        read_log = functools.partial(self._log, request)
        judged = judging.judge(self._for(request), request["session"], ours, read_log)
        return await self._answer(effect, judged, Relay(effect.id, self._intervals.progress))

    @activity.defn(name=_wire.RUN_TOOL)
    async def run_tool(self, request: Json) -> RawValue:
        effect: effects.RunTool = codec.load(request["effect"], effects.Effect)
        relay = Relay(effect.id, self._intervals.progress)
        tool = self._served.setup.toolset.find(effect.call.name)
        may_repeat = tool is not None and (tool.idempotent or tool.external)
        begun: tuple[CallContext, Claim] | None = None

        async def run() -> inputs.Outcome:
            nonlocal begun
            try:
                whole, context, reply = await self._restore_effect(effect, request)
                claim = Claim(self._database, request["session"], reply, whole)
                async with claim.alone():
                    if not may_repeat and not await claim.is_first():
                        return failed_outcome(effect, _wire.WORKER_LOST)
                    begun = context, claim
                    return await self._invoke(whole, context, relay)
            except SessionError:
                if activity.info().attempt > 1 or request.get("reset"):
                    raise  # An earlier attempt may have run it.
                output = ToolOutput(
                    "This call was not run: its session could not be read.", is_error=True
                )
                return inputs.ToolFinished(effect.id, output, cause="unavailable")

        async def wind_up() -> None:
            if begun is None:  # The tool has not begun, so it needs no grace period.
                return
            context, claim = begun
            context.stop()
            await asyncio.sleep(self._adapters.policy.stop_grace)
            # A thread cannot be cancelled, so the next call would overlap with an abandoned one.
            if is_disowned():
                await claim.until_nobody_waits()

        return await self._answer(effect, run(), relay, wind_up)

    @activity.defn(name=_wire.ERRAND)
    async def errand(self, request: Json) -> bytes:
        async def answer() -> bytes:
            log = await self._log(request)
            if "question" not in request:
                return _errands.piece_of_log(log, request["index"], request["skip"])
            run = self._served.side_run(request["choices"], log, request["question"])
            return await _errands.answer_of(run)

        return await attend(answer(), self._intervals)

    def _for(self, request: Json) -> Adapters:
        return self._served.labelled(request.get("labels", {})).adapters

    async def _log(self, request: Json) -> Sequence[Entry]:
        return await self._database.call(self._database.session(request["session"]).load)

    async def _restore_effect(
        self, effect: CallEffect, request: Json
    ) -> tuple[CallEffect, CallContext, Entry]:
        """Rebuild a tool effect that the workflow sent without its arguments.

        Returns the effect with its arguments and this worker's toolset, the call's context, and the
        reply that made the call.
        """
        log = await self._log(request)
        start = self._database.session(request["session"]).index_of(log, request["entry"])
        call = stored_call(log[start:], effect.call.id)
        context = self._for(request).context(request["session"], log, call.id)
        return replace(effect, call=call, toolset=self._toolset), context, log[start]

    async def _invoke(
        self, effect: effects.RunTool, context: CallContext, relay: Relay
    ) -> inputs.Outcome:
        context.update, context.caught_up = relay.update, relay.caught_up
        context.gate = ParentGate(effect.id, relay.add, relay.verdict, activity.info().attempt)
        context.report_spending_to(lambda usage: relay.add(inputs.ToolSpent(effect.id, usage)))
        outcome = await tool_call.run_tool(self._adapters, effect, context)
        if isinstance(outcome, inputs.ToolSuspended):
            return outcome
        # Clip the text now. The core clips it too, but only after Temporal has stored all of it.
        whole = outcome.output.text
        is_read = self._served.setup.rulebook.reads_result(effect.call.name)
        if is_read and len(whole) <= limits.FACT_CHARS:
            return outcome
        text = clip(whole, self._adapters.policy.max_tool_output)
        return replace(outcome, output=evolve(outcome.output, text=text), clipped=text != whole)

    async def _answer(
        self,
        effect: effects.Effect,
        work: Coroutine[Any, Any, inputs.Outcome],
        relay: Relay,
        wind_up: WindUp | None = None,
    ) -> RawValue:
        sending = asyncio.create_task(relay.send_until_cancelled())
        try:
            outcome = await attend(work, self._intervals, wind_up)
        except SelfCancelledError as error:
            outcome = failed_outcome(effect, error.message)
        finally:
            sending.cancel()
        answer = {"progress": relay.batch(), "outcome": codec.dump(outcome)}
        if isinstance(effect, effects.CallModel) and isinstance(outcome, inputs.ModelReplied):
            calls = AssistantMessage(outcome.reply.content).calls
            answer["checks"] = list(map(self._early_check, calls))
        grace = functools.partial(asyncio.sleep, _STORING_GRACE)
        return await attend(self._payloads.put_aside(_wire.payload(answer)), self._intervals, grace)

    def _early_check(self, call: ToolCall) -> Json | None:
        """Check a call now if that needs no hook, which saves a separate activity later."""
        effect = effects.CheckCall(0, call, self._toolset)
        known = call.name in self._adapters.offers[self._toolset].tools
        if not known or call.malformed or tool_call.needs_hooks(self._adapters, effect):
            return None
        return dict(codec.dump(tool_call.validate(self._adapters, effect)))
