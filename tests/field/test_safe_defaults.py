"""With default settings, nothing is paid twice, lost or leaked."""

import asyncio
import time

import pytest
from attrs import evolve

from rho_fsm import Agent, Policy, Price, ToolOutput, external_tool, rules, sessions, tool
from rho_fsm.entries import MessageEntry
from rho_fsm.errors import RefusedError
from rho_fsm.messages import AssistantMessage, Text, ToolCall, UserMessage
from rho_fsm.model import Reply
from rho_fsm.testing import ScriptedProvider, call
from tests.rules.bank import Bank, causes, resume, run, told

REFUND = call("refund", order_id="7", cents=100)
BREAKS = call("refund", order_id="7", cents=100, breaks=True)
JOB = external_tool("job", "Takes hours.", {})


def test_an_exception_is_of_unknown_outcome_and_its_text_goes_only_to_the_log(caplog):
    agent = Bank().agent(BREAKS)
    (text,) = told(run(agent))
    assert "ConnectionError" in text and "outcome is unknown" in text
    assert "SECRET" not in repr(agent.entries) and "SECRET" in caplog.text
    assert [each.name for each in agent.unresolved] == ["refund"]


def test_a_read_only_tool_is_never_in_doubt():
    bank = Bank(refund={"read_only": True})
    agent = bank.agent(BREAKS)
    assert "unknown" not in told(run(agent))[0] and agent.unresolved == []
    crashed = bank.agent(session=sessions.MemoryStore(agent.entries[:3]))
    assert crashed.unresolved == [] and "unknown" not in told(resume(crashed))[0]


@pytest.mark.parametrize(("happened", "words"), [(True, "took effect"), (False, "did not take")])
def test_the_model_is_told_of_a_resolution_once(happened, words):
    bank = Bank()
    run(agent := bank.agent(BREAKS))
    (unknown,) = agent.unresolved
    with pytest.raises(TypeError):
        agent.resolve(unknown.id)
    agent.resolve(unknown.id, happened=happened)
    run(agent := bank.agent(session=agent.store))
    assert sum(words in each.text for each in bank.model.requests[-1].messages[3:]) == 1
    assert agent.unresolved == []


@pytest.mark.parametrize("kept", [2, 3, 4, 5])
def test_a_fork_among_open_calls_runs_none_of_them(kept):
    bank = Bank(refund={"needs_approval": True})
    agent = bank.agent(REFUND)
    resume(agent, {run(agent).pending[0].id: True})
    forked = bank.agent(session=sessions.fork(agent.store, at=agent.entries[kept - 1].id))
    assert (forked.pending, [each.name for each in forked.unresolved]) == ([], ["refund"])
    assert (resume(forked).reason, len(bank.paid)) == ("done", 1)


def test_another_programs_open_call_is_not_run():
    asked = AssistantMessage((ToolCall("c", "refund", {"order_id": "7", "cents": 1}),), "toolUse")
    log = [
        MessageEntry("a", None, 0, UserMessage((Text("Go."),))),
        MessageEntry("b", "a", 0, asked),
    ]
    bank = Bank(refund={"idempotent": True})
    agent = bank.agent(session=sessions.MemoryStore(log))
    assert (causes(resume(agent)), bank.paid, len(agent.unresolved)) == (["interrupted"], [], 1)


@pytest.mark.parametrize(("text", "pays"), [("Error: no such order", False), ("Paid.", True)])
def test_an_imported_result_that_reports_a_failure_satisfies_no_rule(text, pays):
    look = {"id": "c", "function": {"name": "look_up", "arguments": '{"order_id": "7"}'}}
    past = sessions.from_messages(
        [
            {"role": "assistant", "tool_calls": [look]},
            {"role": "tool", "tool_call_id": "c", "content": text},
        ]
    )
    bank = Bank()
    run(
        bank.agent(
            REFUND, session=past, rules=[rules.requires("refund", "look_up", same="order_id")]
        )
    )
    assert bool(bank.paid) == pays


