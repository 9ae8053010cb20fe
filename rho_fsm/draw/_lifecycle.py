"""Draws the lifecycle from the state chart that the core runs."""

import inspect
import itertools
from typing import NamedTuple

from rho_fsm.core import EMITTED_ANYWHERE, EMITTED_IN, Lifecycle
from rho_fsm.draw._graphviz import BAD, FONT, INK, PAPER, Language, choose
from rho_fsm.draw._mermaid import escaped
from rho_fsm.draw._table import Cell, Table, dot_caption, wrapped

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
_HALT = "must halt"  # The way out of each phase for a stop or a failure, which is drawn in red.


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


def events_of(phase: str) -> list[str]:
    return list(dict.fromkeys(event.type for event, _ in EMITTED_IN[phase]))


def key() -> dict[str, str]:
    """What each guard means, from its own docstring, by the guard's name."""
    return {
        str(guard).replace("_", " "): (inspect.getdoc(guard.func) or "").partition("\n")[0]
        for state in Lifecycle.states
        for transition in state.transitions
        for guard in transition.cond
    }


def _spine_first() -> list[Edge]:
    """Return the edges with the spine's first, since Mermaid lays out phases in edge order."""
    return sorted(edges(), key=on_spine, reverse=True)


def lifecycle(language: Language = "mermaid") -> str:
    """The phases, their events and the guarded transitions, as Mermaid or DOT text."""
    return choose(language, _mermaid, _dot)()


def _initial() -> str:
    return next(str(state.id) for state in Lifecycle.states if state.initial)


def on_spine(edge: Edge) -> bool:
    return (edge.source, edge.target) in itertools.pairwise(_SPINE)


def _mermaid() -> str:
    lines = ["direction LR"]
    for phase in phases():
        lines += [f"{phase} : {text}" for text in (phase, *events_of(phase))]
    lines.append(f"[*] --> {_initial()}")
    lines += [f"{edge.source} --> {edge.target} : {edge.guard}" for edge in _spine_first()]
    meanings = [f"{guard} = {meaning}" for guard, meaning in key().items()]
    lines += [f"key : {escaped(text)}" for text in ("The guards", *meanings)]
    return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


def _dot() -> str:
    lines = [
        f'graph [rankdir=LR bgcolor="{PAPER}" pad=0.3 nodesep=0.25 ranksep=0.2 fontname="{FONT}"]',
        f'node [shape=plain fontname="{FONT}"]',
        f'edge [fontname="{FONT}" fontsize=14 arrowsize=0.8]',
        dot_caption([_key_table()], on_top=False, size=14),
        f'start [shape=point width=0.14 color="{INK}" group=spine]',
        *map(_dot_node, phases()),
        f'start -> {_initial()} [color="{INK}" weight=50]',
        *map(_dot_edge, edges()),
    ]
    return "digraph lifecycle {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _key_table() -> Table:
    entries = [
        [
            Cell(wrapped(guard, look="strong"), ink=BAD if guard == _HALT else INK),
            Cell(wrapped(meaning, 88)),
        ]
        for guard, meaning in key().items()
    ]
    half = (len(entries) + 1) // 2
    pairs = itertools.zip_longest(entries[:half], entries[half:], fillvalue=[Cell(), Cell()])
    anywhere = dict.fromkeys(f"{kind}s" if kind else event.type for event, kind in EMITTED_ANYWHERE)
    note = f"Each phase lists its own events. Several phases have these: {', '.join(anywhere)}."
    return Table("The guards", [[*left, *right] for left, right in pairs], [note])


def _dot_node(phase: str) -> str:
    color = COLORS[phase]
    rows = "".join(
        f'<tr><td><font point-size="13" color="{INK}">{event}</font></td></tr>'
        for event in events_of(phase)
    )
    return (
        f"{phase} [{'group=spine ' if phase in _SPINE else ''}label=<"
        f'<table border="1" cellborder="0" cellspacing="0" cellpadding="3" color="{color}">'
        f'<tr><td bgcolor="{color}" cellpadding="7"><font point-size="17" color="{PAPER}">'
        f"<b>{phase}</b></font></td></tr>{rows}</table>>]"
    )


def _dot_edge(edge: Edge) -> str:
    usual = on_spine(edge)
    color = INK if usual else BAD if edge.guard == _HALT else COLORS[edge.source]
    returns = any((other.target, other.source) == edge[:2] for other in edges())
    style = "weight=50 penwidth=2.2" if usual else f"weight={3 if returns else 1} penwidth=1.2"
    return (
        f'{edge.source} -> {edge.target} [label="{edge.guard}" '
        f'color="{color}" fontcolor="{color}" {style}]'
    )
