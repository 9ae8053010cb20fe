"""What a server has lately read, and worked out from it, so that a request reads only what is new.

It is only ever a short cut: whoever recalls something checks that it still holds. Outside `in_use`
nothing is kept.
"""

import contextvars
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

_OVERHEAD_BYTES = 2_000  # So that many tiny logs are bounded too.


class Shelf(dict[Hashable, Any]):
    """For what a provider works out from a log's messages. It goes when the log is dropped."""


class _Kept(NamedTuple):
    reading: Any
    first: object  # The log's first item. Its identity leads from a log to its notes.
    last: object
    length: int
    size: int
    notes: dict[str, tuple[list[Any], object, Any]]
    shelf: Shelf


class Recent:
    """Keeps the logs that were read last, up to `most_bytes` of them as they are stored."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = self._room = most_bytes
        self._kept: dict[Hashable, _Kept] = {}
        self._by_first: dict[int, _Kept] = {}
        self._mutex = threading.Lock()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def _keep(self, key: Hashable, kept: _Kept) -> None:
        with self._mutex:
            if (earlier := self._kept.get(key)) and earlier.first is kept.first:
                kept = kept._replace(notes=earlier.notes, shelf=earlier.shelf)
            self._drop(key)
            if kept.size > self._most_bytes:
                return
            while kept.size > self._room:
                self._drop(next(iter(self._kept)))
            self._kept[key] = self._by_first[id(kept.first)] = kept
            self._room -= kept.size

    def _drop(self, key: Hashable) -> None:
        if kept := self._kept.pop(key, None):
            self._by_first.pop(id(kept.first), None)  # A fork may have had the same.
            self._room += kept.size


_in_use = contextvars.ContextVar[Recent | None]("recent", default=None)


def recall(key: Hashable) -> Any:
    """The reading that was last kept under `key`, or None. It must not be changed."""
    kept = (recent := _in_use.get()) and recent._kept.get(key)
    return kept.reading if kept else None


def keep(key: Hashable, reading: Any, log: Sequence[object], size: int) -> None:
    """Keep a copy of `reading`, which holds `log`."""
    if log and (recent := _in_use.get()):
        size += _OVERHEAD_BYTES
        recent._keep(key, _Kept(reading.copy(), log[0], log[-1], len(log), size, {}, Shelf()))


def is_kept(log: Sequence[object]) -> bool:
    """Whether there may be notes about a start of `log`."""
    return _kept_as(log) is not None


def kept_length(log: Sequence[object]) -> int:
    """The length of the kept log that `log` starts with, or 0. A fork may share only a part."""
    if (kept := _kept_as(log)) is None or len(log) < kept.length:
        return 0
    return kept.length if log[kept.length - 1] is kept.last else 0


def shelf_of(log: Sequence[object]) -> Shelf:
    return kept.shelf if (kept := _kept_as(log)) else Shelf()


def note(name: str, log: Sequence[object], terms: object, value: object) -> None:
    """Note what was worked out from `log`, on these `terms`. It goes when the log is dropped."""
    # A longer log has entries whose size was not counted.
    if (kept := _kept_as(log)) and len(log) <= kept.length:
        kept.notes[name] = list(log), terms, value


def noted(name: str, log: Sequence[object], terms: object) -> tuple[int, Any] | None:
    """What was noted of a start of `log` on equal terms, with the length of that start."""
    if (kept := _kept_as(log)) is None or (found := kept.notes.get(name)) is None:
        return None
    start, its_terms, value = found
    return (len(start), value) if its_terms == terms and start == list(log[: len(start)]) else None


def _kept_as(log: Sequence[object]) -> _Kept | None:
    return recent._by_first.get(id(log[0])) if log and (recent := _in_use.get()) else None
