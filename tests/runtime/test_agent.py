import asyncio
import contextvars
import pickle

import pytest

from rho_fsm import Agent, Policy, Price, RunError, ToolContext, ToolOutput, replay, to_json
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.messages import Image, Text, Usage
from rho_fsm.model import Delta, ProviderError, Reply
from rho_fsm.testing import assert_valid, call, monitored
from tests.runtime.rig import (
    FOREVER,
    add,
    ends,
    event_of,
    hang,
    on_virtual_time,
    only,
    pay,
    said,
    scripted,
    when,
)

SHORT_MEMORY = Policy(keep_recent_tokens=1)


def test_a_result_has_its_own_runs_text_entries_and_usage():
    script = "Hi", [call("add", a=2, b=3), Usage(100, 10)], ["It is 5.", Usage(200, 20)]
    agent, model = scripted(*script, tools=[add], system="Be brief.", prices={"m": Price(1, 10)})
    with monitored(agent):
        agent.run_sync("Hello")
        result = agent.run_sync("2 + 3?", images=[b"\x89PNG...."])
    assert (result.text, result.reason, result.output) == ("It is 5.", "done", None)
    assert result.entries == agent.entries[2:]
    assert said(result.entries, "toolResult") == ["5"]
    assert (result.usage.total, result.usage.cost) == (330, pytest.approx(0.0006))
    assert isinstance(model.requests[1].messages[-1].content[1], Image)
    assert model.requests[0].system == "Be brief."


@pytest.mark.parametrize("truncated", [False, True])
def test_a_result_says_whether_its_reply_was_cut_off(truncated):
    agent, _ = scripted(Reply((Text("Half a sen"),), truncated=truncated))
    assert agent.run_sync("Go").truncated is truncated


@on_virtual_time
async def test_a_stream_has_a_result_as_a_run_does():
    agent, _ = scripted(call("final_result", value=5), ProviderError("down"), output=int)
    stream = agent.stream("Go")
    assert [event async for event in stream]
    assert (stream.result().output, stream.result().entries) == (5, agent.entries)
    stream = agent.stream("Again")
    assert [event async for event in stream]
    with pytest.raises(RunError, match="down"):
        stream.result()


def test_a_window_that_the_provider_learns_later_counts_from_the_next_run():
    agent, model = scripted(default="Fine")
    with monitored(agent) as events:
        agent.run_sync("Go")
        model.context_window = 2048
        agent.run_sync("Again")
    assert model.requests[0].room is None and 1900 < model.requests[1].room < 2048
    assert only(events, "model_change") == []


def test_an_approval_is_not_spent_on_an_agent_that_lacks_the_tool(tmp_path):
    session = tmp_path / "s.jsonl"
    agent, _ = scripted(call("pay", amount=1), "Paid", tools=[pay], session=session)
    approvals = {waiting.id: True for waiting in agent.run_sync("Go").pending}
    with pytest.raises(RefusedError, match="needs the tool 'pay'"):
        scripted(session=session)[0].resume_sync(approvals)
    assert agent.resume_sync(approvals).text == "Paid"


def test_a_failed_run_raises_with_its_result_and_the_next_works():
    agent, _ = scripted(["Half", ProviderError("no such model")], "Fine")
    when(agent, "message_update", lambda event: agent.follow_up("And then?"))
    with monitored(agent):
        with pytest.raises(RunError, match="no such model") as caught:
            agent.run_sync("Go")
        assert agent.run_sync("Again").text == "Fine"
    result = pickle.loads(pickle.dumps(caught.value)).result
    assert (result.reason, result.text, result.unsent) == ("error", "Half", ["And then?"])


