from itertools import pairwise

import pytest

from rho_fsm import core
from rho_fsm.core import effects, inputs
from rho_fsm.messages import Usage
from tests.core.rig import Rig, model


def summaries(rig):
    return [effect for effect in rig.effects if isinstance(effect, effects.Summarize)]


@pytest.mark.parametrize("keep", range(0, 260, 20))
def test_a_cut_falls_only_between_whole_groups(keep):
    rig = Rig(keep_recent_tokens=keep).prompt()
    for turn in "abcd":
        ids = [f"{turn}{n}" for n in range(3)]
        rig.reply(**dict.fromkeys(ids, "read"))
        for call_id in ids:
            rig.finish(call_id, "r" * 100)
    rig.fail("overflow").reply("summary")
    roles = [message.role for message in core.build_messages(rig.log, model("main"))]
    assert roles[:2] == ["user", "assistant"]
    assert len(roles) == 1 + rig.last("compaction").kept


def test_the_models_own_count_triggers_compaction_but_not_twice():
    rig = Rig(context_window=10_000, keep_recent_tokens=150).with_history()
    rig.prompt().reply(usage=Usage(9000, 1)).prompt().reply("summary").give(inputs.Stop())
    assert len(summaries(rig)) == 1
    assert rig.crash().prompt().state.phase == "streaming"


def test_compaction_that_gains_nothing_is_not_repeated():
    rig = Rig(prompt_tokens=900, context_window=1000, keep_recent_tokens=1).prompt()
    for call_id in "abcdef":
        if rig.state.phase == "compacting":
            rig.reply("summary")
        rig.reply(**{call_id: "read"}).finish(call_id)
    assert len(summaries(rig)) == 1


def test_a_second_overflow_or_one_with_nothing_to_cut_is_fatal():
    twice = Rig().with_history().prompt().fail("overflow").reply("summary").fail("overflow")
    for rig in (twice, Rig().prompt().fail("overflow")):
        assert "context overflow" in rig.last("turn_end").error
        assert rig.last("agent_end").reason == "error"


def test_an_empty_cut_off_reply_that_fills_the_window_is_an_overflow():
    rig = Rig(context_window=1000).with_history().prompt()
    assert rig.reply(usage=Usage(995), truncated=True).last("compaction_start").reason == "overflow"


def test_a_summary_is_retried_quietly_on_its_own_model():
    rig = Rig(compaction_model="small").with_history().prompt().fail("overflow")
    rig.told()
    rig.fail("transient").fire().reply("summary")
    assert rig.told() == ["compaction", "message_start assistant"]
    assert [effect.model.name for effect in summaries(rig)] == ["small", "small"]


def test_a_summary_request_that_is_too_long_is_halved_a_few_times():
    rig = Rig().with_history(4, size=4000).prompt().fail("overflow")
    log = rig.log
    while rig.state.phase == "compacting":
        rig.fail("overflow")
    sizes = [len(core.build_summary_request(log, e).messages[0].text) for e in summaries(rig)]
    assert len(sizes) == 4
    assert all(later < 0.6 * earlier for earlier, later in pairwise(sizes))


def test_skip_lets_a_run_go_on_after_a_threshold_failure_only():
    skipping = {"on_compaction_failure": "skip"}
    rig = Rig(context_window=500, **skipping).with_history().prompt().reply("")
    assert rig.told()[-2:] == ["compaction_skipped failed", "message_start assistant"]
    rig = Rig(**skipping).with_history().prompt().fail("overflow").fail("fatal")
    assert rig.last("agent_end").reason == "error"


def test_a_summary_that_reaches_the_cost_cap_is_kept_and_ends_the_run():
    rig = Rig(max_cost=1).with_history().prompt().fail("overflow").reply("s", Usage(0, 1))
    assert rig.told()[-3:] == ["compaction", "turn_end", "agent_end cost_cap"]


def test_a_manual_compaction_always_says_how_it_went():
    def compacting():
        return Rig(keep_recent_tokens=1).with_history().give(inputs.Compact("keep names"))

    assert compacting().waiting[0].instructions == "keep names"
    assert compacting().reply("s").told() == ["compaction_start manual", "compaction"]
    assert compacting().fail("fatal").told()[-1] == "compaction_skipped failed"
    assert compacting().give(inputs.Stop()).told()[-1] == "compaction_skipped stopped"
    assert Rig().give(inputs.Compact()).told()[-1] == "compaction_skipped nothing_to_cut"


def test_messages_queued_during_a_manual_compaction_start_a_run_or_come_back():
    def queued():
        rig = Rig(keep_recent_tokens=1).with_history().give(inputs.Compact())
        return rig.give(inputs.FollowUp("next"))

    assert queued().reply("summary").messages[-1] == ("user", "next")
    end = queued().give(inputs.Stop()).last("agent_end")
    assert (end.reason, end.unsent) == ("stopped", ["next"])


def test_at_the_threshold_the_summarizer_sees_all_that_it_replaces():
    rig = Rig(context_window=200_000)
    for number in range(100):
        if rig.prompt(f"<{number}>".ljust(4000)).state.phase == "compacting":
            break
        rig.reply("a" * 4000)
    text = core.build_summary_request(rig.log, rig.waiting[0]).messages[0].text
    replaced = rig.reply("summary").last("compaction").summarized // 2
    assert replaced > 80
    assert all(f"<{number}>" in text for number in range(replaced))


def test_a_summary_that_is_cut_off_twice_is_kept_only_after_an_overflow():
    def cut_off_twice(rig):
        return rig.reply("The goal is", truncated=True).reply("The goal", truncated=True)

    rig = cut_off_twice(Rig(keep_recent_tokens=1).with_history().give(inputs.Compact()))
    assert "cut off" in rig.last("compaction_skipped").reason
    rig = cut_off_twice(Rig(keep_recent_tokens=1).with_history().prompt().fail("overflow"))
    assert "cut off" in rig.last("compaction").entry.summary


def test_compaction_is_not_repeated_when_the_prompt_is_larger_than_it_was_estimated():
    rig = Rig(prompt_tokens=3000, context_window=8000, keep_recent_tokens=1).prompt()
    for call_id in "abcdef":
        if rig.state.phase == "compacting":
            rig.reply("summary")
        rig.reply(usage=Usage(6500), **{call_id: "read"}).finish(call_id)
    assert len(summaries(rig)) == 1
