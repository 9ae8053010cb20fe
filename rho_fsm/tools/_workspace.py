"""The workspace tools, as the model sees them."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from attrs import evolve
from msgspec import Meta

from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError
from rho_fsm.messages import ToolCall, ToolOutput
from rho_fsm.tools._files import (
    Change,
    WorkspaceError,
    locate,
    plan_edit,
    plan_write,
    read_page,
    stamp_of,
)
from rho_fsm.tools._function import to_tool, tool
from rho_fsm.tools._secrets import may_hold_secrets
from rho_fsm.tools._shell import run_command
from rho_fsm.tools._todo import todo
from rho_fsm.tools._tool import Tool, ToolContext

WORKSPACE_TOOLS = ("read", "write", "edit", "bash", "todo")
READ_ONLY_TOOLS = ("read", "todo")
_PLANS: dict[str, Callable[..., Change]] = {"write": plan_write, "edit": plan_edit}

_change_lock = threading.Lock()  # Agents that edit one file must not undo each other's work.


def workspace_tools(
    root: str | os.PathLike[str],
    names: Iterable[str] | None = None,
    *,
    env: Mapping[str, str] | Iterable[str] = (),
) -> list[Tool]:
    """The tools `read`, `write`, `edit`, `bash` and `todo`, or those named, for work in `root`.

    The file tools stay inside `root`. `bash` starts there and is not confined.
    On Windows there is no `bash`.

    `bash` inherits only a few variables, such as PATH. `env` gives it more: the names of others
    to inherit, or a mapping of names to values.
    """
    if isinstance(names, str):
        raise ConfigError(f"names takes a list: write names={names.split(',')}")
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
    workspace = _Workspace(root, _variables(env), offers_read="read" in chosen)
    return [workspace.tool_named(name) for name in chosen]


def _variables(env: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    if isinstance(env, str):
        raise ConfigError("env takes a list of names, or a mapping: write env=['DATABASE_URL']")
    if not isinstance(env, Mapping):
        return {name: os.environ[name] for name in env if name in os.environ}
    for name, value in env.items():
        if not isinstance(value, str):
            raise ConfigError(f"the value of {name} in env must be a str")
    return dict(env)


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
            if (diff := change.diff) is not None:
                return diff or f"{change.path}: no line changes"
    return "\n".join(f"{key}: {value!r}" for key, value in plain(arguments).items())


def _failure(error: WorkspaceError | OSError, subject: str) -> ToolOutput:
    text = f"{subject}: {error.strerror or error}" if isinstance(error, OSError) else str(error)
    return ToolOutput(text, is_error=True)


class _Workspace:
    def __init__(
        self, root: str | os.PathLike[str], env: dict[str, str], *, offers_read: bool
    ) -> None:
        if not os.path.isdir(root):
            raise ConfigError(f"the workspace {root} is not a folder: give one that exists")
        self._root, self._env, self._offers_read = Path(os.path.realpath(root)), env, offers_read

    def tool_named(self, name: str) -> Tool:
        made = to_tool(todo if name == "todo" else getattr(self, name))
        if name == "read":
            made = tool(made, needs_approval=self._is_secret)
        elif name != "todo":
            made = evolve(made, preview=partial(preview_change, self._root, name))
        if "path" not in made.spec.parameters["properties"]:
            return made

        def received(arguments: dict[str, Any]) -> dict[str, Any]:
            return made.received(arguments) | {"path": self._one_name(arguments["path"])}

        return evolve(made, received=received, values=received)

    def _one_name(self, path: str) -> str:
        """The same text for every path to one file, so that rules can compare paths."""
        try:
            return locate(self._root, path).relative_to(self._root).as_posix()
        except (WorkspaceError, OSError):  # The call will be refused when it runs.
            return path

    def _is_secret(self, call: ToolCall, ctx: ToolContext) -> bool:
        path = call.arguments["path"]
        try:
            file = locate(self._root, path)
        except (WorkspaceError, OSError):
            return False
        return may_hold_secrets(self._root, path, file)

    @tool(idempotent=True, read_only=True)
    def read(
        self,
        ctx: ToolContext,
        path: str,
        offset: Annotated[int, Meta(ge=0), "The first line to show, counted from 1."] = 1,
        limit: Annotated[int, Meta(ge=1), "The most lines to show."] = 2000,
    ) -> ToolOutput:
        """Read a text file or an image in the workspace. A long file comes a page at a time."""
        stamp = None
        try:
            file = locate(self._root, path)
            stamp = stamp_of(self._root, file)  # First, so that it is never newer than the page.
            output = read_page(file, path, offset, limit, ctx)
        except (WorkspaceError, OSError) as error:
            output = _failure(error, path)
        return evolve(output, version=str(stamp)) if stamp else output

    @tool(needs_approval=True, exclusive=True)
    def write(self, ctx: ToolContext, path: str, content: str) -> ToolOutput:
        """Create a text file in the workspace, with its folders, or replace one you have read."""
        return self._change(ctx, "Wrote", plan_write, path, content)

    @tool(needs_approval=True, exclusive=True)
    def edit(
        self,
        ctx: ToolContext,
        path: str,
        old: Annotated[str, "The exact text to replace. It must occur once, unless replace_all."],
        new: Annotated[str, "The text to put in its place."],
        replace_all: bool = False,
    ) -> ToolOutput:
        """Replace a piece of text in a file in the workspace."""
        return self._change(ctx, "Edited", plan_edit, path, old, new, replace_all)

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
        return await run_command(self._root, command, timeout, self._env, ctx)

    def _change(
        self, ctx: ToolContext, verb: str, plan: Callable[..., Change], path: str, *rest: Any
    ) -> ToolOutput:
        try:
            with _change_lock:
                self._check_version(ctx, path, replaces_all=plan is plan_write)
                change = plan(self._root, path, *rest)
                change.apply()
                stamp = change.stamp
                stamp.note_as_made(ctx)
        except (WorkspaceError, OSError) as error:
            return _failure(error, path)
        diff = "[The change is too large to compare.]" if change.diff is None else change.diff
        details = {"diff": diff, "path": change.path}
        return ToolOutput(f"{verb} {change.path}.", details=details, version=str(stamp))

    def _check_version(self, ctx: ToolContext, path: str, *, replaces_all: bool) -> None:
        file = locate(self._root, path)
        if not ctx.messages or not (stamp := stamp_of(self._root, file)):
            return
        is_known = stamp.is_known(ctx)
        if is_known is False:
            raise WorkspaceError(f"{path} has changed since you last saw it: read it again")
        # This also covers a file that someone created while the call waited for approval.
        if is_known is None and replaces_all and self._offers_read and file.exists():
            raise WorkspaceError(f"{path} exists, and you have not seen it: read it first")
