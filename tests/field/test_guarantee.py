"""The guarantee, where a user meets it: around the core, and across processes."""

import asyncio
import contextlib
import random
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import pytest

from rho_fsm import Agent, Policy, RunError, ToolContext, ToolOutput, replay, to_json, tool
from rho_fsm.errors import RefusedError, SessionError, SessionLockedError
from rho_fsm.messages import Text, ToolCall, Usage
from rho_fsm.model import ProviderError, Reply
from rho_fsm.sessions import FileStore, MemoryStore, fork
from rho_fsm.testing import call, monitored
from tests.runtime.rig import (
    FOREVER,
    RemoteStore,
    add,
    ends,
    on_loop,
    only,
    pay,
    said,
    scripted,
    until,
    when,
)


def heard(provider):
    """What the model was told by the user and in notices, in its last request."""
    return [message.text for message in provider.requests[-1].messages if message.role == "user"]


def paying(paid, **options):
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    return tool(pay, **options)


# Approvals


@pytest.mark.parametrize("tools", [lambda paid: [paying(paid)], lambda paid: []])
def test_a_reopened_call_still_waits_whatever_the_new_agents_tools_say(tools, tmp_path):
    paid, path = [], tmp_path / "s.jsonl"
    first, _ = scripted(call("pay", amount=5), tools=[pay], session=path)
    (asked,) = first.run_sync("Pay").pending
    second, _ = scripted("Done.", tools=tools(paid), session=path)
    assert second.pending == [asked]
    with monitored(second):
        result = second.resume_sync()
    assert (result.reason, result.pending, paid) == ("paused", [asked], [])
    third, _ = scripted("Done.", tools=[paying(paid)], session=path)
    assert (third.resume_sync({asked.id: True}).reason, paid) == ("done", [5])


@pytest.mark.parametrize("reopen", [False, True])
def test_an_approval_cannot_be_spent_on_a_later_call_with_the_same_id(reopen):
    paid, store = [], MemoryStore()
    script = [ToolCall("call_0", "pay", {"amount": 5}), "Paid.", "Hello.", "A summary."]
    script += [ToolCall("call_0", "pay", {"amount": 5000})]
    settings = {"tools": [paying(paid, needs_approval=True)], "session": store}
    agent, provider = scripted(*script, policy=Policy(keep_recent_tokens=1), **settings)
    agent.run_sync("Pay 5")
    agent.resume_sync({"call_0": True})
    agent.run_sync("Hello")
    assert asyncio.run(agent.compact()).type == "compaction"
    agent = Agent("m", provider=provider, **settings) if reopen else agent
    (second,) = agent.run_sync("Pay more").pending
    with pytest.raises(RefusedError, match="call_0"):
        agent.resume_sync({"call_0": True})
    assert (paid, second.id == "call_0") == ([5], False)


def test_the_ids_that_we_make_differ_between_sessions_and_forks():
    def next_id(store):
        agent, _ = scripted(call("add", a=1, b=2), "3", tools=[add], session=store)
        return agent.run_sync("Add").entries[1].message.calls[0].id

    ids = [next_id(original := MemoryStore()), next_id(MemoryStore())]
    ids += [next_id(fork(original, MemoryStore())), next_id(original)]
    assert len(set(ids)) == 4


# Commands from subscribers


LAST_EVENTS = ["tool_execution_end", "turn_end"]


@pytest.mark.parametrize("at", LAST_EVENTS)
def test_a_stop_after_the_turn_holds_before_the_next_turn(at):
    agent, provider = scripted(call("add", a=1, b=2), "3", tools=[add])
    when(agent, at, lambda event: agent.stop(after_turn=True))
    with monitored(agent) as events:
        assert agent.run_sync("Add").reason == "stopped"
    assert (len(provider.requests), len(only(events, "turn_start"))) == (1, 1)


