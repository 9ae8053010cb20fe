import asyncio
import os
import shlex
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("mcp")

from click.testing import CliRunner
from mcp import Client

from rho_fsm import Agent, Policy
from rho_fsm.cli import main as command_line
from rho_fsm.errors import ConfigError, MissingExtraError, ToolError, UnknownOutcomeError
from rho_fsm.integrations.mcp import mcp_tools
from rho_fsm.messages import Image
from rho_fsm.schemas.form import plain_object
from rho_fsm.tools import ToolContext
from tests.support.server import Call, Say, Server
from tests.tools.calling import CallsOnce, acall, posix_only, until

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


class Address(str):
    process: subprocess.Popen


@pytest.fixture(params=["stdio", pytest.param("http", marks=pytest.mark.slow)])
def server(request):
    if request.param == "stdio":
        yield COMMAND
        return
    with subprocess.Popen([*COMMAND, "http"], stdout=subprocess.PIPE) as process:
        try:
            url = Address(f"http://127.0.0.1:{int(process.stdout.readline())}/mcp")
            url.process = process
            yield url
        finally:
            process.kill()


def by_name(tools):
    return {made.name: made for made in tools}


async def start_hanging(tools):
    updates = []
    context = ToolContext(deps=None, update=updates.append)
    task = asyncio.create_task(acall(tools["hang"], context))
    await until(lambda: updates)
    assert updates == [{"progress": 1, "total": 2, "message": "half"}]
    return task


@pytest.mark.parametrize("mode", ["auto", pytest.param("legacy", marks=pytest.mark.slow)])
def test_a_server_is_listed_called_cancelled_and_survived(server, mode, monkeypatch):
    monkeypatch.setattr("rho_fsm.integrations.mcp._session.Client", partial(Client, mode=mode))

    async def main():
        async with mcp_tools(server, needs_approval=["die"]) as listed:
            tools = by_name(listed)
            assert len(tools) == 15
            assert [made.name for made in listed if made.needs_approval] == ["die"]
            originals = [(await acall(made)).text for made in listed[1:4]]
            assert originals == ["files.list", "files_list", "x" * 80]
            assert listed[2].name == "files_list"
            assert [made.name for made in listed if made.read_only] == ["pid"]

            assert tools["add"].validate({}) == "missing required argument `a`"
            sent = await acall(tools["add"], a="1")
            assert (sent.text, sent.details) == ("2", tools["add"].received({"a": "1"}))
            assert tools["add"].received({"a": 1.0}) == {"a": 1, "b": 1}
            assert (await acall(tools["_2fa"])).text == "2fa"
            picture = await acall(tools["picture"])
            assert picture.images == (Image("iVBORw==", "image/png"),)
            assert "audio/wav" in picture.text
            data = await acall(tools["data"])
            assert (data.text, data.details) == ('{"n":1}', {"n": 1})
            assert data.structured == data.text
            with pytest.raises(UnknownOutcomeError, match=r"^no luck$"):
                await acall(tools["fail"])
            with pytest.raises(UnknownOutcomeError):
                await acall(tools["raise"])
            for code in (-32602, -32600):
                with pytest.raises(UnknownOutcomeError, match="no such order"):
                    await acall(tools["refuse"], code=code)
            with pytest.raises(ToolError, match="was not run"):
                await acall(tools["refuse"], code=-32021)

            (await start_hanging(tools)).cancel()
            while (await acall(tools["cancelled"])).text != "1":
                await asyncio.sleep(0.01)

            waiting = await start_hanging(tools)
            for lost in (acall(tools["die"]), waiting):
                with pytest.raises(UnknownOutcomeError, match="gave no result"):
                    await lost
            if isinstance(server, Address):
                server.process.wait(30)  # Until then, its port may still accept a call.
            with pytest.raises(ToolError):
                await acall(tools["add"], a=1)

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.slow
def test_the_blocks_exception_comes_out_as_it_is_and_ends_open_calls(server):
    async def main():
        seen = {}

        async def block():
            async with mcp_tools(server) as listed:
                seen.update(by_name(listed))
                seen["open"] = await start_hanging(seen)
                raise KeyError("mine")

        with pytest.raises(KeyError, match="mine"):
            await block()
        with pytest.raises(UnknownOutcomeError):
            await seen["open"]
        with pytest.raises(ToolError, match="is closed"):
            await acall(seen["add"], a=1)
        assert len(asyncio.all_tasks()) == 2  # This one and wait_for's.

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.slow
@posix_only
def test_it_may_be_opened_and_closed_in_different_tasks_and_leaves_no_process():
    async def main():
        manager = mcp_tools(COMMAND, prefix="my_", needs_approval=True, timeout=5)
        tools = by_name(await asyncio.create_task(manager.__aenter__()))
        assert (tools["my_pid"].needs_approval, tools["my_pid"].timeout) == (True, 5)
        pid = int((await acall(tools["my_pid"])).text)
        await asyncio.create_task(manager.__aexit__(None, None, None))
        return pid

    pid = asyncio.run(main())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.slow