@pytest.mark.parametrize(
    "bad",
    [
        {"tools": add},
        {"tools": [add, add]},
        {"tools": ["add"]},
        {"system": 1},
        {"session": 1},
        {"policy": {"max_cost": 1}},
        {"policy": Policy(max_cost=1)},
        {"prices": {"m": 1}},
        {"before_tool_call": "no"},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_a_bad_setting_is_refused_at_once(bad):
    with pytest.raises(ConfigError):
        scripted(**bad)


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ConfigError, lambda agent: agent.run_sync(None)),
        (ConfigError, lambda agent: agent.run_sync("Go", images=[b"text"])),
        (ConfigError, lambda agent: agent.steer(b"bytes")),
        (ConfigError, lambda agent: agent.set_model("")),
        (ConfigError, lambda agent: agent.subscribe(hang)),
        (ConfigError, lambda agent: agent.subscribe(lambda event: None)),
        (ConfigError, lambda agent: agent.resume_sync({"id": "yes"})),
        (ConfigError, lambda agent: agent.resume_sync(["id"])),
        (RefusedError, lambda agent: agent.resume_sync()),
        (RefusedError, lambda agent: agent.stream("Go").result()),
        (RefusedError, lambda agent: agent.approve("unknown")),
    ],
)
def test_a_misuse_is_refused_and_changes_nothing(error, misuse):
    agent, _ = scripted("Fine")
    with monitored(agent) as events, pytest.raises(error):
        misuse(agent)
    assert events == agent.entries == []
    assert agent.run_sync("Go").text == "Fine"


@on_virtual_time
async def test_a_busy_agent_refuses_another_job():
    agent, _ = scripted(["Slow", 5.0])
    with monitored(agent) as events:
        first = asyncio.create_task(agent.run("First"))
        await event_of(agent, "message_update")
        for job in agent.run("Second"), agent.compact(), agent.resume(), anext(agent.stream("No")):
            with pytest.raises(RefusedError, match="busy"):
                await job
        assert (await first).text == "Slow"
    assert (ends(events), said(agent.entries, "user")) == (["done"], ["First"])


@pytest.mark.parametrize("item", ["text", Reply(("text",)), Reply((), None), None])
def test_a_provider_that_breaks_its_protocol_fails_the_run(item):
    class Broken:
        async def stream(self, request):
            if item:
                yield item

    agent = Agent("m", provider=Broken(), policy=Policy(max_retries=0))
    with monitored(agent) as events, pytest.raises(RunError):
        agent.run_sync("Go")
    assert ends(events) == ["error"]


def test_changes_in_mid_run_take_effect_at_the_next_turn():
    agent, model = scripted(["Adding", call("add", a=1, b=1)], "Done", tools=[add])

    def change(event):
        agent.set_model("other")
        agent.set_effort("high")
        agent.set_tools([hang])

    when(agent, "message_update", change)
    with monitored(agent) as events:
        result = agent.run_sync("Go")
    asked = [(r.model, r.effort, [tool.name for tool in r.tools]) for r in model.requests]
    assert asked == [("m", None, ["add"]), ("other", "high", ["hang"])]
    assert said(result.entries, "toolResult") == ["2"]
    assert [event.model for event in only(events, "model_change")] == [agent.model] == ["other"]


def test_a_model_of_unknown_price_cannot_be_set_under_a_cap():
    agent, _ = scripted(policy=Policy(max_cost=1), prices={"m": Price(1, 1)})
    with pytest.raises(ConfigError, match="price of 'other'"):
        agent.set_model("other")
    assert agent.model == "m"


def test_a_tool_gets_deps_its_id_and_the_callers_context_and_may_end_the_run():
    user = contextvars.ContextVar("user")

    def look(context: ToolContext) -> ToolOutput:
        context.update("half")
        return ToolOutput(f"{context.deps} {context.call_id} {user.get()}", terminate=True)

    agent, _ = scripted(default=call("look"), tools=[look], deps="db")
    for name in "ab":
        user.set(name)
        with monitored(agent) as events:
            result = agent.run_sync("Go")
        [update] = only(events, "tool_execution_update")
        assert said(result.entries, "toolResult") == [f"db {update.id} {name}"]


def test_a_tool_that_changes_its_arguments_does_not_change_the_log():
    async def spoil(rows: list, extra: dict) -> None:
        rows[0].clear()
        extra["inner"].clear()

    agent, _ = scripted(call("spoil", rows=[[1]], extra={"inner": [2]}), "Done", tools=[spoil])
    [asked] = agent.run_sync("Go").entries[1].message.calls
    assert asked.arguments == {"rows": [[1]], "extra": {"inner": [2]}}


