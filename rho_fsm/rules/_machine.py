"""A user's own python-statemachine chart as a rule."""

import difflib
import inspect
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rho_fsm.errors import ConfigError
from rho_fsm.rules._options import Otherwise, Same, as_machine, with_options
from rho_fsm.rules.rule import Rule, Scope

if TYPE_CHECKING:
    from statemachine import StateChart

_GENERAL_CALLBACKS = (
    "before_transition",
    "on_transition",
    "after_transition",
    "on_enter_state",
    "on_exit_state",
    "on_invoke_state",
    "prepare_event",
)


def machine(
    chart: "type[StateChart[Any]]",
    may_end_in: Iterable[str] | None = None,
    hide: bool = False,
    *,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """A flat chart whose events are named after tools. Such a tool may run only in a state that
    has its transition.

    Args:
        may_end_in: The ids of the states in which a run may be done. By default, all.
        hide: Do not offer the model a tool that cannot run in the turn's state.
    """
    from statemachine import StateChart  # Whoever has a chart has loaded it already.

    if not (isinstance(chart, type) and issubclass(chart, StateChart) and list(chart.states)):
        raise ConfigError(f"machine takes a StateChart class with states, not {chart!r}")
    if problem := next(_problems(chart), None):
        raise ConfigError(
            f"the chart {chart.__name__} cannot be a rule, because {problem}. A rule's chart is "
            "flat, with no guards or actions, so that it can be stored, proved and replayed"
        )
    if hide and same is not None:
        raise ConfigError("hide=True cannot be used with same=, since each value has its own state")
    if hide and otherwise != "refuse":
        raise ConfigError("hide=True cannot be used with otherwise='ask': nobody would be asked")
    states = [state.id for state in sorted(chart.states, key=lambda state: not state.initial)]
    targets: dict[tuple[int, str], int] = {}
    for state in chart.states:
        for transition in state.transitions:
            target = states.index((transition.target or state).id)
            for event in transition.events:
                if targets.setdefault((states.index(state.id), event.id), target) != target:
                    raise ConfigError(
                        f"in the chart {chart.__name__}, {event.id!r} leads from {state.id!r} to "
                        "two states: a rule needs one"
                    )
    fields = as_machine(
        states,
        [tool for _, tool in targets],
        lambda state, tool: targets.get((state, tool)),
        None if may_end_in is None else _state_indexes(may_end_in, states, chart.__name__),
    )
    rule = Rule(name=f"follow {chart.__name__}", hide=bool(hide), **fields)
    return with_options(rule, same, scope, otherwise, name)


def _problems(chart: "type[StateChart[Any]]") -> Iterator[str]:
    for name in _GENERAL_CALLBACKS:
        if hasattr(chart, name):
            yield f"it has the action {name}"
    for state in chart.states:
        if state.states or state.parallel or state.history:
            yield f"the state {state.id!r} has states inside it"
        if any(_has_callbacks(chart, specs) for specs in (state.enter, state.exit, state.invoke)):
            yield f"the state {state.id!r} has an action"
        for transition in state.transitions:
            where = f"a transition from {state.id!r}"
            if not list(transition.events):
                yield f"{where} has no event, so no tool could take it"
            if any(getattr(event, "delay", 0) for event in transition.events):
                yield f"{where} is delayed"
            if any(
                _has_callbacks(chart, each) for each in (transition.cond, transition.validators)
            ):
                yield f"{where} has a guard"
            actions = (transition.before, transition.on, transition.after)
            if any(_has_callbacks(chart, each) for each in actions):
                yield f"{where} has an action"


def _has_callbacks(chart: type, specs: Any) -> bool:
    """Whether the chart really defines one of these callbacks.

    python-statemachine lists a callback for every conventional name, even if it is not defined.
    """
    return any(
        not spec.is_convention or inspect.isfunction(getattr(chart, spec.func, None))
        for spec in specs
    )


def _state_indexes(given: Iterable[Any], states: list[str], chart: str) -> list[int]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    ids = [str(getattr(each, "id", each)) for each in (given if is_list else [given])]
    if not ids:
        raise ConfigError("may_end_in is empty, so no run could ever be done")
    for wrong in (each for each in ids if each not in states):
        (nearest,) = difflib.get_close_matches(wrong, states, n=1, cutoff=0)
        raise ConfigError(f"the chart {chart} has no state {wrong!r}: the nearest is {nearest!r}")
    return [states.index(each) for each in ids]
