"""What a function takes from outside itself: its source, and the names that it does not bind."""

import ast
import builtins
import dataclasses
import datetime
import dis
import enum
import functools
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple, get_origin

from rho_fsm.rules.source import Definition, definition_of
from rho_fsm.schemas import hints

_VALUES = (type(None), bool, int, float, str, bytes, Decimal, Fraction, range, re.Pattern)
_TIMES = (datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone)
_PURE_MODULES = {
    *("math", "re", "decimal", "fractions", "string", "json", "statistics", "unicodedata"),
    *("datetime", "itertools", "hashlib", "_hashlib", "zlib", "base64", "fnmatch", "builtins"),
}
# Methods that change something, or that give another answer each time.
_UNSTEADY_METHODS = {
    *("append", "extend", "insert", "remove", "pop", "popitem", "clear", "sort", "reverse", "add"),
    *("discard", "update", "setdefault", "difference_update", "intersection_update", "popleft"),
    *("symmetric_difference_update", "appendleft", "extendleft", "rotate", "send", "write"),
    *("__setattr__", "__delattr__", "__setitem__", "__delitem__", "__next__", "__init__"),
    *("now", "utcnow", "today", "getcontext", "setcontext"),
    *("exists", "is_file", "is_dir", "stat", "read_text", "read_bytes", "resolve", "iterdir"),
}
_UNSTEADY_FUNCTIONS = {
    *("next", "id", "open", "input", "eval", "exec", "globals", "locals", "vars", "__import__"),
    *("getattr", "setattr", "delattr", "getcontext", "setcontext"),
}
_UNSTEADY_STEPS = {
    *("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "IMPORT_NAME"),
    *("DELETE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR"),
}
COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_LIBRARIES = {*sys.stdlib_module_names, "pydantic", "attr"}
_BUILT_IN_METHODS = (MethodDescriptorType, WrapperDescriptorType)
_NEW_VALUES = (ast.Constant, ast.List, ast.Set, ast.Dict, ast.ListComp)
_TESTS = {"startswith", "endswith", "issubset", "issuperset", "isdisjoint", "isdigit", "isalpha"}
_TESTS |= {"isalnum", "isupper", "islower", "isspace", "isnumeric", "isdecimal", "isascii"}


class Outer(NamedTuple):
    value: Any
    place: tuple[int, str]  # The same for each function that reads this variable.
    is_bound_once: bool


def source_of(run: Any) -> Definition | None:
    """The function's syntax tree, if it compiles to the code that really runs."""
    if not isinstance(run, FunctionType) or not _enclosing(run):
        return None
    return definition_of(run)


def outer(run: Any, name: str) -> Outer | None:
    """A variable of an enclosing function, a global, or a builtin. None if it has no value."""
    code, chain = run.__code__, _enclosing(run)
    if name in code.co_freevars:
        cell = run.__closure__[code.co_freevars.index(name)]
        owner = next((each for each in chain[-2::-1] if name in each.co_cellvars), None)
        count = _bindings(owner, name, "DEREF") + _is_parameter(owner, name) if owner else 0
        try:
            return Outer(cell.cell_contents, (id(cell), name), count == 1)
        except ValueError:
            return None
    if name not in _globals_read(code):
        return None
    count = _bindings(chain[0], name, "GLOBAL") if chain else 2
    if name in run.__globals__:
        return Outer(run.__globals__[name], (id(run.__globals__), name), count == 1)
    return (
        Outer(getattr(builtins, name), (0, name), count == 0) if hasattr(builtins, name) else None
    )


def is_frozen(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_frozen, value))
    return type(value) in (*_VALUES, *_TIMES) or isinstance(value, enum.Enum)


def classes_in(given: Iterable[Any]) -> list[type]:
    """The classes, apart from Python's basic ones, that values of these types may hold."""
    waiting, found = list(given), dict[type, None]()
    while waiting:
        with suppress(NameError):  # A type that cannot be resolved is read as JSON.
            for part in hints.walk(waiting.pop()):
                if isinstance(kind := get_origin(part) or part, type) and kind not in found:
                    found[kind] = None
                    fields = getattr(kind, "__pydantic_fields__", {})
                    waiting += [each.annotation for each in fields.values()]
    return [each for each in found if each.__module__ != "builtins"]


