"""Arguments for a tool whose JSON schema was written elsewhere: converted, checked and completed.

Providers are shown a simplified schema. A call is checked against the whole original, by
jsonschema-rs, which is never allowed to fetch a reference. An argument may come under its alias,
and is received under its own name.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from rho_fsm.base.text import clip, plain
from rho_fsm.schemas._effort import depth_of, effort
from rho_fsm.schemas.aliases import aliases_in, renamed
from rho_fsm.schemas.arguments import located, other_spellings, read_against, summary
from rho_fsm.schemas.form import name_problems, plain_object
from rho_fsm.schemas.references import Schema, at_pointer

# Tried in this order after the one that a schema names. Many name none, or the wrong one.
_DRAFTS = (
    "https://json-schema.org/draft/2020-12/schema",
    "http://json-schema.org/draft-07/schema#",
    "http://json-schema.org/draft-04/schema#",
)
_MAPS_OF_SCHEMAS = (
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
)
# Listing a value's errors visits every alternative, which in a recursive union takes exponential
# time. Past this effort a value gets only a verdict. A schema that starts past it is refused.
_MOST_EFFORT = 5_000
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_DATA = ("const", "default", "enum", "examples", "dependentRequired")
# What Python's and JavaScript's usual patterns allow, and the standard's dialect spells otherwise.
_DIALECT = re.compile(r"(?P<kind>\\[wds])-|\\(?P<escaped>.)|\(\?P<")


class DeclaredSchema:
    """Raises `ValueError` or `TypeError` for a schema against which calls cannot be checked."""

    def __init__(self, original: Schema) -> None:
        self.shown = plain_object(original)
        self.aliases = aliases_in(self.shown)
        self._own_names = {alias: name for name, alias in self.aliases.items()}
        self._whole = _standard(original)
        self._validator = _compiled(self._whole)
        self._has_defaults = '"default"' in json.dumps(original)  # Finding them takes time.
        if effort(self._whole, depth=2) > _MOST_EFFORT:
            raise ValueError(f"it applies more than {_MOST_EFFORT} parts to one value")

    @property
    def own_fields(self) -> Schema:
        """The schemas that every call's arguments fit. `shown` also has those of alternatives."""
        return {} if "$ref" in self._whole else self._whole.get("properties", {})

    def problem(self, arguments: dict[str, Any]) -> str | None:
        for name, alias in self.aliases.items():
            if name in arguments and alias in arguments:
                return f"`{name}` and `{alias}` are one argument: give only `{alias}`"
        arguments, shown = renamed(arguments, self._own_names), self.shown
        is_closed = shown.get("additionalProperties") is False and "patternProperties" not in shown
        known = shown["properties"] if is_closed else arguments
        if problems := name_problems(arguments, known, shown["required"]):
            return summary(problems)
        reading = read_against(plain(arguments), shown, shown)
        if reading.faults:
            return summary([located(fault.path, fault.text) for fault in reading.faults])
        if self._validator.is_valid(value := self._retyped(reading.value)):
            return None
        problems = [_explain(error) for error in self._errors(value)]
        return summary(problems) or "a value is outside its bounds, length, pattern or alternatives"

    def received(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments, converted and with their defaults. The keys keep their order."""
        arguments = renamed(arguments, self._own_names)
        value = self._retyped(read_against(plain(arguments), self.shown, self.shown).value)
        if not self._has_defaults:
            return value
        places: dict[tuple[str, str], list[str]] = {}
        verdict = self._validator.evaluate(value).hierarchical()
        for forms, name, place in self._missing_defaults(value, verdict):
            places.setdefault((forms, name), []).append(place)
        if self._validator.is_valid(complete := self._with_defaults(value, places)):
            return complete
        # A default may break its own schema, as null does for a string. It is then left out.
        for default in places:
            fuller = self._with_defaults(value, {default: places[default]})
            value = fuller if self._validator.is_valid(fuller) else value
        return value

    def _with_defaults(
        self, value: dict[str, Any], places: dict[tuple[str, str], list[str]]
    ) -> dict[str, Any]:
        fuller: dict[str, Any] = plain(value)
        for (forms, name), objects in places.items():
            default = at_pointer(self._whole, forms)[name]["default"]
            for place in objects:
                at_pointer(fuller, place).setdefault(name, plain(default))
        return fuller

    def _errors(self, value: dict[str, Any]) -> list[jsonschema_rs.ValidationError]:
        if self._validator.is_valid(value) or effort(self._whole, depth_of(value)) > _MOST_EFFORT:
            return []
        return list(self._validator.iter_errors(value))

    def _retyped(self, value: dict[str, Any]) -> dict[str, Any]:
        """Convert the values whose type only the whole schema gives, as under `allOf` or `then`."""
        for error in self._errors(value):
            if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Type):
                fits = jsonschema_rs.validator_for({"type": error.kind.types}).is_valid
                meant = list(filter(fits, other_spellings(error.instance)))
                if meant and error.instance_path:
                    *place, key = error.instance_path
                    reduce(getitem, place, value)[key] = meant[-1]  # type: ignore[arg-type,index]
        return value

    def _missing_defaults(self, value: Any, verdict: Any) -> Iterator[tuple[str, str, str]]:
        """Yield (pointer to `properties`, name, pointer to the object) wherever those apply."""
        place, keyword = verdict["instanceLocation"], verdict["evaluationPath"].rpartition("/")[2]
        details = [each for each in verdict.get("details", ()) if each["valid"]]
        with suppress(LookupError):  # A part with an `$id` of its own has no pointer from the root.
            pointer = unquote(verdict["schemaLocation"].rpartition("#")[2])
            if keyword == "properties" and isinstance(holder := at_pointer(value, place), dict):
                yield from (
                    (pointer, name, place)
                    for name, form in at_pointer(self._whole, pointer).items()
                    if name not in holder and isinstance(form, dict) and "default" in form
                    # Inside an argument, such as a patch, a null often means "clear this".
                    if form["default"] is not None or not place
                )
        for detail in details[:1] if keyword == "anyOf" else details:
            yield from self._missing_defaults(value, detail)


def _compiled(schema: Schema) -> jsonschema_rs.Validator:
    errors = []
    for draft in dict.fromkeys([str(schema.get("$schema", _DRAFTS[0])), *_DRAFTS]):
        try:
            return jsonschema_rs.validator_for(schema | {"$schema": draft}, offline=True)
        except jsonschema_rs.ValidationError as error:
            errors.append(error.message)
    raise ValueError(clip(errors[-len(_DRAFTS)], 300))


def _standard(schema: Any) -> Any:
    """A copy in which the departures from the standard that servers commonly make are put right."""
    if isinstance(schema, list):
        return [_standard(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    made: Schema = {}
    for key, part in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(part, dict):
            made[key] = {name: _standard(form) for name, form in part.items()}
        elif key == "pattern" and isinstance(part, str):
            made[key] = _DIALECT.sub(_respelled, part)
        elif not _says_nothing(key, part):
            made[key] = part if key in _DATA else _standard(part)
    if made.pop("nullable", None) is True:  # OpenAPI's spelling.
        _allow_null(made)
    return made


def _says_nothing(key: str, part: Any) -> bool:
    """True for an unset keyword, a type such as "any", and `required` as a field's own flag."""
    if key == "type" and isinstance(part, str):
        return part not in _TYPES
    if key == "required" and isinstance(part, bool):
        return True
    return part is None and key not in ("const", "default")


def _allow_null(schema: Schema) -> None:
    """Change it in place, so that references to its parts stay right."""
    if "type" in schema:
        kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = list(dict.fromkeys([*kinds, "null"]))
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    combined = ("$ref", "allOf", "anyOf", "oneOf")
    if others := {key: schema.pop(key) for key in combined if key in schema}:
        schema["anyOf"] = [others, {"type": "null"}]


def _respelled(found: re.Match[str]) -> str:
    if found["kind"]:
        return found["kind"] + r"\x2d"
    if (escaped := found["escaped"]) is None:
        return "(?<"
    if escaped.isascii() and not escaped.isalnum():
        return rf"\x{ord(escaped):02x}"
    return {"A": "^", "Z": "$", "z": "$"}.get(escaped, found[0])


def _explain(error: jsonschema_rs.ValidationError, *, with_alternatives: bool = True) -> str:
    text = clip(error.message, 300).replace("\n", " ")
    # The model was not shown the alternatives at the root, so say what each of them lacks.
    alternatives = getattr(error.kind, "context", ()) if with_alternatives else ()
    if alternatives and all(alternatives):
        reasons = (_explain(errors[0], with_alternatives=False) for errors in alternatives)
        text = f"fits none of its alternatives ({clip(' | '.join(reasons), 1000)})"
    return located(tuple(error.instance_path), text)
