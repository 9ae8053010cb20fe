import re
import shutil

import pytest

from rho_fsm import draw
from rho_fsm.core import Lifecycle
from rho_fsm.errors import ConfigError
from tests.draw.reading import tables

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


def test_the_key_explains_every_guard_in_its_own_words():
    meanings = {
        guard.func.__name__.replace("_", " "): guard.func.on_draft.__doc__
        for state in Lifecycle.states
        for transition in state.transitions
        for guard in transition.cond
    }
    assert all(meanings.values()), "a guard needs a docstring, which the diagram's key shows"
    (table,) = tables(draw.lifecycle("dot")).values()
    drawn = {row[at]: row[at + 1] for row in table[:-1] for at in (0, 2) if row[at]}
    assert drawn == {name: text.splitlines()[0] for name, text in meanings.items()}
    assert all(f"key : {name} = " in draw.lifecycle() for name in meanings)
    assert "stop" in drawn["must halt"] and "failed" in drawn["must halt"]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_it():
    assert draw.render(draw.lifecycle("dot"), "png").startswith(b"\x89PNG")


def test_an_unknown_language_is_refused():
    with pytest.raises(ConfigError, match="'mermaid' or 'dot'"):
        draw.lifecycle("svg")
