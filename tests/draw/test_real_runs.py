"""`show` and the viewer on what real agents record."""

import pytest
from click.testing import CliRunner

from docs.examples import refunds
from rho_fsm import Agent, Deny, ToolError, draw, rules
from rho_fsm.cli import main
from rho_fsm.errors import ConfigError
from rho_fsm.testing import ScriptedProvider, call
from tests.draw.real_runs import desk, recorded
from tests.draw.rig import data_of
from tests.draw.test_viewer import pane, picked, press

both_sources = pytest.mark.parametrize("source", ["trace", "session"])
LOOKED_UP, ONCE, RECEIPT = (rule.name for rule in refunds.RULES)


def shown(path):
    return CliRunner().invoke(main, ["show", str(path)], catch_exceptions=False).stdout


def statuses(path, number=0):
    cards = data_of(path)["sessions"][number]["cards"]
    return [(c[1].split("(")[0], c[4]) for c in cards if c[0] in ("tool", "approval")]


@both_sources
@pytest.mark.parametrize("live", [False, True])
def test_a_finished_session_has_nothing_left_waiting(source, live, tmp_path):
    path = getattr(desk(tmp_path, live=live), source)
    text = shown(path)
    assert f"refused by the rule: {LOOKED_UP}" in text
    assert 'edited to refund {"order_id": "7", "amount": 40}' in text
    assert "    done\n    | Signed." in text  # How long it took elsewhere is not known.
    assert text.count('call credit {"points": 900}') == 1
    assert 'edited to credit {"points": 5}' in text
    assert "approved by boss" in text
    assert "7 replies, 6 calls (1 refused)," in text and "waiting" not in text.lower()
    assert not {status for _, status in statuses(path)} & {"waiting", "not started", "unfinished"}
    assert ("approve credit?", "approved") in statuses(path)
    assert "by a sub-agent" in draw.aggregate(path)


@both_sources
def test_what_waits_is_named_with_the_id_that_answers_it(source, tmp_path):
    for pauses, wanted in enumerate(["approval: refund", "a result: sign", "approval: credit"]):
        (folder := tmp_path / str(pauses)).mkdir()
        path = getattr(desk(folder, pauses), source)
        waiting = [line for line in shown(path).splitlines() if line.startswith("Waiting for")]
        assert waiting[-1].startswith(f"Waiting for {wanted} {{")
    assert waiting[0].startswith("Waiting for its sub-agent: clerk") and "/" in waiting[1]
    assert statuses(path)[-2:] == [("clerk", "waiting"), ("approve credit?", "waiting")]


def test_a_nested_denial_is_shown_with_its_reason(tmp_path):
    files = desk(tmp_path, nested_answer=Deny("too many", by="boss"))
    assert "denied by boss: too many" in shown(files.session)
    assert statuses(files.trace, 1)[-1] == ("credit", "denied")


def last_states(path, given):
    states = {}
    for _, rule, key, values, state, _ in data_of(path, rules=given)["sessions"][0]["mentions"]:
        if key is None:
            states = {at: each for at, each in states.items() if at[0] != rule}
        else:
            states[rule, values] = state
    return states


def test_rule_states_follow_outcomes_defaults_prompts_and_resolutions(tmp_path):
    def pay(how: str, account: int = 1) -> str:
        """Pay."""
        if how != "well":
            raise ToolError("declined") if how == "declined" else OSError("lost")
        return "paid"

    given = [rules.at_most(5, "pay", same="account"), rules.at_most(5, "pay", scope="prompt")]
    script = [call("pay", how="well"), "ok", call("pay", how="declined"), call("pay", how="lost")]
    agent = Agent("m", provider=ScriptedProvider(script, default="ok"), tools=[pay], rules=given)
    files = recorded(agent, tmp_path)
    agent.run_sync("One")
    agent.run_sync("Two")

    def agrees():
        own = [" or ".join(machines[0].states) for machines in agent.rule_states.values()]
        assert last_states(files.session, given) == {(0, "1"): own[0], (1, ""): own[1]}
        return own

    assert agrees() == ["1 used or 2 used", "0 used or 1 used"]
    assert last_states(files.trace, given) == last_states(files.session, given)
    agent.resolve(agent.unresolved[0].id, happened=True)
    assert agrees() == ["2 used", "1 used"]


def test_the_command_loads_the_rules_and_refuses_what_is_none(tmp_path):
    view = ["view", str(trace := desk(tmp_path).trace), "-o", "-", "--rules"]
    assert ONCE in CliRunner().invoke(main, [*view, "docs.examples.refunds:RULES"]).stdout
    wrong = CliRunner().invoke(main, [*view, "docs.examples.refunds:RULE"])
    assert (wrong.exit_code, "nearest is 'RULES'" in wrong.stderr) == (2, True)
    with pytest.raises(ConfigError):
        draw.page(trace, rules=["refund"])


def go_to(tab, search):
    tab.fill("#search", search)
    tab.locator(".row").first.click()
    return pane(tab)


@pytest.mark.slow
@both_sources
def test_the_pane_shows_each_rules_state_at_the_selected_event(show, source, tmp_path):
    tab = show(getattr(desk(tmp_path), source).read_bytes(), rules=refunds.RULES)
    assert [pane(tab)[rule] for rule in (LOOKED_UP, ONCE)] == ["all: locked", "all: 0 used"]
    facts = go_to(tab, 'tool_execution_end "because of the rule"')
    assert (facts["Refused by the rule"], facts[LOOKED_UP]) == (LOOKED_UP, '"7": locked')
    facts = go_to(tab, 'tool_execution_end "Refunded 40"')
    assert "with edited arguments" in facts["Decision"] and "80" in facts["The model's arguments"]
    assert [facts[rule] for rule in (LOOKED_UP, ONCE, RECEIPT)] == [
        '"7": unlocked',
        '"7": 0 used → 1 used',
        '"7": settled → owed (the run may not end)',
    ]
    assert go_to(tab, "tool_execution_end Signed")["Status"] == "done"
    tab.fill("#search", "")
    tab.locator("#events").focus()
    press(tab, "End")
    assert pane(tab)[RECEIPT] == '"7": settled'
    press(tab, "Home")
    assert pane(tab)[RECEIPT] == "all: settled"


@pytest.mark.slow
def test_a_nested_agent_is_linked_and_its_calls_count_in_its_parents_session(show, tmp_path):
    tab = show(desk(tmp_path).trace.read_bytes(), rules=refunds.RULES)
    assert "Sub-agent" in go_to(tab, "tool_execution_end clerk Credited -tool_execution_update")
    tab.locator("#detail .link").click()
    assert "Make it up" in picked(tab) and not tab.locator("#rules").count()
    assert tab.text_content("#verdict") == "No violations"


@pytest.mark.slow
def test_many_machines_are_cut_short_and_names_and_values_stay_text(show, tmp_path):
    markup = "</script><img src=x onerror=alert(1)>"
    given = [rules.at_most(1, "send_receipt", same="order_id", name=markup)]
    calls = [call("send_receipt", order_id=each) for each in [*"1234567", markup]]
    files = recorded(agent := refunds.make(ScriptedProvider([*calls, "ok"])), tmp_path)
    agent.run_sync("Go")
    tab = show(files.session.read_bytes(), rules=given)
    press(tab, "End")
    lines = pane(tab)[markup].splitlines()
    assert (lines[0], lines[-1], len(lines)) == (f'"{markup}": 1 used', "and 3 more", 6)
