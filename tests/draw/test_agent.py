import re
from datetime import timedelta

import pytest
from click.testing import CliRunner

from docs.examples import refunds
from rho_fsm import Policy, Price, draw, external_tool, rules
from rho_fsm.cli import main
from rho_fsm.errors import ConfigError
from tests.draw.agents import Release, agent_with, coding_agent, deploy, named
from tests.draw.reading import graph, markup_in_labels, needs_graphviz, tables, words_of
from tests.verify.traces import MARKUP

HOUR = timedelta(hours=1)
TOKEN, MOST = "s3cret", 500


def rule_row(rule):
    head, row = tables(draw.agent([rule], "dot"))["Rules"]
    return dict(zip(head, row, strict=True))


def tool_rows(agent, title="Tools"):
    """The filled cells of each row, by the row's first cell."""
    head, *rows = tables(draw.agent(agent, "dot"))[title]
    return {
        row[0]: {column: cell for column, cell in zip(head[1:], row[1:], strict=True) if cell}
        for row in rows
        if len(row) == len(head)
    }


@pytest.mark.parametrize(
    "make",
    [
        lambda **o: rules.requires(["pay", "ship"], "look", since="edit", within=HOUR, **o),
        lambda **o: rules.requires("pay", "look", since="pay", same="order_id", **o),
        lambda **o: rules.never("pay", "*", after_reading="fetch", scope="prompt", **o),
        lambda **o: rules.never("pay", otherwise=rules.ask("lead"), **o),
        lambda **o: rules.never("*", "stop", unless=lambda cents: cents < 5, **o),
        lambda **o: rules.at_most(10**9, "pay", same="*", scope="shared", **o),
        lambda **o: rules.at_most(0.3, "pay", of="cents", same=["id", rules.label("who")], **o),
        lambda **o: rules.at_most(lambda paid: paid, "pay", of=lambda cents: cents * 2, **o),
        lambda **o: rules.must("ship", after="pay", **o),
        lambda **o: rules.must("ship", **o),
        lambda **o: rules.only_if("pay", lambda cents: 0 < cents <= 500, otherwise="ask", **o),
    ],
)
def test_a_rule_with_any_name_shows_all_that_its_default_name_would_say(make):
    plain, renamed = rule_row(make()), rule_row(make(name="Mine"))
    assert renamed == plain | {"Rule": f"Mine {plain['Rule']}"}
    assert set(re.findall(r"\w+", make().name)) <= set(re.findall(r"\w+", " ".join(plain.values())))


def test_a_condition_shows_its_source_and_what_each_name_in_it_stands_for():
    order = rules.latest("look", same="id", updated_by="pay", since="edit", within=HOUR)
    earlier, me = rules.history("pay", within=2 * HOUR), rules.label("customer")

    @rules.only_if("pay", otherwise=rules.ask("lead", expires=3 * HOUR))
    def own(cents, order=order, earlier=earlier, me=me, said=rules.SAID, fee=7):
        """Only one's own orders."""
        if order.owner != me or TOKEN in said:
            return False
        return cents + fee + len(earlier) <= MOST

    assert rule_row(own) == {
        "": "1",
        "Rule": "Only one's own orders. pay only if if order.owner != me or TOKEN in said: "
        "return False return cents + fee + len(earlier) <= MOST",
        "Reads": "order: the latest result of look for the same id, updated by pay, since the last "
        "edit, within 1 hour earlier: all calls of pay, within 2 hours me: the session's label "
        "customer said: what the user said MOST: 500 fee: 7, unless the call gives it",
        "Holds": "at each call",
        "If it would be broken": "refused unless approved by lead within 3 hours",
    }


def test_a_rule_that_remembers_nothing_holds_at_each_call():
    assert rule_row(rules.never("pay"))["Holds"] == "at each call"
    assert rule_row(rules.never("pay", after="ship"))["Holds"] == "in one session"


def test_a_function_without_source_is_drawn_by_its_name():
    rule = rules.only_if("pay", eval("lambda cents: cents < 5"))
    assert rule_row(rule)["Rule"] == "pay only if a function of cents, 5"


def test_each_tool_shows_its_part_in_each_rule(tmp_path):
    rows = tool_rows(coding_agent(tmp_path))
    assert rows["edit exclusive"] == {
        "Needs approval": "every call",
        "Rule 1": "guarded",
        "Rule 2": "guarded",
        "Rule 3": "locks",
        "Rule 7": "voids",
    }
    assert rows["run_tests"] == {"Rule 3": "unlocks", "Rule 7": "informs"}
    assert rows["deploy"] == {"Rule 5": "counted", "Rule 6": "summed", "Rule 7": "guarded"}
    assert rows["github_get_issue read-only"] == {"Rule 4": "taints"}
    assert tool_rows(refunds.make())["send_receipt"] == {"Rule 3": "settles"}


def test_a_star_passes_by_a_tool_that_lacks_the_compared_argument():
    agent = agent_with(rules.at_most(1, "*", same="order_id"), tools=["pay", deploy], output=int)
    assert tool_rows(agent) == {
        "pay": {"Rule 1": "counted"},
        "deploy": {},
        "final_result gives the typed result": {},
    }


def test_a_tool_that_a_rule_names_and_the_agent_lacks_is_marked():
    agent = agent_with(rules.requires("pay", after="ship"))
    agent.set_tools(agent.tools[:1])
    assert tool_rows(agent)["ship not a tool of this agent"] == {"Rule 1": "unlocks"}


