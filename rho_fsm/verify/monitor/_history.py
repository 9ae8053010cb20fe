"""The calls that a session's log says have started, in that order, and how each one ended.

`outcomes-true` holds the log to what really happened, so the other checks can rely on this.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from attrs import evolve
from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.formats import old_results, records
from rho_fsm.messages import ToolCall, ToolResultMessage
from rho_fsm.outcomes import STARTED, Outcome
from rho_fsm.rules.rule import Fact, Rule

Arguments: TypeAlias = dict[str, Any]
# Gives the arguments that a tool receives for a call, where an older log does not have them.
Receive: TypeAlias = Callable[[ToolCall], Arguments]


class Past(Struct, frozen=True):
    """A call that has started. Until it has ended, its outcome is unknown."""

    id: str
    name: str
    arguments: Arguments  # As its tool received them.
    amounts: dict[str, int | str] = {}
    outcome: Outcome = "unknown"
    ended: int | None = None
    ran: bool = True  # False if its start was stored, and its tool was never called.
    result: str | None = None
    # The rest is kept only while its batch is open.
    stated: Outcome | None = None  # What its stored result says, whatever was found out later.
    restarted: bool = False
    read_only: bool = False
    lasting: bool = False  # No sub-agent's call can wait for its end.


def as_written(call: ToolCall) -> Arguments:
    return call.arguments


class History(Struct, frozen=True):
    watches: Annotated[tuple[Rule | Fact, ...], NOT_IN_KEY] = ()  # They never change.
    earlier: tuple[Past, ...] = ()  # Only those that some rule or fact follows.
    current: tuple[Past, ...] = ()  # Those of the last reply, and of its sub-agents.
    batch: dict[str, ToolCall] = {}  # The last reply's calls that have no result message.
    before_prompt: int = 0  # How many of `earlier` came before the user's last message.
    said: tuple[str, ...] = ()

    @classmethod
    def under(cls, rules: tuple[Rule, ...]) -> "History":
        facts = [fact for rule in rules for fact in rule.facts]
        return cls((*rules, *facts))

    @property
    def calls(self) -> tuple[Past, ...]:
        return self.earlier + self.current

    def find(self, call_id: str) -> Past | None:
        """The call of the open batch with this id, if it has started."""
        return next((each for each in self.current if each.id == call_id), None)

    def changed(self, call_id: str, **changes: Any) -> "History":
        current = [replace(c, **changes) if c.id == call_id else c for c in self.current]
        return replace(self, current=tuple(current))

    def orphaned(self) -> "History":
        """The process that ran the unfinished calls is gone."""
        current = [replace(c, lasting=True) if c.ended is None else c for c in self.current]
        return replace(self, current=tuple(current))

    def after(
        self, entry: Entry, record: records.Record | None, receive: Receive = as_written
    ) -> "History":
        at = entry.timestamp
        match entry.message if isinstance(entry, MessageEntry) else record:
            case None:
                return self
            case records.Decided(call_id, True, dict(edit)) if call_id in self.batch:
                edited = evolve(self.batch[call_id], arguments=edit)
                return replace(self, batch=self.batch | {call_id: edited})
            case records.ToolStart(call_id) if self.find(call_id):
                return self.changed(call_id, restarted=True)
            case records.ToolStart(call_id, arguments, amounts) if call_id in self.batch:
                call = self.batch[call_id]
                arguments = receive(call) if arguments is None else arguments
                return self._with(Past(call_id, call.name, arguments, amounts))
            case records.ChildStart(call_id, name, arguments) as start:
                past = Past(call_id, name, arguments, start.amounts)
                return self._with(replace(past, read_only=start.read_only, lasting=start.lasting))
            case records.ToolResult(message) | records.ChildEnd(message):
                return self._answered(message, at, receive)
            case records.Resolved() as resolved:
                return self._resolved(resolved, at)
            case ToolResultMessage(call_id) as message if call_id in self.batch:
                rest = {key: call for key, call in self.batch.items() if key != call_id}
                history = replace(self._answered(message, at, receive), batch=rest)
                return history if rest else history._closed(at)
        return self._after_message(entry) if isinstance(entry, MessageEntry) else self

    def _after_message(self, entry: MessageEntry) -> "History":
        message = entry.message
        if message.role == "toolResult" or (message.role == "assistant" and message.failed):
            return self
        history = self._closed(entry.timestamp)
        if message.role == "assistant":
            hosted = [
                Past(c.id, c.name, c.arguments, {}, c.outcome, entry.timestamp, result=c.result)
                for c in message.hosted_calls
            ]
            history = (
                replace(history, current=tuple(hosted))._closed(entry.timestamp)
                if hosted
                else history
            )
            calls = {call.id: call for call in message.calls}
            return replace(history, batch=calls) if calls else history
        if any(isinstance(each, Rule) and each.scope == "prompt" for each in self.watches):
            history = replace(history, before_prompt=len(history.earlier))
        if any(isinstance(each, Fact) and each.kind == "said" for each in self.watches):
            history = replace(history, said=(*history.said, message.text))
        return history

    def _with(self, call: Past) -> "History":
        return replace(self, current=(*self.current, call))

    def _answered(self, message: ToolResultMessage, at: int, receive: Receive) -> "History":
        call_id, past = message.call_id, self.find(message.call_id)
        if past and past.stated:
            return self
        noted = past.outcome if past and past.ended is not None else None
        outcome, cause = old_results.ending_of(message, past is not None, noted)
        if noted:
            return self.changed(call_id, stated=outcome)
        history = self
        if past is None:
            if outcome == "no_effect" or call_id not in self.batch:
                return self
            call = self.batch[call_id]  # Another program stores no start.
            history = self._with(Past(call_id, call.name, receive(call)))
        ran, result = cause in STARTED, message.result if self.watches else None
        return history.changed(
            call_id, outcome=outcome, stated=outcome, ended=at, ran=ran, result=result
        )

    def _resolved(self, resolved: records.Resolved, at: int) -> "History":
        def known(call: Past) -> Past:
            if call.id != resolved.call_id or call.outcome != "unknown":
                return call
            result = resolved.message.result if resolved.message else None
            ended = at if call.ended is None else call.ended
            return replace(call, outcome=resolved.outcome, ended=ended, result=result)

        earlier, current = tuple(map(known, self.earlier)), tuple(map(known, self.current))
        return replace(self, earlier=earlier, current=current)

    def _closed(self, at: int) -> "History":
        if not (self.current or self.batch):
            return self
        kept = [
            Past(c.id, c.name, c.arguments, c.amounts, c.outcome, ended, c.ran, c.result)
            for c in self.current
            for ended in [at if c.ended is None else c.ended]
            if any(_may_matter(watch, c) for watch in self.watches)
        ]
        return replace(self, earlier=(*self.earlier, *kept), current=(), batch={})


def column_of(watch: Rule | Fact, tool: str) -> int | None:
    columns = {name: column for column, name in enumerate(watch.tools)}
    return columns.get(tool, None if tool == "final_result" else columns.get("*"))


def _may_matter(watch: Rule | Fact, call: Past) -> bool:
    if (column := column_of(watch, call.name)) is None:
        return False
    failure_counts = isinstance(watch, Fact) or column in watch.reading
    return call.outcome != "no_effect" or (call.ran and failure_counts)
