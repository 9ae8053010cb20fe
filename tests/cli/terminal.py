"""`rho-fsm chat` in a real pseudo-terminal."""

import contextlib
import os
import re
import select
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
CTRL_C, CTRL_D, CTRL_U, UP, BACKSPACE = "\x03", "\x04", "\x15", "\x1b[A", "\x7f"


def words(raw):
    """Only what is not blank, since a redraw may move the cursor in place of writing spaces."""
    return re.sub(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\s", "", raw)


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor = process, descriptor
        self._bytes, self._seen = b"", 0

    @property
    def raw(self):
        return self._bytes.decode(errors="replace")

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def enter(self, line):
        self.type(line + "\r")

    def expect(self, *texts):
        """Wait for each text, after whatever was expected before."""
        for text in map(words, texts):
            deadline = time.monotonic() + 60
            while (at := words(self.raw).find(text, self._seen)) < 0:
                assert self._read() and time.monotonic() < deadline, (text, self.raw[-3000:])
            self._seen = at + len(text)

    def leave(self):
        self.type(CTRL_D)
        return self.status()

    def status(self):
        deadline = time.monotonic() + 60
        while self._read():
            assert time.monotonic() < deadline, self.raw[-3000:]
        assert "Traceback" not in self.raw
        return self.process.wait()

    def _read(self):
        """Returns whether the terminal is still open."""
        if not select.select([self._descriptor], [], [], 0.1)[0]:
            return True
        try:
            self._bytes += (chunk := os.read(self._descriptor, 65536))
        except OSError:
            return False
        return bool(chunk)


@contextlib.contextmanager
def chat(agent, *options, verb="chat"):
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (30, 100))
    command = [sys.executable, "-m", "rho_fsm", verb, "--agent", f"tests.cli.agents:{agent}"]
    variables = {"TERM": "xterm", "PYTHONPATH": str(ROOT), "LOGNAME": "lead"}
    variables["PROMPT_TOOLKIT_NO_CPR"] = "1"  # Nothing here would say where the cursor is.
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*command, *options], env=os.environ | variables, **streams) as process:
        os.close(theirs)
        try:
            terminal = Terminal(process, ours)
            if verb == "chat":
                terminal.expect("/help")
            yield terminal
        finally:
            process.kill()
            os.close(ours)
