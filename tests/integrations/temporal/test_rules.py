"""Conditions, sub-agents and late results work on Temporal as they do on asyncio."""

import pytest

pytest.importorskip("temporalio")

from rho_fsm import Agent, Approve, Policy, ToolOutput, external_tool, rules
from rho_fsm.errors import ConfigError
from rho_fsm.testing import ScriptedProvider, assert_valid, call
from tests.integrations.temporal.rig import in_loop, record
from tests.rules.bank import AS_PAID, DELIVERED, Bank, causes
from tests.rules.test_trees import ASK, LOOK, helper, refund

pytestmark = pytest.mark.slow


@in_loop
async def test_conditions_read_whole_results_and_roles_sign(site):
    big = rules.only_if("refund", lambda cents: cents < 2500, otherwise=rules.ask("lead"))
    bank, script = Bank(), [LOOK, refund(3000), refund(2400), refund(2000)]
    served = bank.agent(script, rules=[DELIVERED, AS_PAID, big], policy=Policy(max_tool_output=9))
    async with site.remote(served) as agent:
        events = record(agent)
        (waiting,) = (await agent.run("Go.")).pending
        assert (await agent.pending(), waiting.roles) == ([waiting], ("lead",))
        result = await agent.resume({waiting.id: Approve(role="lead")})
        assert (await agent.rule_states())["as paid"][0].states == ("5000 used",)
    assert causes(result) == ["returned", "returned", "refused", "returned"]
    assert bank.paid == [("7", 3000), ("7", 2000)]
    assert_valid(events)


@pytest.mark.parametrize("nested", [False, True])
@in_loop
async def test_a_parent_and_two_children_share_one_limit(site, nested):
    bank = Bank()
    child = helper(bank.tools, [LOOK, refund(3000, seconds=0.3, breaks=True)], nested)
    async with site.remote(bank.agent([ASK, ASK], tools=[child], rules=[AS_PAID])) as agent:
        assert (await agent.run("Go.")).reason == "done"
        assert [each.name for each in await agent.unresolved()] == ["refund"]
    assert bank.paid == [("7", 3000)]


@in_loop
async def test_a_late_result_passes_the_hook_and_reaches_the_model(site):
    bank, job = Bank(), external_tool("job", "Takes hours.", {})
    served = bank.agent(call("job"), tools=[job], after_tool_call=lambda *_: ToolOutput("***"))
    async with site.remote(served) as agent:
        (waiting,) = (await agent.run("Go.")).pending
        await agent.run("Any news?")
        await agent.resume({waiting.id: ToolOutput("SECRET")})
        assert await agent.unresolved() == []
    assert bank.model.requests[-1].messages[-1].text.endswith("***")


@in_loop
async def test_each_session_has_the_labels_of_its_first_client(site, tmp_path):
    customer, bank = rules.label("customer"), Bank()
    once = rules.at_most(1, "refund", same=customer, scope="shared")
    not_c3 = rules.only_if("refund", lambda who=customer: who != "c3")
    provider = ScriptedProvider([], default=lambda r: refund(1) if len(r.messages) == 1 else "Ok.")
    served = Agent(
        "scripted",
        provider=provider,
        tools=bank.tools,
        rules=[once, not_c3],
        labels={"customer": ""},
        ledger=tmp_path / "ledger",
    )
    async with site.remote(served) as nameless:
        with pytest.raises(ConfigError, match="labels="):
            await nameless.run("Go.")
        found = []
        for who in ("c1", "c2", "c3", "c1"):
            async with site.connect(labels={"customer": who}) as agent:
                found += causes(await agent.run("Go."))
        async with site.connect(agent.session_id) as later:
            assert (await later.run("Thanks.")).reason == "done"
        async with site.connect(agent.session_id, labels={"customer": "c2"}) as other:
            with pytest.raises(ConfigError, match="'c1'"):
                await other.run("Go.")
    assert found == ["returned", "returned", "refused", "refused"]
