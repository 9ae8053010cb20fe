"""Turns a user's function into a formula for what it returns.

A part that is not understood is an unknown function of the values that it reads. If it may give
another answer for the same values, or may change something, it is anything at all.
"""

import ast
import copy
import enum
import inspect
from collections.abc import Hashable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from rho_fsm.rules.proof.values import outer
from rho_fsm.rules.proof.values.operators import ORDERS, Operators
from rho_fsm.rules.proof.values.symbols import (
    BOOL,
    Atom,
    Symbols,
    Truth,
    Value,
    boolean,
    both,
    either,
    no,
    only,
)

_CHANGES_NAMES = (ast.NamedExpr, ast.Global, ast.Nonlocal, ast.Delete, ast.Yield, ast.YieldFrom)
_RUNS_CODE = (ast.Call, ast.Await, ast.stmt, ast.comprehension)


class Translated(NamedTuple):
    value: Value  # No alternative holds if the function raises.
    has_unknowns: bool
    constants: dict[str, Any]  # The outer variables that are taken to keep their values.


def translate(
    run: Any, given: dict[str, Value], classes: Sequence[type], symbols: Symbols
) -> Translated:
    """`classes` are all that the given values may hold, at any depth."""
    return _Translator(run, classes, symbols).call(given)


class _Translator:
    def __init__(self, run: Any, classes: Sequence[type], symbols: Symbols) -> None:
        self._run, self._symbols, self._ops = run, symbols, Operators(symbols)
        self._classes = classes
        self._names: dict[str, Value] = {}
        self._given: dict[str, Value] = {}
        self._returned: list[Atom] = []
        self._constants: dict[str, Any] = {}

    def call(self, given: dict[str, Value]) -> Translated:
        ops, source = self._ops, outer.source_of(self._run)
        self._given, self._names = given, dict(given)
        taken = source and [each.arg for each in (*source.args.args, *source.args.kwonlyargs)]
        nodes = ast.walk(source) if source else ()
        if not source or taken != list(given) or any(isinstance(n, _CHANGES_NAMES) for n in nodes):
            self._returned += ops.unknown("", [], steady=False)
        else:
            body = [ast.Return(source.body)] if isinstance(source, ast.Lambda) else source.body
            self._block([*body, ast.Return(None)])
        ops.path = True
        value = ops.each(tuple(self._returned), self._awaited)
        return Translated(only(no(ops.raised), value), ops.has_unknowns, self._constants)

    def _awaited(self, atom: Atom) -> Value:
        """The engine awaits what a function returns, if it can be awaited."""
        is_unknown = atom.kind == "object" and atom.shape == "unknown" and atom.constant is ...
        return self._ops.unknown("await", [(atom,)]) if is_unknown else (atom,)

    # Statements. Each leaves in `path` the condition under which the next one is reached.

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self._ops.path is not False:
                self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        ops = self._ops
        match node:
            case ast.Return(value):
                returned = self._value(value) if value else (self._symbols.constant(None),)
                self._returned += only(ops.path, returned)
                ops.path = False
            case ast.Raise():
                ops.fail()
                ops.path = False
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if (
                value
            ):
                self._bind(name, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, op, value) if self._is_scalar(name):
                self._bind(name, self._value(ast.BinOp(target, op, value)))
            case ast.If(test, body, orelse):
                self._branch(ops.truth(self._value(test)), body, orelse)
            case ast.Expr(value):
                self._value(value)
            case ast.Pass():
                pass
            case _:
                self._unknown_statement(node)

    def _bind(self, name: str, value: Value) -> None:
        self._names[name] = tuple(
            [each._replace(origin="kept") if each.origin == "made" else each for each in value]
        )

    def _is_scalar(self, name: str) -> bool:
        return all(each.kind != "object" for each in self._names.get(name, ()))

    def _branch(self, test: Truth, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        ops, before, path, ends = self._ops, self._names, self._ops.path, []
        for when, block in ((test, body), (no(test), orelse)):
            self._names, ops.path = dict(before), both(path, when)
            self._block(block)
            ends += [(when, self._names, ops.path)] if ops.path is not False else []
        ops.path, self._names = either(*[each for _, _, each in ends]), dict(before)
        for name in {name: None for _, names, _ in ends for name in names}:
            if any(names.get(name) is not before.get(name) for _, names, _ in ends):
                atoms = [a for when, names, _ in ends for a in only(when, names.get(name, ()))]
                self._names[name] = self._symbols.merged(atoms)

    def _unknown_statement(self, node: ast.stmt) -> None:
        """It may raise, return, or give the names that it binds any values."""
        ops, symbols = self._ops, self._symbols
        name, read, steady = self._describe(node)
        returns = [each.value for each in ast.walk(node) if isinstance(each, ast.Return)]
        value = ops.unknown(name, read, steady)
        of = [symbols.identity(each) for each in read] if steady else []
        name = name if steady else symbols.new_name()
        if returns:
            if all(isinstance(each, ast.Constant | ast.JoinedStr) for each in returns):
                options = [
                    symbols.constant(each.value)
                    if isinstance(each, ast.Constant)
                    else symbols.atom("text", name, of)
                    for each in returns
                ]
                value = symbols.one_of([(each,) for each in options], (name, "returned"), of)
            is_returning = symbols.apply((name, "returns"), BOOL, *of)
            self._returned += only(both(ops.path, is_returning), value)
            ops.path = both(ops.path, no(is_returning))
        for at, bound in enumerate(_bound_in(node)):
            is_bound = symbols.apply((name, at, "bound"), BOOL, *of)
            value = symbols.anything((name, at), of, "kept" if steady else "unsteady")
            self._names[bound] = only(is_bound, value)

    # Expressions

    def _value(self, node: ast.expr) -> Value:
        ops, symbols = self._ops, self._symbols
        if (constant := self._constant(node)) is not ...:
            return (symbols.constant(constant),)
        match node:
            case ast.Name(name):
                value = self._read(name)
                if name in self._names and value is not self._given.get(name):
                    ops.fail(no(either(*[each.when for each in value])))  # It may be unbound.
                return value
            case ast.BoolOp(op, [first, *rest]):
                value = self._value(first)
                goes_on = ops.truth(value) if isinstance(op, ast.And) else no(ops.truth(value))
                if isinstance(op, ast.And):  # What is false is not something to await.
                    value = tuple(
                        [a._replace(shape="falsy") if a.shape == "unknown" else a for a in value]
                    )
                later = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
                return self._either(goes_on, later, value)
            case ast.IfExp(test, body, orelse):
                with ops.under(no(truth := ops.truth(self._value(test)))):
                    otherwise = self._value(orelse)
                return self._either(truth, body, otherwise)
            case ast.UnaryOp(ast.Not(), operand):
                return (boolean(no(ops.truth(self._value(operand)))),)
            case ast.UnaryOp(ast.USub(), operand):
                return ops.each(self._value(operand), ops.negative)
            case ast.BinOp(left, op, right):
                return ops.pairs(
                    self._value(left), self._value(right), partial(ops.compute, type(op))
                )
            case ast.Compare(left, comparisons, rights):
                return self._chain(self._value(left), list(zip(comparisons, rights, strict=True)))
            case ast.Attribute(owner, name) if not self._is_outer(owner) and name[:2] != "__":
                value = self._value(owner)
                steady = outer.Steadiness([name]).holds([], self._classes)
                return ops.each(value, lambda atom: ops.attribute(atom, name, steady))
            case ast.Subscript(owner, ast.Constant(str(key))) if not self._is_outer(owner):
                return ops.each(self._value(owner), lambda atom: ops.item(atom, key, None))
            case ast.Call(function, arguments, []) if known := self._call(function, arguments):
                return known[0]
        name_of_part, read, steady = self._describe(node)
        if isinstance(node, ast.JoinedStr):
            texts = [
                each for each in ops.unknown(name_of_part, read, steady) if each.kind == "text"
            ]
            return (texts[0]._replace(when=True),)
        is_bool = outer.gives_bool(node, self._function_named)
        return ops.unknown(name_of_part, read, steady, is_bool)

    def _either(self, when: Truth, node: ast.expr, otherwise: Value) -> Value:
        with self._ops.under(when):
            value = self._value(node) if when is not False else ()
        return self._symbols.merged((*only(when, value), *only(no(when), otherwise)))

    def _chain(self, left: Value, rest: list[tuple[ast.cmpop, ast.expr]]) -> Value:
        ops, (op, node) = self._ops, rest[0]
        if isinstance(op, ast.In | ast.NotIn) and len(rest) == 1:
            # Nothing can change a list or a set that is written in place.
            node = (
                ast.Tuple(node.elts, ast.Load()) if isinstance(node, ast.List | ast.Set) else node
            )
        right = self._value(node)
        if isinstance(op, ast.In | ast.NotIn):
            value = ops.pairs(left, right, ops.contains)
        elif isinstance(op, ast.Is | ast.IsNot):
            value = ops.pairs(left, right, ops.identical)
        else:
            value = ops.pairs(left, right, partial(self._compare, type(op)))
        if isinstance(rest[0][1], ast.Set):  # A value that cannot be hashed raises.
            ops.each(left, lambda a: ops.unknown("hash", [(a,)]) if _may_not_hash(a) else ())
        if isinstance(op, ast.NotIn | ast.IsNot):
            value = (boolean(no(ops.truth(value))),)
        if len(rest) == 1:
            return value
        with ops.under(truth := ops.truth(value)):
            later = self._chain(right, rest[1:])
        return self._symbols.merged((*only(truth, later), *only(no(truth), value)))

    def _compare(self, op: type, a: Atom, b: Atom) -> Value:
        ops, objects = self._ops, [each for each in (a, b) if each.kind == "object"]
        kinds = [
            k for o in objects for k in (self._classes if o.constant is ... else [type(o.constant)])
        ]
        if own := list(filter(outer.compares_in_its_own_way, kinds)):
            steady = outer.Steadiness(outer.COMPARISONS).holds([], own)
            return ops.unknown(("own", op), [(a,), (b,)], steady)
        value = ops.compare(op if op in ORDERS else ast.Eq, a, b)
        return (boolean(no(ops.truth(value))),) if op is ast.NotEq else value

    def _call(self, function: ast.expr, arguments: list[ast.expr]) -> tuple[Value] | None:
        """The value of a call that is understood."""
        ops = self._ops
        if any(isinstance(each, ast.Starred) for each in arguments):
            return None
        match function, arguments:
            case ast.Attribute(owner, "get"), [ast.Constant(str(key)), *rest] if len(rest) < 2:
                if self._is_outer(owner):
                    return None
                value = self._value(owner)
                default = self._value(rest[0] if rest else ast.Constant(None))
                return (ops.each(value, lambda atom: ops.item(atom, key, default)),)
            case ast.Name(name), [one] if (builtin := self._function_named(name)) in (len, abs):
                return (ops.each(self._value(one), ops.length if builtin is len else ops.absolute),)
            case ast.Name(name), [_, _, *_] if (builtin := self._function_named(name)) in (
                min,
                max,
            ):
                best, *others = map(self._value, arguments)
                order = partial(self._compare, ast.Lt if builtin is min else ast.Gt)
                for other in others:
                    wins = ops.truth(ops.pairs(other, best, order))
                    best = self._symbols.merged((*only(wins, other), *only(no(wins), best)))
                return (best,)
        return None

    # Names

    def _outer(self, name: str) -> outer.Outer | None:
        return None if name in self._names else outer.outer(self._run, name)

    def _is_outer(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id not in self._names

    def _function_named(self, name: str) -> Any:
        found = self._outer(name)
        return found.value if found and found.is_bound_once and callable(found.value) else None

    def _constant(self, node: ast.expr) -> Any:
        """The node's value if it is always the same and cannot be changed, or else `...`."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if (found := self._outer(name)) and found.is_bound_once:
                if outer.is_frozen(found.value):
                    self._constants[name] = found.value
                    return found.value
            case ast.Tuple(parts):
                values = tuple(map(self._constant, parts))
                return ... if any(each is ... for each in values) else values
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Attribute(ast.Name(owner), name):
                if isinstance(kind := self._function_named(owner), enum.EnumMeta):
                    return kind.__members__.get(name, ...)
            case ast.Call(ast.Name(name), [ast.Constant(str() | int() as written)], []):
                if self._function_named(name) is Decimal and _is_numeral(str(written)):
                    return Decimal(written)
        return ...

    def _read(self, name: str) -> Value:
        if name in self._names:
            return self._names[name]
        ops, found = self._ops, self._outer(name)
        if found is None:
            return ops.unknown("", [], steady=False)
        if found.is_bound_once and (outer.is_frozen(found.value) or _is_code(found.value)):
            return (self._symbols.constant(found.value),)
        # Whatever it holds at this moment, all the functions that judge one call see the same.
        is_steady = not ops.disturbed and outer.Steadiness([]).holds([found.value], [])
        ops.has_unknowns = True
        if not is_steady:
            return ops.unknown("", [], steady=False)
        return self._symbols.anything(("outer", found.place), (), "made")

    def _describe(self, node: ast.AST) -> tuple[Hashable, list[Value], bool]:
        """A name for a part that is not understood, the values that it reads, and if it is steady.

        The name is the same for parts that differ only in what their variables are called.
        """
        ops, nodes = self._ops, list(ast.walk(node := copy.deepcopy(node)))
        names = [each for each in nodes if isinstance(each, ast.Name)]
        order = list(dict.fromkeys(each.id for each in names))
        bound = {*_bound_in(node), *(each.arg for each in nodes if isinstance(each, ast.arg))}
        free = [
            each for each in order if each not in bound or each in self._names or self._outer(each)
        ]
        things = [found.value for each in free if (found := self._outer(each))]
        given = [self._names[each] for each in free if each in self._names]
        things += [a.constant for value in given for a in value if a.constant is not ...]
        attributes = [each.attr for each in nodes if isinstance(each, ast.Attribute)]
        objects = [a for value in given for a in value if a.kind == "object" and a.constant is ...]
        steady = (
            outer.Steadiness(attributes).holds(things, self._classes if objects else ())
            and not any(map(_changes, nodes))
            and not outer.changes_in_place(
                node, [each for each in free if not self._is_scalar(each)]
            )
            and not any(atom.origin == "kept" or ops.is_unsteady(atom) for atom in objects)
            and not (ops.disturbed and things)
        )
        read = [self._read(each) for each in free]
        for at, name in enumerate(free):
            if name in self._names and read[at] is not self._given.get(name):
                is_unbound = no(either(*[each.when for each in read[at]]))
                read[at] += (self._symbols.constant(UnboundLocalError, is_unbound),)
        if not steady and any(isinstance(each, _RUNS_CODE) for each in nodes):
            ops.disturbed = True
            ops.objects_disturbed |= any(atom.origin != "unsteady" for atom in objects)
        # A parameter or a pattern's variable keeps its name, so then all do.
        others = [each for each in nodes if not isinstance(each, ast.Name)]
        keeps_names = any(isinstance(each, ast.arg) or any(outer.binds(each)) for each in others)
        for each in () if keeps_names else names:
            each.id = str(order.index(each.id))
        return (ast.dump(node), tuple(map(order.index, free))), read, steady


def _bound_in(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(name for each in ast.walk(node) for name in outer.binds(each)))


def _changes(node: ast.AST) -> bool:
    is_stored = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_stored or isinstance(node, ast.alias)


def _is_code(thing: Any) -> bool:
    return inspect.isroutine(thing) or inspect.ismodule(thing) or isinstance(thing, type)


def _is_numeral(text: str) -> bool:
    return text.isascii() and text.removeprefix("-").replace(".", "", 1).isdigit()


def _may_not_hash(atom: Atom) -> bool:
    return atom.kind == "object" and atom.constant is ...
