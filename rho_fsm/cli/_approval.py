"""Asking the person at the terminal whether a tool call may run."""

import asyncio
import io
import json
import sys
from pathlib import Path
from typing import cast

from rho_fsm._threads import in_thread
from rho_fsm.cli._terminal import complain
from rho_fsm.events import ToolApprovalRequest
from rho_fsm.tools import preview_change

_PREVIEWED = ("write", "edit", "bash")
_COLOURS = {"+": "green", "-": "red"}


def can_ask() -> bool:
    return all(f and f.isatty() for f in (sys.stdin, sys.stderr))


async def ask(request: ToolApprovalRequest, workspace: Path | None) -> bool | str | None:
    """True to approve, a reason to deny, or None if the input has ended."""
    complain(f"{request.name} wants to run:", bold=True)
    if workspace and request.name in _PREVIEWED:
        shown = preview_change(workspace, request.name, request.arguments)
    else:
        shown = json.dumps(request.arguments, indent=2, ensure_ascii=False)
    for line in shown.rstrip("\n").split("\n"):  # Indented, so that no line can pass for ours.
        complain(f"  | {line}", fg=_COLOURS.get(line[:1], "reset"))
    complain("Allow? [y, n, or why not] ", end="", bold=True)
    line = await _read_line()
    if not line:
        complain()
        return None
    answer = line.strip()
    return answer.lower() in ("y", "yes") or ("" if answer.lower() in ("n", "no") else answer)


async def _read_line() -> str:
    """Without a thread, so that Ctrl-C can end the wait."""
    if sys.platform == "win32":
        # Its loop cannot watch a console. The raw stream has no lock for a left thread to hold.
        console = cast(io.BufferedReader, sys.stdin.buffer).raw
        return (await in_thread(console.readline)).decode(sys.stdin.encoding, "replace")
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline()
