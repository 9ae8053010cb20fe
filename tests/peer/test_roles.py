"""Rules, roles and deadlines in requests for approval, late results, and workers on a ledger."""

from datetime import timedelta

import pytest

from rho_fsm import Agent, ToolContext, external_tool, rules, tool
from rho_fsm.peer import Hub, PeerError, wire
from rho_fsm.testing import ScriptedProvider, call
from tests.peer.rig import Watcher, on_loop, served


@tool
def refund(cents: int, context: ToolContext) -> str:
    return f"Refunded {cents} for {[each.role for each in context.approvals]}."


def over(most, role=None, **asking):
    ask = rules.ask(role, **asking)
    return rules.only_if(refund, lambda cents: cents <= most, otherwise=ask, name=f"over {most}")


def hub_with(*ruled, events="peer", cents=900, **settings):
    model = ScriptedProvider([call("refund", cents=cents), "Done."], default="ok")
    return Hub(Agent("m", provider=model, tools=[refund], rules=ruled, **settings), events=events)


@on_loop
async def test_two_roles_sign_and_a_repeated_answer_is_not_the_second_signature():
    ruled = over(100, "lead", expires=timedelta(hours=1)), over(500, "finance")
    async with hub_with(*ruled) as hub, Watcher.attach(hub) as client:
        run = client.submit("Go")
        first = await client.next(wire.ToolApprovalRequest)
        assert (first.rules, first.roles) == (("over 100", "over 500"), ("lead", "finance"))
        assert (first.expires - first.since, first.request_id) == (timedelta(hours=1), None)
        with pytest.raises(PeerError, match="needs approval by 'lead'"):
            await client.approve(first.call_id)
        await client.approve(first.call_id, role="lead")
        second = await client.next(wire.ToolApprovalRequest, 2)
        with pytest.raises(PeerError, match="asked about again"):
            await client.approve(first.call_id, role="finance")
        async with Watcher.attach(hub) as late:
            assert await late.next(wire.ToolApprovalRequest) == second
            await late.approve(second.call_id, role="finance", request_id=second.request_id)
        await run
        [end] = client.of(wire.ToolExecutionEnd)
        assert end.output == "Refunded 900 for ['lead', 'finance']."
        assert (end.outcome, end.cause) == ("took_effect", "returned")


@on_loop
async def test_native_events_name_a_request_that_follows_an_edit():
    hub = hub_with(over(100), over(500), cents=200, events="native")
    async with hub, Watcher.attach(hub) as client:

        async def request(count):
            seen, asked = 0, []
            while len(asked) < count:
                event = await client.next(wire.Native, seen := seen + 1)
                asked += [event] if event.event["type"] == "tool_approval_request" else []
            return asked[-1]

        run = client.submit("Go")
        call_id = (await request(1)).event["id"]
        await client.approve(call_id, {"cents": 900})
        again = await request(2)
        with pytest.raises(PeerError, match="asked about again"):
            await client.approve(call_id, {"cents": 900})
        await client.approve(call_id, request_id=again.request_id)
        assert (await run).stop_reason == "stop"


@on_loop
async def test_a_call_that_nobody_answers_ends_at_its_deadline():
    rule = over(100, "lead", expires=timedelta(milliseconds=50))
    async with hub_with(rule) as hub, Watcher.attach(hub) as client:
        await client.submit("Go")
        assert [end.cause for end in client.of(wire.ToolExecutionEnd)] == ["expired"]


@on_loop
async def test_a_leads_call_outlasts_its_client_and_a_new_message():
    async with hub_with(over(100, "lead")) as hub, Watcher.attach(hub) as lead:
        async with Watcher.attach(hub) as customer:
            customer.submit("Go").add_done_callback(lambda reply: reply.exception())
            asked = await lead.next(wire.ToolApprovalRequest)
        news = lead.submit("Any news?")
        await lead.get_history()
        await lead.approve(asked.call_id, role="lead")
        await news
        assert [end.cause for end in lead.of(wire.ToolExecutionEnd)] == ["returned"]


@on_loop
async def test_a_late_result_is_taken_once_and_reaches_the_model():
    async with served(call("inspect"), tools=[external_tool("inspect", "Slow.", {})]) as client:
        await client.submit("Go")
        await client.submit("Any news?")
        [end] = client.of(wire.ToolExecutionEnd)
        assert (end.outcome, end.cause) == ("unknown", "interrupted")
        await client.give_result(end.call_id, "It is broken.")
        assert "It is broken." in client.provider.requests[-1].messages[-1].text
        with pytest.raises(PeerError, match="is waiting for a result"):
            await client.give_result(end.call_id, "It is whole.")


@on_loop
async def test_workers_share_the_served_agents_labels_and_ledger(tmp_path):
    once = rules.at_most(1, refund, same=rules.label("customer"), scope="shared")
    model = ScriptedProvider([call("refund", cents=1), "Done."] * 2)
    settings = {"labels": {"customer": "c7"}, "ledger": tmp_path / "ledger"}
    agent = Agent("m", provider=model, tools=[refund], rules=[once], **settings)
    async with Hub(agent) as hub, Watcher.attach(hub) as client:
        worker = (await client.define()).worker
        await client.submit("Go")
        await client.submit("Go", session=worker)
        assert [end.cause for end in client.of(wire.ToolExecutionEnd, worker)] == ["refused"]


@on_loop
async def test_a_call_that_waits_for_a_lead_outlasts_the_server(tmp_path):
    hub = hub_with(over(100, "lead"), session=tmp_path / "s.jsonl")
    async with hub, Watcher.attach(hub) as client:
        client.submit("Go")
        await client.next(wire.ToolApprovalRequest)
    reopened = Agent("m", provider=ScriptedProvider(), tools=[refund], session=tmp_path / "s.jsonl")
    assert [each.roles for each in reopened.pending] == [("lead",)]
