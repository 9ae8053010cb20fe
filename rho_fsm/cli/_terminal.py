"""Safe output to a terminal, and the exit statuses."""

import enum
import os
import re
import sys
from typing import TextIO

import click

# Control characters other than tab and line feed, and the marks that reorder or hide text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1  # A failed run, or a violation.
    USAGE = 2  # Bad usage, or unreadable input.
    HELD = 3  # The run reached a cap, or paused.
    STOPPED = 130


def safe(text: str) -> str:
    """Return `text` with the characters that could control a terminal replaced by escapes."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def write(text: str, file: TextIO, *, end: str = "\n", **style: str | bool) -> None:
    encoding = file.encoding or "utf-8"
    shown = safe(text).encode(encoding, "backslashreplace").decode(encoding)
    click.echo((click.style(shown, **style) if style else shown) + end, file, nl=False)  # type: ignore[arg-type]


def print_out(text: str = "", *, end: str = "\n", **style: str | bool) -> None:
    """Write a command's result to standard output."""
    write(text, sys.stdout, end=end, **style)


def print_err(text: str = "", *, end: str = "\n", **style: str | bool) -> None:
    """Write a diagnostic, a question or progress to standard error."""
    write(text, sys.stderr, end=end, **style)


def discard_output(file: TextIO | None = None) -> None:
    """Redirect a failed output to the null device, or Python would report it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())
