"""Function tools refuse what is ambiguous, and tell the model only what was written for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import TypedDict

from rho_fsm.errors import ConfigError, UnknownOutcomeError
from rho_fsm.tools import external_tool, to_tool, tool
from tests.tools.calling import call


class Notes(BaseModel, extra="allow"):
    pass


class OwnInit(BaseModel):
    def __init__(self, **fields):
        super().__init__(**fields)


class Partial(BaseModel, frozen=True):
    order: int
    cents: int = Field(le=5000)


class Full(BaseModel, frozen=True):
    order: int = Field(alias="order")


@dataclass
class FullRecord:
    order: int


class FullDict(TypedDict):
    order: int


@pytest.mark.parametrize("beside", [Notes, OwnInit])
@pytest.mark.parametrize("full", [Full, FullRecord, FullDict])
@pytest.mark.parametrize("holder", [list, Iterator])
def test_a_value_over_its_bound_does_not_pass_as_a_class_without_that_field(beside, full, holder):
    def refund(request: tuple[holder[Partial | full], beside]):
        return type(next(iter(request[0]))).__name__

    extras = {"any": 1} if beside is Notes else {}
    assert "cents" in to_tool(refund).validate({"request": [[{"order": 1, "cents": 9999}], extras]})
    assert call(refund, request=[[{"order": 1, "cents": 5}], extras]).text == "Partial"
    assert call(refund, request=[[{"order": 1}], extras]).text != "Partial"


@pytest.mark.parametrize("check", [lambda: True, lambda call: True, lambda call, ctx, more: True])
def test_an_approval_function_must_take_the_call_and_its_context(check):
    with pytest.raises(ConfigError, match="lambda call, ctx"):
        tool(lambda: None, name="pay", needs_approval=check)
    with pytest.raises(ConfigError, match="lambda call, ctx"):
        external_tool("pay", "", {}, needs_approval=check)


def test_a_tool_is_copied_with_other_options():
    original = external_tool("pay", "Pay.", {}, needs_approval=lambda call, ctx: True)
    copy = tool(original, name="send", needs_approval=False, timeout=3)
    assert (copy.name, copy.spec.description, copy.timeout) == ("send", "Pay.", 3)
    assert (copy.needs_approval, copy.approval_check, copy.external) == (False, None, True)
    assert tool(original, read_only=True).approval_check is original.approval_check is not None
    with pytest.raises(ConfigError, match="tool name"):
        tool(original, name="a b")


def connect(value=None):
    raise ConnectionError("postgres://app:hunter2@db")


def test_the_text_of_a_validators_own_failure_goes_to_the_log(caplog):
    def pay(order: Annotated[int, AfterValidator(connect)]): ...

    assert to_tool(pay).validate({"order": 1}) == "`order`: ConnectionError"
    assert "hunter2" in caplog.text


def test_a_result_that_fails_as_it_is_read_is_in_doubt_and_quotes_nothing():
    def rows():
        return map(connect, [1])

    with pytest.raises(UnknownOutcomeError, match=r"cannot be read: ConnectionError$"):
        call(rows)
