import json
import signal
import subprocess
import sys
from collections import Counter

import pytest

from rho_fsm import to_json
from rho_fsm.sessions import FileStore
from rho_fsm.testing import assert_valid
from tests.field.killed_job import KILLS, TURNS
from tests.runtime.rig import said
from tests.support.server import Call, Say, Server


def model(request):
    if sum(message["role"] == "assistant" for message in request.body["messages"]) < TURNS:
        return Say(["On ", "it."], calls=[Call("work")] * 3, gap=0.001)
    return "Done" if request.body["last_attempt"] else Say(["Still "] * 9999, gap=0.001)


@pytest.mark.slow
def test_a_job_killed_a_hundred_times_finishes_with_nothing_lost_or_repeated(tmp_path):
    with Server(default=model, record=False) as server:
        command = [sys.executable, "-m", "tests.field.killed_job", tmp_path, server.base_url()]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=240).stdout
    attempts = [json.loads(line) for line in output.splitlines()]
    assert [attempt["status"] for attempt in attempts] == [-signal.SIGKILL] * KILLS + [0]
    assert attempts[-1]["events"][-1]["reason"] == "done"
    assert server.rejected == []

    entries = FileStore(tmp_path / "chat.jsonl").load()
    stored = {entry.id: to_json(entry) for entry in entries}
    for attempt in attempts:
        assert_valid(attempt["events"], partial=True)
        for event in attempt["events"]:
            assert event["type"] != "message_end" or stored[event["entry"]["id"]] == event["entry"]

    ran, results = (tmp_path / "ran").read_text().split(), said(entries, "toolResult")
    assert len(ran) == len(set(ran)) >= results.count("worked") > 0
    assert (len(results), said(entries, "assistant")[-1]) == (3 * TURNS, "Done")
    assert all(text == "worked" or "outcome is unknown" in text for text in results)
    last = Counter(attempt["events"][-1]["type"] for attempt in attempts[:-1])
    assert last["tool_execution_start"] and last["message_start"]
    print(f"{len(ran)} calls ran, {results.count('worked')} kept results; killed after {last}")
    print(f"{str(attempts[-1]).count('turn_start')} turns were left after the last kill")
