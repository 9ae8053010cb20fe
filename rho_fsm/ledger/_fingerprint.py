"""A digest of a function or a type hint, with the helpers and constants that it refers to.

It is the same in every process of one program. If it differs without need, that costs a recount.
"""

import hashlib
import re
import sys
from contextlib import suppress
from datetime import date, time, timedelta, tzinfo
from inspect import getattr_static, ismemberdescriptor, isroutine
from numbers import Number
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from rho_fsm.rules.rule import Fact

_VALUES = (str, bytes, Number, date, time, timedelta, tzinfo, re.Pattern, msgspec.Meta, Fact)
# An object of these packages may be part of a hint, so its state counts. Their code does not.
_OF_HINTS = {"pydantic", "annotated_types", "attr"}
_LIBRARIES = {*sys.stdlib_module_names, *_OF_HINTS, "pydantic_core", "msgspec", "rho_fsm"}
# Python's own wrappers, such as a partial, a method or an alias, keep what they wrap in these.
_OF_WRAPPERS = {"builtins", "functools", "typing", "typing_extensions"}
_WRAPPED = (
    *("__wrapped__", "__func__", "__self__", "fget"),
    *("func", "args", "keywords", "__value__", "__supertype__"),
)
_SETTINGS = {"model_config", "__pydantic_fields__", "__attrs_attrs__", "_member_map_", "_value_"}


def fingerprint(root: object, known: dict[str, str]) -> str:
    """A table or an object may change as the program runs, so `known` keeps its first state."""
    without_state = _Walk(with_state=False).digest(root)
    if without_state not in known:
        known[without_state] = _Walk(with_state=True).digest(root)
    return known[without_state]


class _Walk:
    def __init__(self, with_state: bool) -> None:
        self._with_state = with_state
        self._lines: list[str] = []
        self._seen: dict[int, object] = {}
        # Of a module, a class or an object, only the attributes that some code names count.
        self._holders: list[tuple[object, set[str]]] = []  # Each with the names tried on it.
        self._names = set(_SETTINGS)
        self._home: str | None = None  # The program's package, which may itself be installed.

    def digest(self, root: object) -> str:
        self._lines.append(self._text(root))
        while due := [(holder, tried) for holder, tried in self._holders if self._names - tried]:
            for holder, tried in due:
                for name in sorted(self._names - tried):
                    tried.add(name)
                    with suppress(AttributeError):
                        found = getattr_static(holder, name)
                        self._note(
                            name, getattr(holder, name) if ismemberdescriptor(found) else found
                        )
        return hashlib.sha256(ascii(self._lines).encode()).hexdigest()[:12]

    def _note(self, name: str, value: object) -> None:
        if self._with_state or name in _SETTINGS or not isinstance(value, dict | list | set):
            self._lines.append(f"{name}={self._text(value)}")

    def _text(self, value: Any, inside: tuple[int, ...] = ()) -> str:
        """Data is written out. Anything else is named, and the program's own adds its lines."""
        if value is None or isinstance(value, _VALUES):
            return repr(value)
        if id(value) in inside:
            return "itself"
        if (parts := self._parts(value)) is not None:
            texts = [self._text(part, (*inside, id(value))) for part in parts]
            return f"({','.join(sorted(texts) if isinstance(value, set | frozenset) else texts)})"
        is_named = isinstance(value, type | ModuleType) or isroutine(value)
        if id(value) not in self._seen and self._is_own(value if is_named else type(value)):
            self._seen[id(value)] = value
            if isinstance(value, FunctionType):
                self._follow_function(value)
            elif is_named or self._with_state:
                self._holders.append((value, set()))
            if isinstance(value, type):
                self._follow_class(value)
        return str(getattr(value, "__name__", "")) if is_named else self._text(type(value))

    def _parts(self, value: Any) -> Any:
        if isinstance(value, tuple | list | set | frozenset):
            return list(value)
        if isinstance(value, dict | MappingProxyType):
            return list(value.items())
        if isinstance(value, CodeType):
            self._names.update(value.co_names)
            return value.co_code, value.co_names, value.co_consts
        if get_origin(value):
            return get_origin(value), *get_args(value)
        if isinstance(value, type | ModuleType | FunctionType):
            return None
        if (package := _package(type(value))) in _OF_HINTS:
            return type(value), object.__getstate__(value)
        inner = [
            getattr(value, n) for n in _WRAPPED if package in _OF_WRAPPERS and hasattr(value, n)
        ]
        return [getattr(value, "__name__", ""), *inner] if inner else None

    def _follow_function(self, function: FunctionType) -> None:
        outer, self._names = self._names, set()
        self._note("code", function.__code__)
        named, self._names = self._names, outer | self._names
        values = [(name, function.__globals__.get(name)) for name in sorted(named)]
        values += [("default", each) for each in function.__defaults__ or ()]
        values += (function.__kwdefaults__ or {}).items()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not yet assigned.
                values.append(("cell", cell.cell_contents))
        for name, value in values:
            self._note(name, value)

    def _follow_class(self, kind: type) -> None:
        """Python and pydantic call methods that no code names."""
        for base in filter(self._is_own, kind.__mro__):
            self._names |= {name for name, each in vars(base).items() if isroutine(each)}
        with suppress(Exception):  # A hint in a string can be any expression.
            self._note("fields", (*get_type_hints(kind, include_extras=True).items(),))

    def _is_own(self, thing: Any) -> bool:
        if (package := _package(thing)) in _LIBRARIES:
            return thing is SimpleNamespace
        self._home = self._home or package
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._home or not re.search("(site|dist)-packages", file)


def _package(thing: Any) -> str:
    module = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(module or "builtins").partition(".")[0]
