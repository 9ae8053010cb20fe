"""Asks the person at the terminal whether a tool call may run."""

import asyncio
import getpass
import io
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Literal, cast

from rho_fsm.answers import PendingCall
from rho_fsm.base.threads import in_thread
from rho_fsm.cli._output import Note
from rho_fsm.cli._terminal import print_err
from rho_fsm.outcomes import USER
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import find_tool

_COLOURS = {"+": "green", "-": "red"}


def can_ask() -> bool:
    return all(f and f.isatty() for f in (sys.stdin, sys.stderr))


def login_name() -> str | None:
    """Return the name to record with a person's approval or denial."""
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):  # The user may have no name, as in some containers.
        return None


def question(call: PendingCall, agent: object) -> Iterator[Note]:
    """Yield the lines that describe a pending call. `agent` may be a remote one."""
    name = " > ".join([*call.via, call.name])
    wants = "wants to run" if call.needs == "approval" else "waits for its result"
    rules = f", {against(call)}" if call.rules else ""
    yield Note(f"{name} {wants}{rules}:", "yellow")
    tools = {tool.name: tool for tool in agent.tools} if isinstance(agent, Agent) else {}
    if (tool := find_tool(tools, (*call.via, call.name))) and tool.preview:
        shown = tool.preview(call.arguments)
    else:
        shown = json.dumps(call.arguments, indent=2, ensure_ascii=False)
    # The margin stops the arguments from posing as this command's own output.
    for line in shown.rstrip("\n").split("\n"):
        yield Note(f"  | {line}", _COLOURS.get(line[:1]))
    if terms := terms_of(call):
        yield Note(f"  {terms}", "yellow")


def terms_of(call: PendingCall) -> str:
    """Say who has to approve the call and by when, if a rule has set that."""
    terms = [f"needs approval by {' and '.join(call.roles)}"] if call.roles else []
    for word, moment in [("waiting since", call.since), ("expires", call.expires)]:
        if moment and (call.roles or call.expires):
            terms.append(f"{word} {moment.astimezone().isoformat(' ', 'seconds')}")
    return "; ".join(terms)


def against(call: PendingCall) -> str:
    names = " and ".join(f'"{rule}"' for rule in call.rules)
    return f"against the {'rule' if len(call.rules) == 1 else 'rules'} {names}"


def role_for(call: PendingCall, roles: Sequence[str]) -> str | None:
    """Return the role in which this person would approve. Whoever types is also the user."""
    return next((role for role in call.roles if role in (USER, *roles)), None)


def may_decide(call: PendingCall, roles: Sequence[str]) -> bool:
    return not call.roles or role_for(call, roles) is not None


def verdict(answer: str) -> Literal[True] | str:
    """Return True to approve, or else the reason for the denial, which may be empty."""
    answer = answer.strip()
    return answer.lower() in ("y", "yes") or ("" if answer.lower() in ("n", "no") else answer)


async def ask(call: PendingCall, agent: object) -> bool | str | None:
    """Ask about a call. Returns the `verdict`, or None if the input has ended."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed ahead is no answer to this.
    for note in question(call, agent):
        print_err(note.text, fg=note.colour or "reset")
    print_err("Allow? [y, n, or why not] ", end="", bold=True)
    line = await _read_line()
    if not line:
        print_err()
        return None
    return verdict(line)


async def _read_line() -> str:
    """Read a line of standard input in a way that Ctrl-C can interrupt."""
    if sys.platform == "win32":
        # The event loop on Windows cannot watch a console, so a thread reads it. The raw stream is
        # used because an abandoned thread would keep the buffered stream's lock.
        console = cast(io.BufferedReader, sys.stdin.buffer).raw
        return (await in_thread(console.readline)).decode(sys.stdin.encoding, "replace")
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline()
