"""Checks a trace against the event invariants, with one monitor for each active session."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from attrs import define, field, frozen

from rho_fsm.entries import MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.events import AgentEnd, AgentStart, Compaction, Event, MessageEnd, MessageUpdate
from rho_fsm.messages import AssistantMessage
from rho_fsm.recordings.ag_ui_events import AgUiRecord
from rho_fsm.recordings.check._ag_ui_order import AgUiOrder, invariant_of
from rho_fsm.recordings.check._pi_order import PiOrder
from rho_fsm.recordings.reader import Source, read_trace
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import summary
from rho_fsm.verify.monitor._event_monitor import EventMonitor
from rho_fsm.verify.monitor._violation import EVENT_INVARIANTS, Violation

_BEFORE, _AFTER = 4, 2  # Events shown around a violation.
_MAX_LISTED = 100
_MAX_RESTING = 64  # Idle sessions that are remembered, only to show their last events.
_SHOWN_BY_A_SESSION = ("tool-brackets", "results-in-call-order")


@frozen
class TraceLine:
    line: int
    type: str
    summary: str


@frozen
class TraceViolation:
    """`context` is the session's events around `line`. `at_end` means the trace ended too soon."""

    line: int
    session_id: str | None
    invariant: str
    expected: str
    at_end: bool
    context: list[TraceLine]


@define
class TraceReport:
    events: int = 0
    runs: int = 0
    violation_count: int = 0
    violations: list[TraceViolation] = field(factory=list)  # The first hundred.
    # The invariants that cannot be checked in a stored session.
    unchecked: list[str] = field(factory=list)
    ag_ui: bool = False  # Whether the source is an AG-UI stream, checked by that protocol's order.

    @property
    def ok(self) -> bool:
        return not self.violation_count


def check_trace(source: Source, *, partial: bool = False) -> TraceReport:
    """Check a trace or session, ours or pi's, or an AG-UI stream: a path, a binary file or a store.

    With `partial` a trace may end inside a run or a line, as a session always may. Raises
    `FormatError` if the source cannot be read.
    """
    checker = Checker(_MAX_LISTED)
    for record in read_trace(source, partial=partial):
        checker.see(record)
    return checker.finish(partial)


class _Watched:
    """A sequence of events checked together. A violation makes it `broken` until the next run."""

    def __init__(self) -> None:
        self.recent: deque[Record] = deque(maxlen=_BEFORE + 1)
        # Violations that still need later events for their context.
        self.unfinished: list[TraceViolation] = []
        self.broken = False


class _AgUiStream(_Watched):
    """An AG-UI stream. Its runs cannot interleave, since most events do not name a thread."""

    def __init__(self) -> None:
        super().__init__()
        self.order = AgUiOrder()

    def see(self, record: AgUiRecord) -> None:
        kind = record.data["type"]
        if self.broken and kind == "RUN_STARTED":
            self.broken, self.order.state = False, "finished"
        if record.fault and not self.broken:
            raise Violation(invariant_of(kind), record.fault)
        for event in record.wire or ():
            if self.broken:
                self.order.pass_over(event)
            else:
                self.order.see(event)


class _Session(_Watched):
    def __init__(self) -> None:
        super().__init__()
        self.restart(0)

    def restart(self, attempt: int) -> None:
        self.monitor = EventMonitor()
        self.pi_order = PiOrder(self.monitor, attempt)  # pi's retries span runs.
        self.pi: bool | None = None
        # After a violation, the rest of the run is skipped, since it would only repeat the error.
        self.broken = False

    def see(self, record: Record) -> None:
        if isinstance(record.event, AgentStart):
            self.pi = None
        elif self.pi != record.pi:
            if self.pi is not None and self.monitor.in_run:
                writer = "pi" if self.pi else "rho-fsm"
                raise FormatError(f"this {record.data['type']} is not as {writer} writes it")
            self.pi = record.pi
        if record.pi:
            self.pi_order.see(record.data, record.event)
        elif record.event is not None:
            for event in _as_streamed(record.event) if record.stored else (record.event,):
                self.monitor.see(event)

    @property
    def resting(self) -> bool:
        """Whether this can be dropped, because a new `_Session` would check later events alike."""
        return not (self.broken or self.pi_order.attempt) and self.monitor == _AT_REST


