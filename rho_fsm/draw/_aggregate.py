"""Draws totals over all the runs of a trace: the transitions taken, and each tool's calls."""

import math
import statistics
from collections import Counter, defaultdict

from attrs import define, field

from rho_fsm import events
from rho_fsm.draw._call_life import OUTCOME_COLORS
from rho_fsm.draw._graph import Arrow, Node, Panel, write
from rho_fsm.draw._graphviz import BAD, INK, PAPER, Language
from rho_fsm.draw._lifecycle import COLORS, edges, on_spine, phases
from rho_fsm.draw._phases import PhaseFollower
from rho_fsm.draw._table import Cell, Line, Table, heading, wrapped
from rho_fsm.errors import ConfigError
from rho_fsm.outcomes import Outcome
from rho_fsm.recordings.calls import Call, Start, Status
from rho_fsm.recordings.fold import Fold
from rho_fsm.recordings.reader import Source, read_trace
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import counted, duration, excerpt

_TOOLS = 30  # The others share a row.
_LISTED = 4  # Of the tools that followed one.


def aggregate(
    source: Source, language: Language = "mermaid", *, session_id: str | None = None
) -> str:
    """All the runs of a trace or a session, or those of `session_id`, as Mermaid or DOT text."""
    totals = _Totals()
    for record in read_trace(source, partial=True):
        if session_id in (None, record.session_id):
            totals.see(record)
    if session_id is not None and not totals.sessions:
        raise ConfigError(f"the trace has no session {session_id!r}")
    totals.finish()
    return write("aggregate", [_lifecycle(totals), _runs(totals), _tools(totals)], language)


@define
class _Session:
    phases: PhaseFollower = field(factory=PhaseFollower)
    fold: Fold = field(factory=lambda: Fold(whole=True))
    in_run: bool = False
    last: str | None = None  # The tool of the run's latest call.
    open: dict[Call, None] = field(factory=dict)  # Started calls whose outcomes are not counted.


@define
class _Tool:
    outcomes: Counter[Outcome] = field(factory=Counter)
    statuses: Counter[Status] = field(factory=Counter)
    times: list[float] = field(factory=list)


class _Totals:
    """Counts the records given to `see`. Call `finish` before reading the totals.

    A call is counted in the order of tools when it starts, and in the outcomes once its batch is
    over.
    """

    def __init__(self) -> None:
        self.sessions: defaultdict[str | None, _Session] = defaultdict(_Session)
        self.runs = 0
        self.stored = False
        self.moves: Counter[tuple[str, str]] = Counter()
        # What came after each tool, and under None what came first.
        self.followed: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        self.endings: Counter[str] = Counter()
        # By the tool's name, and a remark that sets a sub-agent's calls apart.
        self.tools: defaultdict[tuple[str, str], _Tool] = defaultdict(_Tool)

    def see(self, record: Record) -> None:
        session, event = self.sessions[record.session_id], record.event
        self.stored |= record.stored
        self.moves.update(session.phases.see(event)[1])
        session.fold.see(record)
        while session.fold.steps:
            step = session.fold.steps.popleft()
            if isinstance(step, Start) and step.call not in session.open:
                session.open[step.call] = None
                if step.call.parent is None:
                    self.followed[session.last][step.call.name] += 1
                    session.last = step.call.name
        if isinstance(event, events.AgentStart):
            self._end_run(session, "no end recorded")
            self.runs, session.in_run = self.runs + 1, True
        elif isinstance(event, events.AgentEnd):
            self._end_run(session, event.reason)
        elif isinstance(event, events.MessageStart) and not session.fold.recovering:
            self._count_outcomes(session, keep_current=True)

    def finish(self) -> None:
        for session in self.sessions.values():
            self._end_run(session, "no end recorded")
            self._count_outcomes(session, keep_current=False)

    def _end_run(self, session: _Session, reason: str) -> None:
        if session.in_run:
            self.endings[reason] += 1
            self.followed[session.last]["no call" if session.last is None else "the run's end"] += 1
        session.in_run, session.last = False, None

    def _count_outcomes(self, session: _Session, keep_current: bool) -> None:
        """Count outcomes. `keep_current` skips the latest calls, which a resume may continue."""
        for call in list(session.open):
            top = call.parent or call
            if not (keep_current and session.fold.calls.get(top.id) is top):
                del session.open[call]
                tool = self.tools[call.name, "by a sub-agent" if call.parent else ""]
                tool.outcomes[call.outcome] += 1
                tool.statuses[call.status] += 1
                if call.duration_ms is not None:
                    tool.times.append(call.duration_ms)


