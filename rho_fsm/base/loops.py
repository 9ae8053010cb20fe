"""Crossing between sync code, threads and event loops."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


def run_blocking(
    coroutine: Coroutine[Any, Any, T],
    new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
) -> T:
    """`asyncio.run`, except that a task which swallows its cancellation cannot hang it."""
    runner = asyncio.Runner(loop_factory=new_loop)
    loop = runner.get_loop()
    try:
        return runner.run(coroutine)
    finally:
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=0.25))
        if asyncio.all_tasks(loop):
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()
        else:
            runner.close()


def run_in_thread(coroutine: Coroutine[Any, Any, T], interrupt: Callable[[], None]) -> T:
    """`run_blocking`, for a thread whose own loop is running, as in a notebook."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(run_blocking(coroutine))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    try:
        outcome.exception()
    except KeyboardInterrupt:
        interrupt()
        raise
    finally:
        thread.join()
    return outcome.result()


class Waiters:
    """Futures on any loops, woken together from any thread."""

    def __init__(self) -> None:
        self._futures: list[asyncio.Future[None]] = []

    def add(self) -> "asyncio.Future[None]":
        self._futures = [future for future in self._futures if not future.done()]
        self._futures.append(future := asyncio.get_running_loop().create_future())
        return future

    def wake(self) -> None:
        futures, self._futures = self._futures, []
        for future in futures:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                future.get_loop().call_soon_threadsafe(_resolve, future)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
