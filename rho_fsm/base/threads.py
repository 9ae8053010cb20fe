"""Running blocking code on daemon threads.

The standard executors join their threads at exit and have a fixed size, so one stuck tool would
hold up the process, and a few would hold up every other tool.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rho_fsm.base.text import describe

T = TypeVar("T")

# Set it to a list to learn of the threads that `in_thread` starts in this context.
STARTED: contextvars.ContextVar[list[threading.Thread]] = contextvars.ContextVar("threads")
# An ordeal sets this, so that a ledger's work keeps one order and stops at a crash.
ON_THE_LOOP = contextvars.ContextVar("on the loop", default=False)


async def off_the_loop(work: Callable[[], T]) -> T:
    """Do blocking work of our own, which is sure to end."""
    return work() if ON_THE_LOOP.get() else await in_thread(work)


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Start `work` with the caller's context variables. If cancelled, its result is dropped."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    job = partial(contextvars.copy_context().run, work)
    thread = threading.Thread(target=_run, args=(job, future), name="rho-fsm tool", daemon=True)
    thread.start()
    if (started := STARTED.get(None)) is not None:
        started.append(thread)
    return future


def _run(work: Callable[[], Any], future: asyncio.Future[Any]) -> None:
    result = failure = None
    try:
        result = work()
    except BaseException as error:
        failure = _as_plain_exception(error)
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(_settle, future, result, failure)


def _as_plain_exception(error: BaseException) -> Exception:
    """Wrap StopIteration, which a future rejects, and errors like SystemExit that end the loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"the tool raised {describe(error)}")
    wrapped.__cause__ = error
    return wrapped


def _settle(future: asyncio.Future[Any], result: Any, failure: Exception | None) -> None:
    if future.done():
        return
    if failure is None:
        future.set_result(result)
    else:
        future.set_exception(failure)
