"""Whatever a type checks or describes, it does at every depth, and nothing sent is misread."""

import collections
import dataclasses
import datetime
import enum
import ipaddress
import json
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import annotated_types
import attrs
import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType

from rho_fsm.errors import ConfigError
from rho_fsm.tools import external_tool, output_tool, to_tool
from tests.tools.calling import call

T = TypeVar("T")
REFUSED = object()


def taking(hint):
    """A tool with one parameter, and the list of the values that it has been run with."""
    seen = []

    def take(value: hint):
        seen.append(value)

    return to_tool(take), seen


def arrives(hint, value):
    made, seen = taking(hint)
    if made.validate({"value": value}):
        return REFUSED
    call(made, value=value)
    return seen[0]


def cap(cents):
    if cents > 5000:
        raise ValueError("at most 5000 cents")
    return cents


@pydantic.dataclasses.dataclass
class PydanticDataclass:
    cents: int
    _cap = pydantic.field_validator("cents")(cap)


class Model(pydantic.BaseModel):
    cents: int
    _cap = pydantic.field_validator("cents")(cap)


@dataclass
class WithValidator:
    cents: int
    _cap = pydantic.field_validator("cents")(cap)


@dataclass
class WithField:
    cents: int = pydantic.Field(le=5000)


@dataclass
class WithNote:
    cents: Annotated[int, annotated_types.Le(5000)]


@dataclass
class WithMeta:
    cents: Annotated[int, msgspec.Meta(le=5000)]


@dataclass
class WithPostInit:
    cents: InitVar[int]

    def __post_init__(self, cents):
        cap(cents)


@attrs.define
class AttrsValidator:
    cents: int = attrs.field(validator=attrs.validators.le(5000))


@attrs.define
class AttrsConverter:
    cents: int = attrs.field(converter=cap)


class Struct(msgspec.Struct):
    cents: Annotated[int, pydantic.AfterValidator(cap)]


class Keys(TypedDict):
    cents: Annotated[int, pydantic.Field(le=5000)]
    note: "NotRequired[str]"


@dataclass
class Box(Generic[T]):
    cents: T


@dataclass
class CappedBox(Box[Annotated[int, pydantic.Field(le=5000)]]): ...


CAPPED = [PydanticDataclass, Model, WithValidator, WithField, WithNote, WithMeta, WithPostInit]
CAPPED += [AttrsValidator, AttrsConverter, Struct, Keys, CappedBox]
CAPPED += [Box[Annotated[int, msgspec.Meta(le=5000)]], TypeAliasType("Alias", WithMeta)]


def keyed(value):
    return {"item": value}


CONTAINERS = {
    "bare": (lambda hint: hint, lambda value: value),
    "list": (lambda hint: list[hint], lambda value: [value]),
    "iterable": (lambda hint: Iterable[hint], lambda value: [value]),
    "dict": (lambda hint: dict[str, hint | None], keyed),
    "union": (lambda hint: list[hint] | list[str], lambda value: [value]),
    "dataclass": (lambda hint: dataclasses.make_dataclass("Outer", [("item", hint)]), keyed),
    "struct": (lambda hint: msgspec.defstruct("Outer", [("item", hint)]), keyed),
    "attrs": (lambda hint: attrs.make_class("Outer", {"item": attrs.field(type=hint)}), keyed),
    "typed dict": (lambda hint: TypedDict("Outer", {"item": hint}), keyed),
    "named tuple": (lambda hint: NamedTuple("Outer", [("item", hint)]), lambda value: [value]),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("capped", CAPPED, ids=lambda kind: kind.__name__)
def test_a_cap_holds_in_every_container_as_a_parameter_and_as_output(capped, container):
    wrap_hint, wrap = CONTAINERS[container]
    hint = wrap_hint(capped)
    result = output_tool(hint)[0]
    boxed = "value" in result.spec.parameters["properties"]
    for made, is_boxed in ((taking(hint)[0], True), (result, boxed)):

        def problem(value, made=made, is_boxed=is_boxed):
            return made.validate({"value": wrap(value)} if is_boxed else wrap(value))

        assert problem({"cents": 5000}) is None
        assert "5000" in problem({"cents": 900_000})
        assert "currency" in problem({"cents": 1, "currency": "JPY"})
        assert "cents" in problem({"cents": True})


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "note",
    ["In cents.", msgspec.Meta(description="In cents."), pydantic.Field(description="In cents.")],
)
def test_a_description_reaches_the_model_from_every_container(note, container):
    made, _ = taking(CONTAINERS[container][0](Annotated[int, note]))
    assert "In cents." in json.dumps(made.spec.parameters)


