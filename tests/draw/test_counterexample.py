import attrs
import pytest
from click.testing import CliRunner

from rho_fsm import draw, rules
from rho_fsm.cli import main
from rho_fsm.core import inputs
from rho_fsm.verify import Counterexample, Crash, verify
from tests.core.rig import Rig
from tests.draw.agents import agent_with, named
from tests.draw.reading import needs_graphviz, words_of
from tests.draw.test_sequence import calls_drawn, lines

FALSE = [rules.never("send_receipt")]


def found_for(claim, agent):
    found = verify(agent, claims=[claim]).violations
    return next(each for each in found if each.invariant == claim.name)


@needs_graphviz
def test_a_false_claim_is_drawn_as_the_calls_that_break_it():
    agent = agent_with(
        rules.requires("pay", after="ship"), rules.at_most(1, "pay", otherwise=rules.ask("lead"))
    )
    found = found_for(rules.at_most(1, "pay", name="Once"), agent)
    drawn = calls_drawn(found)
    asked = [
        row.partition(": ")[2].partition("(")[0] for row in drawn if row.startswith("Agent->>")
    ]
    assert asked == [name for name, _ in found.calls] == ["ship", "pay", "pay"]
    assert ["approved by lead" in row for row in drawn if "->>pay" in row] == [False, True]
    assert drawn[-1] == "Note over Agent: This breaks:<br>Once"
    assert "approved by lead" in words_of(draw.render(draw.sequence(found, "dot"), "svg"))


def test_a_sub_agents_call_has_its_way_in_front():
    clerk = agent_with(tools=[named("pay")]).as_tool("clerk", "Pays.")
    drawn = calls_drawn(found_for(rules.never("pay"), agent_with(tools=[clerk])))
    assert any(row.startswith("Agent->>pay: clerk > pay(") for row in drawn)


def test_results_and_the_storys_other_lines_are_in_their_places():
    found = Counterexample(
        "Once",
        "",
        "",
        [],
        [("look", {"id": 7}), *[("pay", {})] * 1000, ("pay", {})],
        ["look(id=7) returns {'a': 5}", "Time passes: 1 hour.", *["pay()"] * 1000, "pay() fails"],
        [{"a": 5}, *[None] * 1001],
    )
    assert lines(found)[6:-1] == [
        "Agent->>Tool1: look(id=7)",
        "Tool1-->>Agent: #123;#34;a#34;#58; 5#125;",
        "Note over User,Model: Time passes#58; 1 hour.",
        "Agent->>Tool2: pay()",
        "Note over User,Model: The same, 999 more times.",
        "Agent->>Tool2: pay()<br>fails",
    ]
    assert lines(attrs.evolve(found, results=[]))[7].startswith("Note over User,Model: Time")


def test_a_broken_invariant_is_drawn_from_its_moves_across_a_crash():
    rig = Rig()
    rig.give(prompt := inputs.Prompt("Go"))
    rig.reply("", a="read")
    moves = [(prompt, rig.events), (Crash(), []), (prompt, rig.events[:4])]
    drawn = [row for row in lines(Counterexample("mine", "", "", moves)) if "turn" not in row]
    assert [row.partition(": ")[2] for row in drawn[-5:]] == [
        "[calls read]",
        "read()",
        "the process dies",
        "Go",
        "This breaks#58;<br>mine",
    ]


@pytest.mark.slow
def test_the_command_draws_the_first_false_claim_or_says_that_it_found_none():
    def diagram(claims):
        agent = "docs.examples.refunds:make"
        return CliRunner().invoke(main, ["diagram", "--agent", agent, "--claims", claims])

    assert "This breaks#58;<br>never send_receipt" in diagram(f"{__name__}:FALSE").stdout
    none = diagram("docs.examples.refunds:CLAIMS")
    assert none.exit_code == 2 and "no counterexample" in none.stderr
