"""Draws the lifecycle from the state chart that the core runs."""

import itertools
from typing import NamedTuple

from rho_fsm.core import Lifecycle
from rho_fsm.draw._graphviz import FONT, INK, MUTED, PAPER, Language, choose
from rho_fsm.draw._phases import ANY_PHASE, EVENTS

COLORS = {
    "idle": "#475569",
    "turn_start": "#4f46e5",
    "streaming": "#0369a1",
    "compacting": "#9333ea",
    "retrying": "#b45309",
    "tools_running": "#047857",
    "turn_end": "#4f46e5",
    "ended": "#475569",
}
# These phases are laid out in a straight line, in the order that a run with tools takes.
_SPINE = ("idle", "turn_start", "streaming", "tools_running", "turn_end", "ended")


class Edge(NamedTuple):
    source: str
    target: str
    guard: str


def phases() -> list[str]:
    return [state.id for state in Lifecycle.states]


def edges() -> list[Edge]:
    return [
        Edge(state.id, target.id, " and ".join(map(str, transition.cond)).replace("_", " "))
        for state in Lifecycle.states
        for transition in state.transitions
        for target in transition.targets
    ]


def spine_first() -> list[Edge]:
    """Return the edges with the spine's first, since Mermaid lays out phases in edge order."""
    return sorted(edges(), key=_on_spine, reverse=True)


def lifecycle(language: Language = "mermaid") -> str:
    """The phases, their events and the guarded transitions, as Mermaid or DOT text."""
    return choose(language, _mermaid, _dot)()


def _initial() -> str:
    return next(str(state.id) for state in Lifecycle.states if state.initial)


def _on_spine(edge: Edge) -> bool:
    return (edge.source, edge.target) in itertools.pairwise(_SPINE)


def _mermaid() -> str:
    lines = ["direction LR"]
    for phase in phases():
        lines += [f"{phase} : {text}" for text in (phase, *EVENTS[phase])]
    lines.append(f"[*] --> {_initial()}")
    lines += [f"{edge.source} --> {edge.target} : {edge.guard}" for edge in spine_first()]
    return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


def _dot() -> str:
    note = "Each phase lists its events. "
    note += f"Also, in several phases: {', '.join(ANY_PHASE)}, and the message events of notices."
    lines = [
        f'graph [rankdir=LR bgcolor="{PAPER}" pad=0.3 nodesep=0.25 ranksep=0.2 fontname="{FONT}"',
        f'       fontsize=13 fontcolor="{MUTED}" label="\\n{note}"]',
        f'node [shape=plain fontname="{FONT}"]',
        f'edge [fontname="{FONT}" fontsize=14 arrowsize=0.8]',
        f'start [shape=point width=0.14 color="{INK}" group=spine]',
        *map(_dot_node, phases()),
        f'start -> {_initial()} [color="{INK}" weight=50]',
        *map(_dot_edge, edges()),
    ]
    return "digraph lifecycle {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _dot_node(phase: str) -> str:
    color = COLORS[phase]
    rows = "".join(
        f'<tr><td><font point-size="13" color="{INK}">{event}</font></td></tr>'
        for event in EVENTS[phase]
    )
    return (
        f"{phase} [{'group=spine ' if phase in _SPINE else ''}label=<"
        f'<table border="1" cellborder="0" cellspacing="0" cellpadding="3" color="{color}">'
        f'<tr><td bgcolor="{color}" cellpadding="7"><font point-size="17" color="{PAPER}">'
        f"<b>{phase}</b></font></td></tr>{rows}</table>>]"
    )


def _dot_edge(edge: Edge) -> str:
    usual = _on_spine(edge)
    color = INK if usual else COLORS[edge.source]
    returns = any((other.target, other.source) == edge[:2] for other in edges())
    style = "weight=50 penwidth=2.2" if usual else f"weight={3 if returns else 1} penwidth=1.2"
    return (
        f'{edge.source} -> {edge.target} [label="{edge.guard}" '
        f'color="{color}" fontcolor="{color}" {style}]'
    )
