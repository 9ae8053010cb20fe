import asyncio

import pytest

from rho_fsm import Policy, Price
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage
from rho_fsm.model import ProviderError
from rho_fsm.testing import call, monitored
from tests.runtime.rig import (
    FOREVER,
    add,
    hang,
    on_virtual_time,
    only,
    other_tasks,
    pay,
    said,
    scripted,
)

PRICED = {"prices": {"m": Price(1_000_000, 0)}}  # A dollar a token.
ASK = call("helper", task="Help")


def parent_of(child, *script, **settings):
    return scripted(*script, default="Done", tools=[child.as_tool("helper", "Helps.")], **settings)


def test_each_call_has_a_fresh_conversation_and_shows_its_progress():
    child, model = scripted(call("add", a=1, b=2), "It is 3", "Again", tools=[add], system="Sums.")
    parent, _ = parent_of(child, ASK, ASK)
    with monitored(parent) as events:
        parent.run_sync("Go")
    assert said(parent.entries, "toolResult") == ["It is 3", "Again"]
    assert [len(request.messages) for request in model.requests] == [1, 3, 1]
    assert (model.requests[2].system, child.entries) == ("Sums.", [])
    progress = "".join(event.partial for event in only(events, "tool_execution_update"))
    assert progress == "\n[add]\nIt is 3Again"


@pytest.mark.parametrize(
    ("script", "settings", "text", "is_error"),
    [
        ([call("final_result", value=[1])], {"output": list[int]}, "[1]", False),
        ([ProviderError("no such model")], {}, "The sub-agent failed", True),
        ([call("unknown")], {"policy": Policy(max_iterations=1)}, "max_iterations", True),
        ([call("pay", amount=1), lambda r: r.messages[-1].text], {"tools": [pay]}, "denied", False),
    ],
)
def test_the_parent_learns_how_the_child_ended(script, settings, text, is_error):
    parent, _ = parent_of(scripted(*script, **settings)[0], ASK)
    with monitored(parent) as events:
        assert parent.run_sync("Go").reason == "done"
    [end] = only(events, "tool_execution_end")
    assert text in end.text and end.is_error == is_error


@pytest.mark.parametrize("line", [["Half", FOREVER], call("hang")])
@pytest.mark.parametrize("grace", [0, 2])
@on_virtual_time
async def test_a_stop_reaches_the_child_and_what_it_spent_is_counted(line, grace):
    child, model = scripted([call("add", a=1, b=1), Usage(3)], line, tools=[add, hang], **PRICED)
    parent, _ = parent_of(child, ASK, policy=Policy(stop_grace=grace))
    asyncio.get_running_loop().call_later(1, parent.stop)
    with monitored(parent):
        result = await parent.run("Go")
    assert (result.reason, result.usage.cost, len(model.requests)) == ("stopped", 3, 2)
    assert other_tasks() == 0


def test_the_cost_of_children_and_grandchildren_counts_toward_the_parent():
    grandchild, _ = scripted(default=["Leaf", Usage(1)], **PRICED)
    child, _ = parent_of(grandchild, [ASK, ASK, Usage(10)], **PRICED)
    parent, _ = parent_of(child, [ASK, Usage(100)], **PRICED)
    usage = parent.run_sync("Go").usage
    assert (usage.input, usage.cost) == (112, 112)


@pytest.mark.parametrize("children", [1, 3, 6])
@on_virtual_time
async def test_no_child_starts_a_call_past_the_parents_cap_and_none_goes_uncounted(children):
    def spend(request):
        return ["Adding", 0.1 + len(model.requests) / 7, "up", call("add", a=1, b=1), Usage(1)]

    child, model = scripted(default=spend, tools=[add], **PRICED)
    parent, own = parent_of(
        child, [*[ASK] * children, Usage(output=1)], policy=Policy(max_cost=5), **PRICED
    )
    with monitored(parent):
        result = await parent.run("Go")
    under_way = min(children, 4) - 1
    assert (result.reason, len(own.requests)) == ("cost_cap", 1)
    assert result.usage.cost == len(model.requests) == 5 + under_way


def test_a_child_whose_price_becomes_unknown_does_not_run_under_a_cap():
    child, model = scripted("Free?", **PRICED)
    parent, _ = parent_of(child, ASK, policy=Policy(max_cost=5), **PRICED)
    child.set_model("unpriced")
    assert "price" in said(parent.run_sync("Go").entries, "toolResult")[0]
    assert model.requests == []


def test_a_cap_is_refused_up_front_if_a_sub_agent_has_no_price():
    middle = scripted(tools=[scripted()[0].as_tool("inner", "Helps.")], **PRICED)[0]
    with pytest.raises(ConfigError, match="needs the price"):
        scripted(tools=[middle.as_tool("helper", "Helps.")], policy=Policy(max_cost=1), **PRICED)
