"""Computes each rule's states over a recorded session, with the evaluator that enforces rules."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from rho_fsm import events
from rho_fsm.core import OpenCalls
from rho_fsm.entries import CustomEntry, MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.formats import records
from rho_fsm.messages import AssistantMessage, Text, ToolCall, ToolResultMessage, UserMessage
from rho_fsm.outcomes import Outcome
from rho_fsm.recordings.calls import Batch, Call
from rho_fsm.recordings.outcomes import outcome_told_by
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import excerpt
from rho_fsm.rules import Rule
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.views import state_of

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
        self._rules, self._memory, self._batch = rules, Memory(), Batch()
        self._book = Rulebook(rules)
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
                self._memory = self._book.prompted(self._memory, "")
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
        call_id, stored = str(entry.data.get("toolCallId")), records.record_in(entry)
        if stored and call_id in self._open:
            self._open[call_id] = self._open[call_id].with_record(stored)
        elif isinstance(stored, records.Resolved):
            self._memory = self._book.ended(self._memory, call_id, Ending(stored.outcome))
            if call := self._unknown.pop(call_id, None):
                self._mention(call)

    def _see_call(self, call: Call, ends: bool) -> None:
        open = self._open.get(call.id)
        arguments = open.received.get(call.id, call.arguments) if open else call.arguments
        received = ToolCall(call.id, call.name, arguments)
        if ends and call.end:
            outcome = _outcome(call.end, self._open.pop(call.id, None))
            memory = self._book.started(self._memory, Attempt(call.id, call.name, arguments))
            self._memory = self._book.ended(memory, call.id, Ending(outcome))
            if outcome == "unknown":
                self._unknown[call.id] = received
        self._mention(received)

    def _mention(self, call: ToolCall) -> None:
        for at, _, key, values in self._book.touches(Attempt(call.id, call.name, call.arguments)):
            if at < len(self._rules) and key is not None:
                state = state_of(self._rules[at], self._book.register(self._memory, at, key), 0)
                shown = excerpt(json.dumps(values, ensure_ascii=False)[1:-1], 60)
                self.mentions.append(
                    Mention(self._row, at, key, shown, " or ".join(state.states), state.may_end)
                )


def _outcome(end: events.ToolExecutionEnd, stored: OpenCalls | None) -> Outcome:
    if stored and not end.outcome:
        return stored.ending_of(
            ToolResultMessage(end.id, end.name, (Text(end.text),), end.is_error)
        )[0]
    return outcome_told_by(end)
