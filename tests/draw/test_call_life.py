import re
from typing import get_args

from rho_fsm import draw
from rho_fsm.core import CALL_LIFE
from rho_fsm.outcomes import Outcome
from tests.draw.reading import graph

MOVES = sorted(each for each in CALL_LIFE if each.trigger != "refuse")


def test_both_languages_hold_exactly_the_tables_transitions():
    mermaid = draw.calls()
    names = dict(re.findall(r'(\w+)\("(.+?)(?:<br>|")', mermaid))
    found = re.findall(r'(\w+) [-=]+>\|"(.+)"\| (\w+)', mermaid)
    in_mermaid = [(names[a], text.split("<br>"), names[b]) for a, text, b in found]
    for arrows in (in_mermaid, graph(draw.calls("dot"))[1]):
        moves = [(a, word, b) for a, words, b in arrows for word in words]
        assert sorted(move for move in moves if move[1] not in ("", "refuse")) == MOVES


def test_one_arrow_refuses_and_names_each_state_that_it_stands_for():
    boxes, arrows = graph(draw.calls("dot"))
    ((source, _, target),) = [arrow for arrow in arrows if "refuse" in arrow[1]]
    listed = " ".join([source, *boxes[source]]).partition("while ")[2].split(", ")
    refusals = {(each.source, each.target) for each in CALL_LIFE if each.trigger == "refuse"}
    assert {(state, target) for state in listed} == refusals


def test_each_outcome_has_a_box():
    outcomes = {target for _, words, target in graph(draw.calls("dot"))[1] if words == [""]}
    assert outcomes == {each.replace("_", " ").upper() for each in get_args(Outcome)}
