"""Writes tables, and panels of boxes and arrows, as Mermaid or DOT, with every label escaped."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rho_fsm.draw._graphviz import FONT, INK, LINE, MUTED, PAPER, Language, choose, quoted
from rho_fsm.draw._mermaid import escaped
from rho_fsm.draw._table import Table, dot_caption, mermaid_label
from rho_fsm.recordings.summary import excerpt

_WIDTH = 100


class Node(NamedTuple):
    key: str  # Unique in its panel. It is never written out.
    lines: Sequence[str]
    color: str = INK
    initial: bool = False
    filled: bool = False


class Arrow(NamedTuple):
    source: str
    target: str
    lines: Sequence[str] = ()
    color: str = INK
    width: float = 1.2
    dashed: bool = False
    straight: bool = False  # It is on the usual way, which is laid out in a line.
    back: bool = False  # Its target is to stand on the left.


class Panel(NamedTuple):
    title: str
    nodes: Sequence[Node]
    arrows: Sequence[Arrow] = ()
    beside: bool = False  # In DOT it stands to the right of the panel before it, and not below.


def arrows_of(moves: Iterable[tuple[str, str, str]]) -> list[Arrow]:
    """Each move is a source, a trigger and a target. Those between two states share an arrow."""
    triggers: dict[tuple[str, str], list[str]] = {}
    for source, trigger, target in moves:
        triggers.setdefault((source, target), []).append(trigger)
    return [Arrow(*pair, lines) for pair, lines in triggers.items()]


def write(name: str, parts: Sequence[Panel | Table], language: Language) -> str:
    """Write the parts, one above the other. The tables come either before all panels, or after."""
    return choose(language, _mermaid, _dot)(name, parts)


def _ids(number: int, panel: Panel) -> dict[str, str]:
    return {node.key: f"p{number}n{index}" for index, node in enumerate(panel.nodes)}


def _mermaid(name: str, parts: Sequence[Panel | Table]) -> str:
    out: list[str] = []
    for number, part in enumerate(parts):
        if isinstance(part, Table):
            out.append(f"p{number}[{mermaid_label(part)}]")
            out.append(f"style p{number} fill:{PAPER},color:{INK},stroke:none")
        else:
            out += _mermaid_panel(number, part)
        out += [f"p{number - 1} ~~~ p{number}"] if number else []
    return "flowchart TB\n" + "".join(f"    {line}\n" for line in out)


def _mermaid_panel(number: int, panel: Panel) -> Iterator[str]:
    def label(lines: Sequence[str]) -> str:
        return '"' + "<br>".join(escaped(excerpt(line, _WIDTH)) or " " for line in lines) + '"'

    ids = _ids(number, panel)
    yield from (f"subgraph p{number} [{label([panel.title])}]", "    direction LR")
    for node in panel.nodes:
        own = ids[node.key]
        fill = f"fill:{node.color},color:{PAPER}," if node.filled else ""
        yield f"    {own}({label(node.lines)})"
        yield f"    style {own} {fill}stroke:{node.color}"
        if node.initial:
            yield f'    {own}s((" ")) --> {own}'
    for arrow in sorted(panel.arrows, key=lambda arrow: not arrow.straight):
        line = "-.->" if arrow.dashed else "==>" if arrow.straight else "-->"
        text = f"|{label(arrow.lines)}|" if arrow.lines else ""
        yield f"    {ids[arrow.source]} {line}{text} {ids[arrow.target]}"
    yield from ("end", f"style p{number} fill:none,stroke:{LINE}")


def _dot(name: str, parts: Sequence[Panel | Table]) -> str:
    out = [
        f'graph [rankdir=LR bgcolor="{PAPER}" pad=0.3 fontname="{FONT}"',
        "       newrank=true ranksep=0.2 nodesep=0.35]",
        f'node [shape=box style=rounded penwidth=1.6 fontname="{FONT}" fontcolor="{INK}"]',
        f'edge [fontname="{FONT}" fontsize=13 arrowsize=0.8]',
    ]
    for number, part in reversed(list(enumerate(parts))):  # Graphviz stacks them upwards.
        if isinstance(part, Panel):
            out += _dot_panel(number, part)
    for number, (before, part) in enumerate(itertools.pairwise(parts)):
        if isinstance(before, Panel) and isinstance(part, Panel) and part.beside:
            inner = {arrow.target if arrow.back else arrow.source for arrow in before.arrows}
            left = " ".join(own for key, own in _ids(number, before).items() if key not in inner)
            out.append(f"{{{left}}} -> p{number + 1}n0 [style=invis weight=0]")
    if tables := [part for part in parts if isinstance(part, Table)]:
        out.append(dot_caption(tables, on_top=isinstance(parts[0], Table)))
    return f"digraph {name} {{\n" + "".join(f"    {line}\n" for line in out) + "}\n"


def _dot_panel(number: int, panel: Panel) -> Iterator[str]:
    def label(lines: Sequence[str]) -> str:
        return quoted(*(excerpt(line, _WIDTH) for line in lines))

    ids, title = _ids(number, panel), label([panel.title])
    in_line = {end for arrow in panel.arrows if arrow.straight for end in arrow[:2]}
    yield f"subgraph cluster_{number} {{"
    yield f'    graph [label={title} labeljust=l fontsize=16 fontcolor="{INK}"'
    yield f'           color="{LINE}" style=rounded margin=14]'
    for node in panel.nodes:
        own, group = ids[node.key], f" group=line{number}" if node.key in in_line else ""
        style = f'color="{node.color}"{group}'
        style += f' style="rounded,filled" fontcolor="{PAPER}"' if node.filled else ""
        yield f"    {own} [label={label(node.lines)} {style}]"
        if node.initial:
            yield f'    {own}s [shape=point width=0.12 style=filled color="{MUTED}"]'
            yield f'    {own}s -> {own} [color="{MUTED}"]'
    for arrow in panel.arrows:
        style = f'color="{arrow.color}" fontcolor="{arrow.color}" penwidth={arrow.width:.1f}'
        style += " style=dashed" if arrow.dashed else ""
        style += " weight=50" if arrow.straight else ""
        style += " dir=back" if arrow.back else ""
        left, right = (arrow.target, arrow.source) if arrow.back else (arrow.source, arrow.target)
        yield f"    {ids[left]} -> {ids[right]} [label={label(arrow.lines)} {style}]"
    yield "}"
