"""`rho-fsm diagram`."""

import sys
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias, get_args

import click

from rho_fsm import draw
from rho_fsm.cli._picture_file import OUTPUT, STDOUT, refuse_to_overwrite, write_whole

Format: TypeAlias = Literal["mermaid", "dot", "svg", "png"]

_SUFFIXES: dict[str, Format] = {
    "": "mermaid",
    ".mmd": "mermaid",
    ".mermaid": "mermaid",
    ".txt": "mermaid",
    ".dot": "dot",
    ".gv": "dot",
    ".svg": "svg",
    ".png": "png",
}


@click.command("diagram")
@click.option(
    "--format",
    type=click.Choice(get_args(Format), case_sensitive=False),
    help="By default, what the suffix of -o says, or mermaid. svg and png need Graphviz.",
)
@click.option("-o", "--output", type=OUTPUT, default="-", help="By default, standard output.")
@click.option("--trace", type=click.File("rb"), help="Draw a run of it as a sequence diagram.")
@click.option("--run", type=click.IntRange(1), metavar="N", help="Which run; the first by default.")
@click.option("--session-id", metavar="ID", help="Count only this session's runs.")
def command(
    format: Format | None,
    output: Path,
    trace: BinaryIO | None,
    run: int | None,
    session_id: str | None,
) -> None:
    """Draw the lifecycle, or one run of a trace."""
    format = format or _SUFFIXES.get(output.suffix.lower())
    if format is None:
        raise click.UsageError(f"{output.suffix} is not a format's suffix: say which with --format")
    if format == "png" and output == STDOUT and sys.stdout.isatty():
        raise click.UsageError("a terminal cannot show a PNG: give a file with -o")
    language: Literal["mermaid", "dot"] = "mermaid" if format == "mermaid" else "dot"
    if trace is not None:
        refuse_to_overwrite(trace, output)
        text = draw.sequence(trace, language, run=run or 1, session_id=session_id)
    elif run or session_id:
        raise click.UsageError("--run and --session-id need --trace")
    else:
        text = draw.lifecycle(language)
    write_whole(draw.render(text, format) if format in ("svg", "png") else text.encode(), output)
