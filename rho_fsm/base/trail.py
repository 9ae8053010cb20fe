"""An immutable sequence that is cheap to extend at its end and to cut at its start."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")


class Trail(Sequence[T]):
    """A slice of a list that only grows, which longer and shorter trails share."""

    __slots__ = ("_end", "_items", "_start")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = list(items)
        self._start, self._end = 0, len(self._items)

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, index: Any) -> Any:
        place = range(self._start, self._end)[index]
        return self._items[place] if isinstance(place, int) else [self._items[at] for at in place]

    def __iter__(self) -> Iterator[T]:
        return islice(self._items, self._start, self._end)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trail) and list(self) == list(other)

    def __hash__(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        return f"Trail({list(self)!r})"

    def appended(self, item: T) -> "Trail[T]":
        if self and len(self._items) == self._end:
            self._items.append(item)
            if self._items[self._end] is item:  # Another thread may have been first.
                return self._view(self._start, self._end + 1)
        return Trail([*self, item])

    def without_first(self, count: int) -> "Trail[T]":
        rest = self._view(self._start + count, self._end)
        return Trail(rest) if rest._start > len(rest) else rest

    def _view(self, start: int, end: int) -> "Trail[T]":
        view: Trail[T] = Trail.__new__(Trail)
        view._items, view._start, view._end = self._items, start, end
        return view
