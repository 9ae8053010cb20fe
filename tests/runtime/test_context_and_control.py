"""What tools and hooks know of their session, and the host's hold on input, prompt and tokens."""

import asyncio
import gc
import threading
import weakref
from dataclasses import dataclass

import pytest

from rho_fsm import Policy, RunError, ToolContext, rules
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage
from rho_fsm.model import ProviderError
from rho_fsm.runtime.driving import model_request
from rho_fsm.sessions import from_messages
from rho_fsm.testing import call
from tests.runtime.bank import echo, refund, refunding
from tests.runtime.rig import RemoteStore, add, on_loop, only, said, when

ADD = call("add", a=1, b=2)
SMALL_WINDOW = Policy(context_window=1000, reserve_tokens=100, keep_recent_tokens=1)


def test_a_tool_sees_its_session_and_a_copy_of_the_conversation(watched):
    seen = []

    async def look(note: list[str], context: ToolContext) -> None:
        seen.append((context.session_id, [message.role for message in context.messages]))
        context.messages[-1].calls[0].arguments["note"].append("changed")

    agent, model, _ = watched("Hello.", call("look", note=[]), "ok", tools=[look])
    agent.run_sync("Hello.")
    agent.run_sync("Look.")
    assert seen == [(agent.session_id, ["user", "assistant", "user", "assistant"])]
    assert model.requests[-1].messages[-2].calls[0].arguments == {"note": []}


def test_a_hook_with_one_more_required_parameter_gets_the_context(watched):
    seen = {}

    async def transform(messages, context):
        seen["transform"] = context
        return messages

    agent, _, events = watched(
        ADD,
        "ok",
        tools=[add],
        deps="deps",
        before_tool_call=lambda call, context: seen.update(before=context),
        after_tool_call=lambda call, output, context: seen.update(after=context),
        transform_context=transform,
    )
    agent.run_sync("Add.")
    assert [(each.deps, each.session_id, each.messages[0].text) for each in seen.values()] == [
        ("deps", agent.session_id, "Add.")
    ] * 3
    (start,) = only(events, "tool_execution_start")
    assert seen["before"].call_id == seen["after"].call_id == start.id


def test_a_hooks_optional_parameter_keeps_its_default(watched):
    agent, _, _ = watched(ADD, echo, tools=[add], before_tool_call=lambda call, why="Closed.": why)
    assert agent.run_sync("Add.").text == "Closed."


def test_a_hooks_exception_is_the_cause_of_the_runs_error(watched):
    error = LookupError("no such tenant")

    def transform(messages):
        raise error

    with pytest.raises(RunError, match="no such tenant") as raised:
        watched("ok", transform_context=transform)[0].run_sync("Hello.")
    assert raised.value.__cause__ is error


def redact(text):
    if "forbidden" in text:
        raise PermissionError("not allowed")
    return text.replace("card 4242", "[card]")


async def redact_slowly(text):
    await asyncio.sleep(0)
    return redact(text)


@pytest.mark.parametrize("check", [redact, redact_slowly])
@on_loop
async def test_every_message_is_checked_before_it_is_stored_or_sent(watched, check):
    agent, model, events = watched(["Wait.", 0.05], default="ok", check_input=check)

    def write_again(event):
        agent.steer("steer card 4242")
        agent.follow_up("follow card 4242")

    when(agent, "message_update", write_again)
    await agent.run("prompt card 4242")
    assert said(agent.entries, "user") == ["prompt [card]", "steer [card]", "follow [card]"]
    assert "card 4242" not in repr((agent.entries, events, model.requests))


@pytest.mark.parametrize("check", [redact, redact_slowly])
@pytest.mark.parametrize("verb", ["run_sync", "steer", "follow_up"])
def test_a_refused_message_is_not_stored_or_sent_and_cancels_no_waiting_call(watched, check, verb):
    agent, model, events = watched(
        refunding("a"), tools=[refund], check_input=check, session=RemoteStore()
    )
    agent.run_sync("Refund.")
    before = (agent.entries, agent.pending, len(events), len(model.requests))
    with pytest.raises(PermissionError):
        getattr(agent, verb)("forbidden")
    assert (agent.entries, agent.pending, len(events), len(model.requests)) == before


def test_a_queued_prompt_is_checked_once_before_it_is_stored(watched):
    settings = {"tools": [refund], "deps": [], "check_input": lambda text: f"<{redact(text)}>"}
    agent, _, _ = watched(refunding("a"), echo, **settings)
    agent.run_sync("Refund.")
    agent.run_sync("card 4242", on_pending="queue")
    assert "card 4242" not in repr(agent.entries)
    assert agent.resume_sync({"a": True}).text == "<[card]>"


def test_a_sub_agents_own_check_sees_its_task(watched):
    child, model, _ = watched(default="ok", check_input=redact)
    parent, _, _ = watched(call("ask", task="card 4242"), "ok", tools=[child.as_tool("ask", "")])
    parent.run_sync("Go.")
    assert model.requests[0].messages[0].text == "[card]"


def test_a_check_that_returns_no_text_sends_nothing(watched):
    agent, model, _ = watched(check_input=lambda text: None)
    with pytest.raises(ConfigError, match="must return the text"):
        agent.run_sync("Hello.")
    assert (agent.entries, model.requests) == ([], [])


