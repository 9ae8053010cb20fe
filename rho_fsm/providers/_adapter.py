"""What the three adapters share: their options, and the way from a request to a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from typing import Any, ClassVar

import httpx
import msgspec

from rho_fsm._text import mend
from rho_fsm.errors import ConfigError
from rho_fsm.model import Delta, ProviderError, Reply, Request
from rho_fsm.providers import _failures
from rho_fsm.providers._endpoint import Endpoint
from rho_fsm.providers._history import History, Writer
from rho_fsm.providers._http import NETWORK_ERRORS, Channel, Exchange, network_failure
from rho_fsm.providers._json import Object
from rho_fsm.providers._reader import Reader
from rho_fsm.providers._sse import Event, Splitter
from rho_fsm.providers._vendors import Vendor

CACHE_MARK = {"cache_control": {"type": "ephemeral"}}  # Anthropic's, also through OpenRouter.
_ERROR_CHARS = 1_000
_LEAST_CAP = 256  # `room` is an estimate. With less than this, let the server judge.
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")


class Adapter(ABC):
    api: ClassVar[str]
    _home: ClassVar[Vendor]
    _path: ClassVar[str]
    _history_field: ClassVar[str] = "messages"
    _key_header: ClassVar[str] = "authorization"
    _headers: ClassVar[Mapping[str, str]] = {}
    _proxied: ClassVar[bool] = True

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        client: httpx.AsyncClient | None = None,
    ) -> None:
        if client is not None and not isinstance(client, httpx.AsyncClient):
            raise ConfigError(f"client must be an httpx.AsyncClient, not {type(client).__name__}")
        endpoint = Endpoint(
            self._home.base_url if base_url is None else base_url,
            self._path,
            api_key,
            self._key_header,
            {**self._headers, **(headers or {})},
        )
        self.name = endpoint.name
        self._vendor = endpoint.vendor
        self._channel = Channel(endpoint, client, self._proxied)
        try:
            self._extra_body = msgspec.json.decode(msgspec.json.encode(dict(extra_body or {})))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"extra_body must be a JSON object: {error}") from None
        if taken := sorted(self._extra_body.keys() & {self._history_field, "stream"}):
            raise ConfigError(f"extra_body cannot set {taken[0]!r}, which the adapter writes")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Yield deltas, then one `Reply`; or raise `ProviderError`."""
        # Every delta passes through here, so this is the only generator that we add.
        reader, splitter, exchange = self._reader(), Splitter(), Exchange(self._channel)
        deltas = reader.deltas
        outcome: Reply | ProviderError
        try:
            chunks = await exchange.open(self._body(request))
            try:
                async for chunk in chunks:
                    _read(reader, splitter.feed(chunk))
                    for delta in deltas:
                        yield delta
                    deltas.clear()
                    if reader.ended:
                        break
                else:
                    _read(reader, splitter.feed(b"\n\n"))  # Some omit the last blank line.
            except NETWORK_ERRORS as error:
                if reader.stop_reason is None:
                    raise network_failure(error) from None
            outcome = reader.reply()
            await exchange.drain()
        except ProviderError as error:
            outcome = self._fit_to_show(error, reader)
        finally:
            await exchange.close()
        for delta in deltas:
            yield delta
        if isinstance(outcome, ProviderError):
            raise outcome  # Out here it has no context, which could hold the key.
        yield outcome

    async def aclose(self) -> None:
        """Close this provider's idle connections on the running loop. It stays usable."""
        await self._channel.aclose()

    @abstractmethod
    def _reader(self) -> Reader: ...

    @abstractmethod
    def _writer(self, request: Request) -> Writer: ...

    @abstractmethod
    def _fields(self, request: Request) -> Object:
        """The body without the conversation. Fields that are None are left out."""

    def _body(self, request: Request) -> bytes:
        writer = self._writer(request)
        # Taken out meanwhile, so that a failure cannot leave half an update behind.
        history: History | None = request.cache.pop(History, None)
        if history is None or history.writer != writer or not history.leads_to(request.messages):
            history = History(writer)
        try:
            common: Object = {"model": request.model, "stream": True}
            fields = _merged(common | self._fields(request), self._extra_body)
            preamble = [msgspec.json.encode(m) + b"," for m in fields.pop(self._history_field, ())]
            head = msgspec.json.encode(fields)[:-1] + b',"%s":[' % self._history_field.encode()
            body = b"".join([head, *preamble, *history.encode(request.messages), b"]}"])
        except (TypeError, ValueError) as error:
            raise ProviderError(f"the request cannot be encoded: {error}") from None
        request.cache[History] = history
        return body

    def _fit_to_show(self, error: ProviderError, reader: Reader) -> ProviderError:
        text = " ".join(self._channel.endpoint.redact(str(error))[: 2 * _ERROR_CHARS].split())
        text = mend(text if len(text) <= _ERROR_CHARS else text[:_ERROR_CHARS] + "…")
        return ProviderError(
            f"{self.name}: {text}", error.kind, retry_after=error.retry_after, usage=reader.usage
        )


def _read(reader: Reader, events: list[Event]) -> None:
    for name, data in events:
        if name == b"error":
            raise _failures.from_event(data)
        if data and name not in _KEEP_ALIVES:
            reader.read(data)
            if reader.ended:
                return


def _merged(fields: Object, extra: Object) -> Object:
    """`extra` laid over `fields`, object by object. None removes a field."""
    merged = fields | extra
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(fields.get(key), dict):
            merged[key] = _merged(fields[key], value)
    return {key: value for key, value in merged.items() if value is not None}


def output_cap(wanted: int, room: int | None) -> int:
    return wanted if room is None else min(wanted, max(room, _LEAST_CAP))


def effort_of(request: Request) -> str | None:
    return "none" if request.effort == "off" else request.effort  # "off" is pi's word.
