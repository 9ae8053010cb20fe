import datetime
import decimal
import enum
import re
import uuid
from typing import Annotated, Literal

import pytest
from pydantic import AwareDatetime, BaseModel, Field, NaiveDatetime, PastDate, PastDatetime

from rho_fsm import external_tool
from rho_fsm.testing._arguments import arguments_for
from rho_fsm.tools import to_tool


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(BaseModel):
    order_id: str
    parent: "Tree | None"
    children: list["Tree"] = []


class Meeting(BaseModel):
    title: str
    begins: datetime.datetime


def tool_taking(hint):
    def take(value): ...

    take.__annotations__["value"] = hint
    return to_tool(take)


def values_of(tool, supplied=None):
    return [arguments_for(tool.spec, [at], supplied or {}, tool) for at in range(12)]


@pytest.mark.parametrize(
    "hint",
    [
        str,
        bool,
        float,
        int | None,
        Colour,
        Tree,
        list[int],
        set[str],
        tuple[int, str],
        dict[str, int],
        dict[int, Colour],
        datetime.date,
        datetime.datetime,
        datetime.time,
        datetime.timedelta,
        NaiveDatetime,
        list[NaiveDatetime],
        AwareDatetime,
        PastDate,
        PastDatetime,
        decimal.Decimal,
        uuid.UUID,
        bytes,
        Meeting,
        Annotated[int, Field(gt=5, lt=9)],
        Annotated[int, Field(le=-5, multiple_of=7)],
        Annotated[float, Field(gt=0, le=0.5)],
        Annotated[str, Field(min_length=4, max_length=5)],
        Annotated[str, Field(pattern=r"^#W\d{7}$")],
        Annotated[str, Field(pattern=r"^(ord|inv)_[^\W_]+$", min_length=9)],
        Annotated[list[str], Field(min_length=2)],
    ],
    ids=str,
)
def test_generated_values_are_valid_and_few_but_not_all_the_same(hint):
    tool = tool_taking(hint)
    values = values_of(tool)
    assert [tool.validate(each) for each in values] == [None] * len(values)
    assert 2 <= len(set(map(repr, values))) <= 6


def test_every_member_of_an_enumeration_comes_up():
    values = values_of(tool_taking(Literal[tuple("abcdefg")]))
    assert {each["value"] for each in values} == set("abcdefg")


def test_an_optional_argument_is_left_out_changed_and_spelled_out():
    def take(urgent: bool = True): ...

    assert values_of(to_tool(take))[:3] == [{}, {"urgent": False}, {"urgent": True}]


def test_another_form_of_text_is_used_only_for_the_arguments_that_need_it():
    def book(room: str, at: datetime.time, day: datetime.datetime): ...

    first = values_of(to_tool(book))[0]
    assert first == {"room": "a", "at": "01:00:00", "day": "2030-01-01T12:00:00Z"}


def test_times_with_and_without_a_zone_can_be_in_one_call():
    def book(room: str, local: NaiveDatetime, sent: AwareDatetime, born: PastDate): ...

    tool = to_tool(book)
    assert {tool.validate(each) for each in values_of(tool)} == {None}


def test_supplied_values_reach_fields_at_any_depth():
    values = values_of(tool_taking(list[Tree]), {"order_id": ["7"]})
    assert set(re.findall("'order_id': '(.)'", repr(values))) == {"7"}


def test_a_schema_written_by_hand_is_followed():
    properties = {
        "count": {"allOf": [{"$ref": "#/definitions/whole"}, {"minimum": 10}]},
        "note": {"type": ["string", "null"], "examples": ["fragile"]},
        "anything": True,
    }
    schema = {"properties": properties, "required": list(properties)}
    tool = external_tool("take", "", schema | {"definitions": {"whole": {"type": "integer"}}})
    assert values_of(tool)[0] == {"count": 1000, "note": "fragile", "anything": "a"}
