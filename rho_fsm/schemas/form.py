"""What providers demand of a tool's name and schema, wherever the tool comes from."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

from rho_fsm.schemas.references import resolved

NAME_CHARS = "A-Za-z0-9_-"
NAME_LENGTH = 64


def declare_items(schema: Any) -> None:
    """Give each array in `schema` the `items` object without which OpenAI refuses it."""
    if isinstance(schema, list):
        for option in schema:
            declare_items(option)
    elif isinstance(schema, dict):
        kind = schema.get("type")
        is_array = "array" in kind if isinstance(kind, list) else kind == "array"
        if is_array and not isinstance(schema.get("items"), dict | list):
            schema["items"] = {}
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            declare_items(schema.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(schema.get(key), dict):
                declare_items(list(schema[key].values()))


def name_problems(given: Iterable[str], known: Collection[str], needed: Iterable[str]) -> list[str]:
    problems = [f"missing required argument `{name}`" for name in needed if name not in given]
    if unknown := [f"`{name}`" for name in given if name not in known]:
        takes = ", ".join(known) or "none"
        problems.append(f"unknown argument {', '.join(unknown)} (this tool takes: {takes})")
    return problems


def plain_object(original: dict[str, Any]) -> dict[str, Any]:
    """Providers want a plain object at the root, so alternatives there become optional fields."""
    schema = copy.deepcopy(original)
    parts = [schema, *schema.pop("allOf", ())]
    if "$ref" in schema:
        parts.append({"$ref": schema.pop("$ref")})
    parts = [resolved(part, schema) for part in parts]
    options = [resolved(part, schema) for key in ("anyOf", "oneOf") for part in schema.pop(key, ())]
    forms: dict[str, list[Any]] = {}
    for part in parts + options:
        _check_fields(part)
        for name, form in (part.get("properties") or {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    required = [name for part in parts for name in part.get("required") or ()]
    for key in ("$schema", "enum", "not"):
        schema.pop(key, None)
    schema |= {
        "type": "object",
        "properties": {k: v[0] if len(v) == 1 else {"anyOf": v} for k, v in forms.items()},
        "required": list(dict.fromkeys(required)),
    }
    declare_items(schema)
    return schema


def _check_fields(part: dict[str, Any]) -> None:
    properties, required = part.get("properties") or {}, part.get("required") or []
    if not isinstance(properties, dict) or not all(
        isinstance(form, dict | bool) for form in properties.values()
    ):
        raise TypeError('"properties" must map each name to a schema')
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise TypeError('"required" must be a list of names')
