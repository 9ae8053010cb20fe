"""`show`, the viewer and the audit say what the agent itself knew."""

import asyncio
from datetime import timedelta
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner

from rho_fsm import Agent, Approve, rules, tool
from rho_fsm.cli import main
from rho_fsm.recordings.calls import Start
from rho_fsm.recordings.fold import folds
from rho_fsm.recordings.sources import read_recording
from rho_fsm.rules import audit
from rho_fsm.testing import ScriptedProvider, call
from tests.draw.real_runs import recorded
from tests.draw.rig import data_of
from tests.recordings.rig import (
    LOOK,
    NOTIFY,
    ONCE,
    conversations,
    did,
    lines,
    lookup,
    notify,
    refund,
    timed,
)

STORED = Path(__file__).parents[1] / "stored"
ASK = rules.at_most(1, "refund", same="order", otherwise="ask", name="ask")
order = rules.latest("lookup", same="order")


@pytest.fixture(params=["session", "trace"])
def run(request, tmp_path):
    """Runs a script, and returns the agent with the path of its recording."""

    def run(*script, tools=(lookup, refund, notify), before=lambda agent: None, **settings):
        provider = ScriptedProvider(script, default="Done.")
        agent = Agent("m", provider=provider, tools=tools, **settings)
        files = recorded(agent, tmp_path)
        before(agent)
        agent.run_sync("Go.")
        return agent, getattr(files, request.param)

    return run


def shown(path, *options):
    return CliRunner().invoke(main, ["show", str(path), *options], catch_exceptions=False).stdout


def cards(path, kind):
    return [card for card in data_of(path)["sessions"][0]["cards"] if card[0] == kind]


def states(path, *given):
    return [each[4] for each in data_of(path, rules=given)["sessions"][0]["mentions"]]


def calls(path):
    (fold,) = folds(read_recording(path))
    return [step.call for step in fold.steps if isinstance(step, Start)]


def queueing(verb):
    def before(agent):
        def queue(_, event):
            if event.type == "tool_execution_start" and event.name == "refund":
                getattr(agent, verb)("Be brief.")

        agent.subscribe(queue)

    return before


def test_a_steering_message_that_was_delivered_is_not_shown_as_queued(run):
    text = shown(run(call("refund", order=1), before=queueing("steer"))[1])
    assert "| Be brief." in text and "Queued" not in text


def test_a_reply_that_a_queued_message_follows_does_not_end_the_run(run):
    script = call("refund", order=1), "Done.", call("notify", order=1)
    _, path = run(*script, before=queueing("follow_up"))
    assert audit([NOTIFY], path) == []


def test_a_call_that_timed_out_may_have_taken_effect_until_the_host_says(run):
    async def refund(order: int) -> str:
        """Hang."""
        await asyncio.sleep(60)

    agent, path = run(call("refund", order=1), tools=[tool(refund, timeout=0.01)])
    assert "(1 timed out)" in shown(path) and ": it may have taken effect" in shown(path)
    assert states(path, ONCE)[-1] == "0 used or 1 used"
    agent.resolve(agent.unresolved[0].id, happened=True)
    agent.run_sync("And now?")
    assert "it was later found that it took effect" in shown(path)
    assert states(path, ONCE)[-1] == "1 used"


def test_a_run_that_ended_with_a_typed_result_is_done(run):
    _, path = run(
        call("final_result", text="ok"),
        output=attrs.make_class("A", {"text": attrs.field(type=str)}),
    )
    assert [card[4] for card in cards(path, "run")] == ["done"]


def test_calls_are_audited_in_the_order_in_which_they_started(run):
    """The edit moves the refund to an order whose look-up came later in the reply, and has run."""
    tools = [lookup, tool(refund, needs_approval=True)]
    batch = [call("refund", order=1), call("lookup", order=2)]
    agent, path = run(call("lookup", order=1), batch, tools=tools, rules=[LOOK])
    agent.resume_sync({agent.pending[0].id: Approve({"order": 2})})
    ran = [(each.name, each.arguments["order"], each.outcome) for each in calls(path)]
    assert ran[1:] == [("lookup", 2, "took_effect"), ("refund", 2, "took_effect")]
    assert audit([LOOK], path) == []


