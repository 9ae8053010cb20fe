"""What the workspace tools guarantee under an agent, with default settings."""

import os

import pytest

from rho_fsm import Agent, rules
from rho_fsm.messages import ToolCall, ToolOutput
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.tools import ToolContext, tool, workspace_tools
from tests.tools.calling import posix_only

READ, WRITE = call("read", path="a.txt"), call("write", path="./a.txt", content="model")
EDIT = call("edit", path="a.txt", old="one", new="two")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "root").mkdir()
    (file := tmp_path / "root" / "a.txt").write_text("one")
    return file


def agent_in(root, *script, unasked=False, **options):
    tools = workspace_tools(root)
    if unasked:
        tools = [tool(each, needs_approval=False) for each in tools]
    return Agent("m", provider=ScriptedProvider([*script, "Done."]), tools=tools, **options)


def results(agent):
    messages = [entry.message for entry in agent.entries if entry.type == "message"]
    return [message for message in messages if message.role == "toolResult"]


def approve(agent):
    return agent.resume_sync({each.id: True for each in agent.pending})


@pytest.mark.parametrize("change", [WRITE, EDIT])
def test_a_file_that_changed_during_a_pause_is_kept_until_it_is_read_again(file, tmp_path, change):
    session = tmp_path / "session.jsonl"
    agent_in(file.parent, READ, change, session=session).run_sync("Go.")
    file.write_text("one, and a person's work")

    agent = agent_in(file.parent, [READ, change], change, session=session)
    for _ in range(2):  # A read in the same batch comes too late for the model to have seen it.
        approve(agent)
        assert "has changed since" in results(agent)[-1].text
        assert file.read_text() == "one, and a person's work"
    approve(agent)
    assert file.read_text() in ("model", "two, and a person's work")


@pytest.mark.parametrize("before", [[], [READ]])
def test_a_file_that_was_created_during_a_pause_is_kept(file, before):
    file.unlink()
    agent = agent_in(file.parent, *before, WRITE)
    agent.run_sync("Go.")
    file.write_text("a person's")
    approve(agent)
    assert file.read_text() == "a person's"


def test_the_models_own_changes_do_not_make_it_read_again(file):
    file.write_bytes(b"\xef\xbb\xbfone\r\n")
    again = call("edit", path="a.txt", old="two", new="three")
    agent = agent_in(file.parent, READ, [EDIT, again], WRITE, unasked=True)
    agent.run_sync("Go.")
    assert [each.is_error for each in results(agent)] == [False] * 4


@posix_only
def test_rules_see_one_file_however_its_path_is_written(file):
    file.with_name("link").symlink_to("a.txt")
    paths = ["a.txt", "./a.txt", str(file), "link", "sub/../a.txt", "b.txt"]
    script = [call("write", path=path, content=path) for path in paths]
    once = rules.at_most(1, "write", same="path")
    agent = agent_in(file.parent, READ, *script, unasked=True, rules=[once])
    agent.run_sync("Go.")
    assert [each.is_error for each in results(agent)[1:]] == [False, True, True, True, True, False]


@posix_only
def test_a_command_that_works_and_then_fails_counts_as_a_call(file):
    pay = call("bash", command="echo paid >> ledger; exit 1")
    agent = agent_in(file.parent, pay, pay, unasked=True, rules=[rules.at_most(1, "bash")])
    agent.run_sync("Go.")
    assert file.with_name("ledger").read_text() == "paid\n"
    assert [each.name for each in agent.unresolved] == ["bash"]


def test_reading_a_secret_waits_for_approval(file):
    file.with_name(".env").write_text("KEY=hunter2")
    agent = agent_in(file.parent, READ, call("read", path=".env"))
    agent.run_sync("Go.")
    assert [each.arguments["path"] for each in agent.pending] == [".env"]
    approve(agent)
    assert "hunter2" in results(agent)[-1].text


def asks(root, path):
    (read,) = workspace_tools(root, ["read"])
    return read.approval_check(ToolCall("1", "read", {"path": path}), ToolContext(deps=None))


def test_secrets_are_known_by_name_or_by_content(tmp_path):
    (tmp_path / "account.json").write_text('{"key": "-----BEGIN PRIVATE KEY-----\\n"}')
    secret = [".env", "app/.ENV.local", "a/../.env", ".ssh/work", "tls.key", "account.json"]
    assert [path for path in secret if not asks(tmp_path, path)] == []
    ordinary = [".env.example", "env.py", ".ssh/id_rsa.pub", "keys.py", ".env/lib/a.py", "../x"]
    assert [path for path in ordinary if asks(tmp_path, path)] == []


@posix_only
def test_a_secret_is_one_under_its_other_names(tmp_path):
    (tmp_path / "settings").write_text("KEY=1")
    (tmp_path / ".env").symlink_to("settings")
    (tmp_path / ".npmrc").write_text("token=1")
    (tmp_path / "soft").symlink_to(".npmrc")
    os.link(tmp_path / ".npmrc", tmp_path / "hard")
    assert all(asks(tmp_path, path) for path in (".env", "settings", "soft", "hard"))


def test_a_version_is_no_part_of_the_text_and_outlasts_a_hook_that_redacts(file):
    redact = lambda call, output: ToolOutput(output.text.replace("one", "***"))  # noqa: E731
    agent = agent_in(file.parent, READ, WRITE, unasked=True, after_tool_call=redact)
    agent.run_sync("Go.")
    assert [each.text for each in results(agent)] == ["***", "Wrote a.txt."]


def test_a_sub_agent_does_not_know_what_its_sibling_wrote(file):
    def writer(name):
        write = ToolCall("same-id", "write", {"path": "new.txt", "content": name})
        return agent_in(file.parent, write, unasked=True).as_tool(name, "Writes.")

    model = ScriptedProvider([call("first", task="Go."), call("second", task="Go."), "Done."])
    Agent("m", provider=model, tools=[writer("first"), writer("second")]).run_sync("Go.")
    assert (file.parent / "new.txt").read_text() == "first"
