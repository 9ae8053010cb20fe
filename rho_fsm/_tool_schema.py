"""What providers demand of a tool's name and schema, wherever the tool comes from."""

from collections.abc import Collection, Iterable
from typing import Any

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