def _lifecycle(totals: _Totals) -> Panel:
    """Only the transitions that were taken are drawn."""
    most, declared = max(totals.moves.values(), default=1), {edge[:2]: edge for edge in edges()}
    arrows = []
    for move, count in totals.moves.items():
        if edge := declared.get(move):
            lines, width = [edge.guard, f"{count:,}"], 0.8 + 2.6 * math.sqrt(count / most)
            arrows.append(Arrow(*move, lines, width=width, straight=on_spine(edge)))
        else:
            arrows.append(Arrow(*move, ["not in the chart", f"{count:,}"], BAD, dashed=True))
    title = f"Transitions in {counted(totals.runs, 'run')}"
    if totals.stored:
        title += " of a session, which keeps no retries, and whose runs are inferred"
    else:
        title += f" of {counted(len(totals.sessions), 'session')}"
    entered = {"idle", *(phase for move in totals.moves for phase in move)}
    nodes = [Node(each, [each], COLORS[each], filled=True) for each in phases() if each in entered]
    return Panel(title, nodes, arrows)


def _runs(totals: _Totals) -> Table:
    unused = [f"{a} → {b}" for a, b, _ in edges() if not totals.moves[a, b]]
    rows = [
        [heading("Began with"), Cell(_commonest(totals.followed[None], 120))],
        [heading("Ended as"), Cell(_commonest(totals.endings, 120, len(totals.endings)))],
        [heading("Never taken"), Cell(wrapped(", ".join(unused) or "none", 120, "quiet"))],
    ]
    return Table("Runs", rows)


def _tools(totals: _Totals) -> Table:
    by_use = sorted(totals.tools.items(), key=lambda item: -item[1].statuses.total())
    rows = [
        [*_tool(name, aside, tool), Cell([] if aside else _commonest(totals.followed[name], 72))]
        for (name, aside), tool in sorted(by_use[:_TOOLS], key=lambda item: item[0][1])
    ]
    if rare := [tool for _, tool in by_use[_TOOLS:]]:
        others = _Tool(
            sum((tool.outcomes for tool in rare), Counter()),
            sum((tool.statuses for tool in rare), Counter()),
            [time for tool in rare for time in tool.times],
        )
        rows.append([*_tool(counted(len(rare), "other tool"), "", others), Cell()])
    outcomes = [
        heading(outcome.replace("_", " ").capitalize())._replace(fill=color, ink=PAPER)
        for outcome, color in OUTCOME_COLORS.items()
    ]
    head = [*map(heading, ("Tool", "Calls")), *outcomes]
    head += map(heading, ("Not done", "Median", "Followed by"))
    notes = ["A session keeps no durations."] if totals.stored else []
    return Table("Tools", [head, *rows], notes) if rows else Table("No tool was called", [])


def _tool(name: str, aside: str, tool: _Tool) -> list[Cell]:
    def number(count: int, color: str = INK) -> Cell:
        return Cell([Line(f"{count:,}", "strong")] if count else [], ink=color, centred=True)

    others = [f"{n:,} {status}" for status, n in tool.statuses.most_common() if status != "done"]
    return [
        Cell([Line(excerpt(name, 60) or "(no name)", aside=aside)]),
        number(tool.statuses.total()),
        *(number(tool.outcomes[outcome], color) for outcome, color in OUTCOME_COLORS.items()),
        Cell(wrapped(", ".join(others), 36)),
        Cell(wrapped(duration(statistics.median(tool.times)) if tool.times else "")),
    ]


def _commonest(counts: Counter[str], width: int, most: int = _LISTED) -> list[Line]:
    listed = counts.most_common(most)
    rest = counts.total() - sum(count for _, count in listed)
    words = [f"{excerpt(name, 60)} ({count:,})" for name, count in listed]
    return wrapped(", ".join([*words, *([f"others ({rest:,})"] if rest else [])]), width)
