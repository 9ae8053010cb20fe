"""Rules hold whatever the model does, across runs, processes, compaction and forks."""

import asyncio
import contextlib

import pytest

from rho_fsm import Approve, Policy, RunError, ToolOutput, external_tool, replay, rules
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.sessions import MemoryStore, fork
from rho_fsm.testing import call, monitored
from tests.rules.rig import Checkout, Shop, refusers, results
from tests.runtime.rig import FOREVER, only, when

LOOK_FIRST = rules.requires("refund", after="look_up", same="order", name="look first")
ONCE = rules.at_most(1, "refund", same="order", name="once")
TESTED = rules.must("test", after="edit", name="tested")


def run(agent, prompt="Go"):
    with monitored(agent):
        return agent.run_sync(prompt)


def test_a_refusal_names_the_rule_and_says_what_to_do_first():
    shop = Shop()
    script = [call("look_up", order=8), call("refund", order=7), call("look_up", order=7)]
    agent = shop.agent(*script, call("refund", order=7), rules=[LOOK_FIRST])
    with monitored(agent) as events:
        agent.run_sync("Go")
    refused = only(events, "tool_execution_end")[1]
    assert (refused.details, refused.duration_ms) == ({"rule": "look first"}, None)
    assert '"look first"' in refused.text and "look_up with order=7" in refused.text
    assert shop.ran == [("look_up", 8), ("look_up", 7), ("refund", 7)]


@pytest.mark.parametrize("second", [{"order": "1"}, {"order": 1.0}, {}])
def test_values_compare_as_the_tool_receives_them(second):
    agent = Shop().agent([call("refund", order=1), call("refund", **second)], rules=[ONCE])
    assert refusers(run(agent).entries) == [None, "once"]


@pytest.mark.parametrize(
    ("first", "settings", "again"),
    [
        ({"ending": "is_error"}, {}, True),
        ({"ending": "tool_error"}, {}, True),
        ({"wrong": 1}, {}, True),
        ({"ending": "raises"}, {}, False),
        ({"seconds": FOREVER}, {}, False),
        ({}, {"after_tool_call": lambda call, output: ToolOutput("", is_error=True)}, False),
        ({}, {"after_tool_call": lambda call, output: 1 / 0}, False),
        ({"ending": "is_error"}, {"after_tool_call": lambda call, output: ToolOutput("ok")}, True),
    ],
)
@pytest.mark.parametrize("ruled_from_the_start", [True, False])
def test_a_call_is_repeated_only_if_it_surely_had_no_effect(
    first, settings, again, ruled_from_the_start
):
    shop, store = Shop(refund={"timeout": 0.05}), MemoryStore()
    stated = [ONCE] * ruled_from_the_start
    run(shop.agent(call("refund", **first), rules=stated, session=store, **settings))
    later = run(shop.agent(call("refund", order="1"), rules=[ONCE], session=store))
    assert refusers(later.entries) == [None if again else "once"]


def test_a_look_up_of_unknown_outcome_does_not_count():
    agent = Shop().agent(call("look_up", ending="raises"), call("refund"), rules=[LOOK_FIRST])
    assert refusers(run(agent).entries) == [None, "look first"]


@pytest.mark.parametrize("happened", [True, False])
@pytest.mark.parametrize("cut_short_by", ["an exception", "a stop", "a crash"])
def test_the_host_resolves_an_unknown_outcome_for_good(cut_short_by, happened):
    shop, store = Shop(), MemoryStore()
    first = {"ending": "raises"} if cut_short_by == "an exception" else {"seconds": FOREVER}
    agent = shop.agent(
        call("refund", **first), rules=[ONCE], session=store, policy=Policy(stop_grace=0)
    )
    when(
        agent,
        "tool_execution_start",
        lambda e: asyncio.get_running_loop().call_later(0.01, agent.stop),
    )
    entries = run(agent).entries
    if cut_short_by == "a crash":
        store = MemoryStore(entries[:3])
    agent = shop.agent(rules=[ONCE], session=store)
    (unknown,) = agent.unresolved
    assert (unknown.name, agent.rule_states["once"][0].states) == ("refund", ("0 used", "1 used"))
    agent.resolve(unknown.id, happened=happened)
    with pytest.raises(RefusedError, match="unknown outcome"):
        agent.resolve(unknown.id, happened=not happened)
    agent = shop.agent(call("refund"), rules=[ONCE], session=store)
    assert agent.unresolved == []
    assert refusers(run(agent).entries)[-1] == ("once" if happened else None)


