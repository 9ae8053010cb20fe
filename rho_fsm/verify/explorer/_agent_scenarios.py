"""Builds scenarios from one agent's tools, to run the real core through batches and crashes."""

from collections.abc import Hashable, Iterator, Sequence

from attrs import evolve

from rho_fsm.core import Setup, ToolInfo
from rho_fsm.policy import Policy
from rho_fsm.rules import Rule
from rho_fsm.rules.proof.call_space import Known, actions_of, compared
from rho_fsm.rules.proof.subject import Subject, judges
from rho_fsm.rules.rule import ANY, Fact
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
    subjects = [(f"rule: {rule.name}", rule, (rule,), ()) for rule in setup.rules]
    claimed = [
        (f"claim: {claim.name}", claim, setup.rules, (claim,))
        for claim in claims
        if _is_of_order(claim) and not _names_result(setup, claim)
    ]
    seen: set[Hashable] = set()
    for name, about, enforced, watched in (*subjects, *claimed):
        for group in _tools_for(about, tools):
            names = [each.name for each in group]
            kept = tuple(r for r in enforced if _concerns(r, names))
            # The explorer lets a function give any answer, and a claim may rest on the real ones.
            if watched and not all(map(_is_of_order, kept)):
                continue
            chosen = tuple(_explored(infos[each.name], each, [*kept, *watched]) for each in group)
            scenario = evolve(base, name=name, tools=chosen, rules=kept, claims=watched)
            if (shape := _shape(scenario)) not in seen:
                seen.add(shape)
                yield from _variants(scenario, group, deep)


def _variants(scenario: Scenario, tools: Sequence[Known], deep: bool) -> Iterator[Scenario]:
    """Two calls in one reply, and one call in each of two runs. A deep search has both at once."""
    is_shared = any(rule.scope == "shared" for rule in scenario.rules)
    if deep:
        yield evolve(scenario, ticks=int(bool(scenario.tick)), condition_failures=True)
    else:
        yield evolve(scenario, batches=1)
        yield evolve(scenario, calls=1, ticks=int(bool(scenario.tick)))
    one_call = evolve(scenario, calls=1, batches=1)
    if is_shared:
        rival = next((each for each in tools if judges(scenario.rules[0], each.name)), tools[0])
        yield evolve(one_call, name=f"{scenario.name}, in two sessions", rival=rival.name)
    pairs = zip(tools, scenario.explored_tools, strict=True)
    theirs = tuple(own for tool, own in pairs if any(each.via for each in tool.offered))
    if theirs and not scenario.claims:
        helper = ExploredTool(ToolInfo("a sub-agent"), child=theirs)
        yield evolve(one_call, name=f"{scenario.name}, in a sub-agent", tools=(helper,))


def _is_of_order(rule: Rule) -> bool:
    return not rule.about_values and rule.scope != "shared"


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


def _tools_for(rule: Rule, tools: Sequence[Known]) -> Iterator[list[Known]]:
    """Yield small groups of tools, with one of each kind that the rule distinguishes."""
    kinds = [action.tool for action in actions_of([rule], tools)]
    sources = [name for fact in rule.facts for name in fact.sources[:1]] if kinds else []
    found = list(dict.fromkeys([*(each for each in tools if each.name in sources), *kinds]))
    for start in range(0, max(len(found) - 1, bool(found)), _MAX_TOOLS - 1):
        group = found[start : start + _MAX_TOOLS]
        yield from [group] if any(each in kinds for each in group) else []


def _explored(info: ToolInfo, tool: Known, rules: Sequence[Rule]) -> ExploredTool:
    """All compared or summed arguments get the same value, so that the calls affect each other."""
    names = [name for rule in rules for name in (*(compared(rule, info.name) or ()), rule.of)]
    names += [name for rule in rules for fact in rule.facts for name in fact.compared(info.name)]
    had = [name for name in names if name and name != ANY and tool.may_have(name)]
    return ExploredTool(info, (dict.fromkeys(had, "1"),))


def _shape(scenario: Scenario) -> Hashable:
    tools = scenario.explored_tools

    def of_watch(watch: Rule | Fact) -> Hashable:
        return bool(watch.within), watch.undoing, tuple(watch.column(t.info.name) for t in tools)

    def of_rule(rule: Rule) -> Hashable:
        facts = tuple((of_watch(f), f.kind, f.updating) for f in rule.facts if f.tools)
        # No scenario makes enough calls to tell larger limits apart.
        limit = rule.limit and min(rule.limit, scenario.calls * scenario.runs)
        same = tuple(names == (ANY,) for names in rule.same)
        options = (rule.scope, rule.otherwise, bool(rule.role), bool(rule.expires), rule.hide)
        machine = (rule.form, rule.table, rule.may_end_in, rule.reading, limit)
        gives = tuple(each.gives for each in rule.functions)
        return of_watch(rule), facts, same, options, machine, gives

    options = tuple((evolve(each.info, name=""), len(each.arguments[0])) for each in tools)
    return options, tuple(map(of_rule, scenario.rules)), tuple(map(of_rule, scenario.claims))
