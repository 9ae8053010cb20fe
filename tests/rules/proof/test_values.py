"""Claims about values, sums, windows and several sessions."""

import enum
import importlib.util
import random
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from annotated_types import Gt
from msgspec import Meta
from pydantic import AfterValidator, BaseModel, Field, field_validator

from rho_fsm import external_tool, rules, tool
from rho_fsm.rules import only_if
from rho_fsm.rules.proof import prove
from rho_fsm.testing import call
from rho_fsm.verify import verify
from tests.rules.proof.rig import agent_with, proof, verdict
from tests.rules.proof.table import (
    DAY,
    HOUR,
    HOURLY,
    MINUTE,
    ONCE,
    ONCE_EVER,
    PAID,
    ROWS,
    SMALL,
    TOOLS,
    Order,
    eligible,
    in_all,
    look_up,
    order,
    refund,
    times,
)
from tests.rules.rig import results

pytest.importorskip("z3")

customer = rules.label("customer")


@pytest.mark.parametrize(("tools", "stated", "claim", "expected"), ROWS.values(), ids=ROWS)
def test_the_table_of_claims(tools, stated, claim, expected):
    report = proof(agent_with(tools, stated), [claim])
    assert (len(report.proved), len(report.violations)) == (
        expected == "proved",
        expected == "false",
    )
    assert not (report.undecided or report.dead_tools or report.warnings)


def test_a_counterexample_breaks_its_claim_in_a_real_run():
    tools, stated, claim, _ = ROWS["the same, twice"]
    (found,) = proof(agent_with(tools, stated), [claim]).violations
    assert [name for name, _ in found.calls] == ["look_up", "refund", "refund"]
    paid = []

    def look_up(order_id: str) -> Order:
        return Order(**found.results[0])

    def refund(order_id: str, cents: int) -> str:
        paid.append(cents)

    agent_with([look_up, refund], stated, [call(n, **a) for n, a in found.calls]).run_sync("Go")
    assert sum(paid) > found.results[0]["cents"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stated", "claim", "calls"),
    [
        ([SMALL, times(1000)], in_all(499_999), 1000),
        ([HOURLY], rules.at_most(71, refund, within=DAY), 72),
    ],
)
def test_a_high_limit_is_passed_by_a_long_story(stated, claim, calls):
    (found,) = proof(agent_with(TOOLS, stated), [claim]).violations
    assert len(found.calls) == calls and len(str(found).splitlines()) < 100


def edit(order_id: str) -> Order: ...


fresh = rules.latest(look_up, same="order_id", since=edit)
past = rules.history(refund, same="order_id")
LEAD = rules.ask("lead")
ASKS_LEAD = only_if(refund, lambda cents: cents <= 50, otherwise=LEAD)


def recently(within):
    return rules.requires(refund, after=look_up, same="order_id", within=within)


@pytest.mark.parametrize(
    ("stated", "claim", "expected"),
    [
        ([HOURLY], rules.at_most(72, refund, within=DAY), "proved"),
        ([recently(MINUTE)], recently(HOUR), "proved"),
        ([recently(HOUR)], recently(MINUTE), "false"),
        ([recently(HOUR)], rules.requires(refund, after=look_up), "proved"),
        ([PAID], rules.requires(refund, after=look_up, same="order_id"), "proved"),
        ([PAID], only_if(refund, lambda cents, order=fresh: cents <= order.cents), "false"),
        (
            [only_if(refund, lambda cents, order=fresh: cents <= order.cents > 0)],
            only_if(refund, lambda cents, order=order: cents <= order.cents),
            "proved",
        ),
        ([only_if(refund, lambda past=past: len(past) < 3)], times(3), "proved"),
        ([only_if(refund, lambda past=past: len(past) < 3)], times(2), "false"),
        ([in_all(100)], only_if(refund, lambda cents: 0 <= cents <= 100), "proved"),
        ([only_if(refund, lambda cents: cents <= 5), ONCE], in_all(5), "false"),  # It is negative.
        ([ASKS_LEAD], only_if(refund, lambda cents: cents <= 90, otherwise=LEAD), "proved"),
        ([ASKS_LEAD], only_if(refund, lambda cents: cents <= 90), "false"),
        (
            [ASKS_LEAD],
            only_if(refund, lambda cents: cents <= 90, otherwise=rules.ask("cfo")),
            "false",
        ),
        (
            [rules.never(refund, unless=lambda cents: cents < 9)],
            only_if(refund, lambda cents: cents < 10),
            "proved",
        ),
        (
            [rules.requires(refund, look_up, unless=lambda cents: cents == 77)],
            rules.requires(refund, look_up),
            "false",
        ),
        ([only_if(refund, lambda cents: cents == 77)], rules.must(edit, after=refund), "false"),
        (
            [only_if(refund, lambda cents: cents / 100 <= 50)],
            only_if(refund, lambda cents: cents <= 5000),
            "proved",
        ),
    ],
)
def test_claims_about_facts_windows_and_approvals(stated, claim, expected):
    assert verdict(agent_with([*TOOLS, edit], stated), claim) == expected


