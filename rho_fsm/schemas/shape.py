"""Turns a type hint into a JSON Schema, and reads values against it.

A single library both describes and validates the whole hint. That is msgspec, which is already
loaded, if it supports everything in the hint. Otherwise it is pydantic.
"""

import dataclasses
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Protocol, get_args, get_origin

import attrs
import msgspec

from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError
from rho_fsm.schemas import hints
from rho_fsm.schemas._times import has_times, schema_with_times
from rho_fsm.schemas.arguments import Path, for_the_model, located, read_against
from rho_fsm.schemas.form import declare_items
from rho_fsm.schemas.references import Schema


class _Type(Protocol):
    """A type hint as one validation library handles it."""

    converts_scalars: bool
    refuses_unknown_fields: bool
    needs_seconds: bool  # The hint has a time, which the library refuses without its seconds.

    def schema(self, ref_prefix: str) -> Schema: ...
    def decode(self, data: bytes) -> Any: ...
    def explain(self, error: Exception, value: Any, path: Path) -> list[str] | None:
        """The library's error in words for the model, or None if the error is not its own."""


class InvalidValueError(ValueError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


class Shape:
    """A type's JSON `schema` and its validator. Nested definitions are added to `definitions`."""

    def __init__(self, hint: Any, definitions: Schema, subject: str) -> None:
        try:
            self._type = _choose_library(hint)
            self.schema, own = _merge_definitions(self._type.schema, definitions)
        except NameError as error:
            raise ConfigError(f"{subject}: {error}. Define that type at module level") from error
        except Exception as error:  # Each library has errors of its own.
            raise ConfigError(
                f"{subject} has a type that a model cannot write ({_cause(error)}). Use JSON's "
                "types, an enum, a Literal, a dataclass, a TypedDict, or an attrs or pydantic "
                "class. A tool gets objects of your own from ToolContext.deps"
            ) from error
        self._root = {"$defs": own}
        # A fast path for the most common hints: a value of exactly this type needs no conversion.
        self._bare_type = hint if hint is str or hint is int or hint is bool else None
        for note in hints.notes_of(hint):
            if isinstance(note, str):
                self.schema.setdefault("description", note)

    def read(self, value: Any, path: Path = ()) -> Any:
        """Build a typed value that shares nothing with `value`, or raise `InvalidValueError`."""
        value, library = plain(value), self._type
        if type(value) is self._bare_type:
            return value
        scalars, seconds = not library.converts_scalars, library.needs_seconds
        reading = read_against(value, self.schema, self._root, scalars=scalars, seconds=seconds)
        # The kinds of fault that the library would miss. It reports all others itself.
        unseen = ("misread",) if library.refuses_unknown_fields else ("misread", "unknown")
        problems = [
            located(path + fault.path, fault.text)
            for fault in reading.faults
            if fault.kind in unseen
        ]
        if reading.converted and library.converts_scalars and not problems:
            # Try the unconverted value first, because a user's validator may expect it.
            with suppress(Exception):
                return library.decode(msgspec.json.encode(value))
        try:
            typed = library.decode(msgspec.json.encode(reading.value))
        except Exception as error:  # The user's own validators can raise anything.
            told = library.explain(error, reading.value, path)
            told = told or [located(path, for_the_model(error))]
            raise InvalidValueError(told + problems) from error
        if problems:
            raise InvalidValueError(problems)
        return typed

    def problems(self, value: Any, path: Path = ()) -> list[str]:
        try:
            self.read(value, path)
        except InvalidValueError as error:
            return error.problems
        return []


def object_schema(schema: Schema, definitions: Schema) -> Schema:
    whole = {**schema, "$defs": definitions} if definitions else schema
    declare_items(whole)
    return whole


def _choose_library(hint: Any) -> _Type:
    if _suits_msgspec(hint):
        with suppress(TypeError, ValueError):  # For example, msgspec refuses a union of two lists.
            return _MsgspecType(hint)
    from rho_fsm.schemas.pydantic import PydanticType

    return PydanticType(hint)


def _suits_msgspec(hint: Any) -> bool:
    """False if msgspec would accept the hint but ignore a constraint or a description in it."""
    notes = hints.notes_of(hint)
    if any(map(hints.is_pydantic, notes)):
        return False
    for part in hints.walk(get_args(hint)[0] if notes else hint):
        kind = get_origin(part) or part
        if hints.is_pydantic(kind) or (hints.is_record(kind) and _needs_constructor(part)):
            return False
        if any(isinstance(note, str) or hints.is_pydantic(note) for note in hints.notes_of(part)):
            return False
    return True


def _needs_constructor(hint: Any) -> bool:
    """Whether building a class takes more than setting its fields, which is all msgspec does."""
    kind, fields = get_origin(hint) or hint, hints.fields_of(hint)
    if hints.has_pydantic_settings(kind) or any(hints.is_pydantic(f.default) for f in fields):
        return True
    if attrs.has(kind):
        return any(field.converter or not field.init for field in attrs.fields(kind))
    # The lists differ if there is an InitVar, or a field with init=False.
    if dataclasses.is_dataclass(kind):
        return [f.name for f in dataclasses.fields(kind)] != [f.name for f in fields]
    return False


class _MsgspecType:
    converts_scalars = False
    refuses_unknown_fields = False

    def __init__(self, hint: Any) -> None:
        self._hint, self.needs_seconds = hint, has_times(hint)
        self._decoder = msgspec.json.Decoder(hint, dec_hook=path_value)
        self._first_schema = self._describe("#/$defs/")  # Raises for a class that it does not know.

    def schema(self, ref_prefix: str) -> Schema:
        return dict(self._first_schema) if ref_prefix == "#/$defs/" else self._describe(ref_prefix)

    def _describe(self, ref_prefix: str) -> Schema:
        template = ref_prefix + "{name}"
        describe = schema_with_times if self.needs_seconds else msgspec.json.schema
        return describe(self._hint, schema_hook=path_schema, ref_template=template)

    def decode(self, data: bytes) -> Any:
        return self._decoder.decode(data)

    def explain(self, error: Exception, value: Any, path: Path) -> list[str] | None:
        if not isinstance(error, msgspec.ValidationError):
            return None
        what, _, inner = str(error).partition(" - at `$")
        place = "".join(map(str, path)) + inner.removesuffix("`")
        return [located((place.removeprefix("."),) if place else (), what)]


def path_schema(kind: type) -> Schema:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"{kind.__qualname__} has no JSON form")