def compares_in_its_own_way(kind: type) -> bool:
    """Whether the user wrote a comparison for the class. It may return anything."""
    methods = [inspect.getattr_static(kind, name) for name in COMPARISONS]
    return any(
        isinstance(each, FunctionType)
        and not each.__code__.co_filename.startswith(("<string>", "<attrs"))  # Generated.
        and each.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES
        for each in methods
    )


class Steadiness:
    """Finds out whether some code gives the same answer for the same values, and changes none."""

    def __init__(self, attributes: Iterable[str]) -> None:
        self._attributes, self._seen = set(attributes), set[int]()
        self._classes: list[type] = []

    def holds(self, things: Iterable[Any], classes: Iterable[type]) -> bool:
        """`classes` are those whose methods the code may call."""
        self._classes += classes
        if not all(map(self._is_steady, things)):
            return False
        while members := [each for each in self._members() if id(each) not in self._seen]:
            if not all(map(self._is_steady, members)):
                return False
        return self._attributes.isdisjoint(_UNSTEADY_METHODS)

    def _members(self) -> Iterator[Any]:
        for kind in self._classes:
            for name in self._attributes:
                member = inspect.getattr_static(kind, name, None)
                member = getattr(member, "fget", None) or getattr(member, "__func__", member)
                is_built_in = isinstance(member, _BUILT_IN_METHODS)  # Its name says enough.
                if not (member is None or is_built_in or inspect.isdatadescriptor(member)):
                    yield member

    def _is_steady(self, thing: Any) -> bool:
        if id(thing) in self._seen:
            return True
        self._seen.add(id(thing))
        is_record = hints.is_record(thing) or (isinstance(thing, type) and hints.is_pydantic(thing))
        if (
            is_record
            or isinstance(thing, enum.Enum | enum.EnumMeta)
            or dataclasses.is_dataclass(thing)
        ):
            self._classes.append(thing if isinstance(thing, type) else type(thing))
            return all(map(self._is_steady, _fields_in(thing)))
        if type(thing) in (*_VALUES, *_TIMES) or thing is NotImplemented:
            return True
        if type(thing) in (tuple, list, set, frozenset, dict):
            values = thing.values() if isinstance(thing, dict) else ()
            return all(map(self._is_steady, (*thing, *values)))
        if isinstance(thing, ModuleType):
            return thing.__name__ in _PURE_MODULES
        module, name = getattr(thing, "__module__", ""), getattr(thing, "__name__", "")
        if module in _PURE_MODULES and getattr(sys.modules.get(module), name, None) is thing:
            return name not in _UNSTEADY_FUNCTIONS
        return isinstance(thing, FunctionType) and self._is_pure(thing)

    def _is_pure(self, function: FunctionType) -> bool:
        code, read, is_in_place = function.__code__, _globals_read(function.__code__), False
        for step in (step for each in _codes(code) for step in dis.get_instructions(each)):
            rebinds = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if rebinds or step.opname in _UNSTEADY_STEPS:
                return False
            is_in_place |= step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self._attributes.add(step.argval)
        if is_in_place and (not (source := source_of(function)) or changes_in_place(source)):
            return False
        found = [outer(function, name) for name in (*code.co_freevars, *read)]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return all(each and self._is_steady(each.value) for each in found) and all(
            map(self._is_steady, defaults)
        )


def changes_in_place(node: ast.AST, objects: Container[str] = ()) -> bool:
    """Whether `+=` or its like may change an object that the code did not make itself.

    `objects` are the names that may hold one before the code runs.
    """
    nodes = list(ast.walk(node))
    changed = [each.target for each in nodes if isinstance(each, ast.AugAssign)]
    made = [
        target
        for each in nodes
        if isinstance(each, ast.Assign) and isinstance(each.value, _NEW_VALUES)
        for target in each.targets
    ]
    held = {name for each in nodes if each not in (*changed, *made) for name in binds(each)}
    held |= {each.arg for each in nodes if isinstance(each, ast.arg)}
    return any(
        not isinstance(each, ast.Name) or each.id in held or each.id in objects for each in changed
    )


