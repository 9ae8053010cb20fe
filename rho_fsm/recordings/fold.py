"""The one fold, from the records of any recording to prompts, calls and the ends of runs.

A reader turns its format into `Record`s, which hold our own events. Whatever audits, shows or draws
a recording takes its calls from here.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from rho_fsm import events
from rho_fsm.answers import Decision
from rho_fsm.entries import CustomEntry, MessageEntry, NoticeEntry
from rho_fsm.formats import old_results, records
from rho_fsm.messages import AssistantMessage, HostedCall, Text, ToolCall, ToolResultMessage
from rho_fsm.outcomes import Approval, Cause, Outcome
from rho_fsm.recordings.calls import Call, Done, End, Prompt, Start, Step
from rho_fsm.recordings.nested import carried_by
from rho_fsm.recordings.record import (
    CONVERSATION,
    LATEST,
    LEFT_OUT,
    SESSION_HEADER,
    Record,
    is_recovery,
)
from rho_fsm.rules.rule import FINAL_RESULT, Label

_CUT_SHORT = "No end of this call was recorded."


def folds(source: Iterable[Record]) -> Iterator["Fold"]:
    """The whole fold of each session, in the order in which the sessions begin."""
    found: dict[str | None, Fold] = {}
    ended: set[str | None] = set()
    for record in source:
        if record.stored and record.data["type"] == SESSION_HEADER:  # The one before it is whole.
            yield from found.values()
            found = {}
        if record.caller is None:
            if record.session_id not in found:
                found[record.session_id] = Fold(whole=True, session_id=record.session_id)
            found[record.session_id].see(record)
        if record.is_last:
            ended.add(record.session_id)
            while found and (first := next(iter(found))) in ended:
                ended.remove(first)
                yield found.pop(first)
    yield from found.values()


class Fold:
    """Follows one session, with its sub-agents' calls. It accepts a broken or a partial trace too.

    `calls` has the calls of the latest reply, and `nested` those of their sub-agents. A later run
    may announce that reply again to go on with its calls. `recovering` is then true, and the same
    `Call` objects are kept. Unless `whole` is true, `steps` keeps only the latest.
    """

    def __init__(self, whole: bool = False, session_id: str | None = None) -> None:
        self.session_id = session_id
        self.steps: deque[Step] = deque(maxlen=None if whole else 1)
        self.calls: dict[str, Call] = {}
        self.nested: dict[str, Call] = {}
        self.recovering = False
        self.labels: dict[str, Label] = {}
        self.queues: dict[str, list[str]] = {}  # The texts that wait for a turn.
        self.left_out: Counter[str] = Counter()  # What the reader passed over, by name.
        self.repeats_an_id_at: int | None = None  # The line of a reply with two calls of one id.
        self._in_doubt: dict[str, Call] = {}
        self._place: tuple[int, int, float | None] = (-1, 0, None)  # As for a `Step`.
        self._reminders = 0
        self._lineage: int | None = None  # A hash of a stored session's entries so far.

    def see(self, record: Record) -> Call | None:
        """Apply a record, and return the call that it is about, if there is one."""
        row, _, time = self._place
        self._place = row + 1, record.line, record.time or time
        entry = record.entry
        stored = records.record_in(entry) if isinstance(entry, CustomEntry) else None
        if entry and self._lineage is not None:
            # Ids only count up, so it takes the times and the words to tell sessions apart.
            words = entry.message.text if isinstance(entry, MessageEntry) else repr(stored)
            self._lineage = hash((self._lineage, entry.id, entry.timestamp, words))
        match event := record.event:
            case None if record.stored and record.data["type"] == SESSION_HEADER:
                is_foreign = CONVERSATION in record.data
                self.left_out.update(record.data.get(LEFT_OUT) if is_foreign else None)
                self._lineage = None if is_foreign else 0
            case None:
                return self._see_stored(stored) if stored else None
            case events.MessageUpdate():
                pass
            case events.MessageEnd():
                return self._see_message(event.entry, record)
            case events.ToolExecutionStart() | events.ToolExecutionEnd():
                return self._see_own_call(record, stored)
            case events.AgentStart():
                pass
            case events.AgentEnd():
                if event.reason == "done":
                    self._see_done(record)
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply)):
                self.recovering = event.again or is_recovery(reply)
            case events.Queue(steering, follow_up):
                self.queues = {"steering": steering, "follow_up": follow_up}
            case events.ToolExecutionUpdate():
                return self._see_update(event, record)
            case _:
                return self._see_own_call(record, stored)
        return None

    # Messages and runs

    def _see_message(self, entry: MessageEntry | NoticeEntry, record: Record) -> Call | None:
        if isinstance(entry, NoticeEntry):
            self._see_notice(entry, record)
        elif entry.message.role == "assistant":
            self._see_reply(entry.message, record)
        elif entry.message.role == "user":
            self.steps.append(Prompt(*self._place, entry.message.text))
        else:
            return self._see_result(entry.message, "")
        return None

    def _see_result(self, result: ToolResultMessage, prefix: str) -> Call | None:
        ended = (self.nested if prefix else self.calls).get(prefix + result.call_id)
        # Unlike the end event, the message has the whole of a result that was clipped.
        if ended and not ended.resolved:
            ended.message = result
        return ended

    def _see_reply(self, reply: AssistantMessage, record: Record) -> None:
        made = () if reply.failed else reply.calls
        known = self.calls if self.recovering else {}
        if not self.recovering:
            for call in (*self.nested.values(), *self.calls.values()):
                if call.started and not call.cause:  # Another program went on without it.
                    self._in_doubt[call.id] = call
                    self.steps.append(End(*self._place, call, call.outcome))
            self.nested = {}
        if record.stored:
            self._go_on()
        for hosted in () if reply.failed or self.recovering else reply.hosted_calls:
            self._see_hosted(hosted, record.line)
        self.calls = {new.id: known.get(new.id) or self._new_call(new, record.line) for new in made}
        if len(self.calls) < len(made):
            self.repeats_an_id_at = self.repeats_an_id_at or record.line

    def _new_call(self, made: ToolCall | HostedCall, line: int) -> Call:
        call = Call(made.id, made.name, line, made.arguments, made.arguments)
        if self._lineage is not None:
            call.identity = self._lineage, made.id, made.name, repr(made.arguments)
        return call

    def _see_hosted(self, hosted: HostedCall, line: int) -> None:
        """The vendor ran it before any call of its reply."""
        call = self._new_call(hosted, line)
        end = events.ToolExecutionEnd(call.id, call.name, hosted.result, not hosted.completed)
        self._end(call, end, hosted.outcome, "returned" if hosted.completed else "failed")

    def _see_notice(self, notice: NoticeEntry, record: Record) -> None:
        if notice.custom_type == records.RESOLVED_NOTICE:
            if found := records.read(records.Resolved.kind, notice.details):
                self._see_stored(found)
        elif record.stored and old_results.is_reminder(notice.text):
            self._reminders += self._go_on()

    def _see_done(self, record: Record) -> None:
        """A session does not store the end of a run, so its reader's word is only a guess."""
        if record.stored and (self.queues.get("steering") or self.queues.get("follow_up")):
            return
        if self._reminders >= old_results.MOST_REMINDERS:
            self._reminders = 0  # If anything was still owed, the run ended with an error.
            return
        self.steps.append(Done(*self._place))

    def _go_on(self) -> bool:
        """Take back the end of a run, if that is the latest step."""
        if taken := bool(self.steps) and isinstance(self.steps[-1], Done):
            self.steps.pop()
        return taken

    # A session's own records

    def _see_stored(self, stored: records.Record) -> Call | None:
        match stored:
            case records.Asked(call_id, needs):
                call = self._find(call_id, stored.name, stored.arguments)
                rules = stored.rules if stored.rule is None else (stored.rule,)
                return self._wait(call, needs, rules, stored.roles)
            case records.Decided():
                return self._decide(self._find(stored.call_id), stored)
            case records.ToolStart(call_id) if call_id in self.calls:
                self.calls[call_id].waiting = False  # It goes on, with what it waited for.
            case records.ChildStart(call_id, name, arguments):
                call = self._start(
                    self._find(call_id, name, arguments), arguments, stored.approvals
                )
                call.amounts, call.has_stored_start = stored.amounts, True
                return call
            case records.ChildEnd(message, arguments):
                return self._end_child(
                    self._find(message.call_id, message.name, arguments), message
                )
            case records.Resolved():
                self._resolve(stored)
            case records.Labelled(labels):
                self.labels |= labels
            case records.Queued(queue, text, message):
                self.queues.setdefault(queue, []).append(message.text if message else text or "")
            case records.Dequeued(queue):
                self.queues.pop(queue, None)
        return None

    def _decide(self, call: Call, decided: records.Decided) -> Call:
        call.decision = Decision(call.id, decided.approved, reason=decided.reason, by=decided.by)
        if decided.arguments is not None:
            call.edit = call.arguments = decided.arguments
        call.roles = tuple([role for role in call.roles if role != decided.role])
        call.waiting = decided.approved and bool(call.roles)
        return call

    def _resolve(self, found: records.Resolved) -> None:
        """The reader of a session sees to a call that is resolved before its result is stored."""
        open = self.calls.get(found.call_id) or self.nested.get(found.call_id)
        call = self._in_doubt.pop(found.call_id, open if open and not open.cause else None)
        if call is None and found.outcome == "took_effect":  # A ledger may correct an outcome.
            ended = (step.call for step in reversed(self.steps) if isinstance(step, End))
            idle = (each for each in ended if each.ran and each.outcome == "no_effect")
            call = next((each for each in idle if each.id == found.call_id), None)
        if call and call.started:
            call.outcome, call.resolved = found.outcome, call.cause is not None
            call.message = found.message or call.message
            if call.resolved:
                self.steps.append(End(*self._place, call, call.outcome))

    # Calls

    def _see_own_call(self, record: Record, stored: records.Record | None) -> Call | None:
        call = self._see_call(record, "")
        if isinstance(stored, records.ToolStart) and call:
            call.amounts, call.has_stored_start = stored.amounts, True
        elif isinstance(stored, records.ToolResult) and call:
            call.message = stored.message
        elif isinstance(record.event, events.ToolExecutionEnd) and call and record.stored:
            call.message = getattr(record.entry, "message", call.message)
        elif isinstance(stored, records.Asked):
            self._see_stored(stored)
        return call

    def _see_update(self, update: events.ToolExecutionUpdate, record: Record) -> Call:
        """An update may tell of a sub-agent's call, or carry a nested agent's event."""
        about = self._find(update.id, update.name)
        prefix = ""
        while isinstance(event := record.event, events.ToolExecutionUpdate):
            if child := event.child:
                call = self._find(prefix + child.id, child.name, child.arguments)
                if child.result:
                    self._end_child(call, child.result)
                else:
                    self._start(call, child.arguments, child.approvals)
                return about if prefix else call
            if (inner := carried_by(record)) is None:
                return about
            prefix, record = f"{prefix}{event.id}/", inner
        if getattr(event, "name", None) != FINAL_RESULT:  # That concerns only its own agent.
            self._see_call(record, prefix)
        return about

    def _see_call(self, record: Record, prefix: str) -> Call | None:
        match event := record.event:
            case events.ToolExecutionStart():
                call = self._find(prefix + event.id, event.name, event.arguments)
                return self._start(call, event.arguments, event.approvals)
            case events.ToolExecutionEnd():
                call = self._find(prefix + event.id, event.name)
                ending = old_results.ending_told_by(event, may_lack_duration=record.foreign)
                stored = getattr(record.entry, "message", None)
                return self._end(call, event, *ending, record.pi, stored)
            case events.ToolApprovalRequest(call_id, name, arguments, rules, roles, since):
                call = self._find(prefix + call_id, name, arguments)
                says_why = rules or since or record.stored
                return self._wait(call, "approval", rules if says_why else None, roles)
            case events.ToolResultRequest(call_id, name, arguments, approvals):
                call = self._find(prefix + call_id, name, arguments)
                return self._wait(self._start(call, arguments, approvals), "result", (), ())
            case events.MessageStart(MessageEntry(message=ToolResultMessage() as result)):
                return self.calls.get(result.call_id)
            case events.MessageEnd(MessageEntry(message=ToolResultMessage() as result)):
                return self._see_result(result, prefix)
        return None

    def _find(self, call_id: str, name: str = "", arguments: dict[str, Any] | None = None) -> Call:
        if known := self.calls.get(call_id) or self.nested.get(call_id):
            return known
        around = self.calls.values() if "/" in call_id else ()
        parent = next((each for each in around if call_id.startswith(f"{each.id}/")), None)
        call = Call(call_id, name, self._place[1], arguments or {}, arguments or {}, parent=parent)
        (self.nested if parent else self.calls)[call_id] = call
        if parent:
            parent.children.append(call)
            call.identity = parent.identity and (parent.identity, call_id)
        return call

    def _wait(
        self, call: Call, needs: str, rules: tuple[str, ...] | None, roles: tuple[str, ...]
    ) -> Call:
        if call.cause and call.ran:
            return call
        if needs == "approval":
            call.asked_by, call.roles = rules, roles
        elif call.needs == "approval":
            call.decision = call.decision or Decision(call.id)
        call.waiting, call.needs = True, needs
        if call.parent:
            call.parent.waits_inside = True
        return call

    def _start(
        self, call: Call, arguments: dict[str, Any], approvals: tuple[Approval, ...]
    ) -> Call:
        """A call that starts again, after a pause or a crash, is still one call."""
        call.waiting = False
        if call.ran:
            return call
        call.arguments, call.approvals = arguments, approvals
        if approvals:
            call.decision = call.decision or Decision(call.id)
        was_edited = call.asked_by is None and arguments != call.proposed
        if call.edit is None and (was_edited or any(each.edited for each in approvals)):
            call.edit = arguments
        if call.cause is None:
            call.started, call.started_at, call.outcome = True, self._place[2], "unknown"
            self.steps.append(Start(*self._place, call))
        return call

    def _end_child(self, call: Call, message: ToolResultMessage) -> Call:
        outcome, cause = old_results.ending_of(message, call.started)
        told = message.text, message.is_error, None, None, outcome, cause, message.objections
        self._end(call, events.ToolExecutionEnd(call.id, call.name, *told), outcome, cause)
        call.message = message
        return call

    def _end(
        self,
        call: Call,
        end: events.ToolExecutionEnd,
        outcome: Outcome,
        cause: Cause,
        pi: bool = False,
        message: ToolResultMessage | None = None,
    ) -> Call:
        if call.cause:
            # A recovery repeats the ends of calls. One differs if the first could not be stored.
            if call.outcome == "took_effect" or call.resolved or outcome == call.outcome:
                return call
            if not call.ran:
                self._forget(call)
        if not call.started:
            self._start(call, call.arguments, call.approvals)
        for child in call.children:
            if child.started and not child.cause:
                self._cut_short(child)
        call.end, call.outcome, call.cause, call.waiting = end, outcome, cause, False
        call.ended_at = self._place[2]
        call.message = message or ToolResultMessage(
            call.id,
            call.name,
            (Text(end.text),),
            end.is_error,
            outcome=end.outcome,
            cause=end.cause,
        )
        call.duration_ms = _duration(call, end, pi)
        if cause == "denied" and (call.decision is None or call.decision.approved):
            call.decision = Decision(call.id, approved=False)
        elif call.decision is None and call.needs == "approval" and call.ran:
            call.decision = Decision(call.id)
        if outcome == "unknown":
            self._in_doubt[call.id] = call
        else:
            self._in_doubt.pop(call.id, None)
        self.steps.append(End(*self._place, call, outcome))
        return call

    def _cut_short(self, child: Call) -> None:
        end = events.ToolExecutionEnd(child.id, child.name, _CUT_SHORT, True)
        self._end(child, end, child.outcome, "interrupted")

    def _forget(self, call: Call) -> None:
        others = [step for step in self.steps if getattr(step, "call", None) is not call]
        self.steps = deque(others, self.steps.maxlen)
        call.started, call.cause = False, None


def _duration(call: Call, end: events.ToolExecutionEnd, pi: bool) -> float | None:
    if end.duration_ms is not None:
        ran_here = call.needs != "result"
        return end.duration_ms if ran_here and 0 <= end.duration_ms < LATEST * 1000 else None
    if pi and call.started_at and call.ended_at:
        return max(call.ended_at - call.started_at, 0) * 1000
    return None
