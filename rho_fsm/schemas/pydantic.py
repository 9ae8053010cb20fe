"""Describing and validating a hint with pydantic, which is slow to import.

pydantic does not understand msgspec's structs and constraints, attrs classes, or a description
given as a string in `Annotated`. `_Translator` converts those to pydantic's equivalents, so that
pydantic can validate the whole type.
"""

import base64
import collections.abc
import datetime
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import UnionType
from typing import Annotated, Any, LiteralString, Union, get_args, get_origin

import attrs
import msgspec
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, core_schema

from rho_fsm.base.text import describe
from rho_fsm.schemas import hints
from rho_fsm.schemas._dropped import dropped_fields
from rho_fsm.schemas.arguments import Path, located

# These are all read as lists. pydantic does not support `Collection`, and it validates the items of
# the others lazily, when the tool is already running.
_COLLECTIONS = (collections.abc.Collection, collections.abc.Iterable)
_ITERATORS = (collections.abc.Iterator, collections.abc.Generator)
_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length")
_CHECKS = (*_CONSTRAINTS, "pattern", "tz")
_ABSENT = object()  # Marks an item that the model left out, so that its class uses the default.


class _DroppedFieldsError(Exception):
    pass


class PydanticType:
    # pydantic converts them by its own rules, which a type can make strict.
    converts_scalars = True
    needs_seconds = False

    def __init__(self, hint: Any) -> None:
        self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(
            _Translator().translate(hint)
        )
        _refuse_ignored_constraints(self._adapter.core_schema)
        # "forbid" applies to every class in the type, so it cannot be used if one takes extras.
        self.refuses_unknown_fields = not any(map(_takes_extras, _nodes(self._adapter.core_schema)))

    def schema(self, ref_prefix: str) -> dict[str, Any]:
        return self._adapter.json_schema(
            ref_template=ref_prefix + "{model}", schema_generator=_Generator
        )

    def decode(self, data: bytes) -> Any:
        if self.refuses_unknown_fields:
            return self._adapter.validate_json(data, extra="forbid")
        # What is invalid for one class of a union may pass as another, which drops some fields.
        # The search uses up iterators, so it gets a value of its own.
        typed = self._adapter.validate_json(data)
        if dropped := list(dropped_fields(msgspec.json.decode(data), typed)):
            raise _DroppedFieldsError(dropped)
        return self._adapter.validate_json(data)

    def explain(self, error: Exception, value: Any, path: Path) -> list[str] | None:
        if isinstance(error, _DroppedFieldsError):
            text = "unknown field, or one of a class for which this value is not valid"
            return [located(path + place, text) for place in error.args[0]]
        return _explain(error, value, path)


def result_reader(hint: Any) -> Callable[[Any], Any]:
    """A function that reads what `model_dump` wrote, and ignores unknown fields."""
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_Translator().translate(hint))
    adapter.json_schema(schema_generator=_Generator)  # Raises for a type that has no JSON form.
    renamed = list(_written_names(adapter.core_schema))

    def read(data: Any) -> Any:
        text = msgspec.json.encode(_by_name(data, renamed) if renamed else data)
        with suppress(Exception):  # The classes' own settings first, so that extras are kept.
            return adapter.validate_json(text, by_name=True, by_alias=True)
        try:
            return adapter.validate_json(text, by_name=True, by_alias=True, extra="ignore")
        except Exception as error:  # A class's own validators can raise anything.
            raise ValueError("; ".join(_explain(error, data, ()) or [describe(error)])) from error

    return read


def _written_names(schema: CoreSchema) -> Iterator[dict[str, str]]:
    """For each model that is written with names that it cannot read, its fields by those names."""
    for node in _nodes(schema):
        if node.get("type") == "model" and node["cls"].model_config.get("serialize_by_alias"):
            fields = {n: f for n, f in node["cls"].model_fields.items() if not f.exclude}
            if any(
                f.serialization_alias not in (None, f.validation_alias) for f in fields.values()
            ):
                yield {field.serialization_alias or name: name for name, field in fields.items()}


def _by_name(data: Any, models: list[dict[str, str]]) -> Any:
    """Rename the keys of each object that has all the written names of one of `models`."""
    if isinstance(data, list):
        return [_by_name(item, models) for item in data]
    if not isinstance(data, dict):
        return data
    names = next((names for names in models if names.keys() <= data.keys()), {})
    return {names.get(key, key): _by_name(item, models) for key, item in data.items()}


