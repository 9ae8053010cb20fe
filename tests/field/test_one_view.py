"""Hooks, rules, people, outside parties and the log all see one call, and one outcome."""

import pytest

from rho_fsm import Approve, ToolError, ToolOutput, core, external_tool, rules, tool
from rho_fsm.core import State, inputs
from rho_fsm.errors import ConfigError
from rho_fsm.testing import call
from tests.rules.bank import Bank, causes, resume, run
from tests.rules.rig import results


def guarding_user_1(*script, **options):
    deleted = []

    def delete(user_id: int = 1) -> None:
        deleted.append(user_id)

    def hook(call):
        return "Not user 1." if call.arguments["user_id"] == 1 else None

    return deleted, Bank().agent(*script, tools=[tool(delete, **options)], before_tool_call=hook)


@pytest.mark.parametrize("arguments", [{"user_id": "1"}, {"user_id": 1.0}, {}])
def test_the_hook_sees_what_the_tool_will_receive(arguments):
    deleted, agent = guarding_user_1(call("delete", **arguments))
    assert (causes(run(agent)), deleted) == (["blocked"], [])


def test_the_hook_sees_an_edit_as_it_is_received():
    deleted, agent = guarding_user_1(call("delete", user_id=2), needs_approval=True)
    result = resume(agent, {run(agent).pending[0].id: Approve({"user_id": "1"})})
    assert (causes(result), deleted) == (["blocked"], [])


def test_an_outside_party_is_handed_converted_and_checked_arguments():
    properties = {"cents": {"type": "integer", "maximum": 5000}, "all": {"type": "boolean"}}
    script = [call("wire", cents="40", all="false"), call("wire", cents=999_999)]
    agent = Bank().agent(script, tools=[external_tool("wire", "", {"properties": properties})])
    handed = []
    agent.subscribe(lambda _, e: e.type == "tool_result_request" and handed.append(e.arguments))
    assert (
        [each.arguments for each in run(agent).pending] == handed == [{"cents": 40, "all": False}]
    )


def test_a_number_and_its_spelling_are_one_value():
    def cancel(id: int) -> None: ...
    def ship(id: str) -> None: ...

    script = [call("cancel", id=7), call("ship", id="7"), call("ship", id="07")]
    agent = Bank().agent(
        script, tools=[cancel, ship], rules=[rules.never("ship", "cancel", same="id")]
    )
    assert causes(run(agent)) == ["returned", "refused", "returned"]


def test_the_hook_runs_again_for_an_approved_call_and_for_those_behind_it():
    frozen, bank = [], Bank(look_up={"needs_approval": True})
    script = [call("look_up", order_id="7"), call("refund", order_id="7", cents=1)]
    agent = bank.agent(
        script,
        rules=[rules.requires("refund", after="look_up")],
        before_tool_call=lambda call: "Frozen." if call.name in frozen else None,
    )

    def approve(_, event):
        if event.type == "tool_approval_request":
            frozen.append(blocked)
            agent.approve(event.id)

    agent.subscribe(approve)
    for blocked in ("refund", "look_up"):
        assert causes(run(agent))[blocked == "refund"] == "blocked"
        bank.model.script.append(script)


@pytest.mark.parametrize(
    ("error", "outcome", "cause"),
    [
        (None, "took_effect", "returned"),
        (ToolError, "no_effect", "failed"),
        (OSError, "unknown", "raised"),
    ],
)
def test_the_event_and_the_stored_result_state_how_a_call_ended(error, outcome, cause):
    def act() -> None:
        if error:
            raise error("This call was not run: the run ended first.")

    agent, ends = Bank().agent(call("act"), tools=[act]), []
    agent.subscribe(lambda _, event: event.type == "tool_execution_end" and ends.append(event))
    for each in (*results(run(agent).entries), *ends):
        assert (each.outcome, each.cause) == (outcome, cause)


def test_only_a_reply_that_is_announced_again_says_so():
    agent, again = Bank(book={"needs_approval": True}).agent(call("book")), []
    agent.subscribe(lambda _, e: e.type == "message_end" and e.again and again.append(e.entry))
    paused = run(agent)
    assert again == []
    resume(agent, {paused.pending[0].id: True})
    assert again == [paused.entries[1]]


def test_a_hand_built_state_has_todays_behaviour():
    assert State(Bank().agent().setup).revision == core.LATEST_REVISION


def test_an_outline_that_was_made_without_the_rules_is_refused():
    agent = Bank().agent(call("book"), rules=[rules.at_most(1, "book")])
    log, setup = run(agent).entries, agent.setup
    forgetful = core.outline_of(log)
    for state, input in [
        (State(setup, forgetful), inputs.Prompt("")),
        (State(setup), inputs.Load(forgetful)),
    ]:
        with pytest.raises(ConfigError, match=r"outline_of\(log, setup.rules\)"):
            core.step(state, input)
    assert core.rule_states(State(setup, core.outline_of(log, setup.rules))) == agent.rule_states


def test_no_other_tool_ends_a_run_round_a_rule_about_the_result():
    def leave() -> ToolOutput:
        return ToolOutput("Bye.", terminate=True)

    bank, script = Bank(), [call("leave"), call("book"), call("final_result", value=1)]
    rule = rules.requires("final_result", after="book")
    assert (
        run(bank.agent(*script, tools=[leave, *bank.tools], output=int, rules=[rule])).output == 1
    )
