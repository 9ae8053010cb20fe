"""The base of the four adapters: their options, and the steps from a request to a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypedDict

import httpx
import msgspec
from attrs import evolve

from rho_fsm.base.recent import Shelf
from rho_fsm.base.text import mend
from rho_fsm.errors import ConfigError
from rho_fsm.model import Delta, HostedSpec, ProviderError, Reply, Request, ToolSpec
from rho_fsm.providers import _effort, _failures
from rho_fsm.providers._credentials import Key
from rho_fsm.providers._endpoint import Endpoint, locate
from rho_fsm.providers._history import History, Writer
from rho_fsm.providers._http import NETWORK_ERRORS, Channel, Client, Exchange, network_failure
from rho_fsm.providers._json import Object
from rho_fsm.providers._reader import Reader
from rho_fsm.providers._sse import Event
from rho_fsm.providers._vendors import Dialect, Vendor, dialect_of
from rho_fsm.providers._withholding import Parts, Withholding

CACHE_MARK = {"cache_control": {"type": "ephemeral"}}  # Anthropic's, also through OpenRouter.
_ERROR_CHARS = 1_000
# `room` is only an estimate, so never cap below this. The server decides whether it fits.
_MIN_OUTPUT_CAP = 256
_KEEP_ALIVES = {b"ping", b"keepalive", b"keep-alive", b"heartbeat"}


class Options(TypedDict, total=False):
    base_url: str | None
    api_key: Key | None
    headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    client: Client


class Adapter(ABC):
    api: ClassVar[str]
    _home: ClassVar[Vendor]
    _path: ClassVar[str]
    _history_field: ClassVar[str] = "messages"
    _key_header: ClassVar[str] = "authorization"
    _headers: ClassVar[Mapping[str, str]] = {}
    _proxied: ClassVar[bool] = True
    _has_hosted_tools: ClassVar[bool] = True

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        client: Client = None,
    ) -> None:
        check_client(client)
        self._attach(self._locate(self._home, base_url, api_key, headers), extra_body, client)

    @classmethod
    def _locate(
        cls,
        home: Vendor,
        base_url: str | None = None,
        api_key: Key | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Endpoint:
        headers = {**cls._headers, **(headers or {})}
        return locate(home, base_url, cls._path, api_key, cls._key_header, headers)

    @classmethod
    def _at(
        cls,
        endpoint: Endpoint,
        extra_body: Mapping[str, Any] | None = None,
        client: Client = None,
    ) -> Self:
        """Build an adapter for an endpoint that a model prefix or a cloud has already resolved."""
        adapter = cls.__new__(cls)
        adapter._attach(endpoint, extra_body, client)
        return adapter

    def _attach(
        self,
        endpoint: Endpoint,
        extra_body: Mapping[str, Any] | None,
        client: Client,
    ) -> None:
        self.name = endpoint.name
        self._channel = Channel(endpoint, client, self._proxied)
        self._extra_body = checked_extra_body(extra_body, self._history_field)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Yield deltas, then one `Reply`; or raise `ProviderError`."""
        # Each delta passes through every generator layer, so the adapter adds only this one.
        call = _Call(self, request)
        outcome: Reply | ProviderError | None = None
        while outcome is None:  # `_Call` returns None when it needs another HTTP exchange.
            reader, exchange = call.reader, Exchange(self._channel, self._url(request.model))
            deltas, framing = reader.deltas, self._channel.endpoint.framing()
            try:
                chunks = await exchange.open(await call.body(), call.headers(), call.renewing)
                try:
                    async for chunk in chunks:
                        _read(reader, framing.feed(chunk))
                        for delta in deltas:
                            yield delta
                        deltas.clear()
                        if reader.ended:
                            break
                    else:
                        _read(reader, framing.finish())
                except NETWORK_ERRORS as error:
                    if reader.stop_reason is None:
                        raise network_failure(error) from None
                outcome = call.finished()
                await exchange.drain()
            except ProviderError as error:
                outcome = call.failed(error, exchange)
            finally:
                await exchange.close()
            for delta in deltas:
                yield delta
            deltas.clear()
        if isinstance(outcome, ProviderError):
            # Raised outside `except`, so it has no `__context__` that could hold the API key.
            raise outcome
        yield outcome

    async def aclose(self) -> None:
        """Close this provider's idle connections on the running loop. It stays usable."""
        await self._channel.aclose()

    def url_for(self, model: str) -> str:
        """The scheme, host and port that requests go to."""
        return self._channel.endpoint.origin

    def why_not_hosted(self, model: str, tools: Sequence[ToolSpec]) -> str | None:
        """Why `model` cannot be given the hosted ones among these tools, or None if it can."""
        dialect = self._dialect(model)
        hosted = [tool for tool in tools if isinstance(tool, HostedSpec)]
        for tool in hosted:
            if not self._has_hosted_tools or tool.name not in dialect.hosted:
                return f"{self.name} does not run {tool.name} for it, over {self.api}"
            if tool.name in dialect.hosted_alone and len(hosted) < len(tools):
                return f"{self.name} cannot run {tool.name} for it beside other tools or output="
            if tool.allowed_domains and not dialect.filters_domains:
                return "its search cannot be kept to allowed_domains"
        return None

    def _url(self, model: str) -> httpx.URL:
        return self._channel.endpoint.url

    def _dialect(self, model: str) -> Dialect:
        return dialect_of(self._channel.endpoint.vendor.name, model)

    @abstractmethod
    def _reader(self) -> Reader: ...

    @abstractmethod
    def _writer(self, dialect: Dialect) -> Writer: ...

    @abstractmethod
    def _fields(self, request: Request, dialect: Dialect) -> Object:
        """The body without the conversation. Fields that are None are left out."""


