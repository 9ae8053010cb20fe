"""`rho-fsm view`."""

from pathlib import Path

import click

from rho_fsm import draw
from rho_fsm.cli._picture_file import OUTPUT, STDOUT, refuse_to_overwrite, write_whole
from rho_fsm.cli._rule_options import GivenRules, rule_options
from rho_fsm.cli._source import conversation_option, opened, postgres_option
from rho_fsm.cli._terminal import print_err


@click.command("view")
@click.argument("trace", metavar="FILE")
@click.option("-o", "--output", metavar="PAGE", type=OUTPUT, required=True, help="Where to write.")
@click.option("--partial", is_flag=True, help="Let the trace end inside a run or a line.")
@conversation_option
@rule_options
@postgres_option
def command(
    trace: str,
    output: Path,
    partial: bool,
    conversation: int | None,
    given: GivenRules | None,
    postgres: str | None,
) -> None:
    """FILE is a trace from `rho-fsm run --json`, a session file, or either of pi's, or another
    agent's messages or log; - is standard input. With --rules, the page shows their states at each
    event.

    \b
    Examples:
      rho-fsm view trace.jsonl -o trace.html
      rho-fsm view chat.jsonl --rules app:RULES -o chat.html
    """
    rules = {"rules": given.rules, **given.needs} if given else {}
    with opened(trace, postgres) as source:
        refuse_to_overwrite(source, output)
        title = "standard input" if trace == "-" else Path(trace).name
        page = draw.page(source, title=title, partial=partial, conversation=conversation, **rules)
        write_whole(page.encode(), output, private=True)
    if output != STDOUT:
        print_err(f"wrote {output}")
