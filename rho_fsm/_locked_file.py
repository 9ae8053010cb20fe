"""A file that is open for its one writer."""

import contextlib
import io
import os
import sys
import weakref
from pathlib import Path

PRIVATE = 0o600

_open_files: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked child shares its parent's locks, and would keep them past the parent's death.
    for file in list(_open_files):
        file.close()


if sys.platform == "win32":

    def _flock(file: io.FileIO, *, take: bool) -> None:
        raise OSError("writing session files needs flock, which Windows lacks")

else:
    import fcntl

    os.register_at_fork(after_in_child=_close_inherited)

    def _flock(file: io.FileIO, *, take: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if take else fcntl.LOCK_UN)


def open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, PRIVATE)


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on disk, where its file system and permissions allow."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class LockedFile:
    """Opens or creates `path` and locks it, or raises `BlockingIOError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        while True:
            self._created = not path.exists()
            self._file = io.FileIO(path, "a+", opener=open_private)
            _open_files.add(self._file)
            try:
                _flock(self._file, take=True)
                if self.is_in_place():
                    return
            except BaseException:
                self._file.close()
                raise
            self._file.close()  # Its last writer replaced or removed it just before we locked.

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

    def make_private(self) -> None:
        with contextlib.suppress(PermissionError):  # Not ours, or a disk without modes.
            os.fchmod(self._file.fileno(), PRIVATE)

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def append(self, data: bytes, *, sync: bool) -> None:
        """Add all of `data` or, raising, none."""
        size, rest = self.stat().st_size, memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
            if sync:
                os.fsync(self._file.fileno())
        except BaseException:
            self.truncate(size)
            raise

    def move(self, path: Path) -> None:
        os.replace(self.path, path)
        self.path = path

    def close(self) -> None:
        if self.closed:
            return
        with self._file, contextlib.suppress(OSError):
            try:
                if self._created and not self.stat().st_size and self.is_in_place():
                    self.path.unlink()  # It was made only to carry the lock.
            finally:
                # Closing would not free it while a child is between fork and exec.
                _flock(self._file, take=False)
