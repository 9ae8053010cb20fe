"""`rho-fsm diagram`."""

import sys
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import click

from rho_fsm import draw
from rho_fsm.cli._loading import load_agent, load_rules, load_rules_with_agent
from rho_fsm.cli._picture_file import OUTPUT, STDOUT, refuse_to_overwrite, write_whole
from rho_fsm.cli._source import opened, postgres_option
from rho_fsm.errors import ConfigError
from rho_fsm.verify import Counterexample, verify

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
@click.option("--agent", metavar="MODULE:NAME", help="Draw this agent's rules, tools and limits.")
@click.option("--claims", metavar="MODULE:NAME", help="With --agent, draw what breaks a claim.")
@click.option("--rules", metavar="MODULE:NAME", help="Draw only the rules of this agent or list.")
@click.option("--calls", is_flag=True, help="Draw the life of a tool call.")
@click.option("--trace", metavar="FILE", help="Draw one run of this trace or session.")
@click.option("--run", type=click.IntRange(1), metavar="N", help="Which run; the first by default.")
@click.option("--aggregate", is_flag=True, help="Draw all its runs together, with counts.")
@click.option("--session-id", metavar="ID", help="Count only this session's runs.")
@postgres_option
def command(
    format: Format | None,
    output: Path,
    agent: str | None,
    claims: str | None,
    rules: str | None,
    calls: bool,
    trace: str | None,
    run: int | None,
    aggregate: bool,
    session_id: str | None,
    postgres: str | None,
) -> None:
    """
    \b
    Examples:
      rho-fsm diagram -o lifecycle.svg
      rho-fsm diagram --agent app:make -o agent.svg
      rho-fsm diagram --agent app:make --claims app:CLAIMS -o breach.svg
      rho-fsm diagram --trace trace.jsonl --run 2
      rho-fsm diagram --trace trace.jsonl --aggregate -o runs.svg
    """
    format = format or _SUFFIXES.get(output.suffix.lower())
    if format is None:
        raise click.UsageError(f"{output.suffix} is not a format's suffix: say which with --format")
    if format == "png" and output == STDOUT and sys.stdout.isatty():
        raise click.UsageError("a terminal cannot show a PNG: give a file with -o")
    if trace is None and (run or aggregate or session_id or postgres):
        raise click.UsageError("--run, --aggregate, --session-id and --postgres need --trace")
    if [calls, trace is not None, agent is not None, rules is not None].count(True) > 1:
        raise click.UsageError(
            "--agent, --rules, --calls and --trace are different pictures: give one"
        )
    if claims and not agent:
        raise click.UsageError("--claims needs --agent, to say which agent they are about")
    if run and aggregate:
        raise click.UsageError("--aggregate draws all the runs, so it takes no --run")
    language: Literal["mermaid", "dot"] = "mermaid" if format == "mermaid" else "dot"
    if calls:
        text = draw.calls(language)
    elif agent and claims:
        text = draw.sequence(_counterexample(agent, claims), language)
    elif agent is not None:
        text = draw.agent(load_agent(agent), language)
    elif rules is not None:
        listed, owner = load_rules_with_agent(rules)
        text = draw.agent(owner or listed, language, rules_only=True)
    elif trace is None:
        text = draw.lifecycle(language)
    else:
        with opened(trace, postgres) as source:
            refuse_to_overwrite(source, output)
            if aggregate:
                text = draw.aggregate(source, language, session_id=session_id)
            else:
                text = draw.sequence(source, language, run=run or 1, session_id=session_id)
    picture = draw.render(text, format) if format in ("svg", "png") else text.encode()
    write_whole(picture, output, private=trace is not None)


def _counterexample(agent: str, claims: str) -> Counterexample:
    report = verify(load_agent(agent), claims=load_rules(claims))
    if found := [*report.violations, *report.traps]:
        return found[0]
    raise ConfigError("there is no counterexample to draw: `rho-fsm verify` gives the verdicts")
