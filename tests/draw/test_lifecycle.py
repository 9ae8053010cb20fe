import re
import shutil
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rho_fsm import draw
from rho_fsm.core import Lifecycle
from rho_fsm.core._draft import Draft
from rho_fsm.draw._phases import ANY_PHASE, EVENTS
from rho_fsm.entries import NoticeEntry
from rho_fsm.errors import ConfigError
from tests.verify.traces import SCENARIOS, record

DIAGRAMS = Path(__file__).parents[2] / "diagrams"
STALE = "stale: run rho-fsm diagram -o diagrams/lifecycle.mmd, and the same for .dot and .svg"
DECLARED = sorted(
    (state.id, transition.target.id, guard.func.__name__.replace("_", " "))
    for state in Lifecycle.states
    for transition in state.transitions
    for guard in transition.cond
)


def test_both_languages_hold_exactly_the_charts_transitions():
    assert len(DECLARED) == sum(len(state.transitions) for state in Lifecycle.states)
    assert sorted(re.findall(r"(\w+) --> (\w+) : (.+)", draw.lifecycle())) == DECLARED
    assert sorted(re.findall(r'(\w+) -> (\w+) \[label="(.+?)"', draw.lifecycle("dot"))) == DECLARED


def test_each_phases_events_are_those_that_the_chart_emits_there(monkeypatch):
    emitted, emit, announce = defaultdict(set), Draft.emit, Draft.announce

    def spy_on_emit(draft, event):
        emitted[draft.phase].add(event.type)
        emit(draft, event)

    def spy_on_announce(draft, entry):
        if not isinstance(entry, NoticeEntry):
            emitted[draft.phase] |= {"message_start", "message_end"}
        announce(draft, entry)

    def spy_on_progress(agent, event):
        if event.type.endswith("_update"):  # Progress passes the chart by, and keeps the phase.
            emitted[agent.phase].add(event.type)

    monkeypatch.setattr(Draft, "emit", spy_on_emit)
    monkeypatch.setattr(Draft, "announce", spy_on_announce)
    for scenario in SCENARIOS.values():
        record(scenario, spy_on_progress)
    found = {phase: kinds - set(ANY_PHASE) for phase, kinds in emitted.items()}
    assert found == {phase: set(kinds) for phase, kinds in EVENTS.items()}


def test_the_stored_sources_are_not_stale():
    assert (DIAGRAMS / "lifecycle.mmd").read_text() == draw.lifecycle("mermaid"), STALE
    assert (DIAGRAMS / "lifecycle.dot").read_text() == draw.lifecycle("dot"), STALE


def test_the_stored_picture_is_not_stale():
    """By its words and not its geometry, which changes with Graphviz's version."""
    picture = ElementTree.parse(DIAGRAMS / "lifecycle.svg")
    drawn = sorted(
        (group.findtext("{*}title"), [text.text for text in group.findall("{*}text")])
        for group in picture.findall(".//{*}g/{*}g")
    )
    wanted = [(f"{source}->{target}", [guard]) for source, target, guard in DECLARED]
    wanted += [(state.id, [state.id, *EVENTS[state.id]]) for state in Lifecycle.states]
    assert drawn == sorted([*wanted, ("start", []), ("start->idle", [])]), STALE


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_it():
    assert draw.render(draw.lifecycle("dot"), "png").startswith(b"\x89PNG")


def test_an_unknown_language_is_refused():
    with pytest.raises(ConfigError, match="'mermaid' or 'dot'"):
        draw.lifecycle("svg")
