"""The rows of a sequence diagram, and the lanes that they run between."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from rho_fsm.recordings.summary import excerpt

USER, AGENT, MODEL = "User", "Agent", "Model"

# The first three are arrows. A refusal is a note, because the call reached nobody.
Kind: TypeAlias = Literal["ask", "answer", "failure", "note", "refusal"]

_TOOL_LANES = 24
_ARROW_WIDTH, _NOTE_WIDTH = 60, 100  # In characters.


class ToolLane(NamedTuple):
    name: str
    inner: bool = False  # A sub-agent called a tool that has the name of its own lane.


Lane: TypeAlias = str | ToolLane


class Exchange(NamedTuple):
    kind: Kind
    source: Lane
    target: Lane
    text: str
    more: str = ""  # A second line.


class Row(NamedTuple):
    """An exchange as it is drawn: between lanes' ids, in short and printable lines."""

    kind: Kind
    source: str
    target: str
    lines: list[str]


def note(lane: Lane, text: str, more: str = "") -> Exchange:
    return Exchange("note", lane, lane, text, more)


def banner(text: str, more: str = "") -> Exchange:
    return Exchange("note", USER, MODEL, text, more)


def laid_out(exchanges: Sequence[Exchange], kept: int) -> tuple[dict[str, str], list[Row]]:
    """The lanes' titles by their ids, and the rows. A long run has `kept` at each end."""
    if (left_out := len(exchanges) - 2 * kept) > 0:
        gap = banner(f"{left_out:,} steps left out")
        exchanges = [*exchanges[:kept], gap, *exchanges[-kept:]]
    titles = {lane: lane for lane in (USER, AGENT, MODEL)}
    ids: dict[Lane, str] = {lane: lane for lane in titles}
    for lane in (lane for each in exchanges for lane in (each.source, each.target)):
        if isinstance(lane, ToolLane) and lane not in ids:
            number = len(ids) - 2
            ids[lane] = f"Tool{number}" if number <= _TOOL_LANES else "Tools"
            name = excerpt(lane.name, 40) or "(no name)"
            titles[ids[lane]] = name if number <= _TOOL_LANES else "other tools"
    rows = []
    for kind, source, target, text, more in exchanges:
        width = _NOTE_WIDTH if kind in ("note", "refusal") else _ARROW_WIDTH
        lines = [excerpt(text, width) or "(empty)", *filter(None, [excerpt(more, width)])]
        rows.append(Row(kind, ids[source], ids[target], lines))
    return titles, rows
