"""What Python's operators do, for each kind of value. Whatever is not exact here is unknown."""

import ast
import decimal
import enum
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import z3

from rho_fsm.rules.proof.values.shapes import Record, Shapes
from rho_fsm.rules.proof.values.symbols import (
    BOOL,
    NUMBERS,
    Atom,
    Kind,
    Symbols,
    Term,
    Truth,
    Value,
    boolean,
    both,
    either,
    implies,
    no,
    only,
)

Operator = Callable[[Any, Any], Any]

ORDERS: dict[type, Operator] = {ast.Lt: operator.lt, ast.LtE: operator.le}
ORDERS |= {ast.Gt: operator.gt, ast.GtE: operator.ge}
_PLAIN: dict[type, Operator] = {ast.Add: operator.add, ast.Sub: operator.sub}
_PLAIN |= {ast.Mult: operator.mul, ast.Div: operator.truediv}
_TYPES: dict[Kind, tuple[type, ...]] = {"none": (type(None),), "bool": (bool,), "int": (int,)}
_TYPES |= {"float": (float,), "decimal": (decimal.Decimal,), "text": (str,)}
_TYPES |= {"endless": (float, decimal.Decimal), "object": (list, dict)}
_ROUNDING = Fraction(1, 10**14)  # Far more than one operation loses, of its size plus one.
_HUGE = 10**300


