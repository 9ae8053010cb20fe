"""FileStore's lock, and what a failed or killed write leaves."""

import errno
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from rho_fsm.entries import CustomEntry
from rho_fsm.errors import SessionError, SessionLockedError
from rho_fsm.sessions import FileStore
from tests.sessions.samples import is_private, jsonl, process, record, said, texts, write


def test_the_first_write_makes_a_private_file_with_a_header(tmp_path):
    store = write(FileStore(tmp_path / "a" / "b" / "chat.jsonl"), said(1))
    header = json.loads(store.path.read_bytes().split(b"\n")[0])
    assert header.pop("timestamp").endswith("Z")
    assert header == {"type": "session", "version": 3, "id": store.session_id, "cwd": os.getcwd()}
    assert is_private(store.path)


def test_a_lock_alone_leaves_no_file(path):
    write(FileStore(path))
    assert list(path.parent.iterdir()) == []


def test_a_relative_path_stays_put_when_the_folder_changes(tmp_path, path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = FileStore(path.name)
    monkeypatch.chdir(tmp_path.parent)
    write(store, said(1))
    assert texts(FileStore(path)) == ["m1"]


def test_a_disk_that_fills_halfway_stores_nothing_and_recovers(path, monkeypatch):
    store = write(FileStore(path), said(1))
    before, real_write = path.read_bytes(), os.write

    def fill_up(descriptor, data):
        if path.stat().st_size > len(before):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_write(descriptor, data[:-20])

    store.lock()
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fill_up)
        with pytest.raises(SessionError, match="No space left"):
            store.append([said(2), said(3)])
    assert path.read_bytes() == before
    store.append([said(2, "again")])
    store.unlock()
    assert texts(FileStore(path)) == texts(store) == ["m1", "again"]


@pytest.mark.parametrize(
    "kind", ["rho.tool_start", "rho.approval_request", "rho.approval", "rho.queued"]
)
def test_what_must_not_be_lost_is_synced_with_its_folder_and_nothing_else_is(
    kind, path, monkeypatch
):
    synced = []

    def note(descriptor):
        status = os.fstat(descriptor)
        synced.append("folder" if stat.S_ISDIR(status.st_mode) else status.st_size)

    monkeypatch.setattr(os, "fsync", note)
    store = write(FileStore(path), said(1), CustomEntry("2", "1", 0, "rho.tool_result"))
    assert synced == []
    write(store, CustomEntry("3", "2", 0, kind), said(4))
    folders = [] if os.name == "nt" else ["folder"]  # Windows cannot open a folder to sync it.
    assert synced == [*folders, path.stat().st_size]


@pytest.mark.parametrize(
    "meddle",  # Windows lets nobody remove an open file.
    ["append", *[pytest.param(each, marks=pytest.mark.posix) for each in ("delete", "replace")]],
)
def test_a_change_by_a_program_without_the_lock_fails_the_append(path, meddle):
    store = write(FileStore(path), said(1))
    store.lock()
    saved = path.read_bytes()
    if meddle != "append":
        path.unlink()
    if meddle != "delete":
        path.write_bytes(saved + jsonl(record(2)) * (meddle == "append"))
    with pytest.raises(SessionError, match="does not take its lock"):
        store.append([said(9, parent="1")])
    store.unlock()


@pytest.mark.posix
def test_no_descriptor_stays_open(path):
    before = set(os.listdir("/dev/fd"))
    first, second = write(FileStore(path), said(1)), FileStore(path)
    first.lock()
    with pytest.raises(SessionLockedError, match=path.name):
        second.lock()
    first.unlock()
    second.load()
    assert set(os.listdir("/dev/fd")) <= before


def test_racing_writers_lose_nothing(path):
    def add_twenty(_):
        store, added = FileStore(path), 0
        while added < 20:
            try:
                store.lock()
            except SessionLockedError:
                continue
            store.append([said(len(store.load()) + 1)])
            store.unlock()
            added += 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_twenty, range(4)))
    assert texts(FileStore(path)) == [f"m{n}" for n in range(1, 81)]


@pytest.mark.posix
def test_a_writer_on_the_first_release_and_one_of_ours_exclude_each_other(path):
    import fcntl

    store = write(FileStore(path), said(1))
    with path.open("a+b") as old:
        store.lock()
        with pytest.raises(BlockingIOError):
            fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        store.unlock()
        fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(SessionLockedError):
            store.lock()


HOLDER = """
import os, subprocess, sys
from rho_fsm.sessions import FileStore
from tests.sessions.samples import said
store = FileStore(sys.argv[1])
store.lock()
store.append([said(1)])
if not hasattr(os, "fork"):
    subprocess.Popen([sys.executable, "-c", "print('ready', flush=True); open(0).read()"])
elif not os.fork():
    print("ready")
sys.stdin.read()
"""


def test_a_killed_writer_frees_the_lock_though_its_child_lives(path):
    with process(HOLDER, path) as holder:
        assert texts(FileStore(path)) == ["m1"]
        with pytest.raises(SessionLockedError):
            FileStore(path).lock()
        holder.kill()
        holder.wait()
        assert texts(write(FileStore(path), said(2))) == ["m1", "m2"]


WRITER = """
import sys
from rho_fsm.sessions import FileStore
from tests.sessions.samples import said
store = FileStore(sys.argv[1])
store.lock()
print("ready")
while True:
    count = len(store.load())
    store.append([said(count + n, "x" * 300_000) for n in (1, 2, 3)])
    print(count + 3)
"""


@pytest.mark.slow
def test_a_killed_writer_leaves_all_that_it_had_stored(path):
    for _ in range(3 if os.name == "nt" else 20):  # Processes start slowly there.
        with process(WRITER, path) as writer:
            stored, size = int(writer.stdout.readline()), path.stat().st_size
            while path.stat().st_size == size:  # Aim for the middle of a write.
                pass
        count = len(FileStore(path).load())
        assert count >= stored
        write(FileStore(path), said(count + 1))
        assert len(FileStore(path).load()) == count + 1
        path.unlink()
