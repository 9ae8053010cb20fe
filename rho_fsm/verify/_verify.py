"""`verify`, which checks the loop under a policy, or one agent with its rules and claims."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from rho_fsm.core import Setup
from rho_fsm.errors import ConfigError
from rho_fsm.policy import Policy
from rho_fsm.rules import Rule
from rho_fsm.rules.binding import as_rules, check_labels, check_rules
from rho_fsm.rules.proof.prove import prove
from rho_fsm.rules.proof.subject import Child, Findings, Offered, ProvedTool, Story, Subject
from rho_fsm.rules.rule import FINAL_RESULT
from rho_fsm.verify._report import Counterexample, Report
from rho_fsm.verify.explorer._agent_scenarios import scenarios_for
from rho_fsm.verify.explorer._expansion import Invariant
from rho_fsm.verify.explorer._explore import Progress, explore
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.explorer._standard import DEEP, STANDARD

# The step limit for each question. It is far more than real rules need, and takes under a minute.
_MAX_STEPS = 1_000_000


@runtime_checkable
class Described(Protocol):
    """What `verify` reads of an `Agent`."""

    @property
    def setup(self) -> Setup: ...

    @property
    def ruled_tools(self) -> Sequence[ProvedTool]:
        """The agent's own tools first, and then those of its sub-agents."""


@runtime_checkable
class _Delegating(Protocol):
    """A tool that runs a sub-agent."""

    nested: bool

    def child_tools(self) -> Mapping[str, ProvedTool]: ...
    def child_setup(self) -> Setup: ...


def verify(
    policy: Policy | Described | None = None,
    *,
    invariants: Sequence[Invariant] = (),
    deep: bool = False,
    scenarios: Sequence[Scenario] | None = None,
    progress: Progress = lambda scenario, report: None,
    claims: Iterable[Rule] = (),
    processes: int = 1,
) -> Report:
    """Try every order of commands, answers and faults within the bounds. Stop at a violation.

    Given an agent, prove its `claims` for any model, and look for dead tools and traps. No tool,
    hook or model is run, but the rules' functions are, to check a counterexample. With several
    `processes`, each search is shared out among them, and your `invariants` must be functions
    that those can import.
    """
    claimed = as_rules(claims, "claims")
    if type(processes) is not int or processes < 1:
        raise ConfigError(f"processes= takes a whole number, 1 or more, not {processes!r}")
    for scenario in scenarios or ():
        if not isinstance(scenario, Scenario):
            raise ConfigError(
                f"scenarios= takes a list of Scenario, not of {type(scenario).__name__}"
            )
        scenario.check()
    report = Report(())
    if isinstance(policy, Described) and isinstance(setup := policy.setup, Setup):
        check_rules(claimed, policy.ruled_tools, may_lack_tools=False)
        check_labels(claimed, setup.labels)
        subject = subject_of(policy)
        found = prove(subject, claimed, _MAX_STEPS, effort=10 if deep else 1)
        add_findings(report, found)
        scenarios = [*scenarios_for(setup, subject, found.proved, deep), *(scenarios or ())]
        report.bounds = tuple(each.under(setup.policy) for each in scenarios)
    elif not isinstance(policy, Policy | None):
        raise ConfigError(f"verify takes an Agent or a Policy, not {type(policy).__name__}")
    elif claimed:
        raise ConfigError("claims are about an agent: write verify(agent, claims=[...])")
    else:
        scenarios = scenarios or (DEEP if deep else STANDARD)
        report.bounds = tuple(each.under(policy) if policy else each for each in scenarios)
    report.complete = explore(report, invariants, progress, processes) and not report.undecided
    return report


def subject_of(agent: Described) -> Subject:
    setup = agent.setup
    offered = [Offered(each) for each in agent.ruled_tools[: len(setup.toolset.tools)]]
    children: set[int] = set()
    for each in offered:  # It grows as sub-agents are found.
        tool = each.tool
        if isinstance(tool, _Delegating) and id(tool) not in children:
            children.add(id(tool))
            own = tool.child_setup()
            unshared = tuple([rule for rule in own.rules if rule.scope != "shared"])
            via = (*each.via, Child(tool, unshared, own.labels, tool.nested))
            offered += [
                Offered(t, via) for name, t in tool.child_tools().items() if name != FINAL_RESULT
            ]
    return Subject(setup.rules, tuple(offered), setup.labels, setup.output_tool, setup.takes_prose)


def add_findings(report: Report, found: Findings) -> None:
    report.proved = [claim.name for claim in found.proved]
    report.shared = [claim.name for claim in found.proved if claim.scope == "shared"]
    for claim, story in found.broken:
        lead = f'The claim "{claim.name}" is false:'
        report.violations.append(_counterexample(claim.name, lead, story))
    for name, story in found.traps:
        lead = f'After these calls, "{name}" can never be satisfied, so no run can be done:'
        report.traps.append(_counterexample(name, lead, story))
    report.dead_tools, report.undecided = found.dead_tools, found.undecided
    report.warnings, report.outside, report.steps = found.warnings, found.outside, found.steps


def _counterexample(name: str, lead: str, story: Story) -> Counterexample:
    calls = [(step.tool, step.arguments) for step in story.steps]
    results = [step.result for step in story.steps]
    return Counterexample(name, lead, "any sequence of calls", [], calls, [*story.lines], results)
