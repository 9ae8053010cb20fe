import pytest

from rho_fsm import core
from rho_fsm.core import inputs
from tests.core.rig import Rig, model, resume


def crashed():
    """`a` has finished, `b` and the idempotent `c` are running, and `d` has not started."""
    rig = Rig(max_tool_concurrency=2, max_iterations=1).prompt()
    return rig.reply(a="read", b="read", c="fetch", d="read").finish("a", "A").crash()


def results(rig):
    return [text for role, text in rig.messages if role == "toolResult"]


def test_resume_runs_what_is_safe_to_run():
    rig = crashed().give(inputs.Resume())
    assert rig.running == ["c", "d"]
    a, b, c, d = results(rig.finish("c", "C").finish("d", "D"))
    assert (a, c, d, "outcome is unknown" in b) == ("A", "C", "D", True)
    assert rig.state.phase == "streaming"  # The recovery turn did not count toward the cap.


def test_a_new_prompt_runs_nothing_and_waits_for_the_next_turn():
    rig = crashed().prompt("next")
    a, b, c, d = results(rig)
    assert a == "A"
    assert "outcome is unknown" in b and "outcome is unknown" in c and "not run" in d
    assert rig.messages[-1] == ("user", "next")


def test_an_approval_holds_after_a_crash():
    rig = Rig(max_tool_concurrency=1).prompt().reply(a="read", b="delete")
    rig.give(inputs.Approve("b")).crash().give(inputs.Resume())
    assert rig.running == ["b"] and "tool_approval_request b" not in rig.told()


def test_a_notice_during_a_pause_is_sent_after_the_results():
    rig = Rig().prompt().give(inputs.Pause()).reply(a="delete").give(inputs.Notify("note"))
    rig.give(resume(a=False))
    sent = core.build_messages(rig.log, model("main"))
    assert [message.role for message in sent] == ["user", "assistant", "toolResult", "user"]


def test_results_that_a_torn_write_left_in_the_log_are_not_stored_twice():
    whole = Rig().prompt().reply(a="read", b="read").finish("a", "A").finish("b", "B").log
    rig = Rig(whole[:-1]).give(inputs.Resume())
    assert [text[:1] for text in results(rig)] == ["A", "T"]


def test_resume_needs_something_unanswered():
    assert core.refusal(Rig().prompt().crash().state, inputs.Resume()) is None
    assert core.refusal(Rig().prompt().fail("fatal").state, inputs.Resume()) is None
    for rig in (Rig(), Rig().prompt().reply("done").give(inputs.Notify("note"))):
        assert "nothing to resume" in core.refusal(rig.state, inputs.Resume())
    assert "'z'" in core.refusal(crashed().state, resume(z=True))


@pytest.mark.parametrize(
    ("before", "failing"),
    [
        (lambda rig: rig, lambda rig: rig.prompt()),
        (lambda rig: rig.prompt(), lambda rig: rig.reply(a="read")),
        (lambda rig: rig.prompt().reply(a="read", b="read"), lambda rig: rig.finish("a")),
        (lambda rig: rig.prompt().fail("overflow"), lambda rig: rig.reply("summary")),
        (lambda rig: rig.prompt(), lambda rig: rig.give(inputs.Stop())),
    ],
)
def test_a_failed_store_ends_the_run_in_that_step_and_the_next_run_works(before, failing):
    rig = before(Rig().with_history())
    log, rig.refuse_next_write = rig.log, True
    failing(rig)
    assert (rig.log, rig.waiting, rig.last("agent_end").reason) == (log, [], "error")
    assert "disk full" in rig.last("turn_end").error
    assert rig.prompt().reply("fine").last("agent_end").reason == "done"


def test_a_prompt_that_could_not_be_stored_comes_back():
    rig = Rig()
    rig.refuse_next_write = True
    assert rig.prompt("precious").last("agent_end").unsent == ["precious"]


def test_a_call_denied_on_resume_does_not_run_even_if_it_needs_no_approval():
    rig = Rig().prompt().reply(a="delete", b="edit").give(inputs.Pause())
    rig.give(resume(a=False, b=False))
    assert results(rig) == ["The user denied this call."] * 2


def test_a_prompt_that_was_summarised_away_still_awaits_its_reply_after_a_reload():
    rig = Rig(keep_recent_tokens=1).prompt().give(inputs.Stop()).give(inputs.Notify("A notice."))
    rig.give(inputs.Compact()).reply("A summary.")
    assert rig.log[-1].type == "compaction" and rig.crash().state.outline.awaits_reply
