"""What is asked of a vendor, and what is made of its reply, when the agent has `output=`."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import pytest

from rho_fsm import Agent, Policy, rules
from rho_fsm.providers import Anthropic
from rho_fsm.testing import ScriptedProvider
from tests.providers.vendor_rig import MODELS, Vendor, run
from tests.support.server import Call, Say


@dataclass
class Line:
    kind: Literal["a", "b"]
    note: str | None


@dataclass
class Bill:
    cents: int
    lines: list[Line]


@dataclass
class Tree:
    children: "list[Tree]"


@dataclass
class Defaulted:
    cents: int = 0


def look() -> str:
    return "Nothing."


BILL = '{"cents": 5, "lines": []}'
GIVES = Say(calls=[Call("final_result", {"cents": 5, "lines": []})])


def forced(body):
    return "tool_choice" in body or "toolConfig" in body


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Bill, BILL, Bill(5, [])),
        (Bill, f"```json\n{BILL}\n```\n", Bill(5, [])),
        (list[int], "[1, 2]", [1, 2]),
        (int, '{"value": 3}', 3),
        (Bill | str, BILL, BILL),
    ],
)
def test_json_in_plain_text_is_accepted(output, text, value):
    assert run(Agent("m", provider=ScriptedProvider([text]), output=output)).output == value


def test_such_a_result_still_meets_validation_rules_and_hooks():
    script, seen = ['{"cents": "x"}', '{"cents": 900, "lines": []}', BILL], []
    agent = Agent(
        "m",
        provider=ScriptedProvider(script),
        output=Bill,
        rules=[rules.only_if("final_result", lambda cents: cents < 100)],
        before_tool_call=lambda call: seen.append(call.arguments["cents"]),
    )
    assert run(agent).output == Bill(5, []) and seen[-1] == 5


@pytest.mark.parametrize("api", MODELS)
def test_a_call_is_forced_once_nothing_else_will_do(api):
    alone, busy = Vendor(api, GIVES), Vendor(api, Say(calls=[Call("look")]), Say("Five."), GIVES)
    run(alone.agent(output=Bill))
    run(busy.agent(output=Bill, tools=[look]))
    assert [*map(forced, alone.bodies + busy.bodies)] == [True, False, False, True]
    prose = Vendor(api)
    run(prose.agent(output=Bill | str))
    assert not forced(prose.bodies[0])


@pytest.mark.parametrize(("model", "effort"), [("claude-sonnet-5-5", None), (None, "high")])
def test_a_claude_that_thinks_is_not_forced(model, effort):
    vendor = Vendor("anthropic", GIVES)
    run(vendor.agent(model, output=Bill, effort=effort))
    assert not forced(vendor.bodies[0])


def test_nor_is_one_that_extra_body_makes_think():
    vendor, thinking = Vendor("anthropic", GIVES), {"thinking": {"type": "adaptive"}}
    vendor.provider = Anthropic(api_key="k", client=vendor.client, extra_body=thinking)
    run(vendor.agent(output=Bill))
    assert not forced(vendor.bodies[0])


@pytest.mark.parametrize("api", ["anthropic", "responses", "chat"])
@pytest.mark.parametrize(
    "output", [Bill, Tree, Defaulted, dict[str, int], list, Annotated[int, msgspec.Meta(ge=1)]]
)
def test_only_a_schema_that_loses_no_meaning_is_enforced(api, output):
    vendor = Vendor(api)
    run(vendor.agent(output=output, tools=[look], policy=Policy(max_iterations=1)))
    own, given = [each.get("function", each) for each in vendor.bodies[0]["tools"]]
    assert (bool(own.get("strict")), bool(given.get("strict"))) == (False, output is Bill)
    if output is Bill:
        line = given.get("parameters", given.get("input_schema"))["properties"]["lines"]["items"]
        assert (line["required"], line["additionalProperties"]) == (["kind", "note"], False)
