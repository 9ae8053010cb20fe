"""Opens the trace or session that a command is given: a file, standard input or PostgreSQL."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

import click

from rho_fsm.errors import ConfigError
from rho_fsm.recordings.reader import Source

_is_uuid = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE).fullmatch

postgres_option = click.option(
    "--postgres",
    metavar="URL",
    help="Read a session in this database: give its id in place of a file. An id that names no "
    "file is also looked for at $DATABASE_URL.",
)
conversation_option = click.option(
    "--conversation",
    type=click.IntRange(min=1),
    metavar="N",
    help="Only this conversation of the file, by the number that `check --rules` gives it.",
)


@contextlib.contextmanager
def opened(name: str, postgres: str | None) -> Iterator[Source]:
    if postgres is None and _is_uuid(name) and not os.path.exists(name):
        postgres = os.environ.get("DATABASE_URL") or None
        if postgres is None:
            raise ConfigError(f"there is no file {name}. For a session's id, add --postgres URL")
    if postgres is not None:
        from rho_fsm.sessions.postgres import PostgresStore

        yield PostgresStore(postgres, name)
    elif name == "-":
        yield sys.stdin.buffer
    else:
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(name, "rb"))
            except OSError as error:
                # Windows reports "Permission denied" for a folder.
                why = "Is a directory" if os.path.isdir(name) else error.strerror
                raise ConfigError(f"cannot read {name}: {why}") from None
            yield file
