"""Inside the workflow: effects as activities and timers, and the answer for one that is lost."""

import asyncio
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from attrs import define, evolve
from temporalio import exceptions, workflow
from temporalio.common import RetryPolicy

from rho_fsm import core
from rho_fsm.base.replace import replace
from rho_fsm.core import Failure, State, codec, effects, inputs
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._wire import Intervals, Json
from rho_fsm.runtime.driving.tool_call import failed_outcome

# Temporal requires a timeout, but the real limits come from the tools and the policy.
_NO_LIMIT = timedelta(days=365)
# The core retries a model call. For a tool, a later attempt is the only way to learn whether a
# lost one ever reached a worker; the activity sees to it that the tool does not run twice.
_ATTEMPTS = {_wire.CALL_MODEL: 1, _wire.CHECK_CALL: 3, _wire.JUDGE: 3, _wire.RUN_TOOL: 3}


@define
class _Live:
    effect: effects.Effect
    task: "asyncio.Task[Any]"
    cancelled: bool = False
    # The attempt's number, and how many of its inputs have arrived.
    heard: tuple[int, int] = (0, 0)

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            self.task.cancel()


class Effects:
    """An effect is live from its start until it is answered, or is no longer awaited.

    `_checks` holds the check results that came with the latest reply, by call index. They are
    dropped once a tool runs or a call waits for an answer, because the data that a validator reads
    may then change, and so may the workers' hooks.
    """

    def __init__(
        self, session_id: str, intervals: Intervals, answer: Callable[[Json], None]
    ) -> None:
        self._session_id, self.intervals, self._answer = session_id, intervals, answer
        self._live: dict[int, _Live] = {}
        self._checks: dict[int, Json | None] = {}
        self.verdicts: dict[tuple[int, int], Json] = {}  # By a tool's effect and a ticket.

    @property
    def under_way(self) -> bool:
        return bool(self._live)

    def start(self, effect: effects.Effect, state: State, for_model: Json) -> None:
        """`for_model` is what a model call's activity needs to know beyond the effect."""
        if check := self._take_early_check(effect, state):
            self._answer(check | {"effect": effect.id})
            return
        if isinstance(effect, effects.AnswerChild):
            self.verdicts[effect.host, effect.ticket] = codec.dump(effect)
            return
        labels = {"labels": state.setup.labels}
        if isinstance(effect, effects.Evaluate | effects.Reserve | effects.Settle):
            live = self._activity(_wire.JUDGE, effect, labels)
        elif isinstance(effect, effects.Wait):
            live = _Live(effect, asyncio.create_task(workflow.sleep(effect.seconds)))
        elif isinstance(effect, effects.StopTools):
            for each in self._live.values():
                if not isinstance(each.effect, effects.Settle):
                    each.cancel()  # Cancelling the activity starts the tool's grace period.
            grace = effect.seconds + self.intervals.heartbeat
            live = _Live(effect, asyncio.create_task(workflow.sleep(grace)))
        elif isinstance(effect, effects.CallModel | effects.Summarize):
            live = self._activity(_wire.CALL_MODEL, effect, {"entry": effect.leaf, **for_model})
        else:  # The activity finds the arguments in the log.
            assert not isinstance(effect, effects.NextTurn)  # The stepper answers that itself.
            assert state.turn.reply is not None
            bare = replace(effect, call=evolve(effect.call, arguments={}, signature=None))
            name = _wire.CHECK_CALL if isinstance(effect, effects.CheckCall) else _wire.RUN_TOOL
            info = workflow.info()
            was_reset = info.run_id != info.original_execution_run_id
            request = {"entry": state.turn.reply.id, "reset": was_reset, **labels}
            live = self._activity(name, bare, request)
        self._live[effect.id] = live
        live.task.add_done_callback(functools.partial(self._ended, effect.id))

    def follow(self, state: State) -> None:
        """Cancel what `state` no longer waits for."""
        awaited = core.awaited(state)
        for effect_id in [each for each in self._live if each not in awaited]:
            self._live.pop(effect_id).cancel()
        self.verdicts = {key: each for key, each in self.verdicts.items() if key[0] in awaited}
        if self._checks and core.pending_calls(state):
            self._checks = {}

    def hear(self, batch: Json) -> None:
        """Accept a batch of progress. After a lost acknowledgement, it repeats earlier inputs."""
        live, attempt = self._live.get(batch["effect"]), batch["attempt"]
        if live is None or attempt < live.heard[0]:
            return
        known = live.heard[1] if attempt == live.heard[0] else 0
        new = batch["inputs"][max(known - batch["offset"], 0) :]
        live.heard = attempt, known + len(new)
        for input in new:
            self._answer(input)

    def _take_early_check(self, effect: effects.Effect, state: State) -> Json | None:
        if isinstance(effect, effects.CheckCall) and not state.turn.recovery:
            return self._checks.pop(state.turn.calls.by_effect[effect.id], None)
        self._checks = {}
        return None

    def _activity(self, name: str, effect: effects.Effect, request: Json) -> _Live:
        task = workflow.start_activity(
            name,
            _wire.payload({"session": self._session_id, "effect": codec.dump(effect), **request}),
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=self.intervals.lost_after),
            retry_policy=RetryPolicy(maximum_attempts=_ATTEMPTS[name]),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        return _Live(effect, task)

    def _ended(self, effect_id: int, task: "asyncio.Task[Any]") -> None:
        error = None if task.cancelled() else task.exception()
        live = self._live.get(effect_id)
        if live is None or task.cancelled():
            return
        if error:
            self._answer(codec.dump(_outcome_of_failure(live.effect, error)))
        elif isinstance(live.effect, effects.Wait | effects.StopTools):
            self._answer(codec.dump(inputs.TimerFired(effect_id)))
        else:
            self.hear(task.result()["progress"])
            self._answer(task.result()["outcome"])
            if checks := task.result().get("checks"):
                self._checks = dict(enumerate(checks))
        del self._live[effect_id]


def _outcome_of_failure(effect: effects.Effect, error: BaseException) -> inputs.Outcome:
    why = explain(error)
    if isinstance(effect, effects.CallModel | effects.Summarize):
        jitter = workflow.random().random()
        failure = Failure("transient", f"the model call failed: {why}", jitter=jitter)
        return inputs.ModelFailed(effect.id, failure)
    return failed_outcome(effect, why)


def explain(error: BaseException) -> str:
    """Why an activity failed."""
    cause = error.__cause__
    if isinstance(cause, exceptions.ApplicationError):
        return cause.message
    return "it was stopped" if isinstance(cause, exceptions.CancelledError) else _wire.WORKER_LOST
