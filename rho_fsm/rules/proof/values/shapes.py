"""The values that a type allows, as far as whatever reads that type really checks it.

A type that is not understood, or that has a validator, allows anything.
"""

import dataclasses
import enum
import math
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import attrs
import msgspec

from rho_fsm.rules.proof.subject import ProvedTool
from rho_fsm.rules.proof.values.outer import classes_in
from rho_fsm.rules.proof.values.symbols import (
    BOOL,
    FIRST_NAME,
    INT,
    Atom,
    Kind,
    Symbols,
    Term,
    Truth,
    Value,
    both,
    implies,
    real,
)
from rho_fsm.schemas import hints
from rho_fsm.schemas.reader import is_read_strictly, reader_for

# Where a hint stands, which decides whose constraints are checked there.
Place = Literal["argument", "result", "lax result", "model in argument", "model in result"]

KIND_OF: dict[Any, Kind] = {type(None): "none", None: "none", bool: "bool", int: "int"}
KIND_OF |= {float: "float", Decimal: "decimal", str: "text"}
_BOUNDS = ("ge", "gt", "le", "lt", "min_length", "max_length")
_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "minLength", "maxLength")
_ONLY_CHECKS = {
    "Ge",
    "Gt",
    "Le",
    "Lt",
    "Interval",
    "Len",
    "MinLen",
    "MaxLen",
    "MultipleOf",
    "Strict",
}
_KEEPS_THE_TYPE = {"_PydanticGeneralMetadata", "StringConstraints", "AllowInfNan"}
_JSON_KINDS: dict[str, tuple[Kind, ...]] = {
    "null": ("none",),
    "boolean": ("bool",),
    "integer": ("int",),
    "number": ("int", "float"),
    "string": ("text",),
    "array": ("object",),
    "object": ("object",),
}
_OPTIONS = ("use_enum_values", "allow_inf_nan")  # Of a model. They change what its fields may hold.
_LIBRARIES = ("builtins", "typing", "pydantic", "msgspec", "abc")
_HOOKS = ("__post_init__", "__attrs_post_init__", "__getattr__", "__getattribute__", "__new__")


class Record(NamedTuple):
    """The shape of an object whose fields have types."""

    hint: Any
    place: Place


