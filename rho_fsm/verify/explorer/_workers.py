"""Where a search's worlds are expanded: in this process, or in several others."""

import collections
import contextlib
import copy
import io
import itertools
import multiprocessing
import pickle
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from attrs import evolve

from rho_fsm.errors import ConfigError, RhoError
from rho_fsm.rules.rule import Function
from rho_fsm.verify.explorer._expansion import Expander, Expansion, Invariant, Task
from rho_fsm.verify.explorer._scenario import Scenario

_BATCH_SIZE = 100
_NOT_IMPORTABLE = "with several processes, each invariant must be a function that they can import"


@contextlib.contextmanager
def workers(count: int) -> Iterator[Sequence["Worker"]]:
    with contextlib.ExitStack() as stack:
        if count == 1:
            yield [Worker()]
        else:
            yield [stack.enter_context(contextlib.closing(_ProcessWorker())) for _ in range(count)]


class Worker:
    """Expands worlds in this process."""

    def begin(self, scenario: Scenario, invariants: Sequence[Invariant]) -> None:
        self._expander = Expander(scenario, invariants)

    def expand(self, tasks: list[Task]) -> Iterator[Expansion]:
        return self._expander.expand(tasks)


class _WithoutRulesCode(pickle.Pickler):
    """The explorer never calls a rule's functions, and a lambda could not be sent."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Function) and value.run is not None:
            return copy.copy, (evolve(value, run=None),)
        return NotImplemented


class _ProcessWorker(Worker):
    """A subprocess, which starts on its tasks at once. Reading a result waits for it."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, scenario: Scenario, invariants: Sequence[Invariant]) -> None:
        try:
            _WithoutRulesCode(setting := io.BytesIO()).dump((scenario, invariants))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(f"{_NOT_IMPORTABLE}: {error}") from None
        with self._reporting_exit():
            self._pipe.send(setting.getvalue())

    def expand(self, tasks: list[Task]) -> Iterator[Expansion]:
        if tasks:
            with self._reporting_exit():
                self._pipe.send(tasks)
        return self._results()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _results(self) -> Iterator[Expansion]:
        while True:
            with self._reporting_exit():
                expansions = self._pipe.recv()
            if isinstance(expansions, RhoError):
                raise expansions
            yield from expansions

    @contextlib.contextmanager
    def _reporting_exit(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise RhoError(
                "a process of the search has ended. It may have run out of memory, or a script may "
                'have called verify outside `if __name__ == "__main__"`'
            ) from None


def _serve(pipe: Any) -> None:
    # The parent also gets Ctrl-C, and kills this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Send on a thread, so that work continues while the parent reads from another process.
    sender = ThreadPoolExecutor(1)
    with contextlib.suppress(EOFError, OSError):  # The parent has gone.
        for answer in _answers(iter(pipe.recv, None)):
            sender.submit(pipe.send_bytes, pickle.dumps(answer))


def _answers(messages: Iterator[bytes | list[Task]]) -> Iterator[list[Expansion] | RhoError]:
    """Each message is a pickled scenario with its invariants, or tasks in that scenario."""
    worker = Worker()
    for message in messages:
        if isinstance(message, list):
            expansions = worker.expand(message)
            while some := list(itertools.islice(expansions, _BATCH_SIZE)):
                yield some
            continue
        try:
            worker.begin(*pickle.loads(message))
        except (AttributeError, ImportError) as error:
            yield ConfigError(f"{_NOT_IMPORTABLE}: {error}")
            collections.deque(messages, 0)  # Stay alive until the parent has read the error.
