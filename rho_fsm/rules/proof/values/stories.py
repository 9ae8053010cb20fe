"""Searches runs of growing length for one that breaks a claim, and gives it concrete values."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import z3

from rho_fsm.rules.amounts import written
from rho_fsm.rules.proof import subject
from rho_fsm.rules.proof.call_space import Known
from rho_fsm.rules.proof.examples import example, main_form, parameter, result_schema, variety
from rho_fsm.rules.proof.values import step as steps
from rho_fsm.rules.proof.values.calls import Call, Run
from rho_fsm.rules.proof.values.question import Question
from rho_fsm.rules.proof.values.stores import Written
from rho_fsm.rules.proof.values.symbols import (
    Atom,
    Symbols,
    Term,
    Truth,
    Value,
    both,
    either,
    implies,
    real,
)
from rho_fsm.rules.rule import spelt
from rho_fsm.schemas.references import Schema

_TRIES = 4  # Of one length. More help only where a part that is not understood says no.
_BISECTIONS = 70
_LONGEST_TEXT = 100_000
_OUTCOMES: dict[int, Any] = {steps.TOOK_EFFECT: "took_effect", steps.FAILED: "no_effect"}


class Stories:
    def __init__(self, question: Question, effort: int) -> None:
        self._store, self._solver = Written(), z3.SimpleSolver()
        self._solver.set("rlimit", effort)
        self.run = Run(question, Symbols(flat=False), self._store)
        self._steps: list[steps.Step] = []
        self._told = 0
        self._plain: list[Truth] = []  # What makes a story simple.
        self.gave_up = 0

    def breaches(self, longest: int) -> Iterator[list[subject.Step]]:
        """Stories whose last call breaks the claim, as far as z3 can tell, shortest first."""
        while len(self._steps) < longest and self.gave_up < 2:
            yield from self._stories(either(*self._grow().breaches))

    def largest(self, longest: int) -> tuple[list[subject.Step], Fraction]:
        """A shortest story that breaks a limit of 0, with about the largest amount at its end."""
        while len(self._steps) < longest and self.gave_up < 2:
            goal = either(*(step := self._grow()).breaches)
            self._tell()
            low, high, amount = Fraction(0), None, step.claimed_amount
            for _ in range(_BISECTIONS):
                guess = (low + high) / 2 if high else max(low * 1000, Fraction(1, 1000))
                if model := self._model(both(goal, amount >= real(guess)), counts=False):
                    low = max(guess, Fraction(model(z3.ToInt(amount), True).as_long()))
                elif low:
                    high = guess
                if not low or low > 10**15 or (high and high - low < Fraction(1, 1000)):
                    break
            low = Fraction(int(low * 100), 100)
            if low and (story := next(self._stories(both(goal, amount >= real(low))), None)):
                return story, low
        return [], Fraction(1)

    def like(
        self, given: Sequence[subject.Step], first: Sequence[set[str]]
    ) -> Iterator[list[subject.Step]]:
        """Stories with these calls, in which the same arguments are equal.

        Before them comes one call from each set in `first`.
        """
        wanted, keys = [], list[tuple[Any, Term]]()
        for names in first:
            step = self._grow()
            fitting = [at for at, call in enumerate(step.calls) if call.offered.name in names]
            wanted.append(either(*[step.chosen == at for at in fitting]))
        for each in given:
            if each.after_prompt:
                wanted.append(self._grow().chosen == steps.PROMPT)
            step = self._grow()
            at, call = next((n, c) for n, c in enumerate(step.calls) if c.offered.name == each.tool)
            wanted += [
                step.chosen == at,
                (step.outcome == steps.FAILED) == (each.outcome != "took_effect"),
            ]
            keys += [
                (spelt(v), self.run.key_of(call.argument(k))) for k, v in each.arguments.items()
            ]
        wanted += [(a == b) == (x == y) for (x, a), (y, b) in itertools.combinations(keys, 2)]
        return self._stories(both(*wanted))

    def _grow(self) -> steps.Step:
        before = self._steps[-1] if self._steps else None
        self._steps.append(step := steps.Step(self.run, len(self._steps) + 1))
        self._store.end_step()
        is_timed = any(each.within for each in self.run.question.watches)
        self._solver.add(step.is_allowed, step.outcome <= steps.UNKNOWN_BUT_DID)
        self._solver.add(step.now >= before.now if before and is_timed else step.now == 0)
        self._plain += [step.outcome == steps.TOOK_EFFECT]
        for call in step.calls:
            self._tie_arguments(
                call, [each.calls[step.calls.index(call)] for each in self._steps[:-1]]
            )
        return step

    def _tie_arguments(self, call: Call, earlier: Sequence[Call]) -> None:
        """Calls that same="*" takes for one call have the same arguments."""
        for other in earlier if call.whole is not None else ():
            pairs = [(call.argument(name), other.argument(name)) for name in list(call.values)]
            same = both(*[self.run.key_of(a) == self.run.key_of(b) for a, b in pairs])
            self._solver.add(implies(call.whole == other.whole, same))
            if _spare(call) is None:
                self._solver.add(implies(same, call.whole == other.whole))

    def _tell(self) -> None:
        self._solver.add(*self.run.symbols.facts[self._told :])
        self._told = len(self.run.symbols.facts)

    def _stories(self, goal: Truth) -> Iterator[list[subject.Step]]:
        symbols = self.run.symbols
        self._tell()
        if not (model := self._model(goal)):
            return
        one_session = [each.session == self._steps[0].session for each in self._steps]
        at_once = [each.now == 0 for each in self._steps]
        in_seconds = [each.now % 1000 == 0 for each in self._steps]
        positive = [
            either(each >= 1, *[each == n for n in symbols.texts]) for each in symbols.leaves
        ]
        small = [each <= 100 for each in symbols.leaves]
        wishes = (self._plain, symbols.wishes, one_session, at_once, in_seconds)
        likings = (self.run.own_labels, positive, small)
        for wish in (both(*each) for each in (*wishes, *likings)):
            if wish is True or z3.is_true(model(wish, True)):
                goal = both(goal, wish)
            elif better := self._model(both(goal, wish), counts=False):
                goal, model = both(goal, wish), better
        for attempt in range(_TRIES):
            yield _Reader(self.run, model, attempt).story(self._steps)
            others = [each != model(each, True) for each in symbols.leaves]
            for change in (both(*others), either(*others)):
                if model := self._model(both(goal, change), counts=False):
                    goal = both(goal, change)
                    break
            else:
                return

    def _model(self, goal: Truth, counts: bool = True) -> Any:
        """The function that evaluates terms in a model of the goal, or None."""
        if goal is False:
            return None
        answer = self._solver.check(z3.BoolVal(True) if goal is True else goal)
        self.gave_up += counts and answer == z3.unknown
        return self._solver.model().eval if answer == z3.sat else None


class _Reader:
    def __init__(self, run: Run, model: Any, attempt: int) -> None:
        self._run, self._symbols, self._model = run, run.symbols, model
        self._attempt = attempt
        self._inside: list[tuple[Any, int]] = []

    def story(self, taken: Sequence[steps.Step]) -> list[subject.Step]:
        story, after_prompt = [], set[int]()
        for number, step in enumerate(taken, 1):
            session = self._whole(step.session)
            if (chosen := self._whole(step.chosen)) == steps.PROMPT:
                after_prompt.add(session)
                continue
            call, tool = step.calls[chosen], step.calls[chosen].offered.tool
            root = tool.spec.parameters
            given = {
                name: self._value(value, parameter(tool, name), root)
                for name, value in call.values.items()
                if self._holds(call.has(name))
            }
            if call.whole is not None and (spare := _spare(call)):
                given[spare] = example(parameter(tool, spare), root, abs(self._whole(call.whole)))
            own = self._run.question.subject.labels
            labels = {
                n: self._value(self._run.label(n, step.session), {}, {}) for n in self._labels()
            }
            story.append(
                subject.Step(
                    call.offered.name,
                    given,
                    self._result(call, number),
                    _OUTCOMES.get(self._whole(step.outcome), "unknown"),
                    session in after_prompt,
                    self._whole(step.now),
                    session,
                    {name: value for name, value in labels.items() if value != own.get(name)},
                )
            )
            after_prompt.discard(session)
        return story

    def _labels(self) -> list[str]:
        rules = [self._run.question.claim, *self._run.question.rules]
        read = [fact.name for rule in rules for fact in rule.facts if fact.kind == "label"]
        keyed = [name for r in rules if r.scope == "shared" for name in r.labels]
        return list(dict.fromkeys(read + keyed))

    def _result(self, call: Call, number: int) -> Any:
        root, result = result_schema(call.offered.tool), ...
        for which, value in self._run.results:
            if self._whole(which) == number:
                own = self._value(value, main_form(root, root), root)
                result = own | result if isinstance(own, dict) and isinstance(result, dict) else own
        fields = main_form(root, root).get("properties", {})
        keys = {
            name: self._key(self._whole(key), main_form(fields.get(name), root), root)
            for name, key in call.result_keys.items()
            if not self._holds(either(call.has(name), key == self._run.null))
        }
        return (result if isinstance(result, dict) else {}) | keys if keys else result

    def _value(self, value: Value, form: Schema, root: Schema) -> Any:
        atom = next((each for each in value if self._holds(each.when)), None)
        if atom is None:
            return ...
        if atom.constant is not ...:
            return (
                atom.constant.value
                if isinstance(atom.constant, enum.Enum)
                else _as_data(atom.constant)
            )
        if atom.kind == "object":
            return self._object(atom, form, root)
        if atom.kind in ("float", "decimal"):
            number = self._model(atom.term, True)
            number = (number.approx(20) if z3.is_algebraic_value(number) else number).as_fraction()
            return (
                float(max(min(number, 1e308), -1e308)) if atom.kind == "float" else written(number)
            )
        number = self._whole(atom.term)
        if atom.kind == "text":
            return self._text(atom, number, form, root)
        return {"bool": bool(number), "endless": ("NaN", "Infinity", "-Infinity")[number % 3]}.get(
            atom.kind, number
        )

    def _text(self, atom: Atom, number: int, form: Schema, root: Schema) -> Any:
        text, length = self._key(number, {**form, "type": "string"}, root), self._length(atom)
        if number in self._symbols.texts or length is None or len(text) == length:
            return text
        return text.rjust(length, "x")[-length:]

    def _key(self, number: int, form: Schema, root: Schema) -> Any:
        if number in self._symbols.texts:
            return self._symbols.texts[number]
        if form.get("type") in ("integer", "number"):
            return number
        return example(form, root, abs(number - 1) % 100_000) if variety(form) < 2 else str(number)

    def _object(self, atom: Atom, form: Schema, root: Schema) -> Any:
        own, schemas = self._whole(atom.identity), form.get("properties", {})
        if (atom.shape, own) in self._inside:  # z3 may make an object a field of itself.
            return {}
        self._inside.append((atom.shape, own))
        fields = {
            name: self._value(value, main_form(schemas.get(name), root), root)
            for owner, name, has, value in self._symbols.fields
            if owner.shape == atom.shape and self._whole(owner.identity) == own and self._holds(has)
        }
        self._inside.pop()
        if fields or form.get("type") == "object":
            return fields
        if (length := self._length(atom)) is not None:
            return [example(form.get("items"), root, at) for at in range(length)]
        return example(form, root, abs(own) % 500 * 2 + self._attempt) if form.get("type") else {}

    def _length(self, atom: Atom) -> int | None:
        def number(each: Atom) -> int:
            return self._whole(each.term if each.kind == "text" else each.identity)

        found = (
            n for a, n in self._symbols.lengths if a.kind == atom.kind and number(a) == number(atom)
        )
        return next((min(self._whole(each), _LONGEST_TEXT) for each in found), None)

    def _whole(self, term: Term) -> int:
        return int(self._model(term, True).as_long())

    def _holds(self, truth: Truth) -> bool:
        return truth if isinstance(truth, bool) else z3.is_true(self._model(truth, True))


def _spare(call: Call) -> str | None:
    return Known(call.offered.name, (call.offered,)).spare(list(call.values))


def _as_data(constant: Any) -> Any:
    return str(constant) if isinstance(constant, Decimal) else constant
