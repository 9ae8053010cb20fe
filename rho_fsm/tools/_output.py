"""The tool through which a model gives a typed result."""

import json
from collections.abc import Callable
from typing import Any

from rho_fsm._tool_schema import name_problems
from rho_fsm.messages import ToolOutput
from rho_fsm.model import ToolSpec
from rho_fsm.tools._shape import Schema, Shape, object_schema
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
        return shape.problem(arguments["value"], "value") if boxed else shape.problem(arguments, "")

    def value_of(arguments: dict[str, Any]) -> Any:
        return shape.read(arguments["value"] if boxed else arguments)

    spec = ToolSpec(NAME, _DESCRIPTION, object_schema(root, definitions))
    return Tool(spec=spec, validate=validate, invoke=_accept, idempotent=True), value_of


async def _accept(arguments: dict[str, Any], context: ToolContext) -> ToolOutput:
    return ToolOutput("Result accepted.", terminate=True)


def _object_of(schema: Schema, definitions: Schema) -> Schema | None:
    """The type's own schema if it has fields, out of `definitions` unless it is recursive."""
    name = schema.get("$ref", "").rpartition("/")[2]
    body: Schema = definitions.get(name, schema)
    if "properties" not in body:
        return None
    if name and json.dumps(schema["$ref"]) not in json.dumps(definitions):
        del definitions[name]
    return body
