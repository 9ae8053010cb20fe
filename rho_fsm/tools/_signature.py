"""What a function's signature and docstring say, in the form that a tool needs."""

import inspect
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints
from weakref import WeakKeyDictionary

import msgspec

from rho_fsm.base.callables import layers
from rho_fsm.errors import ConfigError
from rho_fsm.messages import ToolOutput
from rho_fsm.schemas.arguments import summary
from rho_fsm.schemas.canonical import canonical
from rho_fsm.schemas.form import name_problems
from rho_fsm.schemas.hints import NO_DEFAULT, Field, members_of, notes_of
from rho_fsm.schemas.references import Schema
from rho_fsm.schemas.shape import Shape, object_schema
from rho_fsm.tools._docstring import read_docstring
from rho_fsm.tools._results import as_data
from rho_fsm.tools._tool import ToolContext


class Signature:
    """A function's tool parameters. It does not refer to the function, so the cache can drop it."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._shapes: dict[str, Shape] = {}
        self._required: list[str] = []
        self._defaults: dict[str, Any] = {}  # Defaults that Python fills in.
        self._factories: dict[str, Callable[[], Any]] = {}  # Defaults from a pydantic Field.
        self._contexts: list[str] = []
        self.takes: list[Field] = []
        self._positional: dict[str, Any] = {}  # Positional-only parameters, with their defaults.
        self.description, notes = read_docstring(_docstring(fn))
        definitions: Schema = {}
        *_, function = layers(fn)
        self.returns = _return_hint(fn, function)
        for parameter in _unbound_parameters(fn, name):
            subject = f"parameter '{parameter.name}' of tool '{name}'"
            hint = _hint(parameter, function, subject)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional[parameter.name] = parameter.default
            if _is_context(hint):
                self._contexts.append(parameter.name)
                continue
            if _is_field(parameter.default):
                hint = Annotated[hint, parameter.default]
            shape = self._shapes[parameter.name] = Shape(hint, definitions, subject)
            if parameter.name in notes:
                shape.schema.setdefault("description", notes[parameter.name])
            self._note_default(parameter, hint, shape.schema)
            key = parameter.name
            default = self._defaults.get(key, NO_DEFAULT)
            self.takes.append(Field(key, key, hint, key in self._required, default))
        root = {
            "type": "object",
            "properties": {key: shape.schema for key, shape in self._shapes.items()},
            "required": list(self._required),
            "additionalProperties": False,
        }
        self.schema = object_schema(root, definitions)

    def _note_default(self, parameter: inspect.Parameter, hint: Any, schema: Schema) -> None:
        name, default = parameter.name, parameter.default
        if default is not parameter.empty and not _is_field(default):
            self._defaults[name] = default
            # A default with no JSON form, such as a sentinel, still makes the parameter optional.
            with suppress(TypeError, ValueError):
                schema["default"] = msgspec.json.decode(msgspec.json.encode(default))
        elif fields := [f for f in notes_of(hint) if _is_field(f) and not f.is_required()]:
            self._factories[name] = partial(fields[-1].get_default, call_default_factory=True)
        else:
            self._required.append(name)

    def validate(self, arguments: dict[str, Any]) -> str | None:
        problems = name_problems(arguments, self._shapes, self._required)
        for key, value in arguments.items():
            if key in self._shapes:
                problems += self._shapes[key].problems(value, (key,))
        return summary(problems)

    def received(self, arguments: dict[str, Any]) -> dict[str, Any]:
        defaults = {
            key: default
            for key, default in self._defaults.items()
            if key not in arguments and _has_json_form(default)
        }
        result: dict[str, Any] = canonical(defaults | self._given(arguments))
        return result

    def values(self, arguments: dict[str, Any]) -> dict[str, Any]:
        values = self._defaults | self._given(arguments)
        return {key: values[key] for key in self._shapes}

    def _given(self, arguments: dict[str, Any]) -> dict[str, Any]:
        values = {key: make() for key, make in self._factories.items() if key not in arguments}
        return values | {key: self._shapes[key].read(item) for key, item in arguments.items()}

    def bind(
        self, fn: Callable[..., Any], arguments: dict[str, Any], context: ToolContext
    ) -> Callable[[], Any]:
        values = self._given(arguments)
        for key in self._contexts:
            values[key] = context
        positional = [values.pop(key, default) for key, default in self._positional.items()]
        return partial(fn, *positional, **values)


_Cache = WeakKeyDictionary[Any, Signature]
_of_functions: _Cache = WeakKeyDictionary()
# Keyed by the underlying function, because each `obj.method` is a new object.
_of_methods: _Cache = WeakKeyDictionary()


def signature_of(fn: Callable[..., Any], name: str) -> Signature:
    cache, key = (_of_methods, fn.__func__) if inspect.ismethod(fn) else (_of_functions, fn)
    try:
        found = cache.get(key)
    except TypeError:  # A callable object that cannot be a weak key.
        return Signature(fn, name)
    if found is None:
        found = cache[key] = Signature(fn, name)
    return found


def _is_field(thing: Any) -> bool:
    return type(thing).__module__ == "pydantic.fields"


def _has_json_form(default: Any) -> bool:
    """False for a sentinel, whose text would differ from one process to the next."""
    if default is msgspec.UNSET or isinstance(default, Iterator):
        return False
    try:
        as_data(default)
    except Exception:  # It may be any object at all.
        return False
    return True


def _docstring(fn: Callable[..., Any]) -> str:
    found = [layer for layer in layers(fn) if layer.__doc__ not in (None, partial.__doc__)]
    # Prefer the docstring of an object's `__call__` to its class's, since it covers the parameters.
    best = next(filter(inspect.isroutine, found), found[0] if found else None)
    return "" if best is None else inspect.cleandoc(best.__doc__ or "")


def _unbound_parameters(fn: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    """The parameters, without those fixed by a partial, which the model must not see or change."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (NameError, TypeError, ValueError) as error:
        raise ConfigError(
            f"cannot read the signature of tool '{name}' ({error}): "
            "wrap it in a function with type hints"
        ) from error
    fixed = {key for layer in layers(fn) if isinstance(layer, partial) for key in layer.keywords}
    return [parameter for parameter in parameters if parameter.name not in fixed]