def test_an_agent_uses_the_tools_and_its_stop_reaches_the_server(server):
    async def main():
        async with mcp_tools(server) as tools:
            agent = Agent("m", provider=CallsOnce(add={"a": 1}, fail={}), tools=tools)
            assert "2|no luck" in (await agent.run("Go.")).text

            policy = Policy(stop_grace=0.01)
            agent = Agent("m", provider=CallsOnce(hang={}), tools=tools, policy=policy)
            agent.subscribe(lambda _, event: event.type == "tool_execution_update" and agent.stop())
            assert (await agent.run("Go.")).reason == "stopped"
            while (await acall(by_name(tools)["cancelled"])).text != "1":
                await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(main(), 30))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_changed_list_holds_from_the_next_turn_and_no_name_moves(server, mode, monkeypatch):
    monkeypatch.setattr("rho_fsm.integrations.mcp._session.Client", partial(Client, mode=mode))
    offered, changes = [], []

    class Model(CallsOnce):
        def stream(self, request):
            offered.append({spec.name for spec in request.tools})
            return super().stream(request)

    async def main():
        async with mcp_tools(server, needs_approval=["die"]) as tools:
            agent = Agent("m", provider=Model(grow={"name": "_2fa"}), tools=tools)
            tools.subscribe(agent.set_tools)
            tools.subscribe(changes.append)
            await agent.run("Go.")
            (new,) = offered[1] - offered[0]
            assert (await acall(by_name(tools)[new])).text == "_2fa"
            assert (await acall(by_name(tools)["_2fa"])).text == "2fa"
            assert [made.name for made in tools if made.needs_approval] == ["die", new]
            assert len(changes) == 1

            # With no list after the call, only the server's notification can tell.
            await tools._server.call("grow", {"name": "later"}, ToolContext(deps=None))
            await until(lambda: "later" in by_name(changes[-1]))
        assert len(asyncio.all_tasks()) == 2  # This one and wait_for's.

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.slow
def test_the_command_line_follows_a_changed_list():
    with Server(Say(calls=[Call("grow", {"name": "later"})]), "Done.") as model:
        words = ["run", "hi", "--base-url", model.base_url(), "--yes"]
        done = CliRunner().invoke(command_line, [*words, "--mcp", shlex.join(map(str, COMMAND))])
    assert done.exit_code == 0
    before, after = ({t["function"]["name"] for t in each.body["tools"]} for each in model.requests)
    assert after == before | {"later"} != before


def connect(server, **options):
    async def main():
        async with mcp_tools(server, **options):
            pass

    asyncio.run(main())


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ([], "command is empty"),
        ("python server.py", "a command as a list"),
        (["./no-such-server"], "cannot connect to the MCP server ./no-such-server"),
        ([sys.executable, "-c", "pass"], "cannot connect"),
    ],
)
def test_a_server_that_cannot_start_is_a_clear_error(server, message):
    with pytest.raises(ConfigError, match=message):
        connect(server)


@pytest.mark.slow
def test_a_misspelt_name_cannot_leave_a_tool_unguarded():
    with pytest.raises(ConfigError, match="needs_approval names 'dye'"):
        connect(COMMAND, needs_approval=["dye"])


def test_a_silent_server_times_out():
    with pytest.raises(ConfigError, match=r"did not answer in 0\.1 seconds"):
        connect([sys.executable, "-c", "import sys; sys.stdin.read()"], connect_timeout=0.1)


def test_a_refused_connection_is_told_without_the_urls_secrets():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{unlistening.getsockname()[1]}/mcp?key=secret"
        with pytest.raises(ConfigError, match="cannot connect") as caught:
            connect(url)
    assert "secret" not in str(caught.value)


def test_schemas_get_a_plain_object_at_the_root():
    definitions = {"A": {"properties": {"a": {"type": "string"}}, "required": ["a"]}}
    options = [
        {"properties": {"b": {"type": kind}}, "required": ["b"]} for kind in ("array", "null")
    ]
    schema = {"$schema": "draft", "$ref": "#/$defs/A", "$defs": definitions, "anyOf": options}
    assert plain_object(schema) == {
        "type": "object",
        "properties": {
            "a": {"type": "string"},
            "b": {"anyOf": [{"type": "array", "items": {}}, {"type": "null"}]},
        },
        "required": ["a"],
        "$defs": definitions,
    }


def test_a_missing_sdk_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    for name in [name for name in sys.modules if name.startswith("rho_fsm.integrations.mcp")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(MissingExtraError, match=r"rho-fsm\[mcp\]"):
        __import__("rho_fsm.integrations.mcp")