def test_an_idempotent_call_that_runs_again_is_still_one_call():
    shop = Shop(refund={"idempotent": True})
    cut_short = run(shop.agent(call("refund"), rules=[ONCE])).entries[:3]
    agent = shop.agent(call("refund"), rules=[ONCE], session=MemoryStore(cut_short))
    with monitored(agent):
        assert refusers(agent.resume_sync().entries) == [None, "once"]


def test_rules_remember_what_compaction_hid_and_a_fork_has_only_its_branch():
    shop, store = Shop(), MemoryStore()
    policy = Policy(keep_recent_tokens=1)
    agent = shop.agent("Hi.", call("refund"), rules=[ONCE], session=store, policy=policy)
    before_refund = run(agent).entries[-1].id
    run(agent)
    run(agent)
    assert asyncio.run(agent.compact()).kept == 1
    early = fork(store, MemoryStore(), at=before_refund)
    for session, refuser in ((fork(store, MemoryStore()), "once"), (store, "once"), (early, None)):
        agent = shop.agent(call("refund"), rules=[ONCE], session=session)
        assert refusers(run(agent).entries) == [refuser]


def test_a_rule_for_one_prompt_starts_afresh_at_the_next():
    no_repeats = rules.at_most(2, "*", same="*", scope="prompt", name="no repeats")
    script = [[call("edit")] * 3 + [call("edit", order=2), call("test")], "Ok.", call("edit")]
    agent = Shop().agent(*script, rules=[no_repeats])
    assert refusers(run(agent).entries) == [None, None, "no repeats", None, None]
    assert refusers(run(agent).entries) == [None]


@pytest.mark.parametrize("approved", [True, False])
def test_a_person_may_overrule_a_rule_that_asks(approved):
    shop, store = Shop(), MemoryStore()
    asks = rules.never("ship", after="refund", otherwise="ask", name="asks")
    script = [call("ship"), call("refund"), call("ship")]
    (waiting,) = run(shop.agent(script, rules=[asks], session=store)).pending
    assert (waiting.rule, [name for name, _ in shop.ran]) == ("asks", ["ship", "refund"])
    agent = shop.agent(rules=[asks], session=store)
    with monitored(agent):
        agent.resume_sync({waiting.id: approved})
    assert len(shop.ran) == 2 + approved


def test_a_call_is_judged_before_it_is_asked_about_and_again_after_an_edit():
    shop = Shop(refund={"needs_approval": True})
    script = [call("look_up", order=1), call("refund", order=2), call("refund", order=1)]
    agent = shop.agent(script, rules=[LOOK_FIRST])
    (waiting,) = run(agent).pending
    with monitored(agent):
        result = agent.resume_sync({waiting.id: Approve({"order": 3})})
    assert (waiting.arguments["order"], shop.ran) == (1, [("look_up", 1)])
    assert refusers(result.entries) == [None, "look first", "look first"]


def test_an_outside_call_counts_from_the_moment_it_is_handed_over():
    wire = external_tool("wire", "Wire money.", {"type": "object", "properties": {}})
    agent = Shop().agent(
        [call("wire")] * 2,
        call("wire"),
        tools=[wire],
        rules=[rules.at_most(1, "wire", name="once")],
    )
    assert len(run(agent).pending) == 1
    assert refusers(run(agent, "Never mind").entries) == [None, None, "once"]


def test_a_model_that_stops_too_soon_is_told_what_is_owed():
    shop = Shop()
    result = run(shop.agent(call("edit"), "Finished.", call("test"), rules=[TESTED]))
    assert (result.reason, shop.ran[-1]) == ("done", ("test", 1))
    assert "Call test" in shop.provider.requests[2].messages[-1].text


