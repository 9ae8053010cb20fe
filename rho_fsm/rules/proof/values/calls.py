"""One call as formulas: its arguments and keys, and what the user's functions make of it."""

import inspect
from typing import Any, NamedTuple, get_args, get_origin

import z3

from rho_fsm.rules.evaluator import hints_of
from rho_fsm.rules.proof import arguments
from rho_fsm.rules.proof.subject import Offered
from rho_fsm.rules.proof.values import outer
from rho_fsm.rules.proof.values.question import Part, Question
from rho_fsm.rules.proof.values.shapes import KIND_OF, Record, Shapes
from rho_fsm.rules.proof.values.stores import Followed, Written
from rho_fsm.rules.proof.values.symbols import (
    BOOL,
    INT,
    REAL,
    Atom,
    Symbols,
    Term,
    Truth,
    Value,
    both,
    choose,
    either,
    no,
    only,
)
from rho_fsm.rules.proof.values.translate import translate
from rho_fsm.rules.rule import Fact, Function
from rho_fsm.schemas import hints


class Run:
    """What all the steps of one query share."""

    def __init__(self, question: Question, symbols: Symbols, store: Followed | Written) -> None:
        self.question, self.symbols, self.store = question, symbols, store
        self.shapes, self.null = Shapes(symbols), symbols.number_of(None)
        self.results: list[tuple[Term, Value]] = []  # Those that were read, by their numbers.
        self.own_labels: list[Truth] = []  # That each label read is the agent's own.
        self.constants: dict[str, Any] = {}
        self.has_unknowns = False

    def label(self, name: str, session: Term) -> Value:
        """Any label that a session may have."""
        symbols, key = self.symbols, ("label", name)
        kinds = [self.shapes.typed(each, "argument", key, [session]) for each in (str, int, float)]
        value = symbols.one_of(kinds, key, [session])
        own = self.question.subject.labels.get(name, "")
        (same,) = [each for each in value if each.kind == KIND_OF[type(own)]]
        symbols.wishes.append(same.when)
        self.own_labels.append(same.term == symbols.constant(own).term)
        return value

    def key_of(self, value: Value) -> Term:
        """In an example, a number and the text of its digits are one key."""
        key = self.null
        for atom in value:
            own = atom.term if atom.kind in ("int", "text") else self.symbols.identity([atom])
            key = choose(atom.when, z3.ToInt(atom.term * 100) if _is_real(atom) else own, key)
        return key


class Moment(NamedTuple):
    number: int  # It also numbers the result of this step's call, from 1.
    now: Term
    session: Term


class Number(NamedTuple):
    is_valid: Truth
    term: Term


