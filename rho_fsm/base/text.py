"""Making outside values safe to store, send and show."""

import copy
import math
from collections.abc import Callable
from typing import Any

import msgspec

from rho_fsm import limits
from rho_fsm.errors import FormatError

_SCALARS = frozenset({str, int, float, bool, type(None)})


def mend(text: str) -> str:
    """Join split surrogate pairs and replace lone halves, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _model_or_text(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # A pydantic model.
        return value.model_dump(mode="json")
    return float(value) if isinstance(value, float) else str(value)


def plain(value: Any, _depth: int = 0, convert: Callable[[Any], Any] = _model_or_text) -> Any:
    """Copy `value` as JSON data, with invalid surrogates in its strings repaired by `mend`.

    A value that JSON cannot represent goes through `convert`, and by default becomes its `str`.
    """
    if _depth > limits.JSON_DEPTH:
        raise FormatError(f"JSON is nested more than {limits.JSON_DEPTH} levels deep")
    kind = type(value)
    if kind is str:
        return value if value.isascii() else mend(value)
    if value is None or kind is int or kind is bool:
        return value
    if kind is float:
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        copied = {}
        for key, item in value.items():
            if type(key) is not str or not key.isascii():
                key = str(plain(key, 0, convert))
            copied[key] = plain(item, _depth + 1, convert)
        return copied
    if isinstance(value, list | tuple):
        return [plain(item, _depth + 1, convert) for item in value]
    return plain(msgspec.to_builtins(value, enc_hook=convert), _depth + 1, convert)


def copy_json(value: Any) -> Any:
    """`copy.deepcopy` for JSON data, without its cost of tracking shared parts."""
    kind = type(value)
    if kind is dict:
        return {key: copy_json(item) for key, item in value.items()}
    if kind is list:
        return [copy_json(item) for item in value]
    return value if kind in _SCALARS else copy.deepcopy(value)


def text_of(value: Any) -> str:
    """A text as it is, and any other value as compact JSON."""
    if isinstance(value, str):
        return str.__str__(value)
    return msgspec.json.encode(plain(value)).decode()


def clip(text: str, limit: int) -> str:
    """Keep the head and the tail of `text`, in at most `limit` characters."""
    if len(text) <= limit:
        return text
    mark = f"\n[... cut from {len(text)} characters ...]\n"
    if len(mark) >= limit:
        mark = "…"
    room = limit - len(mark)
    return text[: room - room // 2] + mark + text[len(text) - room // 2 :]


def kind_of(error: BaseException) -> str:
    """An exception as a model may be told of it. Its text can hold secrets, and is for the log."""
    return type(error).__name__


def describe(error: BaseException) -> str:
    """An exception in one phrase, for the host."""
    name = type(error).__name__
    return mend(f"{name}: {error}" if str(error) else name)
