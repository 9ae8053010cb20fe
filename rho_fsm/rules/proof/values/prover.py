"""The questions that z3 answers: about values, sums, windows and several sessions."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import evolve

from rho_fsm.rules._forms import never
from rho_fsm.rules.proof.replay import replay
from rho_fsm.rules.proof.search import Answer
from rho_fsm.rules.proof.subject import (
    TOO_LARGE,
    UNREAD,
    UNREAL,
    Step,
    Story,
    Subject,
    binds_one_session,
    judges,
)
from rho_fsm.rules.proof.values.induction import Induction
from rho_fsm.rules.proof.values.question import Question
from rho_fsm.rules.proof.values.stories import Stories
from rho_fsm.rules.proof.values.symbols import both, no
from rho_fsm.rules.rule import Rule

_EFFORT = 2_000_000  # z3's steps for one query, which are about a second.
_LONGEST = 12  # The calls in a story that z3 searches for.
_MOST_CALLS = 20_000  # In a story that is made by repeating calls.
_MOST_REPLAYS = 12
_COMPLETIONS = 6
_MOST_LOOK_UPS = 2


class ValueProver:
    def __init__(self, subject: Subject, effort: int) -> None:
        self._subject, self._effort = subject, _EFFORT * effort
        self._longest = _LONGEST * min(effort, 2)
        self._rules = subject.rules
        self._constants: dict[str, Any] = {}
        self._has_unknowns = self._has_functions = False
        self._completions = 0

    @property
    def assumptions(self) -> Iterator[str]:
        if self._has_functions:
            yield "What a tool returns: a result may be anything of its type."
        if names := ", ".join(self._constants):
            yield f"Code elsewhere that gives a new value to {names}."
        if self._has_unknowns:
            yield "What the parts of functions that the prover cannot read compute."

    def proves(self, claim: Rule) -> bool:
        return self._proves(claim, self._rules)

    def judge(self, claim: Rule) -> Answer:
        if self.proves(claim):
            return "none"
        stories = Stories(self._question(claim), self._effort)
        if story := (
            self._search(stories, claim, self._longest // 2)
            or self._by_repeating(claim)
            or self._past_sub_agents(claim)
            or self._search(stories, claim, self._longest)
        ):
            return story
        return UNREAD if stories.run.has_unknowns else TOO_LARGE if stories.gave_up else UNREAL

    def run(self, tool: str) -> Answer:
        """A story that ends with a call of the tool, or "none" if there can be none."""
        return self.judge(never(tool))

    def like(self, steps: Sequence[Step], first: set[str]) -> Iterator[list[Step]]:
        """The story with values that may get its calls past the rules, after any of `first`."""
        self._completions += 1
        if steps and len(steps) <= self._longest and self._completions <= _COMPLETIONS:
            names = [step.tool for step in steps]
            question = Question(self._subject, self._rules, never(names[0]), False, names)
            for count in range(_MOST_LOOK_UPS + 1):
                yield from Stories(question, self._effort).like(steps, [first] * count)

    def truth(self, rule: Rule) -> str | None:
        """Says "always" or "never" if the rule's condition is always or never true."""
        assert rule.condition is not None
        induction = Induction(Question(self._subject, [], rule, False), self._effort // 4)
        self._note(induction, [rule])
        calls = [each for each in induction.step.calls if judges(rule, each.offered.name)]
        holds = [(each.holds(rule.condition), each.is_judged) for each in calls]
        if calls and all(induction.is_impossible(each) for each, _ in holds):
            return "never"
        if calls and all(induction.is_impossible(both(no(each), given)) for each, given in holds):
            return "always"
        return None

    def is_implied(self, rule: Rule, gone: Sequence[Rule]) -> bool:
        names = [name for name in self._subject.by_name if judges(rule, name)]
        rest = [each for each in self._rules if each is not rule and each not in gone]
        is_alone = not any(judges(each, name) for each in rest for name in names)
        return not is_alone and self._proves(rule, rest, share=8)

    def _proves(self, claim: Rule, rules: Sequence[Rule], share: int = 1) -> bool:
        several = claim.scope == "shared"
        kept = [each for each in rules if several or binds_one_session(each)]
        kept += [wider for each in kept if (wider := _over_window(each, claim))]
        question = Question(self._subject, kept, claim, several)
        induction = Induction(question, self._effort // share)
        self._note(induction, [claim, *question.rules])
        return induction.proves()

    def _note(self, induction: Induction, rules: Sequence[Rule]) -> None:
        self._constants |= induction.run.constants
        self._has_unknowns |= induction.run.has_unknowns
        self._has_functions |= any(fact.tools for rule in rules for fact in rule.facts)

    def _question(self, claim: Rule, subject: Subject | None = None) -> Question:
        subject = subject or self._subject
        question = Question(subject, subject.rules, claim, several=False)
        several = any(each.scope == "shared" for each in (claim, *question.rules))
        return Question(subject, subject.rules, claim, several)

    def _search(self, stories: Stories, claim: Rule, longest: int) -> Story | None:
        tried = itertools.islice(stories.breaches(longest), _MOST_REPLAYS)
        return next(filter(None, (replay(self._subject, s, "breach", claim) for s in tried)), None)

    def _past_sub_agents(self, claim: Rule) -> Story | None:
        """Their own rules prove nothing, but a story's values have to get past them."""
        rules, labels = list(self._rules), dict(self._subject.labels)
        for child in dict.fromkeys(child for each in self._subject.tools for child in each.via):
            rules += [rule for rule in child.rules if rule not in rules]
            labels = {**child.labels, **labels}
        if len(rules) == len(self._rules):
            return None
        question = self._question(claim, evolve(self._subject, rules=tuple(rules), labels=labels))
        return self._search(Stories(question, self._effort), claim, self._longest // 2)

    def _by_repeating(self, claim: Rule) -> Story | None:
        """Passing a high limit takes a long story, so repeat the largest call that counts."""
        if claim.limit is None:
            return None
        stories = Stories(self._question(evolve(claim, limit=0)), self._effort)
        steps, amount = stories.largest(self._longest // 2)
        if not steps or (count := int(claim.limit // amount) + 1) > _MOST_CALLS:
            return None
        # A rule with a window allows a burst in each.
        paces = [
            (r.limit // amount if r.of or r.amount_by else r.limit, r.within)
            for r in self._rules
            if r.within and r.limit
        ]
        for burst, pause in [(count, 0), *paces]:
            last, size = steps[-1], max(int(burst), 1)
            more = [
                evolve(last, at=last.at + n // size * pause, after_prompt=False)
                for n in range(1, count)
            ]
            if story := replay(self._subject, [*steps, *more], "breach", claim):
                return story
        return None


def _over_window(rule: Rule, claim: Rule) -> Rule | None:
    """What a limit under a short window implies for the claim's longer one."""
    if rule.limit is None or rule.otherwise == "ask" or not (rule.within and claim.within):
        return None
    times = -(-claim.within // rule.within)
    return evolve(rule, limit=rule.limit * times, within=claim.within) if times > 1 else None
