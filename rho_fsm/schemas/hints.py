"""Takes type hints apart, to any depth, whichever library their classes come from."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from types import UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Final,
    Literal,
    NamedTuple,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import attrs
import msgspec

NO_DEFAULT: Any = inspect.Parameter.empty
_PYDANTIC_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")


class Field(NamedTuple):
    name: str  # The field's key in JSON.
    keyword: str  # The field's keyword in the class's constructor.
    hint: Any
    required: bool
    default: Any = NO_DEFAULT  # `NO_DEFAULT` also when a factory makes the default.


def is_pydantic(thing: Any) -> bool:
    """Whether a class, or `Annotated` metadata, comes from pydantic or uses its hooks."""
    kind = thing if isinstance(thing, type) else type(thing)
    return (
        hasattr(kind, "__get_pydantic_core_schema__")
        or hasattr(kind, "__pydantic_validator__")
        or hasattr(kind, "__is_annotated_types_grouped_metadata__")
        or any(base.__module__.partition(".")[0] in _PYDANTIC_PACKAGES for base in kind.__mro__)
    )


def has_pydantic_settings(kind: type) -> bool:
    """Whether a class that is not pydantic's has a configuration or validators for pydantic."""
    return hasattr(kind, "__pydantic_config__") or any(
        type(member).__name__ == "PydanticDescriptorProxy"
        for base in kind.__mro__
        for member in vars(base).values()
    )


def is_typed_dict(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def is_record(kind: Any) -> bool:
    """Whether this is a class with typed fields, other than pydantic's own."""
    return (
        isinstance(kind, type)
        and (
            dataclasses.is_dataclass(kind)
            or attrs.has(kind)
            or issubclass(kind, msgspec.Struct)
            or is_typed_dict(kind)
            or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
        )
        and not is_pydantic(kind)
    )


def aliased(hint: Any) -> Any:
    """What a `type` statement or a `NewType` stands for, or None for any other hint."""
    origin = get_origin(hint) or hint
    if type(origin).__name__ == "TypeAliasType":  # From typing, or from typing_extensions.
        given = dict(zip(origin.__type_params__, get_args(hint), strict=False))
        value = origin.__value__
        holder = type("Alias", (), {"__annotations__": {"value": value}})
        holder.__module__ = origin.__module__
        value = get_type_hints(holder, None, {origin.__name__: origin}, include_extras=True)
        return _substitute(value["value"], given)
    return getattr(hint, "__supertype__", None)


def walk(hint: Any) -> Iterator[Any]:
    """Yield the hint and every hint inside it, but not the fields of pydantic classes."""
    waiting, entered = [hint], []
    while waiting:
        yield (hint := waiting.pop())
        origin = get_origin(hint) or hint
        if origin is Annotated:
            waiting.append(get_args(hint)[0])
        elif (meant := aliased(hint)) is not None or is_record(origin):
            if hint not in entered:
                entered.append(hint)
                waiting += [field.hint for field in fields_of(hint)] if meant is None else [meant]
        elif origin is not Literal:
            waiting += get_args(hint)


def members_of(hint: Any) -> list[Any]:
    """The types that a value of this hint may have, without aliases and annotations."""
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        return [member for part in get_args(hint) for member in members_of(part)]
    meant = get_args(hint)[0] if origin is Annotated else aliased(hint)
    return [hint] if meant is None else members_of(meant)


def notes_of(hint: Any) -> tuple[Any, ...]:
    return get_args(hint)[1:] if get_origin(hint) is Annotated else ()


def fields_of(hint: Any) -> list[Field]:
    """The fields that a record's constructor takes. The record may be generic."""
    kind = get_origin(hint) or hint
    hints = _field_hints(hint)
    if is_typed_dict(kind):
        return [_key(name, each, name in kind.__required_keys__) for name, each in hints.items()]
    if issubclass(kind, tuple):
        return [
            _field(name, name, hints.get(name, Any), kind._field_defaults.get(name, NO_DEFAULT))
            for name in kind._fields
        ]
    if issubclass(kind, msgspec.Struct):
        given = inspect.signature(kind).parameters
        names = zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True)
        return [_field(key, name, hints[name], given[name].default) for key, name in names]
    if attrs.has(kind):
        return [
            _field(each.name, each.alias, hints.get(each.name, each.type or Any), each.default)
            for each in attrs.fields(kind)
            if each.init
        ]
    return [
        _field(name, name, hints[name], _dataclass_default(each))
        for name, each in kind.__dataclass_fields__.items()
        if each.init and (get_origin(hints[name]) or hints[name]) is not ClassVar
    ]


def _dataclass_default(field: dataclasses.Field[Any]) -> Any:
    factory: Callable[[], Any] | Any = field.default_factory
    return field.default if factory is dataclasses.MISSING else attrs.Factory(factory)


def _field(name: str, keyword: str, hint: Any, default: Any) -> Field:
    if isinstance(hint, dataclasses.InitVar):
        hint = hint.type
    if get_origin(hint) is Final:
        (hint,) = get_args(hint)
    if any(default is absent for absent in (NO_DEFAULT, attrs.NOTHING, dataclasses.MISSING)):
        return Field(name, keyword, hint, required=True)
    if default is msgspec.UNSET or type(default).__name__ == "Factory":  # Of attrs, or of msgspec.
        return Field(name, keyword, hint, required=False)
    return Field(name, keyword, hint, required=False, default=default)


def _key(name: str, hint: Any, required: bool) -> Field:
    """Describe one key of a TypedDict, whose class misses `NotRequired` in a string hint."""
    origin, notes = get_origin(hint), notes_of(hint)
    if notes:
        inner = _key(name, get_args(hint)[0], required)
        return inner._replace(hint=Annotated[inner.hint, *notes])
    if origin in (Required, NotRequired):
        return _key(name, get_args(hint)[0], origin is Required)
    if getattr(origin, "_name", None) == "ReadOnly":
        return _key(name, get_args(hint)[0], required)
    return Field(name, name, hint, required)


def _field_hints(hint: Any) -> dict[str, Any]:
    kind = get_origin(hint) or hint
    try:
        hints = get_type_hints(kind, include_extras=True)
    except NameError:  # A class that is local to a function may still name itself.
        hints = get_type_hints(kind, None, {kind.__name__: kind}, include_extras=True)
    given = dict(zip(getattr(kind, "__parameters__", ()), get_args(hint), strict=False))
    # A field's type variables take their values from the class that declares the field.
    inherited: dict[str, Any] = {}
    for base in reversed(vars(kind).get("__orig_bases__", kind.__bases__)):
        if is_record(get_origin(base) or base):
            inherited |= _field_hints(_substitute(base, given))
    own = () if is_typed_dict(kind) else inspect.get_annotations(kind)
    return {
        name: inherited[name]
        if _has_type_variables(each) and name in inherited and name not in own
        else _substitute(each, given)
        for name, each in hints.items()
    }


def _has_type_variables(hint: Any) -> bool:
    return isinstance(hint, TypeVar) or bool(
        get_origin(hint) and getattr(hint, "__parameters__", ())
    )


def _substitute(hint: Any, given: dict[Any, Any]) -> Any:
    """The hint with its type variables replaced by the values in `given`."""
    if not given or not _has_type_variables(hint):
        return hint
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    return hint[tuple(given.get(variable, variable) for variable in hint.__parameters__)]
