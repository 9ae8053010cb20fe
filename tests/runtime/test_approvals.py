"""A person's answers: edits, reasons, who decided, and what happens while a call waits."""

import asyncio
import functools

import pytest

from rho_fsm import Approve, Deny, Policy, RunError, ToolContext, ToolOutput, rules, tool
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.messages import File
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import call
from tests.runtime.bank import assert_refused, echo, records, refund, refunding, waiting
from tests.runtime.rig import RemoteStore, event_of, on_loop, only, said, when

LOWER = {"order": "7", "amount": 40}


@pytest.fixture
def paid():
    return []


@pytest.fixture(params=["file", "remote"])
def desk(request, watched, paid, tmp_path):
    """Each call opens the same session anew, as another process would."""
    session = tmp_path / "desk.jsonl" if request.param == "file" else RemoteStore()
    return functools.partial(watched, tools=[refund], deps=paid, session=session, default=echo)


def test_each_form_of_answer_is_carried_out_and_recorded(desk, paid):
    first, _, _ = desk([refunding(name, order=name) for name in "abcd"])
    assert first.run_sync("Refund them.").reason == "paused"
    agent, _, _ = desk()
    answers = {"a": True, "b": False, "c": Approve(by="lead"), "d": Deny("too old", by="audit")}
    assert agent.resume_sync(answers).reason == "done"
    assert sorted(paid) == [("a", 100), ("c", 100)]
    assert said(agent.entries, "toolResult")[1::2] == [
        "The user denied this call.",
        "The user denied this call: too old",
    ]
    assert [each["toolCallId"] for each in records(agent, "rho.approval_request")] == list("abcd")
    assert records(agent, "rho.approval") == [
        {"toolCallId": "a", "approved": True},
        {"toolCallId": "b", "approved": False},
        {"toolCallId": "c", "approved": True, "by": "lead"},
        {"toolCallId": "d", "approved": False, "reason": "too old", "by": "audit"},
    ]


def test_the_live_forms_take_an_edit_a_reason_and_a_name(desk, paid):
    agent, _, _ = desk([refunding("a"), refunding("b")])
    answers = {
        "a": lambda: agent.approve("a", LOWER, by="lead"),
        "b": lambda: agent.deny("b", "twice", by="lead"),
    }
    when(agent, "tool_approval_request", lambda event: answers[event.id](), once=False)
    assert agent.run_sync("Refund.").text == "The user denied this call: twice"
    assert paid == [("7", 40)]
    assert [each["by"] for each in records(agent, "rho.approval")] == ["lead", "lead"]


def test_an_edit_reaches_the_tool_the_hook_and_the_event_and_the_model_is_told(desk, paid):
    desk(refunding("a"))[0].run_sync("Refund.")
    checked = []
    agent, model, events = desk(before_tool_call=lambda call: checked.append(call.arguments))
    agent.resume_sync({"a": Approve(LOWER)})
    assert paid == [("7", 40)]
    assert checked == [LOWER] == [e.arguments for e in only(events, "tool_execution_start")]
    _, reply, result = model.requests[0].messages
    assert reply.calls[0].arguments["amount"] == 100
    assert '"amount": 40' in result.text and result.text.endswith("refunded 40")


def test_rules_judge_and_remember_the_edited_arguments(desk, paid):
    desk = functools.partial(desk, rules=[rules.at_most(1, refund, same="order")])
    desk(refunding("a", 10, order="7"), refunding("b", order="8"))[0].run_sync("Refund.")
    agent, _, _ = desk(refunding("c", order="8"))
    agent.resume_sync({"b": Approve(LOWER)})
    assert "at most once" in said(agent.entries, "toolResult")[-1]
    desk()[0].resume_sync({"c": Approve({"order": "9", "amount": 1})})
    desk([refunding("d", 2, order="9"), refunding("e", 3, order="8")])[0].run_sync("More.")
    assert paid == [("7", 10), ("9", 1), ("8", 3)]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"nobody": True}, "no unanswered call has the id 'nobody'"),
        ({"a": ToolOutput("refunded")}, "does not wait for a result"),
        ({"a": Approve({"order": "7", "amount": "lots"})}, "invalid.*amount"),
        ({"a": Approve({"amount": 40})}, "missing required argument `order`"),
        ({"a": Approve({})}, "missing required"),
        ({"a": Approve(LOWER | {"tip": 1})}, "tip"),
        ({"a": True, "nobody": True}, "nobody"),
        ({"b": True, "a": Approve({"order": "7", "amount": None})}, "amount"),
    ],
)
def test_a_wrong_answer_is_refused_whole_and_the_calls_go_on_waiting(desk, paid, answers, cause):
    desk([refunding("a"), refunding("b")])[0].run_sync("Refund.")
    agent, _, events = desk()
    assert_refused(agent, events, lambda: agent.resume_sync(answers), cause)
    assert paid == []
    assert agent.resume_sync({"a": True, "b": False}).reason == "done"
    assert paid == [("7", 100)]


