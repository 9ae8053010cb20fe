"""Histories that a release recorded must replay in every later one. Never record one anew: add to
them, with `python -m tests.integrations.temporal.recording HOST:PORT POSTGRES_URL NAME`.
"""

import asyncio
import gzip
import json
from pathlib import Path

import pytest

pytest.importorskip("temporalio")

from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from rho_fsm.integrations.temporal import SessionWorkflow, _wire

FOLDER = Path(__file__).with_name("histories")


def replay(name):
    async def each(histories):
        for events in histories:
            history = WorkflowHistory.from_json("recorded", events)
            await Replayer(workflows=[SessionWorkflow]).replay_workflow(history)

    asyncio.run(each(json.loads(gzip.decompress((FOLDER / name).read_bytes()))))


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.json.gz")))
def test_a_recorded_session_replays(name):
    replay(name)


def test_a_workflow_that_starts_other_activities_would_not_replay(monkeypatch):
    monkeypatch.setattr(_wire, "CHECK_CALL", _wire.RUN_TOOL)
    with pytest.raises(NondeterminismError):
        replay("0.1.0.json.gz")
