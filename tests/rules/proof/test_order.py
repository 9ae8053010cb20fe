"""The prover of order follows the engine on absent arguments, results, roles and sub-agents."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Literal

import pytest
from msgspec import Meta
from pydantic import AfterValidator

from rho_fsm import external_tool, rules, tool
from rho_fsm.verify import verify
from tests.rules.proof.rig import agent_with, proof, verdict
from tests.rules.rig import Shop

ONCE = rules.at_most(1, "refund", same="order")
LOOK_FIRST = rules.requires("refund", after="look_up", same="order")


def look_up(order: int) -> str: ...
def refund(order: int) -> str: ...
def receipt(order: int) -> str: ...


def declared(name, order=None, **more):
    properties = {"order": order} if order else {}
    return external_tool(name, "", {"type": "object", "properties": properties, **more})


@pytest.mark.parametrize(
    ("order", "more", "expected"),
    [
        ({"type": "string"}, {}, "false"),
        ({"type": "string", "default": None}, {}, "false"),  # This default is left out.
        ({"type": "string"}, {"required": ["order"]}, "proved"),
    ],
)
@pytest.mark.parametrize(
    ("stated", "claim"),
    [
        (rules.at_most(1, "*", same="order"), ONCE),
        (rules.requires("*", after="look_up", same="order"), LOOK_FIRST),
    ],
)
def test_a_wildcard_misses_a_call_that_lacks_the_argument(order, more, expected, stated, claim):
    assert (
        verdict(agent_with([look_up, declared("refund", order, **more)], [stated]), claim)
        == expected
    )


def test_an_open_schema_takes_arguments_that_it_does_not_declare():
    stated = [rules.at_most(1, "refund", same="*")]
    for is_open, expected in ((True, "false"), (False, "proved")):
        paying = declared(
            "refund", {"type": "integer"}, required=["order"], additionalProperties=is_open
        )
        assert verdict(agent_with([paying], stated), ONCE) == expected
        tools = [refund, declared("note", additionalProperties=is_open)]
        claim = rules.at_most(1, "*", same="order")
        assert verdict(agent_with(tools, [ONCE]), claim) == expected


def test_a_number_and_its_text_are_one_value():
    def cancel(order: str): ...

    claim = rules.never("refund", after="cancel", same="order")
    (found,) = proof(agent_with([refund, cancel]), [claim]).violations
    assert found.calls == [("cancel", {"order": "1"}), ("refund", {"order": 1})]


@pytest.mark.slow
def test_an_external_tool_under_a_limit_verifies():
    paying = declared("refund", {"type": "integer"}, required=["order"])
    assert verify(agent_with([paying], [ONCE]), claims=[ONCE]).ok


def test_a_rule_about_the_typed_result_proves_what_must_come_before_it():
    rule, claim = rules.requires("final_result", after="look_up"), rules.must("look_up")
    report = verify(agent_with([look_up], [rule], output=int), claims=[claim, rule])
    assert report.ok and report.proved == [claim.name, rule.name]
    assert verdict(agent_with([look_up], [rule], output=int | str), claim) == "false"
    assert verdict(agent_with([look_up], output=int), rule) == "false"


def test_a_failed_call_counts_as_read():
    claim = rules.never("pay", after_reading="look_up")
    (found,) = proof(Shop().agent(rules=[rules.never("pay", "look_up")]), [claim]).violations
    assert found.story == ["look_up() fails", "pay()"]
    assert verdict(Shop().agent(rules=[claim]), rules.never("pay", "look_up")) == "proved"


def test_an_undoing_call_that_lacks_the_key_reaches_every_key():
    def edit() -> str: ...

    tools, fresh = [look_up, refund, edit], {"after": "look_up", "since": "edit"}
    keyed = rules.requires("refund", **fresh, same="order")
    assert verdict(agent_with(tools, [keyed]), keyed) == "proved"
    assert verdict(agent_with(tools, [keyed]), LOOK_FIRST) == "proved"
    (found,) = proof(agent_with(tools, [LOOK_FIRST]), [keyed]).violations
    assert [name for name, _ in found.calls] == ["look_up", "edit", "refund"]


@dataclass
class Booking:
    order: int
    seats: int


def test_a_key_may_come_from_a_result():
    def book() -> Booking: ...

    agent = agent_with([book, refund, look_up], [rules.requires("refund", "book", same="order")])
    report = proof(agent, [LOOK_FIRST, rules.requires("refund", after="book")])
    assert (len(report.proved), report.dead_tools) == (1, [])
    assert report.violations[0].results[0] == {"order": 1, "seats": 1}


HOUR = timedelta(hours=1)


@pytest.mark.parametrize(
    ("asked", "claimed", "expected"),
    [
        (rules.ask("lead"), rules.ask("lead"), "proved"),
        (rules.ask("lead"), rules.ask(), "proved"),
        (rules.ask("user"), rules.ask("lead"), "false"),
        (rules.ask(), rules.ask("lead"), "false"),
        (rules.ask("lead"), rules.ask("lead", HOUR), "false"),
        (rules.ask("lead", HOUR), rules.ask("lead", 2 * HOUR), "proved"),
    ],
)
def test_a_claim_that_asks_a_role_needs_that_role(asked, claimed, expected):
    agent = agent_with([tool(refund, needs_approval=True)], [rules.never(refund, otherwise=asked)])
    assert verdict(agent, rules.never(refund, otherwise=claimed)) == expected


@pytest.mark.slow
def test_a_counterexample_follows_a_sub_agents_own_rules():
    helper = agent_with([look_up, refund], [LOOK_FIRST, ONCE]).as_tool("helper", "Helps.")
    (found,) = proof(agent_with([helper]), [ONCE]).violations
    assert [name for name, _ in found.calls] == ["helper", "look_up", "refund"] * 2
    assert verdict(agent_with([helper], [ONCE]), ONCE) == "proved"
    # It is true, since only the sub-agent refunds, and no unreal story says otherwise.
    assert verdict(agent_with([helper]), LOOK_FIRST) != "false"


def test_tools_of_one_name_may_differ():
    helper = agent_with([refund]).as_tool("helper", "Helps.")
    agent = agent_with([tool(refund, needs_approval=True), helper])
    (found,) = proof(agent, [rules.never("refund", otherwise="ask")]).violations
    assert found.story[-1] == "helper > refund(order=1)"


def test_a_counterexample_has_arguments_that_the_tool_takes():
    def coded(
        order: Annotated[str, Meta(pattern=r"^#W\d{7}$")], cents: Annotated[int, Meta(ge=50)]
    ): ...

    def never_valid(value):
        raise ValueError("no such order")

    def picky(order: Annotated[int, AfterValidator(never_valid)]): ...

    claim = rules.at_most(1, "refund")
    (found,) = proof(agent_with([tool(coded, name="refund")], [ONCE]), [claim]).violations
    assert found.calls[1] == ("refund", {"order": "#W2222222", "cents": 50})
    assert verdict(agent_with([tool(picky, name="refund")], [ONCE]), claim) == "undecided"


@pytest.mark.parametrize("budget", [20, 1000])
def test_the_trap_of_a_budget_is_found(budget):
    owed = rules.must("receipt", after="refund", same="order")
    stated = [LOOK_FIRST, ONCE, owed, rules.at_most(budget, "*", scope="prompt")]
    report = proof(agent_with([look_up, refund, receipt], stated), [ONCE])
    assert (report.proved, report.undecided) == ([ONCE.name], [])
    assert len(report.traps[0].calls) <= budget and report.steps < 5_000


def test_a_debt_that_no_call_can_name_is_a_trap():
    def pay(order: int | None = None): ...

    (trap,) = proof(agent_with([pay, receipt], [rules.must(receipt, pay, same="order")])).traps
    assert trap.calls == [("pay", {})]


def test_no_trap_is_reported_that_needs_more_values_than_there_are():
    def pay(order: Literal["a", "b"]): ...
    def ship(order: Literal["a", "b"]): ...

    stated = [rules.must(ship, pay, same="order"), rules.at_most(2, ship)]
    traps = proof(agent_with([pay, ship], stated), limit=5_000).traps
    assert traps and all("ship" in dict(trap.calls) for trap in traps)


def test_a_rule_that_the_others_imply_is_named_once():
    again = rules.at_most(1, "refund", same="order", name="again")
    assert proof(agent_with([look_up, refund], [ONCE, LOOK_FIRST, again])).warnings == [
        'The other rules imply "again".'
    ]


def test_importing_rules_loads_no_prover():
    code = "import sys, rho_fsm.rules; assert not {'z3', 'rho_fsm.rules.proof'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
