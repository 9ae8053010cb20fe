"""Runs one shell command, and kills every process that it started."""

import asyncio
import codecs
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rho_fsm.base.threads import in_thread
from rho_fsm.errors import UnknownOutcomeError
from rho_fsm.messages import ToolOutput
from rho_fsm.tools._tool import ToolContext

KEPT_CHARS = 20_000  # This much is kept of the output's start, and as much of its end.
_READ_BYTES = 2**16
_PIPE_READS = 16  # Enough to empty the largest pipe.
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # Between SIGTERM and SIGKILL.
# What a command needs to find its programs and to show text. None of these holds a secret.
_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "NO_COLOR", "CI"),
    *(
        "LANG",
        "LANGUAGE",
        "LC_ALL",
        "LC_CTYPE",
        "LC_COLLATE",
        "LC_MESSAGES",
        "LC_NUMERIC",
        "LC_TIME",
    ),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "JAVA_HOME", "GOPATH", "GOROOT"),
    *("CARGO_HOME", "RUSTUP_HOME", "NVM_DIR", "LD_LIBRARY_PATH"),
)


async def run_command(
    root: Path, command: str, timeout: float, env: Mapping[str, str], ctx: ToolContext
) -> ToolOutput:
    """A command that fails may have done part of its work, so that raises `UnknownOutcomeError`."""
    mark = f"RHO_FSM_COMMAND_{os.urandom(8).hex()}"
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    try:
        shell = subprocess.Popen(
            ["bash", "-c", command],
            cwd=root,
            env={**inherited, **env, mark: "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return ToolOutput(f"cannot run the command: {error}", is_error=True)
    assert shell.stdout
    with shell.stdout:
        output = _Output(shell.stdout.fileno(), ctx)
        # A separate task, so that a slow reader cannot delay the timeout or a stop.
        streaming = asyncio.create_task(output.stream())
        try:
            exited = in_thread(shell.wait)
            ending = await _wait(exited, timeout, ctx)
            if ending:
                with suppress(OSError):
                    os.killpg(shell.pid, signal.SIGTERM)
                await asyncio.wait([exited], timeout=_GRACE_SECONDS)
        finally:
            # Python frees the task of a halted loop at any later time. By then the id of a shell
            # that has ended may be another program's.
            is_abandoned = isinstance(sys.exception(), GeneratorExit)
            if not is_abandoned or shell.returncode is None:
                _kill_all(shell.pid, mark)
            if not is_abandoned:
                streaming.cancel()
                output.unwatch()
                await asyncio.wait([streaming])
        text = output.finish()
    status = shell.returncode
    if ending or status:
        ending = ending or (
            f"Ended by signal {-status}." if status < 0 else f"Exit status {status}."
        )
        raise UnknownOutcomeError(f"{text}\n[{ending}]".lstrip("\n"))
    return ToolOutput(text or "[No output.]")


async def _wait(exited: asyncio.Future[int], timeout: float, ctx: ToolContext) -> str | None:
    """Wait for the command to exit and return None, or return the reason to kill it."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout
    while not exited.done():
        if ctx.stopping:
            return "Stopped."
        if clock() >= deadline:
            return f"Timed out after {timeout:g} seconds."
        await asyncio.wait([exited], timeout=_POLL_SECONDS)
    return None


class _Output:
    """Passes on all of the output as it comes, and keeps its start and its end."""

    def __init__(self, pipe: int, ctx: ToolContext) -> None:
        os.set_blocking(pipe, False)
        self._pipe, self._ctx = pipe, ctx
        self._loop = asyncio.get_running_loop()
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._head = self._tail = ""
        self._length = 0

    async def stream(self) -> None:
        readable = asyncio.Event()
        while True:
            self._loop.add_reader(self._pipe, readable.set)
            await readable.wait()
            self.unwatch()
            readable.clear()
            if not self._read():
                return
            await self._ctx.caught_up()

    def unwatch(self) -> None:
        self._loop.remove_reader(self._pipe)

    def finish(self) -> str:
        for _ in range(_PIPE_READS):
            self._read()
        self._add(self._decode(b"", True))
        lost = self._length - len(self._head) - len(self._tail)
        gap = f"\n[... {lost} characters left out ...]\n" if lost else ""
        return self._head + gap + self._tail

    def _read(self) -> bool:
        """Read the available output, and return whether more may come."""
        try:
            data = os.read(self._pipe, _READ_BYTES)
        except BlockingIOError:
            return True
        self._add(self._decode(data))
        return bool(data)

    def _add(self, text: str) -> None:
        if text:
            room = KEPT_CHARS - len(self._head)
            self._head += text[:room]
            self._tail = (self._tail + text[room:])[-KEPT_CHARS:]
            self._length += len(text)
            self._ctx.update(text)


def _kill_all(shell: int, mark: str) -> None:
    with suppress(OSError):
        os.killpg(shell, signal.SIGKILL)
    killed: set[int] = set()
    # Repeat, because a process may have forked in the meantime.
    while strays := _escaped_processes(shell, mark) - killed:
        for pid in strays:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= strays


def _escaped_processes(shell: int, mark: str) -> set[int]:
    """Find, in /proc, descendants that left the process group, as `timeout` and daemons do."""
    found = set()
    with suppress(FileNotFoundError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                environment = Path(f"/proc/{pid}/environ")
                if os.getsid(pid) == shell or mark.encode() in environment.read_bytes():
                    found.add(pid)
    return found
