"""Computes each rule's states over a recorded session, with the evaluator that enforces rules."""

from collections.abc import Sequence
from typing import NamedTuple

from rho_fsm import events
from rho_fsm.core import CallOutcome, OpenCalls, Rule, RuleMemory
from rho_fsm.entries import OUTCOME, CustomEntry, MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.messages import AssistantMessage, Text, ToolCall, ToolResultMessage, UserMessage
from rho_fsm.recordings.calls import Batch, Call
from rho_fsm.recordings.outcomes import outcome_told_by
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import excerpt

TRACE_LIMITS = (
    "For the rules, a trace cannot tell a tool's exception from an error result, and lacks the "
    "defaults of arguments. A session has both."
)


class Mention(NamedTuple):
    """A row at which one machine of a rule was consulted or moved."""

    row: int
    rule: int
    key: str | None  # None means that all the rule's machines are reset.
    values: str = ""  # The key, formatted for display.
    state: str = ""
    may_end: bool = True


class RuleFollower:
    """Follows the rules' machines through one session.

    A call is in `_open` until it ends, while the core's `OpenCalls` gathers its entries. Its end
    moves the machines. If its outcome is unknown, it stays in `_unknown` until the host records
    one.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.mentions: list[Mention] = []
        self._rules, self._memory, self._batch = rules, RuleMemory(), Batch()
        self._open: dict[str, OpenCalls] = {}
        self._unknown: dict[str, ToolCall] = {}
        self._row = -1

    def see(self, record: Record) -> None:
        self._row += 1
        call, entry = self._batch.see(record), record.entry
        if isinstance(entry, CustomEntry) and isinstance(entry.data, dict):
            self._see_entry(entry)
        match event := record.event:
            case events.MessageEnd(MessageEntry(message=UserMessage())):
                self._memory = self._memory.at_new_prompt(self._rules)
                afresh = (at for at, rule in enumerate(self._rules) if rule.scope == "prompt")
                self.mentions += [Mention(self._row, at, None) for at in afresh]
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply) as made):
                calls = reply.calls if record.stored else ()
                self._open = {each.id: OpenCalls(made, (each,)) for each in calls}
            case events.ToolExecutionUpdate() | events.MessageStart() | events.MessageEnd():
                pass
            case _ if call and call.parent is None:
                try:
                    self._see_call(call, ends=event is not None and event is call.end)
                except RecursionError:
                    raise FormatError(
                        f"line {record.line}: its JSON is nested too deeply"
                    ) from None

    def _see_entry(self, entry: CustomEntry) -> None:
        call_id, found_out = str(entry.data.get("toolCallId")), entry.data.get("outcome")
        if call_id in self._open:
            self._open[call_id] = self._open[call_id].with_record(entry.custom_type, entry.data)
        elif entry.custom_type == OUTCOME and found_out in ("happened", "not_happened"):
            self._memory = self._memory.resolved(self._rules, call_id, found_out == "happened")
            if call := self._unknown.pop(call_id, None):
                self._mention(call)

    def _see_call(self, call: Call, ends: bool) -> None:
        open = self._open.get(call.id)
        arguments = open.received.get(call.id, call.arguments) if open else call.arguments
        received = ToolCall(call.id, call.name, arguments)
        if ends and call.end:
            outcome = _outcome(call.end, self._open.pop(call.id, None))
            self._memory = self._memory.after(self._rules, received, outcome)
            if outcome == "unknown":
                self._unknown[call.id] = received
        self._mention(received)

    def _mention(self, call: ToolCall) -> None:
        for at, rule in enumerate(self._rules):
            if (key := rule.key(call.name, call.arguments)) is not None:
                standing = self._memory.standing(at, key)
                state = " or ".join(rule.states[each] for each in standing.states)
                values = excerpt(key[1:-1], 60)
                self.mentions.append(
                    Mention(self._row, at, key, values, state, standing.may_end(rule))
                )


def _outcome(end: events.ToolExecutionEnd, stored: OpenCalls | None) -> CallOutcome:
    if stored:
        return stored.outcome_of(
            ToolResultMessage(end.id, end.name, (Text(end.text),), end.is_error)
        )
    return outcome_told_by(end)
