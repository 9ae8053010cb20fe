"""The `rho-fsm` command. Each subcommand is the function `command` of the module `_NAME`."""

import copy
import importlib
import inspect
import logging
from typing import Any

import click

from rho_fsm.cli._terminal import Exit, discard_output, print_err
from rho_fsm.errors import RhoError

# Each command's summary is here, so that `--help` imports none of them.
_COMMANDS = {
    "demo": "Watch a run go through all eight phases, with no key or network.",
    "run": "Run an agent on PROMPT (- reads it from standard input).",
    "chat": "Talk to an agent.",
    "show": "Print a session or a trace as a conversation.",
    "inbox": "List a ledger's calls that wait, and those of unknown outcome.",
    "diagram": "Draw the lifecycle, your agent, a call's life, or a run.",
    "check": "Check traces or sessions against the invariants, and against your rules.",
    "verify": "Check the core's invariants within bounds, or prove an agent's claims.",
    "view": "Write a trace or a session as one HTML page, to search and step through.",
    "replay": "Replay a journal, and print its events as `run --json` did.",
    "sample": "Print legal streams of events as JSON Lines, for testing whatever consumes them.",
    "serve": "Speak the peer protocol, in JSON lines, on stdio or a socket.",
    "worker": "Serve an agent's sessions on Temporal.",
}


class _Commands(click.Group):
    """Imports only the command that is run, and reports a user's error without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"rho_fsm.cli._{cmd_name}").command
        command = copy.copy(command)
        command.help = f"{_COMMANDS[cmd_name]}\n\n{inspect.cleandoc(command.help or '')}"
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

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
