import html
import itertools
import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from rho_fsm import Agent, Approve, Deny, draw
from rho_fsm.errors import ConfigError
from rho_fsm.testing import ScriptedProvider, call
from tests.draw.agents import named
from tests.draw.real_runs import desk, recorded
from tests.draw.rig import Trace, refused
from tests.verify.traces import MARKUP, PI, as_file, markup, our_trace, record


def lines(source, **options):
    return [line.strip() for line in draw.sequence(source, **options).splitlines()]


def test_a_run_of_pi_is_drawn_with_its_tools_in_the_order_they_ended():
    assert lines(PI["pi-two-tools"])[4:] == [
        "participant Tool1 as add",
        "Note over User,Model: turn 1",
        "User->>Agent: Go",
        "Agent->>Model: request (two.pi)",
        "Model-->>Agent: Let me see. [calls add, add]",
        "Agent->>Tool1: add(a=2, b=3)",
        "Agent->>Tool1: add(a=10, b=20)",
        "Tool1-->>Agent: 30",
        "Tool1-->>Agent: 5",
        "Note over User,Model: turn 2",
        "Agent->>Model: request (two.pi)",
        "Model-->>Agent: All done.",
        "Agent-->>User: done",
    ]


def test_retries_approvals_and_compactions_are_drawn():
    drawn = set(lines(as_file(our_trace("tour"))))
    assert drawn >= {"Model--xAgent: overloaded", "Agent->>Model: summarise (overflow)"}
    assert "Agent->>User: approve send(to=#34;ops#34;)?" in drawn


def test_a_recovery_turn_asks_no_model():
    drawn = lines(as_file(our_trace("pause_and_recovery")), run=2)
    assert "Note over Agent: goes on with the last reply's calls" in drawn
    assert sum("request" in line for line in drawn) == 1


def test_a_run_is_chosen_by_number_and_session_and_others_stay_out():
    one, two = our_trace("tour"), our_trace("fallback")
    mixed = [event for event in itertools.chain(*itertools.zip_longest(one, two)) if event]
    assert lines(as_file(mixed)) == lines(as_file(one))
    assert lines(as_file(mixed), run=2) == lines(as_file(two))
    assert lines(as_file(mixed), session_id=two[0]["session_id"]) == lines(as_file(two))
    with pytest.raises(ConfigError, match="no run 3: the trace has 2"):
        lines(as_file(mixed), run=3)


def test_a_long_run_keeps_its_ends_and_says_what_is_left_out():
    trace = our_trace("tour")
    drawn = lines(as_file(trace[:1] + trace[1:-1] * 30 + trace[-1:]))
    assert len(drawn) < 320 and drawn[-1] == "Agent-->>User: done"
    assert sum("steps left out" in line for line in drawn) == 1


def test_a_run_with_many_escapes_stays_within_what_mermaid_takes():
    batch = [refused("refund", "<" * 99, a="<" * 99)]
    drawn = draw.sequence(as_file(Trace().run("Go", *[batch] * 80)))
    assert 20_000 < len(drawn) <= 50_000 and "steps left out" in drawn


def test_markup_cannot_reach_mermaid():
    texts = [line.partition(": ")[2].replace("<br>", "") for line in lines(as_file(record(markup)))]
    assert not set("<>%$&`{\\:\x1b\x00") & set("".join(texts))
    assert any("#60;/script#62;" in text for text in texts)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_markup_stays_text_in_a_picture():
    picture = draw.render(draw.sequence(as_file(record(markup)), "dot"), "svg")
    texts = [text.text for text in ElementTree.fromstring(picture).findall(".//{*}text")]
    for wanted in MARKUP:
        assert any(text.startswith(wanted) for text in texts), wanted


def calls_drawn(source, **options):
    """The rows that do not concern the model, with each lane by its title."""
    drawn = html.unescape(re.sub(r"#(\d+);", r"&#\1;", draw.sequence(source, **options)))
    for lane, title in re.findall(r"participant (Tool\d+) as (.*)", drawn):
        drawn = re.sub(rf"{lane}\b", title, drawn)
    rows = [line.strip() for line in drawn.splitlines()[1:]]
    return [row for row in rows if "Model" not in row and not row.startswith("participant")]


@pytest.mark.parametrize("source", ["trace", "session"])
def test_a_refusal_an_approval_and_a_childs_call_are_drawn_as_they_happened(source, tmp_path):
    path = getattr(desk(tmp_path, live=True), source)
    drawn = calls_drawn(path) + (calls_drawn(path, run=2) if source == "trace" else [])
    assert drawn[1:7] == [
        'Note over Agent: not run: refund(order_id="7", amount=80)'
        "<br>refused: refund only after look_up for the same order_id",
        'Agent->>look_up: look_up(order_id="7")',
        "look_up-->>Agent: Order 7 cost 80.00.",
        'Agent->>User: approve refund(order_id="7", amount=80)?',
        "User-->>Agent: refund: approved by lead, with edited arguments",
        'Agent->>refund: refund(order_id="7", amount=40)',
    ]
    assert drawn[-9:-5] == [
        'Agent->>clerk: clerk(task="Make it up to them")',
        "Agent->>User: approve credit(points=900)?",
        "User-->>Agent: credit: approved by boss, with edited arguments",
        "clerk->>credit: credit(points=5)",
    ]
    assert drawn[-5].startswith("credit-->>clerk: ") and drawn[-4] == "clerk-->>Agent: Credited."


def test_an_older_trace_shows_an_approval_only_for_a_call_that_ran(tmp_path):
    def older(answer):
        (folder := tmp_path / type(answer).__name__).mkdir()
        text = desk(folder, live=True, nested_answer=answer).trace.read_text()
        new = {"approvals", "since", "outcome", "cause", "again"}
        events = [
            json.loads(line, object_hook=lambda d: {k: v for k, v in d.items() if k not in new})
            for line in text.splitlines()
        ]
        return [row for row in calls_drawn(as_file(events), run=2) if "credit" in row][1:]

    assert older(Approve())[:2] == [
        "User-->>Agent: credit: approved",
        "clerk->>credit: credit(points=900)",
    ]
    assert older(Deny()) == [
        "User--xAgent: credit: denied",
        "Note over clerk: not run: credit(points=900)<br>denied",
    ]


@pytest.mark.parametrize(("count", "last"), [(6, "t5"), (30, "other tools")])
def test_each_tool_has_a_lane_up_to_a_limit(count, last, tmp_path):
    names = [f"t{number}" for number in range(count)]
    provider = ScriptedProvider([[call(name, order_id="7") for name in names], "Done."])
    agent = Agent("m", provider=provider, tools=[named(name) for name in names])
    files = recorded(agent, tmp_path)
    agent.run_sync("Go")
    titles = re.findall(r"participant Tool\w+ as (.*)", draw.sequence(files.trace))
    assert titles == [*names[: min(count - 1, 24)], last]
