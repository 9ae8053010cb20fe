"""Sessions that pi wrote."""

import errno
import json
import shutil

import pytest

from rho_fsm.core.log._log import context_of
from rho_fsm.errors import SessionError, SessionLockedError
from rho_fsm.formats import pi
from rho_fsm.sessions import FileStore
from tests.sessions.samples import HEADER, ROOT, TIME, is_private, jsonl, record, said, write

RECORDINGS = ROOT.parent / "shared" / "recordings" / "pi-sessions"

V1 = jsonl(
    {"type": "session", "id": HEADER["id"], "timestamp": TIME, "cwd": "/p", "modelId": "m"},
    {"type": "message", "timestamp": TIME, "message": {"role": "user", "content": "one"}},
    {"type": "message", "timestamp": TIME, "message": {"role": "hookMessage", "content": "two"}},
    {"type": "compaction", "timestamp": TIME, "summary": "s", "firstKeptEntryIndex": 2},
)
V2 = jsonl(HEADER | {"version": 2}, record(1), record(2, message={"role": "hookMessage"}))


def carry_on(store):
    return write(store, said(99, parent=store.load()[-1].id))


def test_version_1_becomes_a_chain_with_the_same_ids_each_time(path):
    path.write_bytes(V1)
    one, two, compaction = entries = FileStore(path).load()
    assert [entry.parent_id for entry in entries] == [None, one.id, two.id]
    assert compaction.first_kept_id == two.id
    assert FileStore(path).load() == entries
    assert [item.name for item in path.parent.iterdir()] == [path.name]
    assert path.read_bytes() == V1


@pytest.mark.parametrize(("version", "saved"), [(1, V1), (2, V2), (1, V1 + b'{"ty')])
def test_continuing_an_old_version_keeps_the_original(path, version, saved):
    path.write_bytes(saved)
    earlier = path.with_name(f"chat.jsonl.v{version}.bak")
    earlier.write_text("an earlier backup")
    reader = FileStore(path)
    before = reader.load()
    store = carry_on(FileStore(path))
    header, _, second, *_ = map(json.loads, path.read_bytes().splitlines())
    assert header == json.loads(saved.splitlines()[0]) | {"version": 3}
    assert second["message"]["role"] == "custom"
    assert reader.load() == store.load() == (*before, said(99, parent=before[-1].id))
    backup = path.with_name(f"{earlier.name}.2")
    assert (earlier.read_text(), backup.read_bytes()) == ("an earlier backup", saved)
    assert is_private(path) and is_private(backup)
    assert len(list(path.parent.iterdir())) == 3


@pytest.mark.parametrize("linked", [False, pytest.param(True, marks=pytest.mark.posix)])
def test_the_lock_and_a_link_hold_across_a_migration(path, linked):
    path.write_bytes(V2)
    link = path.with_name("link.jsonl")
    if linked:
        link.symlink_to(path)
    store = FileStore(link if linked else path)
    store.lock()
    store.append([said(3)])
    with pytest.raises(SessionLockedError):
        FileStore(path).lock()
    store.unlock()
    assert link.is_symlink() == linked
    assert len(write(FileStore(path), said(4)).load()) == 4


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(V1)
    monkeypatch.setattr(shutil, "copyfileobj", full)
    with pytest.raises(SessionError, match="No space left"):
        carry_on(FileStore(path))
    assert [item.read_bytes() for item in path.parent.iterdir()] == [V1]


def test_branches_and_what_we_do_not_know_are_kept(path):
    records = [record(1, mood="glad"), record(2), record(3, parentId="1", type="hologram")]
    path.write_bytes(jsonl(HEADER, *records))
    entries = carry_on(FileStore(path)).load()
    assert [pi.write_entry(entry) for entry in entries[:3]] == records
    assert path.read_bytes().startswith(jsonl(HEADER, *records))


@pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings are not beside the checkout")
@pytest.mark.parametrize("name", ["v1-linear", "v3-compacted"])
def test_a_recording_gives_what_pi_reports(path, name):
    expected = json.loads((RECORDINGS / f"{name}.expected.json").read_text())
    shutil.copyfile(RECORDINGS / f"{name}.jsonl", path)
    entries = FileStore(path).load()
    lines = [pi.write_entry(entry) for entry in context_of(entries)]
    roles = [
        line["message"]["role"] if line["type"] == "message" else "compactionSummary"
        for line in lines
        if line["type"] in ("message", "compaction")
    ]
    reply = [line["message"] for line in lines if "model" in line.get("message", ())][-1]
    assert (len(entries), roles) == (expected["entries"], expected["roles"])
    assert {"provider": reply["provider"], "modelId": reply["model"]} == expected["model"]
    carry_on(FileStore(path))
    assert FileStore(path).load()[:-1] == entries
