import pytest

from rho_fsm import Agent, Policy, rules
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.testing import ScriptedProvider, call


def pay() -> str:
    """Pay."""
    return "paid"


def make(*script, **settings):
    provider = ScriptedProvider(script, default="ok")
    return Agent("m", provider=provider, tools=[pay], rules=[rules.at_most(1, "pay")], **settings)


def test_a_configured_agent_keeps_its_rules_and_subscribers_on_another_session(tmp_path):
    make(call("pay"), session=tmp_path / "s.jsonl").run_sync("Pay")
    agent, seen = make(call("pay"), system="Be brief."), []
    agent.subscribe(lambda _, event: seen.append(event))
    agent.configure(session=tmp_path / "s.jsonl", policy=Policy(max_iterations=3))
    agent.run_sync("Pay again")
    assert [e.details for e in seen if e.type == "tool_execution_end"] == [
        {"rule": "pay at most once"}
    ]
    assert (agent.settings["system"], agent.setup.policy.max_iterations) == ("Be brief.", 3)


def test_bad_settings_and_a_busy_agent_change_nothing():
    agent, refusals = make(), []
    with pytest.raises(ConfigError):
        agent.configure("other", tools=[])

    def configure(_, event):
        if event.type == "turn_start":
            with pytest.raises(RefusedError, match="busy") as refused:
                agent.configure("other")
            refusals.append(refused)

    agent.subscribe(configure)
    agent.run_sync("Hello")
    assert (agent.model, len(agent.tools), len(refusals)) == ("m", 1, 1)
