"""The transports to an MCP server, and the tracking of whether an HTTP request was accepted."""

import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
from attrs import define, field, frozen
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from rho_fsm import limits
from rho_fsm.errors import ConfigError
from rho_fsm.providers._endpoint import checked_headers

# A proxy returns these when it stops waiting, so the server behind it may still run the call.
_GAVE_UP = (408, 499)
# A call sent as the server closes an idle connection has an unknown outcome. Common servers close
# one after 2 to 5 seconds, so ours are dropped sooner.
_POOL = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=1)
_SHORTEST_SECRET = 8  # Shorter values, such as "true", would be found in ordinary words.
_ADVICE = {
    401: "the server wants other credentials",
    403: "the credentials do not allow this",
    404: "check the path of the URL",
    405: "check that the URL is that of a streamable HTTP endpoint, not an older SSE one",
}


@frozen
class Transport:
    label: str  # The server's name in error messages. It holds no secret.
    open: Callable[[], AbstractAsyncContextManager[Any]]
    is_http: bool
    secrets: Sequence[str] = field(repr=False)  # What the host gave us that may be a key.

    def without_secrets(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text


@define
class Delivery:
    """Tracks the HTTP requests of one call, because the SDK's errors do not give the status.

    Each request counts as `unanswered` until its status arrives. Any status other than a clear
    refusal sets `accepted`, which then stays set.
    """

    unanswered: int = 0
    accepted: bool = False
    status: int | None = None  # The latest status.
    had_session: bool = False
    progressed: bool = False  # The tool reported progress, over any transport.

    def explain(self) -> str | None:
        if self.status is None or self.status < 400 or self.unanswered:
            return None
        text = f"HTTP {self.status} {httpx2.codes.get_reason_phrase(self.status)}".rstrip()
        return f"{text} ({_ADVICE[self.status]})" if self.status in _ADVICE else text


# The SDK sends each message in the context of the task that asked for it.
delivery: ContextVar[Delivery] = ContextVar("delivery")


def over_stdio(
    command: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
) -> Transport:
    if not (words := [os.fspath(word) for word in command]):
        raise ConfigError("the MCP server's command is empty: give a list such as ['my-server']")
    launch = StdioServerParameters(
        command=words[0], args=words[1:], env=dict(env), cwd=Path(cwd or ".")
    )
    # Use the real stderr. A notebook's replacement has no descriptor for a process to inherit.
    errors = sys.__stderr__ or sys.stderr
    label = f"the MCP server {words[0]}"
    return Transport(label, lambda: stdio_client(launch, errors), False, list(env.values()))


def over_http(url: str, headers: Mapping[str, str], auth: httpx2.Auth | None) -> Transport:
    label, checked = f"the MCP server {_host(url)}", checked_headers(headers)
    # Check here, because httpx2's own error would show the value, which may be a token.
    if auth is not None and not isinstance(auth, httpx2.Auth):
        raise ConfigError(
            f"auth= takes an httpx2.Auth, not {type(auth).__module__}.{type(auth).__name__}: "
            "for a token, use mcp.client.oauth.BearerAuth(token)"
        )

    @asynccontextmanager
    async def connect() -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=checked,
                auth=auth,
                timeout=httpx2.Timeout(30, read=300),
                limits=_POOL,
                event_hooks={"request": [_note_request], "response": [_note_response]},
            ) as http,
            streamable_http_client(
                url,
                http_client=http,
                max_sse_event_size=limits.SSE_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    parts = urlsplit(url)
    in_url = [url, parts.password or "", parts.query, *dict(parse_qsl(parts.query)).values()]
    tokens = [value.rpartition(" ")[2] for value in checked.values()]  # Without "Bearer".
    return Transport(label, connect, True, [*in_url, parts.path, *tokens])


def _host(url: str) -> str:
    """Return only the URL's host and port, since the rest may hold a secret."""
    if not re.match(r"(?i)https?://[^/?#]", url):
        raise ConfigError(
            "an MCP server is an http(s) URL, or a command as a list: ['python', 'server.py']"
        )
    try:
        return urlsplit(url).netloc.rpartition("@")[2]
    except ValueError as error:
        raise ConfigError(f"the MCP server's URL is not valid: {error}") from None


def _delivery_of(request: httpx2.Request) -> Delivery | None:
    """Return the current call's record, or None for a non-MCP request, such as one for a token."""
    is_message = request.method == "POST" and "event-stream" in request.headers.get("accept", "")
    return delivery.get(None) if is_message else None


async def _note_request(request: httpx2.Request) -> None:
    if record := _delivery_of(request):
        record.unanswered += 1
        record.had_session = MCP_SESSION_ID in request.headers


async def _note_response(response: httpx2.Response) -> None:
    if record := _delivery_of(response.request):
        status = record.status = response.status_code
        record.unanswered -= 1
        # After a 302 or a 303, unlike a 307 or a 308, the request may have been carried out.
        refused = status in (307, 308) or (400 <= status < 500 and status not in _GAVE_UP)
        record.accepted |= not refused
