"""Idle connections, kept for each event loop and closed with it.

An httpx pool scans all its connections for every request. With many concurrent requests, that costs
more than the requests do. So each transport here has one connection, and serves one request at a
time. The transports are used without a client, because its cookie and redirect handling would cost
time and we need neither.
"""

import asyncio
import functools
import ssl
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from importlib import import_module
from typing import NamedTuple

import httpx

_KEEP_SECONDS = 60.0  # Long enough to outlast most tool calls.
_LIMITS = httpx.Limits(keepalive_expiry=_KEEP_SECONDS)


class Route(NamedTuple):
    origin: str
    proxy: str | None
    aiohttp: bool = False


class _Idle(NamedTuple):
    transport: httpx.AsyncBaseTransport
    last_user: object
    since: float


class Pool:
    """Shared by all providers, so a provider that is never closed leaks no connections."""

    def __init__(self) -> None:
        self._idle: defaultdict[Route, deque[_Idle]] = defaultdict(deque)
        self._lifetime = self._close_at_shutdown()
        # asyncio reads into a new block of 256 kB each time. glibc maps and unmaps every such block
        # until a larger one has been freed, which costs a tenth of a streamed reply's CPU time.
        bytes(2**19)

    @staticmethod
    async def of_this_loop() -> "Pool":
        loop = asyncio.get_running_loop()
        if (pool := _pools.get(loop)) is None:
            for other in list(_pools):
                if other.is_closed():
                    _pools.pop(other, None)
            pool = _pools[loop] = Pool()
            await anext(pool._lifetime)
        return pool

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        # An event loop has no shutdown hook, but it does close unfinished async generators.
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            _pools.pop(loop, None)
            for idle in list(self._idle.values()):
                while idle:
                    await idle.pop().transport.aclose()

    async def take(self, route: Route) -> tuple[httpx.AsyncBaseTransport, bool]:
        """A transport, and whether it has been used before."""
        idle = self._idle[route]
        while idle and idle[0].since < time.monotonic() - _KEEP_SECONDS:
            await idle.popleft().transport.aclose()
        if idle:
            return idle.pop().transport, True
        tls = _tls(route.origin.startswith("https:"))
        kind = httpx.AsyncHTTPTransport
        if route.aiohttp:
            kind = import_module("httpx_aiohttp").AiohttpTransport
        proxy = httpx.Proxy(route.proxy) if route.proxy else None
        return kind(verify=tls, limits=_LIMITS, proxy=proxy), False

    def give_back(self, route: Route, transport: httpx.AsyncBaseTransport, user: object) -> None:
        self._idle[route].append(_Idle(transport, user, time.monotonic()))

    async def close_idle(self, route: Route, user: object) -> None:
        idle = self._idle[route]
        while own := next((entry for entry in idle if entry.last_user is user), None):
            idle.remove(own)
            await own.transport.aclose()


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


@functools.cache
def _tls(needed: bool) -> ssl.SSLContext:
    # Loading the certificates is slow, so plain HTTP gets a context without any.
    return httpx.create_ssl_context() if needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