@pytest.mark.parametrize("output", [None, int])
def test_after_three_reminders_the_run_fails_and_gives_no_result(output):
    shop = Shop()
    ending = call("final_result", value=1) if output else "Finished."
    agent = shop.agent(call("edit"), *[ending] * 9, rules=[TESTED], output=output)
    with pytest.raises(RunError, match=r'"tested".*3 reminders') as failure:
        run(agent)
    assert (len(shop.provider.requests), failure.value.result.output) == (5, None)


def test_a_typed_result_beside_the_call_that_was_owed_is_accepted():
    script = [call("edit"), [call("final_result", value=1), call("test")]]
    assert run(Shop().agent(*script, rules=[TESTED], output=int)).output == 1


def test_a_stop_and_a_cap_end_a_run_that_owes():
    agent = Shop().agent(call("edit"), rules=[TESTED], policy=Policy(max_iterations=2))
    assert run(agent).reason == "max_iterations"
    when(agent, "message_update", lambda event: agent.stop(after_turn=True))
    assert run(agent).reason == "stopped"


def test_a_chart_can_hide_the_tools_that_cannot_run():
    shop = Shop()
    script = [call("ship"), [call("add_item"), call("pay")], call("ship")]
    result = run(shop.agent(*script, rules=[rules.machine(Checkout, hide=True)]))
    offered = [
        [spec.name for spec in r.tools if spec.name in ("add_item", "pay", "ship")]
        for r in shop.provider.requests
    ]
    assert offered == [["add_item"], ["add_item"], ["ship"], []]
    assert "First call add_item, then pay." in results(result.entries)[0].text


def test_rules_outlast_a_change_of_tools():
    shop = Shop()
    agent = shop.agent(call("refund"), "Ok.", call("refund"), rules=[ONCE])
    run(agent)
    agent.set_tools([])
    with pytest.raises(ConfigError, match="'order'"):
        agent.set_tools([external_tool("refund", "Another.", {"type": "object", "properties": {}})])
    agent.set_tools(shop.tools)
    assert refusers(run(agent).entries) == ["once"]


def test_a_journal_with_rules_and_many_values_replays(tmp_path):
    shop, store = Shop(), MemoryStore()
    run(shop.agent([call("refund", order=n) for n in range(100)], session=store))
    script = [[call("refund", order=n, ending="raises") for n in (0, 99, 100, 100)]]
    agent = shop.agent(*script, rules=[ONCE], session=store, journal=tmp_path / "journal")
    with monitored(agent) as events, contextlib.suppress(RunError):
        result = agent.run_sync("Go")
    assert refusers(result.entries) == ["once", "once", None, "once"]
    assert [event for _, _, event in replay(tmp_path / "journal")] == events


def test_a_run_that_was_cut_short_at_any_point_resumes_and_pays_what_it_owes():
    script = [call("edit"), "Finished.", call("test")]
    entries = run(Shop().agent(*script, rules=[TESTED])).entries
    for length in range(4, len(entries)):
        agent = Shop().agent(call("test"), rules=[TESTED], session=MemoryStore(entries[:length]))
        with monitored(agent):
            assert agent.resume_sync().reason == "done"
        assert agent.rule_states["tested"][0].may_end


def test_an_approval_overrules_no_rule_that_the_person_was_not_told_of():
    shop = Shop(refund={"needs_approval": True})
    asks = rules.at_most(1, "refund", same="order", otherwise="ask", name="asks")
    agent = shop.agent([call("refund", order=7), call("refund", order=8)], rules=[asks])
    first, second = run(agent).pending
    result = agent.resume_sync({first.id: Approve({"order": 8}), second.id: True})
    assert shop.ran == [("refund", 8)]
    assert [(call.id, call.rules) for call in result.pending] == [(second.id, ("asks",))]


def test_a_value_whose_only_call_did_not_happen_owes_nothing():
    to_the_end = rules.machine(Checkout, may_end_in=["shipped"], same="order")
    agent = Shop().agent(call("add_item", ending="raises"), rules=[to_the_end])
    with pytest.raises(RunError):
        run(agent)
    agent.resolve(agent.unresolved[0].id, happened=False)
    assert run(agent).reason == "done"


def test_a_typed_result_may_itself_settle_what_is_owed():
    stated = [rules.must("final_result", after="pay")]
    agent = Shop().agent(call("pay"), call("final_result", value=1), rules=stated, output=int)
    assert run(agent).output == 1
