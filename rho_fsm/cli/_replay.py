"""`rho-fsm replay`."""

import click

from rho_fsm.cli._output import print_json
from rho_fsm.runtime import replay


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
def command(file: str) -> None:
    """No model, tool or network is used. Record a journal with `run --journal FILE`.

    \b
    Example:
      rho-fsm replay journal.jsonl > trace.jsonl
    """
    for session_id, time, event in replay(file):
        print_json(session_id, time, event)