def binds(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.MatchMapping(rest=str(name)):
            yield name
        case ast.alias(name, alias):
            yield alias or name.partition(".")[0]
        case _ if isinstance(own := getattr(node, "name", None), str):
            yield own  # Of a function, a class, an exception or a pattern.


def gives_bool(node: ast.expr, function_named: Callable[[str], Any], depth: int = 0) -> bool:
    """Whether the source shows that an expression is True or False, and not merely truthy."""
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()) | ast.Constant(value=bool()):
            return True
        case ast.BoolOp(values=parts):
            return all(gives_bool(each, function_named, depth) for each in parts)
        case ast.IfExp(body=one, orelse=other):
            return all(gives_bool(each, function_named, depth) for each in (one, other))
        case ast.Call(func=ast.Attribute(attr=name)):
            return name in _TESTS
        case ast.Call(func=ast.Name(id=name)):
            return _returns_bool(function_named(name), depth)
    return False


def _returns_bool(function: Any, depth: int) -> bool:
    if any(function is each for each in (all, any, bool, isinstance, hasattr, callable)):
        return True
    if depth > 5 or not isinstance(source := source_of(function), ast.Lambda | ast.FunctionDef):
        return False
    if inspect.isgeneratorfunction(function):
        return False

    def named(name: str) -> Any:
        found = outer(function, name)
        return found.value if found and found.is_bound_once else None

    if isinstance(source, ast.Lambda):
        return gives_bool(source.body, named, depth + 1)
    returned = [each.value for each in ast.walk(source) if isinstance(each, ast.Return)]
    always = isinstance(source.body[-1], ast.Return | ast.Raise)
    return always and all(each and gives_bool(each, named, depth + 1) for each in returned)


def _fields_in(thing: Any) -> list[Any]:
    if isinstance(thing, type | enum.Enum):
        return []
    return [getattr(thing, each.name, None) for each in dataclasses.fields(thing)]


def _enclosing(run: Any) -> list[CodeType]:
    """The code of the function's file, of each scope around it, and of itself, compiled afresh."""
    code = run.__code__
    text = "".join(linecache.getlines(code.co_filename, run.__globals__))
    return _compiled(text).get(code, [])


@functools.lru_cache(maxsize=16)
def _compiled(text: str) -> dict[CodeType, list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            chains = [[compile(text, "", "exec", dont_inherit=True)]]
    except (SyntaxError, ValueError):
        return {}
    for chain in chains:  # It grows.
        chains += [[*chain, each] for each in chain[-1].co_consts if isinstance(each, CodeType)]
    return {chain[-1]: chain for chain in chains}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _codes(each) if isinstance(each, CodeType) else ()


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> frozenset[str]:
    steps = (step for each in _codes(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _is_parameter(code: CodeType, name: str) -> bool:
    taken = inspect.getargs(code)
    return name in (*taken.args, taken.varargs, taken.varkw)


@functools.lru_cache(maxsize=256)
def _bindings(scope: CodeType, name: str, kind: str) -> int:
    """How often a scope may bind the name. Once in a loop or in an inner function counts twice."""
    count = 0
    for code in _codes(scope):
        if name not in (*code.co_names, *code.co_cellvars, *code.co_freevars):
            continue
        if kind == "DEREF" and code is not scope and name not in code.co_freevars:
            continue
        steps = list(dis.get_instructions(code))
        loops = [(s.argval, s.offset) for s in steps if "BACKWARD" in s.opname]
        kinds = (kind, "NAME") if code is scope else (kind,)
        for step in steps:
            verb, _, where = step.opname.partition("_")
            if verb in ("STORE", "DELETE") and where in kinds and step.argval == name:
                repeats = any(first <= step.offset <= last for first, last in loops)
                count += 2 if repeats or code is not scope else 1
    return count
