"""`rho-fsm check`."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import click

from rho_fsm.cli._rule_options import GivenRules, rule_options
from rho_fsm.cli._source import opened, postgres_option
from rho_fsm.cli._terminal import Exit, print_err, print_out
from rho_fsm.errors import ConfigError, RhoError
from rho_fsm.recordings.auditor import Auditor
from rho_fsm.recordings.conversations import holds_conversations
from rho_fsm.recordings.near_miss import NamesInUse
from rho_fsm.recordings.reader import Source, Store
from rho_fsm.recordings.replay import setting_of
from rho_fsm.recordings.sources import read_recording, rewindable
from rho_fsm.recordings.summary import counted, excerpt
from rho_fsm.rules import Breach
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
    """FILE is a trace from `rho-fsm run --json`, a session file, or either of pi's; - is standard
    input. With --rules it may also hold another agent's messages or log, as JSON or JSON Lines:
    from OpenAI, Anthropic, the AI SDK, AG-UI, pydantic-ai, LangChain, OpenTelemetry, Claude Code or
    Codex.

    \b
    Examples:
      rho-fsm check trace.jsonl
      rho-fsm check chats/*.jsonl --rules app:RULES
    """
    several, exits = len(trace) > 1, []
    unchecked: dict[str, None] = {}
    audits = _Audits(given, _failure_test(failed), absent, several) if given else None
    for name in trace:
        if several and not as_json:
            print_out(f"{name}:", bold=True)
        try:
            with opened(name, postgres) as source:
                report, audited = _examine(source, name, audits, partial)
        except RhoError as error:
            if not several:
                raise
            print_err(f"error: {name}: {error}")  # The other files are still checked.
            exits.append(Exit.USAGE)
            continue
        if audits and not several:  # A mistyped name then leaves no "ok" behind.
            audits.check_names()
        ok = (report is None or report.ok) and not (audited and audited.breaches)
        exits.append(Exit.OK if ok else Exit.FAILED)
        if as_json:
            place = {"file": name} if several else {}
            print_out(json.dumps(place | {"ok": ok} | _as_json(report, audited)))
            continue
        if report:
            _show_report(report)
            unchecked |= dict.fromkeys(report.unchecked)
        if audited:
            _show_audit(audited)
    if audits and (across := audits.across_files()) is not None:
        exits.append(Exit.FAILED if across.breaches else Exit.OK)
        if as_json:
            print_out(
                json.dumps({"file": None, "ok": not across.breaches} | _as_json(None, across))
            )
        else:
            print_out("shared rules, across all files:", bold=True)
            _show_audit(across)
    if unchecked:
        print_out(
            "A session keeps messages and not events, so its runs and turns are inferred. "
            f"Only a trace can show {', '.join(unchecked)}."
        )
    if audits and several:
        audits.check_names()
    click.get_current_context().exit(max(exits))


def _failure_test(pattern: str | None) -> Callable[[str], bool] | None:
    if pattern is None:
        return None
    try:
        match = re.compile(pattern).match
    except re.error as error:
        raise ConfigError(f"--failed takes a regular expression: {error}") from None
    return lambda text: match(text) is not None


class _Audited(NamedTuple):
    breaches: list[Breach]
    conversations: int
    calls: int
    left_out: dict[str, int]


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
        own = [rule for rule in given.rules if rule not in shared]
        self._own = setting_of(own, **given.needs) if own else None
        self._all, self._names = setting_of(given.rules, **given.needs), NamesInUse()
        self._failed, self._absent = failed, absent
        across = setting_of(shared, **given.needs) if shared else None
        self._across = Auditor(across, failed, self._names) if across else None

    def of_file(self, reopen: Callable[[], Source], name: str, partial: bool) -> _Audited | None:
        if self._across:
            self._across.read(read_recording(reopen(), partial=partial), name)
        if not self._own:
            return None
        auditor = Auditor(self._own, self._failed, self._names)
        auditor.read(read_recording(reopen(), partial=partial), None)
        return self._finish(auditor)

    def across_files(self) -> _Audited | None:
        return self._finish(self._across) if self._across else None

    def check_names(self) -> None:
        """Hold the rules' names against the calls of all the files together."""
        self._names.check(self._all, self._absent)

    def _finish(self, auditor: Auditor) -> _Audited:
        breaches = auditor.finish()
        return _Audited(breaches, auditor.conversations, auditor.calls, dict(auditor.left_out))


def _examine(
    source: Source, name: str, audits: _Audits | None, partial: bool
) -> tuple[TraceReport | None, _Audited | None]:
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


def _as_json(report: TraceReport | None, audited: _Audited | None) -> dict[str, Any]:
    found = attrs.asdict(report) if report else {}
    if audited:
        found |= audited._asdict() | {"breaches": [attrs.asdict(each) for each in audited.breaches]}
    return found


def _show_audit(audited: _Audited) -> None:
    for breach in (breaches := audited.breaches):
        print_out(str(breach))
        if breach.kind == "unchecked":
            print_out(f"  {excerpt(breach.reason, _WIDTH)}", dim=True)
        for name, value in breach.values.items():
            print_out(f"  {excerpt(f'{name} = {value}', _WIDTH)}", dim=True)
    if not breaches:
        read = counted(audited.conversations, "conversation")
        if audited.calls:
            calls = counted(audited.calls, "call")
            print_out(f"ok: no rule was broken by {calls} in {read}", fg="green")
        else:
            print_out(f"nothing to audit: there is no tool call in {read}", fg="yellow")
        return
    conversations = counted(len({breach.conversation for breach in breaches}), "conversation")
    print_out(f"{counted(len(breaches), 'breach', 'breaches')} in {conversations}", fg="red")


def _show_report(report: TraceReport) -> None:
    for violation in report.violations:
        _show(violation)
    print_out(_verdict(report), fg="green" if report.ok else "red")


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
