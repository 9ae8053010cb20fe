import itertools
import json

import pytest

from rho_fsm import draw
from rho_fsm.draw._lifecycle import edges
from rho_fsm.errors import ConfigError
from tests.draw.reading import graph, markup_in_labels, needs_graphviz, tables, words_of
from tests.draw.real_runs import desk
from tests.draw.rig import Trace, refused, step
from tests.verify.traces import MARKUP, SCENARIOS, as_file, our_trace


def picture(trace, **options):
    """The count on each arrow, the table of runs, and each tool's filled cells."""
    dot = draw.aggregate(as_file(trace), "dot", **options)
    head, *rows = tables(dot)["Tools"]
    tools = {row[0]: {k: v for k, v in zip(head[1:], row[1:], strict=True) if v} for row in rows}
    return {(a, b): lines[-1] for a, lines, b in graph(dot)[1]}, dict(tables(dot)["Runs"]), tools


def shop():
    one = Trace("one").run("Go", [step("lookup", took=10)], [step("refund", took=7)])
    one.run("Go", [refused("refund", "look up first")], [step("lookup", took=900)])
    two = Trace("two").run("Go", [step("lookup", took=20)], [step("refund", failed=True, took=9)])
    return [event for pair in itertools.zip_longest(one, two) for event in pair if event]


def test_it_counts_transitions_successions_failures_and_median_times():
    arrows, runs, tools = picture(shop())
    assert tools["lookup"] == {
        "Calls": "3",
        "Took effect": "3",
        "Median": "20 ms",
        "Followed by": "refund (2), the run's end (1)",
    }
    assert tools["refund"].items() >= {("Took effect", "1"), ("No effect", "2"), ("Median", "8 ms")}
    assert sorted(tools["refund"]["Not done"].split(", ")) == ["1 failed", "1 refused"]
    assert (runs["Began with"], runs["Ended as"]) == ("lookup (2), refund (1)", "done (3)")
    assert (arrows["idle", "turn_start"], arrows["streaming", "tools_running"]) == ("3", "6")


def test_a_transition_that_was_never_taken_is_listed_and_not_drawn():
    arrows, runs, _ = picture(shop())
    listed = [tuple(move.split(" → ")) for move in runs["Never taken"].split(", ")]
    assert sorted([*arrows, *listed]) == sorted(edge[:2] for edge in edges())
    assert ("streaming", "retrying") in listed


def test_a_sub_agents_calls_are_counted_apart(tmp_path):
    events = [json.loads(line) for line in desk(tmp_path).trace.read_text().splitlines()]
    tools = picture(events)[2]
    assert tools["credit by a sub-agent"]["Took effect"] == tools["clerk"]["Calls"] == "1"


def test_one_session_can_be_chosen():
    assert picture(shop(), session_id="two")[1]["Ended as"] == "done (1)"
    with pytest.raises(ConfigError, match="no session 'three'"):
        picture(shop(), session_id="three")


def test_a_call_that_a_resumed_run_tells_of_again_counts_once():
    _, runs, tools = picture(our_trace("pause_and_recovery"))
    assert tools["add"]["Calls"] == tools["send"]["Calls"] == "1"
    assert "paused (1)" in runs["Ended as"]


def test_only_a_broken_trace_takes_a_transition_that_the_chart_lacks():
    legal = [event for name in SCENARIOS for event in our_trace(name)]
    assert "not in the chart" not in draw.aggregate(as_file(legal))
    broken = [event for event in shop() if event["type"] != "turn_end"]
    assert "not in the chart" in draw.aggregate(as_file(broken))


def test_a_run_that_was_cut_off_is_shown_as_such():
    _, runs, tools = picture(Trace().run("Go", [step("slow")]).until("tool_execution_start"))
    assert (tools["slow"]["Unknown"], tools["slow"]["Not done"]) == ("1", "1 unfinished")
    assert runs["Ended as"] == "no end recorded (1)"


def test_rare_tools_share_a_row():
    *_, tools = picture(Trace().run("Go", [step(f"tool{number}") for number in range(45)]))
    assert tools["15 other tools"]["Calls"] == "15"


def test_a_name_is_not_read_as_markdown_a_formula_or_a_keyword():
    names = ("__init__", "$$x$$", "direction TB", "[a](b)", "- c", "1. d", "fa:fa-user")
    drawn = draw.aggregate(as_file(Trace().run("Go", [step(name) for name in names])))
    assert not any(name in drawn for name in (*names, "#36;#36;", "#58;fa-"))


@needs_graphviz
def test_names_of_tools_stay_text():
    trace = Trace().run("Go", [step(name) for name in MARKUP])
    svg = draw.render(draw.aggregate(as_file(trace), "dot"), "svg")
    assert set(words_of(svg)) >= set(MARKUP)
    assert not markup_in_labels(draw.aggregate(as_file(trace)))
