"""Reads a request's body in bounded memory.

A client posts every attachment of the conversation with each request, but only the newest ones are
used. So once a body is over its limit, the oldest attachments are left out as it arrives.
"""

import json
import re
from collections.abc import AsyncGenerator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Scope

RECEIVED_PER_KEPT = 64  # A body may be this many times the limit, with what is left out.
LEFT_OUT = "<left out by rho-fsm>"  # In place of an attachment's data. It is not base64.

_TOO_LARGE = (
    "The body is over the server's max_body_bytes, which is {limit:,}. If the conversation has "
    "grown that long, post it only from the user's last message on. The server has the rest."
)

# The start of a data URL's contents, or of the data of one of AG-UI's parts.
_attachment = re.compile(rb'(?:;base64,|"(?:value|data)": ?")(?=[A-Za-z0-9+/]{256})').search


class ReadRequest(Request):
    """A request whose body the host can read again."""

    def __init__(self, scope: Scope, body: bytes) -> None:
        super().__init__(scope)
        self._kept = body

    async def stream(self) -> AsyncGenerator[bytes, None]:
        yield self._kept


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, _TOO_LARGE.format(limit=limit))
    unreceived = limit * RECEIVED_PER_KEPT
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > unreceived:
        raise too_large
    searched, rest, is_in_data = bytearray(), bytearray(), False
    async for chunk in request.stream():
        rest += chunk
        if (unreceived := unreceived - len(chunk)) < 0:
            raise too_large
        is_in_data = is_in_data and _drop_data(rest)
        while len(searched) + len(rest) > limit:
            if (found := _attachment(rest)) is None:
                raise too_large
            searched += rest[: found.end()] + LEFT_OUT.encode()
            del rest[: found.end()]
            is_in_data = _drop_data(rest)
    # Another site can make a browser post other content types with the user's cookies.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(400, "The body must be sent as application/json.")
    return b"".join([searched, rest])


def as_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body cannot be read as JSON: {error}") from None


def check_whole(*texts: str) -> None:
    """Refuse a request that needs something which was left out."""
    if any(LEFT_OUT in text for text in texts):
        raise HTTPException(413, "What this request adds is too large. Send smaller attachments.")


def _drop_data(rest: bytearray) -> bool:
    """Drop bytes up to the string's end or its next escape. Return whether more are to come."""
    quote = rest.find(b'"')
    end = len(rest) if quote < 0 else quote
    escape = rest.find(b"\\", 0, end)
    del rest[: end if escape < 0 else escape]
    return not rest
