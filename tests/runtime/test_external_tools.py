"""Tools that something else runs: the call pauses the run, and a `ToolOutput` answers it."""

import functools

import pytest
from attrs import astuple

from rho_fsm import Approve, Deny, RunError, ToolOutput, external_tool, rules
from rho_fsm.messages import ToolCall
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import call
from tests.runtime.bank import (
    assert_refused,
    echo,
    inspect,
    inspecting,
    refund,
    refunding,
    waiting,
)
from tests.runtime.rig import RemoteStore, on_loop, only, said, when

BROKEN = ToolOutput("It is broken.")
INSPECT_FIRST = [rules.requires(refund, after=inspect, same="order")]


@pytest.fixture
def paid():
    return []


@pytest.fixture(params=["file", "remote"])
def desk(request, watched, paid, tmp_path):
    """Each call opens the same session anew, as another process would."""
    session = tmp_path / "desk.jsonl" if request.param == "file" else RemoteStore()
    return functools.partial(
        watched, tools=[inspect, refund], deps=paid, session=session, default=echo
    )


def test_the_call_pauses_the_run_and_a_later_agent_gives_its_result(desk):
    first, model, events = desk(inspecting("a"))
    result = first.run_sync("Look.")
    assert model.requests[0].tools[0] == inspect.spec
    assert (result.reason, waiting(result)) == ("paused", [("a", "result")])
    assert [(e.id, e.arguments) for e in only(events, "tool_result_request")] == [
        ("a", {"order": "7"})
    ]
    agent, _, events = desk()
    assert agent.pending == result.pending
    assert agent.resume_sync({"a": ToolOutput("Broken.", details={"bay": 3})}).text == "Broken."
    assert [event.details for event in only(events, "tool_execution_end")] == [{"bay": 3}]


@on_loop
async def test_even_a_stream_that_waits_for_approvals_pauses_for_a_result(watched):
    agent, _, _ = watched(inspecting("a"), tools=[inspect])
    assert [event async for event in agent.stream("Look.")][-1].reason == "paused"


def test_a_subscriber_can_give_the_result_on_the_spot(desk):
    agent, _, _ = desk(inspecting("a"))
    when(agent, "tool_result_request", lambda event: agent.give_result(event.id, BROKEN))
    assert agent.run_sync("Look.").text == BROKEN.text


def test_only_the_model_sees_the_alias_of_a_parameter_that_providers_refuse(watched):
    fields = {"$filter": {"type": "string"}, "$top": {"type": "integer", "default": 5}}
    find = external_tool("find", "Find.", {"properties": fields, "required": ["$filter"]})
    sent = [{"_filter": "a"}, {"$filter": "a"}, {"_filter": "b", "$filter": "c"}, {"$filter": "d"}]
    once = rules.at_most(1, find, same="$filter")
    agent, model, events = watched(
        [call("find", **each) for each in sent], tools=[find], rules=[once]
    )
    pending = agent.run_sync("Look.").pending
    shown = model.requests[0].tools[0].parameters
    assert ([*shown["properties"]], shown["required"]) == (["_filter", "_top"], ["_filter"])
    assert [each.arguments for each in pending] == [{"$filter": each, "$top": 5} for each in "ad"]
    assert "invalid" in [event.cause for event in only(events, "tool_execution_end")]


def test_arguments_that_do_not_fit_the_schema_go_back_to_the_model(desk):
    result = desk(ToolCall("a", "inspect", {}))[0].run_sync("Look.")
    assert (result.reason, result.pending) == ("done", [])
    assert "missing required argument `order`" in result.text


@pytest.mark.parametrize("answer", [True, False, Approve({"order": "8"}), Deny("no")])
def test_an_approval_is_no_result(desk, answer):
    agent, _, events = desk(inspecting("a"))
    agent.run_sync("Look.")
    assert_refused(agent, events, lambda: agent.resume_sync({"a": answer}), "with a ToolOutput")


def test_results_may_come_one_at_a_time_but_each_only_once(desk):
    desk([inspecting("a"), inspecting("b", "8"), refunding("c")])[0].run_sync("Look.")
    assert waiting(desk()[0].resume_sync({"b": BROKEN})) == [("a", "result"), ("c", "approval")]
    agent, _, events = desk()
    assert_refused(agent, events, lambda: agent.resume_sync({"b": BROKEN}), "already been answered")
    agent.resume_sync({"a": ToolOutput("It is fine."), "c": True})
    assert said(agent.entries, "toolResult") == ["It is fine.", "It is broken.", "refunded 100"]


def test_a_resume_without_the_result_goes_on_waiting(desk):
    desk(inspecting("a"))[0].run_sync("Look.")
    agent, model, _ = desk()
    assert (waiting(agent.resume_sync()), model.requests) == ([("a", "result")], [])


def test_a_call_can_need_approval_first_and_then_waits_with_the_edited_arguments(desk):
    desk = functools.partial(
        desk, tools=[external_tool(*astuple(inspect.spec), needs_approval=True)]
    )
    agent, _, events = desk(inspecting("a"))
    assert waiting(agent.run_sync("Look.")) == [("a", "approval")]
    assert_refused(agent, events, lambda: agent.resume_sync({"a": BROKEN}), "approve or deny")
    result = desk()[0].resume_sync({"a": Approve({"order": "8"})})
    for pending in (result.pending, desk()[0].pending):
        assert [(call.needs, call.arguments) for call in pending] == [("result", {"order": "8"})]
    assert desk()[0].resume_sync({"a": BROKEN}).text.endswith(BROKEN.text)


