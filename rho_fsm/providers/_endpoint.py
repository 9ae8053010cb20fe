"""Resolves the address and the API key for requests, and redacts the key from errors."""

import base64
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import quote

import httpx

from rho_fsm.errors import ConfigError
from rho_fsm.providers._credentials import (
    KEY_REQUIRED,
    Credentials,
    Key,
    KeyFunction,
    header_value,
    key_header,
)
from rho_fsm.providers._json import Object
from rho_fsm.providers._sse import Framing, Splitter
from rho_fsm.providers._vendors import CLOUDS, UNKNOWN, VENDORS, Vendor

_HEADERS = {
    "content-type": "application/json",
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "user-agent": "rho-fsm",
}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|password|sig", re.IGNORECASE)
_KEY_HEADERS = {"authorization", "api-key", "x-api-key", "x-goog-api-key"}
_VENDOR_AT = {"/".join(vendor.base_url.split("/")[:3]): vendor for vendor in VENDORS.values()}


class Endpoint:
    """The address that requests go to, and what is sent with them.

    `headers` go with every request, and `credentials` add the headers that can change. `envelope`
    overrides fields of each body, for a cloud whose version of a protocol moves a few fields.
    """

    def __init__(
        self,
        base: httpx.URL,
        path: str,
        vendor: Vendor,
        headers: Mapping[str, str],
        credentials: Credentials | None = None,
        envelope: Object | None = None,
        framing: Callable[[], Framing] = Splitter,
    ) -> None:
        self.vendor, self.credentials = vendor, credentials
        self.envelope, self.framing = envelope or {}, framing
        host = base.netloc.decode()
        self.origin = f"{base.scheme}://{host}"
        port = "" if base.port else ":443" if base.scheme == "https" else ":80"
        address = f"{host}{port}{base.path.rstrip('/')}"
        self.name = vendor.name or address
        # Errors name the gateway, so that its failures are not blamed on the vendor.
        via_gateway = vendor.base_url and _vendor_at(base) is not vendor
        self.via = f" at {address}" if via_gateway else ""
        self.url = joined(base, path)
        login = {"authorization": f"Basic {_basic(base)}"} if base.userinfo else {}
        self.headers = httpx.Headers({**_HEADERS, **headers, **login})
        self._given_headers = headers

    def redact(self, text: str, request_headers: Mapping[str, str]) -> str:
        """`text` without the credentials of this endpoint or of one request's own headers."""
        for secret in _secrets(self.url, [*self._given_headers.items(), *request_headers.items()]):
            # A short dummy key such as "x" is redacted only as a whole word.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b"
            text = re.sub(pattern, "[redacted]", text)
        return text


def joined(base: httpx.URL, path: str) -> httpx.URL:
    prefix, mark, query = base.raw_path.partition(b"?")
    return base.copy_with(raw_path=prefix.rstrip(b"/") + path.encode() + mark + query)


def locate(
    home: Vendor,
    base_url: str | None,
    path: str,
    api_key: Key | None,
    key_header_name: str,
    headers: Mapping[str, str],
) -> Endpoint:
    """The endpoint at `base_url` or, without one, where the vendor's own SDK would look.

    A key from the environment goes only to its vendor, or to the address that the environment
    gives for that vendor.
    """
    given = checked_headers(headers)
    if base_url is None:
        base = _address_from_environment(home) or parse_url(home.base_url)
        found = _vendor_at(base)
        vendor, key_owner = home if found is UNKNOWN else found, home
        given = _headers_from_environment(home) | given
    else:
        base = parse_url(base_url)
        vendor = key_owner = found = _vendor_at(base)
    credentials = None
    if not given.keys() & {key_header_name, "authorization"}:
        if callable(api_key):
            credentials = KeyFunction(api_key, key_header_name)
        elif key := _key(api_key, key_owner, key_header_name):
            given |= key
        elif found.needs_key and not has_key_header(given) and KEY_REQUIRED.get():
            variable = key_owner.key_variables[0]
            fix = f"set {variable} (or, in Python, api_key=)"
            raise ConfigError(
                f"no API key for {vendor.name}: {fix if api_key is None else 'api_key is empty'}"
            )
    return Endpoint(base, path, vendor, given, credentials)


