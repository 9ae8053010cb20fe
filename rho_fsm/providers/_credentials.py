"""Credentials that can change during a run: a user's function, or those of a cloud's library.

They are asked for headers before every request. Anything that may block runs on a thread. A cloud's
library is imported only on that thread, at the first request.
"""

import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from importlib import import_module
from typing import Any, Protocol, TypeAlias

from rho_fsm.base.text import describe
from rho_fsm.base.threads import in_thread
from rho_fsm.errors import ConfigError
from rho_fsm.model import ProviderError

Key: TypeAlias = str | Callable[[], str | Awaitable[str]]

# A command that only inspects an agent clears this, since it calls no model.
KEY_REQUIRED = ContextVar("key required", default=True)

_AZURE_SCOPE = "https://ai.azure.com/.default"
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_RENEW_EARLY_SECONDS = 300
# Matched by class name, because each library has its own classes and may not be installed.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "Timeout", "TransportError", "URLError"),
    *("HTTPClientError", "ServiceRequestError", "ServiceResponseError"),
}
_log = logging.getLogger("rho_fsm")


class Credentials(Protocol):
    async def headers(self, url: str, body: bytes, renew: bool) -> dict[str, str]:
        """The headers that authorise one request. `renew` says that the last ones were refused."""


def header_value(value: object, source: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{source} must be a string, not {type(value).__name__}")
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(
            f"{source} holds a line break or a character that is not ASCII: copy it again"
        )
    return value


def key_header(name: str, key: str) -> dict[str, str]:
    return {name: f"Bearer {key}" if name == "authorization" else key}


def failure(error: Exception, text: str | None = None) -> ProviderError:
    """Wrap a failure to get credentials. It is retried only if the network caused it."""
    transient = any(map(_is_of_the_network, _with_causes(error)))
    text = text or (str(error) if isinstance(error, ConfigError) else describe(error))
    message = f"cannot get credentials: {text}"
    return ProviderError(message, "transient" if transient else "fatal")


def _with_causes(error: BaseException) -> list[BaseException]:
    """azure-identity raises its own error from whatever went wrong."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def _is_of_the_network(error: BaseException) -> bool:
    classes = {kind.__name__ for kind in type(error).__mro__}
    return bool(classes & _NETWORK_ERRORS or getattr(error, "retryable", False))


async def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await in_thread(lambda: function(*arguments))
    return await result if inspect.isawaitable(result) else result


class KeyFunction:
    def __init__(self, function: Callable[[], Any], header: str) -> None:
        self._function, self._header = function, header

    async def headers(self, url: str, body: bytes, renew: bool) -> dict[str, str]:
        try:
            key = await _call(self._function)
        except Exception as error:
            # The error's text may hold a secret that we have never seen and so cannot redact.
            _log.debug("the api_key function failed", exc_info=True)
            text = (
                f"the api_key function raised {type(error).__name__} "
                "(the logger rho_fsm has the details at level DEBUG)"
            )
            raise failure(error, text) from None
        if not (key := header_value(key, "the api_key function's result")):
            raise ConfigError("the api_key function's result is empty")
        return key_header(self._header, key)


class AzureToken:
    """Fetches a token on first use, and caches it until five minutes before it expires.

    Some of Azure's credentials have no cache, and start a process each time they are asked.
    """

    def __init__(self, credential: Any) -> None:
        self._credential = credential
        self._token: Any = None
        self._lock = threading.Lock()  # Concurrent sessions then share a single renewal.

    async def headers(self, url: str, body: bytes, renew: bool) -> dict[str, str]:
        if renew:
            self._token = None
        if (token := self._unexpired()) is None:
            if inspect.iscoroutinefunction(getattr(self._credential, "get_token", None)):
                token = self._token = await self._credential.get_token(_AZURE_SCOPE)
            else:
                token = await in_thread(self._fetch)
        return key_header("authorization", token.token)

    def _unexpired(self) -> Any:
        token = self._token
        return token if token and token.expires_on > time.time() + _RENEW_EARLY_SECONDS else None

    def _fetch(self) -> Any:
        with self._lock:
            if self._credential is None:
                self._credential = import_module("azure.identity").DefaultAzureCredential()
            token = self._token = self._unexpired() or self._credential.get_token(_AZURE_SCOPE)
            return token


class GoogleToken:
    """Finds Google credentials, unless they were given, and scopes them at the first request.

    From then on the credentials cache their own token, and report when it needs renewing.
    """

    def __init__(self, credentials: Any) -> None:
        self._given = credentials
        self._scoped: Any = None
        self._lock = threading.Lock()  # Concurrent sessions then share a single renewal.

    async def headers(self, url: str, body: bytes, renew: bool) -> dict[str, str]:
        if renew or self._scoped is None or not self._scoped.valid:
            await in_thread(lambda: self._refresh(renew))
        headers: dict[str, str] = {}
        self._scoped.apply(headers)
        return headers

    def _refresh(self, even_if_valid: bool) -> None:
        with self._lock:
            if self._scoped is None:
                found = self._given or import_module("google.auth").default(_GOOGLE_SCOPES)[0]
                add_scopes = import_module("google.auth.credentials").with_scopes_if_required
                self._scoped = add_scopes(found, _GOOGLE_SCOPES)
            if even_if_valid or not self._scoped.valid:
                self._scoped.refresh(import_module("google.auth.transport.requests").Request())


class AwsSignature:
    """Signs requests for AWS. Unless credentials were given, the first request looks them up.

    From then on botocore renews them before they expire.
    """

    def __init__(self, credentials: Any, service: str, region: str) -> None:
        self._credentials, self._service, self._region = credentials, service, region
        self._found: Any = None
        self._lock = threading.Lock()

    async def headers(self, url: str, body: bytes, renew: bool) -> dict[str, str]:
        return await in_thread(lambda: self._sign(url, body, renew))

    def _sign(self, url: str, body: bytes, renew: bool) -> dict[str, str]:
        request = import_module("botocore.awsrequest").AWSRequest("POST", url, data=body)
        frozen = self._find(renew).get_frozen_credentials()
        signer = import_module("botocore.auth").SigV4Auth(frozen, self._service, self._region)
        signer.add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}

    def _find(self, renew: bool) -> Any:
        if self._credentials is not None:
            return self._credentials
        with self._lock:
            if renew or self._found is None:  # A tool may have rewritten the credentials file.
                self._found = import_module("botocore.session").Session().get_credentials()
            if self._found is None:
                raise ConfigError(
                    "botocore found none. Set AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK, or pass "
                    "credentials= to Bedrock."
                )
            return self._found
