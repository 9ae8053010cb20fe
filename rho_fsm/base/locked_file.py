"""A file locked for a single writer. The lock ends with the process, and does not block readers."""

import contextlib
import io
import os
import sys
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path

PRIVATE = 0o600


def open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, PRIVATE)


def sync_folder(folder: Path) -> None:
    """Flush a folder's directory entries to disk, where its file system and permissions allow."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _AppendedFile:
    """The platform-independent part of `LockedFile`. The file stays open until `close`."""

    path: Path
    _file: io.FileIO
    _created: bool  # A file that we created and that stays empty existed only to hold the lock.

    @property
    def closed(self) -> bool:
        return self._file.closed

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self.stat(), self.path.stat())
        except FileNotFoundError:
            return False

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def append(self, data: bytes, *, sync: bool) -> None:
        """Append all of `data`. On an error, undo any partial write and raise."""
        size, rest = self.stat().st_size, memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
            if sync:
                os.fsync(self._file.fileno())
        except BaseException:
            self.truncate(size)
            raise

    @contextlib.contextmanager
    def replacing(self, data: bytes) -> Iterator[None]:
        """Write `data` to a temporary file, which replaces this file if the block succeeds.

        The replacement is a single rename, and the lock is held throughout.
        """
        draft = self.path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "xb", opener=open_private) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield
            self._replace_with(draft)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(self.path.parent)

    def _replace_with(self, draft: Path) -> None:
        raise NotImplementedError

    def _open(self) -> None:
        self._created = not self.path.exists()
        self._file = io.FileIO(self.path, "a+", opener=open_private)

    def _is_unused(self) -> bool:
        return self._created and not self.stat().st_size and self.is_in_place()


if sys.platform == "win32":
    import filelock

    class LockedFile(_AppendedFile):
        """Opens or creates `path` and locks it, or raises `BlockingIOError`.

        The lock is on NAME.lock, because on Windows a lock on the file itself would shut out its
        readers, and an open file can be neither renamed nor removed.
        """

        def __init__(self, path: Path) -> None:
            self.path = path
            self._lock = filelock.FileLock(f"{path}.lock", blocking=False, thread_local=False)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise BlockingIOError from None
            try:
                self._open()
            except BaseException:
                self._lock.release()
                raise

        def make_private(self) -> None:
            """Windows has no modes: a file takes the permissions of its folder."""

        def close(self) -> None:
            with contextlib.suppress(OSError):
                unused = not self.closed and self._is_unused()
                self._file.close()
                if unused:
                    self.path.unlink()
            self._lock.release()

        def _replace_with(self, draft: Path) -> None:
            self._file.close()
            try:
                os.replace(draft, self.path)
            finally:
                self._open()

else:
    import fcntl

    _open_files: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()

    def _close_inherited() -> None:
        # A forked child shares its parent's locks, and would keep them past the parent's death.
        for file in list(_open_files):
            file.close()

    os.register_at_fork(after_in_child=_close_inherited)

    class LockedFile(_AppendedFile):
        """Opens or creates `path` and locks it with `flock`, or raises `BlockingIOError`."""

        def __init__(self, path: Path) -> None:
            self.path = path
            while True:
                self._open()
                _open_files.add(self._file)
                try:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if self.is_in_place():
                        return
                except BaseException:
                    self._file.close()
                    raise
                self._file.close()  # Its last writer replaced or removed it just before we locked.

        def make_private(self) -> None:
            # The file has another owner, or the file system has no permission modes.
            with contextlib.suppress(PermissionError):
                os.fchmod(self._file.fileno(), PRIVATE)

        def close(self) -> None:
            if self.closed:
                return
            with self._file, contextlib.suppress(OSError):
                try:
                    if self._is_unused():
                        self.path.unlink()
                finally:
                    # Closing alone would not release the lock while a child is between fork and
                    # exec.
                    fcntl.flock(self._file, fcntl.LOCK_UN)

        def _replace_with(self, draft: Path) -> None:
            new = LockedFile(draft)  # Lock before renaming, so that no other writer can get in.
            try:
                os.replace(draft, self.path)
                self._file, new._file = new._file, self._file
            finally:
                new.close()
