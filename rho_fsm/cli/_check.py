"""`rho-fsm check`."""

import json
from collections.abc import Sequence
from typing import Any

import attrs
import click

from rho_fsm.cli._source import opened, postgres_option
from rho_fsm.cli._terminal import Exit, print_err, print_out
from rho_fsm.errors import RhoError
from rho_fsm.recordings.conversations import holds_conversations, rewindable
from rho_fsm.recordings.reader import Source, Store
from rho_fsm.recordings.summary import counted
from rho_fsm.rules import Breach, Rule, audit
from rho_fsm.verify import EVENT_INVARIANTS, TraceReport, TraceViolation, check_trace


@click.command("check")
@click.argument("trace", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--rules", metavar="MODULE:NAME", help="Also find the breaches of this list of rules."
)
@click.option(
    "--absent",
    multiple=True,
    metavar="NAME",
    help="A name in the rules that is right, though no call has it. May be repeated.",
)
@click.option("--partial", is_flag=True, help="Let the trace end inside a run or a line.")
@click.option("--json", "as_json", is_flag=True, help="Print each report as one line of JSON.")
@postgres_option
@click.pass_context
def command(
    context: click.Context,
    trace: tuple[str, ...],
    rules: str | None,
    absent: tuple[str, ...],
    partial: bool,
    as_json: bool,
    postgres: str | None,
) -> None:
    """Check traces or sessions against the invariants, and against your rules.

    FILE is a trace from `rho-fsm run --json`, a session file, or either of pi's; - is standard
    input. With --rules it may also hold any agent's conversations, one on each line, as
    {"messages": [...]} in OpenAI's or Anthropic's form.

    \b
    Examples:
      rho-fsm check trace.jsonl
      rho-fsm check chats/*.jsonl --rules app:RULES
    """
    audited = None if rules is None else _loaded(rules)
    several, exits = len(trace) > 1, []
    for name in trace:
        if several and not as_json:
            print_out(f"{name}:", bold=True)
        try:
            with opened(name, postgres) as source:
                report, breaches = _examine(source, audited, partial, absent)
        except RhoError as error:
            if not several:
                raise
            print_err(f"error: {name}: {error}")  # The other files are still checked.
            exits.append(Exit.USAGE)
            continue
        ok = (report is None or report.ok) and not breaches
        exits.append(Exit.OK if ok else Exit.FAILED)
        if as_json:
            place = {"file": name} if several else {}
            print_out(json.dumps(place | {"ok": ok} | _as_json(report, breaches)))
            continue
        if report:
            _show_report(report)
        if breaches is not None:
            _show_breaches(breaches)
    context.exit(max(exits))


def _loaded(target: str) -> Sequence[Rule]:
    # Imported late, because it loads the whole runtime.
    from rho_fsm.cli._loading import load_rules

    return load_rules(target)


def _examine(
    source: Source, rules: Sequence[Rule] | None, partial: bool, absent: Sequence[str]
) -> tuple[TraceReport | None, list[Breach] | None]:
    """Return the report and the breaches. Other programs' conversations have no report.

    They hold no events, so the invariants cannot be checked.
    """
    if rules is None:
        return check_trace(source, partial=partial), None
    with rewindable(source) as again:
        if isinstance(again, Store):
            return check_trace(again), audit(rules, again, absent=absent)
        start = again.tell()
        report = None if holds_conversations(again) else check_trace(again, partial=partial)
        again.seek(start)
        return report, audit(rules, again, partial=partial, absent=absent)


def _as_json(report: TraceReport | None, breaches: list[Breach] | None) -> dict[str, Any]:
    found = {} if breaches is None else {"breaches": [attrs.asdict(each) for each in breaches]}
    return (attrs.asdict(report) if report else {}) | found


def _show_breaches(breaches: list[Breach]) -> None:
    for breach in breaches:
        print_out(str(breach))
    if not breaches:
        print_out("ok: no rule was broken", fg="green")
        return
    conversations = counted(len({breach.conversation for breach in breaches}), "conversation")
    print_out(f"{counted(len(breaches), 'breach', 'breaches')} in {conversations}", fg="red")


def _show_report(report: TraceReport) -> None:
    for violation in report.violations:
        _show(violation)
    print_out(_verdict(report), fg="green" if report.ok else "red")
    if report.unchecked:
        print_out(
            "A session keeps messages and not events, so its runs and turns are inferred. "
            f"Only a trace can show {', '.join(report.unchecked)}."
        )


def _show(violation: TraceViolation) -> None:
    place = f"{'after ' if violation.at_end else ''}line {violation.line}"
    session = "" if violation.session_id is None else f" (session {violation.session_id!r})"
    print_out(f"{place}: {violation.invariant}: expected {violation.expected}{session}", bold=True)
    width = len(str(violation.context[-1].line))
    for shown in violation.context:
        here = shown.line == violation.line
        text = f"{'>' if here else ' '} {shown.line:>{width}}  {shown.type:<21}  {shown.summary}"
        print_out(f"  {text}".rstrip(), dim=not here)
    if violation.at_end:
        print_out("  If the trace was cut short on purpose, pass --partial.")
    print_out()


def _verdict(report: TraceReport) -> str:
    size = f"{counted(report.events, 'event')} in {counted(report.runs, 'run')}"
    if report.ok and report.unchecked:
        held = " and ".join(name for name in EVENT_INVARIANTS if name not in report.unchecked)
        return f"ok: a session of {counted(report.runs, 'run')}, in which {held} hold"
    if report.ok and report.ag_ui:
        return f"ok: {size}, in the order that AG-UI requires"
    if report.ok:
        return f"ok: {size}, and all {len(EVENT_INVARIANTS)} event invariants hold"
    listed = len(report.violations)
    rest = f" (the first {listed} are shown)" if listed < report.violation_count else ""
    return f"{counted(report.violation_count, 'violation')}{rest}: {size}"
