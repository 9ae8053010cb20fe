"""An approval covers exactly what was shown: its rules, its arguments, its role and its time."""

import time
from datetime import timedelta
from typing import Annotated
from uuid import uuid4

import pytest
from pydantic import Field

from rho_fsm import Approve, Deny, ToolContext, rules, tool
from rho_fsm.errors import RefusedError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import call
from tests.rules.bank import Bank, causes, resume, run, told


def refund(cents):
    return call("refund", order_id="7", cents=cents)


def edit(cents, **who):
    return Approve({"order_id": "7", "cents": cents}, **who)


def over(cents, role=None, **more):
    asks = rules.ask(role, **more)
    return rules.only_if(
        "refund", lambda cents, most=cents: cents <= most, otherwise=asks, name=f"over {cents}"
    )


def test_all_the_rules_that_a_call_breaks_are_shown():
    events, agent = [], Bank().agent(refund(500), rules=[over(10), over(100), over(1000)])
    agent.subscribe(lambda _, event: event.type == "tool_approval_request" and events.append(event))
    (waiting,) = run(agent).pending
    assert waiting.rules == events[0].rules == ("over 10", "over 100")
    assert (waiting.rule, waiting.since) == ("over 10; over 100", events[0].since)


def test_an_edit_that_breaks_another_rule_is_asked_about_again():
    bank = Bank()
    agent = bank.agent(refund(50), rules=[over(10), over(100)])
    (again,) = resume(agent, {run(agent).pending[0].id: edit(500)}).pending
    assert (again.rules, again.arguments["cents"], bank.paid) == (("over 10", "over 100"), 500, [])
    resume(bank.agent(rules=[over(10), over(100)], session=agent.store), {again.id: True})
    assert bank.paid == [("7", 500)]


def test_an_answer_that_came_before_its_request_overrules_nothing():
    bank = Bank(refund={"needs_approval": True})
    entries = run(bank.agent(refund(50), rules=[over(10)])).entries
    reopened = bank.agent(rules=[over(10)], session=MemoryStore(entries[:2]))
    (waiting,) = resume(reopened, {reopened.pending[0].id: True}).pending
    assert (waiting.rules, bank.paid) == (("over 10",), [])


def test_a_paused_call_is_asked_about_again_under_a_new_rule_and_then_runs():
    bank = Bank(refund={"needs_approval": True})
    run(first := bank.agent(refund(50)))
    agent = bank.agent(rules=[over(10)], session=first.store)
    (waiting,) = resume(agent).pending
    resume(agent, {waiting.id: True})
    assert (waiting.rules, bank.paid) == (("over 10",), [("7", 50)])


def test_two_roles_must_both_sign_and_the_tool_learns_who():
    signed = []

    def pay(cents: int, context: ToolContext) -> None:
        signed.extend((each.by, each.role) for each in context.approvals)

    settings = {
        "tools": [tool(pay, name="refund")],
        "rules": [over(10, "lead"), over(100, "finance")],
    }
    agent = Bank().agent(call("refund", cents=500), **settings)
    (waiting,) = run(agent).pending
    for wrong in (True, Approve(role="user")):
        with pytest.raises(RefusedError, match="needs approval by 'lead' and 'finance'"):
            resume(agent, {waiting.id: wrong})
    assert resume(agent, {waiting.id: Approve(by="a", role="lead")}).pending[0].roles == (
        "finance",
    )
    agent = Bank().agent(session=agent.store, **settings)
    with pytest.raises(RefusedError, match="needs approval by 'finance'"):
        resume(agent, {waiting.id: Approve(by="a", role="lead")})
    resume(agent, {waiting.id: Approve(by="b", role="finance")})
    assert signed == [("a", "lead"), ("b", "finance")]


