"""`attrs.frozen` for the hundred classes that every program loads.

attrs compiles `__eq__`, `__hash__` and `__repr__` for each class, which takes half of the time to
define the class. Classes made here share one implementation of each method.
"""

import functools
import operator
import reprlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

__all__ = ["frozen"]


@functools.cache
def _compared(kind: Any) -> Callable[[object], object]:
    """Reads the fields to compare. As in attrs, a subclass with `eq=False` adds none."""
    owner = next(each for each in kind.__mro__ if vars(each).get("__eq__") is _equal)
    names = [each.name for each in attrs.fields(owner) if each.eq]
    return operator.attrgetter("__class__", *names)


def _equal(self: Any, other: Any) -> Any:
    if other.__class__ is not self.__class__:
        return NotImplemented
    return self is other or (read := _compared(self.__class__))(self) == read(other)


def _hash(self: Any) -> int:
    return hash(_compared(self.__class__)(self))


@reprlib.recursive_repr()
def _repr(self: Any) -> str:
    shown = [each.name for each in attrs.fields(type(self)) if each.repr]
    name = type(self).__qualname__.rsplit(">.", 1)[-1]
    return f"{name}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


if TYPE_CHECKING:  # mypy understands only attrs' own decorator.
    from attrs import frozen
else:

    def frozen(kind):
        assert not vars(kind).keys() & {"__eq__", "__repr__"}, "use attrs.frozen for this class"
        kind.__eq__, kind.__hash__, kind.__repr__ = _equal, _hash, _repr
        return attrs.frozen(kind)  # attrs does not generate methods that the class already has.
