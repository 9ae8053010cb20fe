"""One POST and its streamed response, over our own connections or the user's client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias, cast
from urllib.request import getproxies, proxy_bypass

import httpx

from rho_fsm.base.text import describe
from rho_fsm.errors import ConfigError, MissingExtraError
from rho_fsm.model import ProviderError
from rho_fsm.providers import _credentials, _failures
from rho_fsm.providers._endpoint import Endpoint
from rho_fsm.providers._pool import Pool, Route

# The user's own client, or the library for our own connections, which is httpx by default.
Client: TypeAlias = httpx.AsyncClient | Literal["aiohttp"] | None

NETWORK_ERRORS = (httpx.HTTPError, OSError)

# There is no read timeout, because the agent has its own for a silent model.
_TIMEOUT = httpx.Timeout(None, connect=30.0).as_dict()
_ERROR_BODY_BYTES = 2**16
_ERROR_BODY_SECONDS = 5.0
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")
_PIECE_BYTES = 2**20
_DRAIN_BYTES = 2**17
_DRAIN_SECONDS = 0.1  # Roughly the time that opening a new connection would take.


class Channel:
    """A provider's endpoint, with the client or the connection route that reaches it."""

    def __init__(self, endpoint: Endpoint, client: Client, proxied: bool) -> None:
        self.endpoint = endpoint
        self.client = client if isinstance(client, httpx.AsyncClient) else None
        proxy = _proxy_for(endpoint.url) if proxied and self.client is None else None
        self.route = Route(endpoint.origin, proxy, client == "aiohttp")
        if self.route.aiohttp and not find_spec("httpx_aiohttp"):
            raise MissingExtraError("aiohttp")
        if self.route.aiohttp and proxy and proxy.lower().startswith("socks"):
            raise ConfigError('aiohttp cannot use a SOCKS proxy: leave out client="aiohttp"')
        self.has_answered = False
        # Built once, because httpx is slow to work out `Host` and the other automatic headers.
        self._headers = httpx.Request("POST", endpoint.url, headers=endpoint.headers).headers

    def request(self, url: httpx.URL, body: bytes, extensions: dict[str, Any]) -> httpx.Request:
        if self.client:
            return self.client.build_request(
                "POST", url, headers=self.endpoint.headers, content=body, extensions=extensions
            )
        is_large = len(body) > _PIECE_BYTES
        stream = _InPieces(body) if is_large else httpx.ByteStream(body)
        request = httpx.Request(
            "POST", url, headers=self._headers, stream=stream, extensions=extensions
        )
        request.headers["Content-Length"] = str(len(body))
        if not is_large:
            request.read()  # Libraries that instrument httpx look at `request.content`.
        return request

    async def aclose(self) -> None:
        await (await Pool.of_this_loop()).close_idle(self.route, self)