class Shapes:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols

    def argument(self, tool: ProvedTool, name: str, key: Hashable) -> Value:
        if tool.values is None:
            forms = getattr(getattr(tool.validate, "__self__", None), "own_fields", {})
            return self._symbols.one_of(list(self._declared(forms.get(name), key)), key, ())
        field = next((each for each in tool.takes if each.name == name), None)
        if field and _has_iterators(field.hint):
            return self._symbols.anything(key, (), "unsteady")
        return (
            self._field(field, "argument", key, ())
            if field
            else self.typed(object, "argument", key, ())
        )

    def result(self, hint: Any, key: Hashable, of: Sequence[Term]) -> Value:
        is_read = reader_for(hint) is not reader_for(Any)
        place: Place = "result" if is_read_strictly(hint) else "lax result"
        if _has_iterators(hint) and place != "result":
            return self._symbols.anything(key, of, "unsteady")
        if not is_read:
            return self.json(key, of)
        options = list(self._options(hint, {}, place, key, of))
        if str in hints.members_of(hint) and any(map(hints.notes_of, hints.walk(hint))):
            # A text that does not fit its bounds is given to the function all the same.
            options.append((self._leaf("text", (key, "as it is"), of),))
        return self._symbols.one_of(options, key, of)

    def json(self, key: Hashable, of: Sequence[Term]) -> Value:
        kinds: tuple[Kind, ...] = ("int", "text", "object", "float", "bool", "none")
        return self._symbols.one_of(
            [(self._leaf(each, key, of, "json"),) for each in kinds], key, of
        )

    def typed(self, hint: Any, place: Place, key: Hashable, of: Sequence[Term]) -> Value:
        return self._symbols.one_of(list(self._options(hint, {}, place, key, of)), key, of)

    def field(self, owner: Atom, name: str, by_key: bool) -> tuple[Truth, Value] | None:
        """Whether the object has the field, and its value. None if its type does not say."""
        symbols, key, of = self._symbols, ("field", owner.shape, name), [owner.identity]
        has: Truth = True
        if owner.shape == "json" and by_key:
            has, value, written = symbols.apply((key, "has"), BOOL, *of), self.json(key, of), name
        elif isinstance(record := owner.shape, Record):
            kind = get_origin(record.hint) or record.hint
            field = _fields_of(record).get(name)
            if field is None or by_key != hints.is_typed_dict(kind):
                return None
            if by_key and not field.required:
                has, field = symbols.apply((key, "has"), BOOL, *of), field._replace(required=True)
            value, written = self._field(field, record.place, key, of), field.name
        else:
            return None
        symbols.fields.append((owner, written, has, value))
        return has, value

    def _field(self, field: hints.Field, place: Place, key: Hashable, of: Sequence[Term]) -> Value:
        """Nothing checks that a default is of its type."""
        options = list(self._options(field.hint, {}, place, key, of))
        default = field.default
        for note in hints.notes_of(field.hint) if default is hints.NO_DEFAULT else ():
            default = note.default if type(note).__name__ == "FieldInfo" else default
        if not field.required:
            is_constant = type(default) in KIND_OF or isinstance(default, enum.Enum)
            constant = (self._symbols.constant(default),) if is_constant else ()
            options.append(constant or self._unknown((key, "default"), of))
        return self._symbols.one_of(options, key, of)

    def _options(
        self, hint: Any, bounds: dict[str, Any], place: Place, key: Hashable, of: Sequence[Term]
    ) -> Iterator[Value]:
        origin, parts = get_origin(hint) or hint, get_args(hint)
        if origin is Annotated:
            if (own := _bounds_in(parts[1:], place)) is None:
                yield self._unknown(key, of)
            else:
                # Of two bounds of one name, a library may keep either.
                kept = {k: v for k, v in (bounds | own).items() if k not in bounds or k not in own}
                yield from self._options(parts[0], kept, place, key, of)
        elif origin in (Union, UnionType):
            for at, part in enumerate(parts):
                yield from self._options(part, bounds, place, (key, at), of)
        elif (meant := hints.aliased(hint)) is not None:
            yield from self._options(meant, bounds, place, key, of)
        elif origin is Literal or _is_plain_enum(hint):
            yield from [(self._symbols.constant(each),) for each in parts or hint]
        elif isinstance(hint, type | None) and hint in KIND_OF:
            yield (self._bounded(self._leaf(KIND_OF[hint], key, of), bounds),)
            if (hint is Decimal and place.endswith("result")) or (
                hint is float and _reads_nan(place)
            ):
                yield (self._leaf("endless", key, of),)
        elif hint is Any:
            yield self.json(key, of)
        elif origin in (list, dict, set, frozenset, tuple):
            parts = tuple(hints.walk(hint))
            is_json = all(map(_is_json, parts)) and not (float in parts and _reads_nan(place))
            leaf = self._leaf("object", key, of, "json" if is_json else "sized")
            yield (self._bounded(leaf, bounds if origin in (list, tuple) else {}),)
        elif record := _as_record(hint, place):
            yield (self._leaf("object", key, of, record),)
        elif getattr(hint, "__module__", "") in ("datetime", "uuid", "pathlib"):
            yield (self._leaf("object", key, of),)
        else:
            yield self._unknown(key, of)

    def _declared(self, form: Any, key: Hashable) -> Iterator[Value]:
        if not isinstance(form, Mapping) or "$ref" in form:
            yield self.json(key, ())
        elif (choices := form.get("enum")) and all(type(each) is str for each in choices):
            yield from [(self._symbols.constant(each),) for each in choices]
        elif kinds := form.get("type"):
            bounds = {
                k: form[word] for k, word in zip(_BOUNDS, _KEYWORDS, strict=True) if word in form
            }
            for name in kinds if isinstance(kinds, list) else [kinds]:
                # 5.0 is an integer to a schema.
                whole = (
                    ("float",) if name == "integer" and type(form.get("default")) is float else ()
                )
                for kind in (*_JSON_KINDS[name], *whole):
                    leaf = self._leaf(kind, (key, name), (), "json")
                    yield (leaf if kind == "object" else self._bounded(leaf, bounds),)
        else:
            for at, option in enumerate(form.get("anyOf") or form.get("oneOf") or [None]):
                yield from self._declared(option, (key, at))

    def _unknown(self, key: Hashable, of: Sequence[Term]) -> Value:
        value = self._symbols.anything(key, of)
        self._wish_for(value)
        return value

    def _leaf(self, kind: Kind, key: Hashable, of: Sequence[Term], shape: Any = "unknown") -> Atom:
        atom = self._symbols.atom(kind, key, of)
        self._wish_for((atom,))
        return atom._replace(shape=shape) if kind == "object" else atom

    def _wish_for(self, value: Value) -> None:
        symbols = self._symbols
        for atom in value if not symbols.flat else ():
            if atom.kind in ("float", "decimal"):
                cents = symbols.apply(("cents", atom.term.get_id()), INT)
                symbols.wishes.append(both(atom.term * 100 == cents, abs(atom.term) < 10**12))
            if atom.kind == "text":
                symbols.wishes.append(implies(atom.term > FIRST_NAME, atom.term > 0))
            if atom.kind in ("int", "float", "decimal", "text"):
                symbols.leaves.append(atom.term)
            elif atom.kind == "object":
                symbols.leaves.append(atom.identity)

    def _bounded(self, atom: Atom, bounds: dict[str, Any]) -> Atom:
        is_number = atom.kind in ("int", "float", "decimal")
        names = _BOUNDS[:4] if is_number else _BOUNDS[4:] if atom.kind in ("text", "object") else ()
        usable = {k: bounds[k] for k in names if _is_exact(bounds.get(k), atom.kind)}
        if not usable or not _has_room(usable, atom.kind in ("float", "decimal")):
            return atom
        term = atom.term if is_number else self._symbols.length(atom)
        for name, bound in usable.items():
            bound = bound if type(bound) is int else real(bound)
            holds = {"gt": term > bound, "lt": term < bound}.get(name)
            is_lower = name in ("ge", "min_length")
            self._symbols.assume(
                (term >= bound if is_lower else term <= bound) if holds is None else holds
            )
        return atom


