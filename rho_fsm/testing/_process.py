"""Simulates a process that can crash, with an event loop and a store that both stop for good."""

import asyncio
import atexit
import contextlib
import json
import threading
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeAlias

from rho_fsm.base.loops import run_blocking
from rho_fsm.core import State, Step, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import SessionError
from rho_fsm.formats import pi
from rho_fsm.runtime import Instrument, SessionView
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing._story import Story, signature
from rho_fsm.testing._virtual_time import VirtualLoop

AtTool: TypeAlias = Literal["after_tool", "during_tool", "before_tool"]
AtWrite: TypeAlias = Literal["before_write", "after_write", "refused_write", "lost_answer"]
# The kind of crash, and the index of the tool run or write at which it happens, counted from 0
# across processes, sessions and sub-agents. For "deep_in_tool", the index counts the timers and
# progress updates that occur while tools run.
Crash: TypeAlias = tuple[AtTool | AtWrite | Literal["deep_in_tool"], int]

# How long to wait, in real time, for a sync tool that was running at a crash.
_THREAD_SECONDS = 2.0
_KEPT_CRASHES = 100

# Python runs a coroutine's `finally` blocks when it frees the coroutine, but a crashed process must
# run nothing. Its tasks are therefore kept until long after its test has ended.
_dead_tasks: deque[set["asyncio.Task[Any]"]] = deque()


class Crashed(BaseException):
    """Unwinds the code that was running at the crash. No `except Exception` catches it."""


class CrashSchedule:
    """The planned crashes of an ordeal, with a count of the crash points of each kind so far."""

    def __init__(self, crashes: Sequence[Crash]) -> None:
        self._crashes = crashes
        self._counts = Counter[str]()

    def due_at_next(self, what: Literal["tool", "moment", "write"]) -> set[str]:
        index = self._counts[what]
        self._counts[what] += 1
        return {kind for kind, at in self._crashes if at == index}


class Process(Instrument):
    """A simulated process, which is alive until `run` returns or it crashes.

    After a crash, its loop runs no callback and its stores accept no write, so nothing is
    cancelled, cleaned up or reported.
    """

    def __init__(self, schedule: CrashSchedule, story: Story) -> None:
        self.schedule, self.story = schedule, story
        self._loop = _HaltingLoop(before_timer=self._maybe_crash_in_tool)
        self._running: list[str] = []  # The signatures of the running calls.

    @property
    def crashed(self) -> bool:
        return self._loop.halted

    def open(self, session: int, stored: Sequence[Entry]) -> MemoryStore:
        return _Store(self, f"00000000-0000-4000-8000-{session:012}", stored)

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        """Run `main`, and raise `Crashed` if the process crashes before it ends."""
        loop, older_threads = self._loop, set(threading.enumerate())
        _free_dead_tasks(keep=_KEPT_CRASHES)
        task = loop.create_task(main)
        task.add_done_callback(lambda _: loop.stop())
        try:
            loop.run_forever()
        except BaseException:
            self.halt("The test is interrupted.")
            raise
        finally:
            if self.crashed:
                _dead_tasks.append(asyncio.all_tasks(loop))
                # A thread cannot be killed, so treat the crash as coming just after it ends.
                for thread in set(threading.enumerate()) - older_threads:
                    if thread.name == "rho-fsm tool":
                        thread.join(_THREAD_SECONDS)
                loop.close()
        if self.crashed:
            raise Crashed
        # This also cleans up and closes the loop.
        run_blocking(asyncio.wait_for(task, None), lambda: loop)

    def halt(self, sentence: str) -> None:
        if not self.crashed:
            self.story.tell(sentence)
            self._loop.halt()

    def crash(self, when: str) -> NoReturn:
        self.halt(f"The process crashes {when}.")
        raise Crashed

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        if isinstance(input, inputs.ToolProgress):
            self._loop.call_soon(self._maybe_crash_in_tool)

    @contextlib.contextmanager
    def around(self, session: SessionView, effect: effects.Effect) -> Iterator[None]:
        if not isinstance(effect, effects.RunTool):
            yield
            return
        due, call = self.schedule.due_at_next("tool"), signature(effect.call)
        if "before_tool" in due:
            self.crash(f"just before {call} runs")
        if "during_tool" in due:  # By then the tool has run as far as its first real wait.
            self._loop.call_later(1e-6, self.halt, f"The process crashes while {call} runs.")
        self._running.append(call)
        try:
            yield
        finally:
            self._running.remove(call)
        if due & {"during_tool", "after_tool"}:
            self.crash(f"after {call} has run, before its result is stored")

    def _maybe_crash_in_tool(self) -> None:
        if self._running and "deep_in_tool" in self.schedule.due_at_next("moment"):
            self.halt(f"The process crashes in the middle of {' and '.join(self._running)}.")


class _Store(MemoryStore):
    def __init__(self, process: Process, session_id: str, stored: Sequence[Entry]) -> None:
        # Copy through JSON, so that this process has only what a file would have given it.
        copies = (pi.read_entry(json.loads(json.dumps(pi.write_entry(e)))) for e in stored)
        super().__init__(copies, session_id=session_id)
        self._process = process

    def append(self, entries: Sequence[Entry]) -> None:
        process = self._process
        if process.crashed:
            raise Crashed
        due = process.schedule.due_at_next("write")
        if "before_write" in due:
            process.crash("just before a write")
        if "refused_write" in due:
            process.story.tell("The store refuses a write.")
            raise SessionError("injected: the store refused a write")
        super().append(entries)
        if "after_write" in due:
            process.crash("just after a write")
        if "lost_answer" in due:
            process.story.tell("A write lands, but the store's answer is lost.")
            raise SessionError("injected: the store's answer was lost")


class _HaltingLoop(VirtualLoop):
    """A loop that runs no callback after `halt`. `stop` alone would still run the ready ones."""

    def __init__(self, before_timer: Callable[[], None]) -> None:
        self.halted, self._before_timer = False, before_timer
        super().__init__()

    def halt(self) -> None:
        self.halted = True
        # Silence the reports of tasks that never ended.
        self.set_exception_handler(lambda loop, context: None)
        self.stop()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return super().call_soon(self._unless_halted, callback, args, context=context)

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return super().call_soon_threadsafe(self._unless_halted, callback, args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return super().call_at(when, self._on_time, callback, args, context=context)

    def _on_time(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._unless_halted(self._before_timer, ())
        self._unless_halted(callback, args)

    def _unless_halted(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        if not self.halted:
            callback(*args)


@atexit.register
def _free_dead_tasks(keep: int = 0) -> None:
    """Close old crashed tasks, and ignore the errors that their clean-up gets from the closed loop.

    The garbage collector would print those errors.
    """
    while len(_dead_tasks) > keep:
        for task in _dead_tasks.popleft():
            with contextlib.suppress(Exception, Crashed):
                if coroutine := task.get_coro():
                    coroutine.close()
