"""A program changes how it makes keys and amounts, and its earlier calls still count."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, StringConstraints

from rho_fsm import external_tool, rules
from rho_fsm.ledger._fingerprint import fingerprint
from tests.ledger.shop import ONCE

UPPER = Annotated[str, AfterValidator(lambda text: text.strip().upper())]
RATE = 1


def taking(order_hint, cents_hint=int):
    def refund(order: order_hint, cents: cents_hint, how: str) -> str:
        if how == "crash":
            raise OSError
        return "refunded"

    return {"tools": [refund]}


@pytest.mark.parametrize(
    ("hint", "earlier", "later"),
    [
        (UPPER, " a17", "A17"),
        (Annotated[str, StringConstraints(to_lower=True)], "A17", "a17"),
        (Annotated[str, AfterValidator(lambda text: f"shop/{text}")], "A17", "A17"),
    ],
    ids=["a function", "a constraint", "a prefix"],
)
def test_earlier_calls_count_under_the_key_that_the_tool_now_makes(shop, hint, earlier, later):
    assert shop.refund(earlier).cause == "returned"
    assert shop.refund(later, **taking(hint)).cause == "refused"
    assert [shop.refund("B", **taking(hint)).cause for _ in range(2)] == ["returned", "refused"]
    shop.ledger.prune(before=datetime(2020, 1, 1, tzinfo=UTC))
    assert [shop.refund(key, **taking(hint)).cause for key in (later, "B")] == ["refused"] * 2


def test_old_and_new_programs_count_each_others_calls_side_by_side(shop):
    for order in "ab":
        assert shop.refund(order).cause == "returned"
        assert shop.refund(order.upper(), **taking(UPPER)).cause == "refused"
        assert shop.refund(order).cause == "refused"
    assert shop.refund("c", **taking(UPPER)).cause == "returned"
    assert shop.refund("C").cause == "refused"


def test_an_unresolved_call_frees_the_key_that_it_was_read_as(shop):
    shop.refund("a", how="crash")
    assert shop.refund("A", **taking(UPPER)).cause == "refused"
    [doubt] = shop.ledger.unresolved()
    shop.ledger.resolve(doubt.session_id, doubt.id, happened=False)
    assert shop.refund("A", **taking(UPPER)).cause == "returned"


def test_a_key_that_the_tool_would_now_make_otherwise_stays_what_it_was(shop):
    def aliased(newest):
        return taking(Annotated[str, AfterValidator(lambda key: key.replace("newest", newest))])

    shop.refund("newest", **aliased("A"))
    assert [shop.refund(order, **aliased("B")).cause for order in "AB"] == ["refused", "returned"]


def test_a_new_default_is_the_key_of_the_calls_from_before_it(shop):
    def refund(order: str, cents: int, how: str, bank: str = "ours") -> str:
        return "refunded"

    shop.refund()
    once = rules.at_most(1, refund, same=["order", "bank"], scope="shared")
    assert shop.refund(tools=[refund], rules=[once]).cause == "refused"


def in_euros(cents):
    return cents * RATE


def test_amounts_follow_a_constant_that_a_helper_uses(shop, monkeypatch):
    stated = [rules.at_most(1000, "refund", of=lambda cents: in_euros(cents), scope="shared")]
    shop.refund(cents=400, rules=stated)
    monkeypatch.setattr(sys.modules[__name__], "RATE", 2)
    assert shop.refund(cents=200, rules=stated).objections[0].values["used"] == "800"


def test_amounts_follow_the_tools_unit(shop):
    stated = [rules.at_most(1000, "refund", of="cents", scope="shared")]
    shop.refund(cents=8, rules=stated)
    hundredfold = taking(str, Annotated[int, AfterValidator(lambda euros: euros * 100)])
    assert shop.refund(cents=3, rules=stated, **hundredfold).objections[0].values["used"] == "800"


def test_a_table_that_fills_as_the_program_runs_causes_no_recount(shop):
    seen = []
    noted = Annotated[str, AfterValidator(lambda order: seen.append(order) or order)]
    for order in "ABC":
        shop.refund(order, **taking(noted))
    seen.clear()
    shop.refund("D", **taking(noted))
    assert set(seen) == {"D"}


def test_a_plain_key_is_read_alike_by_a_function_and_by_an_external_tool(shop):
    schema = {"type": "object", "properties": {"order": {"type": "string"}}}
    shop.refund()
    assert shop.refund(tools=[external_tool("refund", "R.", schema)], rules=[ONCE]).objections


PROGRAM = """
import dataclasses, enum, functools, re, types, typing, pydantic
RATE, RATES, KINDS, JUNK = 1001, {"EUR": 1002}, {"a", "b", "c", "1003"}, re.compile("1004")
settings = types.SimpleNamespace(fee=1005, host=HOST)
@functools.cache
def cached(cents): return cents + 1006
class Money:
    __slots__ = ("scale",)
    def __init__(self, scale): self.scale = scale
    @property
    def tax(self): return 1007
    def of(self, cents): return cents * self.scale + self.tax
money = Money(1008)
def add(one, other): return one + other
more = functools.partial(add, 1009)
def amount(cents, floor=1010):
    table = [RATES[each] for each in KINDS if JUNK.match(each)]
    return RATE * cached(cents) + settings.fee + money.of(cents) + more(cents) + amount(table)
class Kind(enum.Enum):
    ONE = 1011
@dataclasses.dataclass
class Line:
    kind: Kind
    def __post_init__(self): self.size = 1012
class Order(pydantic.BaseModel, str_max_length=1013):
    id: typing.Annotated[str, pydantic.Field(max_length=1014)]
    lines: list[Line]
    @pydantic.field_validator("id")
    @classmethod
    def tidy(cls, text): return text[:1015]
ROOT = amount, Order | None
"""


def fingerprint_of(program, host=""):
    names = {"__name__": __name__, "HOST": host}
    exec(program, names)
    return fingerprint(names["ROOT"], {})


def test_a_fingerprint_changes_with_all_that_is_used_and_with_nothing_else():
    usual = fingerprint_of(PROGRAM)
    assert fingerprint_of(f"\n\nUNUSED = 1{PROGRAM}", host="another") == usual
    for number in range(1001, 1016):
        assert fingerprint_of(PROGRAM.replace(str(number), "2000")) != usual, number


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_every_process():
    code = f"from {__name__} import *; print(fingerprint_of(PROGRAM))"
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        assert printed.strip() == fingerprint_of(PROGRAM)
