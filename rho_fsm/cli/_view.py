"""`rho-fsm view`."""

from pathlib import Path

import click

from rho_fsm import draw
from rho_fsm.cli._loading import load_rules
from rho_fsm.cli._picture_file import OUTPUT, STDOUT, refuse_to_overwrite, write_whole
from rho_fsm.cli._source import opened, postgres_option
from rho_fsm.cli._terminal import print_err


@click.command("view")
@click.argument("trace", metavar="FILE")
@click.option("-o", "--output", metavar="PAGE", type=OUTPUT, required=True, help="Where to write.")
@click.option("--partial", is_flag=True, help="Let the trace end inside a run or a line.")
@click.option("--rules", metavar="MODULE:NAME", help="Show these rules' states at each event.")
@postgres_option
def command(
    trace: str, output: Path, partial: bool, rules: str | None, postgres: str | None
) -> None:
    """Write a trace or a session as one HTML page, to search and step through.

    FILE is a trace from `rho-fsm run --json`, a session file, or either of pi's; - is standard
    input.

    \b
    Examples:
      rho-fsm view trace.jsonl -o trace.html
      rho-fsm view chat.jsonl --rules app:RULES -o chat.html
    """
    loaded = () if rules is None else load_rules(rules)
    with opened(trace, postgres) as source:
        refuse_to_overwrite(source, output)
        title = "standard input" if trace == "-" else Path(trace).name
        page = draw.page(source, title=title, partial=partial, rules=loaded)
        write_whole(page.encode(), output, private=True)
    if output != STDOUT:
        print_err(f"wrote {output}")
