"""`verify`, which checks the loop under a policy, or one agent with its rules and claims."""

from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from rho_fsm.core import Setup
from rho_fsm.errors import ConfigError
from rho_fsm.policy import Policy
from rho_fsm.rules import Rule
from rho_fsm.rules.binding import RuledTool, as_rules, check_rules
from rho_fsm.rules.proof.order import prove
from rho_fsm.verify._report import Report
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
    def ruled_tools(self) -> Sequence[RuledTool]: ...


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
    hook or model is run. With several `processes`, each search is shared out among them, and
    your `invariants` must be functions that those can import.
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
    if isinstance(policy, Described) and isinstance(policy.setup, Setup):
        return _verify_agent(
            policy, claimed, invariants, deep, scenarios or (), progress, processes
        )
    if not isinstance(policy, Policy | None):
        raise ConfigError(f"verify takes an Agent or a Policy, not {type(policy).__name__}")
    if claimed:
        raise ConfigError("claims are about an agent: write verify(agent, claims=[...])")
    chosen = scenarios or (DEEP if deep else STANDARD)
    report = Report(tuple(each.under(policy) if policy else each for each in chosen))
    report.complete = explore(report, invariants, progress, processes)
    return report


def _verify_agent(
    agent: Described,
    claims: tuple[Rule, ...],
    invariants: Sequence[Invariant],
    deep: bool,
    scenarios: Sequence[Scenario],
    progress: Progress,
    processes: int,
) -> Report:
    setup, specs = (
        agent.setup,
        [t.spec for t in agent.ruled_tools if t.spec.name != agent.setup.output_tool],
    )
    check_rules(claims, agent.ruled_tools, may_lack_tools=False)
    report = Report(())
    prove(setup, specs, claims, report, _MAX_STEPS * (10 if deep else 1))
    proved = [claim for claim in claims if claim.name in report.proved]
    chosen = [*scenarios_for(setup, specs, proved, deep), *scenarios]
    report.bounds = tuple(each.under(setup.policy) for each in chosen)
    report.complete = explore(report, invariants, progress, processes) and not report.undecided
    return report
