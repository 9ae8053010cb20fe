"""`rho-fsm verify`."""

import json
import sys
import time
from typing import Any

import attrs
import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from rho_fsm.cli._terminal import Exit, complain, say
from rho_fsm.codec import to_json
from rho_fsm.core import codec
from rho_fsm.policy import Policy
from rho_fsm.verify import INVARIANTS, Counterexample, Crash, Report, Scenario, verify


@click.command()
@click.option("--deep", is_flag=True, help="Wider bounds. It takes several minutes.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(deep: bool, as_json: bool) -> None:
    """Check the invariants over every run of the core, within bounds."""
    console, began = Console(stderr=True), time.process_time()
    columns = (SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, current = bar.add_task(""), None

        def progress(scenario: Scenario, report: Report) -> None:
            nonlocal current
            line = f"exploring {scenario.name}: {report.states:,} states, {report.steps:,} steps"
            bar.update(task, description=line)
            if scenario is not current and not console.is_terminal:
                complain(line)
            current = scenario

        report = verify(deep=deep, progress=progress)
    seconds = round(time.process_time() - began, 1)
    if as_json:
        say(json.dumps(_as_json(report) | {"cpu_seconds": seconds}))
    else:
        _print(report, seconds)
    sys.exit(Exit.OK if report.ok else Exit.FAILED)


def _bounds(scenario: Scenario) -> dict[str, Any]:
    """A scenario's bounds, and those of its policy that are not the default."""
    default = attrs.asdict(Policy())
    policy = {k: v for k, v in attrs.asdict(scenario.policy).items() if v != default[k]}
    own = attrs.asdict(scenario, filter=lambda field, value: field.name != "policy" and bool(value))
    return own | policy


def _as_json(report: Report) -> dict[str, Any]:
    return {
        "complete": report.complete,
        "states": report.states,
        "steps": report.steps,
        "violations": [_violation_as_json(violation) for violation in report.violations],
        "transitions_taken": len(report.transitions_taken),
        "transitions_declared": len(report.transitions_declared),
        "bounds": [_bounds(scenario) for scenario in report.bounds],
    }


def _violation_as_json(violation: Counterexample) -> dict[str, Any]:
    moves = [
        {
            "input": {"type": "Crash"} if isinstance(move, Crash) else codec.dump(move),
            "events": [to_json(event) for event in events],
        }
        for move, events in violation.moves
    ]
    return attrs.asdict(violation, recurse=False) | {"moves": moves}


def _print(report: Report, seconds: float) -> None:
    say("Bounds", bold=True)
    for bounds in map(_bounds, report.bounds):
        name = bounds.pop("name")
        text = ", ".join(
            f"{key}={'|'.join(value) if isinstance(value, list | tuple) else value}"
            for key, value in bounds.items()
        )
        say(click.wrap_text(text, 100, f"  {name:<14}", " " * 16))
    for violation in report.violations:
        say(f"\n{violation}", fg="red")
    taken, declared = len(report.transitions_taken), len(report.transitions_declared)
    say(f"\n{report.states:,} states, {report.steps:,} steps, {taken} of {declared} transitions")
    if report.ok:
        say(
            f"Complete in {seconds} CPU seconds: all {len(INVARIANTS)} invariants hold.", fg="green"
        )
