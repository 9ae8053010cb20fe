"""Following the references in a schema, which may come from outside and hold anything."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]


def at_pointer(data: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        data = data[int(key)] if isinstance(data, list) else data[key]
    return data


def resolved(schema: Any, root: Schema) -> Schema:
    """The schema, or the part of `root` that it refers to. `{}` if that is not understood."""
    if isinstance(schema, dict) and "$ref" in schema:
        reference, schema = str(schema["$ref"]).removeprefix(str(root.get("$id", ""))), None
        with suppress(LookupError, TypeError, ValueError):
            if reference.partition("/")[0] == "#":
                schema = at_pointer(root, unquote(reference))
    return schema if isinstance(schema, dict) else {}


def options_of(schema: Any, root: Schema, followed: set[str] | None = None) -> Iterator[Schema]:
    """The alternatives that a schema allows. `{}` stands for whatever is not understood."""
    if not isinstance(schema, dict):
        yield {}
        return
    followed = set() if followed is None else followed
    if schema.get("nullable") is True:  # OpenAPI's spelling, which MCP servers pass on.
        yield {"type": "null"}
    parts = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
        parts = schema["allOf"]
    if isinstance(reference := schema.get("$ref"), str):
        if reference not in followed:
            followed.add(reference)
            yield from options_of(resolved(schema, root), root, followed)
    elif isinstance(parts, list) and "type" not in schema:
        for part in parts:
            yield from options_of(part, root, followed)
    else:
        yield schema
