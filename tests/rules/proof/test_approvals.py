"""Claims that ask, and counterexamples that need somebody to answer."""

from datetime import timedelta

import pytest

from rho_fsm import Approve, external_tool, rules, tool
from rho_fsm.ledger import Ledger
from rho_fsm.testing import call
from tests.rules.proof.rig import agent_with, proof, verdict
from tests.rules.rig import results

HOUR = timedelta(hours=1)
LEAD, PROMPT_LEAD = rules.ask("lead"), rules.ask("lead", HOUR)


def pay(cents: int): ...
def look_up() -> int: ...


def is_paid(stated, role, cents):
    """Whether a payment runs once it has one approval in this role."""
    agent = agent_with([pay, look_up], stated, [call("pay", cents=cents)])
    for waiting in agent.run_sync("Go").pending:
        agent.resume_sync({waiting.id: Approve(role=role)})
    return [each.cause for each in results(agent.entries)] == ["returned"]


price = rules.latest(look_up)
NOT_OVERRULED = {
    "by the user, who was not asked about it": ("user", rules.never(pay, otherwise="ask")),
    "without a fact": (
        "lead",
        rules.only_if(pay, lambda cents, price=price: cents <= price, otherwise=LEAD),
    ),
    "without an amount": ("lead", rules.at_most(9, pay, of="cents", otherwise=LEAD)),
    "if its function fails": (
        "lead",
        rules.only_if(pay, lambda cents: 9 // (cents + 1) > 1, otherwise=LEAD),
    ),
}


@pytest.mark.parametrize(("role", "claim"), NOT_OVERRULED.values(), ids=NOT_OVERRULED)
def test_an_approval_excuses_only_what_it_could_overrule(role, claim):
    if claim.about_values:
        pytest.importorskip("z3")
    rule = rules.never(pay, otherwise=rules.ask(role))
    assert is_paid([rule], role, -1) and not is_paid([rule, claim], role, -1)
    assert verdict(agent_with([pay, look_up], [rule]), claim) == "false"


def test_a_counterexample_to_a_deadline_says_that_the_approval_is_late():
    agent = agent_with([pay], [rules.never(pay, otherwise=LEAD)])
    (found,) = proof(agent, [rules.never(pay, otherwise=PROMPT_LEAD)]).violations
    assert found.story == ["pay(cents=1), approved by lead after 1 hour"]


def test_an_approval_cannot_be_later_than_another_rules_deadline():
    stated = [rules.never(pay, otherwise=each) for each in (LEAD, rules.ask("cfo", HOUR))]
    assert verdict(agent_with([pay], stated), rules.never(pay, otherwise=PROMPT_LEAD)) != "false"


def test_a_late_approval_breaks_no_claim_whose_window_has_freed_meanwhile():
    pytest.importorskip("z3")
    agent = agent_with([pay], [rules.never(pay, otherwise=LEAD)])
    assert verdict(agent, rules.at_most(1, pay, within=HOUR, otherwise=PROMPT_LEAD)) != "false"


@pytest.mark.parametrize("nested", [True, False])
def test_only_a_nested_agent_gets_a_result_from_outside(nested):
    book = external_tool("book", "Books.", {"type": "object", "properties": {}})
    agent = agent_with([agent_with([book]).as_tool("helper", "Helps.", nested=nested)])
    assert (verdict(agent, rules.at_most(1, "book")) == "false") == nested


@pytest.mark.parametrize("read_only", [True, False])
def test_a_read_only_tool_is_never_of_unknown_outcome(read_only):
    pytest.importorskip("z3")
    past = rules.history(look_up)
    claim = rules.only_if(pay, lambda past=past: True)
    agent = agent_with([pay, tool(look_up, read_only=read_only)])
    assert (verdict(agent, claim) == "false") != read_only


def test_a_sub_agents_shared_rules_do_not_hide_a_counterexample():
    with Ledger(":memory:") as ledger:
        child = agent_with([pay], [rules.at_most(2, pay, scope="shared")], ledger=ledger)
        agent = agent_with([child.as_tool("helper", "Helps.")])
        assert verdict(agent, rules.at_most(1, pay)) == "false"
        assert verdict(agent, rules.at_most(2, pay)) == "proved"


@pytest.mark.parametrize("labels", [{}, {"account": 731}])
def test_an_example_gets_past_a_sub_agents_own_conditions(labels):
    pytest.importorskip("z3")
    account = rules.label("account")
    own = rules.only_if(pay, lambda cents, account=account: cents == account)
    child = agent_with([pay], [own], labels={"account": 731})
    stated = [rules.only_if(pay, lambda cents: cents > 0)]
    agent = agent_with([child.as_tool("helper", "Helps.")], stated, labels=labels)
    report = proof(agent, [rules.only_if(pay, lambda cents: cents < 500)])
    assert (report.undecided, report.violations[0].calls[-1]) == ([], ("pay", {"cents": 731}))
