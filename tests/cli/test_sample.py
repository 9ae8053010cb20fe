import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rho_fsm.cli import main
from rho_fsm.testing import ScriptedProvider
from tests.testing.shop import SHIP, Shop


def make():
    return Shop().factory(more_tools=[SHIP])(ScriptedProvider())


def sample(*arguments):
    result = CliRunner().invoke(main, ["sample", *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("options", [[], ["--agent", f"{__name__}:make"]])
def test_check_accepts_the_streams(tmp_path, options):
    text = sample("--count", "40", *options)
    assert len({line["session_id"] for line in lines_of(text)}) == 40
    (tmp_path / "streams").write_text(text)
    assert CliRunner().invoke(main, ["check", str(tmp_path / "streams")]).exit_code == 0


def test_the_streams_call_the_agents_tools():
    lines = lines_of(sample("--count", "20", "--agent", f"{__name__}:make"))
    starts = [line for line in lines if line["type"] == "tool_execution_start"]
    assert {line["name"] for line in starts} == {"lookup", "refund", "close", "ship"}
    assert all("order_id" in line["arguments"] for line in starts)


def test_the_same_seed_gives_the_same_bytes_in_a_process_without_hypothesis():
    code = "import sys; sys.modules['hypothesis'] = None; from rho_fsm.cli import main; main()"
    command = [sys.executable, "-c", code, "sample", "--count", "10", "--seed", "7"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed == sample("--count", "10", "--seed", "7")
    assert printed != sample("--count", "10", "--seed", "-7")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["--count", "0"], "--count"), (["--seed", "x"], "--seed"), (["--agent", "x"], "MODULE:NAME")],
)
def test_a_wrong_option_is_named(arguments, complaint):
    result = CliRunner().invoke(main, ["sample", *arguments])
    assert result.exit_code == 2 and complaint in result.output


def test_ag_ui_streams_have_a_thread_each_and_every_run_ends():
    pytest.importorskip("rho_fsm.web", exc_type=ImportError)
    lines = lines_of(sample("--count", "20", "--format", "ag-ui"))
    starts = [line for line in lines if line["type"] == "RUN_STARTED"]
    assert len({line["threadId"] for line in starts}) == 20
    assert len(starts) == sum(line["type"] in ("RUN_FINISHED", "RUN_ERROR") for line in lines)


def test_what_the_users_module_prints_stays_out_of_the_streams(tmp_path, monkeypatch):
    (tmp_path / "talkative.py").write_text(f"print('Loading')\nfrom {__name__} import make\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert lines_of(sample("--count", "2", "--agent", "talkative:make"))
