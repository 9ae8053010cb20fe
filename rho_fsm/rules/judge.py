"""The rules' verdict on a call.

The verdicts are those of running calls one at a time. A call is judged beside others that have not
ended only if, whichever runs first and however they end, all get the same verdicts and leave the
same memory. Otherwise it waits.

A user's function is never called here. The verdict lists it as a `Question`, and is asked for again
with the `Finding`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from rho_fsm.outcomes import Objection
from rho_fsm.rules import wording
from rho_fsm.rules.amounts import Number, exact
from rho_fsm.rules.engine import Attempt, Memory, Rulebook
from rho_fsm.rules.keyed import Touch
from rho_fsm.rules.registers import Machine, Mark, Total
from rho_fsm.rules.rule import Fact, Function, Rule, key_of


class Question(Struct, frozen=True):
    """A function to call. `facts` has the calls behind each fact that it reads, in their order."""

    function: str
    facts: tuple[tuple[Mark, ...], ...] = ()


class Finding(Struct, frozen=True):
    """What a function gave. "unchecked" and "fault" are as for an `Objection`."""

    function: str
    kind: Literal["holds", "forbidden", "unchecked", "fault"] = "holds"
    number: Number = 0  # An amount or a limit.
    text: str = ""
    values: dict[str, str] = {}


class _Case(NamedTuple):
    """One rule to apply to a call."""

    rule: Rule
    register: Machine | Total
    column: int


class Verdict(NamedTuple):
    waits: bool = False
    objections: Sequence[Objection] = ()
    questions: tuple[Question, ...] = ()  # The verdict is not whole until these are answered.
    findings: tuple[Finding, ...] = ()  # Those that it used, and those that shared rules need.
    undecided: Sequence[_Case] = ()  # The rules that wait for those answers.

    @property
    def refusals(self) -> list[Objection]:
        return [each for each in self.objections if not each.asks]


_WAIT = Verdict(waits=True)
_NO_MEMORY = Machine()


class _Unfinished(NamedTuple):
    call: Attempt
    column: int
    started: bool


class Judge:
    """Judges calls at one moment. Tell it with `note` of each unfinished call that goes first."""

    def __init__(self, book: Rulebook, memory: Memory, now: int) -> None:
        self._book, self._memory, self._now = book, memory, now
        self._noted: set[str] = set()
        self._writers: dict[int, dict[str | None, list[_Unfinished]]] = {}
        self._readers: dict[int, set[str]] = {}

    def note(self, call: Attempt, started: bool, touches: Sequence[Touch] | None = None) -> None:
        if call.id in self._noted:
            return
        self._noted.add(call.id)
        for watch, column, key, _ in self._book.touches(call) if touches is None else touches:
            writers = self._writers.setdefault(watch, {})
            writers.setdefault(key, []).append(_Unfinished(call, column, started))
            if not started and isinstance(rule := self._book.watches[watch], Rule):
                for index, read in self._facts_read(rule, call):
                    self._readers.setdefault(index, set()).add(read)

    def verdict(
        self,
        call: Attempt,
        findings: Iterable[Finding] = (),
        touches: Sequence[Touch] | None = None,
        *,
        every_rule: bool = False,
    ) -> Verdict:
        """It ends at the first rule that refuses the call, unless `every_rule` is true."""
        found = {each.function: each for each in findings}
        objections: list[Objection] = []
        questions: list[Question] = []
        undecided: list[_Case] = []
        for touch in self._book.touches(call) if touches is None else touches:
            rule, others = self._book.watches[touch.watch], self._others(touch.watch, touch.key)
            if isinstance(rule, Fact) or touch.key is None:
                if others or self._is_read(touch):
                    return _WAIT
                continue
            if rule.form == "only_if":
                register = _NO_MEMORY
            else:
                register = self._register(touch.watch, touch.key, touch.values, others)
            if self._must_wait(rule, register, touch, call, others):
                return _WAIT
            is_shared = rule.scope == "shared"
            needed = rule.functions and (is_shared or self._needs_functions(rule, register, touch))
            questions += (asked := self._ask(rule, call, found) if needed else [])
            if asked and not is_shared:
                undecided.append(_Case(rule, register, touch.column))
            if asked or is_shared:
                continue
            if against := objection(rule, register, touch.column, call, found, self._now):
                if not (against.asks or every_rule):
                    return Verdict(objections=[against])
                objections.append(against)
        return Verdict(False, objections, tuple(questions), tuple(found.values()), undecided)

    def concluded(self, call: Attempt, verdict: Verdict, findings: Iterable[Finding]) -> Verdict:
        """The whole verdict, given the findings for the questions of one by this same judge."""
        found = {each.function: each for each in (*verdict.findings, *findings)}
        more = [objection(*case, call, found, self._now) for case in verdict.undecided]
        objections = [*verdict.objections, *filter(None, more)]
        if len(objections) > 1:
            names = [rule.name for rule in self._book.rules]
            objections.sort(key=lambda each: names.index(each.rule))
        return Verdict(objections=objections, findings=tuple(found.values()))

    def _needs_functions(self, rule: Rule, register: Any, touch: Touch) -> bool:
        if rule.form in ("only_if", "at_most"):
            return True
        states = register.states(rule, self._now)
        return not all(rule.allows(state, touch.column) for state in states)

    def _ask(self, rule: Rule, call: Attempt, found: dict[str, Finding]) -> list[Question]:
        """Questions for the rule's functions. One that lacks a fact gets its finding at once."""
        questions = []
        for function in rule.functions:
            if function.id not in found:
                answer = self.question(function, call)
                if isinstance(answer, Finding):
                    found[function.id] = answer
                else:
                    questions.append(answer)
        return questions

    def question(self, function: Function, call: Attempt) -> Question | Finding:
        facts = []
        for fact, index in self._book.facts_of[function.id]:
            marks: Sequence[Mark] | None = ()
            if fact.kind == "said":
                marks = [Mark("", "", 0, False, result=text) for text in self._memory.said]
            elif index is not None:
                values = _about(fact, call)
                register = self._book.register(self._memory, index, key_of(values), values)
                if (marks := register.known(fact, self._now)) is None:
                    text = wording.missing(fact, register, call.name)
                    return Finding(function.id, "unchecked", text=text)
            facts.append(tuple(marks or ()))
        return Question(function.id, tuple(facts))

    def _facts_read(self, rule: Rule, call: Attempt) -> Iterator[tuple[int, str]]:
        for function in rule.functions:
            for fact, index in self._book.facts_of[function.id]:
                if index is not None:
                    yield index, key_of(_about(fact, call))

    def _others(self, watch: int, key: str | None) -> list[_Unfinished]:
        if not (writers := self._writers.get(watch)):
            return []
        if key is None:
            return [each for some in writers.values() for each in some]
        return [*writers.get(key, ()), *writers.get(None, ())]

    def _is_read(self, touch: Touch) -> bool:
        keys = self._readers.get(touch.watch)
        return bool(keys and (touch.key is None or touch.key in keys))

    def _register(self, watch: int, key: str, values: Any, others: Sequence[_Unfinished]) -> Any:
        """The register as it was before the unfinished calls."""
        register = self._book.register(self._memory, watch, key, values)
        for other in others:
            if other.started:
                register = register.settled(self._book.watches[watch], other.call.id, None)
        return register

    def _must_wait(
        self, rule: Rule, register: Any, touch: Touch, call: Attempt, others: list[_Unfinished]
    ) -> bool:
        if self._writers and any(self._others(*read) for read in self._facts_read(rule, call)):
            return True
        if not others or rule.form == "only_if":
            return False
        if rule.scope == "shared":  # The ledger has the totals of the calls that have started.
            return rule.form != "at_most" or not all(other.started for other in others)
        if isinstance(register, Machine):
            if None in self._writers[touch.watch]:
                return True
            columns = Counter(other.column for other in others)
            states = register.states(rule, self._now)
            # Under a window, the machine may fall back to its start at any moment.
            return not _commutes(
                rule, {*states, 0} if rule.within else states, touch.column, columns
            )
        if rule.limit is None or rule.amount_by:
            return True
        alone: Number = register.used(rule, self._now)[1] + (_plain_amount(rule, call) or 0)
        if alone > rule.limit and rule.otherwise == "refuse":
            return False
        return alone + sum(_plain_amount(rule, other.call) or 0 for other in others) > rule.limit


