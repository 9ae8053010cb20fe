"""Listens on a Unix socket that only its owner can use."""

import asyncio
import contextlib
import functools
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeAlias

from rho_fsm.errors import ConfigError
from rho_fsm.peer import _limits
from rho_fsm.peer._connection import CHUNK_BYTES, Read, Write

Serve: TypeAlias = Callable[[Read, Write], Awaitable[object]]


async def serve_streams(
    serve: Serve, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def write(data: bytes) -> None:
        if not data:
            _check_reader_is_there(writer)
        writer.write(data)
        await writer.drain()

    # With no buffer, `abort` cannot lose data that has been drained.
    writer.transport.set_write_buffer_limits(0)
    try:
        await serve(functools.partial(reader.read, CHUNK_BYTES), write)
    finally:
        writer.transport.abort()


def _check_reader_is_there(writer: asyncio.StreamWriter) -> None:
    """Raise if the peer has closed. An empty send still succeeds if the peer only half-closed."""
    with writer.get_extra_info("socket").dup() as copy, contextlib.suppress(BlockingIOError):
        copy.send(b"")


def require_unix_sockets() -> None:
    if sys.platform == "win32":
        raise ConfigError(
            "Unix sockets are not available on Windows. Serve on stdio instead: leave out "
            "--socket, or use Client.spawn or Client.attach."
        )


@contextlib.asynccontextmanager
async def listening(given: str | os.PathLike[str], serve: Serve) -> AsyncIterator[None]:
    require_unix_sockets()
    accept = functools.partial(serve_streams, serve)
    path = Path(given)
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _clear(path)
            listener.bind(str(path))
            path.chmod(0o600)  # Nobody can connect before `listen`.
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error.strerror or error}") from None
        path = path.absolute()
        ours = path.lstat()
        server = await asyncio.start_unix_server(accept, sock=listener, backlog=_limits.CLIENTS)
        try:
            yield
        finally:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(ours, path.lstat()):
                    path.unlink()
            server.close()


def _clear(path: Path) -> None:
    """Remove a socket that a dead server left at `path`. Raise if anything else is there."""
    if not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_socket():
        raise ConfigError(f"cannot listen on {path}: it exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
        except BlockingIOError:
            pass  # The other server is alive, but busy.
    raise ConfigError(f"cannot listen on {path}: another server is listening there")
