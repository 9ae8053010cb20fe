import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from statemachine import State, StateChart

from docs.examples import refunds
from rho_fsm import Agent, Policy, Price, draw, external_tool, rules, tool
from rho_fsm.cli import main
from rho_fsm.draw._lifecycle import edges
from rho_fsm.errors import ConfigError
from rho_fsm.testing import ScriptedProvider
from tests.draw.test_aggregate import MARKUP

DIAGRAMS = Path(__file__).parents[2] / "diagrams"
STALE = (
    "stale: run rho-fsm diagram --agent docs.examples.refunds:make -o diagrams/refunds.mmd, "
    "and the same for .dot and .svg"
)
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def named(name, **options):
    def run(order_id: str) -> str:
        return "ok"

    return tool(run, name=name, description="A tool.", **options)


def agent_with(*rules, tools=("pay", "ship"), model="m", **settings):
    tools = [named(each) if isinstance(each, str) else each for each in tools]
    return Agent(model, provider=ScriptedProvider(), tools=tools, rules=rules, **settings)


def panel(agent, number=0):
    """A panel's boxes by their first line, and its arrows."""
    dot = draw.agent(agent, "dot")
    boxes = {k: v.split("\\n") for k, v in re.findall(rf'  (p{number}n\d+) \[label="(.*?)"', dot)}
    arrows = re.findall(rf'(p{number}n\d+) -> (\w+) \[label="(.*?)"', dot)
    return (
        {lines[0]: lines[1:] for lines in boxes.values()},
        {(boxes[a][0], word, boxes[b][0]) for a, b, text in arrows for word in text.split("\\n")},
    )


def test_each_rule_has_exactly_its_transitions_and_says_what_it_bars():
    agent = refunds.make()
    for number, rule in enumerate(refunds.RULES):
        assert panel(agent, number)[1] == set(rule.transitions)
    assert panel(agent, 0)[0]["locked"] == ["refuses refund"]
    assert panel(agent, 2)[0]["owed"] == ["the run may not end here"]


def test_a_named_rule_still_shows_its_options():
    rule = rules.never("pay", "*", same="order_id", scope="prompt", otherwise="ask", name="Mine")
    boxes, arrows = panel(agent_with(rule))
    assert boxes["forbidden"] == ["asks before pay"]
    title = r"Rule 1: Mine\n(one machine for each order_id)\n(starts afresh at each prompt)"
    assert title in draw.agent(agent_with(rule), "dot")
    assert ("allowed", "any other tool", "forbidden") in arrows


def test_a_long_count_stays_a_small_picture():
    boxes, arrows = panel(agent_with(rules.at_most(10_000, "pay")))
    middle = "1 used … 9999 used"
    assert boxes == {"0 used": [], middle: [], "10000 used": ["refuses pay"]}
    assert arrows == {
        ("0 used", "pay", middle),
        (middle, "pay", middle),
        (middle, "pay", "10000 used"),
    }
    assert panel(agent_with(rules.at_most(0, "pay"))) == ({"0 used": ["refuses pay"]}, set())


def test_a_chain_of_different_steps_is_drawn_whole():
    class Steps(StateChart):
        a = State(initial=True)
        b, c, d, e, f = State(), State(), State(), State(), State()
        g = State(final=True)
        pay = a.to(b) | c.to(d) | e.to(f)
        ship = b.to(c) | d.to(e) | f.to(g)

    boxes, arrows = panel(agent_with(rule := rules.machine(Steps, hide=True)))
    assert arrows == set(rule.transitions) and boxes["a"] == ["hides ship"]


def test_tools_show_their_approvals_and_options():
    tools = [
        named("pay", needs_approval=True, exclusive=True, timeout=2.5),
        named("ship", needs_approval=lambda call, ctx: True, idempotent=True),
        external_tool("sign", "Sign it.", {"type": "object"}),
        agent_with().as_tool("clerk", "Ask the clerk.", nested=True),
    ]
    boxes, arrows = panel(agent_with(rules.at_most(1, "pay"), tools=tools, output=int), 1)
    assert boxes == {
        "the model": ["m"],
        "pay": ["under rule 1", "exclusive", "times out after 2.5 s"],
        "ship": ["idempotent"],
        "sign": ["its result comes from outside"],
        "clerk": ["runs a nested agent"],
        "final_result": ["gives the typed result", "idempotent"],
    }
    assert {(text, name) for _, text, name in arrows if text} == {
        ("every call needs approval", "pay"),
        ("some calls need approval", "ship"),
    }


def test_many_tools_that_are_treated_alike_share_a_box():
    agent = agent_with(tools=[*(f"t{n}" for n in range(600)), named("pay", needs_approval=True)])
    boxes, _ = panel(agent)
    assert len(boxes) == 3 and "pay" in boxes
    assert len(set(re.findall(r"\bt\d+", draw.agent(agent)))) == 600


def test_the_lifecycle_has_this_policys_numbers():
    policy = Policy(max_iterations=7, max_cost=0.25, max_tokens=2_000_000, max_retries=1)
    boxes, arrows = panel(agent_with(tools=(), policy=policy, prices={"m": Price(1, 1)}))
    assert arrows == {(edge.source, edge.guard, edge.target) for edge in edges()}
    assert boxes["retrying"][0] == "at most 1 retry"
    assert boxes["turn_end"][:3] == [
        "at most 7 turns a run",
        "at most $0.25 a run",
        "at most 2,000,000 tokens a run",
    ]


def words_of(svg):
    return sorted(text.text for text in ElementTree.fromstring(svg).findall(".//{*}text"))


@needs_graphviz
@pytest.mark.parametrize("text", MARKUP)
def test_names_stay_text(text):
    agent = agent_with(rules.at_most(1, "pay", name=text), model=text)
    assert {text, f"Rule 1: {text}"} <= set(words_of(draw.render(draw.agent(agent, "dot"), "svg")))
    labels = re.findall(r'[(\[]"(.*)"[)\]]', draw.agent(agent).replace("<br>", ""))
    assert not set('<>%$&`{\\"') & set("".join(labels))


def test_the_stored_pictures_are_not_stale():
    """The SVG by its words and not its geometry, which changes with Graphviz's version."""
    dot = draw.agent(refunds.make(), "dot")
    assert (DIAGRAMS / "refunds.mmd").read_text() == draw.agent(refunds.make()), STALE
    assert (DIAGRAMS / "refunds.dot").read_text() == dot, STALE
    lines = [
        line
        for label in re.findall(r'label="(.+?)" ', dot.replace('label=""', ""))
        for line in label.split("\\n")
    ]
    assert words_of((DIAGRAMS / "refunds.svg").read_bytes()) == sorted(lines), STALE


@needs_graphviz
def test_the_command_draws_an_agent_in_every_format():
    starts = {"mermaid": b"flowchart", "dot": b"digraph", "svg": b"<?xml", "png": b"\x89PNG"}
    for name, start in starts.items():
        arguments = ["diagram", "--agent", "docs.examples.refunds:make", "--format", name]
        assert CliRunner().invoke(main, arguments).stdout_bytes.startswith(start)


def test_what_is_not_an_agent_is_refused():
    with pytest.raises(ConfigError, match="takes an Agent, not function"):
        draw.agent(refunds.make)
    both = CliRunner().invoke(main, ["diagram", "--agent", "a:b", "--calls"])
    assert both.exit_code == 2 and "different pictures" in both.stderr
