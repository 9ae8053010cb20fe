"""Passes what a page writes for the model, besides its messages, through `check_input`."""

import logging
from typing import Any

from starlette.exceptions import HTTPException

from rho_fsm.base.text import mend, text_of
from rho_fsm.errors import ConfigError
from rho_fsm.model import ToolSpec
from rho_fsm.runtime.driving.hooks import CheckInput, resolved
from rho_fsm.web._request import invalid

_log = logging.getLogger("rho_fsm")


async def screened_text(check: CheckInput | None, text: str, what: str) -> str:
    if check is None or not text:
        return text
    try:
        checked = await resolved(check(text))
    except HTTPException:
        raise
    except Exception:
        _log.info("check_input refused %s", what, exc_info=True)
        raise invalid(f"The server refused {what}.") from None
    if not isinstance(checked, str):
        raise ConfigError(f"check_input must return the text to use, not {type(checked).__name__}")
    return mend(checked)


async def screened_tool(check: CheckInput | None, tool: ToolSpec) -> ToolSpec:
    """Descriptions and titles may be rewritten. The page relies on the rest, such as names and
    the values of an enum, so the tool is refused if `check` would change any of it.
    """
    if check is None:
        return tool
    what, fixed = f"the tool {tool.name}", [tool.name]

    async def screened(value: Any) -> Any:
        if isinstance(value, list):
            return [await screened(item) for item in value]
        if not isinstance(value, dict):
            fixed.append(text_of(value))
            return value
        copy = {}
        for key, item in value.items():
            fixed.append(key)
            if key in ("description", "title") and isinstance(item, str):
                copy[key] = await screened_text(check, item, what)
            else:
                copy[key] = await screened(item)
        return copy

    description = await screened_text(check, tool.description, what)
    parameters = await screened(tool.parameters)
    words = " ".join(fixed)
    if words not in await screened_text(check, words, what):
        raise invalid(f"The server refused {what}.")
    return ToolSpec(tool.name, description, parameters)