_AT_REST = EventMonitor()


def _as_streamed(event: Event) -> Iterator[Event]:
    """Adjust a stored event, because a session stores no deltas and no `compaction_start`."""
    match event:
        case Compaction():
            return
        case MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
            yield MessageUpdate("thinking", reply.thinking)
            yield MessageUpdate("text", reply.text)
    yield event


class Checker:
    def __init__(self, listed: float) -> None:
        self._listed = listed
        self._report = TraceReport()
        self._active: dict[str | None, _Session] = {}
        self._resting: OrderedDict[str | None, _Session] = OrderedDict()
        self._ag_ui = _AgUiStream()

    def see(self, record: Record) -> None:
        if isinstance(record, AgUiRecord):
            return self._see_ag_ui(record)
        if record.event is None and not record.pi:
            if record.stored and not self._report.unchecked:
                self._report.unchecked += [
                    name for name in EVENT_INVARIANTS if name not in _SHOWN_BY_A_SESSION
                ]
            return
        name, kind = record.session_id, type(record.event)
        if name not in self._active:
            self._active[name] = self._resting.pop(name) if name in self._resting else _Session()
        session = self._active[name]
        self._report.events += 1
        self._report.runs += kind is AgentStart
        session.recent.append(record)
        if session.unfinished:
            self._add_context(session, record)
        if not session.broken:
            try:
                session.see(record)
            except Violation as violation:
                blamed = _in_a_session(violation) if record.stored else violation
                self._add_violation(session, blamed, at_end=False)
                session.broken = True
            except FormatError as error:
                raise FormatError(f"line {record.line}: {error}") from None
        if session.broken and record.pi:
            session.pi_order.pass_over(record.data, record.event)
        if session.broken and kind in (AgentStart, AgentEnd):
            session.restart(session.pi_order.attempt)
            if kind is AgentStart:
                session.see(record)
        if not session.monitor.in_run and session.resting:
            self._resting[name] = self._active.pop(name)
            if len(self._resting) > _MAX_RESTING:
                self._resting.popitem(last=False)

    def _see_ag_ui(self, record: AgUiRecord) -> None:
        if record.wire is None:
            return
        stream, report = self._ag_ui, self._report
        report.ag_ui = True
        report.events += 1
        report.runs += record.data["type"] == "RUN_STARTED"
        stream.recent.append(record)
        self._add_context(stream, record)
        try:
            stream.see(record)
        except Violation as violation:
            self._add_violation(stream, violation, at_end=False)
            stream.broken = True

    def finish(self, partial: bool) -> TraceReport:
        if not partial and not self._ag_ui.broken:
            try:
                self._ag_ui.order.finish()
            except Violation as violation:
                self._add_violation(self._ag_ui, violation, at_end=True)
        for session in self._active.values():
            if not partial and not session.broken and not session.recent[-1].stored:
                try:
                    session.monitor.finish()
                except Violation as violation:
                    self._add_violation(session, violation, at_end=True)
        self._report.violations.sort(key=lambda violation: violation.line)
        return self._report

    def _add_violation(self, session: _Watched, violation: Violation, at_end: bool) -> None:
        self._report.violation_count += 1
        if len(self._report.violations) < self._listed:
            last, context = session.recent[-1], [_trace_line(record) for record in session.recent]
            found = TraceViolation(
                last.line, last.session_id, violation.invariant, violation.expected, at_end, context
            )
            self._report.violations.append(found)
            session.unfinished.append(found)

    def _add_context(self, session: _Watched, record: Record) -> None:
        for found in session.unfinished:
            found.context.append(_trace_line(record))
        session.unfinished = [
            found
            for found in session.unfinished
            if sum(shown.line > found.line for shown in found.context) < _AFTER
        ]


def _in_a_session(violation: Violation) -> Violation:
    """Restate a violation for a stored session.

    Its runs and turns are derived by the reader, so only a stray result can fall outside them.
    """
    if violation.invariant in _SHOWN_BY_A_SESSION:
        return violation
    return Violation("results-in-call-order", "a result only for a call that still lacks one")


def _trace_line(record: Record) -> TraceLine:
    return TraceLine(record.line, record.data["type"], summary(record))
