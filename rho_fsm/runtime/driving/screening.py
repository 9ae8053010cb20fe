"""Carrying out `Screen`: the user's `check_input`, and the validation of edited arguments."""

from base64 import b64encode
from collections.abc import Iterable
from typing import TypeVar

from rho_fsm.answers import PendingCall
from rho_fsm.base.replace import replace
from rho_fsm.base.text import mend
from rho_fsm.core import inputs
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.messages import File
from rho_fsm.runtime.driving.adapters import find_tool
from rho_fsm.runtime.driving.hooks import CheckInput, resolved
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.tools import Tool

Message = TypeVar("Message", bound=inputs.Prompt | inputs.Steer | inputs.FollowUp)


async def with_checked_message(check: CheckInput, command: Message) -> Message:
    """The model reads the names and the texts of attached files too, so they are checked."""

    async def checked(text: str) -> str:
        return _as_text(await resolved(check(text)))

    async def checked_file(file: File) -> File:
        name, text = file.name and await checked(file.name), file.text
        data = file.data if text is None else b64encode((await checked(text)).encode()).decode()
        return File(data, file.mime_type, name)

    command = replace(command, text=await checked(command.text))
    if isinstance(command, inputs.Prompt):
        return replace(command, files=tuple([await checked_file(each) for each in command.files]))
    return command


def with_checked_text(command: Message, text: object) -> Message:
    """`text` is what `check_input` returned."""
    return replace(command, text=_as_text(text))


def _as_text(text: object) -> str:
    if not isinstance(text, str):
        raise ConfigError(f"check_input must return the text to use, not {type(text).__name__}")
    return mend(str.__str__(text))


def check_edits(tools: dict[str, Tool], edited: Iterable[PendingCall]) -> None:
    """Raise `RefusedError` if edited arguments are invalid. The call then stays pending."""
    for call in edited:
        tool = find_tool(tools, (*call.via, call.name))
        problem = (
            problem_with(tool, call.arguments) if tool else f"the tool {call.name!r} is missing"
        )
        if problem:
            raise RefusedError(f"the edited arguments of call {call.id!r} are invalid: {problem}")
