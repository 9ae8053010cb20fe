"""What FileStore makes of the bytes that it finds."""

import codecs
import os
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rho_fsm import limits
from rho_fsm.entries import CustomEntry
from rho_fsm.errors import SessionError
from rho_fsm.formats import pi
from rho_fsm.sessions import FileStore, _lines
from tests.sessions.samples import HEADER, SESSION_ID, is_private, jsonl, record, said, texts, write

CLEAN = jsonl(HEADER, record(1), record(2))


def test_reading_a_new_session_creates_nothing(tmp_path):
    store = FileStore(tmp_path / "a" / "b.jsonl")
    assert store.load() == ()
    assert store.session_id == store.session_id
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \t\n\n"),
        CLEAN.rstrip(),
        CLEAN.rstrip() + b"\r",
        CLEAN + b"  ",
    ],
    ids=["clean", "bom", "crlf", "blank-lines", "no-newline", "half-a-crlf", "spaces-last"],
)
def test_a_file_as_people_save_it_opens_and_continues(path, saved):
    path.write_bytes(saved)
    store = FileStore(path)
    assert (store.session_id, texts(store), store.torn_tail) == (SESSION_ID, ["m1", "m2"], None)
    assert path.read_bytes() == saved
    write(store, said(3))
    write(store, said(4))
    assert path.read_bytes().startswith(saved)
    assert texts(FileStore(path)) == texts(store) == ["m1", "m2", "m3", "m4"]


@pytest.mark.parametrize("saved", [b"", b"\n", b" ", codecs.BOM_UTF8])
def test_an_empty_file_is_a_new_session(path, saved):
    path.write_bytes(saved)
    store = write(FileStore(path), said(1))
    assert texts(FileStore(path)) == ["m1"]
    assert FileStore(path).session_id == store.session_id
    assert is_private(path)


def test_unicode_separators_and_nul_are_text(path):
    text = "a\u2028b\u2029c\x85d\0e"
    path.write_bytes(jsonl(HEADER, record(1, text)))
    assert texts(FileStore(path)) == [text]


def test_lone_surrogates_are_mended_both_ways(path):
    path.write_bytes(jsonl(HEADER, record(1, "caf\udce9 \ud83d\ude00 \\ud83d")))
    store = write(FileStore(path), said(2, "\ud83d"))
    assert texts(FileStore(path)) == texts(store) == ["caf\ufffd \U0001f600 \\ud83d", "\ufffd"]


def test_a_write_cut_at_any_byte_loses_only_the_torn_record(path, caplog):
    whole = jsonl(HEADER, record(1, "é😀"), record(2))
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        caplog.clear()
        store = FileStore(path)
        kept = texts(store)
        assert kept == ["é😀", "m2"][: sum(end <= size for end in ends[1:])]
        torn = None if size in ends else whole[:size].rpartition(b"\n")[2] or None
        assert (store.torn_tail, path.read_bytes()) == (torn, whole[:size])
        write(store, said(len(kept) + 1, "x"), said(len(kept) + 2, "y"))
        assert [item.name for item in caplog.records] == ["rho_fsm"] * bool(torn)
        again = FileStore(path)
        assert (texts(again), again.torn_tail) == ([*kept, "x", "y"], None)


def test_the_zeros_that_a_power_cut_leaves_are_a_torn_tail(path):
    path.write_bytes(CLEAN + b'{"type":"mes' + bytes(4096))
    write(FileStore(path), said(3))
    assert texts(FileStore(path)) == ["m1", "m2", "m3"]


def nested(depth):
    return b'{"type":"x","id":"2","v":' + b"[" * depth + b"]" * depth + b"}\n"


