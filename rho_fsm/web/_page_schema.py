"""Makes a tool from a page's declaration, without letting its schema cost the server much.

A pattern, a reference or a set of alternatives can make one check take minutes. So the model is
shown the whole schema, and its calls are checked only against the keywords that take linear time.
"""

from typing import Any

from attrs import evolve

from rho_fsm.errors import ConfigError
from rho_fsm.model import ToolSpec
from rho_fsm.schemas.form import plain_object
from rho_fsm.tools import Tool, external_tool

ALTERNATIVES = 64  # At a schema's root, where they are merged into one object.

_CHECKED = (
    *("type", "nullable", "enum", "const", "required"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)
_CHECKED_DEPTH = 8


def page_tool(declared: ToolSpec) -> Tool:
    name, schema = declared.name, declared.parameters
    try:
        if schema.get("type", "object") != "object":
            raise ValueError("it must describe an object")
        if sum(len(schema.get(key, ())) for key in ("allOf", "anyOf", "oneOf")) > ALTERNATIVES:
            raise ValueError(f"it may have {ALTERNATIVES} alternatives at its root, at most")
        shown = plain_object(schema)
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"the parameters of tool {name!r} are not a valid JSON schema: {error}"
        ) from None
    tool = external_tool(name, declared.description, _checked_part(shown, _CHECKED_DEPTH))
    return evolve(tool, spec=evolve(tool.spec, parameters=shown))


def _checked_part(schema: Any, depth: int) -> dict[str, Any]:
    """A schema that allows at least what this one does."""
    if not (isinstance(schema, dict) and depth):
        return {}
    part = {key: schema[key] for key in _CHECKED if key in schema}
    if isinstance(properties := schema.get("properties"), dict):
        part["properties"] = {k: _checked_part(v, depth - 1) for k, v in properties.items()}
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        part["additionalProperties"] = False
    if "items" in schema and "prefixItems" not in schema:
        part["items"] = _checked_part(schema["items"], depth - 1)
    return part
