"""Values that fit a JSON schema, for the parts of a story that a proof leaves open.

They are guesses. A story is reported only once the tools themselves have accepted them.
"""

import datetime
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rho_fsm.errors import ConfigError
from rho_fsm.rules.proof.subject import ProvedTool
from rho_fsm.schemas.patterns import text_for
from rho_fsm.schemas.references import Schema, options_of
from rho_fsm.schemas.shape import Shape

_DEEPEST = 8
_FORMATS = {
    "uuid": "00000000-0000-4000-8000-{:012}",
    "email": "user{}@example.com",
    "uri": "https://example.com/{}",
    "duration": "PT{}S",
    "time": "00:00:00.{:06}Z",
    "partial-time": "00:00:00.{:06}",
    "date-time-local": "2030-01-01T00:00:00.{:06}",
}


def forms_of(schema: Any, root: Schema) -> Iterator[Schema]:
    """A schema's alternatives, each of one type. An empty one may be anything."""
    for option in options_of(schema, root):
        kinds = option.get("type")
        yield from [option | {"type": k} for k in kinds] if isinstance(kinds, list) else [option]


def main_form(schema: Any, root: Schema) -> Schema:
    return next((each for each in forms_of(schema, root) if each.get("type") != "null"), {})


def parameter(tool: ProvedTool, name: str) -> Schema:
    root = tool.spec.parameters
    return main_form(root.get("properties", {}).get(name), root)


def result_schema(tool: ProvedTool) -> Schema:
    definitions: dict[str, Any] = {}
    try:
        return {**Shape(tool.returns, definitions, "").schema, "$defs": definitions}
    except ConfigError:
        return {}


def completed(value: Any, schema: Any, root: Schema, depth: int = 0) -> Any:
    """`value` with its required fields. A `...` in it stands for any value that fits."""
    form = main_form(schema, root)
    if value is ...:
        return example(form, root, depth=depth)
    if isinstance(value, list):
        return [completed(each, form.get("items"), root, depth + 1) for each in value]
    if not isinstance(value, dict):
        return value
    fields = value | {name: ... for name in form.get("required", ()) if name not in value}
    schemas = form.get("properties", {})
    return {k: completed(each, schemas.get(k), root, depth + 1) for k, each in fields.items()}


def example(schema: Any, root: Schema, number: int = 0, depth: int = 0) -> Any:
    """A value that differs for each number, as far as the schema has that many."""
    form = main_form(schema, root)
    kind, choices = form.get("type"), [form["const"]] if "const" in form else form.get("enum")
    if depth > _DEEPEST:
        return None
    if choices:
        return choices[number % len(choices)]
    if kind in ("integer", "number"):
        return _number(form, number)
    if kind == "boolean":
        return number % 2 == 0
    if kind == "array":
        size = max(form.get("minItems", 0), bool(number) or not depth)
        items = form.get("prefixItems") or [form.get("items")] * size
        return [example(each, root, number + at, depth + 1) for at, each in enumerate(items)]
    if kind == "object":
        fields = form.get("properties") or {"value": form.get("additionalProperties")}
        names = form.get("required") or list(fields)[: bool(number)]
        return {name: example(fields.get(name), root, number, depth + 1) for name in names}
    return _text(form, number)


def variety(form: Schema) -> int:
    """A rank of how freely values of this form can be chosen."""
    if "enum" in form or "const" in form or form.get("type") == "boolean":
        return 0
    if form.keys() & {"pattern", "format", "minLength", "minimum", "exclusiveMinimum", "maximum"}:
        return 1
    return 3 if form.get("type", "string") == "string" else 2


def _number(form: Schema, number: int) -> int | float:
    low = max(form.get("minimum", -math.inf), form.get("exclusiveMinimum", -math.inf))
    high = min(form.get("maximum", math.inf), form.get("exclusiveMaximum", math.inf))
    step = form.get("multipleOf", 1)
    if high - low <= step and form["type"] == "number":
        return float(low + (high - low) / (number + 2))
    if high <= step and low == -math.inf:
        return int((high // step - 1 - number) * step)
    first = 1 if low <= 0 and high >= step else low // step + 1
    first = low // step if low == form.get("minimum") and low > 0 and not low % step else first
    return int((first + number) * step)


def _text(form: Schema, number: int) -> str:
    # Stories begin on this day, so the dates are in their future and their past by turns.
    days = datetime.timedelta((number % 50_000 + 1) * (-1) ** number)
    kind, day = form.get("format"), datetime.date(2030, 1, 1) + days
    if kind in ("date", "date-time"):
        return f"{day}T00:00:00Z" if kind == "date-time" else str(day)
    if kind in _FORMATS:
        return _FORMATS[kind].format(number + 1)
    text = str(number + 1).zfill(form.get("minLength", 0))
    with suppress(re.error):
        if not re.search(pattern := form.get("pattern", ""), text):
            return text_for(pattern, number, repeats=max(form.get("minLength", 0), 3))
    return text
