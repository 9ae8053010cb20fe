"""`rho-fsm verify`."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import click

from rho_fsm.cli._loading import load_agent, load_rules
from rho_fsm.cli._terminal import Exit, print_err, print_out, safe
from rho_fsm.core import codec, inputs
from rho_fsm.errors import ConfigError
from rho_fsm.formats.codec import to_json
from rho_fsm.policy import Policy
from rho_fsm.verify import INVARIANTS, Counterexample, Report, Scenario, verify


@click.command()
@click.option("--deep", is_flag=True, help="Search within wider bounds, which takes much longer.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--agent", metavar="MODULE:NAME", help="Verify this agent and its rules.")
@click.option("--claims", metavar="MODULE:NAME", help="A list of claims to prove of the agent.")
@click.option(
    "--processes",
    type=click.IntRange(1),
    help="How many processes search. By default, one per core, or one with --agent.",
)
def command(
    deep: bool, as_json: bool, agent: str | None, claims: str | None, processes: int | None
) -> None:
    """NAME is the agent or the list, or a function without parameters that returns it.

    \b
    Example:
      rho-fsm verify --agent app:make --claims app:CLAIMS
    """
    if claims and not agent:
        raise ConfigError("--claims needs --agent, to say which agent they are about")
    # Verifying one agent takes only seconds, so it gets one process.
    processes = processes or (1 if agent else os.cpu_count() or 1)
    subject = load_agent(agent) if agent else None
    claimed = load_rules(claims) if claims else ()
    began = _cpu_seconds()
    with _progress() as progress:
        report = verify(subject, deep=deep, progress=progress, claims=claimed, processes=processes)
    seconds = round(_cpu_seconds() - began, 1)
    if as_json:
        print_out(json.dumps(_as_json(report) | {"cpu_seconds": seconds}))
    else:
        _print(report, seconds, of_agent=bool(agent))
    sys.exit(Exit.OK if report.ok else Exit.FAILED)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Scenario, Report], None]]:
    """At a terminal, one line is redrawn and then erased. Elsewhere, each scenario gets a line."""
    current, at_terminal = None, sys.stderr.isatty()

    def show(scenario: Scenario, report: Report) -> None:
        nonlocal current
        line = f"exploring {scenario.name}: {report.states:,} states, {report.steps:,} steps"
        if at_terminal:
            _redraw(line)
        elif scenario is not current:
            print_err(line)
        current = scenario

    try:
        yield show
    finally:
        if at_terminal:
            _redraw("")


def _redraw(line: str) -> None:
    width = shutil.get_terminal_size().columns - 1
    click.echo(f"\r{safe(line)[:width]:{width}}\r", nl=False, err=True)


def _cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    return sum(os.times()[:4])


def _bounds(scenario: Scenario) -> dict[str, Any]:
    """Return a scenario's bounds, and the policy fields that differ from the default."""
    default = attrs.asdict(Policy())
    policy = {k: v for k, v in attrs.asdict(scenario.policy).items() if v != default[k]}
    own = attrs.asdict(scenario, recurse=False) | {
        "tools": [tool.info.name for tool in scenario.explored_tools],
        "rules": [rule.name for rule in scenario.rules],
        "claims": [claim.name for claim in scenario.claims],
    }
    return {key: value for key, value in own.items() if value and key != "policy"} | policy


def _as_json(report: Report) -> dict[str, Any]:
    return {
        "complete": report.complete,
        "states": report.states,
        "steps": report.steps,
        "violations": [_violation_as_json(violation) for violation in report.violations],
        "proved": report.proved,
        "shared": report.shared,
        "dead_tools": report.dead_tools,
        "traps": [_violation_as_json(trap) for trap in report.traps],
        "undecided": report.undecided,
        "warnings": report.warnings,
        "outside": report.outside,
        "ok": report.ok,
        "transitions_taken": len(report.transitions_taken),
        "transitions_declared": len(report.transitions_declared),
        "bounds": [_bounds(scenario) for scenario in report.bounds],
    }


def _violation_as_json(violation: Counterexample) -> dict[str, Any]:
    moves = [
        {
            "input": codec.dump(move)
            if isinstance(move, inputs.Input)
            else {"type": type(move).__name__},
            "events": [to_json(event) for event in events],
        }
        for move, events in violation.moves
    ]
    return attrs.asdict(violation, recurse=False) | {"moves": moves}


def _print(report: Report, seconds: float, of_agent: bool) -> None:
    for name in report.proved:
        where = "all sessions together" if name in report.shared else "each session"
        print_out(f"Proved, for {where}: {name}\n", fg="green")
    for violation in (*report.violations, *report.traps):
        print_out(f"{violation}\n", fg="red")
    if report.dead_tools:
        print_out(f"These tools can never run: {', '.join(report.dead_tools)}\n", fg="red")
    for question in report.undecided:
        print_out(f"Undecided {question}\n", fg="red")
    for warning in report.warnings:
        print_out(f"Warning: {warning}\n", fg="yellow")
    if report.outside:
        print_out("Outside the proof", bold=True)
        print_out("".join(f"  {each}\n" for each in report.outside))
    print_out("Bounds", bold=True)
    for bounds in map(_bounds, report.bounds):
        name = bounds.pop("name")
        text = ", ".join(
            f"{key}={'|'.join(value) if isinstance(value, list | tuple) else value}"
            for key, value in bounds.items()
        )
        print_out(click.wrap_text(text, 100, f"  {name:<13} ", " " * 16))
    taken, declared = len(report.transitions_taken), len(report.transitions_declared)
    # An agent's scenarios exercise its rules, and are not meant to take every transition.
    transitions = "" if of_agent else f", {taken} of {declared} transitions"
    print_out(f"\n{report.states:,} states, {report.steps:,} steps{transitions}")
    if report.ok:
        print_out(
            f"Complete in {seconds} CPU seconds: all {len(INVARIANTS)} invariants hold.", fg="green"
        )
