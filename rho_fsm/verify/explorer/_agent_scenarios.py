"""Builds scenarios from one agent's tools, to run the real core through batches and crashes."""

from collections.abc import Hashable, Iterator, Sequence

from attrs import evolve

from rho_fsm.core import Setup, ToolInfo
from rho_fsm.policy import Policy
from rho_fsm.rules import Rule
from rho_fsm.rules.proof.call_space import Known, actions_of, compared
from rho_fsm.rules.proof.subject import Subject
from rho_fsm.rules.rule import ANY
from rho_fsm.verify.explorer._scenario import ExploredTool, Scenario

_MAX_TOOLS = 3  # The most tools in one scenario.


def scenarios_for(
    setup: Setup, subject: Subject, claims: Sequence[Rule], deep: bool
) -> Iterator[Scenario]:
    """Scenarios for the tools' options, for each rule alone, and for each claim under the rules.

    Of those that differ only in their names, one is enough.
    """
    infos = {
        name: _info(setup, subject, name) for name in subject.by_name if name != setup.output_tool
    }
    tools = [Known(name, tuple(subject.by_name[name])) for name in infos]
    base = Scenario(
        name="the tools' options",
        policy=Policy(max_iterations=1),
        calls=2,
        store_failures=int(deep),
        stops=deep,
        tool_failures=True,
    )
    kinds = {evolve(info, name=""): info for info in reversed(infos.values())}
    if kinds:
        yield evolve(base, calls=1, store_failures=1, stops=True, tools=tuple(kinds.values()))
    rules = tuple(filter(_is_explored, setup.rules))
    subjects = [(f"rule: {rule.name}", rule, (rule,), ()) for rule in rules]
    # A claim may rest on a rule that is not explored, or on the typed result.
    claimed = [
        (f"claim: {claim.name}", claim, rules, (claim,))
        for claim in claims
        if _is_explored(claim) and rules == setup.rules and not _names_result(setup, claim)
    ]
    seen: set[Hashable] = set()
    for name, about, enforced, watched in (*subjects, *claimed):
        for names in _tools_for(about, tools):
            kept = tuple(r for r in enforced if _concerns(r, names))
            chosen = tuple(_explored(infos[each], [*kept, *watched]) for each in names)
            scenario = evolve(base, name=name, tools=chosen, rules=kept, claims=watched)
            if (shape := _shape(scenario)) in seen:
                continue
            seen.add(shape)
            # Try two calls in one reply, and then one call in each of two runs. A deep search tries
            # two calls in each of two runs.
            yield from (
                [scenario] if deep else [evolve(scenario, batches=1), evolve(scenario, calls=1)]
            )


def _is_explored(rule: Rule) -> bool:
    return not rule.about_values and rule.scope != "shared" and not rule.labels


def _names_result(setup: Setup, claim: Rule) -> bool:
    rules = (claim, *setup.rules) if claim.can_owe else (claim,)
    return any(setup.output_tool in rule.tools for rule in rules)


def _concerns(rule: Rule, names: Sequence[str]) -> bool:
    return not rule.may_end(0) or any(rule.column(name) is not None for name in names)


def _info(setup: Setup, subject: Subject, name: str) -> ToolInfo:
    """A sub-agent's tool is explored as one of the agent's own."""
    asks = subject.by_name[name][0].always_asks
    info = setup.toolset.find(name) or ToolInfo(name, needs_approval=asks)
    return evolve(info, delegates=False, nested=False)


def _tools_for(rule: Rule, tools: Sequence[Known]) -> Iterator[list[str]]:
    """Yield small groups of tools, with one of each kind that the rule distinguishes."""
    names = list(dict.fromkeys(action.tool.name for action in actions_of([rule], tools)))
    for start in range(0, max(len(names) - 1, bool(names)), _MAX_TOOLS - 1):
        yield names[start : start + _MAX_TOOLS]


def _explored(info: ToolInfo, rules: Sequence[Rule]) -> ExploredTool:
    """All compared arguments get the same value, so that the calls affect each other."""
    names = [name for rule in rules for name in compared(rule, info.name) or () if name != ANY]
    return ExploredTool(info, (dict.fromkeys(names, "1"),))


def _shape(scenario: Scenario) -> Hashable:
    tools = [each.info for each in scenario.explored_tools]

    def of_rule(rule: Rule) -> Hashable:
        columns = tuple(rule.column(tool.name) for tool in tools)
        same = tuple(names == (ANY,) for names in rule.same)
        # No scenario makes enough calls to tell larger limits apart.
        limit = rule.limit and min(rule.limit, scenario.calls * scenario.runs)
        return evolve(rule, name="", tools=(), same=(), limit=limit), columns, same

    options = tuple(evolve(tool, name="") for tool in tools)
    return options, tuple(map(of_rule, scenario.rules)), tuple(map(of_rule, scenario.claims))
