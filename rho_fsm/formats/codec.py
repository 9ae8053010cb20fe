"""Events and entries to and from JSON data."""

import math
from collections.abc import Callable
from datetime import datetime
from typing import Any, get_args

import attrs
import cattrs
from cattrs.gen import make_dict_unstructure_fn, override

from rho_fsm.base.text import plain
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.errors import FormatError
from rho_fsm.events import IF_SET, Event
from rho_fsm.formats import pi
from rho_fsm.messages import AssistantBlock, File, Image, Message, Text

__all__ = ["from_json", "to_json"]

EVENT_TYPES: dict[str, type[Event]] = {kind.type: kind for kind in get_args(Event)}


def to_json(value: Event | Entry) -> dict[str, Any]:
    """An event as a plain dict of `type` and its fields, or an entry as a line of a session."""
    if isinstance(value, Entry):
        return pi.write_entry(value)
    return {"type": value.type, **_converter.unstructure(value)}


def from_json(data: dict[str, Any]) -> Event | Entry:
    """Reverse `to_json`, ignoring unknown keys. Raise `FormatError` for anything else."""
    kind = data.get("type") if isinstance(data, dict) else None
    if not isinstance(kind, str):
        raise FormatError("an event or an entry is a JSON object with a 'type'")
    if "parentId" in data:  # Two entry types share their names with events.
        return pi.read_entry(data)
    if kind not in EVENT_TYPES:
        raise FormatError(f"unknown event type {kind!r}")
    try:
        return _converter.structure(data, EVENT_TYPES[kind])
    except cattrs.BaseValidationError as error:
        raise FormatError(f"not a valid {kind} event: {explain(error)}") from None


def explain(error: cattrs.BaseValidationError) -> str:
    def phrase(cause: BaseException, kind: type | None) -> str:
        ours = isinstance(cause, FormatError)
        return str(cause) if ours else cattrs.v.format_exception(cause, kind)

    return "; ".join(cattrs.transform_error(error, format_exception=phrase))


def make_converter() -> cattrs.Converter:
    """A converter that writes entries, messages and blocks as pi does, and coerces nothing."""
    converter = cattrs.Converter(unstruct_collection_overrides={frozenset: sorted, tuple: list})
    for scalar in (str, int, bool):
        converter.register_structure_hook(scalar, _expecting(scalar, lambda value: value))
    converter.register_structure_hook(float, _read_float)
    converter.register_unstructure_hook_func(lambda kind: kind is Any, _write_any)
    converter.register_structure_hook_func(
        lambda kind: kind == dict[str, Any], _expecting(dict, lambda value: value)
    )

    pi_forms: list[tuple[list[Any], Callable[[Any], Any], Callable[[Any], Any]]] = [
        ([Entry, MessageEntry | NoticeEntry, *get_args(Entry)], pi.write_entry, pi.read_entry),
        ([Message, *get_args(Message)], pi.write_message, pi.read_message),
        (
            [AssistantBlock, Text | Image, Text | Image | File, *get_args(pi.Block)],
            pi.write_block,
            pi.read_block,
        ),
    ]
    for kinds, write, read in pi_forms:
        for kind in kinds:
            converter.register_unstructure_hook(kind, write)
            converter.register_structure_hook(kind, _expecting(kind, read))
    converter.register_unstructure_hook(datetime, datetime.isoformat)
    converter.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))
    converter.register_unstructure_hook_factory(lambda kind: kind in get_args(Event), _event_writer)
    return converter


def _event_writer(kind: Any, converter: cattrs.BaseConverter) -> Callable[[Any], Any]:
    omitted = override(omit_if_default=True)
    marked: Any = {each.name: omitted for each in attrs.fields(kind) if each.metadata == IF_SET}
    return make_dict_unstructure_fn(kind, converter, **marked)


def _expecting(kind: Any, read: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    def hook(data: Any, _: Any) -> Any:
        value = read(data)
        if not isinstance(value, kind):
            wanted = " or ".join(option.__name__ for option in get_args(kind) or [kind])
            raise FormatError(f"expected {wanted}, not {type(value).__name__}")
        return value

    return hook


def _read_float(value: Any, _: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise FormatError("expected a number")
    return value


def _write_any(value: Any) -> Any:
    # Details and progress reach subscribers as the tool gave them, so they may be anything.
    try:
        return plain(value)
    except (FormatError, RecursionError):
        return f"<{type(value).__name__} nested too deeply to write>"


_converter = make_converter()
