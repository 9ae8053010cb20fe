"""Seeded hints, nested three deep, with pydantic as the judge of what is valid.

Each hint is made twice. Ours may use any library's classes and constraints. The judge's has the
same structure in pydantic's terms alone, so it shares none of the code that is under test.
"""

import dataclasses
import datetime
import enum
import itertools
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import attrs
import msgspec
import pydantic
import pytest

from rho_fsm.tools import output_tool
from tests.tools.calling import call
from tests.tools.test_hints import cap, taking


class Colour(enum.Enum):
    RED = "red"


class Case(NamedTuple):
    hint: Any
    judged: Any  # The same hint for the judge.
    value: Any  # A valid value, as the tool should get it.
    sent: Any  # That value as JSON data.
    broken: list  # `sent`, each with one broken constraint or one unknown field.


def leaf(draw):
    number, identity = draw.randrange(1, 5000), uuid.UUID(int=draw.getrandbits(128))
    capped = Annotated[int, pydantic.Field(le=5000)]
    short = Annotated[str, pydantic.Field(max_length=3)]
    checked = Annotated[int, pydantic.AfterValidator(cap)]
    day = datetime.date(2025, 1, draw.randint(1, 28))
    plain = [
        (int, number, number, [number + 0.5, "many"]),
        (float, number / 8, number / 8, ["much"]),
        (bool, number % 2 == 0, number % 2 == 0, [2]),
        (str, text := draw.choice(["40", "null", "[1]", "é\n"]), text, [[]]),
        (Literal["a", 2], 2, 2, ["b"]),
        (Colour, Colour.RED, "red", ["blue"]),
        (Decimal, Decimal(number) / 100, str(Decimal(number) / 100), ["1,5"]),
        (uuid.UUID, identity, str(identity), ["7"]),
        (datetime.date, day, day.isoformat(), ["2025-02-30"]),
        (Path, Path("a/b"), "a/b", [[]]),
        (set[int], {number}, [number], [["x"]]),
        (capped, number, number, [5001]),
        (checked, number, number, [5001]),
        (short, "abc", "abc", ["abcd"]),
    ]
    return draw.choice(
        [
            *(Case(hint, hint, *rest) for hint, *rest in plain),
            Case(Annotated[int, msgspec.Meta(le=5000)], capped, number, number, [5001]),
            Case(Annotated[str, msgspec.Meta(max_length=3)], short, "abc", "abc", ["abcd"]),
        ]
    )


def make_model(name, hints, **options):
    fields = {key: (hint, ...) for key, hint in hints.items()}
    return pydantic.create_model(name, **fields, **options)


def make_pydantic_dataclass(name, hints):
    return pydantic.dataclasses.dataclass(type(name, (), {"__annotations__": hints}))


PYDANTIC_RECORDS = [make_model, make_pydantic_dataclass]
OTHER_RECORDS = [
    lambda name, hints: dataclasses.make_dataclass(name, hints.items()),
    lambda name, hints: msgspec.defstruct(name, list(hints.items())),
    lambda name, hints: attrs.define(type(name, (), {"__annotations__": hints})),
    TypedDict,
]


def record(draw, depth, names, in_pydantic):
    make = draw.choice(PYDANTIC_RECORDS + ([] if in_pydantic else OTHER_RECORDS * 2))
    name, inside = f"Record{next(names)}", in_pydantic or make in PYDANTIC_RECORDS
    parts = {key: generate(draw, depth - 1, names, inside) for key in "ab"}
    kind = make(name, {key: part.hint for key, part in parts.items()})
    judged = {key: part.judged for key, part in parts.items()}
    sent = {key: part.sent for key, part in parts.items()}
    return Case(
        kind,
        make_model(name, judged, __config__={"extra": "forbid"}),
        kind(**{key: part.value for key, part in parts.items()}),
        sent,
        [sent | {key: bad} for key, part in parts.items() for bad in part.broken]
        + [sent | {"unknown": 1}, {"a": sent["a"]}],
    )


def generate(draw, depth, names, in_pydantic=False):
    if depth == 0:
        case = leaf(draw)
        # A class of pydantic's is built by pydantic before any tool sees it.
        return case._replace(hint=case.judged) if in_pydantic else case
    if draw.random() < 0.5:
        return record(draw, depth, names, in_pydantic)
    inner = generate(draw, depth - 1, names, in_pydantic)
    wrap_hint, wrap_value, wrap_sent = draw.choice(
        [
            (lambda hint: list[hint], lambda v: [v, v], lambda v: [inner.sent, v]),
            (lambda hint: dict[int, hint], lambda v: {1: v}, lambda v: {"1": v}),
            (lambda hint: tuple[str, hint], lambda v: ("a", v), lambda v: ["a", v]),
            (lambda hint: hint | None, lambda v: v, lambda v: v),
            (lambda hint: list[None] | list[hint], lambda v: [v], lambda v: [v]),
        ]
    )
    return Case(
        wrap_hint(inner.hint),
        wrap_hint(inner.judged),
        wrap_value(inner.value),
        wrap_sent(inner.sent),
        [wrap_sent(bad) for bad in inner.broken],
    )


def cases(seed):
    draw = random.Random(seed)
    return [generate(draw, 3, itertools.count()) for _ in range(15)]


SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_valid_value_arrives_equal_and_no_broken_one_is_taken(seed):
    for case in cases(seed):
        judge, (made, seen) = pydantic.TypeAdapter(case.judged), taking(case.hint)
        judge.validate_json(json.dumps(case.sent))
        call(made, value=case.sent)
        assert seen == [case.value], case.hint
        result, value_of = output_tool(list[case.hint])
        assert value_of({"value": [case.sent]}) == [case.value], case.hint
        for bad in case.broken:
            with pytest.raises(pydantic.ValidationError):
                judge.validate_json(json.dumps(bad))
            assert made.validate({"value": bad}), (case.hint, bad)
            assert result.validate({"value": [bad]}), (case.hint, bad)


@pytest.mark.parametrize("seed", SEEDS[:3] + SEEDS[6:])
def test_a_valid_value_fits_the_schema_that_the_model_is_shown(seed):
    validator = pytest.importorskip("jsonschema").Draft202012Validator
    for case in cases(seed):
        schema = taking(case.hint)[0].spec.parameters
        validator.check_schema(schema)
        validator(schema).validate({"value": case.sent})
        for bad in case.broken:
            if "unknown" in json.dumps(bad):
                assert not validator(schema).is_valid({"value": bad})
