import sys

import pytest

from rho_fsm import Agent
from rho_fsm.errors import ConfigError
from rho_fsm.tools import keep_todos, todos_of, workspace_tools
from tests.tools.calling import CallsOnce, posix_only


@posix_only
def test_an_agent_works_in_a_folder_and_its_todos_return_with_the_session(tmp_path):
    todos = [{"content": "Write it", "status": "completed"}]
    provider = CallsOnce(
        write={"path": "f", "content": "one"},
        edit={"path": "f", "old": "one", "new": "two"},
        bash={"command": "cat f"},
        todo={"todos": todos},
    )
    session, tools = tmp_path / "session.jsonl", workspace_tools(tmp_path)
    agent = Agent("m", provider=provider, tools=tools, session=session, keep_details=keep_todos)
    agent.subscribe(
        lambda _, event: event.type == "tool_approval_request" and agent.approve(event.id)
    )
    assert todos_of(agent.entries) == []
    told = agent.run_sync("Go.").text
    assert told == "Wrote f.|Edited f.|two|[x] Write it"
    assert todos_of(Agent("m", provider=provider, session=session).entries) == todos
    assert "+++" not in session.read_text()


def test_a_todo_with_an_unknown_status_is_sent_back(tmp_path):
    (todo,) = workspace_tools(tmp_path, ["todo"])
    assert "`todos[0].status`" in todo.validate({"todos": [{"content": "a", "status": "soon"}]})


def test_on_windows_bash_is_left_out_and_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert [made.name for made in workspace_tools(tmp_path)] == ["read", "write", "edit", "todo"]
    with pytest.raises(ConfigError, match="cannot run on Windows"):
        workspace_tools(tmp_path, ["read", "bash"])
