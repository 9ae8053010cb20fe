"""`rho-fsm check`."""

import json

import attrs
import click

from rho_fsm._traces.summary import counted
from rho_fsm.cli._source import opened, postgres_option
from rho_fsm.cli._terminal import Exit, say
from rho_fsm.verify import EVENT_INVARIANTS, TraceReport, TraceViolation, check_trace


@click.command("check")
@click.argument("trace", metavar="FILE")
@click.option("--partial", is_flag=True, help="Let the trace end inside a run or a line.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
@postgres_option
@click.pass_context
def command(
    context: click.Context, trace: str, partial: bool, as_json: bool, postgres: str | None
) -> None:
    """Hold a trace or a session against the invariants.

    FILE is a trace from `rho-fsm run --json`, a session file, or either of pi's; - is standard
    input.

    \b
    Example:
      rho-fsm check trace.jsonl
    """
    with opened(trace, postgres) as source:
        report = check_trace(source, partial=partial)
    if as_json:
        say(json.dumps({"ok": report.ok} | attrs.asdict(report)))
    else:
        for violation in report.violations:
            _show(violation)
        say(_verdict(report), fg="green" if report.ok else "red")
        if report.unchecked:
            say(
                "A session keeps messages and not events, so its runs and turns are inferred. "
                f"Only a trace can show {', '.join(report.unchecked)}."
            )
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
    size = f"{counted(report.events, 'event')} in {counted(report.runs, 'run')}"
    if report.ok and report.unchecked:
        held = " and ".join(name for name in EVENT_INVARIANTS if name not in report.unchecked)
        return f"ok: a session of {counted(report.runs, 'run')}, in which {held} hold"
    if report.ok:
        return f"ok: {size}, and all {len(EVENT_INVARIANTS)} event invariants hold"
    listed = len(report.violations)
    rest = f" (the first {listed} are shown)" if listed < report.violation_count else ""
    return f"{counted(report.violation_count, 'violation')}{rest}: {size}"
