"""Python values as formulas.

A value is a list of alternatives, each with the condition under which it is the one. That keeps
Python's types apart, so that each operator can say what Python does for each pair of them.

A float stands for the number that a sum counts it as, such as 0.1. That keeps floats in order,
among themselves and among whole numbers, so comparing them is exact. Arithmetic on them is not.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import z3

from rho_fsm.rules.amounts import exact

Term: TypeAlias = Any  # An expression of z3, which has no type annotations.
Truth: TypeAlias = Any  # A formula, or one of Python's own booleans where that is known.

# "endless" is a float or a decimal that is not finite. Its term is its sign, or 0 for NaN.
Kind: TypeAlias = Literal["none", "bool", "int", "float", "decimal", "endless", "text", "object"]
# What is known of an object: nothing, that it has a length, or that it is a JSON list or object.
Shape: TypeAlias = Literal["unknown", "sized", "json"] | Hashable
# An object that a function made may be an iterator, and "unsteady" ones may change at any time.
Origin: TypeAlias = Literal["given", "made", "kept", "unsteady"]

INT, REAL, BOOL = z3.IntSort(), z3.RealSort(), z3.BoolSort()
KINDS: tuple[Kind, ...] = ("none", "bool", "int", "float", "decimal", "endless", "text", "object")
NUMBERS = ("bool", "int", "float", "decimal")
FIRST_NAME = -(10**9)  # Constants are numbered from here down. Any other text is its own digits.


class Atom(NamedTuple):
    when: Truth
    kind: Kind
    term: Term = None  # A number, a text's number, or an object's length if that is known.
    # Equal only for values that nothing can tell apart, unlike 0.0 and -0.0. None if `term` is.
    identity: Term = None
    shape: Shape = "unknown"
    origin: Origin = "given"
    constant: Any = ...


Value: TypeAlias = tuple[Atom, ...]


def both(*parts: Truth) -> Truth:
    if any(each is False for each in parts):
        return False
    rest = [each for each in parts if each is not True]
    return True if not rest else rest[0] if len(rest) == 1 else _joined(z3.Z3_mk_and, rest)


def either(*parts: Truth) -> Truth:
    if any(each is True for each in parts):
        return True
    rest = [each for each in parts if each is not False]
    return False if not rest else rest[0] if len(rest) == 1 else _joined(z3.Z3_mk_or, rest)


def _joined(make: Any, parts: list[Truth]) -> Truth:
    """As `z3.And` or `z3.Or`, whose conversions take most of a proof's time."""
    context, items = parts[0].ctx, (z3.Ast * len(parts))(*[each.ast for each in parts])
    return z3.BoolRef(make(context.ref(), len(parts), items), context)


def no(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else z3.Not(truth)


def implies(premise: Truth, conclusion: Truth) -> Truth:
    return either(no(premise), conclusion)


def choose(when: Truth, then: Any, otherwise: Any) -> Term:
    if isinstance(when, bool) or then is otherwise:
        return otherwise if when is False else then
    return z3.If(when, then, otherwise)


def only(when: Truth, value: Value) -> Value:
    return tuple([a._replace(when=w) for a in value if (w := both(when, a.when)) is not False])


def boolean(truth: Truth, when: Truth = True) -> Atom:
    if isinstance(truth, bool):
        return Atom(when, "bool", z3.IntVal(int(truth)), constant=truth)
    return Atom(when, "bool", z3.If(truth, 1, 0))


def is_finite(value: Any) -> bool:
    return value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)


def real(value: float | Decimal | Fraction) -> Term:
    return z3.RealVal(exact(value) if isinstance(value, float) else Fraction(value))


def _key_of(thing: Any) -> Hashable:
    if type(thing) is tuple:
        return tuple(map(_key_of, thing))
    return repr(thing) if type(thing) in (str, int, float, Decimal) else id(thing)