@pytest.mark.parametrize("answer", ["yes", 1, None, {"amount": 40}, Approve])
def test_what_is_no_answer_approves_nothing(desk, paid, answer):
    agent, _, _ = desk(refunding("a"))
    agent.run_sync("Refund.")
    with pytest.raises(ConfigError, match="True or False"):
        agent.resume_sync({"a": answer})
    assert (paid, waiting(agent)) == ([], [("a", "approval")])


@pytest.mark.parametrize("second", [True, False, Approve(LOWER)])
@pytest.mark.parametrize(
    "script",
    [[refunding("a")], [[refunding("a"), refunding("b")]], [refunding("a"), refunding("a")]],
    ids=["the run has ended", "a sibling waits", "the model uses the id again"],
)
def test_a_second_answer_is_refused_also_by_an_agent_that_was_opened_before_the_first(
    desk, paid, script, second
):
    desk(script[0])[0].run_sync("Refund.")
    late, _, _ = desk()
    first, _, _ = desk(*script[1:])
    first.resume_sync({"a": True})
    with pytest.raises(RefusedError, match=r"already been answered|no unanswered call|nothing to"):
        late.resume_sync({"a": second})
    assert (paid, desk()[0].entries) == ([("7", 100)], first.entries)


@on_loop
async def test_wrong_live_answers_are_refused_and_the_call_goes_on_waiting(watched, paid):
    agent, _, events = watched([refunding("a"), refunding("b")], "ok", tools=[refund], deps=paid)
    run = asyncio.create_task(agent.run("Refund.", wait_for_approval=True))
    await event_of(agent, "tool_approval_request")
    agent.deny("b")
    for act, cause in [
        (lambda: agent.approve("nobody"), "no call 'nobody' is waiting"),
        (lambda: agent.approve("b"), "no call 'b' is waiting"),
        (lambda: agent.give_result("a", ToolOutput("done")), "approve or deny"),
        (lambda: agent.approve("a", {"order": "7", "amount": "lots"}), "amount"),
    ]:
        assert_refused(agent, events, act, cause)
    agent.approve("a", LOWER)
    assert ((await run).reason, paid) == ("done", [("7", 40)])


def test_a_live_answer_after_the_pause_says_to_resume(desk):
    agent, _, events = desk(refunding("a"))
    agent.run_sync("Refund.")
    assert_refused(agent, events, lambda: agent.approve("a"), "use resume")


def test_only_the_calls_that_the_function_picks_wait(desk, paid):
    result = desk([refunding("a", 50), refunding("b", "51")])[0].run_sync("Refund.")
    assert (paid, waiting(result)) == ([("7", 50)], [("b", "approval")])


@pytest.mark.parametrize("amount", ["NaN", float("nan"), "1e999", True])
def test_what_is_no_number_cannot_slip_under_the_limit(watched, amount):
    @tool(needs_approval=lambda call, context: call.arguments["amount"] > 50)
    async def pay(amount: float) -> None: ...

    agent, _, _ = watched(call("pay", amount=amount), echo, tools=[pay])
    assert agent.run_sync("Pay.").text.startswith("Invalid arguments")


def _broken(call, context):
    raise KeyError("limit")


