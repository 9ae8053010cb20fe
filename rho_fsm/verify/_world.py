"""The core with everything around it, and all that could happen to it next."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from attrs import frozen

from rho_fsm import core
from rho_fsm.core import Failure, State, Step, effects, inputs
from rho_fsm.messages import Text, ToolCall, ToolOutput, Usage
from rho_fsm.model import Reply
from rho_fsm.verify._monitor import Monitor
from rho_fsm.verify._scenario import Scenario


@frozen
class Crash:
    """The process dies. The next one has the log, and nothing else."""


Move: TypeAlias = inputs.Input | Crash


class Allowance(NamedTuple):
    """What is left of a scenario's bounds."""

    runs: int
    crashes: int
    store_failures: int
    messages: int
    notices: int
    model_changes: int


class World(NamedTuple):
    scenario: Scenario
    state: State
    monitor: Monitor
    left: Allowance
    superseded: tuple[effects.Effect, ...] = ()  # By the last move. Their answers may yet come.

    @staticmethod
    def of(scenario: Scenario) -> "World":
        setup = scenario.setup()
        left = Allowance(*(getattr(scenario, name) for name in Allowance._fields))
        return World(scenario, State(setup), Monitor.of(setup), left)

    def step(self, move: Move) -> Step:
        if isinstance(move, Crash):
            return Step(State(self.state.setup, core.outline_of(self.monitor.log)))
        return core.step(self.state, move)

    def after(self, move: Move, step: Step) -> "World":
        """The world once `step` is carried out. Raises `Violation`."""
        left = self._spend(move)
        if isinstance(move, Crash):
            return World(self.scenario, step.state, self.monitor.after_crash(), left)
        monitor = self.monitor.fork()
        monitor.see(move, step)
        if isinstance(move, inputs.Stop):  # A subscriber's stop comes before the effects start.
            for effect in self.monitor.outstanding:
                if core.may_start(step.state, effect):
                    monitor.starts(effect)
        settled = {effect.id for effect in monitor.outstanding} | {getattr(move, "effect", None)}
        superseded = tuple(each for each in self.monitor.outstanding if each.id not in settled)
        return World(self.scenario, step.state, monitor, left, superseded)

    def _spend(self, move: Move) -> Allowance:
        left, idle = self.left, not self.monitor.busy
        if isinstance(move, inputs.StoreFailed):
            left, move = left._replace(store_failures=left.store_failures - 1), move.input
        match move:
            case Crash():
                return left._replace(crashes=left.crashes - 1)
            case inputs.Steer() | inputs.FollowUp():
                return left._replace(messages=left.messages - 1, runs=left.runs - idle)
            case inputs.Prompt() | inputs.Resume() | inputs.Compact() if idle:
                return left._replace(runs=left.runs - 1)
            case inputs.Notify():
                return left._replace(notices=left.notices - 1)
            case inputs.SetModel():
                return left._replace(model_changes=left.model_changes - 1)
        return left

    def commands(self) -> Iterator[Move]:
        """What a user, or a failing machine, may do unasked."""
        left, busy = self.left, self.monitor.busy
        if busy:
            yield inputs.Stop()
            if self.scenario.stop_after_turn:
                yield inputs.Stop(after_turn=True)
            if self.monitor.asking or self.scenario.early_pause:
                yield inputs.Pause()
        elif left.runs:
            yield inputs.Prompt(_sized("prompt", self.scenario))
            yield from self._resumes()
            if self.scenario.manual_compaction:
                yield inputs.Compact()
        if left.messages and (busy or left.runs):
            text = _sized(f"message {self.scenario.messages - left.messages + 1}", self.scenario)
            yield from (inputs.Steer(text), inputs.FollowUp(text))
        if left.notices:
            yield inputs.Notify(f"notice {left.notices}")
        if left.model_changes:
            yield inputs.SetModel(self.scenario.model(f"other {left.model_changes}"))
        if left.crashes and busy:
            yield Crash()

    def _resumes(self) -> Iterator[inputs.Resume]:
        if core.refusal(self.state, inputs.Resume()) is None:
            yield inputs.Resume()
        open = self.state.outline.open
        if gated := [call.id for call in (open.calls if open else ()) if "approval" in call.name]:
            yield from (inputs.Resume({gated[0]: True}), inputs.Resume({gated[0]: False}))

    def answers(self) -> Iterator[inputs.Input]:
        """What must come sooner or later: answers to effects, and to requests for approval."""
        for effect in self.monitor.outstanding:
            yield from self._answers_to(effect)
        for call_id in self.monitor.asking:
            yield from (inputs.Approve(call_id), inputs.Deny(call_id))

    def asides(self) -> Iterator[inputs.Input]:
        """What may come but ends no wait: deltas, progress, and answers that are too late."""
        may_stream = self.scenario.deltas and not self.state.streamed.text
        for effect in self.monitor.outstanding:
            if isinstance(effect, effects.RunTool):
                yield inputs.ToolProgress(effect.id, "some")
                if (cap := self.scenario.policy.max_cost) and self.monitor.spent < cap:
                    yield inputs.ToolSpent(effect.id, Usage(cost=cap / 2))
            elif isinstance(effect, effects.CallModel) and may_stream:
                yield inputs.ModelDelta(effect.id, "text", "o")
        for effect in self.superseded:
            yield next(self._answers_to(effect))

    def _answers_to(self, effect: effects.Effect) -> Iterator[inputs.Outcome]:
        match effect:
            case effects.CallModel():
                yield from (inputs.ModelReplied(effect.id, r) for r in self._replies(effect.id))
                yield from self._failures(effect.id)
            case effects.Summarize():
                yield inputs.ModelReplied(effect.id, Reply((Text("summary"),), self._usages()[0]))
                yield from self._failures(effect.id)
            case effects.CheckCall(_, call):
                yield inputs.CallChecked(effect.id, "no" if call.name == "blocked" else None)
            case effects.RunTool(_, call):
                output = ToolOutput("result", terminate=call.name == "terminating")
                if self.scenario.typed_result:
                    yield inputs.ToolFinished(effect.id, ToolOutput("invalid", is_error=True))
                yield inputs.ToolFinished(effect.id, output)
                if not core.may_start(self.state, effect):
                    yield inputs.NotStarted(effect.id)
            case effects.Wait() | effects.StopTools():
                yield inputs.TimerFired(effect.id)

    def _replies(self, effect_id: int) -> Iterator[Reply]:
        scenario = self.scenario
        unique = f"{len(self.monitor.log)}.{effect_id}"  # The key drops what precedes a "#".
        for usage in self._usages():
            yield Reply((Text("ok"),), usage)
            for count in range(1, scenario.calls + 1):
                for names in itertools.product(scenario.tools, repeat=count):
                    calls = [ToolCall(f"{unique}#{i}", name) for i, name in enumerate(names)]
                    yield Reply(tuple(calls), usage)
        if scenario.truncation:
            yield Reply((Text("ok"), ToolCall(f"{unique}#0", "plain")), truncated=True)

    def _usages(self) -> list[Usage]:
        policy = self.scenario.policy
        output = int(policy.max_cost is not None)
        full = [Usage(policy.context_window, output)] if policy.context_window else []
        return [Usage(0, output), *full]

    def _failures(self, effect_id: int) -> Iterator[inputs.ModelFailed]:
        too_long = self.scenario.policy.max_retry_wait + 1
        by_name = {
            "transient": Failure("transient", "busy"),
            "long_wait": Failure("transient", "busy", retry_after=too_long),
            "quota": Failure("quota", "no credit"),
            "fatal": Failure("fatal", "bad request"),
            "overflow": Failure("overflow", "too long"),
        }
        return (inputs.ModelFailed(effect_id, by_name[name]) for name in self.scenario.failures)


def _sized(text: str, scenario: Scenario) -> str:
    """Where compaction is explored, a message is too long to be kept, so that there is a cut."""
    policy = scenario.policy
    kept = min(policy.keep_recent_tokens, (policy.context_window or 2**60) // 4)
    return _padded(text, kept * 4 + 4) if scenario.compacts else text


_padded = functools.cache(str.ljust)
