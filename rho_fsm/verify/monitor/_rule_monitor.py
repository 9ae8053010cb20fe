"""Checks `rules-hold` from the calls that really started and how they ended.

It reads only the rules' tables. It keeps every call, and recomputes the states each time.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any

from attrs import evolve
from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core import branch
from rho_fsm.entries import CustomEntry, Entry, MessageEntry
from rho_fsm.formats import records
from rho_fsm.messages import ToolCall
from rho_fsm.outcomes import Outcome
from rho_fsm.rules import Rule
from rho_fsm.verify.monitor._violation import expect


class Started(Struct, frozen=True):
    """A call that has started. Its outcome counts as unknown until it has ended."""

    call: ToolCall
    outcome: Outcome = "unknown"
    running: bool = True
    approved: bool = False
    interrupted: bool = False  # An attempt at it was cut short, and may have taken effect.
    in_this_prompt: bool = True


class RuleMonitor(Struct):
    """Every field is immutable, so `copy.copy` forks it."""

    rules: Annotated[tuple[Rule, ...], NOT_IN_KEY]
    calls: tuple[Started, ...] = ()

    def adopt(self, log: Sequence[Entry]) -> None:
        """Replace the known calls with those in a stored session."""
        self.calls = tuple[Started, ...]()
        known: dict[str, ToolCall] = {}
        stated: dict[str, Outcome] = {}
        for entry in branch(log):
            if isinstance(entry, CustomEntry) and isinstance(entry.data, dict):
                call_id = entry.data.get("toolCallId", "")
                if call_id in known and entry.data.get("arguments") is not None:
                    known[call_id] = evolve(known[call_id], arguments=entry.data["arguments"])
                if call_id in known and entry.custom_type == records.ToolStart.kind:
                    self._add(Started(known[call_id], running=False, interrupted=True))
                elif entry.custom_type == records.Resolved.kind:
                    stated[call_id] = records.STORED_OUTCOMES[entry.data["outcome"]]
                elif (
                    entry.custom_type == records.ToolResult.kind
                    and not entry.data["message"]["isError"]
                ):
                    stated.setdefault(entry.data["message"]["toolCallId"], "took_effect")
            elif isinstance(entry, MessageEntry):
                message = entry.message
                if message.role == "user":
                    self.new_prompt()
                elif message.role == "assistant":
                    known |= {call.id: call for call in message.calls}
                elif message.outcome and message.call_id in known:
                    self._add(Started(known[message.call_id], running=False))
                    stated.setdefault(message.call_id, message.outcome)
                elif message.call_id in known and not message.is_error:
                    self._add(Started(known[message.call_id], running=False))
                    stated.setdefault(message.call_id, "took_effect")
        self.calls = tuple(replace(c, outcome=stated.get(c.call.id, "unknown")) for c in self.calls)

    def starts(self, call: ToolCall, approved: bool) -> None:
        """`call` has the arguments that its tool receives."""
        if any(each.call.id == call.id for each in self.calls):
            return self._change(call.id, running=True)  # A restarted call is still the same call.
        new = Started(call, approved=approved)
        running = [each for each in self.calls if each.running]
        for rule in self.rules:
            self._expect_allowed(rule, new, self.calls)
            for other in running:  # The new call may take effect first.
                self._expect_allowed(rule, other, [*(c for c in self.calls if c is not other), new])
        self._add(new)

    def ends(self, call_id: str, outcome: Outcome, conclusive: bool = False) -> None:
        """A failure after an interrupted attempt proves nothing, unless it is `conclusive`."""
        for each in self.calls:
            if each.call.id == call_id and (each.running or conclusive):
                in_doubt = each.interrupted and outcome == "no_effect" and not conclusive
                self._change(call_id, running=False, outcome="unknown" if in_doubt else outcome)

    def resolves(self, call: ToolCall, happened: bool) -> None:
        """Accept the host's verdict, even for a call whose start was stored but that never ran."""
        self._add(Started(call, running=False))
        self.ends(call.id, "took_effect" if happened else "no_effect", conclusive=True)

    def interrupts(self, call_ids: Collection[str] | None = None) -> None:
        """Mark these running calls as interrupted, or all of them by default."""
        for each in self.calls:
            if each.running and (call_ids is None or each.call.id in call_ids):
                self._change(each.call.id, running=False, interrupted=True)

    def new_prompt(self) -> None:
        self.calls = tuple(replace(each, in_this_prompt=False) for each in self.calls)

    def run_is_done(self) -> None:
        for rule in self.rules:
            keys = [_key(rule, each.call) for each in self._in_scope(rule, self.calls)]
            for key in [key for key in keys if key is not None] if rule.same else [[]]:
                may_end = (
                    _states(rule, key, self._in_scope(rule, self.calls)) <= rule.may_end_in
                    or not rule.states
                )
                expect(may_end, "rules-hold", f'"{rule.name}" to allow the run to be done')

    def _expect_allowed(self, rule: Rule, judged: Started, before: Sequence[Started]) -> None:
        column, key = _column(rule, judged.call.name), _key(rule, judged.call)
        if column is None or key is None or (judged.approved and rule.otherwise == "ask"):
            return
        states = _states(rule, key, self._in_scope(rule, before))
        allowed = all(rule.allows(state, column) for state in states)
        expect(allowed, "rules-hold", f'"{rule.name}" to allow the call to {judged.call.name}')

    def _in_scope(self, rule: Rule, calls: Sequence[Started]) -> list[Started]:
        kept = (each for each in calls if each.in_this_prompt or rule.scope == "session")
        return [each for each in kept if each.outcome != "no_effect"]

    def _add(self, new: Started) -> None:
        is_new = all(each.call.id != new.call.id for each in self.calls)
        if is_new and any(_column(rule, new.call.name) is not None for rule in self.rules):
            self.calls += (new,)

    def _change(self, call_id: str, **changes: Any) -> None:
        self.calls = tuple(replace(c, **changes) if c.call.id == call_id else c for c in self.calls)


def _column(rule: Rule, tool: str) -> int | None:
    columns = {name: column for column, name in enumerate(rule.tools)}
    return columns.get(tool, None if tool == "final_result" else columns.get("*"))


def _key(rule: Rule, call: ToolCall) -> list[Any] | None:
    if (column := _column(rule, call.name)) is None:
        return None
    names = rule.same[column] if rule.same else ()
    if names == ("*",):
        return [call.name, call.arguments]
    lacks_one = rule.tools[column] == "*" and not set(names) <= set(call.arguments)
    return None if lacks_one else [call.arguments.get(name) for name in names]


def _states(rule: Rule, key: list[Any], calls: Iterable[Started]) -> set[int]:
    states = {0}
    for each in calls:
        column = _column(rule, each.call.name)
        if column is not None and _key(rule, each.call) == key:
            moved = {rule.after(state, column) for state in states}
            states = moved if each.outcome == "took_effect" else states | moved
    return states
