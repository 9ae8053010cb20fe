import asyncio
import gc

import msgspec
import pytest

from rho_fsm import Agent, rules
from rho_fsm.core.calls import _recovery
from rho_fsm.errors import ConfigError
from rho_fsm.testing import Ordeal, ScriptedProvider, call
from rho_fsm.verify import Violation
from tests.testing.shop import SHIP, Shop

REFUND = call("refund", order_id="a")


class Probe:
    """An agent that notes all that its code does, and in which process."""

    def __init__(self):
        self.done, self.sessions = [], []

    def make_agent(self, provider, session):
        self.sessions.append(session)
        process = len(self.sessions)

        async def work() -> None:
            self.done.append("began")
            try:
                await asyncio.sleep(1)
                self.done.append("finished")
            finally:
                self.done.append("cleaned up")

        agent = Agent("m", provider=provider, session=session, tools=[work])
        agent.subscribe(lambda _, event: event.type == "agent_end" and self.done.append(process))
        return agent


@pytest.mark.parametrize(
    ("moment", "done"),
    [
        ("before_tool", []),
        ("during_tool", ["began"]),
        ("after_tool", ["began", "finished", "cleaned up"]),
    ],
)
def test_nothing_of_a_crashed_agent_is_run_told_or_stored(moment, done):
    probe = Probe()
    outcome = Ordeal(crashes=[(moment, 0)]).run(probe.make_agent, [call("work"), "Over."])
    gc.collect()
    assert probe.done == [*done, 2]
    assert "ToolResultMessage" not in repr(probe.sessions[0].load())
    [end] = [event for event in outcome.events if event.type == "tool_execution_end"]
    assert end.is_error and "unknown" in end.text
    assert outcome.result.text == "Over."


def test_a_crash_also_halts_the_other_calls_of_the_recovery():
    probe = Probe()
    Ordeal(crashes=[("before_tool", 1)]).run(probe.make_agent, [[call("work")] * 3])
    assert probe.done == ["began", 2]


@pytest.mark.parametrize(
    ("kind", "stored"),
    [("before_write", False), ("after_write", True)],
)
def test_a_crash_at_a_write_keeps_it_only_if_it_landed(kind, stored):
    probe = Probe()
    outcome = Ordeal(crashes=[(kind, 0)]).run(probe.make_agent, ["Hello."])
    assert bool(probe.sessions[0].load()) == stored
    assert (probe.done, outcome.result.text) == ([2], "Hello.")


@pytest.mark.parametrize("kind", ["before_write", "after_write", "refused_write", "lost_answer"])
def test_a_rule_holds_and_the_session_goes_on_whichever_write_fails(kind):
    once = rules.at_most(1, "refund", same="order_id")
    for write in range(6):
        shop = Shop()
        outcome = Ordeal(crashes=[(kind, write)]).run(shop.factory(rules=[once]), [REFUND] * 3)
        assert "write" in outcome.story
        assert shop.count("refund", "a") <= 1 and outcome.result.reason == "done"


def test_a_sync_tool_ends_before_the_next_process_begins():
    order = []

    def work() -> None:
        order.append("worked")

    def make_agent(provider, session):
        order.append("opened")
        return Agent("m", provider=provider, session=session, tools=[work])

    Ordeal(crashes=[("during_tool", 0)]).run(make_agent, [call("work")])
    assert order == ["opened", "worked", "opened"]


def test_a_crash_can_come_at_each_stage_of_a_nested_agents_work():
    def done_before_a_crash_at(moment):
        shop = Shop()

        def make_agent(provider, session):
            child = shop.factory()(ScriptedProvider([REFUND, call("close", order_id="a"), "Done."]))
            tools = [child.as_tool("helper", "Helps.", nested=True)]
            return Agent("m", provider=provider, session=session, tools=tools)

        ordeal = Ordeal(crashes=[("deep_in_tool", moment)])
        outcome = ordeal.run(make_agent, [call("helper", task="Go")])
        assert "crashes in the middle of helper(task='Go')" in outcome.story
        return len(shop.log)

    assert {done_before_a_crash_at(moment) for moment in range(0, 24, 2)} == {0, 1, 2}


def test_a_paused_session_is_answered_in_a_new_process():
    shop = Shop()
    ordeal = Ordeal(replies=[[(1, [0]), (3, [0])]], answers=[("edit", "later", 1)] * 2, crashes=[])
    outcome = ordeal.run(shop.factory({"needs_approval": True}, [SHIP]))
    assert "The run ends: paused.\n  4. A new process opens the session." in outcome.story
    assert shop.log == [("refund", "b")] and outcome.result.reason == "done"


def test_a_call_that_runs_again_in_the_next_process_is_a_violation(monkeypatch):
    recovered = _recovery.recovered_calls

    def forgetting_starts(open, decisions=()):
        return recovered(msgspec.structs.replace(open, started=type(open.started)()), decisions)

    monkeypatch.setattr(_recovery, "recovered_calls", forgetting_starts)
    with pytest.raises(Violation, match="at-most-once"):
        Ordeal(crashes=[("after_tool", 0)]).run(Shop().factory(), [REFUND])


@pytest.mark.parametrize(
    ("make_agent", "complaint"),
    [
        (lambda provider: None, r"make_agent\(provider, session\)"),
        (lambda provider, session: None, "must return an Agent"),
        (lambda provider, session: Agent("m", provider=provider), "must pass its session on"),
    ],
)
def test_a_factory_that_cannot_be_crashed_is_refused(make_agent, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Ordeal(crashes=[]).run(make_agent)
