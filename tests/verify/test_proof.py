"""Claims about an agent are proved, or get a shortest counterexample that really breaks them."""

import contextlib
import itertools
import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from statemachine import State, StateChart

from rho_fsm import Agent, RunError, rules, tool
from rho_fsm.cli import main
from rho_fsm.errors import ConfigError
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.verify import verify
from tests.rules.proof.rig import proof
from tests.rules.rig import Checkout, Shop
from tests.rules.test_batches import allows, make, one_at_a_time, stated_rules
from tests.runtime.rig import when

LOOK_FIRST = rules.requires("refund", after="look_up", same="order")
ONCE = rules.at_most(1, "refund", same="order")
NO_REPEATS = rules.at_most(2, "*", same="*", scope="prompt")
CHECKOUT = rules.machine(Checkout)


def prove(stated, claims=(), limit=200_000, output=None, **options):
    return proof(Shop(**options).agent(rules=stated, output=output), claims, limit)


@pytest.mark.parametrize(
    ("stated", "claim"),
    [
        ([CHECKOUT], rules.never("pay", after="ship")),
        ([CHECKOUT, NO_REPEATS], rules.at_most(1, "pay")),
        ([LOOK_FIRST], rules.requires("refund", after="look_up")),
        ([LOOK_FIRST, ONCE, NO_REPEATS], rules.at_most(2, "refund", same="order", scope="prompt")),
        ([LOOK_FIRST, rules.requires("ship", after="refund")], rules.requires("ship", "look_up")),
        ([rules.at_most(1, "refund")], ONCE),
        ([ONCE], rules.at_most(1, "refund", same="*")),
        ([rules.at_most(40, "refund")], rules.at_most(40, "refund", same="order")),
        ([rules.machine(Checkout, ["browsing", "shipped"])], rules.must("ship", after="pay")),
        ([rules.at_most(1, "pay", otherwise="ask")], rules.at_most(1, "pay", otherwise="ask")),
    ],
)
def test_a_true_claim_is_proved(stated, claim):
    report = prove(stated, [claim])
    assert (report.proved, report.dead_tools, report.traps) == ([claim.name], [], [])


@pytest.mark.parametrize(
    ("stated", "claim", "names"),
    [
        ([], rules.never("pay", after="ship"), "ship pay"),
        ([LOOK_FIRST], ONCE, "look_up refund refund"),
        ([rules.requires("refund", after="look_up")], LOOK_FIRST, "look_up refund"),
        ([LOOK_FIRST, ONCE], rules.at_most(3, "refund"), "look_up refund " * 4),
        ([NO_REPEATS], rules.at_most(2, "pay"), "pay pay pay"),
        ([CHECKOUT], rules.must("ship", after="pay"), "add_item pay"),
        ([rules.must("test")], rules.must("ship", after="pay"), "pay test"),
        ([rules.at_most(1, "pay", otherwise="ask")], rules.at_most(1, "pay"), "pay pay"),
    ],
)
def test_a_false_claim_gets_a_shortest_counterexample_that_a_model_can_follow(stated, claim, names):
    (found,) = prove(stated, [claim]).violations
    assert sorted(name for name, _ in found.calls) == sorted(names.split())

    def follow(enforced):
        shop = Shop()
        script = [call(name, **arguments) for name, arguments in found.calls]
        agent = shop.agent(*script, rules=enforced)
        when(agent, "tool_approval_request", lambda event: agent.approve(event.id), once=False)
        with contextlib.suppress(RunError):
            return agent.run_sync("Go").reason == "done" and len(shop.ran) == len(script)

    # The agent lets every call through and is done, which the claim, if enforced, does not allow.
    assert follow(stated) and not follow([*stated, claim])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(stated_rules, max_size=3), stated_rules)
@pytest.mark.slow
def test_the_proof_agrees_with_trying_every_short_sequence(stated, claimed):
    def breaks(calls):
        *past, last = calls
        allowed = not any(one_at_a_time(stated, [[(*each, "ok", 0) for each in calls]]))
        return allowed and not allows(claimed, [(*each, True) for each in past], *last)

    report = prove([make(n, *each) for n, each in enumerate(stated)], [make("claim", *claimed)])
    options = list(itertools.product(["add_item", "pay", "ship", "refund"], [1, 2]))
    sequences = (each for size in (1, 2, 3) for each in itertools.product(options, repeat=size))
    shortest = next((len(each) for each in sequences if breaks(each)), None)
    assert not report.undecided
    if report.violations:
        calls = [
            (name, arguments.get("order", 1)) for name, arguments in report.violations[0].calls
        ]
        assert breaks(calls) and len(calls) <= (shortest or len(calls))
    else:
        assert shortest is None


def test_a_claim_that_asks_holds_if_every_breach_needs_approval():
    claim = rules.never("pay", after="ship", otherwise="ask")
    assert prove([], [claim], pay={"needs_approval": True}).proved
    assert prove([], [claim], pay={"needs_approval": lambda call, context: True}).violations


def test_a_counterexample_tells_of_a_new_prompt():
    (found,) = prove(
        [rules.at_most(1, "pay", scope="prompt")], [rules.at_most(1, "pay")]
    ).violations
    assert str(found).splitlines()[1:] == [
        *("  1. pay()", "  2. The user sends a new message.", "  3. pay()")
    ]


