"""`rho-fsm view`."""

from pathlib import Path
from typing import BinaryIO

import click

from rho_fsm import draw
from rho_fsm.cli._picture_file import OUTPUT, STDOUT, refuse_to_overwrite, write_whole
from rho_fsm.cli._terminal import complain


@click.command("view")
@click.argument("trace", metavar="FILE", type=click.File("rb"))
@click.option("-o", "--output", metavar="PAGE", type=OUTPUT, required=True, help="Where to write.")
@click.option("--partial", is_flag=True, help="Let the trace end inside a run.")
def command(trace: BinaryIO, output: Path, partial: bool) -> None:
    """Write a trace as one HTML page, to step through in a browser.

    FILE is JSON Lines from `rho-fsm run --json` or from pi; - is standard input.
    """
    refuse_to_overwrite(trace, output)
    title = Path(getattr(trace, "name", "trace")).name
    write_whole(draw.page(trace, title=title, partial=partial).encode(), output)
    if output != STDOUT:
        complain(f"wrote {output}")
