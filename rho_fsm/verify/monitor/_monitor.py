"""Checks all the invariants: those of the events, and those that also need inputs and effects.

The monitor tracks queues, approvals, rules and cost itself, and never reads the core's state.
"""

from collections.abc import Sequence
from typing import Annotated, Self

from msgspec import Struct, field

from rho_fsm import events
from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core import (
    LATEST_REVISION,
    Setup,
    Step,
    ToolInfo,
    Toolset,
    build_messages,
    effects,
    inputs,
)
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.messages import AssistantMessage, Message, ToolResultMessage, UserMessage
from rho_fsm.policy import Policy
from rho_fsm.rules.rule import Rule
from rho_fsm.verify.monitor._call_monitor import CallMonitor, Seen, Terms
from rho_fsm.verify.monitor._event_monitor import EventMonitor, fork
from rho_fsm.verify.monitor._history import Receive, as_written
from rho_fsm.verify.monitor._queue_monitor import QueueMonitor
from rho_fsm.verify.monitor._violation import Violation, expect

_CALL_EFFECTS = (effects.RunTool, effects.CheckCall, effects.Evaluate, effects.Reserve)
_OUTLAST_A_STOP = (effects.RunTool, effects.Settle)
_WORK = (effects.CallModel, effects.Summarize, effects.RunTool)


