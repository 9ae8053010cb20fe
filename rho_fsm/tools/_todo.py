"""The model's task list. It lives in the session, as the details of the latest `todo` result."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Literal, TypedDict

from rho_fsm.messages import ToolOutput, ToolResultMessage
from rho_fsm.tools._function import tool

_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


class Todo(TypedDict):
    content: str
    status: Literal["pending", "in_progress", "completed"]


@tool(idempotent=True, read_only=True)
async def todo(todos: list[Todo]) -> ToolOutput:
    """Replace your task list. Send the whole list each time, with each task's present status."""
    lines = [f"{_MARKS[item['status']]} {item['content']}" for item in todos]
    return ToolOutput("\n".join(lines) or "The list is empty.", details={"todos": todos})


def keep_todos(name: str, details: Any) -> Any:
    """For `Agent(keep_details=)`: store the task list in the session, and no other details."""
    return details if name == "todo" else None


def todos_of(entries: Iterable[object]) -> list[Todo]:
    """The latest task list in a session's entries."""
    for entry in reversed(list(entries)):
        match getattr(entry, "message", None):
            case ToolResultMessage(name="todo", is_error=False, details={"todos": list(todos)}):
                return deepcopy(todos)
    return []
