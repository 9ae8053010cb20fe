"""Converts a typed value to canonical JSON data, so that equal values are written the same way.

Rules compare arguments in this form. If two spellings of one order id differed here, a model
could refund that order twice.
"""

import dataclasses
import datetime
import enum
import hashlib
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, Set
from decimal import Decimal
from typing import Any

import attrs
import msgspec

from rho_fsm.base.text import mend, plain


def canonical(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return canonical(value.value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return mend(value)
    if isinstance(value, float):
        return _float(value)
    if isinstance(value, Decimal):
        return _decimal(value)
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        return _in_utc(value)
    if isinstance(value, Mapping):
        return dict(sorted({_key(key): canonical(item) for key, item in value.items()}.items()))
    if isinstance(value, Set):
        return sorted(map(canonical, value), key=json.dumps)
    if isinstance(value, list | tuple | deque | Iterator):
        return [canonical(item) for item in value]
    # A secret prints as stars and must not be stored, so compare its hash.
    if hasattr(value, "get_secret_value"):
        return hashlib.sha256(repr(value.get_secret_value()).encode()).hexdigest()
    if getattr(value, "__pydantic_root_model__", False):
        return canonical(value.root)
    if (fields := fields_in(value)) is not None:
        return canonical({key: item for key, item in fields.items() if item is not msgspec.UNSET})
    return plain(value)


def _key(key: Any) -> str:
    written = canonical(key)
    return written if isinstance(written, str) else json.dumps(written)


def _float(value: float) -> int | float | str:
    if not math.isfinite(value):
        return str(value)
    return int(value) if value.is_integer() else float(value)


def _decimal(value: Decimal) -> int | float | str:
    """Use a JSON number where one is exact, so that rules can compare it with other numbers."""
    if not value.is_finite():
        return str(value)
    if Decimal(repr(float(value))) == value and abs(float(value)) < 2**53:
        return _float(float(value))
    # Decimal.normalize would round to the context's precision.
    sign, digits, _ = value.as_tuple()
    kept = tuple(bytes(digits).rstrip(b"\0"))
    exact = Decimal((sign, kept, value.adjusted() - len(kept) + 1))
    return int(exact) if len(kept) <= value.adjusted() + 1 <= 100 else str(exact)


def _in_utc(value: datetime.datetime) -> Any:
    try:
        return plain(value.astimezone(datetime.UTC))
    except OverflowError:  # In UTC it falls outside the years 1 to 9999.
        return value.isoformat()


def fields_in(value: Any) -> dict[str, Any] | None:
    """An object's fields, under the names that its schema gives them."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        config = kind.__struct_config__
        names = zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True)
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return tag | {written: getattr(value, name) for written, name in names}
    if hasattr(kind, "__pydantic_fields__"):
        extras = getattr(value, "__pydantic_extra__", None) or {}
        return extras | {
            alias if isinstance(alias := info.validation_alias, str) else name: getattr(value, name)
            for name, info in kind.__pydantic_fields__.items()
            if hasattr(value, name)
        }
    if dataclasses.is_dataclass(kind):
        own = [field.name for field in dataclasses.fields(kind)]
    elif attrs.has(kind):
        own = [field.name for field in attrs.fields(kind)]
    else:
        return None
    return {name: getattr(value, name) for name in own if hasattr(value, name)}