@pytest.mark.parametrize("answer", [None, 0, "", True])
def test_only_false_waives_an_approval(answer):
    bank = Bank(refund={"needs_approval": lambda call, context: answer})
    assert run(bank.agent(REFUND)).reason == "paused"


@pytest.mark.parametrize("slow_is_exclusive", [True, False])
def test_nothing_runs_beside_the_thread_of_a_call_that_excludes_it(slow_is_exclusive):
    written = []

    def write(text: str, seconds: float) -> None:
        time.sleep(seconds)
        written.append(text)

    slow = tool(write, name="slow", timeout=0.02, exclusive=slow_is_exclusive)
    tools = [slow, tool(write, exclusive=not slow_is_exclusive)]
    script = [call("slow", text="old", seconds=0.6), call("write", text="new", seconds=0)]
    Bank().agent(*script, tools=tools).run_sync("Go.")
    assert written == ["old", "new"]


@pytest.mark.parametrize("at", ["tool_approval_request", "turn_end"])
@pytest.mark.parametrize("after_turn", [False, True])
def test_after_a_stop_the_reason_and_the_waiting_calls_agree(at, after_turn):
    agent = Bank(refund={"needs_approval": True}).agent(REFUND)
    agent.subscribe(lambda _, event: event.type == at and agent.stop(after_turn))
    result = run(agent)
    expected = ("paused", 1) if after_turn else ("stopped", 0)
    assert (result.reason, len(result.pending)) == (result.reason, len(agent.pending)) == expected


@pytest.mark.parametrize("by_resume", [True, False])
def test_a_late_result_resolves_its_call_and_reaches_the_model_redacted(by_resume):
    async def redact(call, output):
        await asyncio.sleep(0)
        return evolve(output, text=output.text.replace("SECRET", "***"))

    bank = Bank()
    done = rules.only_if("refund", lambda job=rules.latest("job"): job == "Built ***.")
    agent = bank.agent(call("job"), tools=[JOB, *bank.tools], after_tool_call=redact, rules=[done])
    (job,) = run(agent).pending
    run(agent, "Any news?")
    bank.model.script.append(REFUND)
    if by_resume:
        resume(agent, {job.id: ToolOutput("Built SECRET.")})
    else:
        agent.give_result(job.id, ToolOutput("Built SECRET."))
        run(agent)
    assert any("Built ***." in each.text for each in bank.model.requests[-1].messages)
    assert ("SECRET" in repr(agent.entries), agent.unresolved, len(bank.paid)) == (False, [], 1)
    with pytest.raises(RefusedError):
        resume(agent, {job.id: ToolOutput("Built again.")})


class CutOff:
    async def stream(self, request):
        yield Reply([Text("The answer is")], truncated=True)


def test_the_parent_is_told_that_a_childs_answer_was_cut_off():
    child = Agent("m", provider=CutOff()).as_tool("helper", "Helps.")
    assert "cut off" in told(run(Bank().agent(call("helper", task="Go."), tools=[child])))[0]


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Policy(max_cost=0.01), "cost_cap"),
        (Policy(max_tokens=5000), "token_cap"),
        (Policy(), "max_iterations"),
    ],
)
def test_caps_hold_though_the_server_reports_no_usage(policy, reason):
    model = ScriptedProvider(default=lambda request: ["word " * 1000, call("book")])
    agent = Agent(
        "m", provider=model, tools=Bank().tools, policy=policy, prices={"m": Price(3, 15)}
    )
    result = run(agent)
    assert (result.reason, result.usage.cost != 0) == (reason, True)
    assert len(model.requests) < 5 or reason == "max_iterations"


def test_attached_text_is_screened():
    bank = Bank()
    agent = bank.agent(check_input=lambda text: text.replace("4111 1111", "****"))
    run(agent, "See the file.", files=[b"Card 4111 1111"])
    assert bank.model.requests[0].messages[0].content[1].text == "Card ****"
