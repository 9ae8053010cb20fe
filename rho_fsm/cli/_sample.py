"""`rho-fsm sample`."""

import importlib
import json

import click

from rho_fsm.cli._loading import load_agent
from rho_fsm.cli._output import print_json
from rho_fsm.cli._terminal import print_out
from rho_fsm.testing import sample_streams


@click.command()
@click.option(
    "--count",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="How many streams to print. Each is a session of up to three runs.",
)
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same bytes.")
@click.option("--agent", metavar="MODULE:NAME", help="Use this agent's tools. None of them is run.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["events", "ag-ui"]),
    default="events",
    show_default=True,
    help="Events as `run --json` prints them, or AG-UI's events.",
)
def command(count: int, seed: int, agent: str | None, form: str) -> None:
    """The real core makes them, with retries, stops, pauses, compactions and parallel calls.

    \b
    Example:
      rho-fsm sample --count 100 --seed 1 --agent app:make > streams.jsonl
    """
    tools = load_agent(agent).tools if agent else None
    for session_id, timed in sample_streams(count, seed, tools):
        if form == "events":
            for time, event in timed:
                print_json(session_id, time, event)
        else:
            # Imported late, because it needs the web extra.
            web = importlib.import_module("rho_fsm.web")
            for translated in web.to_ag_ui([event for _, event in timed], thread_id=session_id):
                print_out(json.dumps(translated))
