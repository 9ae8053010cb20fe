"""Splits AWS's binary event stream, in which Bedrock's runtime wraps the events of Messages."""

import base64
import json
from importlib import import_module
from typing import Any

from rho_fsm.providers._json import garbled
from rho_fsm.providers._sse import Event

# The HTTP statuses that these exceptions have when they occur before streaming starts.
_STATUSES = {"validationException": 400, "throttlingException": 429}


class EventStream:
    def __init__(self) -> None:
        self._library = import_module("botocore.eventstream")
        self._buffer = self._library.EventStreamBuffer()  # It bounds a message's size.

    def feed(self, chunk: bytes) -> list[Event]:
        self._buffer.add_data(chunk)
        try:
            return [_event(message.headers, message.payload) for message in self._buffer]
        except (self._library.ParserError, ValueError, LookupError, TypeError) as error:
            raise garbled(f"not an AWS event stream: {error}") from None

    def finish(self) -> list[Event]:
        return []


def _event(headers: dict[str, Any], payload: bytes) -> Event:
    if headers.get(":message-type") != "event":
        kind = headers.get(":exception-type") or headers.get(":error-code", "")
        message = headers.get(":error-message") or json.loads(payload)
        error = {"type": kind, "status": _STATUSES.get(kind, 500), "message": message}
        return b"error", json.dumps(error).encode()
    if headers.get(":event-type") != "chunk":
        return b"", b""
    return b"", base64.b64decode(json.loads(payload)["bytes"])
