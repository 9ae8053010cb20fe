"""One run as a sequence diagram."""

import itertools

from rho_fsm.draw._counterexample import exchanges_of
from rho_fsm.draw._exchange import AGENT, MODEL, USER, Row, laid_out
from rho_fsm.draw._graphviz import BAD, FONT, INK, LINE, MUTED, PAPER, Language, choose, quoted
from rho_fsm.draw._lifecycle import COLORS
from rho_fsm.draw._mermaid import escaped
from rho_fsm.draw._run_exchanges import read_run
from rho_fsm.recordings.reader import Source
from rho_fsm.verify import Counterexample

_ARROWS = {"ask": "->>", "answer": "-->>", "failure": "--x"}
_STROKES = {
    "ask": f'color="{INK}"',
    "answer": f'color="{INK}" style=dashed arrowhead=vee',
    "failure": f'color="{BAD}" style=dashed arrowhead=tee',
}
_LANE_COLORS = {USER: COLORS["idle"], AGENT: COLORS["turn_start"], MODEL: COLORS["streaming"]}
_KEPT = 150  # Exchanges at each end of a long run.
_MERMAID_LIMIT = 50_000  # It refuses a diagram of more characters.
_LINE, _GAP, _CHARACTER = 14, 17, 6.6  # Points.


def sequence(
    source: Source | Counterexample,
    language: Language = "mermaid",
    *,
    run: int = 1,
    session_id: str | None = None,
) -> str:
    """A run of a trace or a session, or a counterexample from `verify`, as Mermaid or DOT text.

    Runs count from 1, in `session_id` if that is given.
    """
    write = choose(language, _mermaid, _dot)
    if isinstance(source, Counterexample):
        exchanges = exchanges_of(source)
    else:
        exchanges = read_run(source, run, session_id)
    kept = _KEPT
    while len(text := write(*laid_out(exchanges, kept))) > _MERMAID_LIMIT and write is _mermaid:
        kept //= 2
    return text


def _mermaid(lanes: dict[str, str], rows: list[Row]) -> str:
    lines = [f"participant {lane} as {escaped(title)}" for lane, title in lanes.items()]
    for kind, source, target, texts in rows:
        text = "<br>".join(map(escaped, texts))
        if kind in _ARROWS:
            lines.append(f"{source}{_ARROWS[kind]}{target}: {text}")
        else:
            over = source if source == target else f"{source},{target}"
            lines.append(f"Note over {over}: {text}")
    return "sequenceDiagram\n" + "".join(f"    {line}\n" for line in lines)


def _dot(lanes: dict[str, str], rows: list[Row]) -> str:
    """Write DOT with explicit positions, since Graphviz has no sequence diagrams."""
    places = _places(lanes, rows)
    depths = list(itertools.accumulate((_GAP + _LINE * len(row.lines) for row in rows), initial=20))
    lines = [
        f'graph [layout=neato inputscale=72 outputorder=edgesfirst bgcolor="{PAPER}" pad=0.3]',
        f'node [shape=point width=0 style=invis fontname="{FONT}" fontsize=12]',
        "edge [arrowsize=0.7]",
    ]
    for lane, title in lanes.items():
        color = _LANE_COLORS.get(lane, COLORS["tools_running"])
        lines += [
            f"{lane} [{_at(places[lane], 0)} {_box([title], color, PAPER)} fontsize=14]",
            f"{lane}_end [{_at(places[lane], depths[-1] + _GAP)}]",
            f'{lane} -> {lane}_end [dir=none color="{LINE}"]',
        ]
    for number, row in enumerate(rows, 1):
        lines += _dot_row(number, row, places[row.source], places[row.target], depths[number])
    return "digraph sequence {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _places(lanes: dict[str, str], rows: list[Row]) -> dict[str, float]:
    """Place each lane far enough from the earlier ones to fit the titles and texts between them."""
    places: dict[str, float] = {USER: 0}
    for before, lane in itertools.pairwise(lanes):
        titles = len(lanes[before] + lanes[lane]) * _CHARACTER * 0.65
        wanted = [places[before] + max(titles + 40, 100)]
        for _, source, target, texts in rows:
            other = {source: target, target: source}.get(lane)
            if other in places:
                wanted.append(places[other] + max(map(len, texts)) * _CHARACTER + 30)
        places[lane] = max(wanted)
    return places


def _dot_row(number: int, row: Row, start: float, end: float, depth: float) -> list[str]:
    """`depth` is that of the row's lower edge, where its arrow runs."""
    above = _at((start + end) / 2, depth - _LINE * len(row.lines) / 2 - 3)
    if row.kind not in _STROKES:
        fill = "#fee2e2" if row.kind == "refusal" else "#fef3c7" if start == end else "#e0e7ff"
        width = abs(end - start) / 72
        return [f"note{number} [{above} {_box(row.lines, fill, INK)} width={width:.2f}]"]
    color = {"ask": INK, "failure": BAD}.get(row.kind, MUTED)
    text = f'shape=plain style=filled fillcolor="{PAPER}" fontcolor="{color}"'
    return [
        f"from{number} [{_at(start, depth)}]",
        f"to{number} [{_at(end, depth)}]",
        f"text{number} [{above} {text} label={quoted(*row.lines)}]",
        f"from{number} -> to{number} [{_STROKES[row.kind]}]",
    ]


def _at(x: float, depth: float) -> str:
    return f'pos="{x:.0f},{-depth:.0f}!"'


def _box(lines: list[str], fill: str, ink: str) -> str:
    style = f'shape=box style="filled,rounded" height=0.28 color="{fill}" fontcolor="{ink}"'
    return f"{style} label={quoted(*lines)}"
