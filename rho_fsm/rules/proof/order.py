"""Proves claims and finds dead tools and traps, for any number of calls and values.

A dead tool can never run, and a trap is a state from which no run can be done.

Each question gets two searches, which take turns. One looks for a shortest real example in the
exact graph. The other goes through the whole abstract graph: if that has no example, no real one
exists. If neither ends within the limit, the question is left undecided.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Literal, TypeAlias

from rho_fsm.core import Setup, ToolInfo
from rho_fsm.model import ToolSpec
from rho_fsm.rules import Rule
from rho_fsm.rules.proof.call_space import Known, actions_of, arguments_of
from rho_fsm.verify._report import Counterexample, Report
from rho_fsm.rules.proof.sequences import Abstract, Edge, Exact, Node

Path: TypeAlias = list[Edge]
# A search yields at each step. It returns an example, "none" if it has shown that there is no
# example, or "unsure".
Answer: TypeAlias = Path | Literal["none", "unsure"]
Search: TypeAlias = Generator[None, None, Answer]
Goal: TypeAlias = Callable[[Edge], bool]

_START = Node()
_MORE_TRAPS_STEPS = 5_000  # After the first trap, the search goes on this long for others.


def prove(
    setup: Setup, specs: Sequence[ToolSpec], claims: Sequence[Rule], report: Report, limit: int
) -> None:
    """Fill in the report. `limit` is the most steps that one question may take."""
    tools = [Known(info, spec) for spec in specs if (info := setup.toolset.find(spec.name))]
    result = setup.output_tool
    governs_result = any(result in rule.tools for rule in setup.rules)
    if result and governs_result:
        tools.append(Known(ToolInfo(result), ToolSpec(result, "", _compared_of(result, setup))))
    prover = _Prover(setup.rules, tools, report, limit)
    for claim in claims:
        prover.judge_claim(claim)
    prover.find_dead_tools()
    if result and governs_result and not setup.takes_prose:
        prover = _Prover((*setup.rules, _ends_with(result)), tools, report, limit)
    prover.find_traps()


class _Prover:
    def __init__(
        self, rules: Sequence[Rule], tools: list[Known], report: Report, limit: int
    ) -> None:
        self.rules, self.tools, self.report, self.limit = rules, tools, report, limit

    def judge_claim(self, claim: Rule) -> None:
        # To break a claim about its end, a run must be done, so it must also satisfy the rules that
        # require a call from the start.
        owed = [r for r in self.rules if _can_owe(claim) and not r.same and not r.may_end(0)]
        rules, tools = self._relevant_to(self._tools_of([claim, *owed]))

        def search(kind: type[Exact], enforced: Sequence[Rule]) -> Search:
            graph = kind([*enforced, claim], actions_of([*enforced, claim], tools, claim), True)

            def breaks(edge: Edge) -> bool:
                owing = {index for index, _ in graph.owing(edge.target)} if _can_owe(claim) else ()
                return edge.breaks_claim or owing == {graph.claim}

            return _find(graph, breaks)

        answer = self._decide(search(Exact, rules), *[search(Abstract, r) for r in _stages(rules)])
        if answer == "none":
            self.report.proved.append(claim.name)
        elif answer == "unsure":
            self.report.undecided.append(f'whether the claim "{claim.name}" holds')
        else:
            ends = not (answer and answer[-1].breaks_claim)
            lead = f'The claim "{claim.name}" is false:'
            last = "The model stops, and the run is done." if ends else None
            self.report.violations.append(_counterexample(claim.name, lead, answer, last))

    def find_dead_tools(self) -> None:
        dead: set[str] = set()
        for rules, tools in self._parts():
            actions = actions_of(rules, tools)
            for action in actions:

                def runs(edge: Edge, wanted: str = action.tool.info.name) -> bool:
                    return edge.call is not None and edge.call.action.tool.info.name == wanted

                graphs = (Exact(rules, actions), Abstract(rules, actions))
                answer = self._decide(*[_find(graph, runs) for graph in graphs])
                if answer == "none":
                    dead.update(action.alike)
                elif answer == "unsure":
                    self.report.undecided.append(f"whether {action.alike[0]} can ever run")
        self.report.dead_tools = [tool.info.name for tool in self.tools if tool.info.name in dead]

    def find_traps(self) -> None:
        for rules, tools in self._parts():
            if not any(map(_can_owe, rules)):
                continue
            exact, found = Exact(rules, actions_of(rules, tools)), list[tuple[Path, str]]()
            searches = (_look_for_traps(exact, found), _rule_out_traps(exact))
            answer = self._decide(_cut_short(searches[0], found), searches[1])
            for path, name in found:
                lead = f'After these calls, "{name}" can never be satisfied, so no run can be done:'
                self.report.traps.append(
                    _counterexample(name, lead, path, None if path else "The run starts.")
                )
            if answer == "unsure" and not found:
                self.report.undecided.append(f'whether "{rules[0].name}" can trap a run')

    def _decide(self, *searches: Search) -> Answer:
        going, steps = deque(searches), 0
        while going and steps < self.limit:
            steps += 1
            try:
                next(going[0])
                going.rotate()
            except StopIteration as ended:
                going.popleft()
                if ended.value != "unsure":
                    self.report.steps += steps
                    answer: Answer = ended.value
                    return answer
        self.report.steps += steps
        return "unsure"

    def _tools_of(self, rules: Sequence[Rule], by_wildcard: bool = True) -> set[str]:
        names = [tool.info.name for tool in self.tools]
        return {
            name
            for rule in rules
            for name in names
            if name in rule.tools or (by_wildcard and rule.column(name) is not None)
        }

    def _relevant_to(self, names: set[str]) -> tuple[list[Rule], list[Known]]:
        """The rules and tools that can change what these tools may do. The rest are left out."""
        while True:
            rules = [r for r in self.rules if any(r.column(name) is not None for name in names)]
            # If a rule only gets stricter, the tools that it matches by "*" cannot unblock a call.
            wider = names.union(*[self._tools_of([r], not _only_tightens(r)) for r in rules])
            if wider == names:
                return rules, [tool for tool in self.tools if tool.info.name in names]
            names = wider

    def _parts(self) -> Iterator[tuple[list[Rule], list[Known]]]:
        """The rules and tools, in parts that can be searched one at a time."""
        left = self._tools_of(self.rules)
        for tool in self.tools:
            if tool.info.name in left:
                rules, tools = self._relevant_to({tool.info.name})
                # Any tool might use up something that a required call needs.
                if any(map(_can_owe, rules)):
                    # A rule with same="*" keeps each tool apart, so it links none.
                    linking = [r for r in rules if set(r.same) != {("*",)}]
                    own = {each.info.name for each in tools}
                    rules, tools = self._relevant_to(own | self._tools_of(linking))
                left -= {each.info.name for each in tools}
                yield rules, tools


def _compared_of(tool: str, setup: Setup) -> dict[str, object]:
    """A schema with the tool's arguments that the rules compare."""
    keyed = (r.same[r.tools.index(tool)] for r in setup.rules if r.same and tool in r.tools)
    return {"properties": {name: {} for names in keyed for name in names}}