def _is_exact(bound: Any, kind: Kind) -> bool:
    if type(bound) is int:
        return abs(bound) < 2**53
    return (
        KIND_OF.get(type(bound)) == kind and kind in ("float", "decimal") and math.isfinite(bound)
    )


def _has_room(bounds: dict[str, Any], is_dense: bool) -> bool:
    """Bounds that nothing fits would make every claim true."""
    gap = 0 if is_dense else 1
    lows = [v + gap * (k == "gt") for k, v in bounds.items() if k in ("ge", "gt", "min_length")]
    highs = [v - gap * (k == "lt") for k, v in bounds.items() if k in ("le", "lt", "max_length")]
    lows += [0] * ("max_length" in bounds)
    return all(low < high or (low == high and not is_dense) for low in lows for high in highs)


def _bounds_in(notes: Sequence[Any], place: Place) -> dict[str, Any] | None:
    """None if a note may change the value. A bound counts only where its library reads the type."""
    found: dict[str, list[Any]] = {}
    is_sure = True
    for note in (part for each in notes for part in getattr(each, "metadata", None) or [each]):
        name = type(note).__name__
        if getattr(note, "allow_inf_nan", None):
            return None
        if isinstance(note, msgspec.Meta):
            is_checked = not place.startswith("model")
        elif hints.is_pydantic(note) and name in _ONLY_CHECKS:
            is_checked = place not in ("result", "lax result")
        elif isinstance(note, str) or (hints.is_pydantic(note) and name == "FieldInfo"):
            continue
        elif hints.is_pydantic(note) and name in _KEEPS_THE_TYPE:
            is_sure = is_checked = False
        else:
            return None
        for bound in _BOUNDS if is_checked else ():
            if getattr(note, bound, None) is not None:
                found.setdefault(bound, []).append(getattr(note, bound))
    names = _BOUNDS if is_sure else _BOUNDS[:4]  # A text may be stripped after it is measured.
    return {k: some[0] for k, some in found.items() if len(some) == 1 and k in names}


