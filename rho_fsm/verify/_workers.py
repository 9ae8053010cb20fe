"""Where a search's worlds are expanded: in this process, or in several others."""

import contextlib
import itertools
import multiprocessing
import pickle
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from rho_fsm._collector import fewer_collections
from rho_fsm.errors import RhoError
from rho_fsm.verify._expansion import Expander, Expansion, Invariant, Task
from rho_fsm.verify._scenario import Scenario

_SENT_TOGETHER = 100


class Worker(Protocol):
    def begin(self, scenario: Scenario, invariants: Sequence[Invariant]) -> None: ...

    def expand(self, tasks: list[Task]) -> Iterator[Expansion]:
        """Another process begins at once, and is waited for when its first result is read."""


@contextlib.contextmanager
def workers(count: int) -> Iterator[Sequence[Worker]]:
    with fewer_collections(), contextlib.ExitStack() as stack:
        others = range(count) if count > 1 else ()
        yield [stack.enter_context(contextlib.closing(_Elsewhere())) for _ in others] or [_Here()]


class _Here:
    def begin(self, scenario: Scenario, invariants: Sequence[Invariant]) -> None:
        self._expander = Expander(scenario, invariants)

    def expand(self, tasks: list[Task]) -> Iterator[Expansion]:
        return self._expander.expand(tasks)


class _Elsewhere:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, scenario: Scenario, invariants: Sequence[Invariant]) -> None:
        with self._while_it_lives():
            self._pipe.send((scenario, invariants))

    def expand(self, tasks: list[Task]) -> Iterator[Expansion]:
        if tasks:
            with self._while_it_lives():
                self._pipe.send(tasks)
        return self._results()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _results(self) -> Iterator[Expansion]:
        while True:
            with self._while_it_lives():
                expansions = self._pipe.recv()
            yield from expansions

    @contextlib.contextmanager
    def _while_it_lives(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise RhoError(
                "a process of the search has ended. It may have run out of memory, or a script may "
                'have called verify outside `if __name__ == "__main__"`'
            ) from None


def _serve(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends this one.
    worker = _Here()
    sender = ThreadPoolExecutor(1)  # The work goes on while the parent reads from another process.
    with fewer_collections(), contextlib.suppress(EOFError, OSError):  # The parent has gone.
        while True:
            if isinstance(message := pipe.recv(), list):
                expansions = worker.expand(message)
                while some := list(itertools.islice(expansions, _SENT_TOGETHER)):
                    sender.submit(pipe.send_bytes, pickle.dumps(some))
            else:
                worker.begin(*message)
