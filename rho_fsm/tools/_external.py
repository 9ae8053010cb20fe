"""Tools that a JSON schema declares, and that something other than this process runs."""

from collections.abc import Mapping
from typing import Any

from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError, ToolError
from rho_fsm.messages import ToolOutput
from rho_fsm.model import ToolSpec
from rho_fsm.tools._function import tool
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
    from rho_fsm.schemas.declared import DeclaredSchema  # Slow to import.

    if not isinstance(description, str):
        raise ConfigError(f"the description of tool {name!r} must be a str")
    subject = f"the parameters of tool {name!r}"
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise ConfigError(
            f"{subject} must be the JSON schema of an object, "
            'such as {"type": "object", "properties": {}}'
        )
    try:
        schema = DeclaredSchema(plain(dict(parameters)))
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{subject} are not a valid JSON schema: {error}") from error

    async def invoke(arguments: dict[str, Any], context: ToolContext) -> ToolOutput:
        raise ToolError(f"{name} is an external tool, so it cannot run here")

    declared = Tool(
        spec=ToolSpec(name, description, schema.shown),
        validate=schema.problem,
        invoke=invoke,
        received=schema.received,
        external=True,
        aliases=schema.aliases,
    )
    return tool(declared, needs_approval=needs_approval, read_only=read_only)
