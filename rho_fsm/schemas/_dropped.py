"""Finds the fields that a model sent, and that the typed value made from them has lost."""

from collections.abc import Iterable, Iterator, Set
from typing import Any

from rho_fsm.schemas import hints
from rho_fsm.schemas.arguments import Path
from rho_fsm.schemas.canonical import fields_in


def dropped_fields(data: Any, typed: Any, path: Path = ()) -> Iterator[Path]:
    if getattr(typed, "__pydantic_root_model__", False):
        yield from dropped_fields(data, typed.root, path)
    elif isinstance(data, dict) and (kept := _kept(data, typed)) is not None:
        for key, item in data.items():
            if key in kept:
                yield from dropped_fields(item, kept[key], (*path, key))
            else:
                yield (*path, key)
    elif isinstance(data, list) and isinstance(typed, Set):  # It has lost the order of its items.
        for place, item in enumerate(data):
            if typed and all(any(dropped_fields(item, member)) for member in typed):
                yield (*path, place)
    elif isinstance(data, list) and isinstance(typed, Iterable):
        for place, (item, made) in enumerate(zip(data, typed, strict=False)):
            yield from dropped_fields(item, made, (*path, place))


def _kept(data: dict[str, Any], typed: Any) -> dict[str, Any] | None:
    """The parts of a typed value, under each key from which its class would read them."""
    if isinstance(typed, dict):
        has_converted_keys = len(typed) == len(data) and typed.keys() != data.keys()
        return dict(zip(data, typed.values(), strict=True)) if has_converted_keys else typed
    if (fields := fields_in(typed)) is None:
        return None
    if hints.is_record(type(typed)):  # An `InitVar` is read, though it is not stored.
        return dict.fromkeys(field.name for field in hints.fields_of(type(typed))) | fields
    for name, info in getattr(typed, "__pydantic_fields__", {}).items():
        for alias in getattr(info.validation_alias, "choices", [info.validation_alias]):
            if isinstance(alias, str | None):
                fields.setdefault(alias or name, getattr(typed, name, None))
            else:  # An `AliasPath` reads from deeper inside.
                fields.setdefault(alias.path[0], None)
    return fields
