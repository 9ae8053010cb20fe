import re
from pathlib import Path
from xml.etree import ElementTree

from rho_fsm import draw
from rho_fsm.core import CALL_LIFE

DIAGRAMS = Path(__file__).parents[2] / "diagrams"
STALE = "stale: run rho-fsm diagram --calls -o diagrams/calls.mmd, and the same for .dot and .svg"
DECLARED = sorted((each.source, each.trigger.replace("_", " "), each.target) for each in CALL_LIFE)


def moves(names, arrows):
    return sorted(
        (names[source], trigger, names[target])
        for source, triggers, target in arrows
        for trigger in triggers
    )


def test_both_languages_hold_exactly_the_tables_transitions():
    mermaid, dot = draw.calls(), draw.calls("dot")
    arrows = re.findall(r'(\w+) -->\|"(.+)"\| (\w+)', mermaid)
    names = dict(re.findall(r'(\w+)\("(.+)"\)', mermaid))
    assert moves(names, [(a, text.split("<br>"), b) for a, text, b in arrows]) == DECLARED
    arrows = re.findall(r'(\w+) -> (\w+) \[label="(.+?)"', dot)
    names = dict(re.findall(r'  (\w+) \[label="(.+?)"', dot))
    assert moves(names, [(a, text.split("\\n"), b) for a, b, text in arrows]) == DECLARED


def test_the_stored_sources_are_not_stale():
    assert (DIAGRAMS / "calls.mmd").read_text() == draw.calls("mermaid"), STALE
    assert (DIAGRAMS / "calls.dot").read_text() == draw.calls("dot"), STALE


def test_the_stored_picture_is_not_stale():
    """By its words and not its geometry, which changes with Graphviz's version."""
    drawn = {
        group.findtext("{*}title"): [text.text for text in group.findall("{*}text")]
        for group in ElementTree.parse(DIAGRAMS / "calls.svg").findall(".//{*}g/{*}g")
    }
    names = {key: texts[0] for key, texts in drawn.items() if texts}
    ends = {key: key.split("->") for key in drawn if "->" in key}
    assert moves(names, [(a, drawn[key], b) for key, (a, b) in ends.items()]) == DECLARED, STALE
