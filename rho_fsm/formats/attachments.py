"""Turns the files that a user attaches to a prompt into content blocks."""

import base64
import io
import os
from collections.abc import Iterable
from typing import TypeAlias

from attrs import evolve

from rho_fsm.base.text import mend
from rho_fsm.errors import ConfigError
from rho_fsm.messages import (
    FILE_BYTES,
    File,
    Image,
    decode_base64,
    image_type,
    is_pdf,
    load_images,
    read_source,
)

FileSource: TypeAlias = File | Image | bytes | str | os.PathLike[str]


def load_files(sources: Iterable[FileSource]) -> tuple[File | Image, ...]:
    if isinstance(sources, str | bytes | os.PathLike | File | Image):
        raise ConfigError("files takes a list: write files=[file]")
    return tuple(load_file(source) for source in sources)


def load_file(source: FileSource) -> File | Image:
    """A PDF, an image or a text, told apart by its contents. Anything else is a `ConfigError`."""
    if isinstance(source, Image):
        return load_images([source])[0]
    if isinstance(source, File):
        block = load_file(decode_base64(source.data, "a file"))
        return evolve(block, name=mend(source.name)) if isinstance(block, File) else block
    try:
        data = read_source(source, FILE_BYTES, "a file")
    except ConfigError:
        raise
    except (OSError, ValueError) as error:  # A path with a null character is a ValueError.
        raise ConfigError(
            f"cannot read {str(source)[:200]!r}: {getattr(error, 'strerror', error)}. "
            "Give the path of a file, or its contents as bytes."
        ) from None
    path = mend(os.fspath(source)) if isinstance(source, str | os.PathLike) else ""
    return _block(data, path)


def _block(data: bytes, path: str) -> File | Image:
    subject, name = path or "the data", os.path.basename(path)
    if not data:
        raise ConfigError(f"{subject} is empty, so there is nothing to attach")
    if is_pdf(data):
        return File(base64.b64encode(data).decode(), "application/pdf", name)
    if (text := _as_text(data)) is not None:  # Before images, since a text may begin with "GIF8".
        return File(base64.b64encode(text.encode()).decode(), "text/plain", name)
    if not image_type(data):
        raise ConfigError(
            f"{subject} is not a PDF, an image (PNG, JPEG, GIF or WebP) or UTF-8 text. Export a "
            "document as PDF, or save a text in another encoding, such as UTF-16, as UTF-8."
        )
    try:
        return Image.load(data)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}" if path else str(error)) from None


def _as_text(data: bytes) -> str | None:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
