"""JSON from a server, and the opaque JSON that is kept in signatures."""

import json
from typing import Any, TypeVar

import msgspec

from rho_fsm import limits
from rho_fsm.base.text import plain
from rho_fsm.errors import FormatError
from rho_fsm.model import ProviderError

T = TypeVar("T")
Object = dict[str, Any]


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    try:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError:
            # msgspec refuses half of a surrogate pair, whose other half may be in the next event.
            value: T = msgspec.convert(json.loads(data.decode()), decoder.type)
            return value
    except RecursionError:
        raise too_deep() from None
    except (ValueError, msgspec.DecodeError):
        raise garbled(data.decode(errors="replace")) from None


def garbled(what: str) -> ProviderError:
    return ProviderError(f"the stream is garbled: {what}", "transient")


def too_deep() -> ProviderError:
    return ProviderError(f"the reply's JSON passed the limit of {limits.JSON_DEPTH} levels")


def bounded(value: Any) -> Any:
    """Return `value` with invalid Unicode repaired. Raise if it is nested too deeply."""
    try:
        return plain(value)
    except FormatError:
        raise too_deep() from None


def dump(value: Any) -> str:
    return msgspec.json.encode(bounded(value)).decode()


def load_signature(signature: str | None, kind: type[T]) -> T | None:
    """Decode a signature. Return None if it has another shape, as one from another program may."""
    try:
        return msgspec.json.decode(signature, type=kind) if signature else None
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