def _has_iterators(hint: Any) -> bool:
    """Reading an iterator uses it up. pydantic makes one of an `Iterable` too."""
    return not {Iterable, Iterator, Generator}.isdisjoint(classes_in([hint]))


def _reads_nan(place: Place) -> bool:
    """Whether pydantic may read a float there from a text such as "nan"."""
    return place in ("lax result", "model in result")


def _is_json(hint: Any) -> bool:
    origin = get_origin(hint) or hint
    if origin is dict and get_args(hint) and get_args(hint)[0] is not str:
        return False
    return origin in (list, dict, str, int, float, bool, type(None), Any, Union, UnionType)


def _is_plain_enum(hint: Any) -> bool:
    if not (isinstance(hint, enum.EnumMeta) and hint.__members__) or enum.Flag in hint.__mro__:
        return False
    return not any("_missing_" in vars(base) for base in hint.__mro__ if base.__module__ != "enum")


def _as_record(hint: Any, place: Place) -> Record | None:
    kind = get_origin(hint) or hint
    if hints.is_record(kind):
        return Record(hint, place)
    if hasattr(kind, "model_fields") and not kind.__pydantic_root_model__:
        return Record(hint, "model in result" if place.endswith("result") else "model in argument")
    return None


def _fields_of(record: Record) -> dict[str, hints.Field]:
    """By their names in Python. One that other code may set has the type `object`."""
    kind = get_origin(record.hint) or record.hint
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    hooks = [name for name in _HOOKS if name != "__new__" or not issubclass(kind, tuple)]
    changed = {"*" for base in own for name in hooks if name in vars(base)}
    if hasattr(kind, "model_fields"):
        fields = {name: _model_field(name, info) for name, info in kind.model_fields.items()}
        marks, config = kind.__pydantic_decorators__, kind.model_config
        checks = (*marks.field_validators.values(), *marks.validators.values())
        changed |= {name for each in checks for name in each.info.fields}
        custom = kind.__pydantic_post_init__ or kind.__pydantic_custom_init__
        options = [name for name in config if name.startswith("str_") or name in _OPTIONS]
        changed |= (
            {"*"} if marks.model_validators or marks.root_validators or custom or options else set()
        )
    else:
        fields = {each.keyword: each for each in hints.fields_of(record.hint)}
        made = attrs.fields(kind) if attrs.has(kind) else ()
        changed |= {each.alias for each in made if each.converter or each.alias != each.name}
        is_custom = dataclasses.is_dataclass(kind) and not kind.__dataclass_params__.init  # type: ignore[union-attr]
        changed |= {"*"} if is_custom or hints.has_pydantic_settings(kind) else set()
    computed = {name for name in fields if isinstance(getattr(kind, name, None), property)}
    return {
        name: each._replace(hint=object) if changed & {name, "*"} else each
        for name, each in fields.items()
        if name not in computed
    }


def _model_field(name: str, info: Any) -> hints.Field:
    hint = Annotated[info.annotation, *info.metadata] if info.metadata else info.annotation
    default = hints.NO_DEFAULT if info.default_factory else info.default
    return hints.Field(info.alias or name, name, hint, info.is_required(), default)
