"""A limit holds when the program changes, and when another program answers its calls."""

import asyncio
from datetime import timedelta
from typing import Annotated

import pydantic
import pytest

from rho_fsm import Agent, Approve, RunError, rules, tool
from rho_fsm.base import times
from rho_fsm.errors import RefusedError
from rho_fsm.events import ToolApprovalRequest
from rho_fsm.ledger import Ledger
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.verify import verify


def pay(customer: str, cents: int): ...


@tool(name="pay")
def renamed_pay(client: str, cents: int): ...


def cap(same="customer", of="cents", **options):
    return rules.at_most(100, "pay", of=of, same=same, scope="shared", **options)


def agent_with(tool, stated, *script, **options):
    provider = ScriptedProvider(script, default="Done.")
    return Agent("m", provider=provider, tools=[tool], rules=stated, **options)


def last_result(agent):
    messages = [entry.message for entry in agent.entries if entry.type == "message"]
    return [each for each in messages if each.role == "toolResult"][-1]


def paying(tool, rule, arguments, cents=60, **options):
    agent = agent_with(tool, [rule], call("pay", cents=cents, **arguments), **options)
    agent.run_sync("Pay.")
    return last_result(agent).cause


def test_a_renamed_key_stops_payments_until_the_earlier_calls_are_rewritten(ledger, caplog):
    def rename(call):
        if "customer" in call.arguments:
            call.arguments["client"] = call.arguments.pop("customer")

    def new(client):
        return paying(renamed_pay, cap("client"), {"client": client}, ledger=ledger)

    for old, other in ("ab", "cd"):  # The second time, an old program runs beside the new one.
        assert paying(pay, cap(), {"customer": old}, ledger=ledger) == "returned"
        assert new(old) == "unavailable" and "needs 'client'" in caplog.text
        assert ledger.rewrite(rename) == 1
        assert (new(old), new(other)) == ("refused", "returned")
        ledger.rewrite(lambda call: call.arguments.setdefault("customer", call.arguments["client"]))
        ledger.prune(before=times.to_datetime(times.now() + 1))


@pytest.mark.parametrize(("hours", "cause"), [(1, "unavailable"), (25, "returned")])
def test_a_call_without_a_new_label_is_in_the_way_while_it_would_count(ledger, hours, cause):
    paying(pay, cap(), {"customer": "a"}, ledger=ledger)
    daily, now = cap(rules.label("who"), within=timedelta(days=1)), times.now()
    token = times.CLOCK.set(lambda: now + hours * 3_600_000)
    try:
        assert paying(pay, daily, {"customer": "a"}, ledger=ledger, labels={"who": "a"}) == cause
    finally:
        times.CLOCK.reset(token)


def test_in_one_session_a_call_without_the_new_key_may_be_about_any():
    session = MemoryStore()
    paying(pay, rules.at_most(1, pay, same="customer"), {"customer": "a"}, session=session)
    once = rules.at_most(1, pay, same="client")
    agent = agent_with(renamed_pay, [once], call("pay", client="a", cents=1), session=session)
    agent.run_sync("Pay.")
    assert "An earlier call to pay lacks the argument" in last_result(agent).text


@pytest.mark.parametrize("of", ["cents", lambda cents: cents])
def test_a_new_validator_does_not_make_less_of_what_was_paid(ledger, of):
    @tool(name="pay")
    def clamped(
        customer: str, cents: Annotated[int, pydantic.AfterValidator(lambda c: min(c, 40))]
    ):
        pass

    assert paying(pay, cap(of=of), {"customer": "a"}, 100, ledger=ledger) == "returned"
    assert paying(clamped, cap(of=of), {"customer": "a"}, ledger=ledger) == "refused"


@pytest.mark.parametrize("nested", [False, True])
def test_only_an_agent_with_the_shared_rules_and_their_ledger_can_approve(ledger, nested):
    session, paid = MemoryStore(), []

    @tool(needs_approval=True)
    def pay(customer: str, cents: int):
        paid.append(cents)

    def office(stated, ledger, *script):
        child = agent_with(pay, [], *script).as_tool("ask", "Ask.", nested=True)
        script = [call("ask", task="Pay.")] if nested and script else script
        return agent_with(child if nested else pay, stated, *script, session=session, ledger=ledger)

    (waiting,) = office([cap()], ledger, call("pay", customer="a", cents=9)).run_sync("Pay").pending
    other, answer = Ledger(":memory:"), {waiting.id: Approve()}
    for its_ledger in (None, ledger):
        with pytest.raises(RefusedError, match="same rules= and ledger="):
            office([], its_ledger).resume_sync(answer)
    for _ in range(2):
        office([cap()], other).resume_sync()
        with pytest.raises(RunError, match="does not list it"):
            office([cap()], other).resume_sync(answer)
    assert (paid, other.waiting(), len(ledger.waiting())) == ([], [], 1)
    office([cap()], ledger).resume_sync(answer)
    assert (paid, ledger.waiting()) == ([9], [])


def test_an_agent_without_the_shared_rules_cannot_approve_during_its_run_either(ledger):
    gated, session = tool(pay, needs_approval=True), MemoryStore()
    script = call("pay", customer="a", cents=9)
    agent_with(gated, [cap()], script, session=session, ledger=ledger).run_sync("Pay")
    office = agent_with(gated, [], session=session)

    async def main():
        async for event in office.stream_resume(wait_for_approval=True):
            if isinstance(event, ToolApprovalRequest):
                with pytest.raises(RefusedError, match="same rules= and ledger="):
                    office.approve(event.id)
                office.deny(event.id)

    asyncio.run(main())
    assert last_result(office).cause == "denied"


def test_an_approval_from_before_a_crash_lets_no_agent_without_the_rules_pay(ledger):
    asking = tool(pay, needs_approval=True)
    agent = agent_with(asking, [cap()], call("pay", customer="a", cents=9), ledger=ledger)
    agent.resume_sync({agent.run_sync("Pay").pending[0].id: True})
    kinds = [getattr(entry, "custom_type", "") for entry in agent.entries]
    crashed = MemoryStore(agent.entries[: kinds.index("rho.approval") + 1], agent.session_id)
    with pytest.raises(RefusedError, match="same rules= and ledger="):
        agent_with(asking, [], session=crashed).resume_sync()


def test_verify_passes_a_shared_limit_that_reads_a_read_only_tool():
    @tool(read_only=True)
    def look_up(customer: str) -> int:
        return 100

    paid = rules.latest(look_up, same="customer")
    rule = rules.at_most(lambda paid=paid: paid, pay, of="cents", same="customer", scope="shared")
    given = {"tools": [look_up, pay], "rules": [rule], "ledger": Ledger(":memory:")}
    assert verify(Agent("m", provider=ScriptedProvider(), **given)).violations == []
