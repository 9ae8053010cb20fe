"""Searches of the graphs of calls, as generators, so that several can take turns."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Literal, TypeAlias

from rho_fsm.rules.proof.call_space import Call
from rho_fsm.rules.proof.sequences import Edge, Exact, Node
from rho_fsm.rules.proof.subject import TOO_LARGE, UNREAL, Story, Unsure

Path: TypeAlias = list[Call | None]  # None is a new message from the user.
Answer: TypeAlias = Story | Literal["none"] | Unsure  # "none" shows that there is no example.
Search: TypeAlias = Generator[None, None, Answer]  # It yields at each step.
_Trail: TypeAlias = "tuple[_Trail, Call | None] | None"

START = Node()
MOST_REPLAYS = 40  # A search gives up after so many examples that do not really run.


def walk(
    graph: Exact, start: Node = START, prompts: bool = True, dead_ends: Sequence[Node] = ()
) -> Iterator[tuple[Edge, Callable[[], Path], bool]]:
    """Yield, breadth-first, each edge, a function for its path, and whether its target is new."""
    seen: set[Hashable] = {graph.identity(start)}
    frontier: deque[tuple[Node, _Trail]] = deque([(start, None)])
    yield Edge(None, start), list, True
    while frontier:
        node, trail = frontier.popleft()
        for edge in () if node in dead_ends else graph.edges(node, prompts):
            is_new = edge.target != node and (identity := graph.identity(edge.target)) not in seen
            if is_new:
                seen.add(identity)
                frontier.append((edge.target, (trail, edge.call)))
            yield edge, lambda t=(trail, edge.call): _path_of(t), is_new  # type: ignore[misc]


def find(
    graph: Exact,
    goal: Callable[[Edge], bool],
    confirm: Callable[[Path], Story | None] | None = None,
    start: Node = START,
    prompts: bool = True,
) -> Search:
    """Without `confirm`, the search can only show that there is no example."""
    tried = 0
    for edge, path, _ in walk(graph, start, prompts):
        if goal(edge):
            if confirm and (story := confirm(path())):
                return story
            tried += 1
            if not confirm or tried == MOST_REPLAYS:
                break
        yield
    return UNREAL if tried else "none"


def decide(searches: Sequence[Search], limit: int) -> tuple[Answer, int]:
    """The first sure answer, and the number of steps that were taken."""
    going, steps = deque(searches), 0
    while going and steps < limit:
        steps += 1
        try:
            next(going[0])
            going.rotate()
        except StopIteration as ended:
            going.popleft()
            if not isinstance(ended.value, Unsure):
                return ended.value, steps
    return TOO_LARGE if going else UNREAL, steps


def _path_of(trail: _Trail) -> Path:
    path: Path = []
    while trail:
        trail, call = trail
        path.append(call)
    return path[::-1]
