"""A constraint is checked, or its tool is refused."""

from typing import Annotated

import msgspec
import pydantic
import pytest

from rho_fsm import Agent
from rho_fsm.errors import ConfigError
from rho_fsm.testing import ScriptedProvider

Small = Annotated[int, msgspec.Meta(le=5)]


def tool_with(hint):
    def pay(order: list[pydantic.create_model("Order", cents=(hint, ...))]) -> str:
        return "Paid."

    return Agent("m", provider=ScriptedProvider([]), tools=[pay]).tools[0]


@pytest.mark.parametrize("hint", [Small, Small | None, list[Small]])
def test_one_that_a_pydantic_model_would_pass_over_is_refused(hint):
    with pytest.raises(ConfigError, match=r"Order\.cents would not be checked"):
        tool_with(hint)


def test_a_description_is_no_constraint():
    pay = tool_with(Annotated[int, msgspec.Meta(description="Cents."), pydantic.Field(le=5)])
    assert pay.validate({"order": [{"cents": 9}]}) and not pay.validate({"order": [{"cents": 5}]})
