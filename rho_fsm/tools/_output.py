"""The tool through which a model gives a typed result."""

import json
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from rho_fsm.messages import ToolOutput
from rho_fsm.model import ToolSpec
from rho_fsm.schemas.arguments import summary
from rho_fsm.schemas.canonical import canonical, fields_in
from rho_fsm.schemas.form import name_problems
from rho_fsm.schemas.hints import aliased
from rho_fsm.schemas.references import Schema
from rho_fsm.schemas.shape import Shape, object_schema
from rho_fsm.tools._tool import Tool, ToolContext

NAME = "final_result"
_DESCRIPTION = "Give the final result. Call this once the work is done: it ends the conversation."


def output_tool(output_type: Any) -> tuple[Tool, Callable[[dict[str, Any]], Any]]:
    """The tool, and a function that turns its valid arguments into the typed value."""
    definitions: Schema = {}
    shape = Shape(output_type, definitions, "output=")
    root = _object_of(shape.schema, definitions)
    boxed = root is None
    if root is None:
        root = {
            "type": "object",
            "properties": {"value": shape.schema},
            "required": ["value"],
            "additionalProperties": False,
        }
    known, needed = root["properties"], root.get("required", ())
    takes_extras = root.get("additionalProperties", False) is not False

    def validate(arguments: dict[str, Any]) -> str | None:
        if problems := name_problems(arguments, arguments if takes_extras else known, needed):
            return "; ".join(problems)
        if boxed:
            return summary(shape.problems(arguments["value"], ("value",)))
        return summary(shape.problems(arguments))

    def value_of(arguments: dict[str, Any]) -> Any:
        return shape.read(arguments["value"] if boxed else arguments)

    def received(arguments: dict[str, Any]) -> dict[str, Any]:
        value = canonical(value_of(arguments))
        return value if isinstance(value, dict) and not boxed else {"value": value}

    def values(arguments: dict[str, Any]) -> dict[str, Any]:
        value = value_of(arguments)
        if boxed:
            return {"value": value}
        fields = value if isinstance(value, dict) else fields_in(value)
        return {"value": value} if fields is None else dict(fields)

    made = Tool(
        spec=ToolSpec(NAME, _DESCRIPTION, object_schema(root, definitions)),
        validate=validate,
        invoke=_accept,
        received=received,
        values=values,
        idempotent=True,
    )
    return made, value_of


def takes_prose(output_type: Any) -> bool:
    """Whether the type is a union with `str`, so that a plain answer is a valid result.

    A `str` with constraints does not count, since nothing would check a plain answer against them.
    """
    members = _members(output_type)
    return len(members) > 1 and str in members


def _members(hint: Any) -> list[Any]:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return [member for part in parts for member in _members(part)]
    if origin is Annotated and all(isinstance(note, str) for note in parts[1:]):
        return _members(parts[0])
    if not hasattr(hint, "__supertype__") and (meant := aliased(hint)) is not None:
        return _members(meant)
    return [hint]


async def _accept(arguments: dict[str, Any], context: ToolContext) -> ToolOutput:
    return ToolOutput("Result accepted.", terminate=True)


def _object_of(schema: Schema, definitions: Schema) -> Schema | None:
    """The type's object schema, or None if it has no fields.

    The schema is removed from `definitions`, unless the type is recursive.
    """
    name = schema.get("$ref", "").rpartition("/")[2]
    body: Schema = definitions.get(name, schema)
    if "properties" not in body:
        return None
    if name and json.dumps(schema["$ref"]) not in json.dumps(definitions):
        del definitions[name]
    return body
