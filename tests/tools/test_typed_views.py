"""What a tool says of its typed arguments, its result and its effects."""

from collections.abc import Awaitable, Coroutine
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pytest
from pydantic import Field

from rho_fsm.tools import (
    ToolContext,
    ToolOutput,
    external_tool,
    output_tool,
    to_tool,
    tool,
    workspace_tools,
)

UNSET = object()


@dataclass
class Refund:
    total: Decimal
    reason: str = "none"


def test_values_are_typed_and_have_every_default():
    def pay(ctx: ToolContext, refund: Refund, note: str = UNSET, to: int = Field(1)): ...

    values = to_tool(pay).values({"refund": {"total": "1.50"}})
    assert values == {"refund": Refund(Decimal("1.50")), "note": UNSET, "to": 1}


def test_a_typed_result_has_values_too():
    assert output_tool(Refund)[0].values({"total": 2}) == {"total": Decimal(2), "reason": "none"}
    assert output_tool(list[Decimal])[0].values({"value": ["0.1"]}) == {"value": [Decimal("0.1")]}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (Refund, Refund),
        ("list[Refund]", list[Refund]),
        (Awaitable[Refund], Refund),
        (Coroutine[Any, Any, int], int),
        (None, type(None)),
        ("OnlyForTypeCheckers", Any),
        (ToolOutput, Any),
        (Refund | ToolOutput, Any),
    ],
)
def test_returns_is_the_resolved_hint(written, meant):
    def look_up(): ...

    look_up.__annotations__["return"] = written
    assert to_tool(look_up).returns == meant


def test_a_tool_is_read_only_if_it_says_so(tmp_path):
    def look_up(): ...

    assert (to_tool(look_up).read_only, to_tool(look_up).returns) == (False, Any)
    assert to_tool(tool(look_up, read_only=True)).read_only
    assert external_tool("ask", "", {}, read_only=True).read_only
    assert [each.name for each in workspace_tools(tmp_path) if each.read_only] == ["read", "todo"]
