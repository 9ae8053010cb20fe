"""All sixteen invariants: those of the events, and the eight that need inputs and effects too.

It keeps its own account of queues, approvals and cost, and never reads the core's state.
"""

import copy
from collections.abc import Sequence
from typing import Self

from attrs import define, field

from rho_fsm import events, limits
from rho_fsm.core import Setup, Step, Toolset, build_messages, effects, inputs
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.messages import AssistantMessage, Message, ToolResultMessage, UserMessage
from rho_fsm.policy import Policy
from rho_fsm.verify._event_monitor import EventMonitor
from rho_fsm.verify._violation import expect

_WORK = (effects.CallModel, effects.Summarize, effects.RunTool)


@define
class Monitor:
    """Give it each input with its step, and each effect as it starts. It raises `Violation`."""

    policy: Policy
    toolsets: tuple[Toolset, ...]
    log: tuple[Entry, ...] = ()
    ran: tuple[tuple[str, str], ...] = ()  # Reply and call ids. Like the log, it outlives a crash.

    order: EventMonitor = field(factory=EventMonitor)
    outstanding: tuple[effects.Effect, ...] = ()
    approved: tuple[str, ...] = ()
    prompt: tuple[str, ...] = ()
    steering: tuple[str, ...] = ()
    follow_up: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    reported: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())  # By the last `queue` event.
    stop: str | None = None
    pausing: bool = False
    store_failed: bool = False
    asked_model: bool = False
    free_turns: int = 0
    spent: float = 0.0

    @classmethod
    def of(cls, setup: Setup, log: Sequence[Entry] = ()) -> Self:
        return cls(setup.policy, (setup.toolset,), tuple(log))

    @property
    def busy(self) -> bool:
        return self.order.in_run or self.order.compacting

    @property
    def asking(self) -> list[str]:
        """The calls that wait for approval."""
        asked = (call_id for call_id, stage in self.order.calls if stage == "asked")
        return [call_id for call_id in asked if call_id not in self.approved]

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.order = copy.copy(self.order)
        return twin

    def after_crash(self) -> Self:
        """A monitor for the next process, which has only the log."""
        return type(self)(self.policy, self.toolsets, self.log, self.ran)

    def see(self, input: inputs.Input, step: Step) -> None:
        if isinstance(input, inputs.StoreFailed):
            self.store_failed, input = True, input.input
            quiet = not (step.entries or step.effects)
            expect(quiet, "stored-before-told", "nothing stored or started after a failed store")
        self._take(input)
        self.log += step.entries
        for event in step.events:
            self.order.see(event)
            self._hear(event)
        for effect in step.effects:
            self.starts(effect)
            self._count(effect)
        self._settle(input, step)

    def starts(self, effect: effects.Effect) -> None:
        """A driver begins `effect`, perhaps some commands after the step that asked for it."""
        allowed = self.stop != "now" or not isinstance(effect, _WORK)
        expect(allowed, "quiet-after-stop", f"no {type(effect).__name__} to start after a stop")

    def finish(self) -> None:
        expect(not self.busy, "always-ends", "the run to reach idle")
        self.order.finish()

    def _take(self, input: inputs.Input) -> None:
        match input:
            case inputs.Prompt(text) | inputs.Steer(text) | inputs.FollowUp(text) if not self.busy:
                self.prompt = (text,)
            case inputs.Steer(text):
                self.steering = (*self.steering, text)[: limits.QUEUED_MESSAGES]
            case inputs.FollowUp(text):
                self.follow_up = (*self.follow_up, text)[: limits.QUEUED_MESSAGES]
            case inputs.Notify(text) if self.busy or not self.store_failed:
                self.notices = (*self.notices, text)[: limits.QUEUED_MESSAGES]
            case inputs.Stop(after_turn) if self.busy and self.stop != "now":
                self.stop = "after_turn" if after_turn else "now"
                if not after_turn:
                    self.outstanding = tuple(self._running())
            case inputs.Pause() if self.busy:
                self.pausing = True
            case inputs.Approve(call_id) if call_id in self.asking:
                self.approved += (call_id,)
            case inputs.Resume(approvals) if not self.busy:
                self.approved = tuple(call_id for call_id, yes in approvals.items() if yes)
            case inputs.ToolSpent(effect, usage) if any(e.id == effect for e in self._running()):
                self.spent += usage.cost or 0.0
            case inputs.SetTools(toolset):
                self.toolsets += (toolset,)
            case _ if isinstance(input, inputs.Outcome):
                self._answer(input)

    def _answer(self, outcome: inputs.Outcome) -> None:
        effect = next((each for each in self.outstanding if each.id == outcome.effect), None)
        self.outstanding = tuple(each for each in self.outstanding if each is not effect)
        if isinstance(effect, effects.CallModel | effects.Summarize):
            assert isinstance(outcome, inputs.ModelReplied | inputs.ModelFailed)
            usage = (
                outcome.usage if isinstance(outcome, inputs.ModelFailed) else outcome.reply.usage
            )
            price = effect.model.price
            self.spent += (price.charge(usage) if price else usage).cost or 0.0

    def _hear(self, event: events.Event) -> None:
        match event:
            case events.MessageStart(MessageEntry(message=AssistantMessage())):
                pass
            case events.MessageStart(entry):
                self._expect_stored(entry)
            case events.MessageEnd(entry):
                self._expect_stored(entry)
                self._deliver(entry)
            case events.Compaction():
                self._expect_stored(event.entry)
            case events.ToolExecutionEnd(call_id):
                self.outstanding = tuple(
                    each
                    for each in self.outstanding
                    if not isinstance(each, effects.RunTool | effects.CheckCall)
                    or each.call.id != call_id
                )
            case events.Queue(steering, follow_up):
                self.reported = (tuple(steering), tuple(follow_up))
            case events.AgentStart() if self.stop:  # Stopped in the manual compaction before it.
                self.stop = "now"
            case events.TurnStart(turn):
                expect(turn == 1 or not self.stop, "quiet-after-stop", "no new turn after a stop")
                most = self.policy.max_iterations + self.free_turns
                expect(turn <= most, "caps-hold", f"at most {most} turns")
            case events.TurnEnd():
                may_pause = self.pausing and self.stop != "now" and not self.store_failed
                whole = may_pause or not self.order.paused
                expect(whole, "tool-brackets", "every call to start and end, unless paused")
                self.outstanding, self.approved = (), ()
            case events.AgentEnd(_, unsent):
                due = [*self.prompt, *self.steering, *self.follow_up]
                expect(unsent == due, "nothing-lost", f"unsent to be {due}, not {unsent}")
                self.prompt = self.steering = self.follow_up = ()

    def _expect_stored(self, entry: Entry) -> None:
        stored = self.store_failed or any(each == entry for each in reversed(self.log))
        expect(stored, "stored-before-told", f"entry {entry.id} in the log before it is told")

    def _deliver(self, entry: MessageEntry | NoticeEntry) -> None:
        if isinstance(entry, NoticeEntry):  # The core has notices of its own too.
            if self.notices[:1] == (entry.text,):
                self.notices = self.notices[1:]
        elif isinstance(entry.message, AssistantMessage):
            self.free_turns += not self.asked_model  # A recovery turn.
        elif isinstance(entry.message, UserMessage):
            expect(
                not self.store_failed, "nothing-lost", "a message not stored to come back unsent"
            )
            head = (entry.message.text,)
            if self.prompt == head:
                self.prompt = ()
            elif self.steering[:1] == head:
                self.steering = self.steering[1:]
            else:
                due = self.follow_up[:1] == head
                expect(
                    due, "nothing-lost", "each message to be delivered once, in its queue's order"
                )
                self.follow_up = self.follow_up[1:]

    def _count(self, effect: effects.Effect) -> None:
        self.outstanding += (effect,)
        if isinstance(effect, effects.RunTool):
            self._run_tool(effect)
        elif isinstance(effect, effects.CallModel | effects.Summarize):
            cap = self.policy.max_cost
            expect(cap is None or self.spent < cap, "caps-hold", "no call once max_cost is reached")
        if isinstance(effect, effects.CallModel):
            self.asked_model = True
            check_context(build_messages(self.log, effect.model, effect.prompt_hash))

    def _run_tool(self, effect: effects.RunTool) -> None:
        toolset = next(each for each in reversed(self.toolsets) if each.version == effect.toolset)
        tools, call, reply = (
            {tool.name: tool for tool in toolset.tools},
            effect.call,
            self.order.reply,
        )
        started = (call.id, "started") in self.order.calls
        expect(started and call.name in tools, "tool-brackets", "a known, started call to run")
        assert reply is not None and isinstance(reply.message, AssistantMessage)
        tool = tools[call.name]

        allowed = not tool.needs_approval or call.id in self.approved
        expect(allowed, "approval-first", f"call {call.id!r} to be approved before it runs")
        if not tool.idempotent:
            first = (reply.id, call.id) not in self.ran
            expect(first, "at-most-once", f"call {call.id!r} not to run again")
            self.ran += ((reply.id, call.id),)
        alone = any(tools[c.name].exclusive for c in reply.message.calls if c.name in tools)
        most = 1 if alone else self.policy.max_tool_concurrency
        expect(len(self._running()) <= most, "caps-hold", f"at most {most} tools to run at once")

    def _running(self) -> list[effects.Effect]:
        return [effect for effect in self.outstanding if isinstance(effect, effects.RunTool)]

    def _settle(self, input: inputs.Input, step: Step) -> None:
        queued = (self.steering, self.follow_up)
        expect(self.reported == queued, "nothing-lost", "a queue event for every change")
        if self.busy:
            waiting = self.outstanding or self.asking
            expect(waiting, "always-ends", "a busy agent to wait for an effect or an approval")
            return
        expect(not (self.prompt or any(queued)), "nothing-lost", "a queued message to start a run")
        if not self.store_failed and (step.events or isinstance(input, inputs.Notify)):
            expect(not self.notices, "nothing-lost", "every notice to be added before going idle")
        self.outstanding, self.approved = (), ()
        self.pausing = self.store_failed = self.asked_model = False
        self.stop, self.free_turns, self.spent = None, 0, 0.0


def check_context(messages: Sequence[Message]) -> None:
    """Hold a request's messages against `valid-context`."""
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
