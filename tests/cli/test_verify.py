import json

import pytest
from click.testing import CliRunner

from rho_fsm.cli import main
from rho_fsm.core.phases import _queues


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_standard_exploration_is_complete_wide_and_clean():
    done = CliRunner().invoke(main, ["verify", "--json"])
    report = json.loads(done.stdout)
    assert (done.exit_code, report["complete"], report["violations"]) == (0, True, [])
    assert report["states"] >= 10_000
    assert report["transitions_taken"] == report["transitions_declared"] == 19


def test_a_failure_prints_the_invariant_the_inputs_and_their_events(monkeypatch):
    take_unsent = _queues.take_unsent
    monkeypatch.setattr(_queues, "take_unsent", lambda draft: [*take_unsent(draft), "invented"])
    done = CliRunner().invoke(main, ["verify", "--processes", "1"])  # Others lack the fault.
    assert done.exit_code == 1
    for part in ("Bounds", "nothing-lost: expected", "Prompt(", "agent_start turn_start"):
        assert part in done.stdout
    report = json.loads(CliRunner().invoke(main, ["verify", "--json", "--processes", "1"]).stdout)
    assert (report["complete"], report["violations"][0]["invariant"]) == (False, "nothing-lost")
