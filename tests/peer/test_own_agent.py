"""A user's own agent behind the protocol, and the kinds of call that can wait."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from rho_fsm import rules
from rho_fsm.errors import ConfigError, SessionError
from rho_fsm.peer import Hub, PeerError, wire
from rho_fsm.sessions import MemoryStore
from tests.cli import agents
from tests.peer.rig import Line, Watcher, on_loop, process


@contextlib.asynccontextmanager
async def serving(agent, **settings):
    async with Hub(agent, **settings) as hub, Watcher.attach(hub) as client:
        client.hub = hub
        yield client


def results(client, session="root"):
    return [end.output for end in client.of(wire.ToolExecutionEnd, session)]


@on_loop
async def test_its_rules_and_hooks_hold_for_the_root_and_for_each_worker():
    def hook(call, context):
        return "Blocked." if call.name == "write" and context.deps == "mine" else None

    agent = agents.make(rules=[rules.at_most(1, "noisy")], before_tool_call=hook, deps="mine")
    async with serving(agent, max_workers=2) as client:
        await client.define("w")
        for session in ("root", "agent:w"):
            for text in ("call noisy", "call noisy", 'call write {"amount": 1}'):
                await client.submit(text, session=session)
            first, second, third = results(client, session)
            assert (first, "at most once" in second, "Blocked." in third) == (agents.HOSTILE, 1, 1)
        await client.define("few", tools=["sign"])
        await client.submit("call noisy", session="agent:few")
        assert client.of(wire.ToolExecutionEnd, "agent:few")[0].is_error
    assert agent.rule_states["noisy at most once"][0].states == ("1 used",)


@on_loop
async def test_an_external_call_gets_its_result_even_after_a_restart(tmp_path):
    async with serving(agents.make(), sessions=tmp_path) as client:
        assert (await client.submit("call sign")).stop_reason == "tool_use"
        (asked,) = client.of(wire.ToolResultRequest)
        with pytest.raises(PeerError, match="waiting for approval"):
            await client.approve(asked.call_id)
    async with serving(agents.make(), sessions=tmp_path) as client:
        assert await client.next(wire.ToolResultRequest) == asked
        first, second = (client.give_result(asked.call_id, text) for text in ("signed", "twice"))
        assert (await first).stop_reason == "stop"
        with pytest.raises(PeerError):
            await second
        assert results(client) == ["signed"]


@on_loop
async def test_a_result_that_comes_at_once_goes_before_a_waiting_submit():
    async with serving(agents.make()) as client:
        client.submit("call sign")
        asked = await client.next(wire.ToolResultRequest)
        await asyncio.gather(client.give_result(asked.call_id, "signed"), client.submit("next"))
        assert results(client) == ["signed"]


@on_loop
async def test_a_nested_call_is_edited_or_denied_and_is_not_asked_again():
    async with serving(agents.make()) as client:
        for count in (1, 2):
            stopped = client.submit(agents.NESTED)
            call_id = (await client.next(wire.ToolApprovalRequest, count)).call_id
            if count == 1:
                with pytest.raises(PeerError, match="invalid"):
                    await client.approve(call_id, {"amount": "x"})
                await client.approve(call_id, {"amount": 2}, by="lead")
            else:
                await client.deny(call_id, "too dear")
            assert (await stopped).stop_reason == "stop"
        assert "wrote 2" in results(client)[0] and "too dear" in results(client)[1]
        async with Watcher.attach(client.hub) as late:
            await late.list_sessions()
            assert not late.of(wire.ToolApprovalRequest)


@on_loop
async def test_a_token_cap_is_a_stop_for_length():
    async with serving(agents.capped()) as client:
        assert (await client.submit("call noisy")).stop_reason == "length"


@on_loop
async def test_check_input_refuses_every_kind_of_message():
    async with serving(agents.guarded()) as client:
        for send in (client.submit, client.notify, client.interrupt, client.wake, client.side_ask):
            with pytest.raises(PeerError, match="it holds a secret"):
                await send("a secret")
        await client.submit("hello")
        assert await client.said() == ["hello"]


@on_loop
async def test_a_store_that_fails_between_two_turns_is_reported():
    class Failing(MemoryStore):
        full = False

        def append(self, entries):
            if self.full:
                raise SessionError("the disk is full")
            super().append(entries)

    agent = agents.make(session=(store := Failing()))

    def fail_from_now(_, event):
        if event.type == "tool_execution_start" and not store.full:
            agent.steer("and then")
        store.full |= event.type == "turn_end"

    agent.subscribe(fail_from_now)
    async with serving(agent) as client:
        assert (await client.submit("call noisy")).stop_reason == "error"
        kinds = [type(event) for _, event in client.seen]
        assert kinds.index(wire.TurnEnd) < kinds.index(wire.Error) < kinds.index(wire.AgentEnd)
        assert "the disk is full" in client.of(wire.Error)[0].message
        store.full = False


def test_what_cannot_be_served_is_refused():
    async def check(text):
        return text

    with pytest.raises(ConfigError, match="cannot be async"):
        Hub(agents.make(check_input=check))
    with pytest.raises(ConfigError, match="remote store"):
        Hub(agents.remote())
    with pytest.raises(ConfigError, match="brings its own"):
        Hub(agents.make(), system="Another.")


def test_the_command_serves_an_agent_and_yes_reaches_nested_calls():
    root = Path(__file__).parents[2]
    with process("--agent", "tests.cli.agents:make", "--yes", cwd=root) as child:
        line = Line(child.stdout, child.stdin)
        for text in ("call noisy", agents.NESTED):
            assert line.ask("submit", text=text)["stop_reason"] == "stop"
        assert "wrote 3" in line.wait(type="tool_execution_end", name="clerk")["output"]
        child.stdin.close()
        assert child.wait() == 0
        line.reader.join()


@on_loop
async def test_workers_cannot_multiply_a_rules_allowance_unless_the_host_chose_so(tmp_path):
    def ruled():
        return agents.make(rules=[rules.at_most(1, "noisy")])

    async with serving(ruled(), sessions=tmp_path, max_workers=1) as client:
        await client.define("w")
        await client.submit("hi", session="agent:w")
    async with serving(ruled(), sessions=tmp_path) as client:
        assert await client.said("agent:w") == ["hi"]
        for request in (client.define("x"), client.submit("call noisy", session="agent:w")):
            with pytest.raises(PeerError, match="--max-workers N"):
                await request


@on_loop
async def test_approve_all_is_recorded_and_leaves_a_rule_to_a_client():
    agent = agents.asking()
    async with serving(agent, approve_all=True) as client:
        await client.submit('call write {"amount": 1}')
        submitted = client.submit("call noisy")
        await client.deny((await client.next(wire.ToolApprovalRequest)).call_id, by="ada")
        await submitted
    assert agents.deciders(agent.entries) == ["--yes", "ada"]


@on_loop
async def test_an_agent_is_not_told_the_text_of_check_inputs_exception():
    def check(text):
        if text == "hello":
            raise ConnectionError("postgres://app:pw@db")
        return text

    async with serving(agents.make(check_input=check)) as client:
        await client.define("w")
        await client.submit('call message {"to": "w", "content": "hello"}')
        assert results(client) == ["Not delivered: the message was refused."]
