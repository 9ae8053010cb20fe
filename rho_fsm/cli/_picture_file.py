"""Writes the output of `diagram` and `view`."""

import codecs
import contextlib
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

import click

from rho_fsm.base.locked_file import PRIVATE
from rho_fsm.errors import ConfigError
from rho_fsm.recordings.reader import Source

OUTPUT = click.Path(dir_okay=False, allow_dash=True, readable=False, path_type=Path)
STDOUT = Path("-")


def refuse_to_overwrite(source: Source, output: Path) -> None:
    if output == STDOUT or not output.is_file():
        return
    with contextlib.suppress(io.UnsupportedOperation):  # The stream has no file descriptor.
        if isinstance(source, io.IOBase) and os.path.samestat(
            os.fstat(source.fileno()), output.stat()
        ):
            raise ConfigError(f"{output} is the trace itself: give -o another file")
    with contextlib.suppress(PermissionError), output.open("rb") as file:
        # No page or diagram starts with a brace.
        if file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()[:1] == b"{":
            raise ConfigError(
                f"{output} holds a session, a trace or other JSON: give -o another file"
            )


def write_whole(content: bytes, output: Path, *, private: bool) -> None:
    """Write `content`. A regular file is replaced atomically, so a failure leaves it unchanged.

    What is drawn from a session or a trace is `private`: only its owner may read the file.
    """
    if output == STDOUT:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    elif output.exists() and not output.is_file():  # A pipe or a device.
        output.write_bytes(content)
    else:
        try:
            _replace(content, Path(os.path.realpath(output)), private)
        except OSError as error:
            raise ConfigError(f"cannot write {output}: {error.strerror}") from None


def _replace(content: bytes, target: Path, private: bool) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".rho-fsm-") as folder:
        draft = Path(folder, "draft")
        draft.write_bytes(content)
        if private:
            draft.chmod(PRIVATE)
        elif target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