def test_tools_that_can_never_run_are_named():
    circle = [LOOK_FIRST, rules.requires("look_up", after="refund"), rules.at_most(0, "edit")]
    assert prove([*circle, rules.requires("test", after="edit")]).dead_tools == [
        *("look_up", "refund", "edit", "test")
    ]


@pytest.mark.parametrize(
    ("stated", "names"),
    [
        ([rules.must("test", after="edit"), rules.at_most(1, "test")], "test edit"),
        ([rules.must("ship", after="pay"), rules.never("ship", after="refund")], "pay refund"),
        ([rules.must("ship", "pay", same="order"), rules.at_most(2, "ship")], "pay pay pay"),
        ([rules.machine(Checkout, may_end_in=["browsing", "paid"])], "add_item pay ship"),
        ([rules.must("test"), rules.at_most(0, "test")], ""),
        ([rules.must("test", after="edit"), rules.at_most(2, "*")], "edit edit"),
    ],
)
def test_a_trap_is_found_by_a_shortest_way(stated, names):
    assert len(prove(stated).traps[0].calls) == len(names.split())


@pytest.mark.parametrize(
    "stated",
    [
        [LOOK_FIRST, ONCE, rules.must("ship", after="refund", same="order")],
        [LOOK_FIRST, ONCE, rules.must("refund", after="edit")],
        [rules.must("test", after="edit"), NO_REPEATS],
        [rules.must("test", after="edit"), rules.at_most(1, "test", otherwise="ask")],
    ],
)
def test_debts_that_can_always_be_settled_are_no_trap(stated):
    report = prove(stated)
    assert (report.traps, report.undecided) == ([], [])


def test_a_rule_may_name_the_typed_result():
    class Again(StateChart):
        open, paid = State(initial=True), State()
        pay, final_result = open.to(paid), paid.to(open)

    (found,) = prove([rules.machine(Again)], [rules.at_most(1, "pay")], output=int).violations
    assert [name for name, _ in found.calls] == ["pay", "final_result", "pay"]
    (trap,) = prove([rules.never("final_result", after="refund")], output=int).traps
    assert trap.calls == [("refund", {})]


def test_a_search_that_is_too_large_says_so_and_never_passes(monkeypatch):
    monkeypatch.setattr("rho_fsm.verify._verify._MAX_STEPS", 50)
    monkeypatch.setattr("rho_fsm.rules.proof.prove.find_spec", lambda name: None)
    report = verify(Shop().agent(rules=[ONCE]), claims=[rules.at_most(99, "refund")])
    assert not (report.ok or report.complete or report.proved)
    assert "refund at most 99 times" in report.undecided[0]


WRITES = [
    *("cancel_order", "modify_address", "modify_items", "modify_payment"),
    *("exchange_items", "return_items"),
]
FINDS = ["find_by_email", "find_by_name"]
RETAIL = [
    rules.requires([*WRITES, "get_user", "get_order", "modify_user"], after=FINDS),
    rules.requires(WRITES, after="get_order", same="order_id"),
    rules.never(WRITES, after=["modify_items", "exchange_items"], same="order_id"),
]
CLAIMS = [rules.at_most(1, ["modify_items", "exchange_items"], same="order_id")]


def retail(others=3):
    names = [*WRITES, *FINDS, "get_user", "get_order", "modify_user"]

    def act(order_id: str) -> str:
        raise AssertionError("verify runs no tool")

    tools = [tool(act, name=name) for name in [*names, *map("t{}".format, range(others))]]
    return Agent("m", provider=ScriptedProvider(), tools=tools, rules=RETAIL)


@pytest.mark.slow
def test_the_search_does_not_depend_on_the_tools_that_the_rules_leave_alone():
    few, many = (verify(retail(others), claims=CLAIMS) for others in (3, 300))
    assert few.ok and (few.states, few.steps) == (many.states, many.steps)


def small():
    return Shop().agent(rules=[ONCE])


@pytest.mark.slow
def test_the_command_proves_claims_and_prints_a_counterexample():
    def run(*arguments):
        return CliRunner().invoke(main, ["verify", "--agent", f"{__name__}:small", *arguments])

    proved = run("--claims", f"{__name__}:ONCE", "--json")
    assert (proved.exit_code, json.loads(proved.stdout)["proved"]) == (0, [ONCE.name])
    false = run("--claims", f"{__name__}:LOOK_FIRST")
    assert false.exit_code == 1 and "1. refund(order=1)" in false.stdout
    wrong = run("--claims", f"{__name__}:CLAIM")
    assert wrong.exit_code == 2 and "the nearest is 'CLAIMS'" in wrong.stderr


def test_a_wrong_claim_or_subject_is_refused():
    with pytest.raises(ConfigError, match="the nearest is 'ship'"):
        verify(small(), claims=[rules.never("pay", after="shipp")])
    with pytest.raises(ConfigError, match="claims are about an agent"):
        verify(claims=[ONCE])
    with pytest.raises(ConfigError, match="an Agent or a Policy"):
        verify(small)
