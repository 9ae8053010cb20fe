"""Reads a tool's result back from JSON data into the type that the tool returns.

This is the inverse of writing a result, and so differs from reading arguments: unknown fields are
ignored, and a pydantic field goes by the name under which it is written.
"""

import collections.abc
import dataclasses
import datetime
import enum
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

import attrs
import msgspec

from rho_fsm.base.text import describe
from rho_fsm.schemas import hints
from rho_fsm.schemas.shape import path_schema, path_value

Reader = Callable[[Any], Any]

_WRITTEN_AS_LISTS = (
    collections.abc.Iterable,
    collections.abc.Iterator,
    collections.abc.Generator,
    collections.abc.AsyncIterable,
    collections.abc.AsyncIterator,
    collections.abc.AsyncGenerator,
)
_WITHOUT_FIELDS = (
    *(type(None), int, float, Decimal, enum.Enum, UUID, PurePath),
    *(datetime.date, datetime.time, datetime.timedelta),
    *(collections.abc.Sequence, collections.abc.Set),
)


def reader_for(hint: Any) -> Reader:
    """A function from JSON data to a value of this type. It raises `ValueError` for other data.

    For `Any`, or a type that has no JSON form, it gives the data as it is.
    """
    try:
        hash(hint)
    except TypeError:  # `Annotated` may hold anything.
        return _new_reader(hint)
    return _cached_reader(hint)


def is_read_strictly(hint: Any) -> bool:
    """Whether a text, such as "nan", is never read as a float of this type."""
    try:
        _msgspec_reader(hint)
    except Exception:
        return False
    return True


def fields_of_result(hint: Any) -> set[str] | None:
    """The names of the fields that a result of this type may have in JSON, or None if unknown."""
    names: set[str] = set()
    for member in hints.members_of(hint):
        if (own := _fields_of_member(member)) is None:
            return None
        names |= own
    return names


def _new_reader(hint: Any) -> Reader:
    if hint is Any or hint is object:
        return _unchanged
    if get_origin(hint) in _WRITTEN_AS_LISTS:
        hint = list[(*get_args(hint), Any)[0]]  # type: ignore[misc]
    with suppress(Exception):  # Each library has errors of its own for a type that it cannot read.
        return _msgspec_reader(hint)
    from rho_fsm.schemas.pydantic import result_reader

    with suppress(Exception):
        return result_reader(hint)
    return _unchanged


_cached_reader = lru_cache(maxsize=1024)(_new_reader)


def _unchanged(data: Any) -> Any:
    return data


def _msgspec_reader(hint: Any) -> Reader:
    for part in hints.walk(hint):
        kind = get_origin(part) or part
        config = getattr(kind, "__struct_config__", None)
        if hints.is_pydantic(kind) or (config and config.forbid_unknown_fields):
            raise TypeError("msgspec would misread this type, or refuse unknown fields")
    msgspec.json.schema(hint, schema_hook=path_schema)  # Raises for a class that it does not know.

    def read(data: Any) -> Any:
        try:
            return msgspec.convert(data, hint, str_keys=True, dec_hook=path_value)
        except ValueError:
            raise
        except Exception as error:  # A class's own checks can raise anything.
            raise ValueError(describe(error)) from error

    return read


def _fields_of_member(hint: Any) -> set[str] | None:
    kind = get_origin(hint) or hint
    if kind is None or kind is Literal or kind in _WRITTEN_AS_LISTS:
        return set()
    if not isinstance(kind, type):
        return None
    if hasattr(kind, "model_dump"):
        return _fields_of_model(kind)
    if issubclass(kind, msgspec.Struct):
        config = kind.__struct_config__
        tag = [config.tag_field] if config.tag_field else []
        return set() if config.array_like else {*tag, *kind.__struct_encode_fields__}
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    if attrs.has(kind):
        return {field.name for field in attrs.fields(kind)}
    if hints.is_typed_dict(kind):
        return set(kind.__annotations__)
    # A row, such as sqlite3's, is a sequence that is written as an object.
    return set() if issubclass(kind, _WITHOUT_FIELDS) and not hasattr(kind, "keys") else None


def _fields_of_model(model: Any) -> set[str] | None:
    if model.__pydantic_root_model__:
        return fields_of_result(model.model_fields["root"].annotation)
    if (
        model.model_config.get("extra") == "allow"
        or model.__pydantic_decorators__.model_serializers
    ):
        return None
    aliases = {
        name: field.serialization_alias
        for name, field in model.model_fields.items()
        if not field.exclude
    } | {name: field.alias for name, field in model.model_computed_fields.items()}
    if not model.model_config.get("serialize_by_alias"):
        return set(aliases)
    return {alias or name for name, alias in aliases.items()}