def _ends_with(result: str) -> Rule:
    """A run with a typed result is done only if that is its last call."""
    return Rule(
        name=f"end with {result}",
        states=("owed", "given"),
        tools=(result, "*"),
        table=((1, 0), (1, 0)),
        may_end_in=frozenset({1}),
        scope="prompt",
    )


def _can_owe(rule: Rule) -> bool:
    return rule.can_owe


def _only_tightens(rule: Rule) -> bool:
    """Whether it is a counter, or a latch, in which no state allows more than the one before."""
    rows = rule.table
    steps_up = all(t in (None, at, at + 1) for at, row in enumerate(rows) for t in row)
    pairs = (pair for a, b in itertools.pairwise(rows) for pair in zip(a, b, strict=True))
    allows_less = all(earlier is not None or later is None for earlier, later in pairs)
    return steps_up and allows_less and rule.otherwise == "refuse" and not _can_owe(rule)


def _stages(rules: list[Rule]) -> list[list[Rule]]:
    """The sets of rules to try: first without the costly ones that use "*", and then all.

    A claim that holds without some rules also holds with them.
    """
    named = [rule for rule in rules if "*" not in rule.tools and ("*",) not in rule.same]
    return [named, rules] if len(named) < len(rules) else [rules]


def _walk(
    graph: Exact, start: Node = _START, prompts: bool = True, dead_ends: Sequence[Node] = ()
) -> Iterator[tuple[Edge, Callable[[], Path], bool]]:
    """Yield, breadth-first, each edge, a function for its path, and whether its target is new."""
    first = Edge(None, start)
    seen: set[Hashable] = {graph.identity(start)}
    frontier: deque[tuple[Node, _Trail]] = deque([(start, None)])
    yield first, list, True
    while frontier:
        node, trail = frontier.popleft()
        for edge in () if node in dead_ends else graph.edges(node, prompts):
            is_new = edge.target != node and (identity := graph.identity(edge.target)) not in seen
            if is_new:
                seen.add(identity)
                frontier.append((edge.target, (trail, edge)))
            yield edge, lambda t=(trail, edge): _path_of(t), is_new  # type: ignore[misc]