def test_a_handoff_changes_the_prompt_and_the_tools_from_the_next_turn(watched):
    async def hand_over() -> None:
        agent.set_system("Billing.")
        agent.set_tools([refund])

    agent, model, _ = watched(
        [call("hand_over"), ADD], "ok", "ok", tools=[hand_over, add], system="Triage."
    )
    agent.run_sync("Hello.")
    agent.set_system(None)
    agent.run_sync("Again.")
    assert said(agent.entries, "toolResult")[1] == "3"
    assert [(each.system, [tool.name for tool in each.tools]) for each in model.requests] == [
        ("Triage.", ["hand_over", "add"]),
        ("Billing.", ["refund"]),
        (None, ["refund"]),
    ]


def test_a_retry_keeps_the_system_prompt_of_its_turn(watched):
    busy = ProviderError("busy", "transient")
    agent, model, _ = watched(busy, "ok", system="Old.", policy=Policy(retry_base=0))
    when(agent, "retry", lambda event: agent.set_system("New."))
    agent.run_sync("Hello.")
    assert [request.system for request in model.requests] == ["Old.", "Old."]


def test_ones_own_summariser_is_given_the_older_messages_and_rules_outlast_it(watched):
    given, paid = [], []

    async def summarize(messages):
        given.append([message.text for message in messages])
        return "They were refunded."

    agent, model, events = watched(
        refunding("a", 5),
        ["Done.", Usage(950)],
        refunding("b", 6),
        echo,
        tools=[refund],
        deps=paid,
        rules=[rules.at_most(1, refund)],
        policy=SMALL_WINDOW,
        summarize=summarize,
    )
    agent.run_sync("Refund.")
    assert "at most once" in agent.run_sync("Once more.").text
    assert given[0][:3] == ["Refund.", "", "refunded 5"]
    assert [event.entry.summary for event in only(events, "compaction")] == ["They were refunded."]
    assert "They were refunded." in model.requests[2].messages[0].text
    assert (len(model.requests), paid) == (4, [("7", 5)])


@pytest.mark.parametrize("summarize", [lambda m: 1 / 0, lambda m: None, lambda m: " "])
@on_loop
async def test_a_summariser_that_fails_loses_nothing(watched, summarize):
    agent, model, _ = watched(default="ok " * 50, policy=SMALL_WINDOW, summarize=summarize)
    await agent.run("One.")
    await agent.run("Two.")
    assert (await agent.compact()).cause == "failed"
    await agent.run("Three.")
    assert model.requests[-1].messages[0].text == "One."


def test_the_token_cap_ends_a_run_after_its_batch_and_the_next_run_starts_afresh(watched):
    costly = [ADD, Usage(input=30, output=10, cache_read=20)]
    agent, model, _ = watched(costly, costly, "ok", tools=[add], policy=Policy(max_tokens=100))
    result = agent.run_sync("Add.")
    assert (result.reason, result.usage.total, len(model.requests)) == ("token_cap", 120, 2)
    assert said(result.entries, "toolResult") == ["3", "3"]
    assert agent.resume_sync().text == "ok"


@dataclass
class Ticket:
    number: int


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("Which order?", "Which order?"),
        (call("final_result", value={"number": 7}), Ticket(7)),
        (call("final_result", value="As a call."), "As a call."),
    ],
)
def test_a_union_with_str_takes_a_plain_answer(watched, line, output):
    assert watched(line, output=Ticket | str)[0].run_sync("Help.").output == output


def test_a_plain_answer_is_no_result_while_a_rule_is_owed_or_after_a_stop(watched):
    settings = {"output": Ticket | str, "tools": [add], "rules": [rules.must(add)]}
    assert watched("Early.", ADD, "Late.", **settings)[0].run_sync("Help.").output == "Late."
    agent, _, _ = watched("Half of an answer.", **settings)
    when(agent, "message_update", lambda event: agent.stop())
    assert agent.run_sync("Help.").output is None


def test_a_program_that_uses_none_of_this_sees_only_the_events_it_always_saw(watched):
    agent, _, events = watched(["Adding.", ADD], "Three.", tools=[add])
    agent.run_sync("Add.")
    message, streamed = "message_start message_end", "message_start message_update message_end"
    assert " ".join(event.type for event in events) == (
        f"agent_start turn_start {message} {streamed} tool_execution_start tool_execution_end "
        f"{message} turn_end turn_start {streamed} turn_end agent_end"
    )


def test_an_ended_call_is_freed_without_the_collector(watched):
    contexts = []

    async def look(context: ToolContext) -> None:
        contexts.append(weakref.ref(context))

    agent, _, _ = watched(call("look"), "ok", tools=[look])
    gc.disable()
    try:
        agent.run_sync("Look.")
        assert [context() for context in contexts] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize("hook", ["transform_context", "summarize"])
def test_a_hook_gets_a_long_sessions_messages_as_copies_made_off_the_loop(
    watched, monkeypatch, tmp_path, hook
):
    def copied(message):
        threads.add(threading.current_thread())
        return message

    def seen(messages):
        given.append(len(messages))
        return "So far." if hook == "summarize" else messages

    threads, given, path = set(), [], tmp_path / "long.jsonl"
    monkeypatch.setattr(model_request, "copy_message", copied)
    from_messages([{"role": role, "content": "Hi."} for role in ["user", "assistant"] * 600], path)
    policy = SMALL_WINDOW if hook == "summarize" else Policy()
    agent, _, _ = watched("Done.", session=path, policy=policy, **{hook: seen})
    assert agent.run_sync("Go.").text == "Done."
    assert given[0] >= 1_200 and threads and threading.current_thread() not in threads