class Exchange:
    """Call `open`, read its chunks, `drain` if all went well, and always `close`."""

    def __init__(self, channel: Channel, url: httpx.URL) -> None:
        self._channel, self._url = channel, url
        self._pool: Pool | None = None
        self._transport: httpx.AsyncBaseTransport | None = None
        self._was_idle = False  # The transport came from the pool's idle ones.
        self._response: httpx.Response | None = None
        self._chunks: AsyncIterator[bytes] | None = None
        self._drained = False
        self._steps: dict[str, Any] = {}  # The trace events that httpcore has reported.
        self._headers: dict[str, str] = {}  # The headers that are specific to this request.

    @property
    def request_id(self) -> str | None:
        headers = self._response.headers if self._response else httpx.Headers()
        return next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)

    def redact(self, text: str) -> str:
        return self._channel.endpoint.redact(text, self._headers)

    async def open(self, body: bytes, headers: dict[str, str], renew: bool) -> AsyncIterator[bytes]:
        self._headers = headers | await self._authorization(body, renew)
        try:
            response = self._response = await self._send(body)
        except httpx.HTTPStatusError as error:  # From a hook of the user's client.
            refused, detail = error.response, b""
            with suppress(httpx.ResponseNotRead):
                detail = refused.content[:_ERROR_BODY_BYTES]
            raise _failures.from_response(refused.status_code, refused.headers, detail) from None
        except Exception as error:  # A user's transport may raise anything.
            raise network_failure(error) from None
        self._channel.has_answered = True
        if "content-encoding" in response.headers or response.is_stream_consumed:
            self._chunks = response.aiter_bytes()
        else:  # The raw stream has the same bytes, and skips two layers of generators.
            self._chunks = aiter(cast(httpx.AsyncByteStream, response.stream))
        if not response.is_success:
            detail = await self._read_rest(_ERROR_BODY_BYTES, _ERROR_BODY_SECONDS)
            raise _failures.from_response(response.status_code, response.headers, detail)
        return self._chunks

    async def drain(self) -> None:
        """Read the end of the body, without which the connection cannot be used again."""
        await self._read_rest(_DRAIN_BYTES, _DRAIN_SECONDS)

    async def close(self) -> None:
        reusable = False
        try:
            if self._response is not None:
                await self._response.aclose()
                reusable = self._drained
            elif connected := self._steps.get("connection.connect_tcp.complete"):
                await connected.aclose()  # httpcore leaves it open if cancelled in a handshake.
        finally:
            if self._pool and self._transport:
                if reusable:
                    self._pool.give_back(self._channel.route, self._transport, self._channel)
                else:
                    await self._transport.aclose()
        if not self._drained:
            # httpx's nested generators finish only when exhausted. If we dropped them, the event
            # loop would need a task to close each one.
            await self.drain()

    async def _authorization(self, body: bytes, renew: bool) -> dict[str, str]:
        endpoint = self._channel.endpoint
        if endpoint.credentials is None:
            return {}
        try:
            return await endpoint.credentials.headers(str(self._url), body, renew)
        except ProviderError:
            raise
        except Exception as error:  # Each cloud's library has errors of its own.
            raise _credentials.failure(error) from None

    async def _send(self, body: bytes) -> httpx.Response:
        channel, client = self._channel, self._channel.client
        send: Callable[[httpx.Request], Awaitable[httpx.Response]]
        if client is None:
            self._pool = await Pool.of_this_loop()
            self._transport, self._was_idle = await self._pool.take(channel.route)
            send = self._transport.handle_async_request
        else:
            send = partial(client.send, stream=True, follow_redirects=False)
        request = channel.request(self._url, body, {"timeout": _TIMEOUT, "trace": self._trace})
        if self._headers:
            request.headers.update(self._headers)
        try:
            return await send(request)
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            if not self._was_reused():
                raise
        request.extensions["trace"] = self._trace  # `_trace` removed itself in the first attempt.
        return await send(request)

    async def _trace(self, step: str, details: dict[str, Any]) -> None:
        self._steps[step] = details.get("return_value")
        # Stop tracing here, since only the connection steps matter.
        if step.startswith("http") and "request" in details:
            details["request"].extensions.pop("trace", None)

    def _was_reused(self) -> bool:
        if not self._steps:  # Only httpcore reports its steps, so guess for a user's transport.
            return self._was_idle if self._pool else self._channel.has_answered
        return not any(".connect_" in step for step in self._steps)

    async def _read_rest(self, limit: int, seconds: float) -> bytes:
        rest = bytearray()
        if self._chunks is not None:
            with suppress(*NETWORK_ERRORS):  # These include TimeoutError.
                async with asyncio.timeout(seconds):
                    async for chunk in self._chunks:
                        rest += chunk
                        if len(rest) > limit:
                            break
                    else:
                        self._drained = True
        return bytes(rest[:limit])


class _InPieces(httpx.AsyncByteStream):
    """Streams a large body, which would otherwise be copied in full several times when sent."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for start in range(0, len(self._body), _PIECE_BYTES):
            yield self._body[start : start + _PIECE_BYTES]


def _proxy_for(url: httpx.URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc.decode()):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    scheme = proxy.partition("://")[0].lower()
    way_out = f"or add {url.host} to NO_PROXY"
    if scheme not in ("http", "https", "socks5", "socks5h"):
        raise ConfigError(
            "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must begin with http://, https:// "
            f"or socks5://: change it, {way_out}"
        )
    if scheme.startswith("socks") and not find_spec("socksio"):
        raise ConfigError(
            f"the environment names a SOCKS proxy: run pip install 'httpx[socks]', {way_out}"
        )
    return proxy


def network_failure(error: Exception) -> ProviderError:
    transient = isinstance(error, NETWORK_ERRORS) and "CERTIFICATE_VERIFY_FAILED" not in str(error)
    hint = ". Is the server running there?" if isinstance(error, httpx.ConnectError) else ""
    message = f"the connection failed: {describe(error)}{hint if transient else ''}"
    return ProviderError(message, "transient" if transient else "fatal")