@pytest.mark.parametrize("at", LAST_EVENTS)
@pytest.mark.parametrize("store", [MemoryStore, RemoteStore])
def test_steering_and_new_settings_hold_before_the_next_turn(at, store):
    agent, provider = scripted(call("add", a=1, b=2), "3", tools=[add], session=store())

    def change(event):
        agent.set_tools([pay])
        agent.set_system("Be brief.")
        agent.set_effort("low")
        agent.notify("It is late.")
        agent.steer("In words.")

    when(agent, at, change)
    with monitored(agent):
        agent.run_sync("Add")
    _, second = provider.requests
    assert ([spec.name for spec in second.tools], second.system) == (["pay"], "Be brief.")
    assert (second.effort, heard(provider)) == ("low", ["Add", "It is late.", "In words."])


# What listeners and hooks are handed


def vandalise(value, depth=0):
    """Change every dict and list that can be reached from `value`."""
    if isinstance(value, dict | list | tuple):
        for item in list(value.values() if isinstance(value, dict) else value):
            vandalise(item, depth + 1)
        if not isinstance(value, tuple):
            value.clear()
    for name in getattr(type(value), "__match_args__", ()):
        vandalise(getattr(value, name), depth + 1)


@dataclass
class Sent:
    to: list[str]


@on_loop
async def test_nothing_that_is_handed_out_can_change_what_runs_or_is_stored(tmp_path):
    ran, path = [], tmp_path / "s.jsonl"

    @tool(needs_approval=lambda call, context: vandalise([call, list(context.messages)]) or True)
    def send(to: list[str], context: ToolContext) -> ToolOutput:
        ran.append(list(to))
        vandalise([to, list(context.messages), agent.entries, agent.pending])
        return ToolOutput("sent", details={"kept": [1]})

    def transform(messages):
        vandalise(tuple(messages))
        return messages

    agent, _ = scripted(
        call("send", to=["ann"]),
        call("final_result", to=["ann"]),
        tools=[send],
        output=Sent,
        session=path,
        transform_context=transform,
        before_tool_call=vandalise,
        after_tool_call=lambda call, output: vandalise(call),
        keep_details=lambda name, details: details,
    )
    agent.subscribe(lambda _, event: vandalise(event))
    when(agent, "tool_approval_request", lambda event: agent.approve(event.id))
    seen = []
    agent.subscribe(lambda _, event: event.type == "tool_execution_start" and seen.append(event))
    stream = agent.stream("Send")
    async for event in stream:
        vandalise(event)
    result = stream.result()
    vandalise(tuple(result.entries))
    assert (ran, result.output, seen[0].arguments) == ([["ann"]], Sent(["ann"]), {"to": ["ann"]})
    assert list(map(to_json, agent.entries)) == list(map(to_json, FileStore(path).load()))


# A store that fails


@on_loop
async def test_messages_sent_during_a_write_that_fails_are_handed_back_or_delivered_later():
    store = RemoteStore()
    agent, provider = scripted([0.02, "First."], default="Next.", session=store)
    when(agent, "message_update", lambda event: store.open.clear())
    with monitored(agent):
        run = asyncio.create_task(agent.run("Go"))
        await until(lambda: store.calls.count("append") == 2)
        agent.steer("steered")
        agent.follow_up("followed")
        agent.notify("noticed")
        store.failing.add("append")
        store.open.set()
        with pytest.raises(RunError, match="append is down") as failure:
            await run
        assert failure.value.result.unsent == ["steered", "followed"]
        assert isinstance(failure.value.__cause__, SessionError)
        store.failing.clear()
        await agent.run("Again")
    assert heard(provider) == ["Go", "noticed", "Again"]


class LosesAnAnswer(MemoryStore):
    """Its write of that number lands, and is reported as failed."""

    def __init__(self, number):
        super().__init__()
        self.writes, self.number = 0, number

    def append(self, entries):
        super().append(entries)
        self.writes += 1
        if self.writes == self.number:
            raise SessionError("the answer was lost")


