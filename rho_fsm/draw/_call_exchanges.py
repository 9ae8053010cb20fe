"""The exchanges of tool calls: who asked whom, and what came back.

Every call has a start event, even one that never runs, and a resumed run tells again of calls that
are over. So an arrow is drawn at a start, and taken back if the end shows that no tool was reached.
"""

from attrs import define, field

from rho_fsm import events
from rho_fsm.draw._exchange import AGENT, USER, Exchange, Kind, Lane, ToolLane, note
from rho_fsm.formats import records
from rho_fsm.recordings.calls import Call, End, Start
from rho_fsm.recordings.fold import Fold
from rho_fsm.recordings.nested import carried_by
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import signature

_NOT_RUN = {
    "invalid": "invalid",
    "blocked": "blocked by a hook",
    "refused": "refused by a rule",
    "cancelled": "the run ended first",
    "expired": "its approval expired",
    "unavailable": "the ledger could not be reached",
}


@define
class _Drawn:
    """What the diagram says of one call so far."""

    request: Exchange | None = None
    verdict: str | None = None
    supposed: list[int] = field(factory=list)  # The places of arrows that its end may take back.


class CallExchanges:
    """Follows one session, and adds to `exchanges`, where None is an arrow that was taken back."""

    def __init__(self) -> None:
        self.fold = Fold(whole=True)
        self.exchanges: list[Exchange | None] = []
        self._drawn: dict[Call, _Drawn] = {}

    def begin_run(self) -> None:
        self.exchanges, self._drawn = [], {}

    def see(self, record: Record) -> None:
        self.fold.see(record)
        steps = list(self.fold.steps)
        self.fold.steps.clear()
        event, call = self._innermost(record)
        stored = records.record_in(record.entry)
        if isinstance(stored, records.Asked | records.Decided | records.ToolStart):
            call = self._find(stored.call_id)
        for step in steps:
            if isinstance(step, Start):
                self._started(step.call, record)
            elif isinstance(step, End) and step.call.end:
                self._ended(step.call, step.call.end, record, event)
        if call is None:
            return
        if isinstance(stored, records.Decided):
            self._decided(call, stored)
        elif isinstance(stored, records.Asked) or isinstance(event, events.ToolApprovalRequest):
            self._asked(call, getattr(event or stored, "arguments", None) or call.arguments)
        elif (
            isinstance(stored or event, records.ToolStart | events.ToolExecutionStart) and not steps
        ):
            self._started_again(call)

    def _innermost(self, record: Record) -> tuple[events.Event | None, Call | None]:
        """The event, which may be a nested agent's, and the call that it names."""
        prefix = ""
        while isinstance(record.event, events.ToolExecutionUpdate) and (
            inner := carried_by(record)
        ):
            prefix, record = f"{prefix}{record.event.id}/", inner
        call_id = getattr(record.event, "id", None)
        return record.event, None if call_id is None else self._find(prefix + call_id)

    def _find(self, call_id: str) -> Call | None:
        return self.fold.calls.get(call_id) or self.fold.nested.get(call_id)

    def _of(self, call: Call) -> _Drawn:
        return self._drawn.setdefault(call, _Drawn())

    def _lanes(self, call: Call) -> tuple[Lane, Lane]:
        """The lane of the agent that made the call, and that of its tool."""
        if call.parent is None:
            return AGENT, ToolLane(call.name)
        above, host = call.id, None
        while host is None:  # An id may have slashes of its own.
            above = above.rpartition("/")[0]
            host = self._find(above) if above != call.parent.id and above else call.parent
        caller = self._lanes(host)[1]
        return caller, ToolLane(call.name, inner=caller == ToolLane(call.name))

    # People

    def _asked(self, call: Call, arguments: dict[str, object]) -> None:
        if not (call.waiting and call.needs == "approval"):
            return
        roles = f"as {' and '.join(call.roles)}" if call.roles else ""
        why = f"against: {'; '.join(call.asked_by)}" if call.asked_by else ""
        text = f"approve {signature(call.name, arguments)}?"
        request = Exchange("ask", AGENT, USER, text, ", ".join(filter(None, [roles, why])))
        if request != self._of(call).request:  # A nested agent's request is told at each level.
            self._of(call).request = request
            self.exchanges.append(request)

    def _decided(self, call: Call, decided: records.Decided) -> None:
        """A session has each answer. A trace has them only once the call starts or ends."""
        if call.needs != "approval":
            return
        text = "approved" if decided.approved else "denied"
        text += f" by {decided.by}" if decided.by else ""
        text += f" as {decided.role}" if decided.role else ""
        text += ", with edited arguments" if decided.arguments is not None else ""
        text += f": {decided.reason}" if decided.reason else ""
        self._answer(call, decided.approved, text)

    def _tell_verdict(self, call: Call, record: Record) -> None:
        drawn, decision = self._of(call), call.decision
        if record.stored or decision is None or drawn.verdict == call.verdict:
            return
        if call.approvals or call.needs == "approval":  # Otherwise nobody could be asked.
            drawn.verdict = call.verdict
            self._answer(call, decision.approved, call.verdict or "")

    def _answer(self, call: Call, approved: bool, text: str) -> None:
        kind: Kind = "answer" if approved else "failure"
        self.exchanges.append(Exchange(kind, USER, AGENT, f"{call.name}: {text}"))

    # Tools

    def _started(self, call: Call, record: Record) -> None:
        if call.approvals:
            self._tell_verdict(call, record)
        elif call.needs == "approval" and call.asked_by is None:  # An older trace names nobody.
            self._suppose(call, Exchange("answer", USER, AGENT, f"{call.name}: approved"))
        self._reach(call, "to be run outside" if call.needs == "result" else "")

    def _started_again(self, call: Call) -> None:
        inside = (each for each in self.fold.nested.values() if each.id.startswith(f"{call.id}/"))
        goes_on = call.needs == "result" or any(each.needs for each in inside)
        if not (call.cause or goes_on):
            self._reach(call, "again, after an interruption")

    def _reach(self, call: Call, more: str) -> None:
        text = signature(call.name, call.arguments)
        self._suppose(call, Exchange("ask", *self._lanes(call), text, more))

    def _suppose(self, call: Call, exchange: Exchange) -> None:
        self._of(call).supposed.append(len(self.exchanges))
        self.exchanges.append(exchange)

    def _ended(
        self, call: Call, end: events.ToolExecutionEnd, record: Record, event: events.Event | None
    ) -> None:
        drawn, (caller, tool) = self._of(call), self._lanes(call)
        # Our own end events have a duration if, and only if, the call was at work in this run.
        is_timed = event is end and not (record.stored or record.foreign)
        is_retold = is_timed and end.duration_ms is None and self.fold.recovering
        if (is_retold or not call.ran) and call.needs != "result":
            for place in drawn.supposed:
                self.exchanges[place] = None
        drawn.supposed = []
        if not call.ran:
            self._tell_verdict(call, record)
            why = f"refused: {call.rule}" if call.objections else _NOT_RUN.get(call.cause or "")
            text = f"not run: {signature(call.name, call.arguments)}"
            self.exchanges.append(Exchange("refusal", caller, caller, text, why or "denied"))
        elif call.resolved or call.cause not in ("returned", "failed", "raised"):
            self.exchanges.append(note(tool, f"{call.name} {call.status}", call.effect or ""))
        elif is_retold and call.needs != "result":
            self.exchanges.append(note(tool, f"{call.name} had ended before", end.text))
        else:
            kind: Kind = "failure" if end.is_error else "answer"
            # In a session, the text of an edited call's result begins with a note for the model.
            text = call.result if call.edited and call.result and not end.is_error else end.text
            self.exchanges.append(Exchange(kind, tool, caller, text, call.effect or ""))
