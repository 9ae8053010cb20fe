"""An agent's subscribers."""

import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterable
from typing import TypeAlias

from rho_fsm.errors import ConfigError
from rho_fsm.events import Event
from rho_fsm.runtime.driving.copies import copy_event

Subscriber: TypeAlias = Callable[[str, Event], object]

_log = logging.getLogger("rho_fsm")


class Subscribers:
    def __init__(self) -> None:
        self.all: tuple[Subscriber, ...] = ()
        self._mutex = threading.RLock()

    def add(self, subscriber: Subscriber) -> Callable[[], None]:
        """Add a subscriber, and return a function that removes it."""
        _check(subscriber)
        own = functools.partial(subscriber)  # The same function may subscribe twice.

        def remove() -> None:
            with self._mutex:
                self.all = tuple(each for each in self.all if each is not own)

        with self._mutex:
            self.all += (own,)
        return remove

    def tell(
        self, session_id: str, events: Iterable[Event], on_exit: Callable[[BaseException], None]
    ) -> None:
        for event in events:
            for subscriber in self.all:
                call_listener(on_exit, subscriber, session_id, copy_event(event))


def call_listener(
    on_exit: Callable[[BaseException], None], listener: Callable[..., object], *arguments: object
) -> None:
    """Call a listener and log its errors. `KeyboardInterrupt` and `SystemExit` go to `on_exit`."""
    try:
        listener(*arguments)
    except (KeyboardInterrupt, SystemExit) as error:
        on_exit(error)
    except BaseException:
        _log.exception("a subscriber failed; the run goes on")


def _check(subscriber: object) -> None:
    if not callable(subscriber) or inspect.iscoroutinefunction(subscriber):
        raise ConfigError("a subscriber is a plain function; to await, use agent.stream")
    try:
        with contextlib.suppress(ValueError):  # A built-in with no signature.
            inspect.signature(subscriber, follow_wrapped=False).bind("session_id", "event")
    except TypeError:
        raise ConfigError("a subscriber takes two arguments: session_id and event") from None