def has_key_header(headers: Mapping[str, str]) -> bool:
    return bool(headers.keys() & _KEY_HEADERS)


def from_environment(*variables: str) -> str:
    """The value of the first of these variables that is set and not blank, or ""."""
    values = (header_value(os.environ.get(name, ""), name) for name in variables if name)
    return next(filter(None, values), "")


def parse_url(base_url: str, source: str = "base_url") -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(str(base_url).strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    # The value is not shown, as it may hold a password.
    raise ConfigError(
        f"{source} must be an http or https address, such as http://localhost:8080/v1"
    )


def checked_headers(headers: Mapping[str, str], source: str = "headers") -> dict[str, str]:
    if not all(isinstance(name, str) and _HEADER_NAME.fullmatch(name) for name in headers):
        raise ConfigError(
            f"{source} has a name that HTTP does not allow: use letters, digits and -"
        )
    return {
        name.lower(): header_value(value, f"the header {name}") for name, value in headers.items()
    }


def _vendor_at(url: httpx.URL) -> Vendor:
    host = url.netloc.decode()
    if vendor := _VENDOR_AT.get(f"{url.scheme}://{host}"):
        return vendor
    if url.scheme == "https":
        for vendor in (*VENDORS.values(), *CLOUDS.values()):
            if vendor.other_hosts and re.fullmatch(vendor.other_hosts, host):
                return vendor
    return UNKNOWN


def _address_from_environment(vendor: Vendor) -> httpx.URL | None:
    variable = next((name for name in vendor.url_variables if from_environment(name)), None)
    if variable is None:
        return None
    address, default = from_environment(variable), httpx.URL(vendor.base_url)
    if default.port and "://" not in address:  # A local server may be named by HOST or HOST:PORT.
        host, slash, rest = address.partition("/")
        host = default.host + host if re.fullmatch(r":\d+", host) else host
        port = "" if re.search(r":\d+$", host) else f":{default.port}"
        address = f"http://{host}{port}{slash}{rest}"
    url = parse_url(address, variable)
    path = url.path.rstrip("/")
    return url if path.endswith(vendor.url_suffix) else url.copy_with(path=path + vendor.url_suffix)


def _headers_from_environment(vendor: Vendor) -> dict[str, str]:
    headers = {name: from_environment(source) for name, source in vendor.header_variables.items()}
    variable = vendor.custom_headers_variable
    lines = [line.partition(":") for line in os.environ.get(variable, "").splitlines()]
    custom = {name.strip(): value for name, colon, value in lines if colon}
    return {name: value for name, value in headers.items() if value} | checked_headers(
        custom, variable
    )


def _key(api_key: str | None, vendor: Vendor, header: str) -> dict[str, str]:
    if api_key is not None:
        key = header_value(api_key or "", "api_key")
    elif not (key := from_environment(*vendor.key_variables)):
        key, header = from_environment(vendor.token_variable), "authorization"
    return key_header(header, key) if key else {}


def _basic(url: httpx.URL) -> str:
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def _secrets(url: httpx.URL, headers: list[tuple[str, str]]) -> list[str]:
    """Every credential, in each form in which a server may echo it, longest first."""
    named = [*headers, *url.params.multi_items()]
    values = [value.rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name)]
    if url.userinfo:
        values += [url.password or url.username, _basic(url)]
    forms = {
        form
        for value in filter(None, values)
        for form in (value, quote(value, safe=""), json.dumps(value)[1:-1].replace("/", r"\/"))
    }
    return sorted(forms, key=len, reverse=True)
