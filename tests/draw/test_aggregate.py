import itertools
import re
import shutil
from xml.etree import ElementTree

import pytest

from rho_fsm import draw
from rho_fsm.errors import ConfigError
from tests.draw.rig import Trace, refused, step
from tests.verify.traces import MARKUP, SCENARIOS, as_file, our_trace


def picture(trace, **options):
    """The lines of each box by its title, and the last line of each arrow by its boxes' titles."""
    dot = draw.aggregate(as_file(trace), "dot", **options)
    nodes = {key: text.split("\\n") for key, text in re.findall(r'  (\w+) \[label="(.*?)"', dot)}
    arrows = {
        (nodes[source][0], nodes[target][0]): text.split("\\n")[-1]
        for source, target, text in re.findall(r'(\w+) -> (\w+) \[label="(.*?)"', dot)
    }
    return {title: rest for title, *rest in nodes.values()}, arrows


def shop():
    one = Trace("one").run("Go", [step("lookup", took=10)], [step("refund", took=7)])
    one.run("Go", [refused("refund", "look up first")], [step("lookup", took=900)])
    two = Trace("two").run("Go", [step("lookup", took=20)], [step("refund", failed=True, took=9)])
    return [event for pair in itertools.zip_longest(one, two) for event in pair if event]


def test_it_counts_transitions_successions_failures_and_median_times():
    nodes, arrows = picture(shop())
    assert nodes["lookup"] == ["3 calls", "median 20 ms"]
    assert nodes["refund"] == ["3 calls", "1 failed", "1 refused", "median 8 ms"]
    assert arrows.items() >= {
        (("start", "lookup"), "2"),
        (("start", "refund"), "1"),
        (("lookup", "refund"), "2"),
        (("refund", "lookup"), "1"),
        (("refund", "done"), "2"),
        (("lookup", "done"), "1"),
        (("idle", "turn_start"), "3"),
        (("streaming", "tools_running"), "6"),
        (("turn_end", "turn_start"), "6"),
        (("streaming", "retrying"), "0"),
    }


def test_one_session_can_be_chosen():
    assert picture(shop(), session_id="two")[0]["start"] == ["1 run"]
    with pytest.raises(ConfigError, match="no session 'three'"):
        picture(shop(), session_id="three")


def test_a_call_that_a_resumed_run_tells_of_again_counts_once():
    nodes, _ = picture(our_trace("pause_and_recovery"))
    assert (nodes["add"][0], nodes["send"][0], nodes["paused"]) == ("1 call", "1 call", ["1 run"])


def test_only_a_broken_trace_takes_a_transition_that_the_chart_lacks():
    legal = [event for name in SCENARIOS for event in our_trace(name)]
    assert "not in the chart" not in draw.aggregate(as_file(legal))
    broken = [event for event in shop() if event["type"] != "turn_end"]
    assert "not in the chart" in draw.aggregate(as_file(broken))


def test_a_run_that_was_cut_off_is_shown_as_such():
    nodes, arrows = picture(Trace().run("Go", [step("slow")]).until("tool_execution_start"))
    assert nodes["slow"] == ["1 call", "1 unfinished"]
    assert arrows["slow", "no end recorded"] == "1"


def test_rare_tools_share_a_box():
    nodes, _ = picture(Trace().run("Go", [step(f"tool{number}") for number in range(45)]))
    assert nodes["15 other tools"][0] == "15 calls"


def test_a_name_is_not_read_as_markdown_a_formula_or_a_keyword():
    names = ("__init__", "$$x$$", "direction TB", "[a](b)", "- c", "1. d", "fa:fa-user")
    drawn = draw.aggregate(as_file(Trace().run("Go", [step(name) for name in names])))
    assert not any(name in drawn for name in (*names, "#36;#36;", "#58;fa-"))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_of_tools_stay_text():
    trace = Trace().run("Go", [step(name) for name in (*MARKUP, "start", "others")])
    svg = draw.render(draw.aggregate(as_file(trace), "dot"), "svg")
    texts = [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert set(texts) >= {*MARKUP, "others"} and texts.count("start") == 2
    labels = re.findall(r'\("(.*)"\)', draw.aggregate(as_file(trace)).replace("<br>", ""))
    assert not set('<>%$&`{\\"') & set("".join(labels))
