"""Sending heartbeats while an activity works, and ending the work if it is cancelled."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from rho_fsm.base.text import clip, describe
from rho_fsm.errors import ConfigError, RefusedError, RhoError
from rho_fsm.integrations.temporal._sessions import OvertakenError
from rho_fsm.integrations.temporal._wire import Intervals
from rho_fsm.runtime.driving.tool_call import CLEANUP_SECONDS

T = TypeVar("T")
WindUp = Callable[[], Awaitable[None]]


class SelfCancelledError(ApplicationError):
    """The user's code raised `CancelledError`, though nothing had cancelled it."""


async def attend(
    work: Coroutine[Any, Any, T], intervals: Intervals, wind_up: WindUp | None = None
) -> T:
    """Run `work` while sending heartbeats.

    If the activity is cancelled, the work may continue until `wind_up` returns.

    Errors are reduced to a short message, because Temporal would put a traceback in the history.
    """
    task, beating = asyncio.create_task(work), asyncio.create_task(_beat(intervals.heartbeat))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        if wind_up:
            grace = asyncio.ensure_future(wind_up())
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task, grace], return_when=asyncio.FIRST_COMPLETED)
            grace.cancel()
        if task.cancel():
            await asyncio.wait([task], timeout=CLEANUP_SECONDS)
            why = "its worker was shut down" if activity.is_worker_shutdown() else "it was stopped"
            raise ApplicationError(why) from None
    finally:
        beating.cancel()
    if task.cancelled():
        raise SelfCancelledError("it was cancelled")
    if error := task.exception():
        raise ApplicationError(
            clip(str(error) if isinstance(error, RhoError) else describe(error), 2000),
            type=type(error).__name__,
            non_retryable=isinstance(error, OvertakenError | RefusedError | ConfigError),
        )
    return task.result()


def allowed_silence() -> float:
    """The activity's heartbeat timeout, in seconds.

    The workflow sets the timeout, and may have taken it from a worker with different settings.
    """
    timeout = activity.info().heartbeat_timeout
    assert timeout is not None
    return timeout.total_seconds()


def is_disowned() -> bool:
    """Whether the server has given up on this attempt, though nobody asked for a stop."""
    why = activity.cancellation_details()
    return why is not None and not why.cancel_requested and not why.worker_shutdown


async def _beat(interval: float) -> None:
    while True:
        # Record heartbeats twice as often as the worker sends them, so that one is always ready.
        await asyncio.sleep(min(interval, allowed_silence() / 3) / 2)
        activity.heartbeat()