@on_virtual_time
async def test_a_side_question_sees_the_context_and_leaves_no_trace():
    agent, model = scripted(call("hang"), "Waiting for a tool.", tools=[hang])
    with monitored(agent) as events:
        agent.steer("Go")
        await event_of(agent, "tool_execution_start")
        before = list(events), agent.entries
        assert await agent.side_ask("What are you doing?") == "Waiting for a tool."
        assert (events, agent.entries, agent.phase) == (*before, "tools_running")
        await agent.aclose()
    aside = model.requests[1]
    assert [m.role for m in aside.messages] == ["user", "assistant", "toolResult", "user"]
    assert aside.tools == ()


@on_virtual_time
async def test_compact_says_how_it_went():
    script = "First answer", ProviderError("refused"), "Gist", "Second answer"
    agent, model = scripted(*script, policy=SHORT_MEMORY)
    with monitored(agent):
        assert (await agent.compact()).cause == "nothing_to_cut"
        await agent.run("First question")
        assert (await agent.compact()).cause == "failed"
        assert (await agent.compact("Keep the names.")).entry.summary == "Gist"
        await agent.run("Second question")
    assert "Keep the names." in model.requests[2].messages[0].text
    assert "Gist" in model.requests[3].messages[0].text


@on_virtual_time
async def test_cancelling_compact_saves_no_summary():
    agent, _ = scripted("First answer", ["Half a", FOREVER], policy=SHORT_MEMORY)
    with monitored(agent) as events:
        result = await agent.run("First question")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.compact(), 1)
    assert (events[-1].cause, agent.entries) == ("stopped", result.entries)


@on_virtual_time
async def test_run_pauses_at_an_approval_and_resume_decides_each_call():
    agent, _ = scripted([call("pay", amount=1), call("pay", amount=2)], "Done", tools=[pay])
    with monitored(agent):
        paused = await agent.run("Go")
        assert paused.reason == "paused"
        one, two = paused.pending
        assert (two.name, two.arguments) == ("pay", {"amount": 2})
        with pytest.raises(RefusedError, match="resume"):
            agent.approve(one.id)
        assert (await agent.resume({one.id: True})).pending == [two]
        result = await agent.resume({two.id: False})
    assert said(result.entries, "toolResult") == ["paid 1", "The user denied this call."]


@on_virtual_time
async def test_an_approval_may_be_answered_on_the_spot_or_waited_for():
    agent, _ = scripted(*[call("pay", amount=1), "Done"] * 3, tools=[pay])
    later = asyncio.get_running_loop().call_later
    with monitored(agent) as events:
        when(agent, "tool_approval_request", lambda event: agent.approve(event.id))
        await agent.run("Go")
        when(agent, "tool_approval_request", lambda event: later(9, agent.deny, event.id, "no"))
        await agent.run("Go", wait_for_approval=True)
        when(agent, "tool_approval_request", lambda event: later(9, agent.pause))
        await agent.run("Go", wait_for_approval=True)
    assert ends(events) == ["done", "done", "paused"]
    assert said(agent.entries, "toolResult") == ["paid 1", "The user denied this call: no"]


def test_a_journal_replays_the_same_events(tmp_path):
    def odd(context: ToolContext) -> ToolOutput:
        context.update({1, 2})
        return ToolOutput("caf\udce9", details={"path": tmp_path})

    agent, _ = scripted(call("odd"), "All done", tools=[odd], journal=tmp_path / "journal")
    with monitored(agent) as events:
        agent.run_sync("Go")
    again = [to_json(event) for _, _, event in replay(tmp_path / "journal")]
    assert again == [to_json(event) for event in events]


@on_virtual_time
async def test_a_side_question_that_keeps_failing_raises():
    policy = Policy(max_retries=0, max_consecutive_errors=3)
    agent, _ = scripted(default=ProviderError("busy", "transient"), policy=policy)
    with pytest.raises(RunError, match="busy"):
        await agent.side_ask("Why?")


@on_virtual_time
async def test_deltas_that_arrive_at_once_stay_separate_and_in_order_even_before_a_failure():
    deltas = [Delta("thinking" if n % 250 < 7 else "text", f"{n} ") for n in range(600)]

    class Hasty:
        async def stream(self, request):
            for delta in deltas:
                yield delta
            raise ProviderError("cut")

    events = [event async for event in Agent("m", provider=Hasty()).stream("Go")]
    assert [Delta(e.kind, e.delta) for e in only(events, "message_update")] == deltas
    assert_valid(events)
