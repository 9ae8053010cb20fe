"""`rho-fsm chat`: a conversation, at a terminal or through a pipe."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import click

from rho_fsm.base.loops import run_blocking
from rho_fsm.cli._chat._lines import next_prompt
from rho_fsm.cli._host import Host, exit_status
from rho_fsm.cli._opening import open_agent
from rho_fsm.cli._options import (
    AgentOptions,
    agent_options,
    file_option,
    journal_option,
    json_option,
    role_option,
)
from rho_fsm.cli._session import check_resumable, session_store
from rho_fsm.cli._terminal import Exit
from rho_fsm.formats.attachments import FileSource, load_files
from rho_fsm.runtime import Agent


@click.command("chat")
@agent_options
@click.option("--session", metavar="FILE", help="Keep the session here, or continue it.")
@role_option
@file_option
@json_option
@journal_option
def command(
    session: str | None,
    roles: tuple[str, ...],
    files: tuple[str, ...],
    as_json: bool,
    journal: Path | None,
    **given: Any,
) -> None:
    """Typing during a run steers it, Ctrl-C stops the run, and Ctrl-D leaves. /help lists the rest.
    With piped input, each line is a prompt, the output is that of `rho-fsm run`, and the first run
    that is not done ends the chat with its exit status.

    \b
    Examples:
      rho-fsm chat --model anthropic:claude-sonnet-5-5 --tools read,edit
      rho-fsm chat --agent app:make --session chat.jsonl
    """
    options, attached = AgentOptions(**given), load_files(files)
    store = session_store(options, session, journal)
    if store and store.path.exists():
        check_resumable(store, options, denied=())
    opening = open_agent(options, store, journal)
    at_terminal = all(file and file.isatty() for file in (sys.stdin, sys.stdout))
    if at_terminal and not as_json and os.getenv("TERM") not in ("dumb", "unknown"):
        # Imported late, because only this branch needs prompt_toolkit.
        from rho_fsm.cli._chat._conversation import converse

        run_blocking(converse(opening, options, attached, roles))
    else:
        host = Host(as_json, options.yes, roles)
        sys.exit(run_blocking(_line_by_line(host, opening, attached, session)))


async def _line_by_line(
    host: Host,
    opening: AbstractAsyncContextManager[Agent[Any]],
    files: Sequence[FileSource],
    session: str | None,
) -> Exit:
    async with host.attached(opening):
        while (prompt := await next_prompt()) is not None:
            result, files = await host.run(prompt, files), ()
            host.explain(result, session)
            if host.output_error:
                raise host.output_error
            # Stop here, since the next prompt would cancel a pending call.
            if status := exit_status(result):
                return status
    return Exit.OK
