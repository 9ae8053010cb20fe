import json

import pytest
from click.testing import CliRunner

from rho_fsm import Agent, ToolContext, ToolOutput, replay, to_json
from rho_fsm.cli import main
from rho_fsm.testing import ScriptedProvider, call
from tests.sessions.samples import is_private


def look(context: ToolContext) -> ToolOutput:
    context.update({"done": 0.5})
    return ToolOutput("seen", details={"ids": {1}})


def record(folder):
    script = ScriptedProvider([["two words", call("look")], "done"])
    files = {"session": folder / "session", "journal": folder / "journal"}
    agent, events = Agent("m", provider=script, tools=[look], **files), []
    agent.subscribe(lambda _, event: events.append(to_json(event)))
    agent.notify("note")
    agent.run_sync("hi")
    return events


def replayed(folder):
    return [to_json(event) for _, _, event in replay(folder / "journal")]


def test_a_journal_that_several_agents_added_to_replays_whole(tmp_path):
    assert record(tmp_path) + record(tmp_path) == replayed(tmp_path)
    assert is_private(tmp_path / "journal")


def test_a_line_torn_by_a_kill_costs_only_that_step(tmp_path):
    first, journal = record(tmp_path), tmp_path / "journal"
    journal.write_bytes(journal.read_bytes()[:-20])
    assert replayed(tmp_path) == first[:-3]
    assert first[:-3] + record(tmp_path) == replayed(tmp_path)


@pytest.mark.parametrize("continued", [False, True])
def test_a_torn_line_is_reported_with_its_number(tmp_path, continued):
    record(tmp_path)
    journal = tmp_path / "journal"
    journal.write_bytes(journal.read_bytes()[:-20])
    number = len(journal.read_bytes().splitlines())
    if continued:
        record(tmp_path)
    done = CliRunner().invoke(main, ["replay", str(journal)])
    assert (done.exit_code, done.stderr.count(f"line {number}: it is not JSON")) == (0, 1)


@pytest.mark.parametrize(
    ("line", "text", "complaint"),
    [
        (0, "hello", "not a journal: it is not JSON"),
        (0, json.dumps({"journal": "1"}), "should be a number"),
        (0, json.dumps({"journal": 2}), "newer rho-fsm"),
        (0, json.dumps({"journal": 1, "state": {}}), "line 1"),
        (2, "{", "line 3: it is not JSON"),
        (2, json.dumps({"input": {"type": "Nope"}}), "line 3"),
        (3, json.dumps({"input": {"type": "CallChecked", "effect": 1}}), "line 4"),
    ],
)
def test_damage_is_refused_with_its_line(tmp_path, line, text, complaint):
    record(tmp_path)
    lines = (tmp_path / "journal").read_text().splitlines()
    lines[line] = text
    (tmp_path / "journal").write_text("\n".join(lines))
    done = CliRunner().invoke(main, ["replay", str(tmp_path / "journal")])
    assert (done.exit_code, complaint in done.stderr) == (2, True)
