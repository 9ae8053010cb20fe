"""What releases promise: typed names, and that what users stored still opens.

The files in stored/ were written by a release. Add to them; never write them again.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from rho_fsm import Agent, rules, to_json
from rho_fsm.cli import main
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, monitored, run_on_virtual_time

HERE = Path(__file__).parent
STORED = HERE / "stored"


@pytest.mark.slow
def test_the_typed_usage_file_passes_strict_mypy():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--strict", HERE / "typed_usage.py"]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_stored_session_opens_whole_and_resumes(tmp_path):
    path = shutil.copy(STORED / "session-3.jsonl", tmp_path)
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()[1:]]
    assert [to_json(entry) for entry in FileStore(path).load()] == lines

    def delete(path: str) -> str:
        return "deleted"

    agent = Agent("m", provider=(model := ScriptedProvider(["done"])), tools=[delete], session=path)
    with monitored(agent):
        run_on_virtual_time(agent.resume())
    assert [message.text for message in model.requests[0].messages[-2:]] == ["5", "deleted"]


@pytest.mark.parametrize("name", ["journal-1", "journal-revision-2"])
def test_a_stored_journal_replays_byte_for_byte(name):
    done = CliRunner().invoke(main, ["replay", str(STORED / f"{name}.jsonl")])
    assert done.stdout_bytes == (STORED / f"{name}.events.jsonl").read_bytes()


def test_a_session_with_the_records_of_revision_2_keeps_its_rules_and_its_waiting_call(tmp_path):
    path, paid = shutil.copy(STORED / "session-revision-2.jsonl", tmp_path), []

    def refund(order: int, cents: int = 10) -> None:
        paid.append(order)

    once = rules.at_most(1, "refund", same="order", otherwise="ask")
    spent = rules.at_most(100, "refund", of="cents", name="spent")
    model = ScriptedProvider(["Done."])
    agent = Agent("m", provider=model, tools=[refund], rules=[once, spent], session=path)
    assert agent.rule_states["spent"][0].states == ("15 used", "28 used")
    assert [each.arguments for each in agent.unresolved] == [{"order": 8, "cents": 13}]
    (waiting,) = agent.pending
    assert waiting.rules == (once.name,)
    with monitored(agent):
        run_on_virtual_time(agent.resume({waiting.id: True}))
    assert paid == [7]
