"""`rho-fsm check`."""

import json
from typing import BinaryIO

import attrs
import click

from rho_fsm.cli._terminal import Exit, say
from rho_fsm.verify import EVENT_INVARIANTS, TraceReport, TraceViolation, check_trace


@click.command("check")
@click.argument("trace", metavar="FILE", type=click.File("rb"))
@click.option("--partial", is_flag=True, help="Let the trace end inside a run.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
@click.pass_context
def command(context: click.Context, trace: BinaryIO, partial: bool, as_json: bool) -> None:
    """Hold a trace against the invariants.

    FILE is JSON Lines from `rho-fsm run --json` or from pi; - is standard input.
    """
    report = check_trace(trace, partial=partial)
    if as_json:
        say(json.dumps({"ok": report.ok} | attrs.asdict(report)))
    else:
        for violation in report.violations:
            _show(violation)
        say(_verdict(report), fg="green" if report.ok else "red")
    context.exit(Exit.OK if report.ok else Exit.FAILED)


def _show(violation: TraceViolation) -> None:
    place = f"{'after ' if violation.at_end else ''}line {violation.line}"
    session = "" if violation.session_id is None else f" (session {violation.session_id!r})"
    say(f"{place}: {violation.invariant}: expected {violation.expected}{session}", bold=True)
    width = len(str(violation.context[-1].line))
    for shown in violation.context:
        here = shown.line == violation.line
        text = f"{'>' if here else ' '} {shown.line:>{width}}  {shown.type:<21}  {shown.summary}"
        say(f"  {text}".rstrip(), dim=not here)
    if violation.at_end:
        say("  If the trace was cut short on purpose, pass --partial.")
    say()


def _verdict(report: TraceReport) -> str:
    size = f"{_count(report.events, 'event')} in {_count(report.runs, 'run')}"
    if report.ok:
        return f"ok: {size}, and all {len(EVENT_INVARIANTS)} event invariants hold"
    listed = len(report.violations)
    rest = f" (the first {listed} are shown)" if listed < report.violation_count else ""
    return f"{_count(report.violation_count, 'violation')}{rest}: {size}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