def _explain(error: Exception, value: Any, path: Path) -> list[str] | None:
    if not isinstance(error, pydantic.ValidationError):
        return None
    return [
        located(path + _path_in_data(item["loc"], value, item["type"] == "missing"), item["msg"])
        for item in error.errors(include_url=False)
    ]


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        schema = [part for key, part in schema.items() if key != "default" or "type" not in schema]
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _nodes(part)


def _refuse_ignored_constraints(schema: CoreSchema) -> None:
    """A pydantic class has built its own validator, which passes over `msgspec.Meta`."""
    for kind in (node["cls"] for node in _nodes(schema) if isinstance(node.get("cls"), type)):
        for name, field in getattr(kind, "__pydantic_fields__", {}).items():
            inner = (note for hint in hints.walk(field.annotation) for note in hints.notes_of(hint))
            metas = [each for each in (*field.metadata, *inner) if isinstance(each, msgspec.Meta)]
            if any(getattr(meta, key) is not None for meta in metas for key in _CHECKS):
                raise TypeError(
                    f"the msgspec.Meta in {kind.__name__}.{name} would not be checked: inside a "
                    "pydantic model, use pydantic.Field"
                )


def _takes_extras(node: dict[str, Any]) -> bool:
    # A model with a custom `__init__` validates again, and that validation ignores "forbid".
    behaviours = node.get("extra_behavior"), node.get("extra_fields_behavior")
    return "allow" in behaviours or node.get("custom_init") is True


def _path_in_data(place: Path, value: Any, is_missing: bool) -> Path:
    """An error's place without pydantic's labels for the members of unions."""
    steps = []
    for number, step in enumerate(place, 1):
        if (isinstance(value, dict) and step in value) or (
            isinstance(value, list) and isinstance(step, int) and step < len(value)
        ):
            value = value[step]  # type: ignore[index]
            steps.append(step)
        elif is_missing and number == len(place):
            steps.append(step)
    return tuple(steps)


def _from_base64(value: Any) -> bytes:
    return base64.b64decode(value, validate=True)


