import pytest

from rho_fsm.core import ModelInfo, Setup, inputs
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage
from rho_fsm.policy import Policy
from tests.core.rig import Rig


def retries(rig):
    return [(event.attempt, event.delay_ms) for event in rig.events if event.type == "retry"]


def test_waits_double_up_to_the_longest_allowed_and_jitter_shortens_them():
    rig = Rig(max_retry_wait=3).prompt()
    for jitter in (0, 0, 0, 1):
        rig.fail("transient", jitter=jitter).fire()
    assert retries(rig) == [(1, 1000), (2, 2000), (3, 3000), (4, 2250)]
    assert rig.fail("transient").last("agent_end").reason == "error"


def test_the_servers_wait_is_obeyed_unless_it_is_too_long():
    assert retries(Rig().prompt().fail("transient", retry_after=7)) == [(1, 7000)]
    rig = Rig(max_consecutive_errors=3).prompt().fail("transient", retry_after=864000)
    assert (rig.state.phase, "864000 s" in rig.last("error").message) == ("idle", True)


def test_the_fallback_takes_over_once_and_only_for_that_run():
    rig = Rig(max_retries=1, fallback_model="spare").prompt()
    rig.fail("transient").fire().fail("transient").fire()
    assert (retries(rig), rig.waiting[0].model.name) == ([(1, 1000), (1, 0)], "spare")
    assert rig.fail("quota").last("agent_end").reason == "error"
    assert (rig.log[-1].type, rig.log[-1].model) == ("model_change", "main")
    assert rig.prompt().waiting[0].model.name == "main"


def test_a_fatal_failure_does_not_fall_back():
    assert Rig(fallback_model="spare").prompt().fail("fatal").state.phase == "idle"


def test_failed_turns_are_told_to_the_model_until_too_many_come_in_a_row():
    rig = Rig(max_retries=0, max_consecutive_errors=2).prompt().fail("transient")
    assert "last reply failed" in rig.log[-1].text
    assert rig.reply(a="read").finish("a").fail("transient").state.phase == "streaming"
    assert rig.fail("transient").last("agent_end").reason == "error"


def test_a_stop_during_the_wait_ends_the_turn_with_no_entry():
    rig = Rig().prompt().fail("transient").give(inputs.Stop())
    assert (rig.last("turn_end").entry, rig.waiting) == (None, [])


def test_a_failed_attempts_cost_counts_toward_the_cap():
    assert retries(Rig(max_cost=1).prompt().fail("transient", Usage(0, 1))) == []


def test_a_cost_cap_needs_a_price():
    with pytest.raises(ConfigError, match="price of 'm'"):
        Setup(ModelInfo("m", "m"), Policy(max_cost=1))
