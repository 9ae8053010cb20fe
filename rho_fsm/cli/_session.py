"""The session file of `run`, and what must hold before its waiting calls go on."""

import shlex
from collections.abc import Collection
from pathlib import Path

from rho_fsm.core import outline_of
from rho_fsm.errors import ConfigError
from rho_fsm.sessions import FileStore, folder_of
from rho_fsm.tools import WORKSPACE_TOOLS


def check_resumable(
    store: FileStore, tools: Collection[str], denied: Collection[str], unstated_cwd: Path | None
) -> None:
    """Refuse a forgotten `--tools` or `--cwd`, which would waste a call or run it elsewhere."""
    if not store.path.exists():
        raise ConfigError(f"there is nothing to resume: {store.path} does not exist")
    if (open := outline_of(store.load()).open) is None:
        return
    settled = {*denied, *open.started, *(answer.message.call_id for answer in open.answers)}
    waiting = [
        call for call in open.calls if call.name in WORKSPACE_TOOLS and call.id not in settled
    ]
    for call in waiting:
        if call.name not in tools:
            raise ConfigError(
                f"the call {call.id} waits for the tool {call.name}: "
                f"add that to --tools, or pass --deny {call.id}"
            )
    began_in = folder_of(store)
    if waiting and unstated_cwd and Path(began_in).resolve() != unstated_cwd.resolve():
        raise ConfigError(
            f"this session began in {began_in}: say where its waiting calls are to run, "
            f"with --cwd {shlex.quote(began_in)} or --cwd ."
        )
