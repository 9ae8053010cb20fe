from rho_fsm import core, limits
from rho_fsm.core import Toolset, inputs
from tests.core.rig import Rig, model


def test_steering_waits_for_the_whole_batch_and_follow_ups_for_the_end():
    rig = Rig().prompt().reply(a="edit", b="edit")
    for command in (inputs.FollowUp("f1"), inputs.Steer("s1"), inputs.Steer("s2")):
        rig.give(command)
    rig.give(inputs.FollowUp("f2")).finish("a", "A").finish("b", "B").reply("one").reply("two")
    texts = [text for _, text in rig.messages]
    assert texts == ["hi", "", "A", "B", "s1", "s2", "one", "f1", "f2", "two"]


def test_either_queue_starts_a_run_when_idle():
    for command in (inputs.Steer("x"), inputs.FollowUp("x")):
        rig = Rig().give(command)
        assert (rig.state.phase, rig.messages) == ("streaming", [("user", "x")])


def test_what_a_run_does_not_deliver_comes_back():
    rig = Rig().prompt().give(inputs.FollowUp("f")).give(inputs.Steer("s")).give(inputs.Stop())
    assert rig.last("agent_end").unsent == ["s", "f"]


def test_a_cap_returns_queued_messages():
    rig = Rig(max_iterations=1).prompt().give(inputs.FollowUp("f")).reply()
    assert (rig.last("agent_end").reason, rig.last("agent_end").unsent) == ("max_iterations", ["f"])


def test_a_notice_causes_no_turn():
    rig = Rig().give(inputs.Notify("idle"))
    assert rig.told() == ["message_start notice", "message_end notice"]
    rig.prompt().give(inputs.Notify("busy")).reply()
    ending = ["turn_end", "message_start notice", "message_end notice", "agent_end done"]
    assert rig.told()[-4:] == ending


def test_a_change_of_setup_waits_for_the_next_turn():
    rig = Rig().prompt()
    rig.give(inputs.SetModel(model("new"))).give(inputs.SetEffort("high"))
    rig.give(inputs.SetTools(Toolset(version=1))).fail("transient").fire()
    call = rig.waiting[0]
    assert (call.model.name, call.effort, call.toolset) == ("main", None, 0)
    call = rig.reply(a="read").finish("a").waiting[0]
    assert (call.model.name, call.effort, call.toolset) == ("new", "high", 1)
    assert [entry.type for entry in rig.log[-2:]] == ["model_change", "thinking_level_change"]


def test_a_model_set_in_the_last_turn_is_told_before_the_end():
    rig = Rig().prompt().give(inputs.SetModel(model("new"))).reply()
    assert rig.told()[-3:] == ["turn_end", "model_change", "agent_end done"]


def test_a_full_queue_refuses_more():
    rig = Rig().prompt()
    for number in range(limits.QUEUED_MESSAGES):
        rig.give(inputs.Notify(str(number)))
    assert "queue is full" in core.refusal(rig.state, inputs.Notify("one more"))
    assert core.step(rig.state, inputs.Notify("one more")) == core.Step(rig.state)


def test_a_prompt_is_refused_during_a_run():
    state = Rig().prompt().state
    assert "busy" in core.refusal(state, inputs.Prompt("again"))
    assert core.step(state, inputs.Prompt("again")) == core.Step(state)
