"""Sub-agents that are part of their parent's run: their events, their approvals, their end."""

import asyncio
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from attrs import evolve

from rho_fsm import Approve, Deny, Policy, ToolContext, ToolOutput, rules
from rho_fsm.errors import RefusedError
from rho_fsm.messages import ToolCall, Usage
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import assert_valid, call
from tests.runtime.bank import (
    assert_refused,
    echo,
    inspect,
    inspecting,
    records,
    refund,
    refunding,
    waiting,
)
from tests.runtime.family import family
from tests.runtime.rig import RemoteStore, event_of, hang, on_loop, only, said, scripted, when

LOWER = {"order": "7", "amount": 40}


def asking(call_id):
    return ToolCall(call_id, "ask", {"task": "Refund it."})


def specialist(*steps, nested=True, tools=(refund, inspect), **settings):
    """Takes `steps` in each conversation, and then says what it was last told."""

    def answer(request):
        done = sum(message.role == "assistant" for message in request.messages)
        return steps[done] if done < len(steps) else echo(request)

    child, _ = scripted(default=answer, tools=tools, **settings)
    return child.as_tool("ask", "Ask the specialist.", nested=nested)


@pytest.fixture
def paid():
    return []


@pytest.fixture(params=["file", "remote"])
def desk(request, watched, paid, tmp_path):
    """Each call opens the same session anew, as another process would."""
    session = tmp_path / "desk.jsonl" if request.param == "file" else RemoteStore()

    def make(child, *script, **settings):
        return watched(*script, tools=[child], deps=paid, session=session, default=echo, **settings)

    return make


def test_the_child_inherits_deps_only_if_it_has_none(desk, paid):
    own = []
    desk(specialist(refunding("c", 1)), asking("p"))[0].run_sync("Go.")
    desk(specialist(refunding("c", 2), deps=own), asking("q"))[0].run_sync("Go.")
    assert (paid, own) == ([("7", 1)], [("7", 2)])


def test_the_childs_events_are_a_trace_of_one_session_across_a_pause(desk):
    child = specialist(refunding("c"))
    first, _, before = desk(child, asking("p"))
    first.run_sync("Go.")
    second, _, after = desk(child)
    second.resume_sync({"p/c": True})
    lines = [event.partial for event in only(before + after, "tool_execution_update")]
    assert_valid(lines)
    assert [line["reason"] for line in lines if line["type"] == "agent_end"] == ["paused", "done"]
    (session_id,) = {line["session_id"] for line in lines}
    assert session_id != first.session_id


def test_a_waiting_call_of_the_child_is_the_parents_to_answer(desk, paid):
    child = specialist(refunding("c1", 5), refunding("c2"))
    first, _, events = desk(child, asking("p"))
    assert waiting(first.run_sync("Go.")) == [("p/c2", "approval")]
    assert [event.id for event in only(events, "tool_approval_request")] == ["p/c2"]
    agent, _, _ = desk(child)
    assert [(call.name, call.arguments["amount"]) for call in agent.pending] == [("refund", 100)]
    assert agent.resume_sync({"p/c2": Approve(LOWER, by="lead")}).text.endswith("refunded 40")
    assert paid == [("7", 5), ("7", 40)]
    assert [each["by"] for each in records(agent, "rho.approval")] == ["lead"]


@pytest.mark.parametrize("turns", ["aaa", "aba", "abb", "bab"])
def test_agents_can_take_turns_at_resuming_a_child(desk, paid, turns):
    """An agent keeps the child that paused under it, which another may have taken further."""
    child = specialist(*[refunding("c", amount) for amount in (100, 200, 300)])
    agents = {"a": desk(child, asking("p"))[0], "b": desk(child)[0]}
    result, asked = agents["a"].run_sync("Go."), set()
    for turn in turns:
        asked.add(result.pending[0].id)
        result = agents[turn].resume_sync({result.pending[0].id: True})
    assert (result.reason, len(asked)) == ("done", 3)
    assert paid == [("7", 100), ("7", 200), ("7", 300)]


