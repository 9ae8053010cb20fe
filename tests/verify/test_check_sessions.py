"""A session is read as the events that it stands for."""

import contextlib
import io
import itertools
import json

import pytest

from rho_fsm import to_json
from rho_fsm.core import branch
from rho_fsm.entries import MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.events import MessageEnd
from rho_fsm.recordings.reader import read_trace
from rho_fsm.sessions import FileStore, MemoryStore
from rho_fsm.verify import check_trace
from tests.verify.traces import SCENARIOS, SESSION, as_file, encoded, record

HEADER = {"type": "session", "version": 3, "id": "s"}
USER = {"role": "user", "content": "Go"}
ANSWER = {"role": "assistant", "content": "Done."}


def asks(*ids):
    calls = [{"type": "toolCall", "id": each, "name": "read", "arguments": {}} for each in ids]
    return {"role": "assistant", "content": calls, "stopReason": "toolUse"}


def result(call_id):
    return {"role": "toolResult", "toolCallId": call_id, "content": "ok"}


def session(*messages):
    return [HEADER] + [
        {"type": "message", "id": str(n), "parentId": str(n - 1) if n else None, "message": each}
        for n, each in enumerate(messages)
    ]


def faults(*messages):
    return [(v.line, v.invariant) for v in check_trace(as_file(session(*messages))).violations]


def messages_of(source):
    ends = [record.event for record in read_trace(source) if isinstance(record.event, MessageEnd)]
    return [end.entry.message for end in ends if isinstance(end.entry, MessageEntry)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_whatever_an_agent_stores_passes_wherever_a_crash_cuts_it_off(name):
    stores = []
    record(SCENARIOS[name], new_store=lambda: stores.append(MemoryStore()) or stores[-1])
    assert stores
    for store in stores:
        assert check_trace(store).ok
        lines = [HEADER, *map(to_json, store.load())]
        assert all(check_trace(as_file(lines[:end])).ok for end in range(2, len(lines)))


def test_a_missing_stray_doubled_or_misplaced_result_is_one_violation():
    assert not faults(USER, asks("a", "b"), result("a"), result("b"), ANSWER)
    assert faults(USER, asks("a", "b"), result("a"), ANSWER) == [(4, "tool-brackets")]
    assert faults(USER, asks("a"), USER, ANSWER) == [(4, "tool-brackets")]
    assert faults(USER, asks("a", "a"), result("a")) == [(3, "tool-brackets")]
    wrong = "results-in-call-order"
    assert faults(USER, asks("a", "b"), result("b"), result("a"), ANSWER) == [(4, wrong)]
    assert faults(USER, asks("a"), result("a"), result("a"), ANSWER) == [(5, wrong)]
    assert faults(USER, ANSWER, result("z"), USER, ANSWER) == [(4, wrong)]


def test_the_messages_are_those_that_a_store_finds_on_the_last_branch(tmp_path):
    forked = session(USER, ANSWER, USER | {"content": "Left"}, USER | {"content": "Right"})
    forked[-1]["parentId"] = "1"
    old = [{"type": "session", "id": "s"}]
    old += [{"type": "message", "timestamp": "2026-01-01", "message": m} for m in (USER, ANSWER)]
    old.append({"type": "model_change", "timestamp": "2026-01-01", "modelId": "m"})
    for content in (encoded(forked), encoded(old), SESSION.read_bytes()):
        (path := tmp_path / "chat.jsonl").write_bytes(content)
        stored = [e.message for e in branch(FileStore(path).load()) if e.type == "message"]
        assert messages_of(path) == messages_of(FileStore(path)) == stored


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [lines[0] | {"version": 4}, *lines[1:]], "line 1: .*version is 4"),
        (lambda lines: lines + lines, "line 4: a second session"),
        (lambda lines: [*lines, lines[1]], "line 4: the id '0' belongs to an earlier"),
        (lambda lines: [lines[0], lines[2]], "line 2: the parentId '0' names no earlier"),
        (lambda lines: [*lines[:2], lines[2] | {"message": 3}], "line 3: 'message' should be"),
        (lambda lines: [*lines[:2], {"type": "message", "message": USER}], "line 3: 'id' is"),
        (lambda lines: lines[:1], "the session is empty"),
    ],
)
def test_a_damaged_session_is_refused_with_its_line(change, message):
    with pytest.raises(FormatError, match=message):
        check_trace(as_file(change(session(USER, ANSWER))))


def test_a_torn_last_line_is_left_out_as_a_store_leaves_it_out():
    assert len(messages_of(io.BytesIO(encoded(session(USER, ANSWER))[:-9]))) == 1


def test_a_field_of_the_wrong_type_is_never_a_crash():
    lines = [json.loads(line) for line in SESSION.read_text().splitlines()]
    for index, line in enumerate(lines):
        for key, wrong in itertools.product(line, (None, "x", [1], {"toolCallId": []})):
            with contextlib.suppress(FormatError):
                check_trace(as_file([*lines[:index], line | {key: wrong}, *lines[index + 1 :]]))
