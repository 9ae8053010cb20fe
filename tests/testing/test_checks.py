import asyncio
import time

import pytest

from rho_fsm import Agent, RunError, to_json
from rho_fsm.core.phases import _queues
from rho_fsm.testing import (
    Ordeal,
    ScriptedProvider,
    assert_valid,
    call,
    monitored,
    run_on_virtual_time,
)
from rho_fsm.verify import Violation


def a_run():
    agent = Agent("m", provider=ScriptedProvider(["two words"]))
    with monitored(agent) as events:
        agent.run_sync("hi")
    return events


def test_assert_valid_takes_events_or_their_json_and_names_the_place():
    events = a_run()
    assert_valid(map(to_json, events))
    with pytest.raises(Violation, match="deltas-add-up") as caught:
        assert_valid(events[:5] + events[6:])
    assert "at index 6" in caught.value.__notes__[0]


def test_an_unfinished_run_passes_only_as_partial():
    assert_valid(a_run()[:-1], partial=True)
    with pytest.raises(Violation, match="run-brackets"):
        assert_valid(a_run()[:-1])


def test_monitored_raises_what_events_alone_cannot_show(monkeypatch):
    monkeypatch.setattr(_queues, "take_unsent", lambda draft: ["invented"])
    with pytest.raises(Violation, match="nothing-lost"):
        a_run()


def test_a_script_that_runs_out_says_so():
    with pytest.raises(RunError, match="no answer for request 1"):
        Agent("m", provider=ScriptedProvider()).run_sync("hi")


def test_virtual_time_skips_waits():
    async def sleep_for_a_year():
        await asyncio.sleep(365 * 86400)
        return asyncio.get_running_loop().time()

    assert run_on_virtual_time(sleep_for_a_year()) >= 365 * 86400


def test_an_ordeal_injects_its_faults_and_the_script_goes_on():
    def slow() -> str:
        time.sleep(0.01)
        return "result"

    ordeal = Ordeal(faults=[("stall", 1), None, ("rate_limit", 0)])
    outcome = ordeal.run(lambda p: Agent("m", provider=p, tools=[slow]), [call("slow"), "the end"])
    assert [event.type for event in outcome.events].count("retry") == 2
    assert outcome.result.text == "the end"


async def hangs() -> None:
    await asyncio.Event().wait()


async def leaks() -> None:
    leaks.task = asyncio.create_task(hangs())


@pytest.mark.parametrize(("tool", "complaint"), [(hangs, "to end within"), (leaks, "outlive")])
def test_an_ordeal_finds_a_tool_that_hangs_or_leaves_a_task(tool, complaint):
    with pytest.raises(Violation, match=complaint):
        Ordeal().run(lambda p: Agent("m", provider=p, tools=[tool]), [call(tool.__name__)])


def test_an_ordeal_finds_a_hook_that_parts_a_call_from_its_result():
    def last_message_only(provider):
        return Agent("m", provider=provider, transform_context=lambda messages: messages[-1:])

    with pytest.raises(Violation, match="valid-context"):
        Ordeal().run(last_message_only, [call("anything")])