def test_the_hook_can_redact_a_result_before_anything_stores_it(desk):
    desk([inspecting("a"), inspecting("b")])[0].run_sync("Look.")
    agent, _, _ = desk(after_tool_call=lambda call, output: ToolOutput("[redacted]"))
    agent.resume_sync({"a": ToolOutput("card 4242")})
    assert "card 4242" not in repr(agent.entries) and "[redacted]" in repr(agent.entries)


@pytest.mark.parametrize(("is_error", "payments"), [(False, [("7", 5)]), (True, [])])
def test_a_rule_holds_a_sibling_back_until_the_result_says_what_happened(
    desk, paid, is_error, payments
):
    first, _, _ = desk([inspecting("a"), refunding("b", 5)], rules=INSPECT_FIRST)
    assert (waiting(first.run_sync("Look.")), paid) == ([("a", "result")], [])
    desk(rules=INSPECT_FIRST)[0].resume_sync({"a": ToolOutput("Seen.", is_error=is_error)})
    assert paid == payments


def test_a_job_that_a_new_prompt_gave_up_on_may_have_happened(desk):
    once = [rules.at_most(1, inspect)]
    desk(inspecting("a"), rules=once)[0].run_sync("Look.")
    agent, _, _ = desk(inspecting("b"), rules=once)
    assert agent.run_sync("Try again.").reason == "done"
    abandoned, refused = said(agent.entries, "toolResult")
    assert "outcome is unknown" in abandoned and "at most once" in refused
    assert [call.id for call in agent.unresolved] == ["a"]


def test_a_job_that_is_still_awaited_is_not_listed_as_unresolved(desk):
    desk(inspecting("a"), rules=INSPECT_FIRST)[0].run_sync("Look.")
    agent, _, _ = desk(rules=INSPECT_FIRST)
    assert (waiting(agent), agent.unresolved) == ([("a", "result")], [])


@pytest.mark.parametrize("at", ["agent_start", "turn_start", "tool_execution_start"])
def test_a_stop_does_not_lose_a_result_that_the_resume_brought(desk, at):
    desk(inspecting("a"))[0].run_sync("Look.")
    agent, _, _ = desk(refunding("b", 5), rules=INSPECT_FIRST)
    when(agent, at, lambda event: agent.stop())
    assert agent.resume_sync({"a": BROKEN}).reason == "stopped"
    assert said(agent.entries, "toolResult") == [BROKEN.text]
    assert agent.run_sync("Go on.").text == "refunded 5"


def test_a_stop_does_not_let_a_result_past_the_hook_that_would_redact_it(desk):
    desk(inspecting("a"))[0].run_sync("Look.")
    agent, _, _ = desk(after_tool_call=lambda call, output: ToolOutput("[redacted]"))
    when(agent, "agent_start", lambda event: agent.stop())
    agent.resume_sync({"a": ToolOutput("card 4242")})
    assert "card 4242" not in repr(agent.entries) and "withheld" in repr(agent.entries)


def test_a_result_that_cannot_be_stored_can_be_given_again(watched):
    store = RemoteStore()
    agent, _, _ = watched(inspecting("a"), default=echo, tools=[inspect], session=store)
    agent.run_sync("Look.")
    store.failing.add("append")
    with pytest.raises(RunError, match="append is down"):
        agent.resume_sync({"a": BROKEN})
    store.failing.clear()
    assert agent.resume_sync({"a": BROKEN}).text == BROKEN.text


def test_after_a_crash_at_any_write_the_result_is_stored_or_still_awaited(watched):
    settings = {"tools": [inspect], "default": echo}
    whole, _, _ = watched(inspecting("a"), **settings)
    whole.run_sync("Look.")
    whole.resume_sync({"a": BROKEN})
    started = next(i for i, entry in enumerate(whole.entries) if "request" in repr(entry))
    for kept in range(started + 1, len(whole.entries)):
        agent, _, _ = watched(session=MemoryStore(whole.entries[:kept]), **settings)
        assert agent.resume_sync({call.id: BROKEN for call in agent.pending}).text == BROKEN.text


def test_the_typed_result_waits_for_the_jobs_of_its_batch(desk):
    first, _, _ = desk([call("final_result", value=1), inspecting("a")], output=int)
    result = first.run_sync("Look.")
    assert (result.reason, result.output) == ("paused", None)
    assert desk(output=int)[0].resume_sync({"a": BROKEN}).output == 1


def test_an_agent_that_lacks_the_tool_refuses_the_result_and_leaves_the_call_waiting(desk):
    desk(inspecting("a"))[0].run_sync("Look.")
    agent, _, events = desk(tools=[])
    assert_refused(agent, events, lambda: agent.resume_sync({"a": BROKEN}), "'inspect'.*missing")
    assert desk()[0].resume_sync({"a": BROKEN}).text == BROKEN.text
