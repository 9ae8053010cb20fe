"""Reading and changing the files of a workspace."""

import hashlib
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import TextIO

from attrs import frozen

from rho_fsm.errors import ToolError
from rho_fsm.messages import ToolOutput, image_type
from rho_fsm.tools import _lines
from rho_fsm.tools._tool import ToolContext
from rho_fsm.tools._versions import Stamp

PAGE_CHARS = 40_000  # Below the default `max_tool_output`, so that no page has its middle cut out.
IMAGE_BYTES = 3_750_000  # 5 MB in base64, the most that every provider takes.
CHANGED_FILE_BYTES = 32 * 2**20
_BOM = "\ufeff"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # The surrogates stand for bytes that are not UTF-8.


class WorkspaceError(ToolError):
    """A call cannot be carried out. The message is for the model."""


def locate(root: Path, path: str) -> Path:
    """Resolve `path` to a regular file inside the workspace. The file need not exist yet."""
    if "\0" in path:
        raise WorkspaceError("a path cannot hold a NUL character")
    # Checked first, because resolving a path on another drive could access the network.
    if (root / path).drive.lower() != root.drive.lower():
        raise WorkspaceError(f"{path} is outside the workspace: use a path inside it")
    if Path(path).parts[:1] == ("~",) and path.startswith("~") and not (root / "~").exists():
        raise WorkspaceError(f"{path} is in the home folder: use a path inside the workspace")
    file = Path(os.path.realpath(root / path))
    # realpath gives up at a symlink loop, and may then leave a later link unresolved.
    if not file.is_relative_to(root) or os.path.realpath(file) != str(file):
        raise WorkspaceError(f"{path} is outside the workspace: use a path inside it")
    if os.path.basename(path) in ("", ".", ".."):  # Check `path`, since realpath drops these.
        raise WorkspaceError(f"{path or 'an empty path'} names a folder: give the name of a file")
    with suppress(FileNotFoundError):
        mode = file.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
            raise WorkspaceError(f"{path} is {kind}, not a regular file")
    return file


def stamp_of(root: Path, file: Path) -> Stamp | None:
    """The file's present version, or None if it is too large ever to be changed."""
    path = file.relative_to(root).as_posix()
    if not file.exists():
        return Stamp.of(path, None)
    if file.stat().st_size > CHANGED_FILE_BYTES:
        return None
    with file.open("rb") as stream:
        return Stamp.of(path, hashlib.file_digest(stream, "sha256").digest())


def read_page(file: Path, path: str, offset: int, limit: int, ctx: ToolContext) -> ToolOutput:
    if _is_image(file):
        _check_size(file, path, IMAGE_BYTES)
        return ToolOutput(f"{path} is an image.", images=[file])
    page: list[str] = []
    number, room, note = 0, PAGE_CHARS, ""
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        for number, line in enumerate(_line_starts(stream, ctx), 1):
            if number < offset:
                continue
            if page and (len(page) == limit or len(line) > room):
                note += f"\n[More follows: read on with offset={number}.]"
                break
            _check_text(line, path, number)
            if len(line) > PAGE_CHARS:
                note = f"\n[Line {number} is cut at {PAGE_CHARS} characters.]"
            page.append(line[:PAGE_CHARS])
            room -= len(line)
    if not page and offset > 1:
        raise WorkspaceError(f"offset {offset} is past the end: {path} has {number} lines")
    return ToolOutput("".join(page) + note or f"[{path} is empty.]")


def _line_starts(stream: TextIO, ctx: ToolContext) -> Iterator[str]:
    """Yield each line, cutting a long one to one character more than a page."""
    at_start = True
    for piece in iter(partial(stream.readline, PAGE_CHARS + 1), ""):
        if ctx.stopping:
            raise WorkspaceError("the read was stopped")
        if at_start:
            yield piece
        at_start = piece.endswith("\n")


