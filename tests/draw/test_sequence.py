import itertools
import shutil
from xml.etree import ElementTree

import pytest

from rho_fsm import draw
from rho_fsm.errors import ConfigError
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
    assert "Note over Agent: recovers unanswered calls" in drawn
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


def test_markup_cannot_reach_mermaid():
    texts = [line.partition(": ")[2] for line in lines(as_file(record(markup)))]
    assert not set("<>%$&`{\\:\x1b\x00") & set("".join(texts))
    assert any("#60;/script#62;" in text for text in texts)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_markup_stays_text_in_a_picture():
    picture = draw.render(draw.sequence(as_file(record(markup)), "dot"), "svg")
    texts = [text.text for text in ElementTree.fromstring(picture).findall(".//{*}text")]
    for wanted in MARKUP:
        assert any(text.startswith(wanted) for text in texts), wanted
