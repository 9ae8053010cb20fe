"""Today's worker takes over the sessions that the first release's worker has left."""

import asyncio
import shutil
import subprocess

import pytest

pytest.importorskip("temporalio")

from rho_fsm.formats import records
from rho_fsm.testing import assert_valid
from tests.integrations.temporal import served
from tests.integrations.temporal.rig import doers, in_loop, of_type, record, until
from tests.support.temporal import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def release(tmp_path_factory):
    """A folder from which `python -m rho_fsm` is release 31c70fe."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", "31c70fe", "rho_fsm"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    shutil.copy(served.__file__, folder)
    return folder


def approval_records(site, agent):
    """Only revision 2 stores these."""
    kinds = [getattr(entry, "custom_type", None) for entry in site.stored(agent.session_id)]
    return [kind for kind in kinds if kind in (records.Asked.kind, records.Decided.kind)]


@in_loop
async def test_waiting_and_paused_sessions_are_finished_and_then_move_up(site, release):
    with site.processes(1, "served:make", cwd=release) as old:
        async with site.connect() as live, site.connect() as paused:
            events = record(live)
            running = asyncio.create_task(live.run("deploy", wait_for_approval=True))
            [pending] = (await paused.run("deploy")).pending
            await until(lambda: of_type(events, "tool_approval_request"))
            assert approval_records(site, live) == approval_records(site, paused) == []
            [worker] = old.values()
            worker.terminate()
            await asyncio.to_thread(worker.wait)

            with site.processes(1) as new:
                assert await paused.pending() == [pending]
                await live.approve(of_type(events, "tool_approval_request")[0].id)
                assert (await running).text == "It said: deployed"
                assert approval_records(site, live) == []  # A run keeps its revision.
                assert (await live.run("deploy")).reason == "paused"
                assert approval_records(site, live) == [records.Asked.kind]

                assert (await paused.resume({pending.id: True})).text == "It said: deployed"
                assert approval_records(site, paused) == [records.Decided.kind]
    assert_valid(events)
    assert doers(site, "deploy") == [*new, *new]
