"""Workers, messages between agents, and plan mode."""

import asyncio

import pytest

from rho_fsm import tool
from rho_fsm.peer import PeerError, _limits, wire
from rho_fsm.providers import _endpoint, _vendors
from rho_fsm.testing import call
from rho_fsm.tools import workspace_tools
from tests.peer.rig import Gate, offered, on_loop, served, until
from tests.support.server import Fail, Server


@pytest.mark.posix  # It uses bash.
@on_loop
async def test_a_worker_has_its_own_model_role_and_tools(tmp_path):
    async with served(tools=workspace_tools(tmp_path), system="Be kind.") as client:
        await client.define("critic", model="big", role="Criticise.", tools=["bash"], effort="high")
        assert await client.define(read_only=True) == wire.Spawned("agent:w1")
        await client.set_model("small", session="agent:w1")
        await client.submit("go", session="agent:critic")
        await client.submit("go", session="agent:w1")
        critic, reader = client.provider.requests
        assert (critic.model, critic.effort) == ("big", "high")
        assert critic.system == "Be kind.\n\nCriticise."
        assert offered(critic) == ["bash", "message"]
        assert offered(reader) == ["read", "todo", "message"]
        listed = [(each.id, each.model) for each in (await client.list_sessions()).sessions]
        assert listed == [("root", "m"), ("agent:critic", "big"), ("agent:w1", "small")]


@on_loop
async def test_a_worker_gets_no_more_tools_and_no_fewer_approvals(tmp_path):
    tools = workspace_tools(tmp_path, ["write"])
    async with served(call("write", path="f", content="x"), tools=tools) as client:
        with pytest.raises(PeerError, match="no tool 'bash'"):
            await client.define(tools=["bash"])
        await client.define()
        run = client.submit("go", session="agent:w1")
        request = await client.next(wire.ToolApprovalRequest, session="agent:w1")
        await client.deny(request.call_id, "not now", session="agent:w1")
        await run
        assert "not now" in client.of(wire.ToolExecutionEnd, "agent:w1")[0].output
        assert not (tmp_path / "f").exists()


@on_loop
async def test_names_and_numbers_of_workers_are_limited(tmp_path):
    async with served(sessions=tmp_path, max_workers=2) as client:
        for name in ["", "../x", "a/b", ".x", "a b", "x\n", "é", "x" * 65, "agent:x"]:
            with pytest.raises(PeerError, match="name"):
                await client.define(name)
        await client.define("W1")
        with pytest.raises(PeerError, match="exists"):
            await client.define("w1")
        assert await client.define() == wire.Spawned("agent:w2")
        with pytest.raises(PeerError, match="2 workers"):
            await client.define()
    assert {path.name for path in tmp_path.rglob("*.*")} == {"W1.json", "w2.json"}


@on_loop
async def test_a_worker_with_its_own_address_gets_only_its_own_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-servers-key")
    with Server("hi", Fail(401, "bad key the-workers-key")) as server:
        async with served() as client:
            await client.define("bare", base_url=server.base_url())
            await client.define("keyed", base_url=server.base_url(), api_key="the-workers-key")
            await client.submit("go", session="agent:bare")
            assert await client.submit("go", session="agent:keyed") == wire.Stopped("error")
            sent = [request.headers.get("authorization") for request in server.requests]
            assert sent == [None, "Bearer the-workers-key"]
            assert "the-workers-key" not in repr(client.seen)
            # At its vendor's address, an adapter would take the key from the environment.
            monkeypatch.setitem(_endpoint._VENDOR_AT, server.address, _vendors.OPENAI)
            with pytest.raises(PeerError, match="no API key"):
                await client.define(base_url=server.base_url())


@on_loop
async def test_an_agent_wakes_a_peer_who_sees_the_sender():
    calls = [call("message", to="w1", content="help"), call("message", to="nobody", content="x")]
    async with served(calls) as client:
        await client.define()
        await client.submit("go")
        await client.next(wire.AgentEnd, session="agent:w1")
        assert client.of(wire.MessageReceived, "agent:w1") == [wire.MessageReceived("root", "help")]
        assert await client.said("agent:w1") == ["[Message from root]\nhelp"]
        assert "Your peers: agent:w1" in client.of(wire.ToolExecutionEnd)[1].output


def wakes_everyone_else(addresses):
    def answer(request):
        if request.messages[-1].role != "user":
            return "done"
        others = [each for each in addresses if f"is {each}." not in request.tools[-1].description]
        return [call("message", to=each, content="your turn") for each in others]

    return answer


async def quiet(client, addresses):
    def balanced():
        return all(
            len(client.of(wire.AgentStart, a)) == len(client.of(wire.AgentEnd, a))
            for a in addresses
        )

    while True:
        await until(balanced)
        seen = len(client.seen)
        await client.list_sessions()
        if len(client.seen) == seen:
            return sum(len(client.of(wire.MessageReceived, each)) for each in addresses)


@on_loop
async def test_two_agents_cannot_wake_each_other_for_ever():
    addresses = ["root", "agent:w1"]
    async with served(default=wakes_everyone_else(addresses)) as client:
        await client.define()
        for rounds in (1, 2):  # A client's request starts the count afresh.
            await client.submit("go")
            assert await quiet(client, addresses) == rounds * _limits.WAKE_DEPTH


@on_loop
async def test_wakes_that_fan_out_share_one_budget(monkeypatch):
    monkeypatch.setattr(_limits, "WAKES", 20)
    addresses = ["root", "agent:w1", "agent:w2", "agent:w3"]
    async with served(default=wakes_everyone_else(addresses)) as client:
        await asyncio.gather(*(client.define() for _ in range(3)))
        await client.submit("go")
        assert await quiet(client, addresses) == 20


@pytest.mark.posix  # It uses bash.
@on_loop
async def test_plan_mode_withholds_tools_and_gives_them_back(tmp_path):
    async with served(tools=workspace_tools(tmp_path)) as client:
        for on in (True, False):
            await client.set_plan_mode(on)
            await client.submit("go")
        planning, working = map(offered, client.provider.requests)
        assert planning == ["read", "todo", "message"] and "bash" in working


@pytest.mark.parametrize(
    "options",
    [{"exclusive": True, "needs_approval": True}, {"needs_approval": True}, {}],
    ids=["unchecked", "awaiting approval", "awaiting a slot"],
)
@on_loop
async def test_plan_mode_stops_the_calls_of_the_turn_under_way(options):
    gate, ran = Gate(), []

    @tool(**options)
    async def change() -> None:
        ran.append(True)

    settings = {"tools": [gate.hold, change], "policy": {"max_tool_concurrency": 1}}
    async with served([call("hold"), call("change")], **settings) as client:
        run = client.submit("go")
        await client.next(wire.ToolExecutionStart)
        await client.set_plan_mode(True)
        gate.open.set()
        await run
        [end] = [each for each in client.of(wire.ToolExecutionEnd) if each.name == "change"]
        assert "plan mode" in end.output and not ran
        assert offered(client.provider.requests[-1]) == ["message"]