class Level(enum.IntEnum):
    LOW = 1


class Cat(msgspec.Struct, tag=True, rename="camel"):
    life_count: int = 9
    toys: list[str] = []
    owner: str | msgspec.UnsetType = msgspec.UNSET


class Pair(msgspec.Struct, array_like=True):
    left: int
    right: list[int] = []


@dataclass
class Small:
    x: int


@dataclass
class Large:
    x: int
    y: Annotated[int, pydantic.Field(le=5)] = 0


@attrs.define
class Tree:
    children: "list[Tree] | list[Path]"


@dataclass
class Guarded:
    x: int
    approved: bool = dataclasses.field(default=False, init=False)


class Open(pydantic.BaseModel, extra="allow"):
    inner: Model | None = None


class Aliased(pydantic.BaseModel, populate_by_name=True):
    order_id: int = pydantic.Field(alias="orderId")


SPLIT = Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]
NOON = "2025-01-01T12:00:00"


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (str | Path, "a", "a"),
        (list[int] | list[str], ["1"], ["1"]),
        (list[int] | list[str], [1], [1]),
        (Small | Large, {"x": 1, "y": 2}, Large(1, 2)),
        (Small | Large, {"x": 1, "y": 6}, REFUSED),
        (Literal[True, 1.5], 1.5, 1.5),
        (ipaddress.IPv4Address, "192.0.2.1", ipaddress.IPv4Address("192.0.2.1")),
        (Fraction, "1/3", Fraction(1, 3)),
        (collections.deque[int], [1], collections.deque([1])),
        (Mapping[int, Sequence[Small]], {"1": [{"x": 1}]}, {1: [Small(1)]}),
        (NewType("Cents", Annotated[int, pydantic.Field(le=5)]), 6, REFUSED),
        (Annotated[Decimal, msgspec.Meta(le=5)], "5.01", REFUSED),
        (Annotated[str | Path, msgspec.Meta(description="A place.")], "a", "a"),
        (list[Annotated[str, msgspec.Meta(pattern="^(?!x)"), "A name."]], ["x"], REFUSED),
        (list[Annotated[datetime.datetime, msgspec.Meta(tz=True), "When."]], [NOON], REFUSED),
        (Iterator[int], [1, "x"], REFUSED),
        (Cat | Small, {"type": "Cat", "lifeCount": 2}, Cat(2)),
        (Pair | Model, [1], Pair(1)),
        (Pair, [1, [], 3], REFUSED),
        (Tree, {"children": [{"children": ["a"]}]}, Tree([Tree([Path("a")])])),
        (bytes, "aGk=", b"hi"),
        (tuple[bytes, Model], ["aGk=", {"cents": 1}], (b"hi", Model(cents=1))),
        (tuple[Collection[int], Model], [[1], {"cents": 1}], ([1], Model(cents=1))),
        (Guarded, {"x": 1}, Guarded(1)),
        (Guarded, {"x": 1, "approved": True}, REFUSED),
        (Open, {"more": 1}, Open(more=1)),
        (Open, {"inner": {"cents": 1, "more": 1}}, REFUSED),
        (Aliased, {"order_id": 1}, Aliased(orderId=1)),
        (SPLIT, "[1,2]", ["[1", "2]"]),
        (pydantic.StrictInt, "40", REFUSED),
    ],
)
def test_each_hint_gives_its_own_type(hint, sent, expected):
    assert repr(arrives(hint, sent)) == repr(expected)


