"""Histories that a release recorded must replay in every later one, and tell clients the same.

Beside each history is the feed that its release made of it: the events, entries and answers. Never
record either anew. Add to them, with
`python -m tests.integrations.temporal.recording HOST:PORT POSTGRES_URL NAME`.
"""

import asyncio
import gzip
import json
from pathlib import Path
from unittest import mock

import attrs
import pytest

pytest.importorskip("temporalio")

from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from rho_fsm.core._draft import Draft
from rho_fsm.integrations.temporal import SessionWorkflow, _wire
from rho_fsm.integrations.temporal._feed import Feed

FOLDER = Path(__file__).with_name("histories")
NAMES = sorted(path.name.removesuffix(".json.gz") for path in FOLDER.glob("*.json.gz"))


async def replay(name):
    """The records that the replay adds to the feed, each as a line of JSON."""
    with mock.patch.object(Feed, "add", autospec=True, side_effect=Feed.add) as add:
        for events in json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes())):
            history = WorkflowHistory.from_json("recorded", events)
            await Replayer(workflows=[SessionWorkflow]).replay_workflow(history)
    return [_wire.encode(call.args[1:]) for call in add.call_args_list]


def pinned(name):
    return gzip.decompress((FOLDER / f"{name}.feed.gz").read_bytes()).decode().splitlines()


@pytest.mark.parametrize("name", NAMES)
def test_a_recorded_session_replays_with_the_same_events(name):
    assert asyncio.run(replay(name)) == pinned(name)


def test_a_wrong_event_would_be_noticed(monkeypatch):
    def emit(draft, event):
        draft.events.append(attrs.evolve(event, reason="done") if is_end(event) else event)

    def is_end(event):
        return event.type == "agent_end"

    monkeypatch.setattr(Draft, "emit", emit)
    pairs = zip(asyncio.run(replay("0.1.0")), pinned("0.1.0"), strict=True)
    assert ["agent_end" in old for new, old in pairs if new != old] == [True, True]


def test_a_workflow_that_starts_other_activities_would_not_replay(monkeypatch):
    monkeypatch.setattr(_wire, "CHECK_CALL", _wire.RUN_TOOL)
    with pytest.raises(NondeterminismError):
        asyncio.run(replay("0.1.0"))
