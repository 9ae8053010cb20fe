"""Finds or rules out traps: states from which no run can be done without a new message."""

from collections.abc import Callable, Generator, Iterator, Sequence

from attrs import evolve

from rho_fsm.rules.proof.call_space import Action, Call, calls_of
from rho_fsm.rules.proof.search import MOST_REPLAYS, START, Path, Search, find, walk
from rho_fsm.rules.proof.sequences import Abstract, Exact, Node
from rho_fsm.rules.proof.subject import UNREAL, Story
from rho_fsm.rules.rule import Rule

_MORE_STEPS = 300  # After the first trap, the search goes on this long for others.
_SMALL_BUDGET = 3


class Traps:
    """`confirm` replays a path. `found` gets a story for each kind of trap."""

    def __init__(self, exact: Exact, confirm: Callable[[Path], Story | None]) -> None:
        self._exact, self._confirm = exact, confirm
        self.found: list[tuple[str, Story]] = []
        self._kinds: list[frozenset[tuple[int, int]]] = []

    def searches(self, usable: Sequence[Action]) -> list[Search]:
        """`usable` are the actions that no rule outside the graph can refuse."""
        exact, budgets = self._exact, list(filter(_is_budget, self._exact.rules))
        looking = [self._look(exact, 0)]
        if budgets:
            # Using up a budget takes as many calls as it has. So find the trap under a small
            # budget, and spend the rest on a call that can be repeated.
            rest = min(int(each.limit or 0) for each in budgets) - _SMALL_BUDGET
            small = [
                evolve(r, limit=(r.limit or 0) - rest) if r in budgets else r for r in exact.rules
            ]
            looking.append(self._look(Exact(small, exact.actions), rest))
        return [*map(self._cut_short, looking), self._rule_out(usable)]

    def _look(self, graph: Exact, rest: int) -> Search:
        traps: list[Node] = []
        tried = 0
        for edge, path, is_new in walk(graph, dead_ends=traps):
            yield
            if not (is_new and (yield from _is_trap(graph, edge.target))):
                continue
            traps.append(edge.target)
            if self._is_known(edge.target):
                continue
            for calls, node in self._padded(path(), rest) if rest else [(path(), edge.target)]:
                tried += 1
                if (not rest or (yield from _is_trap(self._exact, node))) and self._add(
                    calls, node
                ):
                    break
            if tried >= MOST_REPLAYS:
                break
        return self.found[0][1] if self.found else UNREAL

    def _is_known(self, node: Node) -> bool:
        return any(kind <= self._exact.owing(node) for kind in self._kinds)

    def _add(self, path: Path, node: Node) -> bool:
        if self._is_known(node) or not (story := self._confirm(path)):
            return False
        self._kinds.append(owing := frozenset(self._exact.owing(node)))
        names = dict.fromkeys(self._exact.rules[index].name for index, _ in sorted(owing))
        self.found.append(('" and "'.join(names), story))
        return True

    def _padded(self, path: Path, rest: int) -> Iterator[tuple[Path, Node]]:
        """The path with `rest` more of one call, in each way that the rules allow."""
        first = calls_of(self._exact.actions, self._exact.numbers(START))
        fillers = [*((at, call) for at, call in enumerate(path) if call), *((0, c) for c in first)]
        for at, call in fillers:
            fresh = (
                Call(call.action, tuple([k + n if k >= 0 else k for k in call.numbers]))
                for n in range(len(path) + 1, len(path) + 1 + rest)
            )
            for filling in ([call] * rest, fresh):
                if node := self._after(calls := [*path[:at], *filling, *path[at:]]):
                    yield calls, node
                    break

    def _after(self, path: Path) -> Node | None:
        node, exact = START, self._exact
        for call in path:
            if call is None:
                node = exact.after_prompt(node)
            elif edge := exact.follow(node, dict(node.followed), call, call.action.touches):
                node = edge.target
            else:
                return None
        return node

    def _cut_short(self, search: Search) -> Search:
        steps_left = _MORE_STEPS
        while steps_left:
            steps_left -= bool(self.found)
            try:
                yield next(search)
            except StopIteration:
                break
        return self.found[0][1] if self.found else UNREAL

    def _rule_out(self, usable: Sequence[Action]) -> Search:
        """If the rules can always be satisfied for the tracked values, they can be satisfied for
        any number of values, one after another.
        """
        rules, settled = self._exact.rules, set[Node]()
        for edge, _, is_new in walk(Abstract(rules, self._exact.actions)):
            yield
            if is_new and (node := Node(edge.target.followed)) not in settled:
                if (yield from _find_ending(Exact(rules, usable), node)) == "none":
                    return UNREAL
                settled.add(node)
        return "none"


def _is_budget(rule: Rule) -> bool:
    is_large = rule.limit is not None and rule.limit > _SMALL_BUDGET
    return is_large and not rule.same and rule.otherwise == "refuse"


def _is_trap(graph: Exact, node: Node) -> Generator[None, None, bool]:
    if not graph.owing(node):
        return False
    hopeful = Abstract(graph.rules, graph.actions, start=node)
    return (yield from _find_ending(hopeful, node)) == "none"


def _find_ending(graph: Exact, start: Node) -> Search:
    return find(graph, lambda edge: not graph.owing(edge.target), start=start, prompts=False)
