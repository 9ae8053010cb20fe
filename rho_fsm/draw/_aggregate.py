"""Draws totals over all the runs of a trace: the transitions taken, and the order of tools."""

import math
import statistics
from collections import Counter, defaultdict

from attrs import define, field

from rho_fsm import events
from rho_fsm.draw._graph import Arrow, Node, Panel, write
from rho_fsm.draw._graphviz import BAD, FAINT, INK, MUTED, Language
from rho_fsm.draw._lifecycle import COLORS, edges, phases, spine_first
from rho_fsm.draw._phases import PhaseFollower
from rho_fsm.errors import ConfigError
from rho_fsm.recordings.calls import Call
from rho_fsm.recordings.fold import Fold
from rho_fsm.recordings.reader import Record, Source, read_trace
from rho_fsm.recordings.summary import counted, duration

# With more than these, Graphviz is slow, Mermaid refuses, and the picture is unreadable.
_TOOLS, _ARROWS = 30, 120
# Node keys. Those of tools and endings have a prefix, so they cannot clash with these.
_START, _OTHERS = "start", "others"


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
    return write("aggregate", [_lifecycle(totals), _tools(totals)], language)


@define
class _Session:
    phases: PhaseFollower = field(factory=PhaseFollower)
    batch: Fold = field(factory=Fold)
    last: str | None = None  # The node that the run has reached, or None outside a run.
    counted: dict[Call, None] = field(factory=dict)  # The started calls of the latest reply.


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
        self.followed: Counter[tuple[str, str]] = Counter()
        self.outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.times: defaultdict[str, list[float]] = defaultdict(list)

    def see(self, record: Record) -> None:
        session, event = self.sessions[record.session_id], record.event
        self.stored |= record.stored
        self.moves.update(session.phases.see(event)[1])
        call = session.batch.see(record)
        if isinstance(event, events.AgentStart):
            self._end_run(session, "no end recorded")
            self.runs, session.last = self.runs + 1, _START
        elif isinstance(event, events.AgentEnd):
            self._end_run(session, event.reason)
        elif isinstance(event, events.MessageStart) and not session.batch.recovering:
            self._count_outcomes(session, keep_current=True)
        elif call and isinstance(event, events.ToolExecutionStart) and call not in session.counted:
            session.counted[call] = None
            self.followed[session.last or _START, f"tool {call.name}"] += 1
            session.last = f"tool {call.name}"

    def finish(self) -> None:
        for session in self.sessions.values():
            self._end_run(session, "no end recorded")
            self._count_outcomes(session, keep_current=False)

    def _end_run(self, session: _Session, reason: str) -> None:
        if session.last is not None:
            self.followed[session.last, f"end {reason}"] += 1
        session.last = None

    def _count_outcomes(self, session: _Session, keep_current: bool) -> None:
        """Count outcomes. `keep_current` skips the latest calls, which a resume may continue."""
        for call in list(session.counted):
            if not (keep_current and session.batch.calls.get(call.id) is call):
                del session.counted[call]
                self.outcomes[f"tool {call.name}"][call.status] += 1
                if call.duration_ms is not None:
                    self.times[f"tool {call.name}"].append(call.duration_ms)


def _lifecycle(totals: _Totals) -> Panel:
    most = max(totals.moves.values(), default=1)
    arrows = []
    for source, target, guard in spine_first():
        count = totals.moves[source, target]
        lines = [guard, f"{count:,}"]
        arrows.append(Arrow(source, target, lines, INK if count else FAINT, _width(count, most)))
    declared = {edge[:2] for edge in edges()}
    arrows += [
        Arrow(*move, ["not in the chart", f"{count:,}"], BAD, dashed=True)
        for move, count in totals.moves.items()
        if move not in declared
    ]
    title = f"Transitions in {counted(totals.runs, 'run')}"
    if totals.stored:
        title += " of a session, which keeps no retries, and whose runs are inferred"
    else:
        title += f" of {counted(len(totals.sessions), 'session')}"
    return Panel(title, [Node(phase, [phase], COLORS[phase]) for phase in phases()], arrows)


def _tools(totals: _Totals) -> Panel:
    by_use = sorted(totals.outcomes, key=lambda tool: -totals.outcomes[tool].total())
    shown, rare = by_use[:_TOOLS], set(by_use[_TOOLS:])
    nodes = [Node(_START, ["start", counted(totals.runs, "run")], MUTED)]
    nodes += [_tool(tool, tool.removeprefix("tool "), [tool], totals) for tool in shown]
    if rare:
        nodes.append(_tool(_OTHERS, counted(len(rare), "other tool"), by_use[_TOOLS:], totals))
    followed: Counter[tuple[str, str]] = Counter()
    endings: Counter[str] = Counter()
    for (source, target), count in totals.followed.items():
        followed[_OTHERS if source in rare else source, _OTHERS if target in rare else target] += (
            count
        )
        if target.startswith("end "):
            endings[target] += count
    for ending, count in endings.items():
        lines = [ending.removeprefix("end "), counted(count, "run")]
        nodes.append(Node(ending, lines, BAD if ending == "end error" else MUTED, final=True))

    most = max(followed.values(), default=1)
    arrows = [
        Arrow(*pair, [f"{count:,}"], width=_width(count, most))
        for pair, count in followed.most_common(_ARROWS)
    ]
    title = "Which tool followed which"
    if len(followed) > _ARROWS:
        title += f" (the {_ARROWS} commonest of {len(followed):,} pairs)"
    return Panel(title + (". A session keeps no durations" if totals.stored else ""), nodes, arrows)


def _tool(key: str, title: str, tools: list[str], totals: _Totals) -> Node:
    outcomes: Counter[str] = sum((totals.outcomes[tool] for tool in tools), Counter())
    times = [time for tool in tools for time in totals.times[tool]]
    lines = [title or "(no name)", counted(outcomes.total(), "call")]
    lines += [f"{n:,} {status}" for status, n in sorted(outcomes.items()) if status != "done"]
    lines += [f"median {duration(statistics.median(times))}"] if times else []
    return Node(
        key, lines, BAD if outcomes["failed"] + outcomes["interrupted"] else COLORS["tools_running"]
    )


def _width(count: int, most: int) -> float:
    return 0.8 + 2.6 * math.sqrt(count / most)