_Trail: TypeAlias = "tuple[_Trail, Edge] | None"


def _path_of(trail: _Trail) -> Path:
    path: Path = []
    while trail:
        trail, edge = trail
        path.append(edge)
    return path[::-1]


def _find(graph: Exact, goal: Goal, start: Node = _START, prompts: bool = True) -> Search:
    for edge, path, _ in _walk(graph, start, prompts):
        if goal(edge):
            return "unsure" if isinstance(graph, Abstract) else path()
        yield
    return "none"


def _find_ending(graph: Exact, start: Node) -> Search:
    """Search for a way to finish the run without a new message from the user."""
    return _find(graph, lambda edge: not graph.owing(edge.target), start, prompts=False)


def _cut_short(search: Search, found: list[tuple[Path, str]]) -> Search:
    """Limit `search` to `_MORE_TRAPS_STEPS` further steps once it has found a trap."""
    steps_left = _MORE_TRAPS_STEPS
    while steps_left:
        steps_left -= bool(found)
        try:
            yield next(search)
        except StopIteration as ended:
            answer: Answer = ended.value
            return answer
    return found[0][0]


def _look_for_traps(exact: Exact, found: list[tuple[Path, str]]) -> Search:
    """Add a shortest path into each kind of trap to `found`."""
    traps: list[Node] = []
    kinds: set[frozenset[tuple[int, int]]] = set()
    for edge, path, is_new in _walk(exact, dead_ends=traps):
        yield
        if is_new and (owing := frozenset(exact.owing(edge.target))):
            hopeful = Abstract(exact.rules, exact.actions, start=edge.target)
            if (yield from _find_ending(hopeful, edge.target)) == "none":
                traps.append(edge.target)
                if not any(kind <= owing for kind in kinds):
                    kinds.add(owing)
                    names = dict.fromkeys(exact.rules[index].name for index, _ in sorted(owing))
                    found.append((path(), '" and "'.join(names)))
    if found:
        return found[0][0]
    return "unsure" if exact.needed else "none"


def _rule_out_traps(exact: Exact) -> Search:
    """Try to prove that there is no trap.

    If the rules can always be satisfied for the tracked values, they can be satisfied for any
    number of values, one after another.
    """
    settled: set[Node] = set()
    for edge, _, is_new in _walk(Abstract(exact.rules, exact.actions)):
        yield
        if is_new and (node := Node(edge.target.followed)) not in settled:
            if (yield from _find_ending(exact, node)) == "none":
                return "unsure"
            settled.add(node)
    return "none"


def _counterexample(name: str, lead: str, path: Path, last: str | None) -> Counterexample:
    calls, story = [], []
    for serial, edge in enumerate(path):
        if edge.call is None:
            story.append("The user sends a new message.")
            continue
        tool, arguments = edge.call.action.tool.info.name, arguments_of(edge.call, serial)
        calls.append((tool, arguments))
        shown = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        story.append(f"{tool}({shown})" + (", which a person approves" if edge.asks else ""))
    return Counterexample(
        name, lead, "any sequence of calls", [], calls, [*story, last] if last else story
    )
