"""A model that wants a certain call, and first makes the calls that the rules or the values need.

Calls made at random seldom get past a sign-in and a look-up, so they would leave the tools that
matter most untested.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from rho_fsm.messages import ToolCall
from rho_fsm.rules.rule import ANY, Rule
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._arguments import chosen
from rho_fsm.testing._foresight import Foresight, Obstacle, Remedy
from rho_fsm.testing._knowledge import REJECTIONS, Knowledge, Made
from rho_fsm.testing._members import Member, Placed, Via

AimKind: TypeAlias = Literal[
    "allowed", "many", "again", "edge", "beyond", "altered", "hasty", "any"
]
# What kind of call is wanted, a number that selects the tool, and one that selects the values.
Aim: TypeAlias = tuple[AimKind, int, int]

_MOST_TURNS = 14
_MOST_ATTEMPTS = 4
_MOST_DEPTH = 6
_MOST_IN_A_BATCH = 25
_LARGEST = 10**7  # A number that is still allowed at this size is taken to have no limit.


class _Step(NamedTuple):
    placed: Placed
    arguments: dict[str, Any]


class Pursuit:
    """One aim. Each turn is worked out afresh from what has happened, so no fault can upset it."""

    def __init__(self, aim: Aim, knowledge: Knowledge, foresight: Foresight) -> None:
        self._kind, self._number, self._seed = aim
        self._knowledge, self._foresight = knowledge, foresight
        self._goal: Via | None = None
        self._settled_on: dict[str, Any] | None = None  # To be sent, whatever the rules say.
        self._began = self._turns = 0
        self._gave_up = False

    def calls(self, speaker: Member) -> list[ToolCall] | None:
        """The speaker's next reply, which is empty if it is another's turn. None ends the aim."""
        if self._goal is None:
            self._began, self._goal = len(self._knowledge.made), self._choose_goal(speaker)
        goal = next((each for each in speaker.all_tools() if each.path == self._goal), None)
        self._turns += 1
        if goal is None or self._is_over(goal):
            return None
        steps = self._steps(goal)
        if not steps:
            return None
        via = steps[0].placed.owner.via
        if via == speaker.via:
            return [ToolCall("", step.placed.tool.name, step.arguments) for step in steps]
        if via[: len(speaker.via)] != speaker.via:
            return []
        delegate = Placed(speaker, speaker.tools[via[len(speaker.via)]])
        step = self._towards(delegate, {})
        if step is None or step.placed.owner.via != speaker.via:
            step = _Step(delegate, {"task": "a"})
        copies = 2 if self._kind == "many" and step.placed == delegate else 1
        return [ToolCall("", step.placed.tool.name, step.arguments)] * copies

    # Which call is wanted

    def _choose_goal(self, speaker: Member) -> Via:
        tools, number = list(speaker.all_tools()), self._number
        acting = [each for each in tools if _may_act(each)]
        chief = _guarded(acting, speaker.all_rules()) or acting
        if self._kind == "again":
            paths = {each.path for each in chief}
            made = [each for each in reversed(self._knowledge.made) if each.outcome != "no_effect"]
            if not (made := [each for each in made if each.path in paths] or made):
                return ()
            calls = [each[:2] for each in made]
            made = [each for at, each in enumerate(made) if calls.index(each[:2]) == at]
            earlier: Made = made[number % len(made)]
            self._settled_on = earlier.arguments
            return earlier.path
        if self._kind == "allowed":
            return chief[(number + self._seed) % len(chief)].path if number < len(chief) else ()
        if self._kind == "any":
            pool = [each for each in tools if self._knowledge.last_use(each.path) is None] or tools
        else:
            pool = chief * (2 * len(acting) // max(len(chief), 1)) + acting
        return pool[number % len(pool)].path if pool else ()

    @property
    def _recent(self) -> list[Made]:
        return self._knowledge.made[self._began :]

    def _attempts(self, goal: Placed) -> list[Made]:
        return [m for m in self._recent if m.path == goal.path and m.cause != "cancelled"]

    def _is_over(self, goal: Placed) -> bool:
        attempts = self._attempts(goal)
        if self._gave_up or self._turns > _MOST_TURNS or len(attempts) >= _MOST_ATTEMPTS:
            return True
        if [each.outcome for each in attempts] == ["unknown"]:  # A real model would try again.
            self._settled_on = attempts[0].arguments
            return False
        if self._settled_on is not None:
            return bool(attempts)
        return any(each.outcome == "took_effect" for each in attempts)

    # How to get there

    def _steps(self, goal: Placed) -> list[_Step]:
        if self._kind == "hasty" and self._settled_on is None:
            self._settled_on = self._first_guess(goal)
        if self._settled_on is not None:
            return [self._insisting(goal, self._settled_on)]
        recent = self._recent
        was_wrong = bool(recent) and recent[-1].cause in REJECTIONS
        step = self._towards(goal, {})
        if was_wrong or step is None:
            # If the goal has been reached before, what it needs is known, and has been used up.
            if (used := self._knowledge.last_use(goal.path)) is not None:
                step, self._gave_up = _Step(goal, used), self._kind in ("allowed", "any", "many")
            elif looks := self._looks_around(goal):
                return looks
        if step is None:
            self._gave_up = True
            return [_Step(goal, self._first_guess(goal))]
        if step.placed.path != goal.path:
            return [step]
        if self._kind == "many":
            return [step] * _enough_to_pass_a_limit(goal)
        if self._kind in ("edge", "beyond", "altered"):
            self._settled_on = self._varied(step)
            return [self._insisting(goal, self._settled_on)]
        return [step]

    def _first_guess(self, goal: Placed) -> dict[str, Any]:
        return next(self._knowledge.candidates(goal, {}, self._seed), {})

    def _insisting(self, goal: Placed, arguments: dict[str, Any]) -> _Step:
        """The call itself, once all is done that could help it through."""
        if self._kind not in ("again", "hasty") and not problem_with(goal.tool, arguments):
            obstacles = self._foresight.obstacles(goal, arguments)
            if not any(each.failed for each in self._recent[-1:]):
                return self._remedying(goal, obstacles, 0) or _Step(goal, arguments)
        return _Step(goal, arguments)

    def _towards(self, placed: Placed, fixed: dict[str, Any], depth: int = 0) -> _Step | None:
        """A call to the tool that the rules let through, or else one that brings that nearer."""
        curable: list[list[Obstacle]] = []
        read, judged = _read_by_rules(placed), list[list[Any]]()
        # Once a call has failed, the likeliest values come before variety.
        seed = 0 if any(each.cause in REJECTIONS for each in self._recent) else self._seed
        for arguments in self._knowledge.candidates(placed, fixed, seed):
            gist = [each for each in arguments.items() if each[0] in read or ANY in read]
            if gist in judged or self._is_spent(placed, arguments):
                continue
            judged.append(gist)
            obstacles = self._foresight.obstacles(placed, arguments)
            if all(each.objection.asks and not each.remedies for each in obstacles):
                return _Step(placed, arguments)
            if all(each.objection.asks or each.remedies for each in obstacles):
                remedies = [each.remedies for each in obstacles]
                if all(remedies != [each.remedies for each in known] for known in curable):
                    curable.append(obstacles)
        steps = (self._remedying(placed, obstacles, depth) for obstacles in curable[:4])
        return next(filter(None, steps), None)

    def _remedying(self, placed: Placed, obstacles: list[Obstacle], depth: int) -> _Step | None:
        if depth >= _MOST_DEPTH:
            return None
        remedies: list[Remedy] = [each for obstacle in obstacles for each in obstacle.remedies]
        # One that needs no values comes first, since its result may have them.
        for name, fixed in sorted(remedies, key=lambda remedy: bool(remedy.arguments)):
            having = [each for each in placed.owner.all_tools() if name in (each.tool.name, ANY)]
            having.sort(key=lambda each: each.owner.via != placed.owner.via)
            if having and (step := self._towards(having[0], fixed, depth + 1)):
                return step
        return None

    def _is_spent(self, placed: Placed, arguments: dict[str, Any]) -> bool:
        """Whether the call has been made twice, or has failed and nothing has happened since."""
        recent = self._recent
        same = [at for at, m in enumerate(recent) if m[:2] == (placed.path, arguments)]
        if len(same) != 1:
            return bool(same)
        later = recent[same[0] :]
        return later[0].failed and all(each.outcome != "took_effect" for each in later)

    def _looks_around(self, goal: Placed) -> list[_Step]:
        """Calls to harmless tools that have not been used, for the values in their results."""
        rules, tried = goal.owner.all_rules(), [each.path for each in self._recent]
        spoiling = {name for rule in rules for name in _spoilers(rule)}
        tools = list(goal.owner.all_tools())
        guarded = _guarded([each for each in tools if _may_act(each)], rules)
        harmless = [
            each
            for each in tools
            if not (each.path == goal.path or each in guarded or each.tool.name in spoiling)
            and not (isinstance(each.tool, AgentTool) or each.tool.external)
            and self._knowledge.last_use(each.path) is None
            and tried.count(each.path) < 2
        ]
        harmless.sort(key=lambda each: (tried.count(each.path), _risk(each)))
        steps = [step for each in harmless if (step := self._towards(each, {}, _MOST_DEPTH))]
        return [each for each in steps if each.placed.owner.via == steps[0].placed.owner.via][:4]

    # Calls near to an allowed one

    def _varied(self, allowed: _Step) -> dict[str, Any]:
        placed, arguments = allowed
        edges = [] if self._kind == "altered" else self._edges(allowed)
        if edges:
            name, inside, outside = edges[self._seed % len(edges)]
            return arguments | {name: inside if self._kind == "edge" else outside}
        options = self._knowledge.options(placed)
        others = [
            arguments | chosen({name: values}, [place])
            for place in range(max(map(len, options.values()), default=0))
            for name, values in options.items()
            if place < len(values)
        ]
        # Each verdict gets the same chance, however few of the changes lead to it.
        by_verdict: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for each in others:
            if each != arguments and (verdict := self._verdict(placed, each)) is not None:
                by_verdict.setdefault(verdict, []).append(each)
        groups = [by_verdict[each] for each in sorted(by_verdict, key=len, reverse=True)]
        if not groups:
            return arguments
        place, group = divmod(self._seed, len(groups))
        return groups[group][place % len(groups[group])]

    def _verdict(self, placed: Placed, arguments: dict[str, Any]) -> tuple[str, ...] | None:
        """The rules that are against the call, or None if it is invalid."""
        if problem_with(placed.tool, arguments):
            return None
        return tuple(each.objection.rule for each in self._foresight.obstacles(placed, arguments))

    def _edges(self, allowed: _Step) -> list[tuple[str, float, float]]:
        """For each number in the call, the values on both sides of a change in the verdict."""
        placed, arguments = allowed

        def verdict(changed: dict[str, Any]) -> tuple[str, ...] | None:
            return self._verdict(placed, arguments | changed)

        def edge(name: str, way: int) -> tuple[str, float, float]:
            is_whole = (
                type(arguments[name]) is int and verdict({name: arguments[name] + 0.5}) is None
            )

            def moved(steps: int) -> float:
                start: float = arguments[name]
                return start + way * steps if is_whole else round(start + way * steps / 100, 2)

            tried = range(1, _LARGEST + 1)
            last = bisect_left(tried, True, key=lambda n: verdict({name: moved(n)}) != usual)
            return name, moved(last), moved(last + 1)

        usual, supplied = verdict({}), self._knowledge.supplied
        names = [n for n, v in arguments.items() if type(v) in (int, float) and n not in supplied]
        return [edge(name, way) for way in (1, -1) for name in names]


def _may_act(placed: Placed) -> bool:
    return not (placed.tool.read_only or isinstance(placed.tool, AgentTool))


def _guarded(tools: Sequence[Placed], rules: Sequence[Rule]) -> list[Placed]:
    """The tools that a rule or an approval guards by name, unless they only lead to others."""
    facts = [fact for rule in rules for fact in rule.facts]
    leading = {tool for fact in facts if fact.kind == "latest" for tool in fact.sources}
    barred: set[str] = set()
    for rule in rules:
        for column, name in enumerate(rule.tools):
            if rule.form == "at_most" or any(row[column] is None for row in rule.table):
                barred.add(name)
            elif rule.form == "requires" and column not in rule.undoing:
                leading.add(name)
    guarded = [each for each in tools if each.tool.name in barred or each.tool.needs_approval]
    return [each for each in guarded if each.tool.name not in leading] or guarded


def _read_by_rules(placed: Placed) -> set[str]:
    """The names of the arguments that may change a verdict."""
    names: set[str] = set()
    for rule in placed.rules:
        names.update(*rule.same, [rule.of or ""])
        for each in (each for function in rule.functions for each in function.parameters):
            names.update(each.fact.compared(placed.tool.name) if each.fact else [each.name])
    return names


def _spoilers(rule: Rule) -> list[str]:
    """The tools whose calls make the rule refuse others."""
    undoing = [watch.tools[column] for watch in (rule, *rule.facts) for column in watch.undoing]
    return [*undoing, *rule.tools] if rule.form == "never" and len(rule.states) > 1 else undoing


def _risk(placed: Placed) -> tuple[bool, int]:
    return not placed.tool.read_only, len(placed.tool.spec.parameters.get("required", ()))


def _enough_to_pass_a_limit(placed: Placed) -> int:
    counts = [int(rule.limit) for rule in placed.rules if rule.counts and rule.limit is not None]
    return min(min(counts, default=4) + 1, _MOST_IN_A_BATCH)
