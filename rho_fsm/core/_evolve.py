"""`attrs.evolve` for the core, which copies a dozen frozen values in every step."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

__all__ = ["evolve"]


@functools.cache
def _copier(kind: Any) -> Callable[[Any, dict[str, Any]], Any]:
    fields = attrs.fields(kind)
    if len(fields) < 2 or any(each.kw_only or not each.init for each in fields):
        return lambda value, changes: attrs.evolve(value, **changes)
    places = {each.name: place for place, each in enumerate(fields)}
    read = operator.attrgetter(*places)

    def copy(value: Any, changes: dict[str, Any]) -> Any:
        values = list(read(value))
        for name in changes:
            values[places[name]] = changes[name]
        return kind(*values)

    return copy


if TYPE_CHECKING:  # mypy checks the changes only for attrs' own function.
    from attrs import evolve
else:

    def evolve(value, /, **changes):
        """It passes the fields by position, which takes half the time."""
        return _copier(type(value))(value, changes)
