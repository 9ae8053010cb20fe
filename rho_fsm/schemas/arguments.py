"""Reading what a model sent in the light of the schema that it was shown.

Models often send the right value in the wrong JSON type: `"40"`, `40.0`, or a list inside a
string. A value is converted only if the schema does not take it as it is, and it has one reading.
The same pass finds what a validation library would let through in silence, such as an unknown
field. Bounds, lengths and patterns are not checked here.
"""

import json
import logging
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from rho_fsm.base.text import clip, mend
from rho_fsm.errors import FormatError, ToolError
from rho_fsm.schemas.references import Schema, options_of

Path: TypeAlias = tuple[str | int, ...]

_PROBLEMS_TOLD = 20
_EXACT_FLOATS = 2**53  # Past this, a float may not be the integer that the model wrote.
_KINDS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_TIME_FORMATS = ("date-time", "date-time-local", "time", "partial-time")
_WITHOUT_SECONDS = re.compile(r"((?:[\d-]{10}[Tt ])?\d\d:\d\d)([Zz]|[+-][\d:]{4,5}|)")
_NOT_FINITE = re.compile(r"(?i)\s*[+-]?(s?nan\d*|inf|infinity)\s*")


class Fault(NamedTuple):
    # Every library refuses a "misfit", and a "no_choice" of those listed. Some would drop an
    # "unknown" field without a word, or take a "misread" value for something that the model did
    # not say, such as `true` for 1.
    kind: Literal["misfit", "no_choice", "unknown", "misread"]
    text: str
    path: Path = ()


class Reading(NamedTuple):
    value: Any
    faults: Sequence[Fault] = ()
    converted: bool = False


def read_against(
    value: Any, schema: Any, root: Schema, *, scalars: bool = True, seconds: bool = False
) -> Reading:
    """Read JSON data, which is not changed. References in `schema` point into `root`.

    With `scalars=False`, numbers and booleans keep their spelling, for a library that converts
    them by rules of its own. With `seconds`, a time that has none gets them.
    """
    return _Reader(root, scalars, seconds).read(value, schema)


def located(path: Path, text: str) -> str:
    steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return f"`{steps.removeprefix('.')}`: {text}" if path else text


def for_the_model(error: Exception) -> str:
    """An error's text if it was written for the model. Otherwise its type, with a log line."""
    if isinstance(error, ToolError | FormatError):
        return mend(str(error))
    logging.getLogger("rho_fsm").warning("a tool's value could not be read", exc_info=error)
    return type(error).__name__


