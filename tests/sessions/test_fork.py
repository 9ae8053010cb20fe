import json

import pytest

from rho_fsm.errors import SessionError
from rho_fsm.sessions import FileStore, MemoryStore, fork
from tests.sessions.samples import said, texts, write

TREE = (said(1), said(2), said(3, parent="1"), said(4))


@pytest.mark.parametrize(
    ("at", "expected"),
    [(None, "m1 m3 m4"), ("1", "m1"), ("2", "m1 m2"), ("3", "m1 m3")],
)
def test_a_fork_is_a_new_session_with_one_branch(path, at, expected):
    source, target = write(FileStore(path), *TREE), path.with_name("fork.jsonl")
    before = path.read_bytes()
    forked = fork(path, target, at=at)
    header = json.loads(target.read_bytes().splitlines()[0])
    assert texts(FileStore(target)) == expected.split()
    assert header["parentSession"] == str(path)
    assert header["id"] == forked.session_id != source.session_id
    assert path.read_bytes() == before


def test_a_fork_goes_into_memory_or_any_store():
    source, target = MemoryStore(TREE), MemoryStore()
    assert texts(fork(source, at="2")) == ["m1", "m2"]
    assert fork(source, target, at="1") is target
    assert texts(write(target, said(2, "new"))) == ["m1", "new"]


def test_a_fork_that_cannot_be_made_changes_nothing(path):
    write(FileStore(path), *TREE)
    before, new = path.read_bytes(), path.with_name("new.jsonl")
    with pytest.raises(SessionError, match="no entry with the id '9'"):
        fork(path, new, at="9")
    with pytest.raises(SessionError, match="already has entries"):
        fork(path, path)
    with pytest.raises(SessionError, match="missing or empty"):
        fork(new)
    assert [item.read_bytes() for item in path.parent.iterdir()] == [before]
