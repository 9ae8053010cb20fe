import contextlib
import multiprocessing
import os
from types import SimpleNamespace

import msgspec
import pytest
from attrs import evolve, frozen

from rho_fsm import Policy, core, rules
from rho_fsm.core.calls import _call_state
from rho_fsm.errors import ConfigError, RhoError
from rho_fsm.verify import Scenario, verify
from rho_fsm.verify.explorer import _expansion, _key, _moves, _standard
from rho_fsm.verify.explorer._world import Choice, World

SMALL = Scenario(name="small", policy=Policy(max_iterations=2), runs=1, calls=1, tools=("plain",))
WITH_MORE_TO_KEY = [
    _standard._SUMS,
    evolve(_standard._LATE, batches=2),  # This fixes the next call's id, which is in the key.
    evolve(_standard._CHILDREN, batches=1),
    evolve(_standard._NESTED, stops=False),
    evolve(_standard._LEDGER, batches=1, store_failures=0),
]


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
    monkeypatch.setattr(core, "step_by_table", lambda state, input: 1 / 0)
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
        *(pytest.param(each, marks=pytest.mark.slow, id=each.name) for each in WITH_MORE_TO_KEY),
    ],
)
@pytest.mark.timeout(900)
def test_worlds_with_one_key_have_the_same_futures(monkeypatch, scenario):
    """So nothing that the key drops has a say in what happens next."""

    key_of = _key.Keys(scenario).of

    def futures(world):
        if key_of(world) == "over":
            return None
        started = world.with_effects_started()
        own = [posted.input for posted in started.stepper.inbox]
        tries = [(started, move) for move in own or _moves.answers(started)]
        tries += [(world, move) for move in _moves.commands(world) if not world.stepper.inbox]
        tries += [(started, move) for move in _moves.asides(started) if not own]
        found = set()
        for source, move in tries:
            after = source.after(Choice(move), told := [])
            events = tuple(event.type for each in told for event in each.step.events)
            if events or key_of(after) != key_of(source):  # A late answer changes nothing.
                found.add((events, key_of(after)))
        return found

    seen, merged = {}, []

    def checking_key(world: World):
        key = key_of(world)
        merged.append(key in seen)
        assert seen.setdefault(key, future := futures(world)) == future
        return key

    monkeypatch.setattr(_expansion, "Keys", lambda scenario: SimpleNamespace(of=checking_key))
    assert verify(scenarios=[scenario]).ok
    assert sum(merged) > 100


WITH_EVERY_KIND_OF_CALL = [
    _standard._TOOL_USE,
    _standard._WAITING,
    _standard._EDITS,
    _standard._VERDICTS,
    _standard._SUMS,
    _standard._LEDGER_ASKS,
]


class SeenEnoughError(Exception):
    pass


@pytest.mark.slow
def test_the_standard_scenarios_take_every_transition_of_a_calls_life(monkeypatch):
    taken, next_status = set(), _call_state.next_status

    def noting(status, trigger):
        taken.add((status, trigger))
        return next_status(status, trigger)

    def only_the_start(scenario, report):
        if report.states > 600:
            raise SeenEnoughError

    assert all(each in _standard.STANDARD for each in WITH_EVERY_KIND_OF_CALL)
    monkeypatch.setattr(_call_state, "next_status", noting)
    for scenario in WITH_EVERY_KIND_OF_CALL:
        with contextlib.suppress(SeenEnoughError):
            verify(scenarios=[scenario], progress=only_the_start)
    # Up to revision 2, an approved call was not checked again.
    assert {each[:2] for each in core.CALL_LIFE} - taken == {("asking", "approve")}


def refund_never_runs(state, input, step):
    return not any(
        isinstance(effect, core.effects.RunTool) and effect.call.name == "refund"
        for effect in step.effects
    )


def test_the_host_may_resolve_a_call_whose_start_landed_and_never_ran():
    look_first = rules.requires("refund", after="look_up")
    own = evolve(
        SMALL,
        tools=(core.ToolInfo("look_up"), core.ToolInfo("refund")),
        rules=(look_first,),
        runs=2,
        crashes=0,
        stops=False,
        resolutions=1,
    )
    assert verify(scenarios=[own]).ok


