"""The phases that are read from events are those that the chart went through."""

import random

from rho_fsm import core
from rho_fsm.core import effects, inputs
from rho_fsm.draw._lifecycle import edges
from rho_fsm.draw._phases import PhaseFollower
from tests.core.rig import Rig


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
