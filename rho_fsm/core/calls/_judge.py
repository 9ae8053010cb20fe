"""The rules' verdict on a call in a batch.

The verdicts are those of running the batch one call at a time, in call order. A call is judged
before the earlier ones have ended only if it commutes with each of them: in whichever order the
two run, and whatever their outcomes, both get the same verdicts and the machine ends in the same
state. Otherwise it waits.
"""

from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from rho_fsm.core import _rule_texts
from rho_fsm.core._draft import Draft
from rho_fsm.core._rule import Rule
from rho_fsm.core._rule_memory import RuleMemory
from rho_fsm.core.calls._call_state import Call


class Verdict(NamedTuple):
    kind: Literal["allow", "wait", "ask", "refuse"]
    rule: str | None = None
    text: str = ""  # For the model, if it is refused.


_ALLOW, _WAIT = Verdict("allow"), Verdict("wait")


class Judge:
    """Judges calls during one pass over a batch, in call order.

    The caller reports each call that it leaves unfinished with `note_unfinished`.
    """

    def __init__(self, draft: Draft) -> None:
        self._rules = draft.setup.rules
        self._requests = draft.outline.open.requests if draft.outline.open else ()
        calls = draft.turn.calls
        begun = [calls[index] for index in sorted(calls.begun)]
        self._memory = memory_in_batch(
            draft, [*begun, *(calls[at] for at in sorted(calls.unrecorded))]
        )
        # For each machine, how many unfinished calls there are in each column of its table.
        self._unfinished: dict[tuple[int, str], Counter[int]] = defaultdict(Counter)
        self._counted: set[str] = set()
        for call in begun:
            if call.status != "new":
                self.note_unfinished(call)

    def note_unfinished(self, call: Call) -> None:
        if call.call.id not in self._counted:
            self._counted.add(call.call.id)
            for index, column, key in call.machines:
                self._unfinished[index, key][column] += 1

    def verdict(self, call: Call) -> Verdict:
        # The call was allowed when it first started, and continuing it is not a new call.
        if call.started_before:
            return _ALLOW
        verdict = _ALLOW
        for index, column, key in call.machines:
            rule, standing = self._rules[index], self._memory.standing(index, key)
            others = self._unfinished.get((index, key))
            if others and not _commutes(rule, standing.states, column, others):
                return _WAIT
            if standing.allows(rule, column):
                continue
            if rule.otherwise == "refuse" or self._approved_without_rule(call):
                text = _rule_texts.refusal(rule, key, standing, call.call.name)
                return Verdict("refuse", rule.name, text)
            verdict = Verdict("ask", verdict.rule or rule.name)
        return verdict

    def _approved_without_rule(self, call: Call) -> bool:
        """Whether the call was approved in answer to a request that named no rule.

        Such an approval does not override a rule, because the person did not know about the rule.
        """
        asked = (each for each in self._requests if each.id == call.call.id)
        return call.decision is not None and any(each.rule is None for each in asked)


def memory_in_batch(draft: Draft, calls: list[Call]) -> RuleMemory:
    """The stored rule memory, updated with calls that ended in this step or were interrupted."""
    memory = draft.outline.memory
    for call in calls:
        interrupted = call.status == "new" and call.started_before
        if not call.recorded and (call.status == "done" or interrupted):
            memory = memory.after(draft.setup.rules, call.as_received, call.outcome or "unknown")
    return memory


def hidden_tools(draft: Draft) -> tuple[str, ...]:
    """The tools that are not offered in this turn, because a hiding rule would refuse them."""
    hiding = [
        (rule, draft.outline.memory.standing(index, ""))
        for index, rule in enumerate(draft.setup.rules)
        if rule.hide
    ]
    if not hiding:
        return ()
    return tuple(
        tool.name
        for tool in draft.setup.toolset.tools
        if any(
            (column := rule.column(tool.name)) is not None and not standing.allows(rule, column)
            for rule, standing in hiding
        )
    )


def _commutes(rule: Rule, states: tuple[int, ...], column: int, others: Counter[int]) -> bool:
    """Whether the call in `column` commutes with each of the unfinished calls in `others`.

    Each pair is checked in every state that the remaining unfinished calls could lead to.
    """
    for other in others:
        rest = [each for each in others if others[each] > (each == other)]
        seen, frontier = set(states), set(states)
        for _ in range(others.total()):
            if not all(_swap_changes_nothing(rule, state, column, other) for state in frontier):
                return False
            frontier = {rule.after(state, each) for state in frontier for each in rest} - seen
            if not frontier:
                break
            seen |= frontier
    return True


def _swap_changes_nothing(rule: Rule, state: int, one: int, other: int) -> bool:
    after_one, after_other = rule.after(state, one), rule.after(state, other)
    return (
        rule.allows(state, one) == rule.allows(after_other, one)
        and rule.allows(state, other) == rule.allows(after_one, other)
        and rule.after(after_one, other) == rule.after(after_other, one)
    )
