"""Results are read back into the types that tools return."""

import enum
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

import attrs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field

from rho_fsm.schemas.reader import fields_of_result, reader_for
from rho_fsm.tools._results import as_output


class Status(enum.Enum):
    PAID = "paid"


@dataclass
class Order:
    id: int
    total: Decimal
    status: Status = Status.PAID
    placed: datetime | None = None


@dataclass
class Stub:
    id: int


@dataclass
class Numbered:
    number: int = field(init=False, default_factory=int)


@attrs.frozen
class Price:
    cents: int = attrs.field(converter=lambda dollars: dollars * 100)


class Parcel(msgspec.Struct, rename="camel", tag=True, forbid_unknown_fields=True):
    order_id: int


class Customer(BaseModel, extra="forbid"):
    customer_id: int = Field(alias="customerId")
    since: date

    @pydantic.computed_field
    def label(self) -> str:
        return f"#{self.customer_id}"


class Wire(BaseModel, serialize_by_alias=True):
    wire_id: int = Field(serialization_alias="wireId")


class Open(BaseModel, extra="allow"):
    id: int


class Row(TypedDict):
    total: Decimal
    note: NotRequired[str]


class Point(NamedTuple):
    x: int
    day: date


@dataclass
class Account:
    owner: Customer
    orders: list[Order]


class Opaque:
    pass


ORDER = Order(7, Decimal("19.90"), placed=datetime(2026, 1, 2, tzinfo=UTC))
CUSTOMER = Customer(customerId=3, since=date(2020, 1, 1))


def written(value):
    return json.loads(as_output(value).text)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Order, ORDER),
        (Order | None, None),
        (Stub | Order, ORDER),
        (Order | Stub, Stub(1)),
        (Price, Price(2)),
        (Parcel, Parcel(7)),
        (Customer, CUSTOMER),
        (list[Wire], [Wire(wire_id=1)]),
        (Open, Open(id=1, more=2)),
        (Account, Account(CUSTOMER, [ORDER])),
        (Customer | Order, ORDER),
        (Row, {"total": Decimal("0.1")}),
        (Point, Point(1, date(2026, 1, 2))),
        (dict[int, set[Status]], {1: {Status.PAID}}),
        (tuple[Path, bytes], (Path("a"), b"\xff")),
        (Iterator[Order], [ORDER]),
        (Annotated[Decimal, {"not": "hashable"}], Decimal("1.10")),
    ],
)
def test_a_result_is_read_back_as_it_was_returned(hint, value):
    read = reader_for(hint)(written(value))
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize("value", [ORDER, CUSTOMER, Parcel(7), Price(2)])
def test_unknown_fields_are_ignored(value):
    assert reader_for(type(value))(written(value) | {"new": 1}) == value


@pytest.mark.parametrize(("value", "name"), [(ORDER, "total"), (CUSTOMER, "since")])
def test_data_of_another_type_is_refused_with_the_name_of_the_field(value, name):
    with pytest.raises(ValueError, match=name):
        reader_for(type(value))(written(value) | {name: []})


@pytest.mark.parametrize("hint", [Any, object, Opaque, list[Opaque]])
def test_data_stays_as_it_is_for_a_type_that_says_nothing_of_json(hint):
    data = {"a": 1}
    assert reader_for(hint)(data) is data


def test_a_reader_is_made_once():
    assert reader_for(list[Order]) is reader_for(list[Order])


@pytest.mark.parametrize(
    "value", [ORDER, Numbered(), Price(1), Parcel(1), CUSTOMER, Wire(wire_id=1)]
)
def test_the_fields_of_a_result_are_those_that_are_written(value):
    assert fields_of_result(type(value) | None) == set(written(value))


def test_some_results_have_no_fields_and_others_may_have_any():
    for hint in (str, int, None, list[Order], Point, Status, Literal["a"], Decimal):
        assert fields_of_result(hint) == set()
    for hint in (Any, dict, dict[str, int], Open, Opaque, Order | dict):
        assert fields_of_result(hint) is None
    assert fields_of_result(Row | Stub) == {"total", "note", "id"}