def test_a_child_that_is_replaced_while_it_waits_judges_its_past_by_its_own_rules(desk, paid):
    steps = refunding("c1", 5), refunding("c2", 100), refunding("c3", 6)
    agent, _, _ = desk(specialist(*steps), asking("p"))
    agent.run_sync("Go.")
    agent.set_tools([specialist(*steps, rules=[rules.at_most(2, "refund")])])
    agent.resume_sync({"p/c2": True})
    assert paid == [("7", 5), ("7", 100)]


def test_a_subscriber_of_the_parent_can_answer_on_the_spot(desk, paid):
    agent, _, _ = desk(specialist([refunding("c1"), refunding("c2", 60)]), asking("p"))
    when(agent, "tool_approval_request", lambda event: agent.approve(event.id), once=False)
    assert (agent.run_sync("Go.").reason, sorted(paid)) == ("done", [("7", 60), ("7", 100)])


def test_a_denial_and_an_outside_result_reach_the_child(desk, paid):
    child = specialist(inspecting("c1"), refunding("c2"))
    assert waiting(desk(child, asking("p"))[0].run_sync("Go.")) == [("p/c1", "result")]
    assert waiting(desk(child)[0].resume_sync({"p/c1": ToolOutput("Fine.")})) == [
        ("p/c2", "approval")
    ]
    assert desk(child)[0].resume_sync({"p/c2": Deny("it is fine")}).text.endswith("it is fine")
    assert paid == []


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"c1": True}, "no unanswered call"),
        ({"p/nobody": True}, "no unanswered call"),
        ({"p/c1": ToolOutput("refunded")}, "approve or deny"),
        ({"p/c1": Approve({"order": "7", "amount": "lots"})}, "amount"),
        ({"p/c2": True}, "already been answered|no unanswered call"),
        ({"p": True}, "'p'"),
        ({"p": False}, "'p'"),
    ],
)
def test_a_wrong_answer_for_a_child_is_refused(desk, paid, answers, cause):
    child = specialist([refunding("c1"), refunding("c2", 60)])
    desk(child, asking("p"))[0].run_sync("Go.")
    desk(child)[0].resume_sync({"p/c2": True})
    agent, _, events = desk(child)
    assert_refused(agent, events, lambda: agent.resume_sync(answers), cause)
    agent.resume_sync({"p/c1": True})
    assert paid == [("7", 60), ("7", 100)]


def test_an_approval_does_not_carry_over_to_a_later_call_with_the_same_id(desk, paid):
    """Some servers number the calls of each reply from 0."""
    child = specialist(refunding("call_0"), refunding("call_0", 9000))
    (first,) = desk(child, asking("p"))[0].run_sync("Go.").pending
    (second,) = desk(child)[0].resume_sync({first.id: True}).pending
    assert waiting(desk(child)[0].resume_sync()) == [(second.id, "approval")]
    with pytest.raises(RefusedError):
        desk(child)[0].resume_sync({first.id: True})
    assert paid == [("7", 100)]


def test_a_call_of_the_parent_cannot_take_the_id_of_its_childs(watched, paid):
    tools = [specialist(refunding("c")), refund]
    agent, _, _ = watched([asking("p"), refunding("p/c", 9000)], tools=tools, deps=paid)
    assert len({call.id for call in agent.run_sync("Go.").pending}) == 2
    agent.resume_sync({"p/c": True})
    assert paid == [("7", 100)]


def test_the_call_to_the_child_can_itself_need_approval_which_is_taken_once(desk, paid):
    child = evolve(specialist(refunding("c")), needs_approval=True)
    desk(child, asking("p"))[0].run_sync("Go.")
    assert waiting(desk(child)[0].resume_sync({"p": True})) == [("p/c", "approval")]
    agent, _, events = desk(child)
    assert_refused(agent, events, lambda: agent.resume_sync({"p": True}), "already been answered")
    assert (agent.resume_sync({"p/c": True}).reason, paid) == ("done", [("7", 100)])


def test_an_idempotent_child_that_starts_again_after_a_crash_asks_again(watched, paid):
    settings = {"tools": [evolve(specialist(refunding("c")), idempotent=True)], "default": echo}
    whole, _, _ = watched(asking("p"), deps=[], **settings)
    whole.run_sync("Go.")
    went_on_at = len(whole.entries) + 2  # The decision and the call's second start are stored.
    whole.resume_sync({"p/c": True})
    agent, _, _ = watched(session=MemoryStore(whole.entries[:went_on_at]), deps=paid, **settings)
    (asked,) = agent.resume_sync({"p/c": True}).pending  # A retry of the answer that was cut short.
    assert (asked.id != "p/c", agent.resume_sync().pending, paid) == (True, [asked], [])
    with pytest.raises(RefusedError):
        agent.resume_sync({"p/c": True})
    assert agent.resume_sync({asked.id: Approve(LOWER)}).text.endswith("refunded 40")


