"""Carrying out `Screen`: the user's `check_input`, and the validation of edited arguments."""

from collections.abc import Iterable
from typing import TypeVar

from attrs import evolve

from rho_fsm.answers import PendingCall
from rho_fsm.base.text import mend
from rho_fsm.core import inputs
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.runtime.driving.adapters import find_tool
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.tools import Tool

Message = TypeVar("Message", bound=inputs.Prompt | inputs.Steer | inputs.FollowUp)


def with_checked_text(command: Message, text: object) -> Message:
    """`text` is what `check_input` returned."""
    if not isinstance(text, str):
        raise ConfigError(f"check_input must return the text to use, not {type(text).__name__}")
    return evolve(command, text=mend(str.__str__(text)))


def check_edits(tools: dict[str, Tool], edited: Iterable[PendingCall]) -> None:
    """Raise `RefusedError` if edited arguments are invalid. The call then stays pending."""
    for call in edited:
        tool = find_tool(tools, (*call.via, call.name))
        problem = (
            problem_with(tool, call.arguments) if tool else f"the tool {call.name!r} is missing"
        )
        if problem:
            raise RefusedError(f"the edited arguments of call {call.id!r} are invalid: {problem}")