def path_value(kind: type, value: Any) -> Any:
    return kind(msgspec.convert(value, str))


def _cause(error: Exception) -> str:
    """Describe the error without pydantic's advice to allow arbitrary types, which cannot help."""
    if unknown := re.search(r"schema for <class '(?:[^']*\.)?([^']+)'>", str(error)):
        return f"{unknown[1]} has no JSON form"
    return str(error).partition("\n")[0]


def _merge_definitions(
    generate: Callable[[str], Schema], definitions: Schema, prefix: str = ""
) -> tuple[Schema, Schema]:
    """Add a schema's definitions to the tool's, renamed if two classes have one name."""
    schema = generate(f"#/$defs/{prefix}")
    own = {prefix + name: body for name, body in schema.pop("$defs", {}).items()}
    for body in (schema, *own.values()):
        _forbid_extras(body)
    if any(definitions.get(name, body) != body for name, body in own.items()):
        return _merge_definitions(generate, definitions, f"{prefix}Other")
    definitions.update(own)
    return schema, own


def _forbid_extras(schema: Schema) -> None:
    """Forbid extra fields and items in the schema, since they would be dropped silently."""
    if "properties" in schema and "title" in schema:
        schema.setdefault("additionalProperties", False)
    if "prefixItems" in schema and not schema.get("items"):
        schema.setdefault("maxItems", len(schema["prefixItems"]))
