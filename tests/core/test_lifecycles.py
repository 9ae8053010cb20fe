"""Each shape that a run can have, with its exact events."""

from rho_fsm.core import inputs
from rho_fsm.messages import Usage
from tests.core.rig import Rig, lines, resume

OPENING = """
    agent_start
      turn_start
        message_start user
        message_end user"""


def test_a_plain_answer():
    rig = Rig().prompt().stream("hm", "thinking").stream("Hel").stream("lo").reply("Hello")
    assert rig.told() == lines(f"""{OPENING}
        message_start assistant
          message_update
          message_update
          message_update
        message_end assistant
      turn_end
    agent_end done""")


def test_tools_end_in_completion_order_and_results_come_in_call_order():
    rig = Rig().prompt().reply(a="read", b="read").finish("b", "B").finish("a", "A").reply()
    assert rig.told() == lines(f"""{OPENING}
        message_start assistant
        message_end assistant
        tool_execution_start a
        tool_execution_start b
        tool_execution_end b
        tool_execution_end a
        message_start toolResult
        message_end toolResult
        message_start toolResult
        message_end toolResult
      turn_end
      turn_start
        message_start assistant
        message_end assistant
      turn_end
    agent_end done""")
    assert rig.messages[2:4] == [("toolResult", "A"), ("toolResult", "B")]


def test_steering_is_injected_at_the_next_turn():
    rig = Rig().prompt().give(inputs.Steer("left")).reply().reply()
    assert rig.told() == lines(f"""{OPENING}
        message_start assistant
        queue
        message_end assistant
      turn_end
      turn_start
        queue
        message_start user
        message_end user
        message_start assistant
        message_end assistant
      turn_end
    agent_end done""")


def test_a_retry_discards_the_message_and_starts_it_again():
    rig = Rig().prompt().stream("Hel").fail("transient").fire().stream("Hello").reply("Hello")
    assert rig.told() == lines(f"""{OPENING}
        message_start assistant
          message_update
        retry
        message_start assistant
          message_update
        message_end assistant
      turn_end
    agent_end done""")
    assert rig.messages == [("user", "hi"), ("assistant", "Hello")]


def test_a_context_over_the_threshold_is_compacted_before_the_model_call():
    rig = Rig(context_window=500).with_history().prompt().reply("summary").reply()
    assert rig.told() == lines(f"""{OPENING}
        compaction_start threshold
        compaction
        message_start assistant
        message_end assistant
      turn_end
    agent_end done""")


def test_an_overflow_is_compacted_and_retried():
    rig = Rig().with_history().prompt().fail("overflow").reply("summary").stream("x").reply("x")
    assert rig.told() == lines(f"""{OPENING}
        message_start assistant
        compaction_start overflow
        compaction
        message_start assistant
          message_update
        message_end assistant
      turn_end
    agent_end done""")


def test_a_failed_summary_ends_the_run_with_a_notice():
    rig = Rig(context_window=500).with_history().prompt().fail("fatal")
    assert rig.last("turn_end").error == "compaction failed: fatal"
    assert rig.told() == lines(f"""{OPENING}
        compaction_start threshold
        message_start notice
        message_end notice
      turn_end
    agent_end error""")


def test_a_fatal_failure_still_ends_its_message_and_turn():
    rig = Rig().prompt().stream("par").fail("fatal")
    reply = rig.last("turn_end").entry.message
    assert (reply.text, reply.stop_reason, reply.error) == ("par", "error", "fatal")
    assert rig.told() == lines(f"""{OPENING}
        message_start assistant
          message_update
        error
        message_end assistant
      turn_end
    agent_end error""")


def test_a_stop_still_ends_its_message_and_turn():
    rig = Rig().prompt().stream("par").give(inputs.Stop())
    reply = rig.last("turn_end").entry.message
    assert (reply.text, reply.stop_reason) == ("par", "aborted")
    assert rig.told()[-3:] == ["message_end assistant", "turn_end", "agent_end stopped"]


def test_a_fallback_is_a_retry_and_then_a_model_change():
    rig = Rig(fallback_model="spare").prompt().fail("quota").fire().reply()
    assert rig.told() == lines(f"""{OPENING}
        message_start assistant
        retry
        model_change
        message_start assistant
        message_end assistant
      turn_end
    agent_end done""")


def test_each_cap_ends_the_run_after_a_whole_turn():
    turns = Rig(max_iterations=1).prompt().reply(a="read").finish("a")
    cost = Rig(max_cost=2).prompt().reply(usage=Usage(0, 2), a="read").finish("a")
    ending = ["message_end toolResult", "turn_end"]
    assert turns.told()[-3:] == [*ending, "agent_end max_iterations"]
    assert cost.told()[-3:] == [*ending, "agent_end cost_cap"]


def test_a_pause_and_its_recovery_turn():
    rig = Rig().prompt().reply(a="read", b="delete").give(inputs.Pause()).finish("a")
    assert rig.told()[6:] == lines("""
        tool_execution_start a
        tool_approval_request b
        tool_execution_end a
      turn_end
    agent_end paused""")
    rig.crash().give(resume(b=True)).finish("b")
    assert rig.told() == lines("""
    agent_start
      turn_start
        message_start assistant
        message_end assistant
        tool_execution_start a
        tool_execution_end a
        tool_execution_start b
        tool_execution_end b
        message_start toolResult
        message_end toolResult
        message_start toolResult
        message_end toolResult
      turn_end
      turn_start
        message_start assistant""")
