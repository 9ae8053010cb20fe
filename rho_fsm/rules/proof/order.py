"""The prover of order, for any number of calls and values, in one session.

Each question gets two searches, which take turns. One looks for a shortest real example in the
exact graph. The other goes through the whole abstract graph: if that has no example, no real one
exists. If neither ends within the limit, the question is left undecided.

Rules about values are left out of both graphs. That only adds sequences, so what is shown to be
impossible is impossible, and an example counts only once it has been replayed under all the rules.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from attrs import evolve

from rho_fsm.rules.proof.call_space import NONE, Known, actions_of, follows, steps_of
from rho_fsm.rules.proof.replay import Ends, replay
from rho_fsm.rules.proof.search import Answer, Path, Search, decide, find
from rho_fsm.rules.proof.sequences import Abstract, Edge, Exact
from rho_fsm.rules.proof.subject import (
    Step,
    Story,
    Subject,
    binds_one_session,
    judges,
    only_tightens,
)
from rho_fsm.rules.proof.traps import Traps
from rho_fsm.rules.rule import ANY, Rule

_IMPLIED_STEPS = 2_000


class OrderProver:
    """`limit` is the most steps that one question may take.

    `complete` tries to give a story the values that the rules which are left out need. It may put
    calls of the given tools first, to get facts.
    """

    def __init__(self, subject: Subject, limit: int) -> None:
        self._subject, self._limit, self.steps = subject, limit, 0
        self.complete: Callable[[list[Step], set[str]], Iterable[list[Step]]] = lambda *_: ()
        self.rules = [rule for rule in subject.rules if _is_of_order(rule)]
        self.left_out = [rule for rule in subject.rules if rule not in self.rules]
        # Where rules are left out, a long search is less likely to decide than z3 is.
        self._share = 20 if self.left_out else 1
        self._tools = [
            Known(name, tuple(offered), self._traits(name))
            for name, offered in subject.by_name.items()
        ]
        # The core lets no other tool end a run round a rule that names the typed result.
        result = subject.output_tool
        is_ruled = any(result in rule.tools for rule in subject.rules) and not subject.takes_prose
        self._ending = [_ends_with(result)] if result and is_ruled else []

    def judge(self, claim: Rule) -> Answer:
        """A story that breaks the claim, or "none" if it holds."""
        if any(evolve(rule, name=claim.name) == claim for rule in self.rules):
            return "none"
        rules = [*self.rules, *self._ending] if claim.can_owe else self.rules
        searches = [self._breach(claim, rules, Exact)]
        searches += [self._breach(claim, each, Abstract) for each in _stages(rules)]
        alike = [r for r in rules if (r.form, r.same[:1]) == (claim.form, claim.same[:1])]
        if alike and len(alike) < len(rules):  # These often prove it alone, and soon.
            searches.append(self._breach(claim, alike, Abstract))
        answer = self._decide(searches, share=self._share)
        # A sub-agent's own rules prove nothing here, but they show which stories are likely real.
        children = {child: None for each in self._subject.tools for child in each.via}
        theirs = [r for child in children for r in child.rules if _is_of_order(r)]
        theirs = [evolve(each, scope="prompt") for each in theirs]  # Each call to it starts afresh.
        if theirs and not isinstance(answer, Story | str):
            guess = self._decide([self._breach(claim, [*rules, *theirs], Exact)], share=20)
            return guess if isinstance(guess, Story) else answer
        return answer

    def is_implied(self, rule: Rule, gone: Sequence[Rule]) -> bool:
        """Whether a short search shows that the other rules, without `gone`, imply this one."""
        names = self._tools_of([rule])
        near = [r for r in self.rules if any(r.column(name) is not None for name in names)]
        rest = [each for each in near if each is not rule and each not in gone]
        if not rest or (rule.limit or 0) > _IMPLIED_STEPS / 10:
            return False
        answer, _ = decide([self._breach(rule, rest, Abstract)], _IMPLIED_STEPS)
        return answer == "none"

    def runs(self) -> Iterator[tuple[tuple[str, ...], Answer]]:
        """For each kind of tool that the rules govern, a way to run it, or "none"."""
        for rules, tools in self._parts(self.rules):
            actions = actions_of(rules, tools)
            for tool, alike in {each.tool: each.alike for each in actions}.items():

                def is_run(edge: Edge, wanted: Known = tool) -> bool:
                    return edge.call is not None and edge.call.action.tool is wanted

                def confirm(path: Path) -> Story | None:
                    names = {call.action.tool.name for call in path if call}
                    if any(judges(rule, name) for rule in self.left_out for name in names):
                        return replay(self._subject, steps_of(path), "anyhow")
                    return Story((), ())

                stages = [Abstract(some, actions_of(some, tools)) for some in _stages(rules)[:-1]]
                graphs = [each for each in stages if any(a.tool is tool for a in each.actions)]
                searches = [find(each, is_run) for each in (*graphs, Abstract(rules, actions))]
                yield (
                    alike,
                    self._decide(
                        [find(Exact(rules, actions), is_run, confirm), *searches], self._share
                    ),
                )

    def traps(
        self, is_usable: Callable[[str], bool]
    ) -> Iterator[tuple[Rule, Answer, list[tuple[str, Story]]]]:
        """`is_usable` says whether no rule outside the graphs can keep a tool from running."""
        for rules, tools in self._parts([*self.rules, *self._ending]):
            if owed := next((rule for rule in rules if rule.can_owe), None):
                exact = Exact(rules, actions := actions_of(rules, tools))
                traps = Traps(exact, lambda path: self._replay(path, "owing"))
                usable = [each for each in actions if any(map(is_usable, each.alike))]
                yield owed, self._decide(traps.searches(usable), self._share), traps.found

    def _breach(self, claim: Rule, enforced: Sequence[Rule], kind: type[Exact]) -> Search:
        # To break a claim about its end, a run must be done, so it must also satisfy the rules that
        # require a call from the start.
        owed = [r for r in enforced if claim.can_owe and not r.same and not r.may_end(0)]
        rules, tools = self._relevant_to(self._tools_of([claim, *owed]), enforced)
        graph = kind([*rules, claim], actions_of([*rules, claim], tools, claim), True)

        def breaks(edge: Edge) -> bool:
            owing = {index for index, _ in graph.owing(edge.target)} if claim.can_owe else ()
            return edge.breaks_claim or owing == {graph.claim}

        def confirm(path: Path) -> Story | None:
            story = self._replay(path, "breach", claim) if claim.form != "must" else None
            return story or (self._replay(path, "done", claim) if claim.can_owe else None)

        return (yield from find(graph, breaks, confirm if kind is Exact else None))

    def _replay(self, path: Path, ends: Ends, claim: Rule | None = None) -> Story | None:
        steps = steps_of(path)

        # That a story ends in a trap is known only if its values differ just where the path's do.
        def play(steps: list[Step]) -> Story | None:
            if ends != "owing":
                return replay(self._subject, steps, ends, claim)
            # What is owed may be the typed result, which the engine does not count as a debt.
            wanted: Ends = "anyhow" if self._ending else ends
            return replay(self._subject, steps, wanted) if follows(steps, path) else None

        if story := play(steps):
            return story
        # Other values would be another story, if it rests on a null or on what a call returns.
        slots = [
            (s.source, n) for c in path if c for s, n in zip(c.action.slots, c.numbers, strict=True)
        ]
        is_plain = all(source == "argument" and number != NONE for source, number in slots)
        if ends == "breach" or not (self.left_out and is_plain):
            return None
        loose = [rule for rule in self.rules if not _only_refuses_more(rule)]
        harmless = self._subject.by_name.keys() - self._tools_of(loose)
        completed = self.complete(steps, harmless)
        return next(filter(None, map(play, completed)), None)

    def _decide(self, searches: Sequence[Search], share: int = 1) -> Answer:
        answer, steps = decide(searches, self._limit // share)
        self.steps += steps
        return answer

    def _traits(self, name: str) -> tuple[object, ...]:
        judging = [rule.name for rule in self.left_out if judges(rule, name)]
        offered = self._subject.by_name[name]
        return (name == self._subject.output_tool, *judging, *[each.via for each in offered])

    def _tools_of(self, rules: Sequence[Rule], by_wildcard: bool = True) -> set[str]:
        known = self._subject.by_name
        named = {name for rule in rules for name in rule.tools if name in known}
        wild = [rule for rule in rules if by_wildcard and ANY in rule.tools]
        return named | {name for rule in wild for name in known if rule.column(name) is not None}

    def _relevant_to(
        self, names: set[str], among: Sequence[Rule]
    ) -> tuple[list[Rule], list[Known]]:
        """The rules and tools that can change what these tools may do. The rest are left out."""
        while True:
            rules = [r for r in among if any(r.column(name) is not None for name in names)]
            # If a rule only gets stricter, the tools that it matches by "*" cannot unblock a call.
            wider = names.union(*[self._tools_of([r], not _only_refuses_more(r)) for r in rules])
            if wider == names:
                return rules, [tool for tool in self._tools if tool.name in names]
            names = wider

    def _parts(self, among: Sequence[Rule]) -> Iterator[tuple[list[Rule], list[Known]]]:
        """The rules and tools, in parts that can be searched one at a time."""
        left = self._tools_of(among)
        for tool in self._tools:
            if tool.name in left:
                rules, tools = self._relevant_to({tool.name}, among)
                # Any tool might use up something that a required call needs.
                if any(rule.can_owe for rule in rules):
                    # A rule with same="*" keeps each tool apart, so it links none.
                    linking = [r for r in rules if set(r.same) != {(ANY,)}]
                    own = {each.name for each in tools}
                    rules, tools = self._relevant_to(own | self._tools_of(linking), among)
                left -= {each.name for each in tools}
                yield rules, tools


def _is_of_order(rule: Rule) -> bool:
    return binds_one_session(rule) and not rule.about_values


def _ends_with(result: str) -> Rule:
    """A run with a typed result is done only if that is its last call."""
    return Rule(
        name=f"end with {result}",
        states=("owed", "given"),
        tools=(result, ANY),
        table=((1, 0), (1, 0)),
        may_end_in=frozenset({1}),
        scope="prompt",
    )


def _only_refuses_more(rule: Rule) -> bool:
    return only_tightens(rule) and rule.otherwise == "refuse"


def _stages(rules: Sequence[Rule]) -> list[Sequence[Rule]]:
    """The sets of rules to try: first without the costly ones that use "*", and then all.

    What is impossible without some rules is also impossible with them.
    """
    named = [rule for rule in rules if ANY not in rule.tools and (ANY,) not in rule.same]
    return [named, rules] if len(named) < len(rules) else [rules]
