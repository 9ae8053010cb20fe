"""The life of a tool call, drawn from the table that the core follows.

One graph of that table is a tangle, so the usual way has a panel, and so has each kind of detour.
"""

import itertools

from rho_fsm.core import CALL_LIFE, CallTransition
from rho_fsm.draw._graph import Arrow, Node, Panel, arrows_of, write
from rho_fsm.draw._graphviz import ATTENTION, BAD, GOOD, INK, MUTED, Language
from rho_fsm.draw._table import wrapped
from rho_fsm.outcomes import Outcome

OUTCOME_COLORS: dict[Outcome, str] = {"took_effect": GOOD, "no_effect": MUTED, "unknown": ATTENTION}

_OUTCOMES: dict[Outcome, list[str]] = {
    "took_effect": ["it gave a result"],
    "no_effect": ["it never started,", "or the tool said so"],
    "unknown": ["it raised, timed out", "or was interrupted"],
}
_DOING = {
    "checking": "schema and hook",
    "asking": "waits for a person",
    "ready": "waits its turn",
    "judging": "conditions run",
    "reserving": "asks for a place",
    "settling": "reports its end",
    "suspended": "waits for an answer",
}
_NOT_RUN = "invalid, blocked, denied, against a rule, expired or stopped"
_USUAL_WAY = ("new", "checking", "checked", "ready", "running", "done")
_ORDER = (  # From left to right.
    *("new", "checking", "checked", "judging", "reserving", "asking", "ready", "running"),
    *("suspended", "done", "settling"),
)
_USUAL = "The life of a tool call"
_RULED = "Conditions, and the say of a ledger or a parent agent"
_OUTSIDE = "External tools and nested agents"
_RECOVERED = "After a pause or a crash"


def calls(format: Language = "mermaid") -> str:
    """A tool call's states, and what moves it between them, as Mermaid or DOT text."""
    moves: dict[str, list[CallTransition]] = {_USUAL: [], _RULED: [], _OUTSIDE: [], _RECOVERED: []}
    for move in CALL_LIFE:
        if move.trigger != "refuse":
            moves[_title(move)].append(move)
    usual, *detours = (_panel(title, own) for title, own in moves.items())
    return write("calls", [_with_endings(usual), *detours], format)


def _title(move: CallTransition) -> str:
    ends = {move.source, move.target}
    if move.source == "new" and move.target != "checking":
        return _RECOVERED
    if ends & {"judging", "reserving", "settling"}:
        return _RULED
    return _OUTSIDE if "suspended" in ends else _USUAL


def _panel(title: str, moves: list[CallTransition]) -> Panel:
    states = dict.fromkeys(state for move in moves for state in (move.source, move.target))
    # A state is explained where it first appears. In a detour, the others are grey.
    known = () if title == _USUAL else (*_USUAL_WAY, "asking") if title != _RECOVERED else states
    nodes = [
        Node(state, [state], MUTED)
        if state in known
        else Node(state, [state, *filter(None, [_DOING.get(state)])], INK, state == "new")
        for state in states
    ]
    arrows = []
    for arrow in arrows_of(moves):
        is_usual = arrow[:2] in itertools.pairwise(_USUAL_WAY)
        back = _ORDER.index(arrow.source) > _ORDER.index(arrow.target)
        arrows.append(arrow._replace(straight=is_usual, width=2.2 if is_usual else 1.2, back=back))
    return Panel(title, nodes, arrows, beside=title in (_OUTSIDE, _RECOVERED))


def _with_endings(usual: Panel) -> Panel:
    """Add the outcomes to `done`, and one arrow for all the states that can refuse a call."""
    outcomes = [
        Node(key, [key.replace("_", " ").upper(), *lines], OUTCOME_COLORS[key], filled=True)
        for key, lines in _OUTCOMES.items()
    ]
    fan = [Arrow("done", each.key, color=each.color, dashed=True) for each in outcomes]
    sources = [move.source for move in CALL_LIFE if move.trigger == "refuse"]
    lines = [line.text for line in wrapped(f"{_NOT_RUN}, while {', '.join(sources)}", 30)]
    refusal = Arrow("refusing", "done", ["refuse"], BAD)
    nodes = [*usual.nodes, *reversed(outcomes), Node("refusing", lines, BAD)]
    return Panel(usual.title, nodes, [*usual.arrows, refusal, *fan])