@pytest.mark.parametrize("reopen", [False, True])
@pytest.mark.parametrize("number", range(1, 9))
def test_a_host_that_resends_unsent_after_a_lost_answer_is_heard_once(number, reopen):
    store = LosesAnAnswer(number)
    agent, provider = scripted(call("add", a=1, b=2), default="Ok.", tools=[add], session=store)
    sent = []

    def send(event):
        sent.extend(["steered", "noticed"])
        agent.steer("steered")
        agent.notify("noticed")

    when(agent, "tool_execution_start", send)
    try:
        unsent = agent.run_sync("Go").unsent
    except RunError as error:
        unsent = error.result.unsent
    agent = Agent("m", provider=provider, tools=[add], session=store) if reopen else agent
    for text in [*unsent, "Last"]:
        agent.run_sync(text)
    assert store.writes >= number
    assert sorted(heard(provider)) == sorted(["Go", *sent, "Last"])


KILLED_AFTER_QUEUEING = """
import os, signal, sys
from rho_fsm import Agent
from rho_fsm.testing import ScriptedProvider
agent = Agent("m", provider=ScriptedProvider([["Hm ", 600.0]]), session=sys.argv[1])
def see(_, event):
    if event.type == "message_update":
        agent.notify("noticed")
        agent.follow_up("followed")
        agent.steer("steered")
    if event.type == "queue" and event.steering:
        os.kill(os.getpid(), signal.SIGKILL)
agent.subscribe(see)
agent.run_sync("Go")
"""


@pytest.mark.posix
@pytest.mark.parametrize("go_on", [lambda a: a.resume_sync(), lambda a: a.run_sync("Again")])
def test_messages_that_were_queued_before_a_kill_are_delivered_once(go_on, tmp_path):
    path = tmp_path / "s.jsonl"
    assert subprocess.run([sys.executable, "-c", KILLED_AFTER_QUEUEING, path]).returncode == -9
    agent, _ = scripted(default="Ok.", session=path)
    with monitored(agent):
        go_on(agent)
    agent, provider = scripted(default="Ok.", session=path)
    agent.run_sync("Last")
    assert [text for text in heard(provider) if text != "Again"] == [
        *("Go", "noticed", "steered", "followed", "Last")
    ]


def test_new_tools_that_a_locked_session_refuses_do_not_reach_sub_agents():
    store = MemoryStore()
    child, provider = scripted(default="Ok.", tools=[add], session=store)
    parent, _ = scripted(call("ask", task="Go"), "Done.", tools=[child.as_tool("ask", "Ask.")])
    store.lock()
    for change in (lambda: child.set_tools([pay]), lambda: child.set_system("New.")):
        with pytest.raises(SessionLockedError):
            change()
    parent.run_sync("Go")
    (request,) = provider.requests
    assert ([spec.name for spec in request.tools], request.system) == (["add"], None)


# Signals


@contextlib.contextmanager
def alarm(seconds, handler):
    """The timer counts real time, as the one of pytest-timeout does, so that one is put back."""
    before = signal.signal(signal.SIGALRM, lambda number, frame: handler())
    left, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, left)


@pytest.mark.posix
@pytest.mark.parametrize("streamed", [False, True])
def test_a_stop_from_a_signal_handler_is_clean_wherever_it_lands(streamed):
    chance, busy_turn = random.Random(1), ["word " * 40, call("add", a=1, b=2)]
    for _ in range(75):
        policy = Policy(max_iterations=10**6)
        agent, _ = scripted(default=busy_turn, tools=[add], policy=policy)
        events, timer = [], contextlib.ExitStack()
        agent.subscribe(lambda _, event, events=events: events.append(event))
        later = alarm(chance.uniform(1e-4, 0.01), agent.stop)
        when(
            agent, "agent_start", lambda event, timer=timer, later=later: timer.enter_context(later)
        )

        async def run(agent=agent):
            async with asyncio.timeout(20):
                return [e async for e in agent.stream("Go")] if streamed else await agent.run("Go")

        with timer, monitored(agent):
            asyncio.run(run())
        assert ends(events) == ["stopped"]


