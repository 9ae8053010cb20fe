"""The phases that are read from events are those that the chart went through."""

import random
from collections import defaultdict

from rho_fsm import core
from rho_fsm.core import effects, inputs
from rho_fsm.core._draft import Draft
from rho_fsm.draw._lifecycle import edges
from rho_fsm.draw._phases import PhaseFollower
from tests.core.rig import Rig
from tests.verify.traces import SCENARIOS, record


class Witness(Rig):
    """Asks the chart itself which phases each input enters."""

    def __init__(self, **policy):
        super().__init__(**policy)
        self.entered = []

    def give(self, input):
        self.entered += core.phases_entered(self.state, input)
        return super().give(input)


def act(rig, chance, number):
    """Do one of the things that can happen next."""
    text, calls = "x" * 500, {f"a{number}": "read", f"b{number}": "delete"}
    commands = [inputs.Stop(), inputs.Pause(), inputs.Steer(text), inputs.Notify("news")]
    match rig.waiting[-1:]:
        case _ if rig.state.phase == "idle":
            options = [inputs.Prompt(text), inputs.Prompt(text), inputs.Compact(), inputs.Resume()]
            return rig.give(chance.choice(options))
        case waiting if not waiting or chance.random() < 0.2:
            return rig.give(chance.choice(commands))
        case [effects.CallModel() | effects.Summarize()]:
            kind = chance.choice(["transient", "overflow", "fatal", "text", "text", "calls"])
            if kind in ("text", "calls"):
                return rig.reply(text, **(calls if kind == "calls" else {}))
            return rig.fail(kind)
        case [effects.RunTool(call=call)]:
            return rig.finish(call.id)
    return rig.fire()


def test_the_transitions_read_from_events_are_those_that_the_chart_took():
    seen = set()
    for seed in range(6):
        rig, chance = Witness(context_window=900), random.Random(seed)
        if seed == 0:
            rig = Witness(max_cost=0.0)  # The cap halts a turn at its start.
        follower = PhaseFollower()
        for number in range(60 if seed else 3):
            act(rig, chance, number)
        moves = [move for event in rig.events for move in follower.see(event)[1]]
        # The last phase entered may not have emitted an event yet.
        assert [target for _, target in moves] in (rig.entered, rig.entered[:-1])
        seen.update(moves)
    assert seen == {(source, target) for source, target, _ in edges()}


def test_each_phase_declares_exactly_the_events_that_real_steps_emit_in_it(monkeypatch):
    emitted, follower = defaultdict(set), PhaseFollower()

    class Witnessed(list):
        def __init__(self, draft):
            self.draft = draft

        def append(self, event):
            emitted[self.draft.phase].add(follower.kind_of(event))
            super().append(event)

        def __iadd__(self, events):
            for event in events:
                self.append(event)
            return self

    def witnessed_open(draft, state, now, open=Draft.open):
        open(draft, state, now)
        draft.events = Witnessed(draft)

    def see_progress(agent, event):
        if event.type.endswith("_update"):  # Progress passes the chart by, and keeps the phase.
            emitted[agent.phase].add((type(event), None))

    monkeypatch.setattr(Draft, "open", witnessed_open)
    for scenario in SCENARIOS.values():
        record(scenario, see_progress)
    for seed in range(6):
        rig, chance = Rig(context_window=900), random.Random(seed)
        for number in range(60):
            act(rig, chance, number)
    anywhere = set(core.EMITTED_ANYWHERE)
    assert anywhere <= set().union(*emitted.values())
    found = {phase: kinds - anywhere for phase, kinds in emitted.items()}
    assert found == {phase: set(kinds) for phase, kinds in core.EMITTED_IN.items()}
