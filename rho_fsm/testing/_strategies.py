"""The Hypothesis strategies. The simplest option always comes first, since shrinking favours it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, get_args

from hypothesis import strategies as st

from rho_fsm.errors import ConfigError
from rho_fsm.events import Event
from rho_fsm.testing._model import Fault
from rho_fsm.testing._ordeal import Ordeal
from rho_fsm.testing._process import AtTool, AtWrite
from rho_fsm.testing._streams import GivenTools, Pick, Stream, StreamTools
from rho_fsm.testing._user import Action, PlannedAnswer

T = TypeVar("T")

_FAULT = st.tuples(st.sampled_from(get_args(Fault)), st.integers(0, 3))
_ACTION = st.tuples(
    st.integers(0, 30), st.sampled_from(get_args(Action)), st.sampled_from([None, 0, 0.5])
)
_ANSWER: st.SearchStrategy[PlannedAnswer] = st.tuples(
    st.sampled_from(["approve", "approve", "approve", "deny", "edit", "edit", "ignore"]),
    st.sampled_from(["now", "later"]),
    st.integers(0, 2),
)
_CRASH = st.one_of(
    st.tuples(st.sampled_from(get_args(AtTool)), st.sampled_from([0, 0, 1, 1, 2, 3, 4, 6])),
    st.tuples(st.sampled_from(get_args(AtWrite)), st.integers(0, 15)),
    st.tuples(st.just("deep_in_tool"), st.integers(0, 3) | st.integers(0, 30)),
)
# Most calls use the first or second value for every argument, so that calls often share values.
_CHOICES = st.one_of(
    st.just((0,)),
    st.tuples(st.integers(0, 1)),
    st.lists(st.integers(0, 2), min_size=2, max_size=4).map(tuple),
    st.lists(st.integers(0, 1) | st.integers(0, 23), min_size=1, max_size=6).map(tuple),
)


def event_streams(
    max_runs: int = 3, *, tools: GivenTools | None = None
) -> st.SearchStrategy[list[Event]]:
    """Legal lists of one session's events, each ending with the agent idle.

    The model calls `tools`, which are functions, tools or names, with arguments that fit them.
    """
    known = StreamTools.of(tools)

    @st.composite
    def event_stream(draw: st.DrawFn) -> list[Event]:
        return Stream(picker(draw), known).play(max_runs)

    return event_stream()


def picker(draw: st.DrawFn) -> Pick:
    """Return a function that makes every choice from one drawn `Random`, which still shrinks.

    If each choice were a separate draw from a strategy, Hypothesis would spend most of its examples
    on near copies of a few, and would often miss a rare order.
    """
    rng = draw(st.randoms(use_true_random=False))

    def pick(options: Sequence[T], /) -> T:
        return options[rng.randint(0, len(options) - 1)]

    return pick


def ordeals(
    *, arguments: Mapping[str, st.SearchStrategy[Any]] | None = None, crashes: bool = False
) -> st.SearchStrategy[Ordeal]:
    """Ordeals, which shrink toward one where nothing goes wrong.

    Args:
        arguments: For an argument's name, a strategy for its values. An ordeal uses up to three.
        crashes: Adds crashes, failed writes and reopening. The agent's factory is then called as
            `make_agent(provider, session)`, once for each process.
    """
    supplied = {} if arguments is None else arguments
    if not isinstance(supplied, Mapping) or not all(
        isinstance(each, st.SearchStrategy) for each in supplied.values()
    ):
        raise ConfigError(
            'arguments maps names to strategies, as in {"order_id": st.sampled_from(["7", "8"])}'
        )

    @st.composite
    def ordeal(draw: st.DrawFn) -> Ordeal:
        # Each ordeal uses only a few tools, so that calls interact even if the agent has many.
        tools = draw(st.lists(st.integers(0, 127), min_size=4, max_size=4))
        call = st.tuples(st.sampled_from(tools), _CHOICES)
        return Ordeal(
            replies=draw(st.lists(st.lists(call, max_size=4), min_size=1, max_size=10)),
            values={
                name: draw(st.lists(each, min_size=1, max_size=3))
                for name, each in supplied.items()
            },
            answers=draw(st.lists(_ANSWER, max_size=6)),
            crashes=draw(st.lists(_CRASH, max_size=5)) if crashes else None,
            resumes=draw(st.sampled_from([True, True, False])),
            faults=draw(st.lists(st.none() | _FAULT, max_size=6)),
            actions=draw(st.lists(_ACTION, max_size=4)),
            approve=draw(st.sampled_from([True, False])),
        )

    return ordeal()