def each_customer(limit, **options):
    return rules.at_most(limit, refund, same=customer, scope="shared", **options)


LOOKED_ANYWHERE = rules.requires(refund, after=look_up, same="order_id", scope="shared")
LOOKED_HERE = rules.requires(refund, after=look_up, same="order_id")


@pytest.mark.parametrize(
    ("stated", "claim", "expected"),
    [
        ([ONCE_EVER], ONCE_EVER, "proved"),
        ([ONCE_EVER], ONCE, "proved"),
        ([each_customer(3), SMALL], each_customer(1500, of="cents"), "proved"),
        ([each_customer(3)], rules.at_most(3, refund), "proved"),
        ([each_customer(1)], ONCE_EVER, "false"),
        ([LOOKED_HERE], LOOKED_ANYWHERE, "proved"),
        pytest.param([LOOKED_ANYWHERE], LOOKED_HERE, "false", marks=pytest.mark.slow),
        ([], only_if(refund, lambda me=customer: me == "c7"), "false"),
    ],
)
def test_claims_across_sessions(tmp_path, stated, claim, expected):
    agent = agent_with(TOOLS, stated, labels={"customer": "c7"}, ledger=tmp_path / "ledger")
    report = proof(agent, [claim])
    assert verdict(agent, claim) == expected and not report.undecided
    assert report.shared == (report.proved if claim.scope == "shared" else [])


class Tier(enum.Enum):
    GOLD, PLAIN = "gold", "plain"


class Checked(BaseModel):
    cents: int = Field(gt=0)


class Changed(Checked):
    @field_validator("cents")
    @classmethod
    def negate(cls, value):
        return -value


@dataclass
class Unchecked:
    cents: Annotated[int, Gt(0)]  # Nothing reads this note in a result.


def with_hint(hint, *default):
    def refund(value): ...

    refund.__annotations__, refund.__defaults__ = {"value": hint}, default
    return refund


def with_schema(schema, **root):
    properties = {"value": schema} if schema else {}
    return external_tool("refund", "", {"properties": properties, "required": ["value"], **root})


POSITIVE = only_if("refund", lambda value: value > 0)
HAS_CENTS = only_if("refund", lambda value: value.cents > 0)


@pytest.mark.parametrize(
    ("paying", "claim", "is_true"),
    [
        (with_hint(Annotated[float, Meta(ge=0.01)]), POSITIVE, True),
        (with_hint(Annotated[Decimal, Field(gt=0)]), POSITIVE, True),
        (with_hint(Annotated[int, Gt(0)], 0), POSITIVE, False),
        (with_hint(Annotated[int, Gt(0)] | None), POSITIVE, False),
        (with_hint(Annotated[int, Gt(0), AfterValidator(lambda n: -n)]), POSITIVE, False),
        (with_hint(Literal[1, 2]), POSITIVE, True),
        (with_hint(Checked), HAS_CENTS, True),
        (with_hint(Changed), HAS_CENTS, False),
        (with_hint(Tier), only_if("refund", lambda value: value in (Tier.GOLD, Tier.PLAIN)), True),
        (with_hint(Tier), only_if("refund", lambda value: value in ("gold", "plain")), False),
        (
            with_hint(Annotated[list[int], Meta(max_length=3)]),
            only_if("refund", lambda value: len(value) < 4),
            True,
        ),
        (with_schema({"type": "integer", "minimum": 1}), POSITIVE, True),
        (with_schema({"type": "number", "minimum": 0}), POSITIVE, False),
        (with_schema({"minimum": 1}), POSITIVE, False),
        (
            with_schema(
                None, anyOf=[{"properties": {"value": {"type": "integer", "minimum": 1}}}, {}]
            ),
            POSITIVE,
            False,
        ),
    ],
)
def test_only_what_a_type_really_checks_is_used(paying, claim, is_true):
    assert (verdict(agent_with([paying]), claim) == "proved") == is_true


@pytest.mark.parametrize(("returned", "expected"), [(Checked, "proved"), (Unchecked, "false")])
def test_a_results_bound_counts_only_if_it_is_checked(returned, expected):
    def look_up(order_id: str) -> returned: ...

    stated = [only_if(refund, lambda order=order: order.cents < 9)]
    claim = only_if(refund, lambda order=order: order.cents > 0)
    assert verdict(agent_with([look_up, refund], stated), claim) == expected