def summary(problems: Sequence[str]) -> str | None:
    """The problems as one text for the model, or None if there are none."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) > _PROBLEMS_TOLD:
        distinct[_PROBLEMS_TOLD:] = [f"and {len(distinct) - _PROBLEMS_TOLD} more"]
    return "; ".join(distinct) or None


class _Reader:
    def __init__(self, root: Schema, scalars: bool, seconds: bool) -> None:
        self._root, self._scalars, self._seconds = root, scalars, seconds
        # Without this, nested unions would take exponential time. The value is kept with its
        # reading so that its id is not used again.
        self._seen: dict[tuple[int, int], tuple[Any, Reading]] = {}

    def read(self, value: Any, schema: Any) -> Reading:
        options = list(options_of(schema, self._root))
        if not options or any(_kinds(option) is None for option in options):
            return Reading(value)
        if taking := [option for option in options if _takes(option, value)]:
            reading = self._best(value, taking)
            # "2" may still be meant for the int in `Literal["all"] | int`.
            if not reading.faults or isinstance(value, list | dict):
                return reading
        if not taking or _passes_for_a_number(value, options):
            reading = Reading(value, [_wrong_kind(value, options)])
        for meant in other_spellings(value):
            if taking := [option for option in options if _takes(option, meant)]:
                best = self._best(meant, taking)
                if best.faults and not isinstance(meant, list | dict):
                    break
                is_choice = all(_choices(option) is not None for option in taking)
                keep = isinstance(meant, int | float) and not self._scalars and not is_choice
                return Reading(value if keep else best.value, best.faults, converted=True)
        return reading

    def _best(self, value: Any, options: list[Schema]) -> Reading:
        if len(options) == 1:
            return self._read_as(value, options[0])
        readings = []
        for option in options:
            key = id(value), id(option)
            if key not in self._seen:
                self._seen[key] = value, self._read_as(value, option)
            readings.append(self._seen[key][1])
        best = min(readings, key=_distance)
        if best.converted and not best.faults:
            meanings = {json.dumps(each.value) for each in readings if not each.faults}
            if len(meanings) > 1:
                text = "this can be read in several ways: use the types that the schema gives"
                return Reading(value, [Fault("misread", text)])
        return best

    def _read_as(self, value: Any, schema: Schema) -> Reading:
        if (choices := _choices(schema)) is not None and value not in choices:
            return Reading(value, [Fault("no_choice", f"expected one of {_shown(choices)}")])
        if isinstance(value, dict):
            return self._read_object(value, schema)
        if isinstance(value, list):
            return self._read_array(value, schema)
        is_time = self._seconds and schema.get("format") in _TIME_FORMATS
        if is_time and (short := _WITHOUT_SECONDS.fullmatch(str(value))):
            return Reading(f"{short[1]}:00{short[2]}", converted=True)
        is_nan = schema.get("format") == "decimal" and _NOT_FINITE.fullmatch(_bare(value))
        is_huge = (
            schema.get("type") == "number"
            and type(value) is int
            and abs(value) > sys.float_info.max
        )
        if is_nan or is_huge:
            return Reading(value, [Fault("misread", "expected a finite number")])
        return Reading(value)

    def _read_object(self, value: dict[str, Any], schema: Schema) -> Reading:
        known = _member(schema, "properties", dict)
        others = {} if "patternProperties" in schema else schema.get("additionalProperties")
        faults = [
            Fault("misfit", f"missing required field `{name}`")
            for name in _member(schema, "required", list)
            if isinstance(name, str) and name not in value
        ]
        if others is False:
            text = f"unknown field (the fields are: {', '.join(known) or 'none'})"
            faults += [Fault("unknown", text, (name,)) for name in value if name not in known]
        parts = {name: self.read(item, known.get(name, others)) for name, item in value.items()}
        for name, part in parts.items():
            faults += _within(name, part)
        converted = any(part.converted for part in parts.values())
        return Reading({name: part.value for name, part in parts.items()}, faults, converted)

    def _read_array(self, value: list[Any], schema: Schema) -> Reading:
        first = _member(schema, "prefixItems", list)
        parts = [
            self.read(item, first[place] if place < len(first) else schema.get("items"))
            for place, item in enumerate(value)
        ]
        faults = [fault for place, part in enumerate(parts) for fault in _within(place, part)]
        if first and schema.get("maxItems") == len(first) < len(value):
            faults.append(Fault("misread", f"expected at most {len(first)} items"))
        converted = any(part.converted for part in parts)
        return Reading([part.value for part in parts], faults, converted)


def _member(schema: Schema, key: str, kind: type) -> Any:
    """A schema from outside may hold anything under a keyword."""
    return found if isinstance(found := schema.get(key), kind) else kind()


def _within(step: str | int, part: Reading) -> list[Fault]:
    return [Fault(kind, text, (step, *path)) for kind, text, path in part.faults]


def _distance(reading: Reading) -> tuple[bool, int, int, bool]:
    """Orders the readings of a union. A wrong tag says the most against an alternative."""
    wrong_tags = [fault for fault in reading.faults if fault.kind == "no_choice"]
    return bool(reading.faults), len(wrong_tags), len(reading.faults), reading.converted


def _choices(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else _member(schema, "enum", list) or None


def _kinds(schema: Schema) -> list[str] | None:
    """The JSON types that a schema takes, or None if it takes any."""
    if (choices := _choices(schema)) is not None:
        return [_KINDS.get(type(choice), "string") for choice in choices]
    named = schema.get("type")
    kinds: list[Any] = named if isinstance(named, list) else [named]
    return kinds if all(kind in _KINDS.values() for kind in kinds) else None


def _takes(schema: Schema, value: Any) -> bool:
    kind, kinds = _KINDS[type(value)], _kinds(schema) or ()
    return kind in kinds or (kind == "integer" and "number" in kinds)


def other_spellings(value: Any) -> Iterator[Any]:
    """What else the model may have meant by a value, with the nearest first."""
    if isinstance(value, str):
        if (word := value.strip().lower()) in _WORDS:
            yield _WORDS[word]
            return
        try:
            written, value = value, msgspec.json.decode(value)
        except (ValueError, RecursionError):
            return
        if not isinstance(value, str):
            yield value
        if not re.fullmatch(r"\s*-?\d+\.0+\s*", written):  # Other digits may have been rounded.
            return
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_FLOATS:
        yield int(value)


def _all_kinds(options: list[Schema]) -> list[str]:
    return list(dict.fromkeys(kind for option in options for kind in _kinds(option) or ()))


def _passes_for_a_number(value: Any, options: list[Schema]) -> bool:
    """Whether a lenient library would make a number of what is none: a boolean, or "NaN"."""
    if not {"integer", "number"} & {*_all_kinds(options)}:
        return False
    try:
        return isinstance(value, bool) or (
            isinstance(value, str) and not math.isfinite(float(_bare(value)))
        )
    except ValueError:
        return False


def _bare(number: Any) -> str:
    """Libraries skip underscores anywhere in a number, and so read "n_an" as NaN."""
    return str(number).replace("_", "")


def _wrong_kind(value: Any, options: list[Schema]) -> Fault:
    text = f"expected {' or '.join(_all_kinds(options))}, got {_shown(value)}"
    return Fault("misread" if _passes_for_a_number(value, options) else "misfit", text)


def _shown(value: Any) -> str:
    return clip(json.dumps(value, ensure_ascii=False), 200).replace("\n", " ")
