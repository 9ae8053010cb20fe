"""The manual's host keeps the driver's contract, and hosts with a fault do not."""

import runpy
from pathlib import Path

import pytest

from rho_fsm import Agent, Policy, draw, rules
from rho_fsm.embed import Embedded
from rho_fsm.errors import ConfigError
from rho_fsm.testing import DriverContract, ScriptedProvider
from rho_fsm.verify import verify

HOST = Path(__file__).parents[1] / "docs/examples/embedded_host.py"


class TestTheManualsHost(DriverContract):
    drive = staticmethod(runpy.run_path(str(HOST))["drive"])


FAULTS = {
    "forgets the log": ("agent.load(session, storage.load())", "agent.load(session, [])"),
    "stores nothing": ("storage.append(entries)", "entries[0]"),
    "hides a failed write": ("stepper.store_failed(error, str(error))", "stepper.stored()"),
    "drops events": ("events += step.events", "events += step.events[:1]"),
    "never retries": ("Failure(error.kind,", "Failure('fatal',"),
    "skips the check of an edit": (
        "agent.screen(stepper, action)",
        "stepper.screened(action.command)",
    ),
    "starts an effect twice": (
        "stepper.post(carry_out(",
        "carry_out(effect, agent, storage, model); stepper.post(carry_out(",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_contract_finds_a_host_that(fault):
    right, wrong = FAULTS[fault]
    assert right in HOST.read_text()
    exec(HOST.read_text().replace(right, wrong), names := {})
    contract = type("Faulty", (DriverContract,), {"drive": staticmethod(names["drive"])})()
    with pytest.raises(Exception):  # noqa: B017, PT011 - each fault shows in its own way
        [getattr(contract, name)() for name in dir(contract) if name.startswith("test_")]


def pay(cents: int) -> str:
    """Pay."""
    return "Paid."


def test_it_is_proved_and_drawn():
    agent = Embedded("toy", tools=[pay], rules=[rules.at_most(1, "pay")])
    assert verify(agent, claims=[rules.at_most(2, "pay")]).ok
    assert verify(agent, claims=[rules.at_most(0, "pay")]).violations
    assert "pay" in draw.agent(agent)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"rules": [rules.at_most(1, "pai")]}, "pai"),
        ({"rules": [rules.at_most(1, "pay", scope="shared")]}, "ledger"),
        ({"policy": Policy(fallback_model="other")}, "one model"),
        ({"tools": [Agent("m", provider=ScriptedProvider([])).as_tool("h", "Helps.")]}, "Agent"),
    ],
)
def test_what_it_could_not_enforce_is_refused(options, why):
    with pytest.raises(ConfigError, match=why):
        Embedded("toy", **{"tools": [pay], **options})
