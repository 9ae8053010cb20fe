"""Gives times the `format` that msgspec leaves out, without which a model sees only "string"."""

import datetime
from collections.abc import Iterator
from typing import Any, get_origin

import msgspec
from msgspec import inspect as types

from rho_fsm.schemas import hints
from rho_fsm.schemas.references import Schema


def has_times(hint: Any) -> bool:
    return any(part is datetime.datetime or part is datetime.time for part in hints.walk(hint))


def schema_with_times(hint: Any, **options: Any) -> Schema:
    """What `msgspec.json.schema` gives for these options, with a format for each time."""
    records = [part for part in hints.walk(hint) if hints.is_record(get_origin(part) or part)]
    (schema, *references), defined = msgspec.json.schema_components([hint, *records], **options)
    _mark(types.type_info(hint), schema)
    for record, reference in zip(records, references, strict=True):
        body = defined[reference["$ref"].removeprefix(options["ref_template"].format(name=""))]
        fields: Any = types.type_info(record).fields  # type: ignore[attr-defined]
        # A record that is written as an array may begin with a tag.
        forms = body.get("prefixItems") or [body["properties"][f.encode_name] for f in fields]
        for field, form in zip(reversed(fields), reversed(forms), strict=False):
            _mark(field.type, form)
    return schema | {"$defs": defined} if defined else schema


def _mark(kind: types.Type, schema: Schema) -> None:
    """A union of msgspec's has at most one text, one array and one object, so none is mistaken."""
    for option in schema.get("anyOf", ()):
        _mark(kind, option)
    for member in _members(kind):
        match member, schema:
            case types.DateTimeType(tz=zoned), {"type": "string"}:
                schema.setdefault("format", "date-time-local" if zoned is False else "date-time")
            case types.TimeType(tz=zoned), {"type": "string"}:
                schema.setdefault("format", "time" if zoned else "partial-time")
            case types.CollectionType(item_type=item), {"items": dict(form)}:
                _mark(item, form)
            case types.DictType(value_type=item), {"additionalProperties": dict(form)}:
                _mark(item, form)
            case types.TupleType(item_types=items), {"prefixItems": forms}:
                for item, form in zip(items, forms, strict=True):
                    _mark(item, form)


def _members(kind: types.Type) -> Iterator[types.Type]:
    if isinstance(kind, types.Metadata):
        yield from _members(kind.type)
    elif isinstance(kind, types.UnionType):
        for part in kind.types:
            yield from _members(part)
    else:
        yield kind
