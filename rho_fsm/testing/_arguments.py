"""Generates arguments from a tool's JSON schema, using few values so that calls often share them.

The values depend on an argument's type and not on its name. Two tools that have different names for
the same thing therefore still get the same value.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rho_fsm.model import ToolSpec
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._patterns import texts_matching
from rho_fsm.tools import Tool

Supplied: TypeAlias = Mapping[str, Sequence[Any]]  # The user's values, by argument name.

_LEFT_OUT = object()
_FEW = range(3)
_NUMBERS = (1, 1000, 2)  # One is large, to exceed any limit above which a call needs approval.
_FORMATS = {
    "date": "2030-01-0{}",
    "date-time": "2030-01-0{}T12:00:00Z",
    "time": "0{}:00:00",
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


def arguments_for(
    spec: ToolSpec, choices: Sequence[int], supplied: Supplied, tool: Tool | None
) -> dict[str, Any]:
    """Make one call's arguments. `choices`, repeated as needed, selects each argument's value.

    A schema says only "string" for a `datetime` and similar types. So if `tool` is given and
    rejects an argument, other text formats are tried for that argument.
    """
    schema = spec.parameters

    def made(text_format: str) -> dict[str, Any]:
        return _chosen(_Values(schema, supplied, text_format).fields(schema, ()) or {}, choices)

    def problem(arguments: dict[str, Any]) -> str:
        return (tool and problem_with(tool, arguments)) or ""

    arguments = made("")
    for text_format in _UNSTATED_FORMATS:
        if not (complaint := problem(arguments)):
            break
        for name, value in made(text_format).items():
            mention = re.compile(rf"`{re.escape(name)}\b")
            other = arguments | {name: value}
            if mention.search(complaint) and not mention.search(problem(other)):
                arguments = other
    return arguments


def names_in(schema: Any) -> Iterator[str]:
    """Yield the names of the arguments, and of the fields inside them."""
    if isinstance(schema, dict):
        yield from schema["properties"] if isinstance(schema.get("properties"), dict) else ()
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from names_in(part)


def _chosen(fields: dict[str, list[Any]], choices: Sequence[int]) -> dict[str, Any]:
    chosen = {
        name: values[choices[at % len(choices)] % len(values)]
        for at, (name, values) in enumerate(fields.items())
    }
    return {name: value for name, value in chosen.items() if value is not _LEFT_OUT}


class _Values:
    """Lists candidate values for the parts of one schema.

    The `inside` parameters hold the references being followed. A recursive reference has no values.
    """

    def __init__(self, root: dict[str, Any], supplied: Supplied, text_format: str) -> None:
        self._root, self._supplied = root, supplied
        self._any_text = {"format": text_format} if text_format else {}

    def fields(self, schema: dict[str, Any], inside: tuple[str, ...]) -> dict[str, Any] | None:
        """Return the values for each field of an object, or None if a required field has none."""
        required, fields = schema.get("required") or (), {}
        for name, form in (
            dict.fromkeys(required, True) | (schema.get("properties") or {})
        ).items():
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
                return _numbers(schema, whole=kind == "integer")
            case "array":
                return self._arrays(schema, inside)
            case "object":
                return self._objects(schema, inside)
        return _texts(schema if "pattern" in schema else self._any_text | schema)

    def _objects(self, schema: dict[str, Any], inside: tuple[str, ...]) -> list[Any]:
        if not schema.get("properties") and (form := schema.get("additionalProperties")):
            keys = self.of(schema.get("propertyNames", True), inside)
            return [{k: v} for k, v in zip(keys, self.of(form, inside), strict=False)] or [{}]
        if (fields := self.fields(schema, inside)) is None:
            return []
        count = max(map(len, fields.values()), default=1)
        return [_chosen(fields, [choice]) for choice in range(count)]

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
        for part in parts:
            if isinstance(part, dict) and "$ref" in part:
                steps, part = str(part["$ref"]).split("/")[1:], self._root
                for step in steps:
                    part = part.get(step) if isinstance(part, dict) else None
            if isinstance(part, dict):
                properties = part.get("properties", {}) | merged.get("properties", {})
                required = [*part.get("required", ()), *merged.get("required", ())]
                merged = part | merged | {"required": required}
                merged |= {"properties": properties} if properties else {}
        return merged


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
