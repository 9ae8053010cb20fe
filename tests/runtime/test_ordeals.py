import asyncio

import pytest

from rho_fsm import Agent, Policy, ToolContext
from rho_fsm.testing import call, run_on_virtual_time
from tests.runtime.rig import add, pay, scripted

hypothesis = pytest.importorskip("hypothesis")

SCRIPT = [
    ["Let me see.", call("add", a=1, b=2), call("slow"), call("pay", amount=1)],
    [call("helper", task="Help"), call("unknown")],
    "All of it is done.",
]


async def slow(context: ToolContext) -> str:
    context.update("begun")
    await asyncio.sleep(3)
    return "word " * 300


def make_agent(provider):
    tools = [add, slow, pay, scripted(default="Glad to help")[0].as_tool("helper", "Helps.")]
    policy = Policy(max_retries=2, fallback_model="spare", context_window=500)
    return Agent("m", provider=provider, tools=tools, policy=policy)


@pytest.mark.parametrize("examples", [15, pytest.param(500, marks=pytest.mark.slow)])
def test_the_driver_comes_through_ordeals(examples):
    from rho_fsm.testing import ordeals

    @hypothesis.settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @hypothesis.given(ordeals())
    def comes_through(ordeal):
        assert any(event.type == "agent_end" for event in ordeal.run(make_agent, SCRIPT).events)

    comes_through()


def test_run_returns_when_a_message_just_after_its_end_leads_to_an_approval():
    """The caller has not woken yet, so it waits for that run too, which must therefore pause."""
    agent, _ = scripted("Done.", call("pay", amount=1), tools=[pay])

    def steer_soon(session_id, event):
        if event.type == "agent_end" and event.reason == "done":
            asyncio.get_running_loop().call_soon(agent.steer, "Pay")

    agent.subscribe(steer_soon)
    assert run_on_virtual_time(asyncio.wait_for(agent.run("Go"), 60)).text == "Done."
    assert [each.name for each in agent.pending] == ["pay"]
