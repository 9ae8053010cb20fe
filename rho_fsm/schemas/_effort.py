"""Bounds the work of checking a value against a schema, which references can make exponential."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from rho_fsm.schemas.references import at_pointer

_ON_THE_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_ON_ITS_PARTS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)


def depth_of(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def effort(root: dict[str, Any], depth: int) -> int:
    """How many parts of the schema may be applied along one path into a value of this depth."""
    known: dict[tuple[int, int], int] = {}

    def count(schema: Any, depth: int) -> int:
        if not isinstance(schema, dict) or depth < 0:
            return 0
        if (key := (id(schema), depth)) not in known:
            known[key] = 1  # A reference may lead straight back here.
            same = _parts(schema, _ON_THE_VALUE, ("dependentSchemas", "dependencies"))
            with suppress(LookupError, TypeError, ValueError):
                same.append(at_pointer(root, unquote(schema["$ref"])))
            inner = _parts(schema, _ON_ITS_PARTS, ("properties", "patternProperties"))
            known[key] += sum(count(part, depth) for part in same)
            known[key] += max((count(part, depth - 1) for part in inner), default=0)
        return known[key]

    return count(root, depth)


def _parts(schema: dict[str, Any], keys: tuple[str, ...], maps: tuple[str, ...]) -> list[Any]:
    parts: list[Any] = []
    for key in schema.keys() & keys:
        parts += schema[key] if isinstance(schema[key], list) else [schema[key]]
    for key in schema.keys() & maps:
        parts += schema[key].values() if isinstance(schema[key], dict) else ()
    return parts
