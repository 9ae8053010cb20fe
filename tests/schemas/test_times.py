"""Times as models write them, and schemas that tell their form."""

from dataclasses import dataclass
from datetime import UTC, datetime, time
from typing import Annotated, NamedTuple

import msgspec
import pytest
from pydantic import BaseModel

from rho_fsm import external_tool
from rho_fsm.schemas.shape import InvalidValueError, Shape

MORNING = datetime(2031, 4, 5, 9, 30)


@dataclass
class Slot:
    note: str
    start: time | None = None
    then: "Slot | None" = None


class Span(NamedTuple):
    note: str
    end: datetime


class Alarm(msgspec.Struct, tag=True, array_like=True):
    at: time
    note: str


class Meeting(BaseModel):
    at: datetime


@pytest.mark.parametrize(
    ("hint", "sent", "meant"),
    [
        (time, "09:30", time(9, 30)),
        (time, "09:30Z", time(9, 30, tzinfo=UTC)),
        (time, "09:30:15", time(9, 30, 15)),
        (datetime, "2031-04-05T09:30", MORNING),
        (datetime, "2031-04-05 09:30", MORNING),
        (datetime | None, "2031-04-05T11:30+02:00", MORNING.replace(tzinfo=UTC)),
        (Annotated[datetime, msgspec.Meta(tz=False)], "2031-04-05T09:30", MORNING),
        (dict[str, list[time]], {"a": ["09:30"]}, {"a": [time(9, 30)]}),
        (tuple[str, time], ["09:30", "09:30"], ("09:30", time(9, 30))),
        (
            Slot,
            {"note": "09:30", "then": {"note": "", "start": "09:30"}},
            Slot("09:30", None, Slot("", time(9, 30))),
        ),
        (Span, ["09:30", "2031-04-05 09:30"], Span("09:30", MORNING)),
        (Alarm, ["Alarm", "09:30", "09:30"], Alarm(time(9, 30), "09:30")),
        (Meeting, {"at": "2031-04-05 09:30"}, Meeting(at=MORNING)),
    ],
)
def test_a_time_needs_no_seconds_at_any_depth(hint, sent, meant):
    assert Shape(hint, {}, "it").read(sent) == meant


@pytest.mark.parametrize(
    ("hint", "sent"),
    [(time, "25:30"), (time, "9.30 am"), (datetime, "09:30"), (datetime, "2031-04-05")],
)
def test_what_is_no_such_time_is_refused(hint, sent):
    with pytest.raises(InvalidValueError):
        Shape(hint, {}, "it").read(sent)


def test_the_schema_tells_the_form():
    def form(hint):
        return Shape(hint, {}, "it").schema["format"]

    assert (form(datetime), form(time)) == ("date-time", "partial-time")
    assert form(Annotated[datetime, msgspec.Meta(tz=False)]) == "date-time-local"


def test_a_text_that_another_program_reads_is_left_as_it_is():
    schema = {"properties": {"at": {"type": "string", "format": "time"}}}
    assert external_tool("wake", "", schema).received({"at": "09:30"}) == {"at": "09:30"}
