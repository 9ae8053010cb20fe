"""Inside an activity: passing deltas and tool progress to the workflow, a batch at a time."""

import asyncio
import contextlib
import itertools
import json
from typing import Any, Literal, cast

from temporalio import activity
from temporalio.client import WorkflowHandle, WorkflowQueryFailedError
from temporalio.service import RPCError

from rho_fsm import limits
from rho_fsm.core import codec, effects, inputs
from rho_fsm.errors import SessionError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._wire import Json

_POLL_SECONDS = 0.05
_BATCHES_PER_HISTORY_CHECK = 20
# The limit for one tool call, because all progress is stored and is kept in the feed.
_PROGRESS_BYTES = 8 * 2**20
_CUT_SHORT = f"\n[... progress past {_PROGRESS_BYTES // 2**20} MiB is not sent ...]\n"


class Relay:
    """Buffers an activity's progress and sends it to the workflow.

    `_sent` counts the inputs delivered so far. The rest stay buffered until the server accepts
    them. Once a tool has used up `_room`, its further progress is dropped.
    """

    def __init__(self, effect_id: int, interval: float) -> None:
        self._effect_id, self._interval, self._info = effect_id, interval, activity.info()
        self._room = _PROGRESS_BYTES
        self._unsent: list[Json] = []
        self._sent = 0
        self._asks = asyncio.Event()  # A sub-agent waits for a verdict, so the batch is due now.
        self.wants_arguments = False

    # As the listener of a model call

    def delta(self, kind: Literal["text", "thinking"], text: str) -> None:
        self.add(inputs.ModelDelta(self._effect_id, kind, text))

    def arguments(self, index: int, name: str, text: str) -> None:
        self.add(inputs.ArgumentsDelta(self._effect_id, index, name, text))

    def failed(self, error: BaseException) -> None:
        """Do nothing. A client cannot receive the exception, only its text in the run's error."""

    # For a tool

    def update(self, partial: object) -> None:
        """From any thread."""
        if self._room < 0:
            return
        progress = codec.dump(inputs.ToolProgress(self._effect_id, partial))
        self._room -= len(_wire.encode(progress))
        if self._room >= 0:
            self._unsent.append(progress)
        elif isinstance(partial, str):  # Readers of other values would not expect a text.
            self.add(inputs.ToolProgress(self._effect_id, _CUT_SHORT))

    def add(self, progress: inputs.Progress | inputs.ChildAsks | inputs.ChildEnded) -> None:
        """From any thread."""
        self._unsent.append(codec.dump(progress))

    async def verdict(self, ticket: int) -> effects.AnswerChild:
        """The workflow's answer to a sub-agent. An activity cannot be told, so it has to ask."""
        self._asks.set()
        pause = _POLL_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, 1)
            with contextlib.suppress(RPCError, WorkflowQueryFailedError):
                found = await self._workflow.query(_wire.VERDICT, args=[self._effect_id, ticket])
                if answer := json.loads(found):
                    return cast(effects.AnswerChild, codec.load(answer, effects.Effect))

    @property
    def _workflow(self) -> WorkflowHandle[Any, Any]:
        assert self._info.workflow_id is not None
        return activity.client().get_workflow_handle(
            self._info.workflow_id, run_id=self._info.workflow_run_id
        )

    async def caught_up(self) -> None:
        while len(self._unsent) >= limits.STREAM_BACKLOG and not activity.is_cancelled():
            await asyncio.sleep(_POLL_SECONDS)

    def batch(self) -> Json:
        """All unacknowledged progress. The final batch is sent along with the outcome."""
        return {
            "effect": self._effect_id,
            "attempt": self._info.attempt,
            "offset": self._sent,
            "inputs": self._unsent[:],
        }

    async def send_until_cancelled(self) -> None:
        handle, interval = self._workflow, self._interval
        for count in itertools.count(1):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asks.wait(), interval)
            while not self._unsent:
                await asyncio.sleep(_POLL_SECONDS)
            self._asks.clear()
            # After a failure, the next batch includes these inputs again.
            with contextlib.suppress(RPCError, SessionError):
                batch = self.batch()
                await handle.signal(_wire.PROGRESS, _wire.payload(batch))
                del self._unsent[: len(batch["inputs"])]
                self._sent += len(batch["inputs"])
                if count % _BATCHES_PER_HISTORY_CHECK == 0 or interval > self._interval:
                    info = (await handle.describe()).raw_info
                    history = info.history_length, info.history_size_bytes
                    interval = interval_at(*history, self._interval)


def interval_at(events: int, size: int, usual: float) -> float:
    """The interval between batches, which grows as the history fills.

    A workflow cannot continue as new during an activity, so the history must not grow too fast.
    """
    return usual * 2 ** max(_wire.fullness(events, size) - 1, 0)