def objection(
    rule: Rule,
    register: Machine | Total,
    column: int,
    call: Attempt,
    findings: Mapping[str, Finding],
    now: int,
) -> Objection | None:
    """What one rule has against the call, given its register and its functions' findings."""
    if isinstance(register, Total):
        return _over_limit(rule, register, call, findings, now)
    finding = findings.get(rule.condition.id) if rule.condition else None
    if finding and finding.kind == "holds":
        return None
    allowed = [rule.allows(state, column) for state in register.states(rule, now)]
    if all(allowed):
        return None
    finding = finding or Finding("", "forbidden")
    text = finding.text
    if finding.kind == "forbidden":
        text = wording.forbidden(rule, register, column, call.name, text, now)
    return _objection(rule, finding.kind, text, finding.values, certain=not any(allowed))


def amounts_in(book: Rulebook, findings: Iterable[Finding]) -> dict[str, Number]:
    """The `amounts` of a call that starts with these findings."""
    found, amounts = {each.function: each for each in findings}, dict[str, Number]()
    for function in (rule.amount_by for rule in book.rules):
        if function and (finding := found.get(function.id)) and finding.kind == "holds":
            amounts[function.digest] = max(finding.number, amounts.get(function.digest, 0))
    return amounts


def _over_limit(
    rule: Rule, total: Total, call: Attempt, findings: Mapping[str, Finding], now: int
) -> Objection | None:
    for finding in (findings[function.id] for function in rule.functions):
        if finding.kind != "holds":
            return _objection(rule, finding.kind, finding.text, finding.values)
    amount = findings[rule.amount_by.id].number if rule.amount_by else _plain_amount(rule, call)
    if amount is None or amount < 0:
        return _objection(rule, "fault", wording.bad_amount(rule), {})
    limit = findings[rule.limit_by.id].number if rule.limit_by else rule.limit
    assert limit is not None
    least, most = total.used(rule, now)
    if most + amount <= limit:
        return None
    text, values = wording.over_limit(rule, total, amount, limit, now)
    return _objection(rule, "forbidden", text, values, certain=least + amount > limit)


def _objection(
    rule: Rule, kind: Any, text: str, values: dict[str, str], certain: bool = True
) -> Objection:
    if kind == "forbidden" and rule.otherwise == "ask":
        return Objection(rule.name, text, kind, values, certain, True, rule.role, rule.expires)
    return Objection(rule.name, text, kind, values, certain)


def _plain_amount(rule: Rule, call: Attempt) -> Number | None:
    amount = exact(call.arguments.get(rule.of)) if rule.of else 1
    return None if amount is None or amount < 0 else amount


def _about(fact: Fact, call: Attempt) -> list[Any]:
    return [call.arguments.get(name) for name in fact.compared(call.name)] if fact.same else []


def _commutes(rule: Rule, states: Iterable[int], column: int, others: Counter[int]) -> bool:
    """Whether the call in `column` commutes with each of the unfinished calls in `others`.

    Each pair is checked in every state that the remaining unfinished calls could lead to.
    """
    for other in others:
        rest = list(others - Counter([other]))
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