START = jsonl(HEADER, record(1))
REFUSED = {
    "text": (b"shopping list", "not a session file.*new path"),
    "other-json": (b'{"a": 1}\n', "not a session file.*not a header"),
    "no-header": (jsonl(record(1)), "not a session file.*not a header"),
    "utf-16": (CLEAN.decode().encode("utf-16"), "not a session file.*UTF-8"),
    "cr-alone": (CLEAN.replace(b"\n", b"\r"), "no line feed"),
    "newer": (jsonl(HEADER | {"version": 4}), "version 4.*Upgrade"),
    "odd-version": (jsonl(HEADER | {"version": "3"}), "version"),
    "cut-line": (START + b'{"type":\n' + jsonl(record(2)), "line 3: it is not JSON"),
    "bad-last-line": (START + b"\n{oops}\n", "line 4: it is not JSON"),
    "joined-lines": (START + jsonl(record(2), record(3)).replace(b"\n", b""), "line 3"),
    "bad-field": (START + jsonl(record(2, message=7)), "line 3: 'message'"),
    "same-id": (START + jsonl(record(1)), "line 3: the id '1'"),
    "lost-parent": (START + jsonl(record(3)), "line 3: the parentId '2'"),
    "own-parent": (START + jsonl(record(2, parentId="2")), "line 3: the parentId"),
    "cycle": (jsonl(HEADER, record(1, parentId="2"), record(2)), "line 2: the parentId"),
    "two-sessions": (START + START, "line 3: it is a second session header"),
    "deep": (START + nested(300), "line 3: JSON is nested"),
    "very-deep": (START + nested(100_000), "line 3: JSON is nested"),
    "huge-number": (START + b'{"n":' + b"9" * 10_000 + b"}\n", "line 3: .*number"),
    "nan": (START + jsonl(record(2, extra=float("nan"))), "line 3: .*number"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_named_with_its_fault_and_left_alone(path, case):
    saved, message = REFUSED[case]
    path.write_bytes(saved)
    store = FileStore(path)
    for call in (store.load, store.lock, store.load):
        with pytest.raises(SessionError, match=message) as caught:
            call()
        assert str(path) in str(caught.value)
    assert path.read_bytes() == saved


@pytest.mark.posix
def test_what_is_not_a_file_is_refused(tmp_path, path):
    os.mkfifo(path)
    for place, cause in [(tmp_path, "a folder"), (path, "not a regular"), (path / "x", "Not a")]:
        with pytest.raises(SessionError, match=cause):
            FileStore(place).load()


def test_an_overlong_line_is_refused_unread_and_unwritten(path, monkeypatch):
    monkeypatch.setattr(limits, "SESSION_LINE_BYTES", 1000)
    with pytest.raises(SessionError, match="longer than 1,000 bytes"):
        write(FileStore(path), said(1), said(2, "x" * 1000))
    assert not path.exists()
    path.write_bytes(START)
    os.truncate(path, 50_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(SessionError, match="line 3: a line is longer"):
            FileStore(path).load()
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_only_what_can_be_read_back_is_written(path):
    def note(depth, value):
        for _ in range(depth):
            value = [value]
        return CustomEntry("1", None, 0, "note", value)

    for entry in (note(300, 1), note(5000, 1), note(0, object())):
        with pytest.raises(SessionError, match=r"nested|no JSON form"):
            write(FileStore(path), entry)
    write(FileStore(path), note(limits.JSON_DEPTH, 1))
    assert FileStore(path).load() == (note(limits.JSON_DEPTH, 1),)


def test_only_new_lines_are_decoded(path, monkeypatch):
    path.write_bytes(CLEAN)
    reader = FileStore(path)
    assert reader.load() is reader.load()
    write(FileStore(path), said(3))
    decoded, decode = [], _lines.decode
    monkeypatch.setattr(_lines, "decode", lambda line: decoded.append(line) or decode(line))
    assert texts(reader) == ["m1", "m2", "m3"]
    assert len(decoded) == 1


def test_a_reader_follows_a_write_byte_by_byte(path):
    reader = FileStore(path)
    with path.open("wb", buffering=0) as file:
        for byte in CLEAN:
            file.write(bytes([byte]))
            assert reader.load() == FileStore(path).load()
    assert (texts(reader), reader.torn_tail) == (["m1", "m2"], None)


def test_a_rewritten_replaced_or_deleted_file_is_noticed(path):
    path.write_bytes(CLEAN)
    store = FileStore(path)
    store.load()
    path.write_bytes(jsonl(HEADER, record(1), record(2, "no"), record(3)))
    assert texts(store) == ["m1", "no", "m3"]
    path.with_name("new").write_bytes(path.read_bytes().replace(b"m1", b"m0"))
    path.with_name("new").replace(path)
    assert texts(store) == ["m0", "no", "m3"]
    path.write_bytes(START)
    assert texts(store) == ["m1"]
    path.unlink()
    assert texts(store) == []


KINDS = ["message", "compaction", "custom", "custom_message", "model_change", "text", "toolCall"]
KEYS = "type role content message usage cost input text id name arguments summary timestamp"
words = st.sampled_from([*KINDS, "user", "assistant", "toolResult", "1", "\ud800"])
objects = st.deferred(lambda: st.dictionaries(st.sampled_from(KEYS.split()), values, max_size=4))
values = st.deferred(
    lambda: words | st.none() | st.integers() | st.floats() | st.lists(values, max_size=2) | objects
)
odd_records = st.builds(lambda fields: START + jsonl(record(2) | fields), objects)
odd_messages = st.builds(
    lambda fields: START + jsonl(record(2, message={"role": "assistant"} | fields)), objects
)
spliced = st.builds(
    lambda at, cut, new: CLEAN[:at] + new + CLEAN[at + cut :],
    st.integers(0, len(CLEAN)),
    st.integers(0, 20),
    st.binary(max_size=6),
)


@settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(saved=st.binary() | spliced | odd_records | odd_messages)
def test_any_bytes_give_entries_that_continue_or_our_error(path, saved):
    path.write_bytes(saved)
    store = FileStore(path)
    try:
        entries = store.load()
    except SessionError:
        return
    added = CustomEntry("added", None, 0, "note")
    write(store, added)
    expected = [pi.write_entry(entry) for entry in (*entries, added)]
    assert [pi.write_entry(entry) for entry in FileStore(path).load()] == expected
