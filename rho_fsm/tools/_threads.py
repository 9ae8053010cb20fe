"""Running blocking code on daemon threads.

The standard executors join their threads at exit and have a fixed size, so one stuck tool would
hold up the process, and a few would hold up every other tool.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from rho_fsm._text import describe

T = TypeVar("T")
_Inbox: TypeAlias = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]]

_IDLE_SECONDS = 2.0
_idle: list[_Inbox] = []  # Whoever takes an inbox out of this list owns its thread.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Start `work` with the caller's context variables. If cancelled, its result is dropped."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="rho-fsm tool", daemon=True).start()
    inbox.put((partial(contextvars.copy_context().run, work), future))
    return future


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            _run(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # Taken just now: work is on its way.
                _idle.remove(inbox)
                return


def _run(inbox: _Inbox, work: Callable[[], Any], future: asyncio.Future[Any]) -> None:
    result = failure = None
    try:
        result = work()
    except BaseException as error:
        failure = _ordinary(error)
    _idle.append(inbox)
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(_settle, future, result, failure)


def _ordinary(error: BaseException) -> Exception:
    """A future refuses StopIteration, and SystemExit and its kin would end the event loop."""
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