class _Call:
    """One model call, which nearly always takes a single HTTP exchange.

    The request is first sent unchanged. Until output arrives, two failures are retried: refused
    credentials are renewed once, and a rejected request is sent again without each set of suspect
    parts in turn (see `Withholding`). After output arrives, a reply that the server broke off
    is asked for again with the server's token. Any other outcome ends the call.
    """

    def __init__(self, adapter: Adapter, request: Request) -> None:
        self._adapter, self._request = adapter, request
        self._endpoint = adapter._channel.endpoint
        self._label = adapter.name + self._endpoint.via
        self._dialect = adapter._dialect(request.model)
        self.reader = adapter._reader()
        self.renewing = self._renewed = False
        key = (Withholding, adapter.name, request.model)
        self._withholding: Withholding = request.cache.setdefault(key, Withholding())
        self._left_out: Parts = frozenset()
        self._suspects: Iterator[Parts] = iter(())
        # The rejection of the unchanged request, and its redacted form for the user.
        self._refusal: tuple[_failures.Rejection, ProviderError] | None = None
        self._continued: Object = {}

    def headers(self) -> dict[str, str]:
        name, session_id = self._dialect.session_header, self._request.session_id[:256].strip()
        legal = session_id and session_id.isascii() and session_id.isprintable()
        return {name: session_id} if name and legal and name not in self._endpoint.headers else {}

    async def body(self) -> bytes:
        adapter, request = self._adapter, self._request
        writer = adapter._writer(self._dialect)
        messages = self._withholding.apply(request.messages, self._left_out)
        # Remove the history from the cache while updating it, so that a failure cannot leave a
        # half-updated one there.
        history: History | None = request.cache.pop(History, None)
        shelf: Shelf | None = request.cache.pop(Shelf, None)  # With a web request's first call.
        if shelf is not None and History in shelf:
            history = shelf[History].copy()
        if history is None or history.writer != writer or not history.leads_to(messages):
            history = History(writer)
        try:
            fields: Object = {"model": request.model, "stream": True}
            fields |= adapter._fields(request, self._dialect) | self._endpoint.envelope
            fields = _merged(fields, adapter._extra_body) | self._continued
            name = adapter._history_field
            preamble = [msgspec.json.encode(message) + b"," for message in fields.pop(name, ())]
            head = msgspec.json.encode(fields)[:-1] + b',"%s":[' % name.encode()
            body = b"".join([head, *preamble, *await history.encode(messages), b"]}"])
        except (TypeError, ValueError) as error:
            raise ProviderError(f"the request cannot be encoded: {error}") from None
        request.cache[History] = history
        if shelf is not None:
            shelf[History] = history.copy()
        return body

    def finished(self) -> Reply | None:
        """The reply, or None if another exchange must continue it."""
        self.renewing = False
        if continued := self.reader.resume():
            self._continued = continued
            return None
        reply = self.reader.reply()
        self._withholding.succeeded(self._request.messages, self._left_out, self._label)
        fees = self.reader.fees(self._dialect)
        return evolve(reply, fees=fees) if fees else reply

    def failed(self, error: ProviderError, exchange: Exchange) -> ProviderError | None:
        """The error to raise, or None if another exchange is worth trying."""
        shown = self._user_facing(error, exchange)
        self.renewing = False
        if self.reader.has_output:
            return shown
        if isinstance(error, _failures.Rejection):
            return self._rejected(error, shown)
        expired = isinstance(error, _failures.Unauthorized) and self._endpoint.credentials
        if expired and not self._renewed:
            self.renewing = self._renewed = True
            self.reader = self._adapter._reader()
            return None
        return shown

    def _rejected(self, error: _failures.Rejection, shown: ProviderError) -> ProviderError | None:
        messages = self._request.messages
        if self._refusal is None:
            self._refusal = (error, shown)
            self._suspects = self._withholding.suspects(messages, error)
        first, first_shown = self._refusal
        if error.kind != first.kind:  # The first problem is gone, and this is a different one.
            return shown
        self._left_out = next(self._suspects, frozenset())
        if self._left_out:
            self.reader = self._adapter._reader()
            return None
        if advice := self._withholding.explain(messages, first) + self._effort_hint():
            first_shown.args = (f"{str(first_shown).rstrip('.')}.{advice}",)
        return first_shown

    def _effort_hint(self) -> str:
        effort = self._request.effort
        unknown = _effort.is_unknown(effort)
        return f" The effort {effort!r} was sent as it is; {_effort.LEVELS}." if unknown else ""

    def _user_facing(self, error: ProviderError, exchange: Exchange) -> ProviderError:
        text = _one_line(exchange.redact(str(error)), _ERROR_CHARS)
        request_id = _one_line(exchange.redact(exchange.request_id or error.request_id or ""), 100)
        if request_id:
            text += f" (request id {request_id})"
        return ProviderError(
            f"{self._label}: {text}",
            error.kind,
            retry_after=error.retry_after,
            usage=self.reader.usage,
            request_id=request_id or None,
            status=error.status,
            fees=self.reader.fees(self._dialect),
        )


