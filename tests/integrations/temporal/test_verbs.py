"""A client's settings, its questions about a session, and its streamed results."""

import asyncio
import dataclasses

import pytest

pytest.importorskip("temporalio")

from rho_fsm import Policy, Price, RunError, rules, tool
from rho_fsm.errors import ConfigError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.model import ProviderError
from rho_fsm.testing import assert_valid, call
from tests.integrations.temporal.rig import in_loop, of_type, record, scripted, until

pytestmark = pytest.mark.slow


@tool(needs_approval=True)
def deploy(notes: str = "") -> str:
    """Deploy."""
    return "deployed"


def crash() -> str:
    """Fail, with an unknown outcome."""
    raise ConnectionError("cut off")


def settings_of(request):
    names = ",".join(spec.name for spec in request.tools)
    return f"{request.model} {request.effort} {request.system} [{names}]"


@in_loop
async def test_settings_outlast_runs_continue_as_new_and_the_worker(site, monkeypatch):
    def make():
        return scripted(default=settings_of, tools=[deploy, crash], system="Old.", effort="low")

    monkeypatch.setattr(_wire, "HISTORY_EVENTS", 20)
    async with site.remote(make()) as agent:
        events = record(agent)
        agent.set_model("other")
        agent.set_effort("high")
        agent.set_system("New.")
        agent.set_tools(["crash"])
        assert await agent.model() == "other"
        with pytest.raises(ConfigError, match="Their tools are: deploy, crash"):
            await agent.set_tools(["nonesuch"])
        with pytest.raises(ConfigError, match="list of the names"):
            agent.set_tools([crash])
        assert (await agent.run("One")).text == "other high New. [crash]"
    async with site.serve(make()), site.connect(agent.session_id) as again, site.connect() as fresh:
        assert (await again.run("Two")).text == "other high New. [crash]"
        assert await again.side_ask("And?") == "other high New. []"
        await again.set_system(None)
        assert (await again.run("Three")).text == "other high None [crash]"
        assert (await fresh.run("One")).text == "scripted low Old. [deploy,crash]"
    assert [event.model for event in of_type(events, "model_change")] == ["other"]
    assert len(await site.histories(agent.session_id)) > 2


@in_loop
async def test_a_model_that_the_workers_cannot_serve_is_refused_and_can_be_replaced(site):
    def make(*priced):
        prices = dict.fromkeys(["scripted", *priced], Price(1, 1))
        return scripted(default=settings_of, policy=Policy(max_cost=1), prices=prices)

    async with site.remote(make("first")) as agent:
        with pytest.raises(ConfigError, match="price of 'second'"):
            await agent.set_model("second")
        await agent.set_model("first")
    async with site.serve(make("second")), site.connect(agent.session_id) as again:
        with pytest.raises(ConfigError, match="price of 'first'"):
            await again.run("Hello")
        await again.set_model("second")
        assert (await again.run("Hello")).text.startswith("second")


@in_loop
async def test_a_waiting_run_can_be_looked_at_asked_about_and_given_other_settings(site):
    notes = "é" * 100_000  # More than one piece, as JSON.
    served = scripted(
        call("crash"),
        call("deploy", notes=notes),
        lambda request: request.messages[0].text,
        ProviderError("no such model"),
        settings_of,
        tools=[deploy, crash],
        rules=[rules.at_most(1, "crash", name="once")],
    )
    async with site.remote(served) as agent:
        assert (await agent.phase(), await agent.model()) == ("idle", "scripted")
        assert await agent.entries() == await agent.pending() == []
        events = record(agent)
        running = asyncio.create_task(agent.run("Deploy", wait_for_approval=True))
        await until(lambda: of_type(events, "tool_approval_request"))
        [pending], [unresolved] = await agent.pending(), await agent.unresolved()
        assert (pending.arguments, unresolved.name) == ({"notes": notes}, "crash")
        assert await agent.phase() == "tools_running"
        assert len((await agent.rule_states())["once"][0].states) == 2

        before = site.stored(agent.session_id)
        assert await agent.side_ask("What did I ask?") == "Deploy"
        with pytest.raises(RunError, match="no such model"):
            await agent.side_ask("And?")
        assert await agent.entries() == before

        agent.set_tools([])
        agent.set_system("New.")
        agent.resolve(unresolved.id, happened=False)
        assert await agent.unresolved() == []
        agent.approve(pending.id)
        assert (await running).text == "scripted None New. []"
    assert_valid(events)
    assert of_type(events, "tool_execution_end")[-1].text == "deployed"


@in_loop
async def test_a_typed_result_streams_without_the_policy_and_only_when_asked(site):
    @dataclasses.dataclass
    class Poem:
        text: str

    poem = Poem("line " * 20)
    served = scripted(default=call("final_result", text=poem.text), output=Poem)
    async with site.remote(served, output=Poem) as agent:
        *partial, last = [value async for value in agent.stream_output("Write")]
        assert "tool_call_update" not in {event.type async for event in agent.stream("Again")}
    assert last == poem and len(partial) > 3
    assert all(poem.text.startswith(each["text"]) for each in partial)


@in_loop
async def test_aclose_stops_the_run_and_leaves_the_client_usable(site):
    async with site.remote(scripted(["Slow ", 600.0], "Again.")) as agent:
        events = record(agent)
        await agent.steer("Hello")
        await until(lambda: of_type(events, "message_update"))
        await agent.aclose()
        assert [end.reason for end in of_type(events, "agent_end")] == ["stopped"]
        assert (await agent.run("Hello")).text == "Again."
