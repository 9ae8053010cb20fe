"""Puts each question to the prover of order, and what that leaves open to the prover of values."""

import threading
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rho_fsm.model import HostedSpec
from rho_fsm.rules.proof.call_space import compared
from rho_fsm.rules.proof.order import OrderProver
from rho_fsm.rules.proof.replay import replay
from rho_fsm.rules.proof.search import Answer
from rho_fsm.rules.proof.subject import UNREAD, Findings, Step, Story, Subject, Unsure, judges
from rho_fsm.rules.rule import ANY, Rule

if TYPE_CHECKING:
    from rho_fsm.rules.proof.values.prover import ValueProver

_NO_SOLVER = Unsure("a proof about values needs z3: pip install 'rho-fsm[prove]'")
_lock = threading.RLock()  # z3 has one context, which is not safe for threads.


def prove(subject: Subject, claims: Sequence[Rule], limit: int, effort: int = 1) -> Findings:
    """`limit` is the most steps for one question about order. `effort` multiplies all bounds."""
    with _lock:
        return _Inquiry(subject, limit * effort, effort).run(claims)


class _Inquiry:
    def __init__(self, subject: Subject, limit: int, effort: int) -> None:
        self._subject, self._effort, self._found = subject, effort, Findings()
        self._order = OrderProver(subject, limit)
        self._order.complete = lambda *given: self._values.like(*given) if self._values else ()
        self._can_run: set[str] = set()

    @cached_property
    def _values(self) -> "ValueProver | None":
        if find_spec("z3") is None:
            return None
        from rho_fsm.rules.proof.values.prover import ValueProver

        return ValueProver(self._subject, self._effort)

    def run(self, claims: Sequence[Rule]) -> Findings:
        found = self._found
        for claim in claims:
            match self._judge(claim):
                case Story() as story:
                    found.broken.append((claim, story))
                case Unsure(why):
                    found.undecided.append(f'whether the claim "{claim.name}" holds: {why}')
                case "none":
                    found.proved.append(claim)
        self._find_dead_tools()
        self._find_traps()
        self._warn()
        found.warnings += _second_names(self._subject) + _asking_nobody(self._subject)
        self._name_what_is_outside(claims)
        found.steps = self._order.steps
        return found

    def _judge(self, claim: Rule) -> Answer:
        is_of_order = not claim.about_values and claim.scope != "shared"
        if is_of_order:
            answer = self._order.judge(claim)
            if not isinstance(answer, Unsure) or claim.can_owe:
                return answer
            if not (self._order.left_out or claim.form == "at_most"):
                return answer
        if self._values is None:
            return answer if is_of_order and not self._order.left_out else _NO_SOLVER
        return self._values.judge(claim)

    def _find_dead_tools(self) -> None:
        subject, found = self._subject, self._found
        answers = {name: answer for alike, answer in self._order.runs() for name in alike}
        for name in subject.by_name:
            judging = [rule for rule in self._order.left_out if judges(rule, name)]
            answer = answers.get(name, Story((), ()))
            if judging and answer != "none" and not _ends_in(answer, name):
                answer = replay(subject, [Step(name)], "anyhow") or _NO_SOLVER
            if isinstance(answer, Unsure) and self._order.left_out:
                answer = self._values.run(name) if self._values else _NO_SOLVER
            if answer == "none":
                found.dead_tools.append(name)
            elif isinstance(answer, Story):
                self._can_run.add(name)
            elif self._values and self._order.left_out and answer is UNREAD:
                found.outside.append(f"Whether {name} can ever run: {answer.why}.")
            else:
                found.undecided.append(f"whether {name} can ever run: {answer.why}")

    def _find_traps(self) -> None:
        for rule, answer, traps in self._order.traps(self._is_usable):
            self._found.traps += traps
            if isinstance(answer, Unsure) and not traps:
                self._found.undecided.append(f'whether "{rule.name}" can trap a run: {answer.why}')

    def _is_usable(self, name: str) -> bool:
        """Whether a call that the rules of order allow can always be got past the others."""
        rules = self._subject.rules
        keys = {each for rule in rules for each in compared(rule, name) or ()}
        for rule in rules:
            if not judges(rule, name) or not (rule.about_values or rule.scope == "shared"):
                continue
            if rule.otherwise == "ask" and not (rule.functions or rule.of):
                continue
            read = [each for function in rule.functions for each in function.parameters]
            is_free = ANY not in keys and not any(p.fact or p.name in keys for p in read)
            if not (rule.form == "only_if" and is_free and name in self._can_run):
                return False
        return True

    def _warn(self) -> None:
        warnings, implied = self._found.warnings, list[Rule]()
        for rule in reversed(self._subject.rules):
            if rule.condition and self._values and (truth := self._values.truth(rule)):
                warnings.insert(0, f'The condition of "{rule.name}" is {truth} true.')
            elif self._is_implied(rule, implied):
                implied.append(rule)  # Of two equal rules, only one can go.
                warnings.insert(0, f'The other rules imply "{rule.name}".')

    def _is_implied(self, rule: Rule, gone: Sequence[Rule]) -> bool:
        if rule.hide or any(rule.column(name) is not None for name in self._found.dead_tools):
            return False
        if not rule.about_values and rule.scope != "shared":
            return self._order.is_implied(rule, gone)
        return self._values is not None and self._values.is_implied(rule, gone)

    def _name_what_is_outside(self, claims: Sequence[Rule]) -> None:
        outside, rules = self._found.outside, (*self._subject.rules, *claims)
        outside.append("What the tools do: one that says that it had no effect is believed.")
        outside.append("Calls from before these rules, and tools that are set later.")
        if any(rule.same for rule in rules):
            outside.append("Two values, such as 'A7' and 'a7', that a back end takes for one.")
        if any(rule.scope == "shared" for rule in rules):
            outside.append("Sessions that use the ledger with other rules or other tools.")
            outside.append("Calls that are pruned from the ledger, or were made without it.")
        if any(isinstance(each.tool.spec, HostedSpec) for each in self._subject.tools):
            outside.append("Hosted calls in a reply that failed, which the model never sees again.")
        if any(rule.within for rule in rules):
            outside.append("A clock that is set back.")
        if values := self.__dict__.get("_values"):
            outside += values.assumptions


def _second_names(subject: Subject) -> list[str]:
    """A rule knows a tool by its name, even if it was given the function."""
    warnings = [
        f'"{rule.name}" does not cover {other.name}, which runs the same function as {named.name}.'
        for rule in subject.rules
        for name in rule.tools
        if judges(rule, name)
        for named in subject.by_name.get(name, ())
        if named.tool.function is not None
        for other in subject.tools
        if other.tool.function == named.tool.function and rule.column(other.name) is None
    ]
    return list(dict.fromkeys(warnings))


def _asking_nobody(subject: Subject) -> list[str]:
    warnings = [
        f'"{rule.name}" cannot ask about {each.name} in {child.tool.spec.name}, so it denies the '
        "call. Give that as_tool nested=True."
        for rule in subject.rules
        if rule.otherwise == "ask"
        for each in subject.tools
        if judges(rule, each.name)
        for child in each.via
        if not child.nested
    ]
    return list(dict.fromkeys(warnings))


def _ends_in(answer: Answer, name: str) -> bool:
    return isinstance(answer, Story) and bool(answer.steps) and answer.steps[-1].tool == name
