"""`rho-fsm check`."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import click

from rho_fsm.cli._rule_options import GivenRules, rule_options
from rho_fsm.cli._source import opened, postgres_option
from rho_fsm.cli._terminal import Exit, print_err, print_out
from rho_fsm.errors import ConfigError, RhoError
from rho_fsm.recordings.auditor import Auditor
from rho_fsm.recordings.conversations import holds_conversations
from rho_fsm.recordings.reader import Source, Store
from rho_fsm.recordings.replay import setting_of
from rho_fsm.recordings.sources import read_recording, rewindable
from rho_fsm.recordings.summary import counted, excerpt
from rho_fsm.rules import Breach, audit
from rho_fsm.verify import EVENT_INVARIANTS, TraceReport, TraceViolation, check_trace

_WIDTH = 300


@click.command("check")
@click.argument("trace", metavar="FILE...", nargs=-1, required=True)
@rule_options
@click.option(
    "--failed",
    metavar="REGEX",
    help="Results that begin with a match are failures, in a file that does not mark them.",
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
def command(
    trace: tuple[str, ...],
    given: GivenRules | None,
    failed: str | None,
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
    several, exits = len(trace) > 1, []
    audits = _Audits(given, _failure_test(failed), absent, several) if given else None
    for name in trace:
        if several and not as_json:
            print_out(f"{name}:", bold=True)
        try:
            with opened(name, postgres) as source:
                report, breaches = _examine(source, name, audits, partial)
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
    if audits and (across := audits.across_files()) is not None:
        exits.append(Exit.FAILED if across else Exit.OK)
        if as_json:
            print_out(json.dumps({"file": None, "ok": not across} | _as_json(None, across)))
        else:
            print_out("shared rules, across all files:", bold=True)
            _show_breaches(across)
    click.get_current_context().exit(max(exits))


def _failure_test(pattern: str | None) -> Callable[[str], bool] | None:
    if pattern is None:
        return None
    try:
        match = re.compile(pattern).match
    except re.error as error:
        raise ConfigError(f"--failed takes a regular expression: {error}") from None
    return lambda text: match(text) is not None


class _Audits:
    """Audits each file by itself. If there are several, shared rules hold across them all."""

    def __init__(
        self,
        given: GivenRules,
        failed: Callable[[str], bool] | None,
        absent: Sequence[str],
        several: bool,
    ) -> None:
        shared = [rule for rule in given.rules if several and rule.scope == "shared"]
        self._own = [rule for rule in given.rules if rule not in shared]
        self._needs: dict[str, Any] = given.needs | {"failed": failed}
        self._absent = absent
        self._across = Auditor(setting_of(shared, **given.needs), failed) if shared else None

    def of_file(
        self, reopen: Callable[[], Source], name: str, partial: bool
    ) -> list[Breach] | None:
        if self._across:
            self._across.read(read_recording(reopen(), partial=partial), name)
        if not self._own:
            return None
        return audit(self._own, reopen(), **self._needs, partial=partial, absent=self._absent)

    def across_files(self) -> list[Breach] | None:
        return self._across.finish(self._absent) if self._across else None


def _examine(
    source: Source, name: str, audits: _Audits | None, partial: bool
) -> tuple[TraceReport | None, list[Breach] | None]:
    """Return the report and the breaches. Other programs' conversations have no report.

    They hold no events, so the invariants cannot be checked.
    """
    if audits is None:
        return check_trace(source, partial=partial), None
    with rewindable(source) as again:
        start = 0 if isinstance(again, Store) else again.tell()

        def reopen() -> Source:
            if not isinstance(again, Store):
                again.seek(start)
            return again

        report = None if holds_conversations(again) else check_trace(again, partial=partial)
        return report, audits.of_file(reopen, name, partial)


def _as_json(report: TraceReport | None, breaches: list[Breach] | None) -> dict[str, Any]:
    found = {} if breaches is None else {"breaches": [attrs.asdict(each) for each in breaches]}
    return (attrs.asdict(report) if report else {}) | found


def _show_breaches(breaches: list[Breach]) -> None:
    for breach in breaches:
        print_out(str(breach))
        if breach.kind == "unchecked":
            print_out(f"  {excerpt(breach.reason, _WIDTH)}", dim=True)
        for name, value in breach.values.items():
            print_out(f"  {excerpt(f'{name} = {value}', _WIDTH)}", dim=True)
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
