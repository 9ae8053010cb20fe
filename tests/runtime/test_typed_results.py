from dataclasses import dataclass

import pytest

from rho_fsm import RunError
from rho_fsm.testing import call, monitored
from tests.runtime.rig import add, scripted, when


@dataclass
class City:
    name: str
    people: int


GOOD = call("final_result", name="Oslo", people=7)
BAD = call("final_result", name="Oslo", people="many")


@pytest.mark.parametrize(
    ("output", "line", "value"),
    [
        (City, GOOD, City("Oslo", 7)),
        (list[int], call("final_result", value=[1, 2]), [1, 2]),
        (bool, call("final_result", value=False), False),
        (City, [BAD, GOOD, call("add", a=1, b=1)], City("Oslo", 7)),
    ],
)
def test_a_valid_result_ends_the_run_as_a_typed_value(output, line, value):
    agent, _ = scripted(line, output=output, tools=[add])
    with monitored(agent):
        result = agent.run_sync("Go")
    assert (result.output, result.reason) == (value, "done")


def test_an_invalid_value_and_plain_text_are_sent_back():
    agent, model = scripted(BAD, "Oslo has seven.", GOOD, output=City)
    with monitored(agent):
        assert agent.run_sync("Go").output == City("Oslo", 7)
    assert "people" in model.requests[1].messages[-1].text
    assert "final_result" in model.requests[2].messages[-1].text


@pytest.mark.parametrize("line", [BAD, "Plain text"])
def test_corrections_are_bounded_in_each_run(line):
    agent, model = scripted(default=line, output=City)
    for requests in 4, 8:
        with monitored(agent), pytest.raises(RunError, match="3 corrections") as caught:
            agent.run_sync("Go")
        assert (len(model.requests), caught.value.result.output) == (requests, None)


def test_the_last_result_counts_and_no_run_inherits_one():
    agent, _ = scripted(GOOD, call("final_result", name="Rome", people=9), "Half", output=City)
    when(agent, "tool_execution_start", lambda event: agent.steer("No, Rome"))
    assert agent.run_sync("Go").output == City("Rome", 9)
    when(agent, "message_update", lambda event: agent.stop())
    assert agent.run_sync("Again").output is None


def test_the_result_tool_outlasts_a_change_of_tools():
    agent, model = scripted(GOOD, output=City)
    agent.set_tools([add])
    assert agent.run_sync("Go").output == City("Oslo", 7)
    assert [tool.name for tool in model.requests[0].tools] == ["add", "final_result"]
