"""A GGUF model, served by llama.cpp inside this process."""

import asyncio
import atexit
import functools
import os
import secrets
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import aclosing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
from attrs import frozen

from rho_fsm.base.text import describe
from rho_fsm.errors import ConfigError, MissingExtraError
from rho_fsm.model import Delta, ProviderError, Reply, Request
from rho_fsm.providers._chat import OpenAIChat
from rho_fsm.providers._vendors import Dialect

# A model's full window may need more memory than the machine has.
_CONTEXT_TOKENS = 16384


@frozen
class _HubFile:
    repository: str
    file: str


class _Loopback(OpenAIChat):
    _proxied = False

    def _dialect(self, model: str) -> Dialect:
        return super()._dialect(model)._replace(forces_calls=True)  # llama.cpp uses a grammar.


@frozen
class _Served:
    chat: _Loopback
    context_window: int


_starts: dict[Path | _HubFile, Future[_Served]] = {}
_loading = threading.Lock()
_servers: list[Any] = []
atexit.register(_servers.clear)  # A server stops when it is dropped.


class Local:
    """`source` is FILE.gguf or OWNER/REPO/FILE.gguf. The first request loads the model."""

    api = OpenAIChat.api
    name = "local"

    def __init__(self, source: str) -> None:
        if not (find_spec("xllamacpp") and find_spec("huggingface_hub")):
            raise MissingExtraError("local")
        self._source = _locate(source)
        self._served: _Served | None = None

    @property
    def context_window(self) -> int:
        """The window in tokens. It may shrink once the model is loaded and its own is known."""
        return self._served.context_window if self._served else _CONTEXT_TOKENS

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        while self._served is None:
            start = asyncio.wrap_future(_start(self._source))
            try:
                while not (await asyncio.wait([start], timeout=1))[0]:
                    # Keeps a long download from looking like a stalled stream.
                    yield Delta("other", ".")
                self._served = start.result()
            finally:
                start.cancel()  # This cancels only our wait. Loading continues for the next caller.
        async with aclosing(self._served.chat.stream(request)) as items:
            async for item in items:
                yield item

    async def aclose(self) -> None:
        if self._served:
            await self._served.chat.aclose()


def _locate(source: str) -> Path | _HubFile:
    path = Path(source).expanduser()
    names = source.split("/", 2)
    on_hub = len(names) == 3 and names[0][:1].isalnum() and source.lower().endswith(".gguf")
    try:
        if on_hub and not path.parent.exists():
            return _HubFile("/".join(names[:2]), names[2])
    except OSError:
        pass  # `_checked` reports the reason when it opens the file.
    return _checked(path)


def _checked(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ConfigError(
            f"cannot read the model {path}: {error.strerror}. "
            "Write local:FILE.gguf, or local:OWNER/REPO/FILE.gguf for one on Hugging Face."
        ) from None
    if magic != b"GGUF":
        raise ConfigError(f"{path} is not a GGUF file, which is the format that llama.cpp runs")
    return path.resolve()


def _start(source: Path | _HubFile) -> Future[_Served]:
    fresh: Future[_Served] = Future()
    fresh.set_running_or_notify_cancel()
    start = _starts.setdefault(source, fresh)
    if start is fresh:
        # A daemon thread, so that Ctrl-C does not have to wait for a download.
        threading.Thread(target=_fetch_and_serve, args=(source, start), daemon=True).start()
    return start


def _fetch_and_serve(source: Path | _HubFile, start: Future[_Served]) -> None:
    try:
        path = source if isinstance(source, Path) else _download(source)
        with _loading:
            start.set_result(_serve(path))
    except Exception as error:
        del _starts[source]
        cause = error if isinstance(error, ConfigError) else describe(error)
        start.set_exception(ProviderError(f"local: cannot start the model: {cause}"))


def _download(source: _HubFile) -> Path:
    from huggingface_hub import hf_hub_download

    return _checked(Path(hf_hub_download(source.repository, source.file)))


@functools.cache
def _serve(path: Path) -> _Served:
    xllamacpp = import_module("xllamacpp")  # It has no type information.
    key = secrets.token_urlsafe()
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.api_keys = [key]
    params.hostnames = ["127.0.0.1"]
    params.n_ctx = _CONTEXT_TOKENS
    params.warmup = False  # The binding holds the GIL until it has started, so start quickly.
    # llama.cpp's threads busy-wait for each other, and become very slow if one has to share a core.
    threads = max(1, min(params.cpuparams.n_threads, (os.cpu_count() or 1) - 1))
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.ui = False
    params.offline = True
    params.verbosity = 0
    try:
        _servers.append(xllamacpp.Server(params))
    except RuntimeError:
        raise ConfigError(
            f"llama.cpp cannot load {path}: it is damaged, of an unknown kind, or too large"
        ) from None
    address = _servers[-1].listening_address
    with httpx.Client(headers={"authorization": f"Bearer {key}"}, trust_env=False) as client:
        settings = client.get(f"{address}/props").json()["default_generation_settings"]
    chat = _Loopback(base_url=f"{address}/v1", api_key=key)
    chat.name = Local.name
    return _Served(chat, settings["n_ctx"])
