"""The current states of the rules' machines, computed from the log's calls and their outcomes."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from rho_fsm.base.hash_trie import HashTrie
from rho_fsm.base.replace import replace
from rho_fsm.core._records import CallOutcome
from rho_fsm.core._rule import Rule
from rho_fsm.messages import ToolCall


class PastCall(Struct, frozen=True):
    column: int
    unresolved: ToolCall | None = None  # The call, for as long as its outcome is unknown.


class Standing(Struct, frozen=True):
    """The states that one machine may be in.

    There are several only after a call of unknown outcome. The calls since then are kept, with
    the state before them, so that the states can be worked out again once the outcome is known.
    """

    states: tuple[int, ...] = (0,)
    origin: int = 0
    since: tuple[PastCall, ...] = ()
    maybe_unused: bool = False  # No call with this machine's key is known to have taken effect.

    def after(self, rule: Rule, call: PastCall) -> "Standing":
        moved = [rule.after(state, call.column) for state in self.states]
        if tuple(moved) == self.states:
            return self
        states = tuple(sorted({*moved, *(self.states if call.unresolved else ())}))
        if len(states) == 1:
            return Standing(states)
        return Standing(states, self.origin if self.since else self.states[0], (*self.since, call))

    def resolved(self, rule: Rule, call_id: str, happened: bool) -> "Standing":
        standing = Standing((self.origin,)) if self.since else self
        for past in self.since:
            if past.unresolved is None or past.unresolved.id != call_id:
                standing = standing.after(rule, past)
            elif happened:
                standing = standing.after(rule, PastCall(past.column))
        return standing

    def allows(self, rule: Rule, column: int) -> bool:
        return all(rule.allows(state, column) for state in self.states)

    def may_end(self, rule: Rule) -> bool:
        return rule.may_end_in.issuperset(self.states)


class Standings(HashTrie[Standing]):
    """One rule's machines, by key."""

    __slots__ = ()


_AT_START = Standing()


class Machines(Struct, frozen=True):
    """One rule's machines. Those that no call has moved are left out."""

    moved: Standings = Standings()
    # The machines that do not allow the run to end, or whose state depends on an unknown outcome.
    # They are listed separately so that a turn need not scan every machine.
    unsettled: Standings = Standings()

    def changed(self, rule: Rule, key: str, standing: Standing) -> "Machines":
        settled = not standing.since and standing.may_end(rule)
        unsettled = self.unsettled.changed(key, None if settled else standing)
        return Machines(self.moved.changed(key, standing), unsettled)

    def without(self, key: str) -> "Machines":
        return Machines(self.moved.changed(key, None), self.unsettled.changed(key, None))


_UNUSED = Machines()


class RuleMemory(Struct, frozen=True):
    """The machines of all rules. Pass each method the same rules that built the memory."""

    machines: tuple[Machines, ...] = ()  # One for each rule, or none before the first call.

    def of(self, index: int) -> Machines:
        return self.machines[index] if self.machines else _UNUSED

    def standing(self, index: int, key: str) -> Standing:
        return self.of(index).moved.get(key, _AT_START)

    def after(self, rules: Sequence[Rule], call: ToolCall, outcome: CallOutcome) -> "RuleMemory":
        """The memory after `call`, which must carry the arguments as its tool received them."""
        if outcome == "not_happened":
            return self
        machines = list(self.machines or [_UNUSED] * len(rules))
        for index, column, key in machines_of(rules, call):
            old = self.standing(index, key)
            new = old.after(rules[index], PastCall(column, call if outcome == "unknown" else None))
            maybe_unused = outcome == "unknown" and (old is _AT_START or old.maybe_unused)
            if new.since and new.maybe_unused != maybe_unused:
                new = replace(new, maybe_unused=maybe_unused)
            if new is not old or (rules[index].same and not old.may_end(rules[index])):
                machines[index] = machines[index].changed(rules[index], key, new)
        return RuleMemory(tuple(machines))

    def resolved(self, rules: Sequence[Rule], call_id: str, happened: bool) -> "RuleMemory":
        machines = list(self.machines)
        for index, each in enumerate(self.machines):
            for key, old in each.unsettled.items():
                if all(not c.unresolved or c.unresolved.id != call_id for c in old.since):
                    continue
                new = old.resolved(rules[index], call_id, happened)
                if old.maybe_unused and not happened:
                    # No call with this key took effect, so the machine requires no further calls.
                    if not new.since:
                        machines[index] = machines[index].without(key)
                        continue
                    new = replace(new, maybe_unused=True)
                machines[index] = machines[index].changed(rules[index], key, new)
        return RuleMemory(tuple(machines))

    def at_new_prompt(self, rules: Sequence[Rule]) -> "RuleMemory":
        pairs = zip(rules, self.machines, strict=False)
        return RuleMemory(tuple([_UNUSED if rule.scope == "prompt" else m for rule, m in pairs]))

    def unresolved(self) -> list[ToolCall]:
        """The calls whose outcomes, if they were known, could change where a machine stands."""
        calls = {
            past.unresolved.id: past.unresolved
            for machines in self.machines
            for _, standing in sorted(machines.unsettled.items())
            for past in standing.since
            if past.unresolved
        }
        return list(calls.values())

    def debts(self, rules: Sequence[Rule]) -> Iterator[tuple[Rule, str, Standing]]:
        """The machines that do not allow the run to be done, each with its rule and key."""
        for index, rule in enumerate(rules):
            if len(rule.may_end_in) < len(rule.states):
                only = {"": self.standing(index, "")}
                for key, standing in sorted(
                    (self.of(index).unsettled if rule.same else only).items()
                ):
                    if not standing.may_end(rule):
                        yield rule, key, standing


def machines_of(rules: Sequence[Rule], call: ToolCall) -> tuple[tuple[int, int, str], ...]:
    """The machines that judge a call: the rule's index, the tool's column and the key of each."""
    found = []
    for index, rule in enumerate(rules):
        column = rule.column(call.name)
        if column is not None and (key := rule.key(call.name, call.arguments)) is not None:
            found.append((index, column, key))
    return tuple(found)
