"""Generates arguments from a tool's JSON schema, using few values so that calls often share them.

The values depend on an argument's type and not on its name. Two tools that have different names for
the same thing therefore still get the same value.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, islice, product
from typing import Any, TypeAlias

from rho_fsm.model import ToolSpec
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.schemas.patterns import texts_matching
from rho_fsm.schemas.references import resolved
from rho_fsm.tools import Tool

Supplied: TypeAlias = Mapping[str, Sequence[Any]]  # The user's values, by argument name.
Options: TypeAlias = dict[str, list[Any]]  # For each argument, the values that it may be given.
# Takes a field's name, the values made from its schema, and a test of whether another value fits.
# It returns the values to use instead.
Suggest: TypeAlias = Callable[[str, list[Any], Callable[[Any], bool]], list[Any]]

_LEFT_OUT = object()
_FEW = range(3)
_NUMBERS = (1, 1000, 2)  # One is large, to exceed any limit above which a call needs approval.
_FORMATS = {
    "date": "2030-01-0{}",
    "date-time": "2030-01-0{}T12:00:00Z",
    "date-time-local": "2030-01-0{}T12:00:00",
    "past-date": "2000-01-0{}",
    "past-date-time": "2000-01-0{}T12:00:00Z",
    "time": "0{}:00:00Z",
    "partial-time": "0{}:00:00",
    "decimal": "{}",
    "base64": "AAA{}",
    "duration": "P{}D",
    "uuid": "00000000-0000-4000-8000-00000000000{}",
    "uuid4": "00000000-0000-4000-8000-00000000000{}",
    "email": "user{}@example.com",
    "hostname": "host{}.example.com",
    "uri": "https://example.com/{}",
    "ipv4": "192.0.2.{}",
    "ipv6": "2001:db8::{}",
}
_UNSTATED_FORMATS = ("date-time", "time", "decimal", "email", "uri")
# A type may take only some texts of the format that its schema states, as `NaiveDatetime` does.
_NARROWER = {
    "naive": {"date-time": "date-time-local"},
    "past": {"date-time": "past-date-time", "date": "past-date"},
}
_MOST_TRIALS = 1000


def arguments_for(
    spec: ToolSpec, choices: Sequence[int], supplied: Supplied, tool: Tool | None
) -> dict[str, Any]:
    """Make one call's arguments. `choices`, repeated as needed, selects each argument's value."""
    return chosen(options_for(spec, supplied, tool), choices)


def options_for(
    spec: ToolSpec, supplied: Supplied, tool: Tool | None, suggest: Suggest | None = None
) -> Options:
    """List the values to try for each argument, the likeliest first."""
    schema = spec.parameters

    def made(text_format: str, suggest: Suggest | None = None) -> Options:
        return _Values(schema, supplied, text_format, suggest).fields(schema, ()) or {}

    formats = _formats_wanted(tool, made) if tool else {}
    by_format = {each: made(each, suggest) for each in {"", *formats.values()}}
    return {name: by_format[formats.get(name, "")][name] for name in by_format[""]}


def _formats_wanted(tool: Tool, made: Callable[[str], Options]) -> dict[str, str]:
    """Find by trial which arguments need which form of text.

    A schema does not show what a validator or a mapping's key needs. A plain text takes any form,
    so the search starts from one form for all, and then takes it back wherever it is not needed.
    """
    made = functools.cache(made)

    def is_taken(formats: dict[str, str], choice: int) -> bool:
        options = {name: made(formats.get(name, ""))[name] for name in made("")}
        return not problem_with(tool, chosen(options, [choice]))

    for choice in (1, 0):  # With the optional arguments, and then without.
        if is_taken({}, choice):
            return {}
        tried = [each for each in (*_UNSTATED_FORMATS, *_NARROWER) if made(each) != made("")]
        texts = [name for name in made("") if any(made(t)[name] != made("")[name] for t in tried)]
        for formats in islice(_assignments(texts, tried), _MOST_TRIALS):
            if is_taken(formats, choice):
                for name in texts:
                    formats |= {name: ""} if is_taken(formats | {name: ""}, choice) else {}
                return formats
    return {}


def _assignments(names: list[str], formats: list[str]) -> Iterator[dict[str, str]]:
    """Each way to give the names a format, those with the fewest exceptions to one format first."""
    for count in range(len(names)):
        for exceptions in combinations(names, count):
            for usual, *others in product(formats, repeat=count + 1):
                yield dict.fromkeys(names, usual) | dict(zip(exceptions, others, strict=True))


def names_in(schema: Any) -> Iterator[str]:
    """Yield the names of the arguments, and of the fields inside them."""
    if isinstance(schema, dict):
        yield from schema["properties"] if isinstance(schema.get("properties"), dict) else ()
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from names_in(part)


def chosen(fields: Options, choices: Sequence[int]) -> dict[str, Any]:
    picked = {
        name: values[choices[at % len(choices)] % len(values)]
        for at, (name, values) in enumerate(fields.items())
    }
    return {name: value for name, value in picked.items() if value is not _LEFT_OUT}


class _Values:
    """Lists candidate values for the parts of one schema.

    The `inside` parameters hold the references being followed. A recursive reference has no values.
    """

    def __init__(
        self, root: dict[str, Any], supplied: Supplied, text_format: str, suggest: Suggest | None
    ) -> None:
        self._root, self._supplied, self._suggest = root, supplied, suggest
        self._field = ""  # The name of the innermost field whose values are being listed.
        self._any_text = {"format": text_format} if text_format in _FORMATS else {}
        self._narrower = _NARROWER.get(text_format, {})

    def fields(self, schema: dict[str, Any], inside: tuple[str, ...]) -> dict[str, Any] | None:
        """Return the values for each field of an object, or None if a required field has none."""
        required, fields = schema.get("required") or (), {}
        for name, form in (
            dict.fromkeys(required, True) | (schema.get("properties") or {})
        ).items():
            self._field = name
            if name in self._supplied:
                values = list(self._supplied[name])
            elif name in required:
                values = self.of(form, inside)
            # Also pass the default explicitly, which must count as the same call as leaving it out.
            else:
                default = [form["default"]] if isinstance(form, dict) and "default" in form else []
                others = [value for value in self.of(form, inside) if value not in default]
                values = [_LEFT_OUT, *others, *default]
            if not values:
                return None
            fields[name] = values
        return fields

    def of(self, schema: Any, inside: tuple[str, ...]) -> list[Any]:
        """Return a few values that fit `schema`, the simplest first."""
        if not isinstance(schema, dict):
            return _texts(self._any_text) if schema else []
        if (reference := schema.get("$ref")) is not None:
            if reference in inside:
                return []
            return self.of(self._merged(schema, "$ref", [schema]), (*inside, reference))
        if "const" in schema:
            return [schema["const"]]
        if listed := schema.get("enum") or schema.get("examples"):
            if self._suggest and all(isinstance(each, str) for each in listed):
                return self._suggest(self._field, list(listed), listed.__contains__)
            return list(listed)
        if "allOf" in schema:
            return self.of(self._merged(schema, "allOf", schema["allOf"]), inside)
        for key in ("anyOf", "oneOf"):
            if key in schema:
                rest = {name: value for name, value in schema.items() if name != key}
                options = [rest | each for each in schema[key] if isinstance(each, dict)]
                return [value for option in options for value in self.of(option, inside)]
        kinds = schema.get("type", "object" if "properties" in schema else "string")
        kinds = kinds if isinstance(kinds, list) else [kinds]
        return [value for kind in kinds for value in self._of_kind(kind, schema, inside)]

    def _of_kind(self, kind: str, schema: dict[str, Any], inside: tuple[str, ...]) -> list[Any]:
        match kind:
            case "null":
                return [None]
            case "boolean":
                return [False, True]
            case "integer" | "number":
                return self._suggested(_numbers(schema, whole=kind == "integer"), kind, schema)
            case "array":
                return self._arrays(schema, inside)
            case "object":
                return self._objects(schema, inside)
        if self._suggest and schema.get("format") == "decimal":  # It takes numbers too.
            return self._suggested(list(_NUMBERS), "number", schema)
        if narrower := self._narrower.get(schema.get("format", "")):
            schema = schema | {"format": narrower}
        texts = _texts(schema if "pattern" in schema else self._any_text | schema)
        return self._suggested(texts, "string", schema)

    def _suggested(self, own: list[Any], kind: str, schema: dict[str, Any]) -> list[Any]:
        if self._suggest is None:
            return own
        return self._suggest(self._field, own, lambda value: _fits(value, kind, schema))

    def _objects(self, schema: dict[str, Any], inside: tuple[str, ...]) -> list[Any]:
        if not schema.get("properties") and (form := schema.get("additionalProperties")):
            keys = self.of(schema.get("propertyNames", True), inside)
            return [{k: v} for k, v in zip(keys, self.of(form, inside), strict=False)] or [{}]
        if (fields := self.fields(schema, inside)) is None:
            return []
        count = max(map(len, fields.values()), default=1)
        return [chosen(fields, [choice]) for choice in range(count)]

    def _arrays(self, schema: dict[str, Any], inside: tuple[str, ...]) -> list[Any]:
        items = schema.get("prefixItems") or schema.get("items", True)
        if isinstance(items, list):
            columns = [self.of(form, inside) for form in items]
            return [[c[at % len(c)] for c in columns] for at in _FEW] if all(columns) else []
        least, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
        if not (values := self.of(items, inside)):
            return [] if least else [[]]
        length = min(max(least, 1), most)
        return [
            [values[(first + at) % len(values)] for at in range(length)]
            for first in range(len(values))
        ]

    def _merged(self, schema: dict[str, Any], key: str, parts: list[Any]) -> dict[str, Any]:
        """Return `schema` with its `key` replaced by the keywords of `parts`."""
        merged = {name: value for name, value in schema.items() if name != key}
        for each in parts:
            part = resolved(each, self._root)
            properties = part.get("properties", {}) | merged.get("properties", {})
            required = [*part.get("required", ()), *merged.get("required", ())]
            merged = part | merged | {"required": required}
            merged |= {"properties": properties} if properties else {}
        return merged


def _fits(value: Any, kind: str, schema: dict[str, Any]) -> bool:
    """A quick first test. The tool itself has the last word."""
    if kind == "string":
        with contextlib.suppress(re.error):
            return isinstance(value, str) and bool(re.search(schema.get("pattern", ""), value))
        return False
    is_number = type(value) is int or (type(value) is float and kind == "number")
    return is_number and schema.get("minimum", value) <= value <= schema.get("maximum", value)


def _texts(schema: dict[str, Any]) -> list[Any]:
    if template := _FORMATS.get(schema.get("format") or schema.get("contentEncoding", "")):
        return [template.format(at + 1) for at in _FEW]
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if "pattern" in schema and (texts := texts_matching(schema["pattern"], least)):
        return texts
    return [(letter * max(least, 1))[:most] for letter in "abc"]


def _numbers(schema: dict[str, Any], whole: bool) -> list[Any]:
    above, below = schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum")
    low = schema.get("minimum", -math.inf if above is None else above)
    high = schema.get("maximum", math.inf if below is None else below)
    step = schema.get("multipleOf", 1 if whole else None)
    near = [*_NUMBERS, low, high, low + (step or 1), (low + high) / 2]
    near += [high - (step or 1), high - 2 * (step or 1)]
    near = [number for number in near if math.isfinite(number)]
    near = [math.ceil(number / step) * step for number in near] if step else near
    fitting = [n for n in near if low <= n <= high and n not in (above, below)]
    return list(dict.fromkeys(fitting))[: len(_FEW)]
