"""Tools that a JSON schema declares, and that something other than this process runs."""

from collections.abc import Mapping
from typing import Any

from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError, FormatError, ToolError
from rho_fsm.messages import ToolOutput
from rho_fsm.model import ToolSpec
from rho_fsm.schemas import located, name_problems, plain_object, read_against, summary
from rho_fsm.schemas.canonical import canonical
from rho_fsm.tools._function import to_tool
from rho_fsm.tools._tool import ApprovalCheck, Tool, ToolContext


def external_tool(
    name: str,
    description: str,
    parameters: Mapping[str, Any],
    *,
    needs_approval: bool | ApprovalCheck = False,
    read_only: bool = False,
) -> Tool:
    """Declare a tool that something else runs, such as a browser, a person or a long job.

    A call to it pauses the run until it is answered with a `ToolOutput`.

    Args:
        name: What the model calls it.
        description: What the model is told of it.
        parameters: The JSON schema of its arguments, which describes an object.
        needs_approval: As for `tool`. A call is approved before it is handed over.
        read_only: As for `tool`.
    """
    if not isinstance(description, str):
        raise ConfigError(f"the description of tool {name!r} must be a str")
    schema = _checked(name, parameters)
    defaults = {
        key: form["default"]
        for key, form in schema["properties"].items()
        if isinstance(form, dict) and "default" in form
    }
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema

    def validate(arguments: dict[str, Any]) -> str | None:
        known = schema["properties"] if is_closed else arguments
        if problems := name_problems(arguments, known, schema["required"]):
            return summary(problems)
        faults = read_against(plain(arguments), schema, schema).faults
        return summary([located(fault.path, fault.text) for fault in faults])

    def received(arguments: dict[str, Any]) -> dict[str, Any]:
        converted = read_against(plain(arguments), schema, schema).value
        result: dict[str, Any] = canonical(defaults | converted)
        return result

    async def invoke(arguments: dict[str, Any], context: ToolContext) -> ToolOutput:
        raise ToolError(f"{name} is an external tool, so it cannot run here")

    return to_tool(
        Tool(
            spec=ToolSpec(name, description, schema),
            validate=validate,
            invoke=invoke,
            received=received,
            external=True,
            read_only=read_only,
            needs_approval=bool(needs_approval),
            approval_check=needs_approval if callable(needs_approval) else None,
        )
    )


def _checked(name: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    subject = f"the parameters of tool {name!r}"
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise ConfigError(
            f"{subject} must be the JSON schema of an object, "
            'such as {"type": "object", "properties": {}}'
        )
    try:
        return plain_object(plain(dict(parameters)))
    except (FormatError, TypeError) as error:
        raise ConfigError(f"{subject} are not a valid JSON schema: {error}") from error
