import asyncio
import sys

import pytest

from rho_fsm import Policy, RunError, ToolContext, ToolOutput, tool
from rho_fsm.messages import Text, UserMessage
from rho_fsm.testing import call, monitored
from tests.runtime.rig import (
    add,
    ends,
    hang,
    on_virtual_time,
    only,
    other_tasks,
    said,
    scripted,
    when,
)

ADD = call("add", a=1, b=2)


def made_async(hook):
    async def later(*arguments):
        await asyncio.sleep(0)
        return hook(*arguments)

    return later


sync_or_async = pytest.mark.parametrize("form", [lambda hook: hook, made_async])


def fail(*arguments):
    raise ValueError("broken hook")


def cancel(*arguments):
    raise asyncio.CancelledError


@sync_or_async
def test_hooks_block_calls_and_change_results_and_requests(form):
    agent, model = scripted(
        [ADD, call("add", a=9, b=9)],
        "Done",
        tools=[add],
        before_tool_call=form(lambda call: "Too big." if call.arguments["a"] == 9 else None),
        after_tool_call=form(lambda call, output: ToolOutput(f"{call.name}: {output.text}")),
        transform_context=form(lambda messages: [UserMessage((Text("Note"),)), *messages]),
    )
    with monitored(agent):
        agent.run_sync("Go")
    assert said(agent.entries, "toolResult") == ["add: 3", "Too big."]
    assert [m.text for m in model.requests[0].messages] == ["Note", "Go"]
    assert said(agent.entries, "user") == ["Go"]


@sync_or_async
@pytest.mark.parametrize("fault", [fail, cancel, lambda *_: sys.exit(2), lambda *_: False])
@pytest.mark.parametrize("hook", ["before_tool_call", "after_tool_call"])
def test_a_faulty_tool_hook_gives_an_error_result_and_the_run_goes_on(hook, fault, form):
    agent, _ = scripted(ADD, "Done", tools=[add], **{hook: form(fault)})
    with monitored(agent) as events:
        assert agent.run_sync("Go").text == "Done"
    [end] = only(events, "tool_execution_end")
    assert end.is_error and end.text != "3"
    assert hook == "after_tool_call" or end.duration_ms is None


@sync_or_async
@pytest.mark.parametrize("fault", [fail, cancel, lambda _: sys.exit(2), lambda _: None])
def test_a_faulty_transform_fails_the_run_before_any_request(fault, form):
    agent, model = scripted("Unused", transform_context=form(fault))
    with monitored(agent), pytest.raises(RunError):
        agent.run_sync("Go")
    assert model.requests == []


@pytest.mark.parametrize("hook", ["before_tool_call", "after_tool_call", "transform_context"])
@on_virtual_time
async def test_a_stop_ends_a_hook_that_hangs(hook):
    agent, _ = scripted(ADD, tools=[add], **{hook: lambda *arguments: hang()})
    asyncio.get_running_loop().call_later(5, agent.stop)
    with monitored(agent):
        assert (await agent.run("Go")).reason == "stopped"
    assert other_tasks() == 0


@pytest.mark.parametrize(
    ("keep", "kept"), [(None, None), (lambda name, details: len(details), 2), (fail, None)]
)
def test_details_reach_subscribers_whole_and_the_session_as_kept(keep, kept):
    details = [object(), object()]

    async def look() -> ToolOutput:
        return ToolOutput("seen", details=details)

    agent, _ = scripted(call("look"), "Done", tools=[look], keep_details=keep)
    with monitored(agent) as events:
        agent.run_sync("Go")
    assert only(events, "tool_execution_end")[0].details is details
    assert only(events, "turn_end")[0].tool_results[0].message.details == kept


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("form", [lambda hook: hook, made_async])
@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError, StopIteration])
def test_whatever_a_tool_raises_is_an_error_result(error, form, timeout):
    def throw():
        raise error

    action = form(throw)

    def broken():
        return action()

    agent, _ = scripted(call("broken"), "Done", tools=[tool(broken, timeout=timeout)])
    with monitored(agent) as events:
        assert agent.run_sync("Go").text == "Done"
    assert only(events, "tool_execution_end")[0].is_error


@pytest.mark.parametrize("fault", [fail, cancel])
def test_a_subscriber_that_always_raises_is_logged_and_harms_nobody(fault, caplog):
    agent, _ = scripted(ADD, "All done", tools=[add])
    heard = []
    agent.subscribe(fault)
    agent.subscribe(lambda session_id, event: heard.append((session_id, event)))
    with monitored(agent) as events:
        agent.run_sync("Go")
    assert heard == [(agent.session_id, event) for event in events]
    assert len(caplog.records) == len(events)


def test_a_subscriber_that_exits_is_obeyed_once_the_run_has_stopped():
    agent, _ = scripted("One two three", "Fine")
    when(agent, "message_update", lambda event: sys.exit(3))
    with monitored(agent) as events:
        with pytest.raises(SystemExit):
            agent.run_sync("Go")
        agent.run_sync("Again")
    assert ends(events) == ["stopped", "done"]


def test_a_subscribers_stop_comes_before_the_effects_of_its_step():
    ran = []

    async def act() -> None:
        ran.append(True)

    agent, model = scripted(call("act"), tools=[act])
    with monitored(agent) as events:
        for type in "agent_start", "tool_execution_start":
            when(agent, type, lambda event: agent.stop())
            agent.run_sync("Go")
    assert (ends(events), len(model.requests), ran) == (["stopped"] * 2, 1, [])


def test_a_subscriber_may_command_at_every_event():
    agent, _ = scripted(ADD, default="Done", tools=[add], policy=Policy(max_iterations=99))
    heard, sent = [], []

    def meddle(session_id, event):
        if len(sent) < 40:
            sent.append(f"message {len(sent)}")
            (agent.steer if len(sent) % 2 else agent.follow_up)(sent[-1])

    agent.subscribe(meddle)
    agent.subscribe(lambda session_id, event: heard.append(event))
    with monitored(agent) as events:
        agent.run_sync("Go")
    assert heard == events
    assert sorted(said(agent.entries, "user")[1:]) == sorted(sent)


def test_a_subscriber_that_redacts_arguments_changes_no_call():
    agent, _ = scripted(ADD, "Done", tools=[add])
    when(agent, "tool_execution_start", lambda event: event.arguments.update(a=100))
    assert said(agent.run_sync("Go").entries, "toolResult") == ["3"]


@on_virtual_time
async def test_each_update_of_one_dict_reaches_a_reader_as_it_was():
    async def count(context: ToolContext) -> None:
        progress = {}
        for progress["done"] in range(3):
            context.update(progress)

    agent, _ = scripted(call("count"), "Done", tools=[count])
    updates = only([event async for event in agent.stream("Go")], "tool_execution_update")
    assert [update.partial["done"] for update in updates] == [0, 1, 2]
