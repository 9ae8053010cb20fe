"""A tree of agents is one agent to its rules."""

import pytest

from rho_fsm import Agent, Approve, ToolOutput, external_tool, rules
from rho_fsm.errors import RefusedError
from rho_fsm.messages import ToolCall
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call
from tests.rules.bank import AS_PAID, DELIVERED, Bank, resume, run, told

ONCE = rules.at_most(1, "refund", same="order_id", name="once")
LOOK, ASK = call("look_up", order_id="7"), call("helper", task="Go.")
both_ways = pytest.mark.parametrize("nested", [False, True])


def refund(cents=100, **more):
    return call("refund", order_id="7", cents=cents, **more)


def helper(tools, reply, nested, options=None, **settings):
    """A sub-agent that makes the calls of `reply` for each task, and repeats the last result."""

    def answer(request):
        return reply if request.messages[-1].role == "user" else request.messages[-1].text

    child = Agent("m", provider=ScriptedProvider(default=answer), tools=tools, **settings)
    return child.as_tool("helper", "Helps.", nested=nested, **options or {})


@both_ways
@pytest.mark.parametrize("depth", [1, 3])
def test_a_parent_and_its_children_share_one_limit(nested, depth):
    bank = Bank()
    child = helper(bank.tools, refund(seconds=1), nested)
    for _ in range(depth - 1):
        child = helper([child], [ASK, ASK], nested)
    run(bank.agent([ASK, ASK, refund(seconds=2)], ASK, tools=[child, *bank.tools], rules=[ONCE]))
    assert len(bank.paid) == 1


@both_ways
def test_rules_may_name_tools_that_only_a_child_has_and_read_its_results(nested):
    bank = Bank()
    child = helper(bank.tools, [LOOK, refund(3000, seconds=1)], nested)
    result = run(bank.agent([ASK, ASK], tools=[child], rules=[DELIVERED, AS_PAID]))
    assert bank.paid == [("7", 3000)] and "2000 of 5000 is left" in "".join(told(result))


@both_ways
def test_a_call_that_failed_makes_way_for_a_siblings(nested):
    bank = Bank()
    child = helper(bank.tools, call("look_up", order_id="none", seconds=1), nested)
    run(bank.agent([ASK, ASK], tools=[child], rules=[rules.at_most(1, "look_up")]))
    assert bank.timeline == ["look_up none starts", "look_up none ends"] * 2


def test_a_rule_about_every_tool_does_not_make_a_child_wait_for_its_own_call():
    bank = Bank()
    child = helper(bank.tools, [refund(), refund()], nested=False)
    run(bank.agent([ASK, ASK], tools=[child], rules=[rules.at_most(3, "*")]))
    assert len(bank.paid) == 1


@both_ways
def test_a_childs_own_rules_hold_as_well(nested):
    bank = Bank()
    child = helper(bank.tools, [refund(), refund()], nested, rules=[ONCE])
    run(bank.agent(ASK, ASK, tools=[child], rules=[rules.at_most(5, "refund")]))
    assert len(bank.paid) == 2


@both_ways
def test_a_childs_call_of_unknown_outcome_is_the_parents_to_resolve(nested):
    bank = Bank()
    child = helper(bank.tools, refund(breaks=True), nested)
    agent = bank.agent(ASK, ASK, "Hm.", ASK, tools=[child], rules=[ONCE])
    run(agent)
    (unknown,) = agent.unresolved
    assert (unknown.name, len(bank.paid)) == ("refund", 1)
    agent.resolve(unknown.id, happened=False)
    run(agent)
    assert len(bank.paid) == 2


@both_ways
@pytest.mark.parametrize("idempotent", [False, True])
def test_after_a_crash_at_any_point_a_child_does_not_pay_again(nested, idempotent):
    def make(bank, **settings):
        child = helper(bank.tools, refund(), nested, {"idempotent": idempotent})
        return bank.agent(ASK, tools=[child], rules=[ONCE], **settings)

    entries = run(make(Bank())).entries
    for length in range(1, len(entries)):
        started = any(getattr(e, "custom_type", "") == "rho.child_start" for e in entries[:length])
        resume(make(bank := Bank(), session=MemoryStore(entries[:length])))
        assert len(bank.paid) == (not started), length


def test_a_parents_rule_that_asks_pauses_a_nested_child_and_denies_any_other():
    asks = rules.only_if(
        "refund", lambda cents: cents < 50, otherwise=rules.ask("lead"), name="big"
    )
    bank = Bank()
    assert (
        "nobody could be asked"
        in told(run(bank.agent(ASK, tools=[helper(bank.tools, refund(), False)], rules=[asks])))[0]
    )
    deep = helper([helper(bank.tools, refund(), True)], ASK, True)
    (waiting,) = run(first := bank.agent(ASK, tools=[deep], rules=[asks])).pending
    assert (waiting.rules, waiting.roles, bank.paid) == (("big",), ("lead",), [])
    resume(
        bank.agent(tools=[deep], rules=[asks], session=first.store),
        {waiting.id: Approve(role="lead")},
    )
    assert bank.paid == [("7", 100)]


def test_a_childs_outside_call_counts_while_it_waits():
    wire, bank = external_tool("wire", "Wires.", {}), Bank()
    agent = bank.agent(
        [ASK, ASK], tools=[helper([wire], call("wire"), True)], rules=[rules.at_most(1, "wire")]
    )
    (waiting,) = run(agent).pending
    assert agent.unresolved == []
    resume(agent, {waiting.id: ToolOutput("Sent.")})
    assert agent.rule_states["wire at most once"][0].states == ("1 used",)


def test_what_a_child_makes_owed_the_parent_owes():
    bank = Bank()
    tools = [helper(bank.tools, refund(), False), *bank.tools]
    agent = bank.agent(
        ASK, "Done.", call("book"), tools=tools, rules=[rules.must("book", after="refund")]
    )
    assert (run(agent).reason, "9" in bank.orders) == ("done", True)


def test_an_approval_that_is_posted_again_pays_no_other_call():
    bank, orders = Bank(refund={"needs_approval": True}), iter("789")

    def answer(request):
        if request.messages[-1].role != "user":
            return "Done."
        return ToolCall("c", "refund", {"order_id": next(orders), "cents": 1})

    child = Agent("m", provider=ScriptedProvider(default=answer), tools=bank.tools)
    tools = [child.as_tool("helper", "Helps.", nested=True, idempotent=True)]
    (waiting,) = run(whole := bank.agent(ASK, tools=tools)).pending
    cut = len(whole.entries) + 2  # The decision and the call's second start are stored.
    resume(whole, {waiting.id: True})
    agent = bank.agent(tools=tools, session=MemoryStore(whole.entries[:cut]))
    assert resume(agent, {waiting.id: True}).pending[0].arguments["order_id"] == "8"
    with pytest.raises(RefusedError):
        resume(agent, {waiting.id: True})
    assert bank.paid == [("7", 1)]