def _is_image(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(16)
    # A text may begin with "GIF8".
    return bool(image_type(start) and _NOT_TEXT.search(_decode(start)))


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _check_text(text: str, path: str, first_line: int = 1) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + _lines.with_lf(text[: found.start()]).count("\n")
        raise WorkspaceError(
            f"{path} is not UTF-8 text (line {line}): it is binary, or in another encoding "
            "such as UTF-16 or Latin-1 and must be converted first"
        )


def _check_size(file: Path, path: str, limit: int) -> None:
    if (size := file.stat().st_size) > limit:
        raise WorkspaceError(f"{path} is too large for this tool: {size} bytes, of at most {limit}")


@frozen
class Change:
    """A planned change to a file. Creating one writes nothing, so it can be previewed."""

    file: Path
    path: str  # Relative to the workspace's root.
    before: str
    after: str

    @cached_property
    def diff(self) -> str | None:
        """None if the change is too large to compare."""
        before, after = self.before.removeprefix(_BOM), self.after.removeprefix(_BOM)
        if _NOT_TEXT.search(before):
            before = "[content that is not UTF-8 text]\n"
        return _lines.unified_diff(before, after, self.path)

    @property
    def stamp(self) -> Stamp:
        return Stamp.of(self.path, hashlib.sha256(self.after.encode()).digest())

    def apply(self) -> None:
        """Replace the file in one step, so that a failure leaves the old one whole."""
        existing = self.file.stat() if self.file.exists() else None
        if existing and not os.access(self.file, os.W_OK):
            raise WorkspaceError(f"{self.path} is read-only")
        new_folders = list(takewhile(lambda folder: not folder.exists(), self.file.parents))
        draft = self.file.with_name(f".rho-{os.urandom(8).hex()}.tmp")
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self._write(draft, existing)
            os.replace(draft, self.file)
        except BaseException:  # The error will say that nothing changed, so remove what we made.
            for remove in (draft.unlink, *(folder.rmdir for folder in new_folders)):
                with suppress(OSError):
                    remove()
            raise

    def _write(self, draft: Path, existing: os.stat_result | None) -> None:
        opener = partial(os.open, mode=0o600 if existing else 0o666)
        with open(draft, "xb", opener=opener) as stream:
            stream.write(self.after.encode())
            stream.flush()
            os.fsync(stream.fileno())
        if existing:
            if sys.platform != "win32":
                with suppress(PermissionError):  # We may not be allowed to change the owner.
                    os.chown(draft, existing.st_uid, existing.st_gid)
            shutil.copystat(self.file, draft)
            os.utime(draft)


def plan_write(root: Path, path: str, content: str) -> Change:
    file = locate(root, path)
    before = _load(file, path) if file.exists() else ""
    if not _NOT_TEXT.search(before):
        if before.startswith(_BOM):
            content = _BOM + content.removeprefix(_BOM)
        content = _lines.rewritten(before, content, _lines.usual_end(before))
    return Change(file, file.relative_to(root).as_posix(), before, content)


def plan_edit(root: Path, path: str, old: str, new: str, replace_all: bool = False) -> Change:
    file = locate(root, path)
    before = _load(file, path)
    _check_text(before, path)
    if not old:
        raise WorkspaceError("`old` is empty: give the text to replace, or use write")
    text, sought = _lines.with_lf(before), _lines.with_lf(old)
    first = text.find(sought)
    if first < 0:
        raise WorkspaceError(f"`old` is not in {path}: read the file, and copy the text exactly")
    if not replace_all and text.find(sought, first + 1) >= 0:
        raise WorkspaceError(
            f"`old` is in {path} more than once: add the text around it, or set replace_all"
        )
    if len(text) + text.count(sought) * (len(new) - len(old)) > CHANGED_FILE_BYTES:
        raise WorkspaceError(f"this would make {path} larger than {CHANGED_FILE_BYTES} bytes")
    after = _lines.replaced(before, old, new)
    if after == before:
        raise WorkspaceError("`new` is the same as `old`, so nothing would change")
    return Change(file, file.relative_to(root).as_posix(), before, after)


def _load(file: Path, path: str) -> str:
    _check_size(file, path, CHANGED_FILE_BYTES)
    return _decode(file.read_bytes())
