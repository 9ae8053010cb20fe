"""Writes panels of boxes and arrows as Mermaid or DOT, with every label escaped."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from rho_fsm.draw._graphviz import FONT, INK, MUTED, PAPER, Language, choose, quoted
from rho_fsm.draw._mermaid import escaped
from rho_fsm.recordings.summary import excerpt

_WIDTH = 100


class Node(NamedTuple):
    key: str  # Unique in its panel. It is never written out.
    lines: Sequence[str]
    color: str = INK
    initial: bool = False
    final: bool = False


class Arrow(NamedTuple):
    source: str
    target: str
    lines: Sequence[str] = ()
    color: str = INK
    width: float = 1.2
    dashed: bool = False


class Panel(NamedTuple):
    title: str
    nodes: Sequence[Node]
    arrows: Sequence[Arrow] = ()
    notes: Sequence[str] = ()  # Lines under the title.


def machine(
    title: str, moves: Iterable[tuple[str, str, str]], initial: str, final: Collection[str]
) -> Panel:
    """Make a panel for a state machine.

    Each move is a source, a trigger and a target. Moves between the same two states share an arrow.
    """
    triggers: dict[tuple[str, str], list[str]] = {}
    for source, trigger, target in moves:
        triggers.setdefault((source, target), []).append(trigger)
    states = dict.fromkeys([initial, *(state for pair in triggers for state in pair)])
    nodes = [Node(state, [state], INK, state == initial, state in final) for state in states]
    return Panel(title, nodes, [Arrow(*pair, lines) for pair, lines in triggers.items()])


def write(name: str, panels: Sequence[Panel], language: Language) -> str:
    """Write the panels, one above the other."""
    return choose(language, _mermaid, _dot)(name, panels)


def _ids(number: int, panel: Panel) -> dict[str, str]:
    return {node.key: f"p{number}n{index}" for index, node in enumerate(panel.nodes)}


def _mermaid(name: str, panels: Sequence[Panel]) -> str:
    def label(lines: Sequence[str]) -> str:
        return '"' + "<br>".join(escaped(excerpt(line, _WIDTH)) or " " for line in lines) + '"'

    out = []
    for number, panel in enumerate(panels):
        ids = _ids(number, panel)
        out += [f"subgraph p{number} [{label([panel.title])}]", "    direction LR"]
        if panel.notes:  # Mermaid leaves room for one line of title only.
            out.append(f"    p{number}t[{label(panel.notes)}]")
            out.append(f"    style p{number}t fill:none,stroke:none")
        for node in panel.nodes:
            own = ids[node.key]
            out.append(f"    {own}({label(node.lines)})")
            out.append(
                f"    style {own} stroke:{node.color},stroke-width:{4 if node.final else 1}px"
            )
            if node.initial:
                out.append(f'    {own}s((" ")) --> {own}')
        for arrow in panel.arrows:
            line = "-.->" if arrow.dashed else "-->"
            text = f"|{label(arrow.lines)}|" if arrow.lines else ""
            out.append(f"    {ids[arrow.source]} {line}{text} {ids[arrow.target]}")
        out += ["end", *([f"p{number - 1} ~~~ p{number}"] if number else [])]
    return "flowchart TB\n" + "".join(f"    {line}\n" for line in out)


def _dot(name: str, panels: Sequence[Panel]) -> str:
    def label(lines: Sequence[str]) -> str:
        return '"' + "\\n".join(quoted(excerpt(line, _WIDTH))[1:-1] for line in lines) + '"'

    out = [
        f'graph [rankdir=LR bgcolor="{PAPER}" pad=0.3 ranksep=0.3 fontname="{FONT}"]',
        f'node [shape=box style=rounded penwidth=1.6 fontname="{FONT}" fontcolor="{INK}"]',
        f'edge [fontname="{FONT}" fontsize=12 arrowsize=0.8]',
    ]
    for number, panel in reversed(list(enumerate(panels))):  # Graphviz stacks them upwards.
        ids, title = _ids(number, panel), label([panel.title, *panel.notes])
        out += [
            f"subgraph cluster_{number} {{",
            f'    graph [label={title} labeljust=l fontsize=16 fontcolor="{INK}"',
            '           color="#cbd5e1" style=rounded margin=14]',
        ]
        for node in panel.nodes:
            own, rings = ids[node.key], 2 if node.final else 1
            style = f'color="{node.color}" peripheries={rings}'
            out.append(f"    {own} [label={label(node.lines)} {style}]")
            if node.initial:
                out.append(f'    {own}s [shape=point width=0.12 style=filled color="{MUTED}"]')
                out.append(f'    {own}s -> {own} [color="{MUTED}"]')
        for arrow in panel.arrows:
            style = f'color="{arrow.color}" fontcolor="{arrow.color}" penwidth={arrow.width:.1f}'
            style += " style=dashed" if arrow.dashed else ""
            ends = f"{ids[arrow.source]} -> {ids[arrow.target]}"
            out.append(f"    {ends} [label={label(arrow.lines)} {style}]")
        out.append("}")
    return f"digraph {name} {{\n" + "".join(f"    {line}\n" for line in out) + "}\n"
