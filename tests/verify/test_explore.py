import pytest
from attrs import evolve

from rho_fsm import Policy, core
from rho_fsm.verify import Scenario, _explore, _key, verify
from rho_fsm.verify._world import World

SMALL = Scenario(name="small", policy=Policy(max_iterations=2), runs=1, calls=1, tools=("plain",))


def test_a_users_invariant_is_held_under_its_own_name():
    def no_second_turn(state, input, step):
        return step.state.run.turns < 2

    (found,) = verify(invariants=[no_second_turn], scenarios=[SMALL]).violations
    assert (found.invariant, len(found.moves)) == ("no_second_turn", 4)


def test_a_users_policy_is_explored_within_the_bounds():
    waits = set()

    def note_waits(state, input, step):
        waits.update(event.delay_ms for event in step.events if event.type == "retry")

    failing = evolve(SMALL, policy=Policy(max_iterations=2, max_retries=2), failures=("transient",))
    report = verify(Policy(retry_base=5), invariants=[note_waits], scenarios=[failing])
    assert (report.ok, waits, report.bounds[0].policy.max_iterations) == (True, {5000, 10000}, 2)


def test_a_core_that_raises_is_a_violation(monkeypatch):
    monkeypatch.setattr(core, "step", lambda state, input: 1 / 0)
    (found,) = verify(scenarios=[SMALL]).violations
    assert "ZeroDivisionError" in found.expected


@pytest.mark.parametrize(
    "scenario",
    [
        evolve(SMALL, runs=2, tools=("idempotent_approval",), policy=Policy(max_iterations=1)),
        pytest.param(
            evolve(SMALL, runs=2, failures=("overflow",), manual_compaction=True, messages=1),
            marks=pytest.mark.slow,
        ),
        pytest.param(evolve(SMALL, runs=2, calls=2, messages=1), marks=pytest.mark.slow),
    ],
)
def test_worlds_with_one_key_have_the_same_futures(monkeypatch, scenario):
    """So nothing that the key drops has a say in what happens next."""

    def futures(world):
        moves = [*world.answers(), *world.commands()]
        steps = [(move, world.step(move)) for move in moves]
        return {
            (tuple(event.type for event in step.events), _key.key_of(world.after(move, step)))
            for move, step in steps
        }

    seen, merged = {}, []

    def checking_key(world: World):
        key = _key.key_of(world)
        merged.append(key in seen)
        assert seen.setdefault(key, future := futures(world)) == future
        return key

    monkeypatch.setattr(_explore, "key_of", checking_key)
    assert verify(scenarios=[scenario]).ok
    assert sum(merged) > 100
