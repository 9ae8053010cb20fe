"""Rules govern the tools of a real MCP server, which runs as a subprocess."""

import asyncio
import sys
from pathlib import Path

import pytest

pytest.importorskip("mcp")

from rho_fsm import Agent, rules
from rho_fsm.integrations.mcp import mcp_tools
from rho_fsm.testing import ScriptedProvider, call

pytestmark = pytest.mark.slow
SERVER = [sys.executable, Path(__file__).parents[1] / "integrations" / "mcp_server.py"]


async def results(script, enforced, session=None):
    """Each call's result or, if it was refused, the rule's name. The server is a new one."""
    async with mcp_tools(SERVER) as tools:
        provider = ScriptedProvider([*script, "Done."])
        agent = Agent("m", provider=provider, tools=tools, rules=enforced, session=session)
        tools.subscribe(agent.set_tools)
        result = await agent.run("Go.")
    messages = [entry.message for entry in result.entries if entry.type == "message"]
    answers = [message for message in messages if message.role == "toolResult"]
    return agent, [(each.details or {}).get("rule", each.text) for each in answers]


def test_rules_hold_before_and_after_the_list_of_tools_changes():
    enforced = [
        rules.at_most(1, "add", same=["a", "b"], name="once"),
        rules.never("*", after="files_list", name="last"),
    ]
    script = [
        [call("add", a=1), call("add", a="1", b=1)],  # The server would get the same values.
        call("grow", name="later"),
        call("add", a=1),
        call("add", a=2),
        call("later"),
        call("files_list"),
        call("later"),
    ]
    _, told = asyncio.run(results(script, enforced))
    assert told == ["2", "once", "grow", "once", "3", "later", "files_list", "last"]


def test_a_call_that_the_server_turned_away_does_not_count():
    script = [call("refuse", code=-32021), call("data"), call("data")]
    enforced = [rules.at_most(1, ["refuse", "data"], name="once")]
    agent, told = asyncio.run(results(script, enforced))
    assert told[1:] == ['{"n":1}', "once"]
    assert agent.unresolved == []


def test_a_call_during_which_the_server_died_is_not_sent_to_its_successor(tmp_path):
    enforced, session = [rules.at_most(1, "die", name="once")], tmp_path / "session.jsonl"
    agent, (lost, repeated) = asyncio.run(results([call("die"), call("die")], enforced, session))
    assert "gave no result" in lost and repeated == "once"
    assert [each.name for each in agent.unresolved] == ["die"]

    _, told = asyncio.run(results([call("die"), call("add", a=1)], enforced, session))
    assert told == ["once", "2"]  # The new server lives, so it never got the call.
