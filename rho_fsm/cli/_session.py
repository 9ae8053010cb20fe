"""Opens the session file of `run` and `chat`, and checks that its pending calls can resume."""

import shlex
from collections.abc import Collection
from pathlib import Path

import click

from rho_fsm.cli._options import AgentOptions
from rho_fsm.core import outline_of
from rho_fsm.errors import ConfigError
from rho_fsm.sessions._file import FileStore, file_in_folder, folder_of
from rho_fsm.tools import WORKSPACE_TOOLS


def session_store(
    options: AgentOptions, session: str | None, journal: Path | None
) -> FileStore | None:
    if journal and session and journal.resolve() == Path(session).resolve():
        raise click.UsageError("--journal and --session must be different files")
    return file_in_folder(session, options.cwd) if session else None


def check_resumable(store: FileStore, options: AgentOptions, denied: Collection[str]) -> None:
    """Raise if `--tools` or `--cwd` was forgotten, since a call would fail or run elsewhere."""
    if not store.path.exists():
        raise ConfigError(f"there is nothing to resume: {store.path} does not exist")
    if (open := outline_of(store.load()).open) is None:
        return
    settled = {*denied, *open.started, *(answer.message.call_id for answer in open.answers)}
    tools = options.tool_names
    # A user's agent may have a tool of its own with a built-in's name, such as `read`.
    ours = WORKSPACE_TOOLS if options.agent is None else tools
    waiting = [call for call in open.calls if call.name in ours and call.id not in settled]
    for call in waiting:
        if call.name not in tools:
            raise ConfigError(
                f"the call {call.id} waits for the tool {call.name}: "
                f"add that to --tools, or pass --deny {call.id} to `rho-fsm run --resume`"
            )
    began_in = folder_of(store)
    if waiting and "cwd" not in options.typed and Path(began_in).resolve() != options.cwd.resolve():
        raise ConfigError(
            f"this session began in {began_in}: say where its waiting calls are to run, "
            f"with --cwd {shlex.quote(began_in)} or --cwd ."
        )