def _hint(parameter: inspect.Parameter, function: Any, subject: str) -> Any:
    written = parameter.annotation
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise ConfigError(
            f"{subject} is *args or **kwargs, which a model cannot fill: "
            "name each parameter, or take a list or a dict"
        )
    if written is parameter.empty:
        likely = "ToolContext" if parameter.name in ("ctx", "context") else "str"
        raise ConfigError(
            f"{subject} has no type hint: add one, as in `{parameter.name}: {likely}`"
        )
    try:
        return _resolved(written, function)
    except Exception as error:  # A hint in a string can be any expression.
        if re.match(r"(\w+\.)*ToolContext\b", str(written)):
            return ToolContext
        raise ConfigError(
            f"cannot resolve the type hint of {subject} ({error}): "
            "define or import that type at module level, outside `if TYPE_CHECKING`"
        ) from error


def _return_hint(fn: Callable[..., Any], function: Any) -> Any:
    """The type of the function's result, or `Any` if that is not known."""
    if inspect.isclass(function):
        return function
    try:
        hint = _resolved(inspect.signature(fn).return_annotation, function)
        if get_origin(hint) in (Awaitable, Coroutine):
            hint = get_args(hint)[-1]
        is_known = hint is not inspect.Signature.empty and ToolOutput not in members_of(hint)
    except Exception:  # It may name a type that is imported only for type checking.
        return Any
    return hint if is_known else Any


def _resolved(written: Any, function: Any) -> Any:
    """Resolve one hint by itself, so that a fault in another does not matter."""
    if type(written) is type:  # The common case, and much quicker.
        return written
    holder = SimpleNamespace(__annotations__={"hint": written})
    return get_type_hints(holder, *_scopes(function), include_extras=True)["hint"]


def _scopes(function: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The global and local names that were visible where `function` was defined."""
    if inspect.isclass(function):
        return vars(sys.modules[function.__module__]), {}
    local: dict[str, Any] = {}
    if "<locals>" in function.__qualname__:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            enclosing = function.__qualname__.startswith(f"{frame.f_code.co_qualname}.")
            if enclosing and frame.f_globals is function.__globals__:
                local = {**frame.f_locals, **local}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # Not yet assigned.
                local[name] = cell.cell_contents
    return function.__globals__, local


def _is_context(hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (Annotated, Union, UnionType):
        return any(map(_is_context, get_args(hint)))
    return (origin or hint) is ToolContext