READINGS = [
    (int, 40.0, 40),
    (int, "40", 40),
    (int, " 40.0", 40),
    (int, 40.5, REFUSED),
    (int, "40.5", REFUSED),
    (int, "1,000", REFUSED),
    (int, "", REFUSED),
    (int, True, REFUSED),
    (int, None, REFUSED),
    (float, "0.5", 0.5),
    (float, "NaN", REFUSED),
    (Literal["all"] | float, "NaN", REFUSED),
    pytest.param(float, 10**400, REFUSED, id="huge"),
    (float, "-inf", REFUSED),
    (float, "1e999", REFUSED),
    (Decimal, 0.1, Decimal("0.1")),
    (Decimal, "NaN", REFUSED),
    (Decimal, "n_an", REFUSED),
    (Annotated[float, "Read by pydantic."], "i_nf", REFUSED),
    (bool, "false", False),
    (bool, "True", True),
    (bool, "maybe", REFUSED),
    (str, "40", "40"),
    (str, 1.10, REFUSED),
    (int | str, "40", "40"),
    (int | None, "null", None),
    (str | None, "null", "null"),
    (Literal[1, 2], "2", 2),
    (Literal[1, 2], True, REFUSED),
    (Literal["all"] | int, "2", 2),
    (Level, "1", Level.LOW),
    (list[str], '["red"]', ["red"]),
    (list[str], "red, blue", REFUSED),
    (list[str], '["red"', REFUSED),
    (list[int] | None, '["1", 2.0]', [1, 2]),
    (dict[str, bool], '{"a": "false"}', {"a": False}),
    (list[Small], ['{"x": "1"}'], [Small(1)]),
    (Small, '{"x": 1, "z": 1}', REFUSED),
    (Any, "[1]", "[1]"),
]


@pytest.mark.parametrize(
    "note", [msgspec.Meta(title="A"), pydantic.Field(title="A")], ids=["msgspec", "pydantic"]
)
@pytest.mark.parametrize(("hint", "sent", "expected"), READINGS)
def test_a_value_with_one_reading_is_accepted_by_either_library(hint, sent, expected, note):
    assert repr(arrives(Annotated[hint, note], sent)) == repr(expected)


def test_a_field_may_be_a_parameters_default():
    def page(
        size: int = pydantic.Field(10, le=50, description="Rows."),
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
        query: str = pydantic.Field(min_length=1),
    ):
        return [size, tags, query]

    made = to_tool(page)
    assert made.spec.parameters["required"] == ["query"]
    assert made.spec.parameters["properties"]["size"]["description"] == "Rows."
    assert call(made, query="a").text == '[10,[],"a"]'
    assert made.received({"query": "a"}) == {"size": 10, "tags": [], "query": "a"}
    assert "`size`" in made.validate({"query": "a", "size": 51})


def test_a_validator_that_cannot_be_run_is_refused_and_not_skipped():
    @attrs.define
    class Refund:
        cents: int
        _cap = pydantic.field_validator("cents")(cap)

    with pytest.raises(ConfigError, match="validators or configuration of Refund would be skipped"):
        taking(Refund)


def test_a_flood_of_problems_is_cut_short():
    problem = taking(list[Model])[0].validate({"value": [{"cents": "x"}] * 100})
    assert problem.startswith("`value[0].cents`: ")
    assert problem.endswith("; and 80 more")


def test_a_union_that_recurs_is_read_without_trying_every_combination():
    node = {"anyOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}, {"type": "integer"}]}
    forms = {name: {"type": "object", "properties": {"next": node}} for name in "AB"}
    made = external_tool("chain", "", {"properties": {"next": node}, "$defs": forms})
    sent, meant = "1", 1
    for _ in range(60):
        sent, meant = {"next": sent}, {"next": meant}
    assert made.received(sent) == meant


def test_a_schema_from_outside_is_held_to_its_types_and_fields():
    place = {"type": "object", "properties": {"zip": {"type": "string"}}, "required": ["zip"]}
    properties = {
        "id": {"type": "integer"},
        "mode": {"enum": ["a", "b"]},
        "note": {"type": "string", "nullable": True},
        "to": place | {"additionalProperties": False},
        "either": {
            "anyOf": [{"type": "array", "items": {"type": kind}} for kind in ("integer", "number")]
        },
        "odd": {"type": "any", "required": True, "$ref": "#/properties/odd"},
    }
    made = external_tool("ship", "", {"properties": properties})
    assert made.received({"id": "40", "note": None}) == {"id": 40, "note": None}
    assert made.validate({"odd": 1, "more": 1}) is None
    assert made.validate({"id": "040", "mode": "c", "to": {"zap": ""}}).split("; ") == [
        '`id`: expected integer, got "040"',
        '`mode`: expected one of ["a", "b"]',
        "`to`: missing required field `zip`",
        "`to.zap`: unknown field (the fields are: zip)",
    ]
    assert "several ways" in made.validate({"either": ["1.0"]})


def test_ordinary_hints_and_the_workspace_tools_do_not_load_pydantic():
    program = """
import sys
from tests.tools.test_function import draw, to_tool
from rho_fsm.tools import workspace_tools
to_tool(draw), workspace_tools(".")
print("pydantic" in sys.modules)
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root).strip() == b"False"
