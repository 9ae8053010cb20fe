import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from attrs import evolve
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rho_fsm import core
from rho_fsm.core import Lifecycle, State, codec, effects, inputs
from rho_fsm.core.log._outline import Untold
from rho_fsm.core.log._request import Conversation
from rho_fsm.formats.records import Resolved
from rho_fsm.testing._strategies import picker
from rho_fsm.testing._streams import StreamTools, World
from rho_fsm.verify.monitor._monitor import Monitor
from tests.core.rig import Rig, model

PHASE_TABLE = {
    "idle": {"turn_start", "compacting"},
    "turn_start": {"streaming", "compacting", "tools_running", "turn_end"},
    "streaming": {"tools_running", "turn_end", "retrying", "compacting"},
    "compacting": {"streaming", "turn_end", "idle"},
    "retrying": {"streaming", "turn_end"},
    "tools_running": {"turn_end"},
    "turn_end": {"turn_start", "ended"},
    "ended": {"idle"},
}


def through_json(value, kind):
    return codec.load(json.loads(json.dumps(codec.dump(value))), kind)


def test_a_state_that_holds_a_record_survives_json():
    state = Rig().state
    untold = Untold("refund", Resolved("c1", "took_effect", tell=True))
    state = evolve(state, outline=evolve(state.outline, untold=(untold,)))
    assert through_json(state, State) == state


def test_the_chart_is_the_phase_table_and_every_transition_has_a_guard():
    assert {s.id: {t.target.id for t in s.transitions} for s in Lifecycle.states} == PHASE_TABLE
    assert all(len(list(t.cond)) == 1 for s in Lifecycle.states for t in s.transitions)


def test_the_core_loads_no_transport():
    code = "import rho_fsm.core, sys; sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_threads_do_not_disturb_one_another():
    def run(text):
        rig = Rig().prompt(text)
        for call_id in "abcde":
            rig.reply(**{call_id: "read"}).finish(call_id, text)
        return rig.reply().events

    texts = [str(number) for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, texts)) == list(map(run, texts))


def test_a_long_reply_adds_up():
    rig = Rig().prompt()
    for number in range(3000):
        rig.stream(f"{number} ", "text" if number % 3 else "thinking")
    reply = rig.give(inputs.Stop()).log[-1].message
    assert reply.thinking == "".join(f"{number} " for number in range(0, 3000, 3))


@pytest.mark.parametrize(("streamed", "final"), [("Hel", "Hello"), ("Hello", "Hell")])
def test_a_reply_that_is_longer_or_shorter_than_its_deltas_loses_nothing(streamed, final):
    assert Rig().prompt().stream(streamed).reply(final).messages[-1] == ("assistant", "Hello")


def test_a_reply_that_contradicts_its_deltas_is_retried():
    assert Rig().prompt().stream("Hello").reply("Goodbye").state.phase == "retrying"


@st.composite
def from_the_world(draw, method, *arguments):
    return method(World(picker(draw), StreamTools.of(None)), *arguments)


class AnyOrder(RuleBasedStateMachine):
    """Commands, answers, failures and stale answers in any order, under the monitor."""

    @initialize(setup=from_the_world(World.setup))
    def begin(self, setup):
        self.state, self.monitor = State(setup), Monitor.of(setup)
        self.conversation = Conversation()
        self.effects = []
        self.give(inputs.Prompt("first"))

    def give(self, input, store_fails=False):
        step = core.step(self.state, input)
        if store_fails and step.entries:
            step = core.step(self.state, input := inputs.StoreFailed(input))
        assert core.step(self.state, through_json(input, inputs.Input)) == step
        assert [through_json(effect, effects.Effect) for effect in step.effects] == [*step.effects]
        self.monitor.see(input, step)
        self.state = step.state
        self.effects += step.effects
        self.conversation.entries += step.entries

    @rule(
        command=from_the_world(World.command)
        | st.sampled_from([inputs.Prompt("more"), inputs.Resume(), inputs.Compact()]),
        luck=st.integers(0, 9),
    )
    def command(self, command, luck):
        self.give(command, store_fails=luck == 9)

    @precondition(lambda self: self.monitor.outstanding)
    @rule(data=st.data(), luck=st.integers(0, 9), count=st.integers(1, 4))
    def answer(self, data, luck, count):
        for _ in range(count):
            if self.monitor.outstanding:
                effect = data.draw(st.sampled_from(self.monitor.outstanding))
                for input in data.draw(from_the_world(World.answers_to, effect)):
                    self.give(input, store_fails=luck == 9)

    @precondition(lambda self: self.monitor.asking)
    @rule(decision=st.sampled_from([inputs.Approve, inputs.Deny]))
    def decide(self, decision):
        self.give(decision(self.monitor.asking[-1]))

    @rule(data=st.data())
    def answer_too_late(self, data):
        if stale := [each for each in self.effects if each.id not in core.awaited(self.state)]:
            effect = data.draw(st.sampled_from(stale))
            for input in data.draw(from_the_world(World.answers_to, effect)):
                assert core.step(self.state, input) == core.Step(self.state)

    @precondition(lambda self: self.state.phase == "tools_running")
    @rule()
    def crash(self):
        self.state = State(self.state.setup, core.outline_of(self.monitor.log))
        self.monitor, self.effects = self.monitor.after_crash(), []

    @invariant()
    def the_state_survives_json(self):
        assert through_json(self.state, State) == self.state

    @invariant()
    def the_outline_is_what_a_reload_would_give(self):
        reloaded = core.outline_of(self.monitor.log)
        assert evolve(self.state.outline, next_id=0) == evolve(reloaded, next_id=0)

    @invariant()
    def building_a_request_in_steps_is_building_it_at_once(self):
        whole = core.build_messages(self.monitor.log, model("m"))
        assert self.conversation.messages(model("m")) == whole


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(
    max_examples=60, stateful_step_count=25, derandomize=True, deadline=None
)
