"""Standard input and output as a connection.

They may be pipes, files or a terminal, and shared with other processes, so they are left blocking
and used from threads that the process does not wait for.
"""

import os
import select
import sys

from rho_fsm.base.threads import in_thread
from rho_fsm.peer._connection import CHUNK_BYTES


class Stdio:
    """Takes over standard input and output for the rest of the process.

    Afterwards, other code that prints writes to standard error, and other code that reads gets end
    of file.
    """

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), os.dup(1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    async def read(self) -> bytes:
        chunk: bytes = await in_thread(self._read)
        return chunk

    async def write(self, data: bytes) -> None:
        await in_thread(lambda: self._write(memoryview(data)))

    def _read(self) -> bytes:
        _wait_until_ready([self._input], [])
        return os.read(self._input, CHUNK_BYTES)

    def _write(self, data: memoryview) -> None:
        while data:
            _wait_until_ready([], [self._output])
            data = data[os.write(self._output, data) :]


def _wait_until_ready(to_read: list[int], to_write: list[int]) -> None:
    """Wait, in case the parent made the files non-blocking. Windows can select only sockets."""
    if sys.platform != "win32":
        select.select(to_read, to_write, [])
