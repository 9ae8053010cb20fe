"""All the sequences of calls that a set of rules allows, as two state graphs.

Calls are taken one at a time, and each takes effect or fails. This misses no case: the calls of a
batch are judged in order, and after an unknown outcome a call must be allowed either way.

`Exact` tracks every value that the model has used, so each of its paths is real, but it may be
infinite. `Abstract` tracks only as many values as one call can have. For all other values it keeps
the set of states that any of them has reached, and assumes that a value in each of those states is
always available. So it is finite, and contains every real path and perhaps more.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from rho_fsm.rules.proof.call_space import (
    NONE,
    OTHER,
    Action,
    Call,
    Key,
    Touch,
    calls_of,
    values_needed,
)
from rho_fsm.rules.proof.subject import covers
from rho_fsm.rules.rule import Rule

# The state of each tracked machine, by rule and key. An absent machine is in its initial state.
Followed: TypeAlias = frozenset[tuple[tuple[int, Key], int]]
# The states of one untracked value, in each rule of a group that shares its key.
Local: TypeAlias = tuple[int, ...]


class Node(NamedTuple):
    followed: Followed = frozenset()
    others: frozenset[tuple[int, Local]] = frozenset()  # By group.


class Edge(NamedTuple):
    call: Call | None  # None is a new message from the user.
    target: Node
    breaks_claim: bool = False


class Exact:
    """The exact graph. If `has_claim` is true, the last of `rules` is checked but not enforced."""

    def __init__(
        self, rules: Sequence[Rule], actions: Sequence[Action], has_claim: bool = False
    ) -> None:
        self.rules, self.actions = rules, actions
        self.claim = len(rules) - 1 if has_claim else None
        self.needed = values_needed(actions)
        self.resets = any(rule.scope == "prompt" for rule in rules)

    def edges(self, node: Node, prompts: bool = True) -> Iterator[Edge]:
        states = dict(node.followed)
        for call in calls_of(self.actions, self.numbers(node)):
            yield from self.edges_of(node, states, call)
        if prompts and self.resets:
            yield Edge(None, self.after_prompt(node))

    def numbers(self, node: Node) -> dict[int, list[int]]:
        """The values in use, and enough new ones for one call."""
        used = _values_in(node, self.needed)
        return {
            family: numbers + list(itertools.islice(_unused(numbers), self.needed[family]))
            for family, numbers in used.items()
        }

    def edges_of(
        self, node: Node, states: dict[tuple[int, Key], int], call: Call
    ) -> Iterator[Edge]:
        if edge := self.follow(node, states, call, call.action.touches):
            yield edge

    def follow(
        self, node: Node, states: dict[tuple[int, Key], int], call: Call, touches: Sequence[Touch]
    ) -> Edge | None:
        """The call's effect on the machines of `touches`, or None if one of them refuses it."""
        asking: list[Rule] = []
        breaks, changes = False, dict[tuple[int, Key], int]()
        for touch in touches:
            if call.reaches_every_key(touch):
                changes |= {each: 0 for each in states if each[0] == touch.rule and touch.moves}
                continue
            rule, machine = self.rules[touch.rule], (touch.rule, call.key(touch))
            state = states.get(machine, 0)
            target = rule.after(state, touch.column)
            is_new_debt = machine not in states and not rule.may_end(state)
            if touch.moves and (target != state or is_new_debt):
                changes[machine] = target
            if rule.allows(state, touch.column):
                continue
            if touch.rule == self.claim:
                breaks = True
            elif rule.otherwise == "ask":
                asking.append(rule)
            else:
                return None
        if breaks:
            excuses = [covers(self.rules[-1], each.role, each.expires) for each in asking]
            breaks = not any([*excuses, call.action.tool.always_asks and covers(self.rules[-1])])
        if changes:
            kept = (each for each in (states | changes).items() if self._is_worth_keeping(*each))
            node = node._replace(followed=frozenset(kept))
        return Edge(call, node, breaks)

    def after_prompt(self, node: Node) -> Node:
        kept = (each for each in node.followed if self.rules[each[0][0]].scope != "prompt")
        return node._replace(followed=frozenset(kept))

    def owing(self, node: Node) -> set[tuple[int, int]]:
        """The rules that do not allow a run to be done, each with its state."""
        states = {(index, ()): 0 for index, rule in enumerate(self.rules) if not rule.same}
        machines = (states | dict(node.followed)).items()
        return {(index, at) for (index, _), at in machines if not self.rules[index].may_end(at)}

    def identity(self, node: Node) -> Hashable:
        """The same for most nodes that differ only in which number a value was given."""
        roles: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for (index, key), state in node.followed:
            for place, value in enumerate(key):
                if not isinstance(value, str) and value[1] != NONE:
                    roles.setdefault(value, []).append((index, place, state))
        order = sorted(roles, key=lambda value: (value[0], sorted(roles[value])))
        names: dict[object, object] = {value: (value[0], at) for at, value in enumerate(order)}
        return frozenset(
            (index, tuple([names.get(value, value) for value in key]), state)
            for (index, key), state in node.followed
        )

    def _is_worth_keeping(self, machine: tuple[int, Key], state: int) -> bool:
        rule = self.rules[machine[0]]
        return state != 0 or (bool(rule.same) and not rule.may_end(0))


