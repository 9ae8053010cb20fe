"""A session in a JSONL file, in pi's format."""

import contextlib
import itertools
import logging
import os
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from rho_fsm.base import recent
from rho_fsm.base.locked_file import LockedFile, open_private, sync_folder
from rho_fsm.entries import CustomEntry, Entry
from rho_fsm.errors import FormatError, SessionError, SessionLockedError
from rho_fsm.formats.pi import Json
from rho_fsm.formats.records import Asked, ChildStart, Decided, Queued, ToolStart
from rho_fsm.sessions import _lines
from rho_fsm.sessions._contents import Contents

_logger = logging.getLogger("rho_fsm")

# Losing the record of a tool's start could make the tool run twice. Losing the others would drop a
# decision on a call, or a queued message, after a person was told that it was accepted.
# A request that was lost would hand an external call out a second time.
_SYNCED_RECORDS = {each.kind for each in (ToolStart, ChildStart, Asked, Decided, Queued)}


class FileStore:
    """The session at `path`. The file is created by the first write; reading changes nothing.

    `torn_tail` holds the incomplete last record that was found and left out, if there was one.

    It is a reader, with nothing open, until `lock` makes it the writer, and again after `unlock`.
    """

    remote = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.torn_tail: bytes | None = None
        self._new_header = _lines.new_header()
        self._contents = Contents(self.path)
        # The file's status when `_contents` was last updated.
        self._seen: os.stat_result | None = None
        self._writer: LockedFile | None = None
        self._unsynced_folders = {self.path.parent}
        self._mutex = threading.RLock()

    def __repr__(self) -> str:
        return f"FileStore({str(self.path)!r})"

    @property
    def session_id(self) -> str:
        return str(self._header()["id"])

    def load(self) -> Sequence[Entry]:
        with self._operation("read"):
            self._refresh()
            return self._contents.log.entries

    def lock(self) -> None:
        with self._operation("write"):
            # Read first, so that a file that is not a session is never opened for writing.
            self._refresh()
            path = self.path.resolve()
            if self._seen is None:
                missing = [name for name in (path, *path.parents) if not name.exists()]
                self._unsynced_folders.update(name.parent for name in missing)
                path.parent.mkdir(parents=True, exist_ok=True)
            try:
                writer = LockedFile(path)
            except BlockingIOError:
                raise SessionLockedError(
                    f"{self.path} has another writer. Wait for its run to end, or fork the session."
                ) from None
            try:
                self._refresh()
            except BaseException:
                writer.close()
                raise
            self._writer = writer

    def append(self, entries: Sequence[Entry]) -> None:
        with self._operation("write"):
            writer = self._sole_writer()
            lines, stored = _lines.encode_entries(entries)
            self._contents.log.check(stored)
            if not lines:
                return
            if self._contents.version < _lines.VERSION:
                self._migrate(writer)
            self._write(writer, lines, stored)

    def unlock(self) -> None:
        with self._mutex:
            writer, self._writer = self._writer, None
            if writer:
                writer.close()

    @contextlib.contextmanager
    def _operation(self, verb: str) -> Iterator[None]:
        with self._mutex:
            try:
                yield
            except OSError as error:
                cause = error.strerror or error
                raise SessionError(f"cannot {verb} the session {self.path}: {cause}") from error
            except ValueError as error:  # A FormatError, or a path that no file can have.
                raise SessionError(f"cannot {verb} the session {self.path}: {error}") from None

    def _header(self) -> Json:
        with self._operation("read"):
            if self._seen is None:
                self._refresh()
            return self._contents.header or self._new_header

    def _refresh(self) -> None:
        try:
            now = self.path.stat()
            if not stat.S_ISREG(now.st_mode):
                kind = "a folder" if stat.S_ISDIR(now.st_mode) else "not a regular file"
                raise FormatError(f"it is {kind}. Give a file's path, such as chat.jsonl.")
            if self._seen is None or _stamp(now) != _stamp(self._seen):
                self._read()
        except FileNotFoundError:
            self._contents, self._seen, self.torn_tail = Contents(self.path), None, None

    def _read(self) -> None:
        is_first, self._seen = self._seen is None, None
        if is_first and (earlier := recent.recall(self.path)):
            self._contents = earlier.copy()
        # Small reads would let go of the interpreter's lock so often that an event loop starves.
        with self.path.open("rb", buffering=2**20) as file:
            now = os.fstat(file.fileno())
            if not self._contents.starts(file):
                self._contents = Contents(self.path)
            self._contents.read_on(file)
        self._seen, contents = now, self._contents
        recent.keep(self.path, contents, contents.log.entries, contents.end)
        reported, self.torn_tail = self.torn_tail, self._contents.torn or None
        if self.torn_tail and self.torn_tail != reported:
            _logger.warning(
                "%s ends in an incomplete record of %d bytes. It is left out, and the next write "
                "removes it.",
                self.path,
                len(self.torn_tail),
            )

    def _sole_writer(self) -> LockedFile:
        writer = self._writer
        if writer is None or writer.closed:
            raise FormatError("call lock() before append()")
        if not (
            self._seen and writer.is_in_place() and writer.stat().st_size == self._seen.st_size
        ):
            raise FormatError(
                "a program that does not take its lock has changed, replaced or deleted it. "
                "Close that program and run again."
            )
        return writer

    def _write(self, writer: LockedFile, lines: list[bytes], entries: list[Entry]) -> None:
        contents = self._contents
        if contents.header is None:
            writer.make_private()
            lines = [_lines.encode(self._new_header), *lines]
        data = b"".join([b"\n", *lines] if contents.lacks_newline else lines)
        # An fsync costs more than the rest of a turn, so only records that must survive get one.
        sync = any(map(_needs_sync, entries))
        if sync:
            self._sync_folders()
        try:
            if contents.torn:
                writer.truncate(contents.end)
            writer.append(data, sync=sync)
        except OSError:
            self._refresh()
            raise
        contents.header = contents.header or self._new_header
        contents.wrote(lines, entries)
        now = writer.stat()
        # Any other size means that someone else wrote too, which the next load must read.
        self._seen = now if now.st_size == contents.end else None

    def _sync_folders(self) -> None:
        while self._unsynced_folders:
            sync_folder(self._unsynced_folders.pop())

    def _migrate(self, writer: LockedFile) -> None:
        """Rewrite the session as version 3, and keep a backup of the original beside it."""
        lines, _ = _lines.encode_entries(self._contents.log.entries)
        header = _lines.encode(header_of(self))
        with writer.replacing(b"".join([header, *lines])):
            _back_up(writer.path, self._contents.version)
        torn_tail = self.torn_tail
        self._refresh()
        self.torn_tail = torn_tail