def _one_line(text: str, limit: int) -> str:
    text = " ".join(text[: 2 * limit].split())
    return mend(text if len(text) <= limit else text[:limit] + "…")


def check_client(client: object) -> None:
    if client not in (None, "aiohttp") and not isinstance(client, httpx.AsyncClient):
        kind = f"{type(client).__module__.partition('.')[0]}.{type(client).__name__}"
        kind = kind.removeprefix("builtins.")
        raise ConfigError(
            f"client must be 'aiohttp' or an httpx.AsyncClient, not {kind}: make an "
            "httpx.AsyncClient with the same settings, or leave client out"
        )


def checked_extra_body(extra_body: Mapping[str, Any] | None, history_field: str) -> Object:
    try:
        fields: Object = msgspec.json.decode(msgspec.json.encode(dict(extra_body or {})))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"extra_body must be a JSON object: {error}") from None
    if taken := sorted(fields.keys() & {history_field, "stream"}):
        raise ConfigError(f"extra_body cannot set {taken[0]!r}, which the adapter writes")
    if fields.get("n") not in (None, 1):  # The replies' chunks would be read as one reply.
        raise ConfigError("extra_body cannot ask for several replies: leave out 'n'")
    for name in ("tools", "include"):
        if not isinstance(fields.get(name), list | None):
            raise ConfigError(f"extra_body's {name!r} must be a list, to add to the agent's own")
    return fields


def _read(reader: Reader, events: list[Event]) -> None:
    for name, data in events:
        if name == b"error":
            raise _failures.from_event(data)
        if data and name not in _KEEP_ALIVES:
            reader.read(data)
            if reader.ended:
                return


def _merged(fields: Object, extra: Object) -> Object:
    """Merge `extra` into `fields` recursively. A list is added to, and None removes a field."""
    merged = fields | extra
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(fields.get(key), dict):
            merged[key] = _merged(fields[key], value)
        elif isinstance(value, list) and isinstance(fields.get(key), list):
            merged[key] = fields[key] + [item for item in value if item not in fields[key]]
    return {key: value for key, value in merged.items() if value is not None}


def output_cap(wanted: int, room: int | None) -> int:
    return wanted if room is None else min(wanted, max(room, _MIN_OUTPUT_CAP))