@on_loop
async def test_a_stream_waits_for_a_childs_approval_and_refuses_wrong_answers(watched, paid):
    agent, _, _ = watched(asking("p"), "ok", tools=[specialist(refunding("c"))], deps=paid)
    async for event in agent.stream("Go."):
        if event.type == "tool_approval_request":
            with pytest.raises(RefusedError, match="amount"):
                agent.approve(event.id, {"order": "7", "amount": "lots"})
            agent.approve(event.id, LOWER)
            with pytest.raises(RefusedError, match="'p/c'"):
                agent.approve(event.id)
    assert paid == [("7", 40)]


def test_two_children_wait_side_by_side_and_are_answered_apart(desk, paid):
    child = specialist(refunding("c"))
    first = desk(child, [asking("p"), asking("q")])[0].run_sync("Go.")
    assert waiting(first) == [("p/c", "approval"), ("q/c", "approval")]
    assert waiting(desk(child)[0].resume_sync({"q/c": Approve(LOWER)})) == [("p/c", "approval")]
    assert desk(child)[0].resume_sync({"p/c": False}).reason == "done"
    assert paid == [("7", 40)]


def test_the_childs_own_rules_hold_across_its_pauses(desk, paid):
    child = specialist(refunding("c1"), refunding("c2", 5), rules=[rules.at_most(1, refund)])
    desk(child, asking("p"))[0].run_sync("Go.")
    assert "at most once" in desk(child)[0].resume_sync({"p/c1": True}).text
    assert paid == [("7", 100)]


def test_a_paused_child_counts_as_one_call_under_the_parents_rules(desk, paid):
    child, once = specialist(refunding("c")), [rules.at_most(1, "ask")]
    first, _, _ = desk(child, [asking("p"), asking("q")], rules=once)
    assert waiting(first.run_sync("Go.")) == [("p/c", "approval")]
    agent, _, _ = desk(child, rules=once)
    assert "at most once" in agent.resume_sync({"p/c": True}).text
    assert (paid, agent.unresolved) == ([("7", 100)], [])


@pytest.mark.parametrize(("on_pending", "payments"), [("cancel", []), ("queue", [("7", 100)])])
def test_a_new_prompt_treats_a_childs_call_like_any_other(desk, paid, on_pending, payments):
    child = specialist(refunding("c"))
    desk(child, asking("p"))[0].run_sync("Go.")
    agent, _, _ = desk(child)
    if pending := agent.run_sync("Hello?", on_pending=on_pending).pending:
        agent.resume_sync({pending[0].id: True})
    assert (paid, said(agent.entries, "assistant")[-1]) == (payments, "Hello?")


@on_loop
async def test_a_stop_reaches_a_child_that_was_resumed(watched, paid):
    child = specialist(refunding("c"), call("hang"), tools=[refund, hang])
    policy = Policy(stop_grace=0.01)
    agent, _, _ = watched(asking("p"), tools=[child], deps=paid, policy=policy)
    await agent.run("Go.")
    run = asyncio.create_task(agent.resume({"p/c": True}))
    while (await event_of(agent, "tool_execution_update")).partial and not paid:
        pass
    agent.stop()
    assert ((await run).reason, agent.pending, paid) == ("stopped", [], [("7", 100)])


@pytest.mark.slow
def test_a_childs_lines_that_a_session_cannot_hold_are_left_out(desk):
    def nested(levels):
        inner = call("inspect", order=functools.reduce(lambda x, _: [x], range(95), 7))
        below = nested(levels - 1) if levels else None
        return specialist(call("ask", task="Go"), tools=[below]) if below else specialist(inner)

    agent, *_ = desk(nested(36), asking("a"))
    assert agent.run_sync("Go").reason == "done"


