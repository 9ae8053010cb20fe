"""Long random walks with every feature at once, far beyond what a full search could cover."""

import random
from datetime import timedelta

import pytest

from rho_fsm import Policy, rules
from rho_fsm.base.replace import replace
from rho_fsm.core import ToolInfo, inputs
from rho_fsm.verify import Crash, ExploredTool, Monitor, Scenario
from rho_fsm.verify.explorer import _moves
from rho_fsm.verify.explorer._world import Choice, World

HOUR = timedelta(hours=1)
ORDERS = ({"order": 1}, {"order": "2"})
LATEST = rules.latest("look_up", same="order", updated_by="refund", since="edit", within=HOUR)
HISTORY = rules.history("refund", same="order", within=2 * HOUR)
RULES = [
    rules.at_most(1, "refund", same="order"),
    rules.at_most(2, "refund", of="order", within=HOUR, otherwise=rules.ask("lead", expires=HOUR)),
    rules.at_most(lambda order: 2, "refund", of=lambda order: order, scope="prompt"),
    rules.at_most(1, "refund", scope="shared", otherwise=rules.ask("finance")),
    rules.at_most(2, "refund", scope="shared", within=HOUR),
    rules.only_if("refund", lambda known=LATEST: known.paid, otherwise="ask"),
    rules.only_if("edit", lambda said=rules.SAID: said),
    rules.only_if("refund", lambda past=HISTORY: not past),
    rules.requires("refund", after="look_up", since="edit", same="order", within=HOUR),
    rules.requires("edit", after="look_up", unless=lambda force=False: force),
    rules.never("refund", after_reading="look_up", otherwise=rules.ask("user")),
    rules.never("edit", after="refund", within=HOUR),
    rules.never("helper", after="refund"),
    rules.at_most(3, "*"),
    rules.must("look_up", after="edit"),
]


def random_scenario(rng):
    def tool(name, arguments, *options, **more):
        info = ToolInfo(name, **{each: rng.random() < 0.25 for each in options})
        return ExploredTool(info, arguments, dated=rng.random() < 0.1, **more)

    usual = "needs_approval", "idempotent", "exclusive"
    own = [
        tool("look_up", (*ORDERS, {}), "read_only", "external", result='{"order": 1}'),
        tool("refund", ORDERS, "external", *usual),
        tool("edit", ({}, ORDERS[0]), *usual, removed=rng.random() < 0.1),
    ]
    child = tuple(rng.choices(own, k=rng.randint(1, 2)))
    own.append(tool("helper", ({},), "nested", *usual, child=child))
    chosen = tuple(rng.sample(RULES, rng.randint(1, 3)))
    shares = any(rule.scope == "shared" for rule in chosen)
    return Scenario(
        name="everything",
        policy=Policy(max_iterations=3, max_tool_concurrency=rng.randint(1, 3)),
        tools=tuple(own),
        rules=chosen,
        calls=2,
        runs=6,
        crashes=2,
        messages=1,
        ledger=shares or rng.random() < 0.2,
        rival="refund" if shares else None,
        lost_answers=1,
        ticks=2,
        resolutions=2,
        automatic_pause=rng.random() < 0.5,
        stop_after_turn=True,
        tool_failures=True,
        condition_failures=True,
        late_results=True,
        edits=True,
    )


def next_choice(world, rng):
    if world.stepper.inbox:
        return Choice(world.stepper.inbox[0].input, after_effects=False)
    started = world.with_effects_started()
    answers = [each.input for each in started.stepper.inbox] or list(_moves.answers(started))
    assert answers or not world.monitor.busy, "nothing can answer a busy agent"
    others = [Choice(move, after_effects=False) for move in _moves.commands(world)]
    if not started.stepper.inbox:
        others += map(Choice, [*_moves.asides(started), *_moves.commands(started)])
    if others and (not answers or rng.random() < 0.12):
        return rng.choice(others)
    if not answers:
        return None
    write = "stored"
    if world.left.store_failures and rng.random() < 0.02:
        write = rng.choice(["refused", "answer lost"])
    return Choice(rng.choice(answers), write=write)


def walk(seed):
    rng = random.Random(seed)
    world, moves = World.of(random_scenario(rng)), []
    try:
        while len(moves) < 150 and (choice := next_choice(world, rng)):
            moves.append(choice)
            world = world.after_choosing(choice, [])
            if isinstance(choice.move, Crash) and rng.random() < 0.5:  # As `monitored` would begin.
                world = replace(world, monitor=Monitor.of(world.state.setup, world.monitor.log))
    except Exception as error:
        error.add_note("\n".join(map(repr, [f"seed {seed}", *moves])))
        raise
    return {type(choice.move) for choice in moves}


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 500), marks=pytest.mark.slow)], ids=["some", "many"]
)
def test_no_walk_breaks_an_invariant(seeds):
    made = set().union(*map(walk, seeds))
    assert made >= {inputs.Evaluated, inputs.Reserved, inputs.ChildEnded, inputs.Resolve, Crash}