def test_a_result_without_a_type_is_json():
    def look_up(order_id: str): ...

    @only_if(refund)
    def delivered(cents, order=order):
        if order.get("status") != "delivered":
            return f"It is {order.get('status')}."
        return cents <= order["cents"]

    agent = agent_with([look_up, refund], [delivered])
    assert (
        verdict(agent, only_if(refund, lambda cents, order=order: cents - 1 < order["cents"]))
        == "proved"
    )
    (found,) = proof(agent, [SMALL]).violations
    assert found.results[0]["status"] == "delivered"


def test_a_text_is_not_a_result_of_a_type_that_only_holds_texts():
    def look_up(order_id: str) -> dict[str, int]:
        return "no such order"

    rule, script = (
        only_if(refund, lambda order=order: len(order) > 1),
        [call("look_up", order_id="1")],
    )
    agent = agent_with([look_up, refund], [rule], [*script, call("refund", order_id="1", cents=1)])
    assert "not of its type" in results(agent.run_sync("Go").entries)[-1].text


@dataclass
class Priced:
    total: float


def test_a_sum_of_floats_is_proved_as_the_engine_counts_it():
    def look_up(order_id: str) -> Priced: ...
    def refund(order_id: str, amount: float) -> str: ...

    stated = [only_if(refund, lambda amount, order=order: 0 < amount <= order.total), ONCE]
    claim = rules.at_most(lambda order=order: order.total, refund, "amount", same="order_id")
    assert verdict(agent_with([look_up, refund], stated), claim) == "proved"
    script = [call("refund", order_id="1", amount=1e30)]
    agent = agent_with([refund], [rules.at_most(1e30, refund, of="amount")], script)
    assert not results(agent.run_sync("Go").entries)[0].is_error


@dataclass
class Trip:
    departs: datetime


@pytest.mark.slow
def test_a_counterexample_may_need_a_time():
    def look_up(order_id: str) -> Trip: ...
    def refund(order_id: str, on: datetime) -> str: ...

    for condition in (
        lambda trip=order, now=rules.NOW: now < trip.departs,
        lambda trip=order, now=rules.NOW: now > trip.departs,
    ):
        assert verdict(agent_with([look_up, refund], [only_if(refund, condition)]), ONCE) == "false"


FIXED, REBOUND, BLOCKED = 500, 500, {"7"}


def raise_the_limit():
    global REBOUND
    REBOUND += 1


def lucky(order):
    return random.random() < 0.5


def wipes(order):
    order.cents = 0
    return True


def status_of(order):
    return order.status


def closures():
    fixed = changing = 500

    def change():
        nonlocal changing
        changing += 1

    return lambda cents: cents <= fixed, lambda cents: cents <= changing


UP_TO_500 = only_if(refund, lambda cents: cents <= 500)


@pytest.mark.parametrize(
    ("condition", "claim", "is_proved"),
    [
        (lambda cents: cents <= FIXED, UP_TO_500, True),
        (lambda cents: cents <= REBOUND, UP_TO_500, False),
        (closures()[0], UP_TO_500, True),
        (closures()[1], UP_TO_500, False),
        (lambda cents, limit=500: cents <= limit, UP_TO_500, True),
        (eval("lambda cents: cents <= 500"), UP_TO_500, False),
        (lambda order_id: order_id not in BLOCKED, lambda order_id: order_id != "7", False),
        (lambda order_id: order_id not in BLOCKED, lambda order_id: order_id not in BLOCKED, True),
        (lambda o=order: eligible(o), lambda order=order: eligible(order), True),
        (lambda order=order: lucky(order), lambda order=order: lucky(order), False),
        (lambda o=order: wipes(o) and o.cents < 9, lambda order=order: order.cents < 9, False),
        (lambda o=order: status_of(o) and True, lambda order=order: status_of(order), False),
        (lambda deps=rules.DEPS: deps.ok(), lambda deps=rules.DEPS: deps.ok(), False),
        (lambda cents, deps=rules.DEPS: deps.ok(cents) and cents <= 500, UP_TO_500, True),
        (
            lambda cents, now=rules.NOW: now.hour < 9 and cents < 5,
            lambda now=rules.NOW: now.hour < 9,
            True,
        ),
    ],
)
def test_nothing_is_assumed_of_what_may_change(condition, claim, is_proved):
    claim = claim if isinstance(claim, rules.Rule) else only_if(refund, claim)
    report = proof(agent_with(TOOLS, [only_if(refund, condition)]), [claim])
    assert bool(report.proved) == is_proved and not report.dead_tools


