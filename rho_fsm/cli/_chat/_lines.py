"""Reads prompts from standard input, one per line."""

import io
import sys

import click

from rho_fsm.base.threads import in_thread


async def next_prompt() -> str | None:
    """Return the next line that is not blank, or None at the end of the input."""
    if sys.stdin is None:
        return None
    # Read the raw stream. A thread abandoned at Ctrl-C would keep the buffered stream's lock.
    buffer = sys.stdin.buffer
    source = buffer.raw if isinstance(buffer, io.BufferedReader) else buffer
    while line := await in_thread(source.readline):
        try:
            text: str = line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise click.UsageError("a line of standard input is not UTF-8 text") from None
        if text.strip():
            return text.rstrip("\r\n")
    return None
