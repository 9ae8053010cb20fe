"""`sessions=`: what comes back, and what is never stored."""

import shutil
from pathlib import Path

import pytest

from rho_fsm.errors import SessionError, SessionLockedError
from rho_fsm.peer import Hub, PeerError, wire
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.tools import workspace_tools
from tests.peer.rig import FOREVER, offered, on_loop, served
from tests.support.server import Server

TODOS = [{"content": "test", "status": "in_progress"}]


@pytest.mark.posix  # It uses bash.
@on_loop
async def test_sessions_come_back_as_they_were_left(tmp_path):
    tools = workspace_tools(tmp_path)
    script = [call("todo", todos=TODOS), "noted", ["so", FOREVER]]
    async with served(*script, tools=tools, sessions=tmp_path) as client:
        await client.submit("plan")
        await client.set_plan_mode(True)
        await client.define("root", role="Review.", tools=["read", "bash", "edit"])
        await client.define("a")
        await client.set_model("big", session="agent:root")
        await client.set_effort("low", session="agent:root")
        await client.wake("start", session="agent:a")
        await client.wake("unread", session="agent:a")
        listed, history = await client.list_sessions(), await client.get_history()

    fewer = workspace_tools(tmp_path, ["read", "write", "edit"])
    async with served(tools=fewer, sessions=tmp_path) as client:
        assert (await client.list_sessions(), await client.get_history()) == (listed, history)
        assert client.seen == [("root", wire.Todo([wire.TodoItem("test", "in_progress")]))]
        assert await client.said("agent:a") == ["start", "unread"]
        await client.submit("go")
        await client.submit("go", session="agent:root")
        root, worker = client.provider.requests
        assert offered(root) == ["read", "message"]
        assert offered(worker) == ["read", "edit", "message"]
        assert (worker.model, worker.effort, worker.system) == ("big", "low", "Review.")


@on_loop
async def test_a_folder_that_a_release_wrote_opens_whole(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/served-1", tmp_path / "sessions")
    async with served(tools=workspace_tools(tmp_path), sessions=folder) as client:
        assert (await client.said(), await client.said("agent:reviewer")) == (["plan"], ["look"])
        await client.submit("go")
        await client.submit("go", session="agent:reviewer")
        with pytest.raises(PeerError, match="defined again"):
            await client.submit("go", session="agent:keyed")
        planning, worker = client.provider.requests
        assert offered(planning) == ["read", "todo", "message"]
        assert offered(worker) == ["read", "edit", "message"]
        assert (worker.model, worker.effort, worker.system) == ("big", "low", "Review.")


@pytest.mark.parametrize("in_url", [False, True])
@on_loop
async def test_a_key_is_not_stored_and_must_be_given_again(tmp_path, in_url):
    with Server(default="hi") as server:
        url = server.base_url()
        secret = (
            {"base_url": f"{url}?key=s3cret"} if in_url else {"base_url": url, "api_key": "s3cret"}
        )
        async with served(sessions=tmp_path) as client:
            await client.define("keyed", **secret)
            await client.define("open", base_url=url)
            await client.submit("one", session="agent:keyed")
        assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.rglob("*.*"))

        async with served(sessions=tmp_path) as client:
            for ask in (client.submit, client.wake, client.side_ask, client.compact):
                with pytest.raises(PeerError, match="defined again"):
                    await ask("two", session="agent:keyed")
            await client.define("keyed", **secret)
            await client.submit("two", session="agent:keyed")
            await client.submit("three", session="agent:open")
            assert await client.said("agent:keyed") == ["one", "two"]
            assert len(server.requests) == 3 and not client.provider.requests


@on_loop
async def test_a_folder_has_one_server_at_a_time(tmp_path):
    async with served(sessions=tmp_path):
        with pytest.raises(SessionLockedError, match="another server"):
            Hub("m", provider=ScriptedProvider(), sessions=tmp_path)
    async with served(sessions=tmp_path) as client:
        assert await client.submit("go") == wire.Stopped("stop")


@on_loop
async def test_a_damaged_profile_is_named_and_an_edited_one_is_read(tmp_path):
    (tmp_path / "workers").mkdir()
    (profile := tmp_path / "workers" / "a.json").write_text("{")
    with pytest.raises(SessionError, match=r"a\.json"):
        Hub("m", provider=ScriptedProvider(), sessions=tmp_path)
    with pytest.raises(SessionError, match="not a folder"):
        Hub("m", provider=ScriptedProvider(), sessions=profile)
    profile.write_bytes(b'\xef\xbb\xbf{\r\n"model": "x", "newer": 1}')
    async with served(sessions=tmp_path) as client:
        assert (await client.list_sessions()).sessions[1] == wire.SessionInfo("agent:a", "x")