class Monitor(Struct):
    """Give it each input with its step, and each effect as it starts. It raises `Violation`.

    The fields up to and including `queues` must survive a crash. The rest belong to one process.
    """

    policy: Annotated[Policy, NOT_IN_KEY]
    toolsets: tuple[Toolset, ...]
    calls: CallMonitor
    # The explorer's key has its own summary of these two, and of `outstanding`.
    log: Annotated[tuple[Entry, ...], NOT_IN_KEY] = ()
    ran: Annotated[tuple[tuple[str, str], ...], NOT_IN_KEY] = ()  # Reply and call ids.
    queues: QueueMonitor = field(default_factory=QueueMonitor)

    order: EventMonitor = field(default_factory=EventMonitor)
    outstanding: Annotated[tuple[effects.Effect, ...], NOT_IN_KEY] = ()
    stop: str | None = None
    pausing: bool = False
    calls_wait: bool = False  # The last turn left its calls without results.
    store_failed: bool = False
    asked_model: bool = False
    free_turns: int = 0
    spent: float = 0.0
    tokens: int = 0

    @classmethod
    def of(
        cls,
        setup: Setup,
        log: Sequence[Entry] = (),
        revision: int = LATEST_REVISION,
        claims: Sequence[Rule] = (),
    ) -> Self:
        """`claims` are checked like the setup's rules, though the core does not enforce them."""
        terms = Terms(setup.rules, tuple(claims), setup.gate, setup.output_tool, revision)
        monitor = cls(setup.policy, (setup.toolset,), CallMonitor.of(terms, (), as_written))
        monitor.adopt(log)
        return monitor

    def adopt(self, log: Sequence[Entry], receive: Receive = as_written) -> None:
        """Take over a log that this monitor may not have seen being written."""
        if len(log) == len(self.log):
            return
        unstored = self.queues.notices[len(self.queues.notices) - self.queues.unstored_notices :]
        self.log, self.queues = tuple(log), QueueMonitor.of(log)
        self.queues.notices += unstored
        self.calls = CallMonitor.of(self.calls.terms, log, receive)

    @property
    def durable(self) -> bool:
        """Whether queued messages are stored, and subscribers are heard between turns."""
        return self.calls.terms.revision > 1

    @property
    def busy(self) -> bool:
        return self.order.in_run or self.order.compacting

    @property
    def asking(self) -> list[str]:
        """The calls of the turn's reply that wait for approval."""
        asked = (call_id for call_id, stage in self.order.calls if stage == "asked")
        return [call_id for call_id in asked if not self.calls.consent(call_id).is_given]

    def fork(self) -> Self:
        order, queues, calls = fork(self.order), replace(self.queues), replace(self.calls)
        return replace(self, order=order, queues=queues, calls=calls)

    def after_crash(self, toolset: Toolset | None = None) -> Self:
        """A monitor for the next process, which has only the log, and perhaps other tools."""
        toolsets = self.toolsets if toolset is None else (toolset,)
        twin = type(self)(self.policy, toolsets, self.calls.after_crash(), self.log, self.ran)
        if self.durable:
            twin.queues = self.queues.after_crash()
        return twin

    def see(self, input: inputs.Input, step: Step) -> None:
        failure = input if isinstance(input, inputs.StoreFailed) else None
        if failure:
            quiet = not step.effects and (failure.landed or not step.entries)
            expect(quiet, "stored-before-told", "nothing stored or started after a failed store")
            self.store_failed, input = not failure.landed, failure.input
        stored = not self.store_failed
        answered = self._answered_by(input)
        self._see_input(input, step, answered)
        if not isinstance(input, inputs.Progress):
            self._see_calls(input, step, answered, lost=bool(failure))
        if failure:
            self.store_failed = True
            for command in failure.arrived:
                self._see_input(command, step, None)
        self.log += step.entries
        turn_ended = False
        keeps_unsent = self.policy.keep_unsent and any(e.type == "agent_end" for e in step.events)
        for event in step.events:
            self.order.see(event)
            self._see_event(event, stored, getattr(input, "at", 0), keeps_unsent)
            if self.durable and event.type == "turn_start" and event.turn > 1:
                expect(not turn_ended, "quiet-after-stop", "subscribers to be heard between turns")
            turn_ended = turn_ended or event.type == "turn_end"
        for effect in step.effects:
            if isinstance(effect, effects.CallModel) and _starts_a_turn(step):
                expect(not self.calls.untold, "outcomes-true", "the model to hear each resolution")
            self.starts(effect)
            self._see_effect(effect)
        self._finish_step(input, step)

    def starts(self, effect: effects.Effect) -> None:
        """Check an effect as a driver starts it. Commands may have arrived since its step."""
        allowed = self.stop != "now" or not isinstance(effect, _WORK)
        expect(allowed, "quiet-after-stop", f"no {type(effect).__name__} to start after a stop")

    def finish(self) -> None:
        expect(not self.busy, "always-ends", "the run to reach idle")
        self.order.finish()

    def _answered_by(self, input: inputs.Input) -> effects.Effect | None:
        if not isinstance(input, inputs.Outcome):
            return None
        return next((each for each in self.outstanding if each.id == input.effect), None)

    def _see_calls(
        self, input: inputs.Input, step: Step, answered: effects.Effect | None, lost: bool
    ) -> None:
        if isinstance(answered, effects.CheckCall):
            tools = [self._tool(answered.call.name, answered.toolset)]
        else:
            tools = [tool for toolset in self.toolsets for tool in toolset.tools]
        failed = self.store_failed or lost
        # A refused command leaves no trace, and neither does a result that must wait for a slot.
        is_due = (
            isinstance(input, inputs.GiveResult) and (input.call_id, "sent") in self.order.calls
        )
        taken = not self.store_failed and (any(step[1:]) or is_due)
        self.calls.see(Seen(input, step, answered, tools, self.outstanding, taken, failed))

    def _see_input(self, input: inputs.Input, step: Step, answered: effects.Effect | None) -> None:
        if isinstance(input, inputs.ChildAsks | inputs.ChildEnded):
            return None  # The sub-agent's tool goes on.
        if isinstance(input, inputs.Outcome):
            return self._see_outcome(input, answered)
        self.queues.take(input, step, self.busy, self.store_failed)
        match input:
            case inputs.Stop(after_turn) if self.busy and self.stop != "now":
                self.stop = "after_turn" if after_turn else "now"
                if not after_turn:
                    going_on = (e for e in self.outstanding if isinstance(e, _OUTLAST_A_STOP))
                    self.outstanding = tuple(going_on)
            case inputs.Pause() if self.busy:
                self.pausing = True
            case inputs.ToolSpent(effect, usage) if any(e.id == effect for e in self._running()):
                self._spend(usage.cost, usage.total)
            case inputs.SetTools(toolset):
                self.toolsets += (toolset,)

    def _see_outcome(self, outcome: inputs.Outcome, effect: effects.Effect | None) -> None:
        self.outstanding = tuple(each for each in self.outstanding if each is not effect)
        match effect, outcome:
            case (effects.CallModel() | effects.Summarize(), _):
                assert isinstance(outcome, inputs.ModelReplied | inputs.ModelFailed)
                usage = (
                    outcome.usage
                    if isinstance(outcome, inputs.ModelFailed)
                    else outcome.reply.usage
                )
                price = effect.model.price
                self._spend((price.charge(usage) if price else usage).cost, usage.total)
            case effects.RunTool(_, call), inputs.ToolSuspended() if not self.store_failed:
                # The call will be resumed, so running it again is allowed.
                self.ran = tuple(each for each in self.ran if each[1] != call.id)

    def _spend(self, cost: float | None, tokens: int) -> None:
        self.spent += cost or 0.0
        self.tokens += 0 if self.policy.max_tokens is None else tokens

    def _see_event(self, event: events.Event, stored: bool, now: int, keeps_unsent: bool) -> None:
        match event.type:
            case "message_start":
                if not (event.entry.type == "message" and event.entry.message.role == "assistant"):
                    self._expect_stored(event.entry)
            case "message_end":
                self._expect_stored(event.entry)
                if isinstance(event.entry, NoticeEntry):
                    self.queues.deliver_notice(event.entry.text, keeps_unsent)
                else:
                    self._deliver(event.entry, stored)
            case "compaction":
                self._expect_stored(event.entry)
            case "tool_approval_request" if stored and self.durable:
                self.calls.requested(event, now)
            case "tool_execution_end":
                self._end_call(event.id)
            case "queue":
                self.queues.reported = (tuple(event.steering), tuple(event.follow_up))
            case "agent_start":
                self.queues.run_starts(not stored)
                # Keep a stop that came during the compaction before this run.
                self.stop = self.stop and "now"
            case "turn_start":
                first = event.turn == 1
                closes = self.calls_wait and self.stop == "now"
                self.free_turns += closes
                expect(
                    first or closes or not self.stop, "quiet-after-stop", "no new turn after a stop"
                )
                most = self.policy.max_iterations + self.free_turns
                expect(event.turn <= most, "caps-hold", f"at most {most} turns")
            case "turn_end":
                self._end_turn(event)
            case "agent_end":
                if keeps_unsent and self.durable and not self.store_failed:
                    kept = set(event.unsent) <= set(self.queues.prompt)
                    expect(kept, "nothing-lost", "each stored message to be kept as a notice")
                self.queues.run_ends(event, self.calls_wait, self.durable and self.store_failed)
                self._expect_reason(event.reason)

    def _expect_reason(self, reason: events.EndReason) -> None:
        if reason == "done":
            self.calls.run_is_done()
        expect(self.stop or reason != "stopped", "quiet-after-stop", "a stop in a stopped run")
        if self.calls_wait and self.calls.terms.revision > 2 and reason != "error":
            expect(self.stop != "now", "quiet-after-stop", "a stop to end the calls that wait")
            expect(reason == "paused", "tool-brackets", "a run whose calls wait to end as paused")

    def _end_call(self, call_id: str) -> None:
        """The call's effects are over, with those for its sub-agent's calls."""
        self.calls.call_ends(call_id)
        self.outstanding = tuple(
            each
            for each in self.outstanding
            if not (
                isinstance(each, _CALL_EFFECTS) and f"{each.call.id}/".startswith(f"{call_id}/")
            )
        )

    def _end_turn(self, event: events.TurnEnd) -> None:
        may_pause = self.pausing and self.stop != "now" and not self.store_failed
        whole = may_pause or not self.order.paused
        expect(whole, "tool-brackets", "every call to start and end, unless paused")
        self.calls_wait = self.order.paused
        self.outstanding = ()
        self.calls.turn_ends(self.store_failed)

    def _expect_stored(self, entry: Entry) -> None:
        if not self.store_failed and entry not in reversed(self.log):
            raise Violation("stored-before-told", f"entry {entry.id} in the log before it is told")

    def _deliver(self, entry: MessageEntry, stored: bool) -> None:
        if isinstance(entry.message, AssistantMessage):
            self.free_turns += not self.asked_model  # A recovery turn.
            if self.durable and self.asked_model and entry.message.calls:
                self._expect_new_ids(entry.id, entry.message)
        elif isinstance(entry.message, UserMessage):
            expect(stored, "nothing-lost", "a message not stored to come back unsent")
            self.queues.deliver(entry.message.text)

    def _expect_new_ids(self, entry_id: str, reply: AssistantMessage) -> None:
        """Check that call ids are new, or an earlier call's approval could apply to a later one."""
        earlier = [e.message for e in self.log if isinstance(e, MessageEntry) and e.id != entry_id]
        used = {call.id for each in earlier if each.role == "assistant" for call in each.calls}
        fresh = used.isdisjoint(call.id for call in reply.calls)
        expect(fresh, "approval-first", "a call's id never to be used twice in a session")

    def _see_effect(self, effect: effects.Effect) -> None:
        if not isinstance(effect, effects.AnswerChild):
            self.outstanding += (effect,)
        if isinstance(effect, effects.RunTool):
            self._run_tool(effect)
        elif isinstance(effect, effects.CallModel | effects.Summarize):
            cap, most = self.policy.max_cost, self.policy.max_tokens
            expect(cap is None or self.spent < cap, "caps-hold", "no call once max_cost is reached")
            expect(most is None or self.tokens < most, "caps-hold", "no call past max_tokens")
        if isinstance(effect, effects.CallModel):
            self.asked_model = True
            check_context(build_messages(self.log, effect.model, effect.prompt_hash))

    def _run_tool(self, effect: effects.RunTool) -> None:
        call, reply = effect.call, self.order.reply
        tool = self._tool(call.name, effect.toolset)
        started = dict(self.order.calls).get(call.id) in ("started", "suspended")
        expect(started and tool.name, "tool-brackets", "a known, started call to run")
        assert reply is not None and isinstance(reply.message, AssistantMessage)

        if not (tool.idempotent or tool.external):
            first = (reply.id, call.id) not in self.ran
            expect(first, "at-most-once", f"call {call.id!r} not to run again")
            self.ran += ((reply.id, call.id),)
        alone = any(self._tool(c.name, effect.toolset).exclusive for c in reply.message.calls)
        most = 1 if alone else self.policy.max_tool_concurrency
        expect(len(self._running()) <= most, "caps-hold", f"at most {most} tools to run at once")

    def _tool(self, name: str, version: int) -> ToolInfo:
        """The tool with this name, or a nameless placeholder if the toolset has no such tool."""
        toolset = next(each for each in reversed(self.toolsets) if each.version == version)
        return next((tool for tool in toolset.tools if tool.name == name), ToolInfo(""))

    def _running(self) -> list[effects.Effect]:
        return [effect for effect in self.outstanding if isinstance(effect, effects.RunTool)]

    def _finish_step(self, input: inputs.Input, step: Step) -> None:
        wrote = not self.store_failed and bool(step.events or isinstance(input, inputs.Notify))
        self.queues.settle(self.busy, self.durable and self.store_failed, notices_due=wrote)
        if self.busy:
            outside = any(stage in ("sent", "suspended") for _, stage in self.order.calls)
            waiting = self.outstanding or self.asking or outside
            expect(waiting, "always-ends", "a busy agent to wait for an effect or an approval")
            return
        self.outstanding = ()
        self.pausing = self.calls_wait = self.store_failed = self.asked_model = False
        self.stop, self.free_turns, self.spent, self.tokens = None, 0, 0.0, 0


def _starts_a_turn(step: Step) -> bool:
    return any(event.type == "turn_start" for event in step.events)


def check_context(messages: Sequence[Message]) -> None:
    """Check a request's messages against the invariant `valid-context`."""
    due: list[str] = []
    for message in messages:
        answers = message.call_id if isinstance(message, ToolResultMessage) else None
        wanted = due.pop(0) if due else None
        expected = "no result without its call" if wanted is None else f"the result of {wanted!r}"
        expect(answers == wanted, "valid-context", expected)
        if isinstance(message, AssistantMessage):
            expect(not message.failed, "valid-context", "no failed reply in a request")
            due = [call.id for call in message.calls]
    expect(not due, "valid-context", "each call to be followed by its result")