async def _over_the_limit(call, context):
    await asyncio.sleep(0)
    return call.arguments["amount"] > context.deps["limit"]


@pytest.mark.parametrize(
    ("check", "limit", "reason"),
    [(_over_the_limit, 9, "paused"), (_over_the_limit, 10, "done"), (_broken, 10, "paused")],
)
def test_the_function_may_be_async_sees_defaults_and_asks_if_it_raises(
    watched, check, limit, reason
):
    @tool(needs_approval=check)
    async def tip(amount: int = 10) -> None: ...

    agent, _, _ = watched(call("tip"), "ok", tools=[tip], deps={"limit": limit})
    assert agent.run_sync("Tip.").reason == reason


def test_a_call_that_was_asked_about_goes_on_waiting_when_the_limit_is_raised(desk, paid):
    desk(refunding("a"))[0].run_sync("Refund.")
    agent, _, _ = desk(tools=[tool(refund, needs_approval=lambda call, context: False)])
    assert (waiting(agent.resume_sync()), paid) == ([("a", "approval")], [])


def test_a_reopened_session_lists_what_waits_and_may_be_answered_in_part(desk, paid):
    desk([refunding("a"), refunding("b", 60, order="8")])[0].run_sync("Refund.")
    assert waiting(desk()[0].resume_sync({"a": True})) == [("b", "approval")]
    (left,) = desk()[0].pending
    assert (left.id, left.name, left.needs) == ("b", "refund", "approval")
    assert left.arguments == {"order": "8", "amount": 60}
    left.arguments["amount"] = 1
    desk()[0].resume_sync({"b": True})
    assert (paid, desk()[0].pending) == ([("7", 100), ("8", 60)], [])


def test_a_new_prompt_cancels_what_waits_by_default(desk, paid):
    desk(refunding("a"))[0].run_sync("Refund.")
    agent, _, events = desk()
    assert (agent.run_sync("Never mind.").reason, agent.pending) == ("done", [])
    assert_refused(agent, events, lambda: agent.resume_sync({"a": True}), "no unanswered|nothing")
    assert paid == []


def test_a_new_prompt_can_be_refused_while_calls_wait(desk):
    agent, _, events = desk(refunding("a"))
    agent.run_sync("Refund.", on_pending="refuse")
    prompt = functools.partial(agent.run_sync, "Hello?", on_pending="refuse")
    assert_refused(agent, events, prompt, "pending calls: answer 'a'")


def test_queued_prompts_go_in_with_their_files_once_the_calls_are_answered(desk, paid):
    desk(refunding("a"))[0].run_sync("Refund.")
    for text, files in [("Hello?", []), ("My receipt.", [b"Order 7"])]:
        agent, model, _ = desk()
        result = agent.run_sync(text, files=files, on_pending="queue")
        assert (result.reason, result.unsent, model.requests) == ("paused", [], [])
        assert waiting(result) == [("a", "approval")]
    agent, model, _ = desk()
    agent.resume_sync({"a": True})
    (request,) = model.requests
    assert [each.text for each in request.messages[2:]] == ["refunded 100", "Hello?", "My receipt."]
    assert [b.text for b in request.messages[-1].content if isinstance(b, File)] == ["Order 7"]


def test_a_queued_prompt_is_answered_even_if_the_batch_gives_the_typed_result(desk):
    desk([refunding("a"), call("final_result", value=1)], output=int)[0].run_sync("Refund.")
    desk(output=int)[0].run_sync("One more thing.", on_pending="queue")
    agent, _, _ = desk(call("final_result", value=2), output=int)
    assert agent.resume_sync({"a": True}).output == 2
    assert said(agent.entries, "user")[-1] == "One more thing."


@pytest.mark.parametrize("at", ["agent_start", "tool_execution_start", "tool_execution_end"])
def test_a_stop_during_the_resume_does_not_lose_a_queued_prompt(desk, at):
    desk(refunding("a"))[0].run_sync("Refund.")
    desk()[0].run_sync("Hello?", on_pending="queue")
    agent, _, _ = desk()
    when(agent, at, lambda event: agent.stop())
    handed_back = agent.resume_sync({"a": True}).unsent
    agent.run_sync("Next.")
    assert [*handed_back, *said(agent.entries, "user")].count("Hello?") == 1


