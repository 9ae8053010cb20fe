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

from rho_fsm import Agent, to_json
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


def test_a_stored_journal_replays_byte_for_byte():
    done = CliRunner().invoke(main, ["replay", str(STORED / "journal-1.jsonl")])
    assert done.stdout_bytes == (STORED / "journal-1.events.jsonl").read_bytes()