def sync_file(store: FileStore) -> None:
    """Make all that the store has written outlast a power cut."""
    with store._operation("write"), store.path.open("r+b") as file:
        store._sync_folders()
        os.fsync(file.fileno())


def header_of(store: FileStore) -> Json:
    """The store's header, as version 3."""
    return _lines.current_header(store._header())


def with_header(path: str | os.PathLike[str], header: Json) -> FileStore:
    """A store whose file, if it is new, starts with `header`."""
    store = FileStore(path)
    store._new_header = header
    return store


def file_in_folder(path: str | os.PathLike[str], cwd: str | os.PathLike[str]) -> FileStore:
    """A store whose file, if it is new, records `cwd` as the folder that the session works in."""
    return with_header(path, _lines.new_header() | {"cwd": os.path.realpath(cwd)})


def folder_of(store: FileStore) -> str:
    """The folder that the session's header records."""
    return str(header_of(store).get("cwd") or ".")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _needs_sync(entry: Entry) -> bool:
    return isinstance(entry, CustomEntry) and entry.custom_type in _SYNCED_RECORDS


def _back_up(path: Path, version: int) -> None:
    for number in itertools.count(1):
        backup = Path(f"{path}.v{version}.bak" + (f".{number}" if number > 1 else ""))
        with contextlib.suppress(FileExistsError):
            descriptor = open_private(backup, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            break
    try:
        with open(descriptor, "wb") as copy, path.open("rb") as original:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(descriptor)
    except BaseException:
        backup.unlink()
        raise
    sync_folder(path.parent)
