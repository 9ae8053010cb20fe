"""The `rho-fsm` command. Each subcommand is the function `command` of the module `_NAME`."""

import importlib
import logging
from typing import Any

import click

from rho_fsm.cli._terminal import Exit, discard_output, print_err
from rho_fsm.errors import RhoError

_COMMANDS = (
    "demo",
    "run",
    "chat",
    "show",
    "inbox",
    "diagram",
    "check",
    "verify",
    "view",
    "replay",
    "sample",
    "serve",
    "worker",
)


class _Commands(click.Group):
    """Imports only the command that is run, and reports a user's error without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"rho_fsm.cli._{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(Exit.STOPPED)
        except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
            discard_output()
            ctx.exit(Exit.STOPPED)
        except (RhoError, OSError) as error:
            print_err(f"error: {error}")
            ctx.exit(Exit.USAGE)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        print_err(f"warning: {record.getMessage()}{cause}")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rho-fsm")
def main() -> None:
    """An LLM agent loop whose lifecycle is an explicit, checked state machine.

    \b
    Example:
      rho-fsm demo
    """
    logging.getLogger("rho_fsm").handlers = [_Warnings(logging.WARNING)]