@pytest.mark.parametrize("live", [False, True])
def test_an_edit_withdraws_the_earlier_signatures(live):
    bank, asked = Bank(), []
    agent = bank.agent(refund(500), rules=[over(10, "lead"), over(100, "finance")])
    answers = [Approve(role="lead"), edit(900, role="finance"), Approve(role="lead")]

    def answer(_, event):
        if event.type == "tool_approval_request":
            asked.append((event.roles, event.arguments["cents"]))
            if live:
                each = answers.pop(0)
                agent.approve(event.id, each.arguments, role=each.role)

    agent.subscribe(answer)
    run(agent)
    while agent.pending:
        resume(agent, {agent.pending[0].id: answers.pop(0)})
    assert asked == [(("lead", "finance"), 500), (("finance",), 500), (("lead",), 900)]
    assert bank.paid == [("7", 900)]


def test_an_agent_without_the_rule_still_waits_for_its_role():
    bank = Bank()
    run(first := bank.agent(refund(50), rules=[over(10, "lead")]))
    (waiting,) = resume(bank.agent(session=first.store)).pending
    assert (waiting.roles, bank.paid) == (("lead",), [])


def test_past_its_deadline_a_call_cannot_be_approved_and_the_model_is_told():
    bank = Bank()
    agent = bank.agent(refund(50), rules=[over(10, "lead", expires=timedelta(milliseconds=1))])
    asked = []
    agent.subscribe(lambda _, event: event.type == "tool_approval_request" and asked.append(event))
    agent.run_sync("Go.")
    time.sleep(0.01)
    assert agent.pending == []
    with pytest.raises(RefusedError, match="expired"):
        agent.resume_sync({asked[0].id: Approve(role="lead")})
    result = agent.run_sync("Any news?")
    assert (causes(result), "expired" in told(result)[0], bank.paid) == (["expired"], True, [])


@pytest.mark.parametrize(("role", "stays"), [("lead", True), ("user", False), (None, False)])
def test_a_new_message_does_not_cancel_what_another_role_must_decide(role, stays):
    bank = Bank()
    agent = bank.agent(refund(50), rules=[over(10, role)])
    (waiting,) = run(agent).pending
    assert run(agent, "Any news?").pending == [waiting] * stays
    if stays:
        resume(agent, {waiting.id: Deny("No.")})
    assert bank.model.requests[-1].messages[-1].text == "Any news?"


def test_the_tool_gets_the_very_values_that_were_shown_and_judged():
    got = []

    def pay(key: Annotated[str, Field(default_factory=lambda: uuid4().hex)]) -> None:
        got.append(key)

    settings = {"tools": [tool(pay, needs_approval=True)]}
    (waiting,) = run(first := Bank().agent(call("pay"), **settings)).pending
    resume(Bank().agent(session=first.store, **settings), {waiting.id: True})
    assert got == [waiting.arguments["key"]]


def test_a_second_signer_does_not_approve_an_edit_that_they_never_saw():
    both = [rules.never("refund", otherwise=rules.ask(role), name=role) for role in ("a", "b")]
    bank = Bank()
    agent = bank.agent(call("refund", order_id="7", cents=100), rules=both)
    (first,) = run(agent).pending
    edit = Approve({"order_id": "7", "cents": 5000}, role="a", shown=first)
    (second,) = resume(agent, {first.id: edit}).pending
    with pytest.raises(RefusedError, match="has changed since it was shown"):
        resume(agent, {first.id: Approve(role="b", shown=first)})
    assert not bank.paid
    resume(agent, {first.id: Approve(role="b", shown=second)})
    assert bank.paid == [("7", 5000)]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("role", "who"), [("lead", "A reviewer"), ("user", "The user")])
def test_the_model_is_not_told_that_the_user_made_a_leads_decision(role, who, nested):
    def told_after(answer):
        bank = Bank()
        agent, model = bank.agent(refund(50), rules=[] if nested else [over(10, role)]), bank.model
        if nested:
            tools = [agent.as_tool("clerk", "Refunds.", nested=True)]
            agent = bank.agent(call("clerk", task="Go."), tools=tools, rules=[over(10, role)])
        (waiting,) = run(agent).pending
        resume(agent, {waiting.id: answer})
        return model.requests[-1].messages[-1].text

    assert told_after(Deny("No.")) == f"{who} denied this call: No."
    assert told_after(edit(5, role=role)).startswith(f"[{who} changed this call's arguments")
