import pytest

from rho_fsm import core
from rho_fsm.core import inputs
from rho_fsm.messages import ToolCall
from rho_fsm.model import Reply
from tests.core.rig import Rig


def results(rig):
    return [text for role, text in rig.messages if role == "toolResult"]


def give_calls(rig, *calls):
    return rig.give(inputs.ModelReplied(rig.waiting[0].id, Reply(calls)))


def test_calls_take_free_slots_in_order():
    rig = Rig(max_tool_concurrency=2).prompt().reply(a="read", b="read", c="read")
    assert rig.running == ["a", "b"]
    assert rig.finish("b").running == ["a", "c"]


def test_one_exclusive_call_makes_the_whole_batch_sequential():
    rig = Rig().prompt().reply(a="read", b="edit", c="read")
    assert [rig.running, rig.finish("a").running, rig.finish("b").running] == [["a"], ["b"], ["c"]]


def test_an_approval_holds_no_slot_but_holds_up_an_exclusive_batch():
    assert Rig(max_tool_concurrency=1).prompt().reply(a="delete", b="read").running == ["b"]
    rig = Rig().prompt().reply(a="delete", b="edit")
    assert rig.running == []
    assert rig.give(inputs.Deny("a", "too risky")).running == ["b"]
    assert results(rig.finish("b")) == ["The user denied this call: too risky", "ok"]


def test_missing_and_repeated_ids_are_made_unique():
    rig = give_calls(Rig().prompt(), ToolCall("x", "no"), ToolCall("x", "no"), ToolCall("", "no"))
    give_calls(rig, ToolCall("x", "no"))
    ids = [event.id for event in rig.events if event.type == "tool_execution_end"]
    assert (ids[0], len(set(ids)), all(ids)) == ("x", 4, True)


@pytest.mark.parametrize(
    ("call", "truncated", "advice"),
    [
        (ToolCall("a", "raed"), False, "The tools are: read, fetch"),
        (ToolCall("a", "read", malformed="not JSON"), False, "one JSON object"),
        (ToolCall("a", "read"), True, "Send the call again"),
    ],
)
def test_a_call_that_cannot_run_tells_the_model_what_to_correct(call, truncated, advice):
    rig = Rig().prompt()
    rig.give(inputs.ModelReplied(rig.waiting[0].id, Reply([call], truncated=truncated)))
    end = rig.last("tool_execution_end")
    assert (end.is_error, end.duration_ms, advice in end.text) == (True, None, True)
    assert rig.state.phase == "streaming"


def test_long_output_keeps_its_head_and_tail():
    rig = Rig(max_tool_output=100).prompt().reply(a="read").finish("a", f"head{'.' * 999}tail")
    (text,) = results(rig)
    assert (text[:4], text[-4:], len(text)) == ("head", "tail", 100)


def test_details_reach_subscribers_but_not_the_log():
    rig = Rig().prompt().reply(a="read").finish("a", details={"secret": 1})
    assert rig.last("tool_execution_end").details == {"secret": 1}
    assert "secret" not in repr(rig.log)


def test_terminate_ends_the_run_unless_a_message_waits():
    assert Rig().prompt().reply(a="read").finish("a", terminate=True).state.phase == "idle"
    rig = Rig().prompt().reply(a="read").give(inputs.FollowUp("more")).finish("a", terminate=True)
    assert (rig.state.phase, rig.messages[-1]) == ("streaming", ("user", "more"))


def test_a_stop_skips_unstarted_calls_and_gives_running_ones_their_grace():
    rig = Rig(max_tool_concurrency=2).prompt().reply(a="read", b="read", c="read")
    assert rig.give(inputs.Stop()).waiting[-1].seconds == 2.0
    finished, abandoned, skipped = results(rig.finish("a", "in time").fire())
    assert finished == "in time"
    assert "outcome is unknown" in abandoned
    assert "not run" in skipped


def test_a_tool_overtaken_by_a_stop_never_starts():
    rig = Rig().prompt().reply(a="read")
    (run,) = rig.waiting
    assert not core.may_start(rig.give(inputs.Stop()).state, run)
    assert "not run" in results(rig.give(inputs.NotStarted(run.id)))[0]


def test_a_stop_after_the_turn_lets_the_batch_finish():
    rig = Rig().prompt().give(inputs.Stop(after_turn=True)).reply(a="edit", b="edit")
    rig.finish("a").finish("b")
    assert (results(rig), rig.last("agent_end").reason) == (["ok", "ok"], "stopped")


def test_an_approval_of_the_wrong_call_is_refused():
    state = Rig().prompt().reply(a="delete", b="read").state
    assert "waiting for approval" in core.refusal(state, inputs.Approve("b"))


def test_a_check_that_asks_for_approval_is_obeyed_though_the_tool_had_none_when_the_run_began():
    rig = Rig().prompt()
    reply = inputs.ModelReplied(rig.waiting[0].id, Reply((ToolCall("a", "read", {}),)))
    step = core.step(rig.state, reply)
    step = core.step(step.state, inputs.CallChecked(step.effects[0].id, needs_approval=True))
    assert [call.id for call in core.pending_calls(step.state)] == ["a"]
