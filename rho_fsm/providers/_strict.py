"""Decides whether a vendor may hold the typed result to its schema while the model writes it.

Each vendor enforces only a part of JSON Schema, and refuses or ignores the rest. We ask for it only
if the schema lies in the part that they share, so that no valid value becomes impossible to give.
"""

from typing import Any

from rho_fsm.model import Request, ToolSpec
from rho_fsm.providers._json import Object
from rho_fsm.providers._vendors import Dialect

_NOTES = {"title", "description"}
_KEYWORDS = {"type", "enum", "anyOf", "items", "properties", "required", "additionalProperties"}
_SCALARS = ("string", "integer", "number", "boolean", "null")
# These are within every vendor's limits. A recursive type passes the first.
_MAX_DEPTH, _MAX_UNIONS, _MAX_PARTS = 5, 16, 200


class _UnfitError(Exception):
    pass


def strict_schema(tool: ToolSpec, request: Request, dialect: Dialect) -> Object | None:
    """The schema to enforce for this tool, or None if it is to go as an ordinary one."""
    if tool.name != request.result_tool or not dialect.strict_tools:
        return None
    root = dict(tool.parameters)
    try:
        return _Closer(root.pop("$defs", {})).closed(root, depth=0)
    except _UnfitError:
        return None


class _Closer:
    def __init__(self, definitions: Object) -> None:
        self._definitions, self._unions, self._parts = definitions, 0, 0

    def closed(self, schema: Any, depth: int) -> Object:
        """The schema with its references written out, and no extra keys in its objects."""
        self._parts += 1
        _need(isinstance(schema, dict) and depth <= _MAX_DEPTH and self._parts <= _MAX_PARTS)
        made: Object = dict(schema)
        if reference := made.pop("$ref", None):
            _need(made.keys() <= _NOTES)
            return self.closed(self._definitions.get(reference.rpartition("/")[2]), depth) | made
        _need(made.keys() <= _KEYWORDS | _NOTES)
        if "anyOf" in made:
            self._unions += 1
            _need(self._unions <= _MAX_UNIONS and made.keys() <= {"anyOf", *_NOTES})
            return made | {"anyOf": [self.closed(each, depth + 1) for each in made["anyOf"]]}
        if made.get("type") == "array":
            return made | {"items": self.closed(made.get("items"), depth + 1)}
        if "enum" in made and all(isinstance(each, str) for each in made["enum"]):
            made["type"] = "string"  # Vendors want every part to have a type.
        if made.get("type") != "object":
            self._parts += len(made.get("enum", ()))
            _need(made.get("type") in _SCALARS and self._parts <= _MAX_PARTS)
            return made
        fields = made.get("properties", {})
        _need(fields and {*made.get("required", ())} == {*fields})
        _need(made.get("additionalProperties", False) is False)
        fields = {name: self.closed(each, depth + 1) for name, each in fields.items()}
        return made | {"properties": fields, "additionalProperties": False}


def _need(condition: object) -> None:
    if not condition:
        raise _UnfitError
