"""The stress benchmark, at a small size."""

import pytest

from tests.benchmarks.ledger_stress import Size, stress
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.slow
SMALL = Size(sessions=90, processes=3, orders=5, customers=3)


def test_processes_that_are_killed_pass_no_limit_on_a_file(tmp_path):
    counts = stress(SMALL, tmp_path, str(tmp_path / "shop.ledger"), kills=3)
    assert counts["kills"] and counts["paid"] and counts["refused"]


@pytest.mark.posix
def test_nor_do_they_on_a_server_that_restarts(tmp_path):
    with running_postgres() as server:
        counts = stress(SMALL, tmp_path, server.url, server, kills=3, restarts=1)
    assert counts["kills"] and counts["restarts"] and counts["paid"] and counts["refused"]