class Abstract(Exact):
    """The finite graph. It tracks the values in `start`, or else as many as one call can have."""

    def __init__(
        self,
        rules: Sequence[Rule],
        actions: Sequence[Action],
        has_claim: bool = False,
        start: Node | None = None,
    ) -> None:
        super().__init__(rules, actions, has_claim)
        first = {family: list(range(count)) for family, count in self.needed.items()}
        followed = first if start is None else _values_in(start, self.needed)
        self._numbers = {family: [*numbers, OTHER] for family, numbers in followed.items()}
        self._groups = _groups(rules, actions)

    def numbers(self, node: Node) -> dict[int, list[int]]:
        return self._numbers

    def identity(self, node: Node) -> Hashable:
        return node

    def edges(self, node: Node, prompts: bool = True) -> Iterator[Edge]:
        """The edges from `node`, or one edge that adds states of untracked values.

        Having more such states only allows more calls. So any that can be reached without changing
        the tracked values are added first.
        """
        edges = list(super().edges(node, prompts))
        free = [e.target.others for e in edges if e.call and e.target.followed == node.followed]
        others = node.others.union(*free)
        return iter(edges if others == node.others else [Edge(None, node._replace(others=others))])

    def edges_of(
        self, node: Node, states: dict[tuple[int, Key], int], call: Call
    ) -> Iterator[Edge]:
        followed: list[Touch] = []
        by_group: dict[int, list[Touch]] = {}
        others = set(node.others)
        for touch in call.action.touches:
            if call.reaches_every_key(touch):
                followed.append(touch)
                at = touch.rule
                others |= {(g, (*local[:at], 0, *local[at + 1 :])) for g, local in others}
            elif all(call.numbers[at] != OTHER for at in touch.arguments):
                followed.append(touch)
            elif touch.rule != self.claim:
                by_group.setdefault(self._groups[touch.rule], []).append(touch)
        if (edge := self.follow(node, states, call, followed)) is None:
            return
        for group, touches in by_group.items():
            known = [(0,) * len(self.rules), *(local for g, local in others if g == group)]
            reached = [after for local in known if (after := self._local_after(local, touches))]
            if not reached:
                return
            others.update((group, local) for local in reached)
        # If some call breaks the claim, then so does a call that uses only tracked values.
        breaks = edge.breaks_claim and OTHER not in call.numbers
        yield Edge(call, edge.target._replace(others=frozenset(others)), breaks)

    def after_prompt(self, node: Node) -> Node:
        kept = [rule.scope != "prompt" for rule in self.rules]
        others = (
            (g, tuple(at * keep for at, keep in zip(local, kept, strict=True)))
            for g, local in node.others
        )
        return super().after_prompt(node)._replace(others=frozenset(others))

    def _local_after(self, local: Local, touches: Sequence[Touch]) -> Local | None:
        states = list(local)
        for touch in touches:
            rule = self.rules[touch.rule]
            if rule.otherwise == "refuse" and not rule.allows(local[touch.rule], touch.column):
                return None
            if touch.moves:
                states[touch.rule] = rule.after(local[touch.rule], touch.column)
        return tuple(states)


def _groups(rules: Sequence[Rule], actions: Sequence[Action]) -> list[int]:
    """Group the rules that use the same key for every tool that they share.

    Returns, for each rule, the index of the first rule in its group.
    """
    keys: list[dict[int, Touch]] = [{} for _ in rules]
    for number, action in enumerate(actions):
        for touch in action.touches:
            keys[touch.rule][number] = touch._replace(rule=0, column=0, moves=True, undoes=False)
    groups: list[int] = []
    merged: dict[int, dict[int, Touch]] = {}
    for index, own in enumerate(keys):
        shared = ((g, own.keys() & theirs.keys(), theirs) for g, theirs in merged.items())
        fits = (
            g for g, tools, theirs in shared if tools and all(own[t] == theirs[t] for t in tools)
        )
        groups.append(next(fits, index))
        merged.setdefault(groups[-1], {}).update(own)
    return groups


def _values_in(node: Node, families: dict[int, int]) -> dict[int, list[int]]:
    values = {value for (_, key), _ in node.followed for value in key if not isinstance(value, str)}
    return {
        family: sorted(n for f, n in values if f == family and n != NONE) for family in families
    }


def _unused(numbers: list[int]) -> Iterator[int]:
    return (number for number in itertools.count() if number not in numbers)
