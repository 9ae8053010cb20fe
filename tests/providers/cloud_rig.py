"""A mock transport that answers as any of the clouds, and credentials that reach no network."""

import base64
import hashlib
import hmac
import json
import re
import struct
import time
from binascii import crc32
from types import SimpleNamespace
from urllib.parse import quote

import httpx

from tests.support import wire
from tests.support.server import Say


def aws_frame(payload, **headers):
    head = b""
    for name, value in headers.items():
        name, value = f":{name.replace('_', '-')}".encode(), value.encode()
        head += bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", crc32(prelude)) + head + body
    return message + struct.pack(">I", crc32(message))


def gemini(*parts, **candidate):
    """One event of Gemini's stream."""
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **candidate}]}


def answer(path, say):
    """The body with which the service at `path` would stream `say`."""
    last = path.rpartition("/")[2]
    if last.endswith(":streamGenerateContent"):
        calls = [{"functionCall": {"name": c.name, "args": c.arguments}} for c in say.calls]
        return wire.sse(gemini({"text": say.text}, *calls, finishReason="STOP"))
    api = {"responses": "responses", "completions": "chat"}.get(last, "anthropic")
    events = wire.events(api, say, serial=time.monotonic_ns())
    if last != "invoke-with-response-stream":
        return b"".join(events)
    chunks = [base64.b64encode(event.partition(b"data: ")[2].strip()).decode() for event in events]
    return b"".join(
        aws_frame({"bytes": chunk}, message_type="event", event_type="chunk") for chunk in chunks
    )


class Transport:
    """A reply of the script is a `Say`, or a function from the request to a response."""

    def __init__(self, *script, library=httpx):
        self.script, self.requests, self._library = list(script), [], library
        self.client = library.AsyncClient(transport=library.MockTransport(self._handle))

    def _handle(self, request):
        self.requests.append(request)
        reply = self.script.pop(0) if self.script else Say("ok")
        if callable(reply):
            return reply(request)
        return self._library.Response(200, content=answer(request.url.path, reply))

    def sent(self, header):
        return [request.headers.get(header) for request in self.requests]


class AzureCredential:
    """Hands out numbered tokens, with these lifetimes in seconds and then an hour."""

    def __init__(self, *lifetimes):
        self.lifetimes, self.scopes = list(lifetimes), []

    def get_token(self, scope):
        self.scopes.append(scope)
        lifetime = self.lifetimes.pop(0) if self.lifetimes else 3600
        token = f"s3cret-{len(self.scopes)}"
        return SimpleNamespace(token=token, expires_on=time.time() + lifetime)


def signed_scope(request, secret):
    """Check a request's SigV4 signature as AWS would, and return the scope that it claims."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    key_id, scope, names, signature = re.fullmatch(
        pattern, request.headers["authorization"]
    ).groups()
    assert {"host", "x-amz-date"} <= {*names.split(";")}
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    path, body = quote(request.url.raw_path), hashlib.sha256(request.content).hexdigest()
    digest = hashlib.sha256(f"POST\n{path}\n\n{headers}\n{names}\n{body}".encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{digest}"
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    assert key.hex() == signature
    return key_id, *scope.split("/")[1:3]
