"""Which arguments a tool's calls may have, and may lack, as the tool receives them."""

from contextlib import suppress
from typing import Any

from rho_fsm.base.text import plain
from rho_fsm.rules.proof.examples import completed, forms_of
from rho_fsm.rules.proof.subject import ProvedTool
from rho_fsm.rules.rule import FINAL_RESULT
from rho_fsm.schemas import hints


def declared(tool: ProvedTool) -> dict[str, Any]:
    properties: dict[str, Any] = tool.spec.parameters.get("properties", {})
    return properties


def is_open(tool: ProvedTool) -> bool:
    """Whether a call may have arguments that the schema does not declare."""
    root = tool.spec.parameters
    return root.get("additionalProperties") is not False or "patternProperties" in root


def may_have(tool: ProvedTool, name: str) -> bool:
    # A typed result is received as all its fields, and its schema may not show them all.
    return name in declared(tool) or is_open(tool) or tool.spec.name == FINAL_RESULT


def may_lack(tool: ProvedTool, name: str) -> bool:
    """A function always gets its defaults. A schema's are left out where they would not fit."""
    if name in tool.spec.parameters.get("required", ()):
        return False
    if tool.values and name in declared(tool):
        with suppress(Exception):  # The example may not be valid.
            root = tool.spec.parameters
            return name not in tool.received(plain(completed({}, root, root)))
    return True


def may_be_null(tool: ProvedTool, name: str) -> bool:
    forms = forms_of(declared(tool).get(name), tool.spec.parameters)
    if any(each.get("type", "null") == "null" for each in forms):
        return True
    if not tool.values:
        return False
    # A validator or a default may give what the type does not allow.
    field = next((each for each in tool.takes if each.name == name), None)
    if field is None or (not field.required and field.default in (None, hints.NO_DEFAULT)):
        return True
    return any(map(hints.is_pydantic, (field.hint, *hints.notes_of(field.hint))))
