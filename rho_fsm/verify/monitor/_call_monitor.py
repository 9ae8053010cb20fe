"""Follows each call from its check to its end, and holds it to the invariants about calls."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Struct

from rho_fsm import events
from rho_fsm.answers import Decision
from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core import Step, ToolInfo, branch, effects, inputs
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.formats import records
from rho_fsm.messages import ToolResultMessage
from rho_fsm.outcomes import Approval, Outcome
from rho_fsm.rules.rule import Rule
from rho_fsm.verify.monitor import _approval_monitor as approvals
from rho_fsm.verify.monitor import _gate_monitor as gates
from rho_fsm.verify.monitor import _outcome_monitor as outcomes
from rho_fsm.verify.monitor._approval_monitor import Check, Consent
from rho_fsm.verify.monitor._gate_monitor import Visit
from rho_fsm.verify.monitor._history import History, Past, Receive, column_of
from rho_fsm.verify.monitor._rule_monitor import Found, Moment, expect_allowed, expect_nothing_owed
from rho_fsm.verify.monitor._violation import expect

_NO_CONSENT = Consent()


class Terms(Struct, frozen=True):
    """What the agent has promised about its calls."""

    rules: tuple[Rule, ...]
    claims: tuple[Rule, ...]  # They are to hold, though nothing enforces them.
    gate: str | None
    output_tool: str | None
    revision: int

    def is_gated(self, call: Past, is_own: bool, read_only: bool) -> bool:
        if self.gate is None or (is_own and call.name == self.output_tool):
            return False
        shared = [rule for rule in self.rules if rule.scope == "shared"]
        is_followed = any(column_of(rule, call.name) is not None for rule in shared)
        return self.gate == "parent" or is_followed or not read_only


class Seen(NamedTuple):
    """One step, with what the monitor knows about its input."""

    input: inputs.Input
    step: Step
    answers: effects.Effect | None  # The effect that the input belongs to, if that still matters.
    tools: Sequence[ToolInfo]  # Those of that effect, and otherwise those of every toolset.
    waiting: Sequence[effects.Effect]  # The other effects that have no answer yet.
    taken: bool  # The core took the input, and what it made of it was stored.
    store_failed: bool

    @property
    def now(self) -> int:
        return getattr(self.input, "at", 0)


class CallMonitor(Struct):
    """No field is changed in place, so a shallow copy forks it.

    The fields up to and including `untold` must survive a crash.
    """

    terms: Annotated[Terms, NOT_IN_KEY]  # They never change.
    history: History
    consents: dict[str, Consent] = {}
    untold: int = 0  # Resolutions that the model has yet to hear of.

    inherited: bool = False  # Another program may have run the open calls, and stored no start.
    checks: dict[str, Check] = {}
    found: dict[str, Found] = {}
    given: dict[str, Outcome] = {}  # Results from outside, in this turn.
    visits: tuple[Visit, ...] = ()
    # Calls that have not started, and for which the ledger or the parent may hold a place.
    held: frozenset[str] = frozenset()

    @classmethod
    def of(cls, terms: Terms, log: Sequence[Entry], receive: Receive) -> "CallMonitor":
        monitor = cls(terms, History.under((*terms.rules, *terms.claims)))
        for entry in branch(log):
            record = records.record_in(entry)
            is_request = isinstance(record, records.Asked) and record.needs == "approval"
            if is_request or isinstance(record, records.Decided):
                assert isinstance(record, records.Asked | records.Decided)
                consent = monitor.consent(record.call_id).after(record, entry.timestamp)
                monitor._set_consent(record.call_id, consent)
            elif isinstance(record, records.Resolved) and record.tell:
                monitor.untold += not monitor._is_open(record.call_id)
            monitor._add(entry, monitor.history.after(entry, record, receive))
        monitor.history, monitor.inherited = monitor.history.orphaned(), bool(monitor.history.batch)
        return monitor

    def after_crash(self) -> "CallMonitor":
        consents = self.consents if self.terms.revision > 1 else {}
        history = self.history.orphaned()
        return CallMonitor(self.terms, history, consents, self.untold, self.inherited)

    def consent(self, call_id: str) -> Consent:
        return self.consents.get(call_id, _NO_CONSENT)

    def see(self, seen: Seen) -> None:
        """Take a step's input, entries and effects. Its events come after this."""
        stored = [(entry, records.record_in(entry)) for entry in seen.step.entries]
        if isinstance(seen.input, inputs.Outcome):
            self._see_answer(seen)
        elif seen.taken:
            self._see_command(seen, [record for _, record in stored if record])
        before = self.history
        stated = self._see_entries(seen, stored) if stored else {}
        starts = [r for _, r in stored if isinstance(r, records.ToolStart | records.ChildStart)]
        for start in starts:
            self._see_start(seen, start, is_first=before.find(start.call_id) is None)
        if self.terms.revision > 2 and not seen.store_failed:
            self._expect_told(seen, before, stated)
        for effect in seen.step.effects:
            self._see_effect(effect, [start.call_id for start in starts])
        if self.found:  # Only the wait for a reservation may come between a finding and a start.
            waits = (*seen.waiting, *seen.step.effects)
            reserving = [each.call.id for each in waits if isinstance(each, effects.Reserve)]
            self.found = {key: each for key, each in self.found.items() if key in reserving}

    def requested(self, event: events.ToolApprovalRequest, now: int) -> None:
        expect(event.id not in self.held, "reserved-first", "a call that waits to hold no place")
        # A parent's rule may have the name of one of ours, and another deadline.
        rules = self.terms.rules if self.terms.revision > 2 and self.terms.gate != "parent" else ()
        if event.id in self.history.batch:
            self._set_consent(event.id, self.consent(event.id).told(event, rules, now))

    def call_ends(self, call_id: str) -> None:
        if call_id in self.checks:
            self.checks = {key: each for key, each in self.checks.items() if key != call_id}
        self.visits = tuple([v for v in self.visits if not v.id.startswith(f"{call_id}/")])

    def turn_ends(self, store_failed: bool) -> None:
        released = store_failed or not self.held  # After a failed write, recovery releases them.
        expect(released, "reserved-first", "the place of a call that never ran to be released")
        self.checks, self.found, self.given, self.visits, self.held = {}, {}, {}, (), frozenset()
        if self.terms.revision == 1:
            self.consents = {}

    def run_is_done(self) -> None:
        for rule in (*self.terms.rules, *self.terms.claims):
            expect_nothing_owed(rule, self.history)

    # Inputs

    def _see_answer(self, seen: Seen) -> None:
        match seen.answers, seen.input:
            case effects.CheckCall(_, call), inputs.CallChecked(_, None, asks, received):
                tool = next((t for t in seen.tools if t.name == call.name), ToolInfo(call.name))
                needed = asks or (tool.needs_approval and not (tool.asks_by_call and asks is False))
                received = call.arguments if received is None else received
                self.checks = self.checks | {call.id: Check(tool, call.arguments, received, needed)}
            case effects.Evaluate(call=call, questions=asked), inputs.Evaluated(_, findings):
                self.found = self.found | {call.id: Found(call.arguments, asked, findings)}
            case effects.Reserve() as request, inputs.Reserved() as answer:
                if not gates.may_hold_a_place(request, answer):
                    self.held -= {request.call.id}
            case effects.RunTool() as host, inputs.ChildAsks() as question:
                self.visits += (Visit.of(host, question),)
                self.history = self.history.changed(host.call.id, lasting=True)

    def _see_command(self, seen: Seen, stored: list[records.Record]) -> None:
        decisions, exact = _decisions_in(seen.input), self.terms.revision > 2
        # From revision 2, a decision that is not stored only repeats an earlier one.
        taken = {each.call_id for each in stored if isinstance(each, records.Decided)}
        late = [each for each in decisions if each.result and not self._is_open(each.call_id)]
        for each in decisions:
            call_id = each.call_id
            if each.result and each not in late:
                self.given = self.given | {call_id: outcomes.outcome_of(each.result)}
            elif not each.result and (call_id in taken or self.terms.revision == 1):
                self._set_consent(call_id, self.consent(call_id).decided(each, seen.now))
            if exact and each not in late:
                self._wait_is_over(call_id, seen.waiting)
        if exact:
            resolved = [each for each in stored if isinstance(each, records.Resolved)]
            outcomes.expect_resolved(resolved, seen.input, late)
            # The result of a call that is still open will say how it ended.
            self.untold += sum(not self._is_open(each.call_id) for each in resolved)

    def _is_open(self, call_id: str) -> bool:
        """Whether the call, or the sub-agent that it belongs to, has started and has no result."""
        past = self.history.find(call_id) or self.history.find(call_id.partition("/")[0])
        return past is not None and past.stated is None

    def _wait_is_over(self, call_id: str, waiting: Sequence[effects.Effect]) -> None:
        """The answered call must be checked again, and so must those that it held up."""
        moving = {e.call.id for e in waiting if isinstance(e, effects.Evaluate | effects.Reserve)}
        if any(isinstance(each, effects.CheckCall) for each in waiting):
            moving = set(self.checks)
        self.checks = {k: each for k, each in self.checks.items() if k in moving - {call_id}}

    def _set_consent(self, call_id: str, consent: Consent) -> None:
        if call_id in self.history.batch:
            self.consents = self.consents | {call_id: consent}

    # Entries

    def _see_entries(
        self, seen: Seen, stored: list[tuple[Entry, records.Record | None]]
    ) -> dict[str, Outcome]:
        """Returns the outcomes that they state."""
        report = outcomes.report_in(seen.input, seen.answers, self.history)
        stated: dict[str, Outcome] = {}
        for entry, record in stored:
            holder = entry if isinstance(entry, MessageEntry) else record
            message = None if isinstance(record, records.Resolved) else _result_in(holder)
            if message and message.outcome:
                self._expect_true(message, report, seen.tools)
                stated[message.call_id] = message.outcome
            self._add(entry, self.history.after(entry, record))
        return stated

    def _add(self, entry: Entry, history: History) -> None:
        is_reply = isinstance(entry, MessageEntry) and entry.message.role == "assistant"
        if not history.batch or (is_reply and history is not self.history):
            self.consents, self.inherited = {}, False
        if isinstance(entry, NoticeEntry) and entry.custom_type == records.RESOLVED_NOTICE:
            self.untold = max(self.untold - 1, 0)
        self.history = history

    def _expect_true(
        self, message: ToolResultMessage, report: outcomes.Report | None, tools: Sequence[ToolInfo]
    ) -> None:
        call_id, past = message.call_id, self.history.find(message.call_id)
        is_own = call_id in self.history.batch
        if report is None or report.call_id != call_id:
            given = self.given.get(call_id) if is_own else None
            report = outcomes.Report(call_id, given) if given else None
        elif not is_own:
            past = None  # A sub-agent may report a call that we had already closed.
        if report is None and past is None and self.inherited and message.cause == "interrupted":
            report = outcomes.Report(call_id, "unknown")
        own_read_only = is_own and any(t.read_only for t in tools if t.name == message.name)
        outcomes.expect_true(message, past, report, own_read_only or bool(past and past.read_only))

    def _see_start(
        self, seen: Seen, start: records.ToolStart | records.ChildStart, is_first: bool
    ) -> None:
        call_id, call = start.call_id, self.history.find(start.call_id)
        if call is None:
            return expect(False, "tool-brackets", f"a call {call_id!r} in this turn's reply")
        given: Sequence[Approval]
        if isinstance(start, records.ChildStart):
            visit = next((each for each in self.visits if each.id == call_id), None)
            as_asked = visit is not None and visit.arguments == call.arguments
            expect(as_asked, "rules-hold", f"call {call_id!r} to be stored as its agent gave it")
            given, read_only = visit.approvals if visit else (), start.read_only
        else:
            consent, check = self.consent(call_id), self.checks.get(call_id)
            approvals.expect_approved(call_id, consent, check)
            if not is_first:
                return None
            if self.terms.revision > 2:
                approvals.expect_as_checked(call_id, consent, check, call.arguments)
            tool = check.tool if check else ToolInfo(call.name)
            given, read_only = consent.approvals, tool.read_only
            if tool.external or tool.delegates or read_only:
                lasting = tool.external or tool.delegates
                self.history = self.history.changed(call_id, lasting=lasting, read_only=read_only)
        if self.terms.is_gated(call, isinstance(start, records.ToolStart), read_only):
            gates.expect_reserved(call, given, seen.answers, seen.input)
            self.held -= {call_id}
        return self._expect_rules_allow(seen, call, given)

    def _expect_rules_allow(self, seen: Seen, call: Past, given: Sequence[Approval]) -> None:
        def is_overruled(rule: Rule, call_id: str) -> bool:
            standing = given if call_id == call.id else self.consent(call_id).approvals
            if rule.otherwise != "ask":
                return False
            if self.terms.revision < 3 or all(rule is not each for each in self.terms.rules):
                return any(rule.role in (None, each.role) for each in standing)  # None is shown.
            return approvals.overrules(standing, rule.name, rule.role)

        if not (rules := (*self.terms.rules, *self.terms.claims)):
            return
        ids = [each.id for each in self.history.current]
        before = replace(self.history, current=self.history.current[: ids.index(call.id)])
        # The agent's own rules have their say before the ledger or the parent is asked.
        now = seen.answers.now if isinstance(seen.answers, effects.Reserve) else seen.now
        for rule in rules:
            if rule.scope != "shared":  # Only the ledger knows the other sessions' calls.
                moment = Moment(before, now, self.found.get(call.id))
                expect_allowed(rule, call, moment, is_overruled)

    # Events and effects

    def _expect_told(self, seen: Seen, before: History, stated: dict[str, Outcome]) -> None:
        """Subscribers, the ledger and the parent hear the outcomes that were stored."""
        for event in seen.step.events:
            if event.type == "tool_execution_end":
                past = before.find(event.id)
                true = stated.get(event.id) or (past.stated if past else "no_effect")
                expected = f"the end of call {event.id!r} to say {true}, not {event.outcome}"
                expect(event.outcome == true, "outcomes-true", expected)
        if self.terms.gate:
            ended = [
                call.id
                for call in before.current
                if call.ended is None and call.id in stated
                for read_only in [any(t.read_only for t in seen.tools if t.name == call.name)]
                if self.terms.is_gated(call, call.id in before.batch, read_only or call.read_only)
            ]
            settles = [each for each in seen.step.effects if isinstance(each, effects.Settle)]
            gates.expect_settled(ended, settles, stated)

    def _see_effect(self, effect: effects.Effect, started: list[str]) -> None:
        match effect:
            case effects.RunTool(call=call):
                past = self.history.find(call.id)
                is_stored = past is not None and (call.id in started or bool(effect.given))
                expect(is_stored, "stored-before-told", f"the start of {call.id!r} in the log")
                if past and self.terms.revision > 2:
                    received = call.arguments if effect.received is None else effect.received
                    as_stored = past.restarted or effect.given or received == past.arguments
                    expect(as_stored, "outcomes-true", f"call {call.id!r} to run as it was stored")
                    self.consent(call.id).expect_real(effect.approvals)
            case effects.Reserve(call=call, request=request):
                if call.id in self.history.batch:
                    self.consent(call.id).expect_real(request.approvals)
                self.held |= {call.id} if request.hold else set()
            case effects.Settle(call=call):
                self.held -= {call.id}
            case effects.AnswerChild(host=host, ticket=ticket):
                for visit in self.visits:
                    if visit.address == (host, ticket):
                        visit.expect_recorded(effect, started)
                self.visits = tuple([v for v in self.visits if v.address != (host, ticket)])


def _result_in(holder: object) -> ToolResultMessage | None:
    message = getattr(holder, "message", None)
    return message if isinstance(message, ToolResultMessage) else None


def _decisions_in(command: inputs.Input) -> Sequence[Decision]:
    match command:
        case inputs.Approve():
            return [Decision(command.call_id, True, command.arguments, role=command.role)]
        case inputs.Deny():
            return [Decision(command.call_id, False)]
        case inputs.GiveResult():
            return [Decision(command.call_id, result=command.output)]
        case inputs.Resume():
            return command.decisions
    return []
