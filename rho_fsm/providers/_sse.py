"""Splits bytes into server-sent events.

We do not use httpx-sse. It buffers a line without bound, so it cannot enforce our limit on an
event's size. It also drops a damaged line silently, and its conversion to text costs more than
decoding the event does.
"""

import re
from typing import Protocol, TypeAlias

from rho_fsm import limits
from rho_fsm.model import ProviderError

Event: TypeAlias = tuple[bytes, bytes]  # Its name, which may be empty, and its data.

_BOM = b"\xef\xbb\xbf"
_OTHER_FIELD = re.compile(rb"(id|retry)(:.*)?|[\w-]+:[^{}\"]*")


class Framing(Protocol):
    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""

    def finish(self) -> list[Event]:
        """The events that the end of the body completes."""


class Splitter:
    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""
        if self._after_cr or 13 in chunk:
            chunk = self._with_plain_line_ends(chunk)
        pending = self._pending
        if pending:
            searched = len(pending) - 1
            pending += chunk
            if pending.find(b"\n\n", searched) < 0:
                _check_size(pending)
                return []
            chunk = bytes(pending)
            pending.clear()
        # The fast path: nearly every chunk of a chat stream is exactly one event.
        line, _, rest = chunk.partition(b"\n")
        if rest == b"\n" and line[:6] == b"data: " and len(chunk) <= limits.SSE_EVENT_BYTES:
            return [(b"", line[6:])]
        blocks = chunk.split(b"\n\n")
        if len(chunk) > limits.SSE_EVENT_BYTES:
            _check_size(max(blocks, key=len))
        pending += blocks.pop()
        return [_parse(block) for block in blocks]

    def finish(self) -> list[Event]:
        return self.feed(b"\n\n")  # Some servers omit the last blank line.

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _check_size(event: bytes | bytearray) -> None:
    if len(event) > limits.SSE_EVENT_BYTES:
        raise ProviderError(f"an event passed the limit of {limits.SSE_EVENT_BYTES} bytes")


def _parse(block: bytes) -> Event:
    name, data = b"", []
    for line in block.removeprefix(_BOM).split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
        elif field == b"error":  # Older versions of llama.cpp send errors in this field.
            name = field
            data.append(value)
        elif field and not _OTHER_FIELD.fullmatch(line):
            # This is a damaged line, or the body is not an event stream. The reader reports which.
            data.append(line)
    return name, b"\n".join(data)
