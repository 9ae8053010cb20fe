"""One run as a sequence diagram."""

from rho_fsm.draw._exchanges import AGENT, MODEL, USER, Exchange, Run, read_run
from rho_fsm.draw._graphviz import FONT, INK, MUTED, PAPER, Language, choose, quoted
from rho_fsm.draw._lifecycle import COLORS
from rho_fsm.draw._mermaid import escaped
from rho_fsm.recordings.reader import Source

_ARROWS = {"ask": "->>", "answer": "-->>", "failure": "--x"}
_STROKES = {
    "ask": f'color="{INK}"',
    "answer": f'color="{INK}" style=dashed arrowhead=vee',
    "failure": 'color="#b91c1c" style=dashed arrowhead=tee',
}
_LANE_COLORS = {USER: COLORS["idle"], AGENT: COLORS["turn_start"], MODEL: COLORS["streaming"]}
_ROW, _CHARACTER = 32, 6.6  # Points.


def sequence(
    source: Source, language: Language = "mermaid", *, run: int = 1, session_id: str | None = None
) -> str:
    """A run of a trace as Mermaid or DOT text. Runs count from 1, in `session_id` if given."""
    return choose(language, _mermaid, _dot)(read_run(source, run, session_id))


def _mermaid(run: Run) -> str:
    lines = [f"participant {lane} as {escaped(title)}" for lane, title in run.lanes.items()]
    for kind, source, target, text in run.exchanges:
        if kind != "note":
            lines.append(f"{source}{_ARROWS[kind]}{target}: {escaped(text)}")
        else:
            over = source if source == target else f"{source},{target}"
            lines.append(f"Note over {over}: {escaped(text)}")
    return "sequenceDiagram\n" + "".join(f"    {line}\n" for line in lines)


def _dot(run: Run) -> str:
    """Write DOT with explicit positions, since Graphviz has no sequence diagrams."""
    exchanges, places = run.exchanges, _places(run)
    lines = [
        f'graph [layout=neato inputscale=72 outputorder=edgesfirst bgcolor="{PAPER}" pad=0.3]',
        f'node [shape=point width=0 style=invis fontname="{FONT}" fontsize=12]',
        "edge [arrowsize=0.7]",
    ]
    for lane, title in run.lanes.items():
        color = _LANE_COLORS.get(lane, COLORS["tools_running"])
        lines += [
            f"{lane} [{_at(places[lane], -0.4)} {_box(title, color, PAPER)} fontsize=14]",
            f"{lane}_end [{_at(places[lane], len(exchanges) + 0.7)}]",
            f'{lane} -> {lane}_end [dir=none color="#cbd5e1"]',
        ]
    for row, exchange in enumerate(exchanges, 1):
        lines += _dot_row(row, exchange, places[exchange.source], places[exchange.target])
    return "digraph sequence {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _places(run: Run) -> dict[str, float]:
    """Place each lane far enough from the earlier ones to fit the texts between them."""
    places: dict[str, float] = {}
    for lane in run.lanes:
        wanted = [max(places.values(), default=-150) + 150]
        for _, source, target, text in run.exchanges:
            other = {source: target, target: source}.get(lane)
            if other in places:
                wanted.append(places[other] + len(text) * _CHARACTER + 30)
        places[lane] = max(wanted)
    return places


def _dot_row(row: int, exchange: Exchange, start: float, end: float) -> list[str]:
    middle = (start + end) / 2
    if exchange.kind == "note":
        fill = "#fef3c7" if start == end else "#e0e7ff"
        box = _box(exchange.text, fill, INK)
        return [f"note{row} [{_at(middle, row - 0.15)} {box} width={abs(end - start) / 72:.2f}]"]
    color = INK if exchange.kind == "ask" else MUTED
    text = f'shape=plain style=solid fontcolor="{color}" label={quoted(exchange.text)}'
    return [
        f"from{row} [{_at(start, row)}]",
        f"to{row} [{_at(end, row)}]",
        f"text{row} [{_at(middle, row - 0.3)} {text}]",
        f"from{row} -> to{row} [{_STROKES[exchange.kind]}]",
    ]


def _at(x: float, row: float) -> str:
    return f'pos="{x:.0f},{-row * _ROW:.0f}!"'


def _box(text: str, fill: str, ink: str) -> str:
    style = f'shape=box style="filled,rounded" height=0.28 color="{fill}" fontcolor="{ink}"'
    return f"{style} label={quoted(text)}"