def test_tools_show_their_approvals_and_options():
    tools = [
        named("pay", needs_approval=True, exclusive=True, timeout=2.5),
        named("ship", needs_approval=lambda call, ctx: True, idempotent=True),
        external_tool("sign", "Sign it.", {"type": "object"}),
    ]
    assert tool_rows(agent_with(tools=tools)) == {
        "pay exclusive, times out after 2.5 s": {"Needs approval": "every call"},
        "ship idempotent": {"Needs approval": "some calls"},
        "sign external": {},
    }


def test_a_sub_agents_tools_are_under_its_own_rules_and_those_of_all_above_it():
    teller = agent_with(rules.at_most(3, "pay"), tools=["pay"], model="tiny")
    clerk = agent_with(rules.at_most(2, "*"), tools=[teller.as_tool("teller", "Pays.")])
    tools = [clerk.as_tool("clerk", "Helps.", nested=True), "ship"]
    agent = agent_with(rules.requires("pay", after="ship"), tools=tools)
    assert list(tool_rows(agent).items()) == [
        ("ship", {"Rule 1": "unlocks"}),
        ("clerk a nested sub-agent, on m", {}),
        ("teller a sub-agent that can ask nobody, on tiny", {"Rule 2": "counted"}),
        ("pay", {"Rule 1": "guarded", "Rule 2": "counted", "Rule 3": "counted"}),
    ]
    alone = tables(draw.agent(agent, "dot", rules_only=True))
    assert list(alone) == ["Rules"]
    assert alone["Rules"][-2] == ["The sub-agent clerk / teller has these too"]


def test_an_agent_that_is_its_own_sub_agent_is_drawn_once():
    agent = agent_with(rules.at_most(1, "pay"))
    agent.set_tools([*agent.tools, agent.as_tool("again", "Recurse.", nested=True)])
    assert list(tool_rows(agent))[2:] == [
        "again a nested sub-agent, on m, its tools are listed above"
    ]


def test_only_a_users_own_chart_is_drawn_as_a_machine():
    chart = rules.machine(Release, may_end_in=["working"])
    boxes, arrows = graph(draw.agent([*refunds.RULES, rules.at_most(10**6, "pay"), chart], "dot"))
    assert {(a, tool, b) for a, tools, b in arrows for tool in tools} == set(chart.transitions)
    assert (boxes["working"], boxes["proposed"]) == ([], ["the run may not end here"])


def test_many_tools_that_are_treated_alike_share_a_row():
    names = [f"{'long' * 5}{n}" for n in range(600)]
    agent = agent_with(rules.never("pay"), tools=[*names, "pay"])
    assert list(tool_rows(agent)) == [", ".join(names), "pay"]


def test_many_rules_go_on_in_another_table():
    agent = agent_with(*(rules.at_most(n, "pay") for n in range(12)), rules.never("ship"))
    assert len(tool_rows(agent)["pay"]) == 12
    assert tool_rows(agent, "Tools, continued") == {"ship": {"Rule 13": "guarded"}}


def test_the_limits_are_this_policys():
    policy = Policy(max_iterations=7, max_cost=0.25, max_tokens=2_000_000, max_retries=1)
    agent = agent_with(tools=(), policy=policy, prices={"m": Price(1, 1)})
    model, run, *_ = tables(draw.agent(agent, "dot"))["Limits"][1]
    assert model.startswith("m at most 1 retry")
    assert run.startswith("at most 7 turns at most $0.25 at most 2,000,000 tokens")


def test_a_setup_is_drawn_as_its_agent_is():
    assert draw.agent(refunds.make().setup) == draw.agent(refunds.make())


@needs_graphviz
def test_a_coding_agent_fits_one_page(tmp_path):
    svg = draw.render(draw.agent(coding_agent(tmp_path), "dot"), "svg")
    width, height = map(int, re.search(rb'width="(\d+)pt" height="(\d+)pt"', svg).groups())
    assert width < 1300 and height < 1700


@needs_graphviz
@pytest.mark.parametrize("text", MARKUP)
def test_names_stay_text(text):
    rule = rules.machine(Release, name=text, otherwise=rules.ask("<r>"))
    source = rules.only_if("pay", lambda order_id: order_id < "<b>\\N&lt;")
    agent = agent_with(source, rule, tools=["pay", *rule.tools], model="<m>")
    words = words_of(draw.render(draw.agent(agent, "dot"), "svg"))
    assert {text, "<m>", "by <r>", f"Rule 2: {text}", r"order_id < '<b>\\N&lt;'"} <= set(words)
    assert not markup_in_labels(draw.agent(agent))


@needs_graphviz
def test_the_command_draws_an_agent_in_every_format():
    starts = {"mermaid": b"flowchart", "dot": b"digraph", "svg": b"<?xml", "png": b"\x89PNG"}
    for name, start in starts.items():
        arguments = ["diagram", "--agent", "docs.examples.refunds:make", "--format", name]
        assert CliRunner().invoke(main, arguments).stdout_bytes.startswith(start)


@pytest.mark.parametrize("name", ["make", "RULES"])
def test_the_command_draws_the_rules_alone(name):
    drawn = CliRunner().invoke(main, ["diagram", "--rules", f"docs.examples.refunds:{name}"])
    assert drawn.stdout == draw.agent(refunds.RULES)


def test_what_is_not_an_agent_is_refused():
    with pytest.raises(ConfigError, match="takes an Agent or a list of rules, not function"):
        draw.agent(refunds.make)
    both = CliRunner().invoke(main, ["diagram", "--agent", "a:b", "--calls"])
    assert both.exit_code == 2 and "different pictures" in both.stderr