class _Base64:
    """Reads bytes as base64, as msgspec does, so that both libraries give the same value."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(_from_base64, core_schema.str_schema())

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64"}


# Types that msgspec reads, but that pydantic reads differently or not at all.
_REPLACEMENTS: dict[Any, Any] = {
    bytes: _Base64,
    bytearray: Annotated[_Base64, pydantic.AfterValidator(bytearray)],
    memoryview: Annotated[_Base64, pydantic.AfterValidator(lambda data: memoryview(data))],
    msgspec.Raw: Annotated[
        Any, pydantic.AfterValidator(lambda data: msgspec.Raw(msgspec.json.encode(data)))
    ],
    LiteralString: str,
}


def _needs_translation(hint: Any) -> bool:
    """Whether pydantic would refuse this hint, or ignore part of it."""
    kind = get_origin(hint) or hint
    if any(isinstance(note, str | msgspec.Meta) for note in hints.notes_of(hint)):
        return True
    if not hints.is_record(kind):
        return kind in (*_REPLACEMENTS, *_COLLECTIONS, *_ITERATORS, msgspec.UnsetType)
    if hints.is_typed_dict(kind) and sys.version_info < (3, 12):
        return type(kind).__module__ == "typing" or _has_generic_base(kind)
    return attrs.has(kind) or issubclass(kind, msgspec.Struct) or _has_generic_base(kind)


def _has_generic_base(kind: type) -> bool:
    return any(hints.is_record(get_origin(base)) for base in getattr(kind, "__orig_bases__", ()))


class _Translator:
    def __init__(self) -> None:
        self._stand_ins: list[tuple[Any, type]] = []  # Not a dict: a hint need not be hashable.

    def translate(self, hint: Any) -> Any:
        if not any(map(_needs_translation, hints.walk(hint))):
            return hint
        origin, parts = get_origin(hint) or hint, get_args(hint)
        if origin is Annotated:
            # Bytes with pydantic metadata, such as Base64Bytes, are left for pydantic to read.
            as_it_is = parts[0] is bytes and any(map(hints.is_pydantic, parts[1:]))
            notes = [each for note in parts[1:] for each in _translate_note(note)]
            return Annotated[bytes if as_it_is else self.translate(parts[0]), *notes]
        if origin in (Union, UnionType):
            members = [part for part in parts if part is not msgspec.UnsetType]
            return Union[tuple(map(self.translate, members))]  # noqa: UP007
        if origin in _REPLACEMENTS:
            return _REPLACEMENTS[origin]
        if origin in (*_COLLECTIONS, *_ITERATORS):
            items = list[self.translate(parts[0]) if parts else Any]  # type: ignore[misc,valid-type]
            is_list = origin in _COLLECTIONS
            return items if is_list else Annotated[items, pydantic.AfterValidator(_one_by_one)]
        if hints.is_record(origin) or hints.aliased(hint) is not None:
            return self._stand_in(hint)
        return origin[tuple(map(self.translate, parts))]

    def _stand_in(self, hint: Any) -> type:
        """A class that gives pydantic a named schema for `hint`, so that it can be recursive."""
        for known, made in self._stand_ins:
            if known == hint:
                return made
        name = (get_origin(hint) or hint).__name__
        reference, started = f"{name}:{len(self._stand_ins)}", False

        def get_schema(source: Any, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
            nonlocal started
            if started:
                return core_schema.definition_reference_schema(reference)
            started = True
            if (meant := hints.aliased(hint)) is not None:
                inner, build = handler.generate_schema(self.translate(meant)), _unchanged
            else:
                inner, build = self._record(hint, handler)
            return core_schema.no_info_after_validator_function(build, inner, ref=reference)

        made = type(name, (), {"__get_pydantic_core_schema__": staticmethod(get_schema)})
        self._stand_ins.append((hint, made))
        return made

    def _record(self, hint: Any, handler: pydantic.GetCoreSchemaHandler) -> tuple[CoreSchema, Any]:
        """The schema of a class's fields, and a function that makes the class from them."""
        kind, fields = get_origin(hint) or hint, hints.fields_of(hint)
        if hints.has_pydantic_settings(kind):
            raise TypeError(
                f"the pydantic validators or configuration of {kind.__name__} would be skipped: "
                "make it a pydantic model"
            )
        schemas = {field.name: self._field(field, handler) for field in fields}
        config = getattr(kind, "__struct_config__", None)
        if config and config.tag_field:
            schemas = {config.tag_field: core_schema.literal_schema([config.tag]), **schemas}
        optional = {field.name for field in fields if not field.required}

        def build(values: dict[str, Any]) -> Any:
            given = [field for field in fields if values.get(field.name, _ABSENT) is not _ABSENT]
            return kind(**{field.keyword: values[field.name] for field in given})

        if issubclass(kind, tuple) or (config and config.array_like):
            items = [
                core_schema.with_default_schema(schema, default_factory=lambda: _ABSENT)
                if name in optional and schema["type"] != "default"
                else schema
                for name, schema in schemas.items()
            ]
            return core_schema.tuple_schema(items), lambda row: build(
                dict(zip(schemas, row, strict=True))
            )
        keys = {
            name: core_schema.typed_dict_field(
                schema, required=name not in optional and schema["type"] != "default"
            )
            for name, schema in schemas.items()
        }
        for field in fields:
            if isinstance(field.default, FieldInfo) and field.default.is_required():
                keys[field.name]["required"] = True
        return core_schema.typed_dict_schema(keys, cls=kind), build

    def _field(self, field: hints.Field, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
        if isinstance(field.default, FieldInfo):
            return handler.generate_schema(self.translate(Annotated[field.hint, field.default]))
        schema = handler.generate_schema(self.translate(field.hint))
        if field.default is hints.NO_DEFAULT:
            return schema
        return core_schema.with_default_schema(schema, default=field.default)


def _unchanged(value: Any) -> Any:
    return value


def _one_by_one(items: list[Any]) -> Iterator[Any]:
    yield from items


def _translate_note(note: Any) -> Iterator[Any]:
    if isinstance(note, str):
        yield pydantic.Field(description=note)
    elif isinstance(note, msgspec.Meta):
        options = {
            key: getattr(note, key) for key in (*_CONSTRAINTS, "title", "description", "examples")
        }
        # Compiled, so that Python's regular expressions are used, as msgspec does.
        options["pattern"] = note.pattern and re.compile(note.pattern)
        options["json_schema_extra"] = note.extra_json_schema
        yield pydantic.Field(**{key: value for key, value in options.items() if value is not None})
        if note.tz is not None:
            yield pydantic.AfterValidator(partial(_check_zone, note.tz))
    else:
        yield note


def _check_zone(wanted: bool, value: datetime.datetime | datetime.time | None) -> Any:
    if value is not None and (value.tzinfo is not None) != wanted:
        raise ValueError(f"expected a time {'with' if wanted else 'without'} a time zone")
    return value