def test_a_source_that_has_changed_since_it_was_loaded_is_not_read(tmp_path):
    (path := tmp_path / "policy.py").write_text("small = lambda cents: cents <= 900\n")
    spec = importlib.util.spec_from_file_location("policy", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("small = lambda cents: cents <= 500\n")
    assert verdict(agent_with(TOOLS, [only_if(refund, module.small)]), UP_TO_500) != "proved"


def test_the_back_end_is_never_called():
    called = []
    stated = [only_if(refund, lambda deps=rules.DEPS: called.append(deps) is None)]
    report = proof(agent_with(TOOLS, stated, deps="the database"), [ONCE])
    assert called == [] and not report.violations and len(report.undecided) == 1
    assert any("Whether refund can ever run" in each for each in report.outside)


def test_pointless_rules_are_named():
    stated = [
        only_if(look_up, lambda order_id: len(order_id) >= 0, name="always"),
        only_if(edit, lambda order_id: order_id == 7, name="never"),
        SMALL,
        only_if(refund, lambda cents: cents < 900, name="implied"),
    ]
    report = proof(agent_with([*TOOLS, edit], stated))
    assert report.dead_tools == ["edit"] and report.warnings == [
        'The condition of "always" is always true.',
        'The condition of "never" is never true.',
        'The other rules imply "implied".',
    ]


def test_dead_tools_and_traps_take_values_into_account():
    owed, exact = rules.must(edit, after=refund), only_if(refund, lambda cents: cents == 77)

    def report(*stated):
        return proof(agent_with([*TOOLS, edit], stated))

    assert report(SMALL, only_if(refund, lambda cents: cents > 600)).dead_tools == ["refund"]
    locked = rules.requires(edit, after=refund)
    assert report(only_if(refund, lambda cents: cents < cents), locked).dead_tools == [
        "refund",
        "edit",
    ]
    (trap,) = report(exact, owed, rules.never(edit, after=refund)).traps
    assert trap.calls[0][1]["cents"] == 77
    (trap,) = report(PAID, owed, rules.never(edit, after=refund)).traps
    assert [name for name, _ in trap.calls] == ["look_up", "refund"]
    free = report(exact, owed, only_if(edit, lambda order_id: order_id == "x"))
    assert not (free.traps or free.undecided or free.dead_tools)
    hemmed = report(owed, only_if(edit, lambda past=past: len(past) < 2))
    assert "can trap a run" in hemmed.undecided[0]


def test_without_z3_the_report_says_what_to_install(monkeypatch):
    monkeypatch.setattr(prove, "find_spec", lambda name: None)
    report = proof(agent_with(TOOLS, [SMALL, ONCE]), [UP_TO_500, times(2)])
    assert report.proved == [times(2).name]
    assert [each.endswith("pip install 'rho-fsm[prove]'") for each in report.undecided] == [True]


@pytest.mark.slow
def test_verify_is_ok_for_an_agent_with_rules_of_every_kind(tmp_path):
    stated = [
        only_if(refund, lambda order=order, me=customer: order.customer == me),
        PAID,
        ASKS_LEAD,
        ONCE_EVER,
        each_customer(3, within=timedelta(days=30)),
    ]
    tools = [tool(look_up, read_only=True), refund]
    agent = agent_with(tools, stated, labels={"customer": "c7"}, ledger=tmp_path / "ledger")
    report = verify(agent, claims=[ONCE, *stated])
    assert report.ok and len(report.proved) == 6


def test_a_claim_whose_name_is_a_rules_by_leaving_out_a_text_is_still_judged_by_its_own():
    def send(to: str) -> str: ...

    rule = only_if(send, lambda to: to != "a@x")
    claim = only_if(send, lambda to: to != "b@x")
    report = proof(agent_with([send], [rule]), [claim])
    assert rule.name == claim.name and not report.proved
    assert report.violations[0].calls == [("send", {"to": "b@x"})]


def test_a_function_that_escapes_a_rule_under_a_second_name_is_warned_of():
    def credit(cents: int) -> str: ...

    def warnings(*covered):
        child = agent_with([tool(credit, name="issue")], [])
        cap = rules.at_most(100, covered, of="cents", name="cap")
        return proof(agent_with([credit, child.as_tool("ask", "Ask.")], [cap])).warnings

    assert warnings(credit) == [
        '"cap" does not cover issue, which runs the same function as credit.'
    ]
    assert warnings(credit, "issue") == []


@pytest.mark.parametrize("nested", [True, False])
def test_a_rule_that_cannot_ask_from_inside_a_sub_agent_is_warned_of(nested):
    def credit(cents: int) -> str: ...

    clerk = agent_with([credit], []).as_tool("clerk", "Ask.", nested=nested)
    cap = rules.at_most(100, credit, of="cents", otherwise="ask", name="cap")
    warnings = [each.partition(",")[0] for each in proof(agent_with([clerk], [cap])).warnings]
    assert warnings == ([] if nested else ['"cap" cannot ask about credit in clerk'])