def test_a_scenario_takes_any_tools():
    own = evolve(SMALL, tools=(core.ToolInfo("lookup"), core.ToolInfo("refund")))
    (found,) = verify(invariants=[refund_never_runs], scenarios=[own]).violations
    assert found.calls == [("refund", {})]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tools": ("lookup", "refund")}, "no stock tool 'lookup'"),
        ({"tools": "plain"}, "tools must be a tuple"),
        ({"tools": ("plain", "plain")}, "two tools have one name"),
        ({"calls": 0}, "can call no tool"),
        ({"tools": ()}, "can call no tool"),
        ({"failures": ("timeout",)}, "no failure 'timeout'"),
        ({"runs": 0}, "nothing can happen"),
        ({"messages": -1}, "messages must be a whole number"),
        ({"batches": 0}, "batches must be 1 or more"),
        ({"batches": "2"}, "batches must be a whole number"),
        ({"rival": "plain"}, "need a ledger"),
        ({"rival": "other", "ledger": True}, "not one of the tools"),
        ({"ticks": 1}, "time changes nothing"),
        ({"policy": None}, "must be a Policy"),
    ],
)
def test_a_wrong_scenario_is_refused_and_never_passes(changes, cause):
    with pytest.raises(ConfigError, match=cause):
        verify(invariants=[refund_never_runs], scenarios=[evolve(SMALL, **changes)])


def test_a_field_counts_in_the_key_whatever_its_name_or_type():
    @frozen
    class Added:
        items: frozenset
        effect: int

    shape = _key.Keys(SMALL).shape
    values = [Added(frozenset("a"), 1), Added(frozenset("b"), 1), Added(frozenset("a"), 2)]
    assert len({msgspec.json.encode(shape(value)) for value in values}) == 3


def test_the_table_and_the_engine_agree_on_every_transition():
    def agree(state, input, step):
        return core.step(state, input) == step

    policy = Policy(max_iterations=2, max_retries=1, context_window=400)
    quiet = evolve(SMALL, crashes=0, store_failures=0)
    scenarios = [
        evolve(quiet, policy=policy, failures=("transient", "overflow")),
        evolve(quiet, runs=2, tools=("approval",), manual_compaction=True),
        evolve(quiet, store_failures=1),
    ]
    report = verify(invariants=[agree], scenarios=scenarios)
    assert report.ok, report.violations[0]
    assert report.transitions_taken == report.transitions_declared


@pytest.mark.slow
def test_several_processes_give_the_same_report_as_one():
    claim = rules.at_most(1, "plain")
    scenarios = [SMALL, evolve(SMALL, messages=1), evolve(SMALL, claims=(claim,)), SMALL]
    alone, together = (verify(scenarios=scenarios, processes=count) for count in (1, 3))
    assert alone == together and [each.invariant for each in alone.violations] == ["rules-hold"]


def ends_its_process(state, input, step):
    os._exit(3)


def test_a_process_that_dies_ends_the_search_with_an_error():
    with pytest.raises(RhoError, match="process"):
        verify(invariants=[ends_its_process], scenarios=[SMALL], processes=2)
    assert not multiprocessing.active_children()


def test_an_invariant_that_other_processes_cannot_import_is_refused(monkeypatch):
    def local(state, input, step):
        return True

    with pytest.raises(ConfigError, match=r"can import.*local"):
        verify(invariants=[local], scenarios=[SMALL], processes=2)
    local.__qualname__ = "added_later"  # As a function in a notebook is.
    monkeypatch.setitem(globals(), "added_later", local)
    with pytest.raises(ConfigError, match=r"can import.*added_later"):
        verify(invariants=[local], scenarios=[SMALL], processes=2)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None])
def test_a_wrong_number_of_processes_is_refused(count):
    with pytest.raises(ConfigError, match="processes="):
        verify(scenarios=[SMALL], processes=count)


def test_rules_with_lambdas_can_be_explored_by_several_processes():
    scenario = evolve(SMALL, tools=("plain",), rules=(rules.only_if("plain", lambda: True),))
    alone, together = (verify(scenarios=[scenario], processes=count) for count in (1, 2))
    assert together.ok and together.states == alone.states