class Operators:
    """Evaluates under the condition `path`, and collects in `raised` when an exception comes."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.shapes = symbols, Shapes(symbols)
        self.path: Truth = True
        self.raised: Truth = False
        self.has_unknowns = False
        # Code that is not understood may have changed what lies outside, or the given objects.
        self.disturbed = self.objects_disturbed = False

    @contextmanager
    def under(self, when: Truth) -> Iterator[None]:
        before, self.path = self.path, both(self.path, when)
        yield
        self.path = before

    def fail(self, when: Truth = True) -> Value:
        self.raised = either(self.raised, both(self.path, when))
        return ()

    def unknown(
        self, name: Hashable, read: Sequence[Value], steady: bool = True, is_bool: bool = False
    ) -> Value:
        """An unknown function of what it reads, which may raise. Unless steady, it is anything."""
        symbols, self.has_unknowns = self.symbols, True
        steady = steady and not any(self.is_unsteady(atom) for each in read for atom in each)
        name = name if steady else symbols.new_name()
        of = [symbols.identity(each) for each in read] if steady else []
        self.fail(symbols.apply((name, "raises"), BOOL, *of))
        if is_bool and steady:
            return (symbols.atom("bool", name, of),)
        return symbols.anything(name, of, "made" if steady else "unsteady")

    def is_unsteady(self, atom: Atom) -> bool:
        is_changing = self.objects_disturbed or (self.disturbed and atom.origin != "given")
        is_object = atom.kind == "object" and atom.constant is ...
        return is_object and (is_changing or atom.origin == "unsteady")

    def each(self, value: Value, act: Callable[[Atom], Value]) -> Value:
        atoms: list[Atom] = []
        for atom in value:
            with self.under(atom.when):
                atoms += only(atom.when, act(atom._replace(when=True)))
        return self.symbols.merged(atoms)

    def pairs(self, left: Value, right: Value, act: Callable[[Atom, Atom], Value]) -> Value:
        return self.each(left, lambda a: self.each(right, lambda b: act(a, b)))

    def truth(self, value: Value) -> Truth:
        truths = []
        for atom in value:
            with self.under(atom.when):
                truths.append(both(atom.when, self._truth(atom._replace(when=True))))
        return either(*truths)

    def _truth(self, atom: Atom) -> Truth:
        if atom.constant is not ... and atom.kind != "object":
            return bool(atom.constant)
        if atom.kind in NUMBERS:
            return atom.term != 0
        if atom.kind == "text":
            return atom.term != self.symbols.number_of("")
        if atom.kind != "object":
            return atom.kind == "endless"
        if self._is_sized(atom):
            return self.symbols.length(atom) != 0
        found = self.unknown("truth", [(atom,)], is_bool=True)
        return either(*[both(each.when, each.term == 1) for each in found if each.kind == "bool"])

    def _is_sized(self, atom: Atom) -> bool:
        is_container = atom.kind == "object" and atom.shape in ("json", "sized")
        return atom.kind == "text" or (is_container and not self.is_unsteady(atom))

    def length(self, atom: Atom) -> Value:
        if type(atom.constant) in (str, tuple, frozenset):
            return (self.symbols.constant(len(atom.constant)),)
        if self._is_sized(atom):
            return (Atom(True, "int", self.symbols.length(atom)),)
        if atom.kind != "object":
            return self.fail()
        found = tuple([each for each in self.unknown("length", [(atom,)]) if each.kind == "int"])
        self.fail(no(both(found[0].when, found[0].term >= 0)))
        return found

    # Comparisons

    def compare(self, op: type, a: Atom, b: Atom) -> Value:
        """`op` is `ast.Eq` or one of `ORDERS`."""
        act, kinds = ORDERS.get(op, operator.eq), {a.kind, b.kind}
        if a.constant is not ... and b.constant is not ... and kinds != {"float", "decimal"}:
            return self._folded(act, a.constant, b.constant)
        if kinds <= {*NUMBERS, "endless"}:
            return self._compare_numbers(op, a, b)
        if kinds == {"text"} and op is ast.Eq:
            return (boolean(a.term == b.term),)
        if kinds == {"text"}:
            return (self.symbols.atom("bool", op, [a.term, b.term]),)
        objects = [each for each in (a, b) if each.kind == "object"]
        if len(objects) == 2 or (objects and not self._is_sized(objects[0])):
            return self.unknown(op, [(a,), (b,)], is_bool=True)
        return (boolean(kinds == {"none"}),) if op is ast.Eq else self.fail()

    def _compare_numbers(self, op: type, a: Atom, b: Atom) -> Value:
        act, kinds = ORDERS.get(op, operator.eq), {a.kind, b.kind}
        if "endless" in kinds:
            is_nan = either(*[each.term == 0 for each in (a, b) if each.kind == "endless"])
            of = [self.symbols.identity([each]) for each in (a, b)]
            self.fail(
                both(is_nan, self.symbols.apply((op, "signals"), BOOL, *of))
            )  # A decimal may.
            signs = [each.term if each.kind == "endless" else 0 for each in (a, b)]
            return (boolean(both(no(is_nan), act(*signs))),)
        if kinds == {"float", "decimal"}:  # They are compared by the float's binary value.
            return self.unknown(op, [(a,), (b,)], is_bool=True)
        return (boolean(act(a.term, b.term)),)

    def identical(self, a: Atom, b: Atom) -> Value:
        if a.kind != b.kind or a.kind == "none":
            return (boolean(a.kind == b.kind),)
        if a.kind == "bool":
            return (boolean(a.term == b.term),)
        if all(isinstance(each.constant, enum.Enum) for each in (a, b)):
            return (boolean(a.constant is b.constant),)
        return (boolean(self.symbols.fresh(BOOL)),)

    def contains(self, item: Atom, box: Atom) -> Value:
        is_listed = type(box.constant) in (tuple, frozenset)
        members = [self.symbols.constant(each) for each in box.constant] if is_listed else []
        is_scalar = item.kind not in ("object", "endless") or item.constant is not ...
        if not (is_listed and is_scalar) or any(each.kind == "endless" for each in members):
            steady = box.origin != "kept"  # A search uses up an iterator.
            found = self.unknown("in", [(item,), (box,)], steady, is_bool=True)
            return (boolean(self.truth(found)),)
        if item.constant is not ...:
            return self._folded(operator.contains, box.constant, item.constant)
        members.sort(key=lambda each: repr(each.constant))
        equal = [self.truth(self.compare(ast.Eq, item, each)) for each in members]
        return (boolean(either(*equal)),)

    # Arithmetic

    def compute(self, op: type, a: Atom, b: Atom) -> Value:
        kinds = {a.kind, b.kind}
        if kinds <= {"bool", "int"} and (whole := self._whole(op, a, b)) is not None:
            return (Atom(True, "int", whole),)
        if kinds <= {*NUMBERS} and op in _PLAIN and kinds != {"float", "decimal"}:
            is_precise = min(decimal.getcontext().prec, decimal.DefaultContext.prec) >= 17
            if "decimal" not in kinds or is_precise:
                return self._rounded(op, a, b, "decimal" if "decimal" in kinds else "float")
        is_refused = "none" in kinds or ("text" in kinds and op in (ast.Sub, ast.Div, ast.FloorDiv))
        if op is ast.Add and len(kinds) == 2 and "text" in kinds:
            is_refused = True
        is_json = all(each.kind != "object" or self._is_sized(each) for each in (a, b))
        if is_json and op is not ast.Mod and (is_refused or _mixes_containers(op, kinds)):
            return self.fail()
        return self.unknown(op, [(a,), (b,)])

    def _whole(self, op: type, a: Atom, b: Atom) -> Term:
        x, y = a.term, b.term
        if op in (ast.Add, ast.Sub):
            return _PLAIN[op](x, y)
        if op is ast.Mult:
            return self._times(x, y)
        if op is ast.Pow and type(a.constant) is type(b.constant) is int:
            is_small = 0 <= b.constant * max(a.constant.bit_length(), 1) < 4000
            return z3.IntVal(a.constant**b.constant) if is_small else None
        if op not in (ast.FloorDiv, ast.Mod):
            return None
        self.fail(y == 0)
        # z3 rounds so that the remainder is never negative, and Python rounds down.
        floor = self._linear(z3.If(y > 0, x / y, -x / -y), y)
        return floor if op is ast.FloorDiv else x - self._times(y, floor)

    def _times(self, x: Term, y: Term) -> Term:
        return self._linear(x * y, x, y)

    def _linear(self, term: Term, *factors: Term) -> Term:
        """The term is linear if one of these is a number other than zero."""
        values = [z3.simplify(each) for each in factors]
        numbers = [each for each in values if z3.is_int_value(each) or z3.is_rational_value(each)]
        is_linear = any(str(each) != "0" for each in numbers)
        return z3.simplify(term) if is_linear else self.symbols.product(term)

    def _rounded(self, op: type, a: Atom, b: Atom, kind: Kind) -> Value:
        """The result is near the exact one, unless it overflows."""
        symbols, x, y = self.symbols, _as_real(a.term), _as_real(b.term)
        is_bounded: Truth = True
        if op is ast.Div:
            self.fail(y == 0)
            exact, is_bounded = self._linear(x / y, y), abs(y) * _HUGE >= 1
        else:
            exact = self._times(x, y) if op is ast.Mult else _PLAIN[op](x, y)
        size = abs(x) + abs(y) if op in (ast.Add, ast.Sub) else abs(exact)
        of = [symbols.identity([each]) for each in (a, b)]
        result, endless = symbols.atom(kind, op, of), symbols.atom("endless", op, of)
        is_huge = either(no(is_bounded), *[abs(each) > _HUGE for each in (x, y, exact)])
        self.fail(both(is_huge, symbols.apply((op, "raises"), BOOL, *of)))
        overflows = both(is_huge, symbols.apply((op, "overflows"), BOOL, *of))
        is_near = abs(result.term - exact) <= (size + 1) * z3.RealVal(_ROUNDING)
        if op in (ast.Add, ast.Sub):  # Rounding never carries a sum past zero.
            sides = implies(exact <= 0, result.term <= 0), implies(exact >= 0, result.term >= 0)
            is_near = both(is_near, *sides)
        sign = both(abs(exact) > _HUGE, endless.term == z3.If(exact > 0, 1, -1))
        is_computed = both(self.path, no(self.raised), is_bounded)
        symbols.assume(implies(is_computed, z3.If(overflows, sign, is_near)))
        symbols.wishes.append(implies(self.path, both(no(is_huge), result.term == exact)))
        return result._replace(when=no(overflows)), endless._replace(when=overflows)

    def negative(self, atom: Atom) -> Value:
        if atom.constant is not ... and atom.kind in ("bool", "int", "float"):
            return (self.symbols.constant(-atom.constant),)
        if atom.kind == "float":
            identity = self.symbols.atom("object", "negative", [atom.identity]).identity
            return (Atom(True, "float", -atom.term, identity),)
        if atom.kind in ("bool", "int"):
            return (Atom(True, "int", -atom.term),)
        if atom.kind == "decimal":
            return self._with_sign("negative", atom, -atom.term)
        return self.unknown("negative", [(atom,)])

    def absolute(self, atom: Atom) -> Value:
        if atom.kind == "float":
            identity = self.symbols.atom("object", "absolute", [atom.identity]).identity
            return (Atom(True, "float", abs(atom.term), identity),)
        if atom.kind in ("bool", "int"):
            return (Atom(True, "int", abs(atom.term)),)
        if atom.kind == "decimal":
            return self._with_sign("absolute", atom, abs(atom.term))
        return self.unknown("absolute", [(atom,)])

    def _with_sign(self, name: str, atom: Atom, term: Term) -> Value:
        """Changing a decimal's sign rounds it, as adding zero would."""
        identity = self.symbols.atom("object", name, [self.symbols.identity([atom])]).identity
        unrounded = Atom(True, "decimal", term, identity)
        return self.compute(ast.Add, unrounded, self.symbols.constant(0))

    def _folded(self, act: Operator, a: Any, b: Any) -> Value:
        try:
            return (self.symbols.constant(act(a, b)),)
        except Exception:
            return self.fail()

    # Fields

    def attribute(self, atom: Atom, name: str, steady: bool) -> Value:
        """`steady` says whether a property of that name can be trusted to be."""
        is_of_enum = isinstance(atom.constant, enum.Enum) and name in ("name", "value")
        if is_of_enum and type(value := getattr(atom.constant, name)) in (str, int):
            return (self.symbols.constant(value),)
        if not self.is_unsteady(atom) and (found := self.shapes.field(atom, name, by_key=False)):
            return found[1]
        is_known = atom.kind != "object" or atom.shape == "json"
        if is_known and not any(hasattr(each, name) for each in _TYPES[atom.kind]):
            return self.fail()
        if atom.kind == "object" and not steady:  # A property may change anything.
            self.disturbed = True
            self.objects_disturbed |= atom.origin != "unsteady"
        return self.unknown(("attribute", name), [(atom,)], steady)

    def item(self, atom: Atom, key: str, default: Value | None) -> Value:
        """`atom[key]`, or `atom.get(key, default)`."""
        if atom.kind != "object":
            return self.fail()
        if self.is_unsteady(atom) or not (found := self.shapes.field(atom, key, by_key=True)):
            steady = default is None or not isinstance(atom.shape, Record)
            return self.unknown(("item", key, default is None), [(atom,), default or ()], steady)
        has, value = found
        if default is None:
            self.fail(no(has))
        elif atom.shape == "json":
            self.fail(both(no(has), self.symbols.apply("is a list", BOOL, atom.identity)))
        return (*only(has, value), *only(no(has), default or ()))


def _mixes_containers(op: type, kinds: set[Kind]) -> bool:
    """Whether a list or a dict meets a number or a text in a way that Python refuses."""
    return "object" in kinds and len(kinds) == 2 and op in (ast.Add, ast.Sub, ast.Div, ast.FloorDiv)


def _as_real(term: Term) -> Term:
    return z3.ToReal(term) if term.is_int() else term
