"""The Hypothesis strategies. The simplest option always comes first, since shrinking favours it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, get_args

from hypothesis import strategies as st

from rho_fsm.errors import ConfigError
from rho_fsm.events import Event
from rho_fsm.rules.rule import Label
from rho_fsm.runtime import Agent
from rho_fsm.testing._aims import Aim, AimKind
from rho_fsm.testing._brief import Events
from rho_fsm.testing._model import Fault, PlannedReply
from rho_fsm.testing._ordeal import Ordeal, OtherSession
from rho_fsm.testing._process import AtTool, AtWrite
from rho_fsm.testing._reach import Reach, Tally
from rho_fsm.testing._stand_in import stream_of
from rho_fsm.testing._streams import GivenTools, Pick, Stream, StreamTools
from rho_fsm.testing._user import Action, PlannedAnswer

T = TypeVar("T")

_FAULT = st.tuples(st.sampled_from(get_args(Fault)), st.integers(0, 3))
_REQUEST = st.integers(0, 5) | st.integers(0, 20)
_ACTION = st.tuples(
    st.integers(0, 30) | st.integers(0, 150),
    st.sampled_from(get_args(Action)),
    st.sampled_from([None, 0, 0.5]),
)
_ANSWER: st.SearchStrategy[PlannedAnswer] = st.tuples(
    st.sampled_from(["approve"] * 4 + ["deny", "edit", "edit", "ignore", "wrong_role", "too_late"]),
    st.sampled_from(["now", "later"]),
    st.integers(0, 5),
)
_CRASH = st.one_of(
    st.tuples(st.sampled_from(get_args(AtTool)), st.integers(0, 3) | st.integers(0, 12)),
    st.tuples(st.sampled_from(get_args(AtWrite)), st.integers(0, 15) | st.integers(0, 60)),
    st.tuples(st.just("deep_in_tool"), st.integers(0, 3) | st.integers(0, 30)),
)
_SEED = st.integers(0, 3) | st.integers(0, 40)
_AIM = st.tuples(st.sampled_from(get_args(AimKind)[1:]), st.integers(0, 31), _SEED)
_MOSTLY = st.sampled_from([False] + [True] * 7)
_MOST_GUARDED_TOOLS = 8  # That one ordeal goes for in turn.
# Most calls use the first or second value for every argument, so that calls often share values.
_CHOICES = st.one_of(
    st.just((0,)),
    st.tuples(st.integers(0, 1)),
    st.lists(st.integers(0, 2), min_size=2, max_size=4).map(tuple),
    st.lists(st.integers(0, 1) | st.integers(0, 23), min_size=1, max_size=6).map(tuple),
)


def event_streams(
    max_runs: int = 3, *, tools: GivenTools | None = None, agent: Agent[Any] | None = None
) -> st.SearchStrategy[list[Event]]:
    """Legal lists of one session's events, each ending with the agent idle.

    The model calls `tools`, which are functions, tools or names, with arguments that fit them.
    With `agent` in their place, the lists have what its tools, rules, sub-agents and policy lead
    to. None of the user's code is run.
    """
    if agent is not None:
        if tools is not None or not isinstance(agent, Agent):
            raise ConfigError("event_streams takes either tools=[...] or agent=Agent(...)")
        stream = partial(stream_of, agent, max_runs)
        return st.builds(stream, ordeals(), st.lists(st.integers(0, 11), max_size=12)).map(Events)
    known = StreamTools.of(tools)

    @st.composite
    def event_stream(draw: st.DrawFn) -> list[Event]:
        return Events(Stream(picker(draw), known).play(max_runs))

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
    *,
    arguments: Mapping[str, st.SearchStrategy[Any]] | None = None,
    crashes: bool = False,
    sessions: int | None = None,
    labels: Mapping[str, st.SearchStrategy[Label]] | None = None,
    reach: Reach | None = None,
) -> st.SearchStrategy[Ordeal]:
    """Ordeals, which shrink toward one where nothing goes wrong.

    Args:
        arguments: For an argument's name, a strategy for its values. An ordeal uses up to three.
        crashes: Adds crashes, failed writes and reopening. The agent's factory is then called as
            `make_agent(provider, session)`, once for each process.
        sessions: Up to this many sessions share one new ledger. The factory is then called as
            `make_agent(provider, session, ledger=ledger)`.
        labels: For a label's name, a strategy for its values. The factory also gets `labels=`.
        reach: Counts what the ordeals reach. Without it, a test warns of what it never reached.
    """
    supplied = _strategies_by_name("arguments", arguments, "order_id")
    some_labels = st.fixed_dictionaries(_strategies_by_name("labels", labels, "customer"))
    if sessions is not None and (type(sessions) is not int or sessions < 1):
        raise ConfigError(f"sessions= takes a whole number, 1 or more, not {sessions!r}")
    if not isinstance(reach, Reach | None):
        raise ConfigError(f"reach= takes a Reach(), not {type(reach).__name__}")
    report = Tally().add if reach is None else lambda one, ordeal: reach.add(one)
    other: st.SearchStrategy[OtherSession] = st.tuples(
        st.sampled_from(["after", "together"]), some_labels, st.none() | _replies()
    )

    @st.composite
    def ordeal(draw: st.DrawFn) -> Ordeal:
        fewest_others = int(bool(sessions and sessions > 1 and draw(_MOSTLY)))
        return Ordeal(
            replies=draw(_replies()),
            values={
                name: draw(st.lists(each, min_size=1, max_size=3))
                for name, each in supplied.items()
            },
            labels=draw(some_labels),
            others=draw(st.lists(other, min_size=fewest_others, max_size=sessions - 1))
            if sessions
            else None,
            answers=draw(st.lists(_ANSWER, max_size=6)),
            waits=draw(st.lists(st.tuples(_REQUEST, st.integers(0, 11)), max_size=3)),
            crashes=draw(st.lists(_CRASH, max_size=5)) if crashes else None,
            resumes=draw(st.sampled_from([True, True, False])),
            faults=_in_turn(dict(draw(st.lists(st.tuples(_REQUEST, _FAULT), max_size=4)))),
            actions=draw(st.lists(_ACTION, max_size=4)),
            approve=draw(st.sampled_from([True, True, True, False])),
            report=report,
        )

    return ordeal()


@st.composite
def _replies(draw: st.DrawFn) -> list[PlannedReply]:
    """Mostly a call to each guarded tool that its rules allow, then anything, then repeats."""
    # Only a few tools are called at random, so that calls interact even if the agent has many.
    tools = draw(st.lists(st.integers(0, 127), min_size=4, max_size=4))
    batch = st.lists(st.tuples(st.sampled_from(tools), _CHOICES), max_size=4)
    before, seed = draw(st.lists(batch | _AIM, max_size=2)), draw(_SEED)
    allowed: list[Aim] = [
        ("allowed", at, seed) for at in range(_MOST_GUARDED_TOOLS) if draw(_MOSTLY)
    ]
    # A repeat that comes last has the most chances of a crash or a wait before it.
    again: list[Aim] = [("again", at, 0) for at in range(3) if draw(_MOSTLY)]
    return [*before, *allowed, *draw(st.lists(batch | _AIM, max_size=6)), *again]


def _in_turn(by_place: dict[int, T]) -> list[T | None]:
    return [by_place.get(at) for at in range(max(by_place, default=-1) + 1)]


def _strategies_by_name(
    what: str, given: Mapping[str, st.SearchStrategy[T]] | None, example: str
) -> dict[str, st.SearchStrategy[T]]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(isinstance(s, st.SearchStrategy) for s in given.values()):
        return dict(given)
    raise ConfigError(
        f'{what} maps names to strategies, as in {{"{example}": st.sampled_from(["7", "8"])}}'
    )
