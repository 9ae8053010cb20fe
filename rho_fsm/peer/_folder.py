"""The folder of `--sessions`. Each session has a log, NAME.jsonl, and a profile, NAME.json."""

import codecs
import os
import re
import sys
from pathlib import Path

import msgspec

from rho_fsm.base.locked_file import LockedFile, open_private, sync_folder
from rho_fsm.errors import ConfigError, SessionError, SessionLockedError
from rho_fsm.peer._frames import ROOT

_PREFIX = "agent:"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)


class Profile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A session's stored settings. There is deliberately no field for an API key."""

    order: int = 0
    model: str | None = None  # None means the server's model. The same goes for `tools`.
    effort: str | None = None
    role: str | None = None
    tools: list[str] | None = None
    read_only: bool = False
    plan_mode: bool = False
    base_url: str | None = None
    had_secret: bool = False


def address_of(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            "a worker's name has 1 to 64 ASCII letters, digits, _ or -, and starts with a "
            "letter or digit"
        )
    if sys.platform == "win32" and _WINDOWS_DEVICE.fullmatch(name):
        raise ConfigError(f"a worker cannot be named {name}, which Windows keeps for a device")
    return _PREFIX + name


class Folder:
    """The sessions folder. It is locked against other servers from construction until `close`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._workers = self._path / "workers"
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._workers.mkdir(mode=0o700, exist_ok=True)
            sync_folder(self._path.parent)
            sync_folder(self._path)
            self._lock = LockedFile(self._path / "server.lock")
        except BlockingIOError:
            raise SessionLockedError(
                f"another server keeps its sessions in {self._path}: stop it, or use another folder"
            ) from None
        except OSError as error:
            why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise SessionError(f"cannot keep sessions in {self._path}: {why}") from None

    def close(self) -> None:
        self._lock.close()

    def log_of(self, address: str) -> Path:
        folder = self._path if address == ROOT else self._workers
        return folder / f"{address.removeprefix(_PREFIX)}.jsonl"

    def profiles(self) -> dict[str, Profile]:
        """Return the profiles by address, oldest first."""
        names = sorted(path.stem for path in self._workers.glob("*.json"))
        addresses = [ROOT, *map(address_of, filter(_NAME.fullmatch, names))]
        found = [(address, self._read(address)) for address in addresses]
        return dict(sorted(found, key=lambda item: item[1].order))

    def save(self, address: str, profile: Profile) -> None:
        path = self.log_of(address).with_suffix(".json")
        draft = path.with_suffix(".tmp")
        try:
            with open(draft, "wb", opener=open_private) as file:
                file.write(msgspec.json.encode(profile) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync_folder(path.parent)
        except OSError as error:
            raise SessionError(f"cannot write {path}: {error.strerror}") from None

    def _read(self, address: str) -> Profile:
        path = self.log_of(address).with_suffix(".json")
        try:
            data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
            return msgspec.json.decode(data, type=Profile)
        except FileNotFoundError:
            return Profile()
        except (OSError, ValueError, RecursionError) as error:
            raise SessionError(f"cannot read the session's profile {path}: {error}") from None