def test_steering_a_paused_session_does_not_run_the_waiting_call(desk, paid):
    desk(refunding("a"))[0].run_sync("Refund.")
    agent, _, _ = desk()
    agent.steer("Hello?")
    asyncio.run(agent.wait())
    assert (paid, said(agent.entries, "user")) == ([], ["Refund.", "Hello?"])


@on_loop
async def test_a_stream_can_pause_and_a_resume_can_be_streamed(watched, paid):
    agent, _, heard = watched(refunding("a"), refunding("b"), tools=[refund], deps=paid)
    first = [event async for event in agent.stream("Refund.", wait_for_approval=False)]
    stream = agent.stream_resume({"a": Approve(LOWER)})
    second = [event async for event in stream]
    assert (first[-1].reason, first + second, paid) == ("paused", heard, [("7", 40)])
    assert waiting(stream.result()) == [("b", "approval")]


def test_an_approval_that_cannot_be_stored_runs_nothing_and_can_be_given_again(watched, paid):
    store = RemoteStore()
    agent, _, _ = watched(refunding("a"), "ok", tools=[refund], deps=paid, session=store)
    agent.run_sync("Refund.")
    store.failing.add("append")
    with pytest.raises(RunError, match="append is down"):
        agent.resume_sync({"a": Approve(LOWER)})
    assert paid == []
    store.failing.clear()
    agent.resume_sync({"a": Approve(LOWER)})
    assert paid == [("7", 40)]


def test_after_a_crash_at_any_write_the_edited_call_runs_at_most_once(watched):
    settings = {"tools": [refund], "default": "ok"}
    whole, _, _ = watched(refunding("a"), deps=[], **settings)
    whole.run_sync("Refund.")
    paused_at = len(whole.entries)
    whole.resume_sync({"a": Approve(LOWER)})
    for kept in range(paused_at + 1, len(whole.entries)):
        store, paid = MemoryStore(whole.entries[:kept]), []
        agent, _, _ = watched(session=store, deps=paid, **settings)
        had_started = bool(records(agent, "rho.tool_start"))
        assert (agent.pending, agent.resume_sync().reason) == ([], "done")
        assert paid == ([] if had_started else [("7", 40)])


def test_a_person_can_overrule_a_rule_that_asks(desk, paid):
    once = rules.at_most(1, refund, otherwise="ask", name="one refund")
    desk([refunding("a", 1), refunding("b", 2)], rules=[once])[0].run_sync("Refund.")
    agent, _, _ = desk(rules=[once])
    assert [(call.id, call.rule) for call in agent.pending] == [("b", "one refund")]
    agent.resume_sync({"b": True})
    assert paid == [("7", 1), ("7", 2)]


@on_loop
async def test_a_call_goes_on_waiting_through_a_compaction(watched, paid):
    agent, _, _ = watched(
        "Hello. " * 200,
        refunding("a"),
        "ok",
        tools=[refund],
        deps=paid,
        policy=Policy(keep_recent_tokens=1),
        summarize=lambda messages: "They met.",
    )
    await agent.run("Hello.")
    await agent.run("Refund.")
    await agent.run("Hello?", on_pending="queue")
    assert (await agent.compact()).type == "compaction"
    assert waiting(agent) == [("a", "approval")]
    await agent.resume({"a": Approve(LOWER)})
    assert (paid, said(agent.entries, "user")[-1]) == ([("7", 40)], "Hello?")


def test_the_function_is_given_the_calls_context(watched):
    seen = []

    @tool(needs_approval=lambda call, context: seen.append(context) or False)
    async def tip(context: ToolContext) -> None: ...

    agent, _, events = watched(call("tip"), "ok", tools=[tip], deps="deps")
    agent.run_sync("Tip.")
    (context,), (start,) = seen, only(events, "tool_execution_start")
    assert (context.deps, context.call_id) == ("deps", start.id)
    assert (context.session_id, context.messages[0].text) == (agent.session_id, "Tip.")