def test_a_number_and_its_text_are_one_value():
    source = conversations([*did("a", "refund", 7), *did("b", "refund", "7")])
    assert [each.call_id for each in audit([ONCE], source)] == ["b"]


def test_an_approval_overrules_only_the_rules_that_it_showed(run):
    unshown = rules.never("refund", after="refund", otherwise="ask", name="unshown")
    agent, path = run([call("refund", order=1)] * 2, rules=[ASK])
    agent.resume_sync({agent.pending[0].id: Approve()})
    assert [each.rule for each in audit([ASK, unshown], path)] == ["unshown"]


@pytest.mark.parametrize("nested", [False, True])
def test_the_calls_of_sub_agents_are_audited_and_shown_at_any_depth(run, nested):
    def helper(name, *script, tools):
        child = Agent("m", provider=ScriptedProvider(script, default="Done."), tools=tools)
        return child.as_tool(name, "Help.", nested=nested)

    inner = helper("inner", call("refund", order=1), tools=[refund])
    outer = helper("outer", call("inner", task="Go."), tools=[inner])
    _, path = run(call("refund", order=1), call("outer", task="Go."), tools=[refund, outer])
    (breach,) = audit([ONCE], path)
    assert (breach.tool, breach.call_id.count("/")) == ("refund", 2)
    assert shown(path).count("call refund") == 2
    assert states(path, ONCE)[-1] == "2 used"
    sessions = data_of(path)["sessions"]
    drawn = [c[4] for s in sessions for c in s["cards"] if c[0] == "tool" and "refund" in c[1]]
    assert drawn == ["done", "done"]


def test_a_sub_agents_result_is_kept_after_an_edit(run):
    script = ScriptedProvider([call("refund", order=1)], default="Done.")
    child = Agent("m", provider=script, tools=[tool(refund, needs_approval=True)])
    agent, path = run(
        call("helper", task="Go."), tools=[child.as_tool("helper", "Help.", nested=True)]
    )
    agent.resume_sync({agent.pending[0].id: Approve({"order": 2})})
    assert [each.result for each in calls(path)] == ["Done.", "ok"]


def test_a_refusal_is_shown_with_the_values_that_the_rule_looked_at(run):
    small = rules.only_if("refund", lambda order, seen=order: order < 5, name="small")
    total = rules.at_most(20, "refund", of="order")
    script = [call(name, order=n) for n in (4, 9) for name in ("lookup", "refund")]
    _, path = run(*script, rules=[small, total])
    assert "refused by the rule: small\n      order = 9\n      seen = 'ok'\n" in shown(path)
    assert ["With order", "9"] in cards(path, "tool")[-1][6]
    assert states(path, small) == ["holds", "does not hold, with order = 9, seen = 'ok'"]
    assert states(path, total)[:2] == ["0 used of 20", "4 used of 20"]


def test_the_viewer_lets_a_window_slide_and_says_what_it_cannot_decide():
    hourly = rules.at_most(3, "refund", within=timedelta(hours=1))
    events = [e | {"session_id": "s"} for e in (*timed(0, call("refund", order=1)), *timed(61))]
    assert states(lines(*events), hourly) == ["0 used", "1 used", "0 used"]
    assert states(conversations(did("a", "refund")), hourly)[-1].startswith("undecided")


def test_a_file_of_conversations_is_shown(tmp_path):
    (path := tmp_path / "past").write_bytes(conversations([], did("a", "refund")).read())
    assert 'call refund {"order": 1}  [a]\n    done' in shown(path, "--session-id", "2")


@pytest.mark.parametrize("name", ["rules-2.jsonl", "rules-2.events.jsonl"])
def test_what_an_older_release_recorded_reads_as_that_release_knew_it(name):
    refunds = [(c.status, c.outcome) for c in calls(STORED / name) if c.name == "refund"]
    assert refunds == [
        ("refused", "no_effect"),
        ("failed", "no_effect"),
        ("done", "took_effect"),
        ("denied", "no_effect"),
        ("done", "took_effect"),
        ("timed out", "unknown"),
    ]
    assert [c.result for c in calls(STORED / name) if c.edited] == ["ok"]
    assert audit([LOOK, ASK, NOTIFY], STORED / name) == []
    assert [each.rule for each in audit([ONCE], STORED / name)] == ["once"]
