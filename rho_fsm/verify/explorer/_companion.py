"""An agent beside the explored one: a sub-agent, or another session on the same ledger."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Struct

from rho_fsm import core, stepper
from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core import Setup, State, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.events import EndReason, Event
from rho_fsm.messages import Text, ToolCall, ToolOutput
from rho_fsm.model import Reply
from rho_fsm.rules.judge import Finding
from rho_fsm.verify.monitor._monitor import Monitor

RESULT = ToolOutput("result")
ERROR = ToolOutput("invalid", is_error=True)


class Companion(Struct, frozen=True):
    """The real stepper and core, under a monitor of their own. Its model makes one reply's calls.

    The steps that no other agent can observe are taken at once. That loses no order that matters,
    because they commute with every step of the others.
    """

    state: State
    monitor: Monitor
    calls: tuple[ToolCall, ...]
    pauses: bool = False  # Otherwise nobody answers its requests.
    outbox: tuple[effects.Reserve | effects.Settle, ...] = ()
    reason: EndReason | None = None
    known: Annotated[int, NOT_IN_KEY] = 0  # How much of its log was there when it began.

    @classmethod
    def of(
        cls, setup: Setup, calls: Sequence[ToolCall], pauses: bool, log: Sequence[Entry] = ()
    ) -> "Companion":
        state = State(setup, core.outline_of(log, setup.rules))
        return cls(state, Monitor.of(setup, log), tuple(calls), pauses, known=len(log))

    def answers(self, tool_failures: bool) -> Iterator[inputs.Outcome]:
        """The ways in which its running tools may end."""
        for effect in self.monitor.outstanding:
            if isinstance(effect, effects.StopTools):
                yield inputs.TimerFired(effect.id)
            elif isinstance(effect, effects.RunTool):
                yield inputs.ToolFinished(effect.id, RESULT)
                if tool_failures:
                    yield inputs.ToolFinished(effect.id, ERROR)
                    yield inputs.ToolFinished(effect.id, ERROR, outcome="unknown")

    def after(self, input: inputs.Input, now: int) -> "Companion":
        driven = stepper.Stepper(self.state, lambda: now, core.step_by_table)
        monitor, outbox, reason = self.monitor.fork(), self.outbox, self.reason
        driven.pauses = self.pauses
        driven.post(input)
        while action := driven.next():
            match action:
                case stepper.Open():
                    driven.opened(None)
                case stepper.Screen(command):
                    driven.screened(command)
                case stepper.Write():
                    driven.stored()
                case stepper.Tell(_, taken, step):
                    monitor.see(taken, step)
                    for event in step.events:
                        reason = event.reason if event.type == "agent_end" else reason
                        if refusal := self._refusal_of(event):
                            driven.post(refusal)
                case stepper.Start(effect):
                    monitor.starts(effect)
                    if isinstance(effect, effects.Reserve | effects.Settle):
                        outbox += (effect,)
                    if answer := self._answer_to(effect, driven.state):
                        driven.post(answer)
        return replace(self, state=driven.state, monitor=monitor, outbox=outbox, reason=reason)

    def sent(self) -> "Companion":
        return replace(self, outbox=self.outbox[1:])

    def _refusal_of(self, event: Event) -> inputs.Command | None:
        if event.type == "tool_approval_request" and not self.pauses:
            return inputs.Deny(event.id, nobody_to_ask=True)
        if event.type == "tool_result_request" and not self.pauses:
            return inputs.GiveResult(event.id, ERROR)
        return None

    def _answer_to(self, effect: effects.Effect, state: State) -> inputs.Outcome | None:
        match effect:
            case effects.CallModel():
                content = (Text("ok"),) if state.outline.call_ids else self.calls
                return inputs.ModelReplied(effect.id, Reply(content))
            case effects.CheckCall():
                return inputs.CallChecked(effect.id)
            case effects.Evaluate(questions=asked):
                found = tuple(Finding(each.function, number=1) for each in asked)
                return inputs.Evaluated(effect.id, found)
            case effects.Settle():
                return inputs.Settled(effect.id)
        return None
