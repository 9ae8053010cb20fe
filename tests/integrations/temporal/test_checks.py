"""A call's check takes an activity of its own only if it cannot come back with the reply."""

import collections
from typing import Annotated

import pytest

pytest.importorskip("temporalio")

from pydantic import AfterValidator

from rho_fsm import rules, tool
from rho_fsm.testing import call
from tests.integrations.temporal.rig import in_loop, of_type, record, scripted

pytestmark = pytest.mark.slow

OPEN_ORDERS = set()


def must_be_open(order):
    if order not in OPEN_ORDERS:
        raise ValueError("the order is closed")
    return order


def refund(order: Annotated[int, AfterValidator(must_be_open)]) -> str:
    """Refund an order, which closes it."""
    OPEN_ORDERS.discard(order)
    return "refunded"


async def run(site, *calls, **settings):
    """Whether each call failed, and how many checks were activities."""
    OPEN_ORDERS.update({1, 2})
    async with site.remote(scripted(list(calls), "Done.", **settings)) as agent:
        events = record(agent)
        await agent.run("Go")
    [history] = await site.histories(agent.session_id)
    activities = collections.Counter(
        event.activity_task_scheduled_event_attributes.activity_type.name
        for event in history.events
    )
    results = of_type(events, "turn_end")[0].tool_results
    return [entry.message.is_error for entry in results], activities["rho-fsm.check_call"]


@in_loop
async def test_each_call_gets_its_own_verdict_without_an_activity(site):
    calls = [call("nonesuch"), call("refund", order=3), call("refund", order=1)]
    assert await run(site, *calls, tools=[refund]) == ([True, True, False], 0)


@in_loop
async def test_rules_still_compare_the_arguments_as_the_tool_receives_them(site):
    def pay(order: int) -> str:
        """Pay."""
        return "paid"

    calls, once = (
        [call("pay", order=1), call("pay", order="1")],
        rules.at_most(1, "pay", same="order"),
    )
    assert await run(site, *calls, tools=[pay], rules=[once]) == ([False, True], 0)


@in_loop
async def test_a_hook_runs_in_an_activity(site):
    outcome = await run(
        site, call("refund", order=1), tools=[refund], before_tool_call=lambda _: "No."
    )
    assert outcome == ([True], 1)


@in_loop
async def test_a_call_that_waits_for_another_is_checked_after_it(site):
    calls = [call("refund", order=1), call("refund", order=1)]
    assert await run(site, *calls, tools=[tool(refund, exclusive=True)]) == ([False, True], 1)


@in_loop
async def test_a_call_that_waits_behind_a_denied_one_is_checked_after_the_denial(site):
    deploy = tool(lambda: "live", name="deploy", needs_approval=True, exclusive=True)
    OPEN_ORDERS.add(1)
    model = scripted([call("deploy"), call("refund", order=1)], "Done.", tools=[deploy, refund])
    async with site.remote(model) as agent:
        events = record(agent)
        async for event in agent.stream("Go"):
            if event.type == "tool_approval_request":
                OPEN_ORDERS.discard(1)
                await agent.deny(event.id)
    refused = of_type(events, "turn_end")[0].tool_results[1].message
    assert refused.text.startswith("Invalid arguments")
