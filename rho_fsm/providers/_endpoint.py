"""Where requests go, which key goes with them, and keeping that key out of sight."""

import base64
import json
import os
import re
from collections.abc import Mapping
from urllib.parse import quote

import httpx

from rho_fsm.errors import ConfigError
from rho_fsm.providers._vendors import UNKNOWN, VENDORS, Vendor

_HEADERS = {
    "content-type": "application/json",
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "user-agent": "rho-fsm",
}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|password|sig", re.IGNORECASE)
_VENDOR_AT = {"/".join(vendor.base_url.split("/")[:3]): vendor for vendor in VENDORS.values()}


class Endpoint:
    def __init__(
        self,
        base_url: str,
        path: str,
        api_key: str | None,
        key_header: str,
        headers: Mapping[str, str],
    ) -> None:
        base = _parse(base_url)
        host = base.netloc.decode()
        self.origin = f"{base.scheme}://{host}"
        self.vendor = _VENDOR_AT.get(self.origin, UNKNOWN)
        port = "" if base.port else ":443" if base.scheme == "https" else ":80"
        self.name = self.vendor.name or f"{host}{port}{base.path.rstrip('/')}"
        prefix, mark, query = base.raw_path.partition(b"?")
        self.url = base.copy_with(raw_path=prefix.rstrip(b"/") + path.encode() + mark + query)

        given = dict(_header(name, value) for name, value in headers.items())
        if not given.keys() & {key_header, "authorization"} and (key := _key(api_key, self.vendor)):
            given[key_header] = f"Bearer {key}" if key_header == "authorization" else key
        login = {"authorization": f"Basic {_basic(base)}"} if base.userinfo else {}
        self.headers = httpx.Headers(_HEADERS | given | login)
        self._secrets = _secrets(base, given)

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            # A stand-in key such as "x" must not eat the letters of other words.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b"
            text = re.sub(pattern, "[redacted]", text)
        return text


def _parse(base_url: str) -> httpx.URL:
    try:
        url = httpx.URL(str(base_url).strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    # The value is not shown, as it may hold a password.
    raise ConfigError("base_url must be an http or https address, such as http://localhost:8080/v1")


def _key(api_key: str | None, vendor: Vendor) -> str:
    variable = vendor.key_variable
    if api_key is None and variable:
        key = _header_value(os.environ.get(variable, ""), variable)
    else:
        key = _header_value(api_key or "", "api_key")
    if variable and not key:
        fix = f"set {variable} (or, in Python, api_key=)" if api_key is None else "api_key is empty"
        raise ConfigError(f"no API key for {vendor.name}: {fix}")
    return key


def _header(name: str, value: str) -> tuple[str, str]:
    if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
        raise ConfigError("headers has a name that HTTP does not allow: use letters, digits and -")
    return name.lower(), _header_value(value, f"the header {name}")


def _header_value(value: str, source: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{source} must be a string, not {type(value).__name__}")
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(
            f"{source} holds a line break or a character that is not ASCII: copy it again"
        )
    return value


def _basic(url: httpx.URL) -> str:
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def _secrets(url: httpx.URL, headers: Mapping[str, str]) -> list[str]:
    """Every credential, in each form in which a server may echo it, longest first."""
    named = [*headers.items(), *url.params.multi_items()]
    values = [value.rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name)]
    if url.userinfo:
        values += [url.password or url.username, _basic(url)]
    forms = {
        form
        for value in filter(None, values)
        for form in (value, quote(value, safe=""), json.dumps(value)[1:-1].replace("/", r"\/"))
    }
    return sorted(forms, key=len, reverse=True)
