"""Edited approvals, checked input, external tools and nested agents work as under asyncio."""

import pytest

pytest.importorskip("temporalio")

from rho_fsm import Approve, ToolOutput, external_tool, tool
from rho_fsm.errors import RefusedError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.testing import assert_valid, call
from tests.integrations.temporal.rig import in_loop, of_type, record, scripted

pytestmark = pytest.mark.slow


def refunding(made):
    @tool(needs_approval=lambda call, context: call.arguments["amount"] > 50)
    def refund(amount: int) -> str:
        """Refund."""
        made.append(amount)
        return f"refunded {amount}"

    return refund


def repeat(request):
    return request.messages[-1].text


@in_loop
async def test_an_approval_may_edit_the_arguments_and_a_bad_edit_is_refused(site):
    made = []
    script = [call("refund", amount=90), repeat] * 2
    async with site.remote(scripted(*script, tools=[refunding(made)])) as agent:
        [pending] = (await agent.run("Refund")).pending
        with pytest.raises(RefusedError, match="edited arguments"):
            await agent.resume({pending.id: Approve(arguments={"amount": "all"})})
        result = await agent.resume({pending.id: Approve(arguments={"amount": 40}, by="lead")})
        async for event in agent.stream("Again"):
            if event.type == "tool_approval_request":
                await agent.approve(event.id, {"amount": 60})
    assert made == [40, 60] and result.text.endswith("refunded 40")


@in_loop
async def test_check_input_changes_or_refuses_a_message_before_it_is_stored(site):
    def check(text):
        if "forbidden" in text:
            raise ValueError("not that")
        return text.replace("4242", "****")

    async with site.remote(scripted(default=repeat, check_input=check)) as agent:
        for send in (agent.run, agent.steer):
            with pytest.raises(RefusedError, match="not that"):
                await send("forbidden")
        assert (await agent.run("Card 4242")).text == "Card ****"
    assert [entry.message.text for entry in site.stored(agent.session_id)] == ["Card ****"] * 2


@in_loop
async def test_an_external_tool_pauses_the_run_until_its_result_is_given(site):
    locate = external_tool("locate", "Locate.", {"type": "object", "properties": {}})
    async with site.remote(scripted(call("locate"), repeat, tools=[locate])) as agent:
        events = record(agent)
        [pending] = (await agent.run("Where?", wait_for_approval=True)).pending
        assert pending.needs == "result"
        with pytest.raises(RefusedError, match="ToolOutput"):
            await agent.resume({pending.id: True})
        assert (await agent.resume({pending.id: ToolOutput("Oslo")})).text == "Oslo"
    assert_valid(events)


@in_loop
async def test_a_nested_agents_approvals_reach_the_client_and_nothing_runs_again(site, monkeypatch):
    monkeypatch.setattr(_wire, "HISTORY_EVENTS", 30)  # So that waiting calls are carried over.
    made = []
    child = scripted(
        *[call("refund", amount=n) for n in (5, 70, 80)], repeat, tools=[refunding(made)]
    )
    clerk = child.as_tool("clerk", "A clerk.", nested=True)
    async with site.remote(scripted(call("clerk", task="Refund"), repeat, tools=[clerk])) as agent:
        events = record(agent)
        [first] = (await agent.run("Go")).pending
        with pytest.raises(RefusedError, match="edited arguments"):
            await agent.resume({first.id: Approve(arguments={})})
        [second] = (await agent.resume({first.id: Approve(arguments={"amount": 7})})).pending
        result = await agent.resume({second.id: True})
    assert_valid(events)
    assert (first.via, made, result.text) == (("clerk",), [5, 7, 80], "refunded 80")
    assert "agent_end" in {
        each.partial["type"] for each in of_type(events, "tool_execution_update")
    }
