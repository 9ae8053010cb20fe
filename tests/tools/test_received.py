"""Rules and approval checks see arguments as the tool receives them."""

import datetime
import json
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.tools import external_tool, output_tool, takes_prose, to_tool, tool

ID = "abcdef00-0000-4000-8000-000000000000"


@dataclass
class Order:
    id: int
    cents: Decimal = Decimal("0.50")


def received(hint, value):
    def take(value: hint): ...

    made = to_tool(take)
    assert made.validate({"value": value}) is None
    return json.dumps(made.received({"value": value})["value"])


@pytest.mark.parametrize(
    ("hint", "spellings", "other"),
    [
        (int, [40, 40.0, "40"], 41),
        (float, [0, 0.0, -0.0], 0.1),
        (Decimal, ["1.0", "1.00", 1, "10e-1"], "1.00000000000000000000000000000000001"),
        (Decimal, ["1e999999", "10.0e999998"], "2e999999"),
        (uuid.UUID, [ID, ID.upper()], ID.replace("a", "b")),
        (set[int], [[0, 8, 16], [16, 8, 0, 0]], [0]),
        (Path, ["a/b", "a//b/", "./a/b"], "a"),
        (Any, [{"a": 1, "b": 2}, {"b": 2.0, "a": 1}], {"a": "1", "b": 2}),
        (list[Order], [[{"id": 1}], [{"id": 1, "cents": "0.5"}]], [{"id": 2}]),
        (
            datetime.datetime,
            ["2025-01-01T12:00:00Z", "2025-01-01T13:00:00+01:00"],
            "2025-01-01T12:00:00",
        ),
    ],
)
def test_equal_values_give_equal_json_and_others_do_not(hint, spellings, other):
    (text,) = {received(hint, spelling) for spelling in spellings}
    assert text != received(hint, other)


def test_defaults_are_filled_in_unless_they_are_sentinels():
    def pay(amount: Decimal = Decimal("1.50"), note: Any = object()): ...  # noqa: B008

    made = to_tool(pay)
    assert made.received({}) == made.received({"amount": "1.5"}) == {"amount": 1.5}


def test_a_typed_result_is_received_with_its_defaults():
    assert output_tool(Order)[0].received({"id": 1}) == {"id": 1, "cents": 0.5}
    assert output_tool(set[int])[0].received({"value": [2, 1]}) == {"value": [1, 2]}


def test_a_function_may_decide_on_approval():
    def is_large(call, ctx): ...

    made = to_tool(tool(lambda: None, name="pay", needs_approval=is_large))
    assert (made.needs_approval, made.approval_check) == (True, is_large)


def test_an_external_tool_checks_its_arguments_and_fills_in_defaults():
    properties = {"text": {"type": "string"}, "urgent": {"type": "boolean", "default": False}}
    made = external_tool("ask", "Ask.", {"properties": properties, "required": ["text"]})
    assert made.external
    assert made.validate({}) == "missing required argument `text`"
    assert made.received({"text": "Why?"}) == {"text": "Why?", "urgent": False}


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("a b", {}, "tool name"),
        ("ask", "{}", "schema of an object"),
        ("ask", {"type": "string"}, "schema of an object"),
        ("ask", {"properties": ["text"]}, "properties"),
        ("ask", {"properties": {"text": "string"}}, "properties"),
        ("ask", {"required": "text"}, "required"),
        ("ask", {"anyOf": 3}, "not a valid JSON schema"),
    ],
)
def test_a_bad_external_tool_is_refused(name, parameters, message):
    with pytest.raises(ConfigError, match=message):
        external_tool(name, "", parameters)


def test_only_a_union_with_a_plain_str_takes_prose():
    short = Annotated[str, msgspec.Meta(max_length=3)]
    assert takes_prose(Order | str) and takes_prose(Annotated[str | None, "An answer."])
    assert not any(map(takes_prose, [None, str, Order, list[str] | None, Order | short]))
    _, value_of = output_tool(Order | str)
    assert [value_of({"value": item}) for item in ("No.", {"id": 1})] == ["No.", Order(1)]