class Symbols:
    """Makes the unknowns of one query, and collects what is known of them.

    Horn clauses can have no unknown functions and no products of unknowns. With `flat`, each use of
    one is a variable, and what defines a product is kept apart in `nonlinear`.
    """

    def __init__(self, flat: bool) -> None:
        self.flat = flat
        self.variables: list[Term] = []
        self.facts: list[Truth] = []
        self.nonlinear: list[Truth] = []
        self.wishes: list[Truth] = []  # What makes an example likely to replay.
        self.leaves: list[Term] = []  # The numbers and texts that an example is made of.
        self.fields: list[tuple[Atom, str, Truth, Value]] = []  # Those that were read, if present.
        self.lengths: list[tuple[Atom, Term]] = []
        self.texts: dict[int, str] = {}
        self._numbers: dict[Hashable, int] = {}
        self._kept: list[Any] = []  # So that no `id` is used again.
        self._functions: dict[Hashable, Any] = {}
        self._uses: dict[Hashable, dict[tuple[int, ...], tuple[Sequence[Term], Term]]] = {}

    def assume(self, truth: Truth) -> None:
        """It must be true of the real values, or a proof would mean nothing."""
        if truth is not True:
            self.facts.append(truth)

    def fresh(self, sort: Any = INT) -> Term:
        self.variables.append(term := z3.Const(f"v{len(self.variables)}", sort))
        return term

    def new_name(self) -> Hashable:
        self._kept.append(name := object())
        return name

    def apply(self, name: Hashable, sort: Any, *arguments: Term) -> Term:
        """An unknown function of whole numbers."""
        uses = self._uses.setdefault(name := (name, sort.kind(), len(arguments)), {})
        if (key := tuple([each.get_id() for each in arguments])) in uses:
            return uses[key][1]
        if self.flat or not arguments:
            term = self.fresh(sort)
            for others, other in uses.values():
                same = both(*[a == b for a, b in zip(arguments, others, strict=True)])
                self.assume(implies(same, term == other))
        else:
            if name not in self._functions:
                sorts = [INT] * len(arguments)
                self._functions[name] = z3.Function(f"f{len(self._functions)}", *sorts, sort)
            term = self._functions[name](*arguments)
        uses[key] = arguments, term
        return term

    def product(self, term: Term) -> Term:
        """Stands for a term that is not linear."""
        if not self.flat:
            return term
        self._kept.append(term)
        variable = self.apply(("product", term.get_id()), term.sort())
        self.nonlinear.append(variable == term)
        return variable

    def number_of(self, thing: Any) -> Term:
        if (key := _key_of(thing)) not in self._numbers:
            self._numbers[key] = FIRST_NAME - len(self._numbers)
            self._kept.append(thing)
            if type(thing) is str:
                self.texts[self._numbers[key]] = thing
        return z3.IntVal(self._numbers[key])

    def constant(self, value: Any, when: Truth = True) -> Atom:
        kind = type(value)
        if kind is bool:
            return boolean(value, when)
        if kind is int and value.bit_length() < 4000:
            return Atom(when, "int", z3.IntVal(value), constant=value)
        number = self.number_of(value)
        if kind is str:
            return Atom(when, "text", number, constant=value)
        if kind not in (float, Decimal):
            return Atom(when, "none" if value is None else "object", None, number, constant=value)
        if not is_finite(value):
            sign = 0 if str(value).lower().count("nan") else 1 if value > 0 else -1
            return Atom(when, "endless", z3.IntVal(sign), number, constant=value)
        if kind is Decimal and abs(value.adjusted()) > 1000:
            return Atom(when, "object", None, number, constant=value)
        name: Kind = "float" if kind is float else "decimal"
        return Atom(when, name, real(value), number, constant=value)

    def identity(self, value: Iterable[Atom]) -> Term:
        result = None
        for atom in value:
            own = atom.identity
            own = self.apply(("boxed", atom.kind), INT, atom.term) if own is None else own
            result = own if result is None else choose(atom.when, own, result)
        return z3.IntVal(0) if result is None else result

    def atom(self, kind: Kind, name: Hashable, of: Sequence[Term]) -> Atom:
        """Any value of one kind, as a function of `of`."""
        if kind == "none":
            return self.constant(None)
        if kind == "bool":
            return boolean(self.apply((name, kind), BOOL, *of))
        if kind in ("int", "text"):
            return Atom(True, kind, self.apply((name, kind), INT, *of))
        identity = self.apply((name, "identity"), INT, *of)
        if kind == "object":
            return Atom(True, kind, None, identity)
        term = self.apply((name, kind), INT if kind == "endless" else REAL, *of)
        if kind == "endless":
            self.assume(both(term >= -1, term <= 1))
        return Atom(True, kind, term, identity)

    def one_of(self, options: Sequence[Value], name: Hashable, of: Sequence[Term]) -> Value:
        if len(options) == 1:
            return options[0]
        chosen = self.apply((name, "which", len(options)), INT, *of)
        self.assume(both(chosen >= 0, chosen < len(options)))
        return tuple([atom for at, each in enumerate(options) for atom in only(chosen == at, each)])

    def anything(self, name: Hashable, of: Sequence[Term], origin: Origin = "given") -> Value:
        atoms = [self.atom(kind, name, of) for kind in KINDS]
        atoms[-1] = atoms[-1]._replace(origin=origin)
        return self.one_of([(each,) for each in atoms], name, of)

    def length(self, atom: Atom) -> Term:
        """Of a text, or of an object that has one."""
        if atom.kind == "object" and atom.term is not None:
            return atom.term
        is_text = atom.kind == "text"
        length = self.apply(("length", is_text), INT, atom.term if is_text else atom.identity)
        self.assume(length >= 0)
        if is_text:
            self.assume((length == 0) == (atom.term == self.number_of("")))
            for number, text in self.texts.items():
                self.assume(implies(atom.term == number, length == len(text)))
        self.lengths.append((atom, length))
        self.wishes.append(length <= 2000)
        return length

    def merged(self, atoms: Iterable[Atom]) -> Value:
        """The same value, with one alternative for each kind of number or text."""
        found: dict[Hashable, Atom] = {}
        for at, atom in enumerate(atoms):
            if atom.when is False:
                continue
            key = at if atom.kind == "object" else atom.kind
            if (old := found.get(key)) is not None:
                term = choose(atom.when, atom.term, old.term)
                identity = choose(atom.when, atom.identity, old.identity)
                atom = (
                    old if atom.kind == "none" else Atom(True, atom.kind, term, identity)
                )._replace(when=either(old.when, atom.when))
            found[key] = atom
        return tuple(found.values())