@pytest.mark.posix
def test_a_stop_from_a_signal_handler_wakes_a_sleeping_loop_and_gives_a_tool_its_grace():
    def work(context: ToolContext) -> str:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while not context.stopping:
            time.sleep(0.005)
        return "wound up"

    agent, _ = scripted(call("work"), tools=[work], policy=Policy(stop_grace=FOREVER))
    with alarm(0, agent.stop), monitored(agent):
        result = agent.run_sync("Go")
    assert (result.reason, said(result.entries, "toolResult")) == ("stopped", ["wound up"])


# Values from outside


@pytest.mark.parametrize(
    ("line", "output", "reason"),
    [
        (call("odd"), ToolOutput("x", is_error=2), "done"),
        (call("odd"), ToolOutput(5, terminate="yes"), "done"),
        (["Hi", Usage(None, 3)], None, "done"),
        (["Hi", Usage("7", -1, 2.0, 10**40, float("nan"), None)], None, "done"),
        (Reply([Text("Hi")], truncated=None), None, "done"),
        (ToolCall(None, "odd", None), "x", "done"),
        (ProviderError("no", "transient", retry_after="soon", usage=None), None, "done"),
        (ProviderError("no", "unheard of"), None, "error"),
        (Reply([Text(None)]), None, "error"),
    ],
)
def test_odd_values_are_made_valid_or_become_failures(line, output, reason, tmp_path):
    def odd(context: ToolContext) -> str:
        context.spend(Usage(None, 1))
        return output

    files = {"journal": tmp_path / "journal", "session": tmp_path / "session"}
    agent, _ = scripted(line, "Ok.", tools=[odd], policy=Policy(retry_base=0), **files)
    with monitored(agent) as events, contextlib.suppress(RunError):
        agent.run_sync("Go")
    assert ends(events) == [reason]
    assert [event for _, _, event in replay(files["journal"])] == events
    assert list(FileStore(files["session"]).load()) == agent.entries


# Typed results


def test_a_hook_that_rewrites_results_does_not_undo_an_accepted_one():
    agent, provider = scripted(
        default=call("final_result", to=["ann"]),
        output=Sent,
        after_tool_call=lambda call, output: ToolOutput("[redacted]"),
    )
    assert (agent.run_sync("Go").output, len(provider.requests)) == (Sent(["ann"]), 1)


@pytest.mark.parametrize("result_first", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("trouble", ["denied", "raises", "masked by a hook", "invalid"])
def test_a_typed_result_is_not_accepted_beside_a_call_that_did_not_work(
    trouble, exclusive, result_first
):
    @tool(needs_approval=trouble == "denied", exclusive=exclusive)
    def send() -> str:
        raise OSError("no route")

    calls = [
        call("send", **{"x": 1} if trouble == "invalid" else {}),
        call("final_result", to=["a"]),
    ]
    agent, provider = scripted(
        calls[::-1] if result_first else calls,
        call("final_result", to=[]),
        tools=[send],
        output=Sent,
        after_tool_call=(lambda call, output: ToolOutput("ok")) if "hook" in trouble else None,
    )
    when(agent, "tool_approval_request", lambda event: agent.deny(event.id))
    with monitored(agent):
        assert agent.run_sync("Go").output == Sent([])
    assert any("was not accepted" in message.text for message in provider.requests[1].messages)


@on_loop
async def test_a_side_question_inside_transform_context_is_refused():
    async def transform(messages):
        await asyncio.create_task(agent.side_ask("What matters?"))
        return messages

    agent, provider = scripted(default="Ok.", transform_context=transform)
    with pytest.raises(RunError, match="side_ask cannot be used inside") as failure:
        await agent.run("Go")
    assert isinstance(failure.value.__cause__, RefusedError) and not provider.requests
