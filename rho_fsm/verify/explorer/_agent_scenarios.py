"""Builds scenarios from one agent's tools, to run the real core through batches and crashes."""

from collections.abc import Iterator, Sequence

from attrs import evolve

from rho_fsm.core import Setup
from rho_fsm.model import ToolSpec
from rho_fsm.policy import Policy
from rho_fsm.rules import Rule
from rho_fsm.rules.proof.call_space import Known, actions_of
from rho_fsm.verify.explorer._scenario import ExploredTool, Scenario

_MAX_TOOLS = 3  # The most tools in one scenario.


def scenarios_for(
    setup: Setup, specs: Sequence[ToolSpec], claims: Sequence[Rule], deep: bool
) -> Iterator[Scenario]:
    """Scenarios for the tools' options, for each rule alone, and for each claim under all rules."""
    tools = [Known(info, spec) for spec in specs if (info := setup.toolset.find(spec.name))]
    base = Scenario(
        name="the tools' options",
        policy=Policy(max_iterations=1),
        calls=2,
        store_failures=int(deep),
        stops=deep,
        tool_failures=True,
    )
    kinds = {evolve(tool.info, name=""): tool.info for tool in reversed(tools)}
    if kinds:
        yield evolve(base, calls=1, store_failures=1, stops=True, tools=tuple(kinds.values()))
    subjects = [(f"rule: {rule.name}", rule, (rule,), ()) for rule in setup.rules]
    claimed = [(f"claim: {claim.name}", claim, setup.rules, (claim,)) for claim in claims]
    for name, subject, enforced, watched in (*subjects, *claimed):
        for chosen in _tools_for(subject, [*enforced, *watched], tools):
            scenario = evolve(base, name=name, tools=chosen, rules=enforced, claims=watched)
            # Try two calls in one reply, and then one call in each of two runs. A deep search tries
            # two calls in each of two runs.
            yield from (
                [scenario] if deep else [evolve(scenario, batches=1), evolve(scenario, calls=1)]
            )


def _tools_for(
    rule: Rule, compared_by: list[Rule], tools: list[Known]
) -> Iterator[tuple[ExploredTool, ...]]:
    """Yield small groups of tools, with one of each kind that the rule distinguishes.

    All compared arguments get the same value, so that the calls affect each other.
    """
    explored = []
    for action in actions_of([rule], tools):
        (own,) = actions_of(compared_by, [action.tool])
        explored.append(ExploredTool(action.tool.info, (dict.fromkeys(own.names, "1"),)))
    for start in range(0, max(len(explored) - 1, bool(explored)), _MAX_TOOLS - 1):
        yield tuple(explored[start : start + _MAX_TOOLS])
