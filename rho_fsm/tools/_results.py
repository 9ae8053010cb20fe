"""Converts a function's return value to a tool output, or raises an error that names its type.

Table and array libraries are recognised by their methods, so none of them is imported.
"""

import datetime
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec
from attrs import evolve

from rho_fsm.base.text import plain
from rho_fsm.errors import ToolError, UnknownOutcomeError
from rho_fsm.messages import File, Image, ToolOutput, is_pdf
from rho_fsm.schemas.arguments import for_the_model

ITERATED_ITEMS = 100_000  # An iterator may never end. This is far more than a model is shown.
_TOO_MANY = f"has more than {ITERATED_ITEMS} items"
# `to_pylist` is pyarrow's and `to_dicts` is polars'. The others cover numpy, torch, pandas' indexes
# and the array module.
_LIST_METHODS = ("to_pylist", "to_dicts", "tolist", "to_list")


class ResultError(UnknownOutcomeError):
    """The tool ran, and may have taken effect, but its result cannot be given to the model."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the tool ran, but its result cannot be read: {for_the_model(error)}")


def as_output(value: Any) -> ToolOutput:
    if isinstance(value, ToolOutput):
        return value if type(value.text) is str else evolve(value, text=_text(value.text))
    if isinstance(value, Image):
        return ToolOutput("", images=[value])
    if isinstance(value, File):
        return ToolOutput("", files=[value])
    if isinstance(value, bytes) and is_pdf(value):
        return ToolOutput("", files=[File.load(value)])
    return ToolOutput(_text(value))


async def collect(items: AsyncIterable[Any]) -> list[Any]:
    found = []
    try:
        async for item in items:
            found.append(item)
            if len(found) > ITERATED_ITEMS:
                raise ToolError(f"this {_type_name(items)} {_TOO_MANY}")
    except Exception as error:
        raise ResultError(error) from error
    return found


def as_data(value: Any) -> Any:
    """`value` as JSON data. Raises for an object whose text would show only its class."""
    return plain(value, convert=_simpler)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    try:
        return msgspec.json.encode(as_data(value)).decode()
    except Exception as error:  # Wrap even a ToolError, which would wrongly say that nothing ran.
        raise ResultError(error) from error


def _simpler(value: Any) -> Any:
    """One step toward JSON, for a value that msgspec does not know."""
    kind = type(value)
    if hasattr(kind, "model_dump"):  # A pydantic model.
        return value.model_dump(mode="json")
    if kind.__name__ in ("NAType", "NaTType"):  # How pandas marks a missing value.
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(kind, "itertuples"):
        return _data_frame(value)
    if hasattr(kind, "to_frame") and hasattr(kind, "items"):  # A pandas Series.
        return _labelled(value.index, value) if _has_labels(value.index) else value.tolist()
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        return value.astype(str).tolist()  # numpy's times would otherwise become bare integers.
    for method in _LIST_METHODS:
        if hasattr(kind, method):
            simpler = getattr(value, method)()
            # numpy's long double converts to itself, which would never end.
            return str(value) if type(simpler) is kind else simpler
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(kind, "keys") and issubclass(kind, Sequence):  # Such as sqlite3.Row.
        return _labelled(value.keys(), value)
    if hasattr(kind, "keys") and hasattr(kind, "items") and not _has_own_str(value):
        return _labelled(value.keys(), [item for _, item in value.items()])
    if hasattr(kind, "_asdict"):  # A row of SQLAlchemy's.
        return _labelled(value._fields, value)
    for base in (float, int):
        if isinstance(value, base):
            return base(value)
    return _items_or_text(value)


def _has_own_str(value: Any) -> bool:
    return any("__str__" in vars(base) for base in type(value).__mro__[:-1])


def _items_or_text(value: Any) -> Any:
    has_text = _has_own_str(value)
    if isinstance(value, Iterable) and not has_text:
        items = list(islice(value, ITERATED_ITEMS + 1))
        if len(items) > ITERATED_ITEMS:
            raise ToolError(f"this {_type_name(value)} {_TOO_MANY}")
        return items
    text = str(value)
    if text.startswith("<") and (not has_text or " at 0x" in text):  # Such as <Response [200]>.
        raise ToolError(
            f"{_type_name(value)} has no JSON form: return text, JSON's types, a dataclass or a "
            "pydantic model"
        )
    return text


def _data_frame(frame: Any) -> list[dict[str, Any]]:
    if _has_labels(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    return [_labelled(frame.columns, row) for row in frame.itertuples(index=False, name=None)]


def _has_labels(index: Any) -> bool:
    """False for the index that pandas gives by default, which only counts the rows."""
    return index.name is not None or list(index) != list(range(len(index)))


def _labelled(labels: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    """Pair labels with values. A repeated label gets a number, so that no value is lost."""
    found: dict[str, Any] = {}
    uses: dict[str, int] = {}
    for label, value in zip(labels, values, strict=True):
        key = name = label if type(label) is str else str(as_data(label))
        while key in found:
            uses[name] = uses.get(name, 1) + 1
            key = f"{name} ({uses[name]})"
        found[key] = value
    return found


def _type_name(value: Any) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
