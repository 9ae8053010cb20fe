"""The workspace tools, as the model sees them."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError
from rho_fsm.messages import ToolOutput
from rho_fsm.tools._files import Change, WorkspaceError, plan_edit, plan_write, read_page
from rho_fsm.tools._function import to_tool, tool
from rho_fsm.tools._shell import run_command
from rho_fsm.tools._todo import todo
from rho_fsm.tools._tool import Tool, ToolContext

WORKSPACE_TOOLS = ("read", "write", "edit", "bash", "todo")
READ_ONLY_TOOLS = ("read", "todo")
_PLANS: dict[str, Callable[..., Change]] = {"write": plan_write, "edit": plan_edit}

_change_lock = threading.Lock()  # Agents that edit one file must not undo each other's work.


def workspace_tools(root: str | os.PathLike[str], names: Iterable[str] | None = None) -> list[Tool]:
    """The tools `read`, `write`, `edit`, `bash` and `todo`, or those named, for work in `root`.

    The file tools stay inside `root`. `bash` starts there and is not confined.
    On Windows there is no `bash`.
    """
    if isinstance(names, str):
        raise ConfigError(f"names takes a list: write names={names.split(',')}")
    workspace = _Workspace(root)
    usable = [name for name in WORKSPACE_TOOLS if name != "bash" or sys.platform != "win32"]
    chosen = usable if names is None else dict.fromkeys(names)
    for name in chosen:
        if name == "bash" and name not in usable:
            raise ConfigError(
                "the tool `bash` needs a POSIX system, and cannot run on Windows: "
                "leave it out, or run under WSL"
            )
        if name not in WORKSPACE_TOOLS:
            raise ConfigError(
                f"there is no workspace tool {name!r}: use {', '.join(WORKSPACE_TOOLS)}"
            )
    return [to_tool(todo if name == "todo" else getattr(workspace, name)) for name in chosen]


def preview_change(root: str | os.PathLike[str], name: str, arguments: dict[str, Any]) -> str:
    """Describe what a valid call would do, for the person who approves it.

    The text may hold control characters, so escape it before printing it to a terminal.
    """
    if name == "bash" and "command" in arguments:
        return str(arguments["command"])
    if name in _PLANS:
        try:
            change = _PLANS[name](Path(os.path.realpath(root)), **arguments)
        except (WorkspaceError, OSError) as error:
            return f"This call would fail: {_failure(error, arguments['path']).text}"
        except TypeError:  # The arguments belong to another tool with the same name.
            pass
        else:
            return change.diff or f"{change.path}: no line changes"
    return "\n".join(f"{key}: {value!r}" for key, value in plain(arguments).items())


def _failure(error: WorkspaceError | OSError, subject: str) -> ToolOutput:
    text = f"{subject}: {error.strerror or error}" if isinstance(error, OSError) else str(error)
    return ToolOutput(text, is_error=True)


class _Workspace:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        if not os.path.isdir(root):
            raise ConfigError(f"the workspace {root} is not a folder: give one that exists")
        self._root = Path(os.path.realpath(root))

    @tool(idempotent=True, read_only=True)
    def read(
        self,
        ctx: ToolContext,
        path: str,
        offset: Annotated[int, Meta(ge=0), "The first line to show, counted from 1."] = 1,
        limit: Annotated[int, Meta(ge=1), "The most lines to show."] = 2000,
    ) -> ToolOutput:
        """Read a text file or an image in the workspace. A long file comes a page at a time."""
        try:
            return read_page(self._root, path, offset, limit, ctx)
        except (WorkspaceError, OSError) as error:
            return _failure(error, path)

    @tool(needs_approval=True, exclusive=True)
    def write(self, path: str, content: str) -> ToolOutput:
        """Create a text file in the workspace, with its folders, or replace all of one."""
        return self._change("Wrote", plan_write, path, content)

    @tool(needs_approval=True, exclusive=True)
    def edit(
        self,
        path: str,
        old: Annotated[str, "The exact text to replace. It must occur once, unless replace_all."],
        new: Annotated[str, "The text to put in its place."],
        replace_all: bool = False,
    ) -> ToolOutput:
        """Replace a piece of text in a file in the workspace."""
        return self._change("Edited", plan_edit, path, old, new, replace_all)

    @tool(needs_approval=True, exclusive=True)
    async def bash(
        self,
        ctx: ToolContext,
        command: str,
        timeout: Annotated[float, Meta(gt=0, le=86_400), "The time limit, in seconds."] = 120,
    ) -> ToolOutput:
        """Run a command in a new shell in the workspace. It has no input, and background
        processes end when it does.
        """
        return await run_command(self._root, command, timeout, ctx)

    def _change(self, verb: str, plan: Callable[..., Change], path: str, *rest: Any) -> ToolOutput:
        try:
            with _change_lock:
                change = plan(self._root, path, *rest)
                change.apply()
        except (WorkspaceError, OSError) as error:
            return _failure(error, path)
        details = {"diff": change.diff, "path": change.path}
        return ToolOutput(f"{verb} {change.path}.", details=details)
