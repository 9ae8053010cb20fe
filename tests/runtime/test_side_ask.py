import asyncio

import pytest

from rho_fsm import Policy, RunError
from rho_fsm.testing import call
from tests.runtime.rig import add, event_of, hang, on_virtual_time, scripted


@on_virtual_time
async def test_a_running_call_is_not_said_to_be_interrupted():
    async def quick() -> str:
        return "done"

    agent, model = scripted([call("quick"), call("hang")], "Waiting", tools=[quick, hang])
    run = asyncio.create_task(agent.run("Go"))
    await event_of(agent, "tool_execution_end")
    assert await agent.side_ask("Well?") == "Waiting"
    texts = [message.text for message in model.requests[1].messages[2:]]
    assert texts == ["done", "This call has no result yet.", "Well?"]
    agent.stop()
    await run


@on_virtual_time
async def test_no_answer_is_an_error():
    agent, _ = scripted(default=call("add", a=1, b=2), tools=[add])
    with pytest.raises(RunError, match="no answer"):
        await agent.side_ask("Well?")


@on_virtual_time
async def test_it_sees_what_another_agent_added_to_the_file(tmp_path):
    agent, model = scripted("Ada", session=tmp_path / "s.jsonl")
    await scripted("Hello", session=tmp_path / "s.jsonl")[0].run("I am Ada")
    await agent.side_ask("Who?")
    assert [message.text for message in model.requests[0].messages] == ["I am Ada", "Hello", "Who?"]


@on_virtual_time
async def test_it_pays_for_no_summary_while_the_context_fits():
    agent, model = scripted(default="word " * 300, policy=Policy(context_window=1400))
    for prompt in "abc":
        await agent.run(prompt)
    await agent.side_ask("Well?")
    assert len(model.requests) == 4
