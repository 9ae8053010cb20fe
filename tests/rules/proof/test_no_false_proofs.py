"""Agents whose real run breaks a claim that it would be easy to prove by mistake."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import pytest
from msgspec import Meta
from pydantic import BaseModel, Field, field_validator

from rho_fsm import rules
from rho_fsm.rules import only_if
from rho_fsm.testing import call
from rho_fsm.verify._verify import subject_of
from tests.rules.proof.rig import agent_with

pytest.importorskip("z3")

from rho_fsm.rules.proof.values.prover import ValueProver

found = rules.latest("look_up")


def assert_not_proved(tools, stated, claim, script, **options):
    agent = agent_with(tools, stated, script, **options)
    agent.run_sync("Go")
    assert rules.audit([claim], agent.store, tools=agent.ruled_tools), "no run breaks it"
    assert not ValueProver(subject_of(agent), effort=1).proves(claim)


def paying(hint):
    def pay(value): ...

    pay.__annotations__ = {"value": hint}
    return pay


def first_part(value):
    match value:
        case [paid, due]:  # noqa: F841
            return paid == 1
    return False


def second_part(value):
    match value:
        case [paid, due]:  # noqa: F841
            return due == 1
    return False


def all_small(value):
    for each in value:  # noqa: SIM110
        if each > 5:
            return False
    return True


def small_without_the_last(value):
    value.pop()
    for each in value:  # noqa: SIM110
        if each > 5:
            return False
    return True


def add_fee(value):
    value += [5]
    return True


def pads_each_row(value):
    for row in value["rows"]:
        row += [0]
    return value["rows"] != [[]]


def listed_in(allowed):
    return lambda value, allowed=allowed: value in allowed


def up_to_500(value, limit=500):
    return value <= limit


@functools.wraps(up_to_500)
def up_to_900(value, limit=900):
    return value <= limit


def is_blocked(value) -> bool:
    if value == 7:
        return True


@dataclass
class Line:
    cents: int

    def waive(self):
        self.cents = 0
        return True

    is_waived = property(waive)


@dataclass
class Odd:
    cents: int

    def __ne__(self, other):
        return True


class Unbounded(BaseModel, allow_inf_nan=True):
    amount: Decimal


class Basket(BaseModel):
    line: Line


CONDITIONS = {
    "names that a pattern binds": (list[int], first_part, second_part, [1, 2]),
    "a loop over a changed list": (list[int], small_without_the_last, all_small, [1, 9]),
    "a helper that extends a list": (
        list[int],
        lambda value: add_fee(value) and len(value) > 0,
        lambda value: len(value) > 0,
        [],
    ),
    "a loop that extends lists": (
        dict[str, list[list[int]]],
        pads_each_row,
        lambda value: value["rows"] != [[]],
        {"rows": [[]]},
    ),
    "an iterator that is used up": (
        Iterator[int],
        lambda value: any(value) and sum(value) < 5,
        lambda value: sum(value) < 5,
        [9],
    ),
    "two lists as defaults": (int, listed_in([1, 2]), listed_in([1]), 2),
    "a wrapper's own default": (int, up_to_900, up_to_500, 900),
    "a helper that only says bool": (
        int,
        lambda value: is_blocked(value) is not True,
        lambda value: is_blocked(value) is False,
        1,
    ),
    "a method of a list's item": (
        list[Line],
        lambda value: value[0].waive() and value[0].cents == 0,
        lambda value: value[0].cents == 0,
        [{"cents": 9}],
    ),
    "a property that changes its object": (
        Line,
        lambda value: value.is_waived and value.cents == 0,
        lambda value: value.cents == 0,
        {"cents": 9},
    ),
    "a class's own !=": (
        Odd,
        lambda value: value != value,
        lambda value: not value == value,  # noqa: SIM201
        {"cents": 9},
    ),
    "a decimal that may be NaN": (
        Annotated[Decimal, Field(allow_inf_nan=True)],
        lambda value: True,
        lambda value: value == value,
        "sNaN",
    ),
    "a model whose decimals may be NaN": (
        Unbounded,
        lambda value: True,
        lambda value: value.amount == value.amount,
        {"amount": "NaN"},
    ),
    "a method of a model inside a model": (
        Basket,
        lambda value: value.line.waive() and value.line.cents == 0,
        lambda value: value.line.cents == 0,
        {"line": {"cents": 9}},
    ),
}


@pytest.mark.parametrize(("hint", "rule", "claim", "value"), CONDITIONS.values(), ids=CONDITIONS)
def test_conditions_that_look_alike(hint, rule, claim, value):
    stated, script = [only_if("pay", rule)], [call("pay", value=value)]
    assert_not_proved([paying(hint)], stated, only_if("pay", claim), script)


class Prices(BaseModel):
    by_name: dict[str, float]


RESULTS = {
    "a text that is too long": (
        Annotated[str, Meta(max_length=3)],
        lambda it=found: True,
        lambda it=found: len(it) <= 3,
        "too long",
    ),
    "NaN in a model's dict": (
        Prices,
        lambda it=found: not it.by_name["a"] > 5,
        lambda it=found: it.by_name["a"] <= 5,
        {"by_name": {"a": "nan"}},
    ),
}


@pytest.mark.parametrize(("hint", "rule", "claim", "result"), RESULTS.values(), ids=RESULTS)
def test_results_that_are_not_held_to_their_types(hint, rule, claim, result):
    def look_up() -> hint:
        return result

    tools, script = [look_up, paying(int)], [call("look_up"), call("pay", value=1)]
    assert_not_proved(tools, [only_if("pay", rule)], only_if("pay", claim), script)


class Negated(BaseModel):
    cents: int = Field(gt=0)

    @field_validator("cents")
    @classmethod
    def negate(cls, value):
        return -value


def test_a_typed_result_has_its_own_validators():
    claim, script = (
        only_if("final_result", lambda cents: cents > 0),
        [call("final_result", cents=1)],
    )
    assert_not_proved([], [], claim, script, output=Negated)