class Call:
    def __init__(self, run: Run, moment: Moment, offered: Offered) -> None:
        self._run, self._moment, self._symbols = run, moment, run.symbols
        self.offered, self._tool = offered, offered.tool
        self.values: dict[str, Value] = {}  # The arguments that were read.
        self.result_keys: dict[str, Term] = {}
        self.whole: Term = None
        self.is_judged: Truth = True  # Every function so far got all its values.
        self._returned: dict[str, Value] = {}
        self._has: dict[str, Truth] = {}

    def has(self, name: str) -> Truth:
        if name not in self._has:
            may_have, may_lack = (
                arguments.may_have(self._tool, name),
                arguments.may_lack(self._tool, name),
            )
            unknown = self._symbols.apply(self._key("has", name), BOOL)
            self._has[name] = unknown if may_have and may_lack else may_have
        return self._has[name]

    def argument(self, name: str) -> Value:
        if name not in self.values:
            value = self._run.shapes.argument(self._tool, name, self._key("argument", name))
            self.values[name] = only(self.has(name), value)
        return self.values[name]

    def part(self, part: Part) -> Term:
        """A proof needs only to know which keys are equal, and an example needs their values."""
        run, symbols, session = self._run, self._symbols, self._moment.session
        if part.source == "session":
            return session
        if part.source == "tool":
            return symbols.number_of((self.offered.name,))
        if symbols.flat:
            key = symbols.apply(("key", part), INT)
            return choose(self.has(part.name), key, run.null) if part.source == "argument" else key
        if part.source == "arguments":
            self.whole = symbols.apply(self._key("whole"), INT)
            return self.whole
        return run.key_of(
            run.label(part.name, session) if part.source == "label" else self.argument(part.name)
        )

    def part_or_result(self, part: Part) -> Term:
        if part.source != "argument" or (has := self.has(part.name)) is True:
            return self.part(part)
        self.result_keys[part.name] = self._symbols.apply(self._key("in result", part.name), INT)
        return choose(has, self.part(part), self.result_keys[part.name])

    def holds(self, condition: Function) -> Truth:
        value = self._returns(condition)
        return either(*[both(each.when, each.term == 1) for each in value if each.kind == "bool"])

    def forbids(self, condition: Function) -> Truth:
        """It says no, rather than failing to say anything."""
        value = self._returns(condition)
        answers = [each.when for each in value if each.kind in ("bool", "text")]
        return both(either(*answers), no(self.holds(condition)))

    def number(self, source: Function | str) -> Number:
        """What a function returns, or an argument holds, as an amount or a limit."""
        symbols, is_argument = self._symbols, isinstance(source, str)
        value = self.argument(source) if isinstance(source, str) else self._returns(source)
        valid, term = [], z3.IntVal(0)
        for atom in value:
            own, when = atom.term, atom.when
            if atom.kind == "object" or (atom.kind == "text" and is_argument):
                of = symbols.identity([atom])
                is_number = symbols.apply(("is a number", is_argument), BOOL, of)
                when = both(when, atom.shape not in ("json", "sized") and is_number)
                own = symbols.apply(("as a number", is_argument), REAL, of)
            elif atom.kind not in ("int", "float", "decimal"):
                continue
            if when is not False:
                valid.append(when)
                term = choose(when, own, term)
        return Number(either(*valid), term)

    def _returns(self, function: Function) -> Value:
        key = f"{function.id} {id(function.run)}"
        if key not in self._returned:
            annotated, given = hints_of(function), {}
            for each in function.parameters:
                hint = annotated.get(each.name)
                if each.fact:
                    given[each.name] = self._fact(each.fact, hint)
                else:
                    given[each.name] = self._parameter(function, each.name, hint)
            is_given = both(*[either(*[a.when for a in value]) for value in given.values()])
            self.is_judged = both(self.is_judged, is_given)
            classes = [*self._run.question.classes, *outer.classes_in(annotated.values())]
            value, has_unknowns, constants = translate(function.run, given, classes, self._symbols)
            self._run.has_unknowns |= has_unknowns
            self._run.constants |= constants
            self._returned[key] = only(is_given, value)
        return self._returned[key]

    def _parameter(self, function: Function, name: str, hint: Any) -> Value:
        symbols, atoms = self._symbols, list[Atom]()
        for atom in self.argument(name):
            if hint is None or _stays(atom, hint):
                atoms.append(atom)
                continue
            key, of = ("converted", _named(hint), self.offered), [symbols.identity([atom])]
            is_read = both(atom.when, symbols.apply(key, BOOL, *of))
            atoms += only(is_read, self._run.shapes.result(hint, key, of))
            self._run.has_unknowns = True
        assert function.run is not None
        # A wrapper shows the signature of what it wraps, but runs with its own defaults.
        own = inspect.signature(function.run, follow_wrapped=False).parameters.get(name)
        default = (own or inspect.signature(function.run).parameters[name]).default
        if default is not inspect.Parameter.empty:
            steady = outer.Steadiness([]).holds([default], [])
            key_of_default = id(default) if steady else symbols.new_name()
            unknown = symbols.anything(
                ("default", key_of_default), (), "made" if steady else "unsteady"
            )
            value = (symbols.constant(default),) if outer.is_frozen(default) else unknown
            atoms += only(no(self.has(name)), value)
        return symbols.merged(atoms)

    def _fact(self, fact: Fact, hint: Any) -> Value:
        """No alternative holds if the fact is missing, or cannot be read."""
        run, symbols, (number, now, session) = self._run, self._symbols, self._moment
        if fact.kind == "label":
            return run.label(fact.name, session)
        if fact.kind == "deps":
            return symbols.anything(symbols.new_name(), (), "unsteady")
        own = symbols.atom("object", (fact, number), ())
        if not fact.tools:
            return (own._replace(shape="sized") if fact.kind == "said" else own,)
        index = run.question.watches.index(fact)
        key = [self.part(each) for each in run.question.parts(fact, self.offered.name)]
        if fact.kind == "history":
            is_open = symbols.apply(("unresolved", fact, number), BOOL)
            symbols.wishes.append(is_open)
            is_missing = both(run.store.read((index, "doubt"), key) != 0, is_open)
            count = run.store.total((index, "count"), key, now, fact.within)
            return (own._replace(when=no(is_missing), term=count, shape="sized"),)
        result = run.store.read((index, "result"), key)
        is_fresh = not fact.within or run.store.read((index, "at"), key) > now - fact.within
        tools = [
            each.tool for each in run.question.subject.tools if fact.column(each.name) is not None
        ]
        sources = [each for each in tools if fact.column(each.spec.name) not in fact.undoing]
        types = {
            _named(h): h for h in ([hint] if hint is not None else [t.returns for t in sources])
        }
        options = [self._result(each, result) for each in types.values()] or [()]
        return only(both(result != 0, is_fresh), symbols.one_of(options, tuple(types), [result]))

    def _result(self, hint: Any, result: Term) -> Value:
        key = ("result", _named(hint))
        self._symbols.wishes.append(is_read := self._symbols.apply(key, BOOL, result))
        self._run.results.append((result, value := self._run.shapes.result(hint, key, [result])))
        return only(is_read, value)

    def _key(self, *words: str) -> tuple[Any, ...]:
        return (*words, self._moment.number, self.offered)


def _is_real(atom: Atom) -> bool:
    return atom.kind in ("float", "decimal")


def _named(hint: Any) -> Any:
    """Equal hints may differ, as `int | float` does from `float | int`."""
    return repr(hint), id(hint) if isinstance(hint, type) else tuple(map(_named, get_args(hint)))


def _stays(atom: Atom, hint: Any) -> bool:
    """Whether an annotation on the function's parameter leaves this argument as it is."""
    if atom.kind == "object":
        is_own = isinstance(atom.shape, Record) and atom.shape.hint is hint
        return (is_own and not hints.is_typed_dict(hint)) or type(atom.constant) is hint
    members = hints.members_of(hint)
    if any(hints.notes_of(each) for each in hints.walk(hint)) or any(map(get_origin, members)):
        return False
    kinds = {KIND_OF.get(each) for each in members}
    is_exact = atom.kind != "decimal" or len(members) == 1
    return is_exact and atom.kind in kinds and len(kinds - {"none"}) <= 1