def test_a_childs_lines_that_are_too_large_are_left_out(desk, monkeypatch):
    monkeypatch.setattr("rho_fsm.limits.SESSION_LINE_BYTES", 3_000)
    monkeypatch.setattr("rho_fsm.limits.CHILD_LINES_BYTES", 2_000)
    agent, *_ = desk(specialist(*[call("unknown")] * 9), asking("a"))
    assert agent.run_sync("Go").reason == "done"


def test_a_childs_tokens_count_once_and_toward_the_parents_cap(desk):
    child = specialist([refunding("c1"), Usage(10)], [refunding("c2", 1), Usage(100)])
    assert desk(child, asking("p"))[0].run_sync("Go.").usage.total == 10
    result = desk(child, policy=Policy(max_tokens=50))[0].resume_sync({"p/c1": True})
    assert (result.usage.total, result.reason) == (100, "token_cap")


def test_a_childs_typed_result_is_the_calls_result(desk):
    child = specialist(refunding("c"), call("final_result", value=[1, 2]), output=list[int])
    desk(child, asking("p"))[0].run_sync("Go.")
    assert desk(child)[0].resume_sync({"p/c": True}).text.replace(" ", "") == "[1,2]"


def test_after_a_crash_at_any_write_the_childs_call_runs_at_most_once(watched):
    settings = {"tools": [specialist(refunding("c"))], "default": "ok"}
    whole, _, _ = watched(asking("p"), deps=[], **settings)
    whole.run_sync("Go.")
    paused_at = len(whole.entries)
    whole.resume_sync({"p/c": Approve(LOWER)})
    for kept in range(paused_at + 1, len(whole.entries)):
        paid = []
        agent, _, _ = watched(session=MemoryStore(whole.entries[:kept]), deps=paid, **settings)
        had_gone_on = len(records(agent, "rho.tool_start")) == 2
        assert (agent.pending, agent.resume_sync().reason) == ([], "done")
        assert paid == ([] if had_gone_on else [("7", 40)])


@pytest.mark.parametrize("step", [refunding("c"), inspecting("c")], ids=["approval", "result"])
def test_without_nested_the_child_is_told_that_nobody_could_be_asked(desk, step):
    result = desk(specialist(step, nested=False, deps=[]), asking("p"))[0].run_sync("Go.")
    assert (result.reason, result.pending) == ("done", [])
    assert "nobody could be asked" in result.text


def test_without_nested_the_child_has_only_its_own_deps_and_shows_only_text(desk):
    async def whose(context: ToolContext) -> str:
        return repr(context.deps)

    agent, _, events = desk(specialist(call("whose"), nested=False, tools=[whose]), asking("p"))
    agent.run_sync("Go.")
    assert [e.partial for e in only(events, "tool_execution_update")] == ["\n[whose]\n", "", "None"]


def step_in_a_process(folder, *answers, **environment):
    command = [sys.executable, "-m", "tests.runtime.family", folder, *answers]
    run = functools.partial(subprocess.run, capture_output=True, text=True, timeout=120)
    return run(command, cwd=Path(__file__).parents[2], env=os.environ | environment)


def test_a_grandchilds_approval_is_answered_in_another_process_and_nothing_runs_again(tmp_path):
    (asked,) = family(tmp_path).run_sync("Pay.").pending
    assert (asked.name, asked.via, asked.id.count("/")) == ("pay", ("down", "down"), 2)
    before = (tmp_path / "deeds").read_text()
    done = step_in_a_process(tmp_path, asked.id)
    assert (done.stdout, done.stderr) == ("paid 40\n", "")
    since = (tmp_path / "deeds").read_text().removeprefix(before)
    assert since.splitlines() == ["pay 40", "grandchild thinks", "child thinks", "parent thinks"]


@pytest.mark.slow
def test_a_grandchilds_payment_is_not_repeated_when_its_process_dies_under_it(tmp_path):
    asked = step_in_a_process(tmp_path).stdout.strip()
    assert step_in_a_process(tmp_path, asked, DIE_WHILE_PAYING="1").returncode == 9
    step_in_a_process(tmp_path, asked)  # The host, which heard nothing, sends its answer again.
    step_in_a_process(tmp_path)
    assert "outcome is unknown" in said(family(tmp_path).entries, "assistant")[-1]
    assert (tmp_path / "deeds").read_text().count("pay 40") == 1
