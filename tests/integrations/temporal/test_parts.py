"""The parts that need no server."""

import json

import pytest

pytest.importorskip("temporalio")

from rho_fsm.integrations.temporal import _feed
from rho_fsm.integrations.temporal._feed import Feed
from rho_fsm.integrations.temporal._mailbox import Mailbox
from rho_fsm.integrations.temporal._relay import interval_at


def piece(serial, index, text, more=False, client="a"):
    return {"client": client, "serial": serial, "index": index, "text": text, "more": more}


def carried(data):
    return json.loads(json.dumps(data))


def test_a_command_sent_twice_or_across_continue_as_new_arrives_once_and_whole():
    old = Mailbox([])
    assert [old.receive(piece(1, 0, "one")) for _ in range(2)] == ["one", None]
    assert old.receive(piece(2, 0, "tw", more=True)) is None
    new = Mailbox(carried(old.carry()))
    assert new.receive(piece(2, 0, "tw", more=True)) is None
    assert new.receive(piece(1, 0, "other", client="b")) == "other"
    assert [new.receive(piece(2, 1, "o")) for _ in range(2)] == ["two", None]


@pytest.mark.parametrize("kept", [0, 2**30])
def test_every_old_record_is_found_in_memory_or_by_asking_earlier_runs(monkeypatch, kept):
    monkeypatch.setattr(_feed, "_closed", {})
    monkeypatch.setattr(_feed, "_CLOSED_BYTES", kept)
    feeds, feed = {}, Feed({})
    for run in map(str, range(250)):
        feed.add("large", "x" * 70_000)
        feed.add("run", run)
        feeds[run], feed = feed, Feed(carried(feed.close(run)))
    for position in (1, 251, 499):
        head, text = feed.read(position, 0)
        assert ("ask" in head) == (not kept and position < 499)
        while "ask" in head:
            head, text = feeds[head["ask"]].read(position, 0)
        assert json.loads(text.splitlines()[0]) == ["run", str(position // 2)]


@pytest.mark.parametrize("batch_bytes", [100, 128 * 1024])
def test_a_month_of_progress_from_one_activity_fits_a_history(batch_bytes):
    seconds, events, size = 0, 1_000, 2 * 2**20
    while seconds < 30 * 86_400:
        seconds += interval_at(events, size, 0.1)
        events, size = events + 4, size + batch_bytes + 500
    assert events / 4 < 10_000 and events < 51_200 and size < 50 * 2**20
