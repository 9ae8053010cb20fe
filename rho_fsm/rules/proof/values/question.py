"""One claim, with only the rules, facts and tools that bear on it."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from rho_fsm.rules.engine import Rulebook
from rho_fsm.rules.proof.call_space import compared
from rho_fsm.rules.proof.subject import Offered, Subject, judges, only_tightens
from rho_fsm.rules.proof.values.outer import classes_in
from rho_fsm.rules.rule import ANY, Fact, Rule


class Part(NamedTuple):
    """One of the values that make up a register's key."""

    source: Literal["argument", "tool", "arguments", "label", "session"]
    name: str = ""


class Question:
    """`watches` has the claim, the rules, and then their facts.

    Unless `several`, it is about one session, to which a shared rule is like any other.
    """

    def __init__(
        self,
        subject: Subject,
        rules: Sequence[Rule],
        claim: Rule,
        several: bool,
        also: Sequence[str] = (),
    ) -> None:
        self.subject, self.claim, self.several = subject, claim, several
        names = {*self._followed_by(claim, *claim.facts), *also}
        while True:
            self.rules = [r for r in rules if any(judges(r, name) for name in names)]
            # More calls of a tool that only makes a rule refuse more cannot break a claim.
            loose = [r for r in self.rules if r.otherwise == "ask" or not only_tightens(r)]
            facts = [fact for rule in self.rules for fact in rule.facts]
            wider = self._followed_by(*[r for r in loose if r.form != "only_if"], *facts)
            if wider <= names:
                break
            names |= wider
        self.watches = Rulebook([claim, *self.rules]).watches
        kinds: dict[Hashable, Offered] = {}
        for each in subject.tools:
            if each.name in names:
                kinds.setdefault(self._kind(each, each.name in also), each)
        self.tools = list(kinds.values())

    def parts(self, watch: Rule | Fact, tool: str) -> list[Part]:
        names = watch.compared(tool) if isinstance(watch, Fact) else compared(watch, tool) or ()
        is_whole = names == (ANY,)
        own = (
            [Part("tool"), Part("arguments")] if is_whole else [Part("argument", n) for n in names]
        )
        if self.several and isinstance(watch, Rule) and watch.scope == "shared":
            return own + [Part("label", name) for name in watch.labels]
        return own + [Part("session")] * self.several

    def keyed_by(self, tool: str) -> Iterator[tuple[int, list[Part]]]:
        """The watches whose registers a call of this tool reads or writes, with their keys."""
        rules = [self.claim, *self.rules]
        read = [fact for rule in rules if judges(rule, tool) for fact in rule.facts]
        for index, watch in enumerate(self.watches):
            if watch.column(tool) is not None or watch in read:
                yield index, self.parts(watch, tool)

    @cached_property
    def slots(self) -> list[list[int]]:
        """For each part of each watch's key, the number of the value that a proof follows there.

        Any choice is sound if the claim's own parts differ. It proves most if parts that are given
        the same argument follow the same value.
        """
        uses: dict[int, list[tuple[str, list[Part]]]] = {}
        for tool in self.tools:
            for index, parts in self.keyed_by(tool.name):
                uses.setdefault(index, []).append((tool.name, parts))
        known: dict[tuple[str, Part], int] = {}
        slots: list[list[int]] = [[] for _ in self.watches]
        count, left = 0, sorted(uses)
        while left:
            linked = (i for i in left if any((t, p) in known for t, some in uses[i] for p in some))
            left.remove(index := next(linked, left[0]))
            for place in range(len(uses[index][0][1])):
                named = [(tool, parts[place]) for tool, parts in uses[index]]
                given = (known[n] for n in named if n in known and known[n] not in slots[index])
                slots[index].append(slot := next(given, count))
                count += slot == count
                known = dict.fromkeys(named, slot) | known
        return slots

    @cached_property
    def classes(self) -> list[type]:
        """Those whose methods a function may reach through an argument or a result."""
        tools = [each.tool for each in self.tools]
        return classes_in([h for t in tools for h in (t.returns, *[f.hint for f in t.takes])])

    def _followed_by(self, *watches: Rule | Fact) -> set[str]:
        return {n for n in self.subject.by_name for each in watches if each.column(n) is not None}

    def _kind(self, offered: Offered, is_wanted: bool) -> Hashable:
        """Equal for tools that nothing here can tell apart."""
        tool, name = offered.tool, offered.name
        is_named = is_wanted or any(name in each.tools for each in self.watches)
        is_named |= any(name in dict(f.same) for f in self.watches if isinstance(f, Fact))
        is_named |= any((ANY,) in rule.same for rule in (self.claim, *self.rules))
        types = [(id(each.hint), id(each.default)) for each in tool.takes], id(tool.returns)
        checked = id(tool) if tool.values is None else repr((tool.spec.parameters, types))
        return name if is_named else None, checked, offered.always_asks
