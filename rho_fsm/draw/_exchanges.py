"""Reads one run of a trace as exchanges between the user, the agent, the model and the tools."""

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rho_fsm import events
from rho_fsm.entries import MessageEntry, NoticeEntry
from rho_fsm.errors import ConfigError
from rho_fsm.messages import AssistantMessage, UserMessage
from rho_fsm.recordings.reader import Source, read_trace
from rho_fsm.recordings.record import is_recovery
from rho_fsm.recordings.summary import attachments, excerpt, reply_summary, signature

USER, AGENT, MODEL = "User", "Agent", "Model"
_TOOL_LANES = 5
# Exchanges kept at each end of a long run. Mermaid refuses a diagram of over 50,000 characters.
_KEPT = 150
_WIDTH = 60
_FROM_A_SESSION = "from a session: no retries, and runs are inferred"


class Exchange(NamedTuple):
    kind: Literal["ask", "answer", "failure", "note"]
    source: str
    target: str
    text: str


class Run:
    """Collects a run's exchanges. Once `_head` is full, `_tail` keeps only the latest ones."""

    def __init__(self) -> None:
        self.lanes = {lane: lane for lane in (USER, AGENT, MODEL)}  # Titles, by lane id.
        self._tools: dict[str, str] = {}
        self._head: list[Exchange] = []
        self._tail: deque[Exchange] = deque(maxlen=_KEPT)
        self._count = self._turn = 0
        self._recovering = False

    @property
    def exchanges(self) -> list[Exchange]:
        left_out = self._count - len(self._head) - len(self._tail)
        gap = [Exchange("note", USER, MODEL, f"{left_out:,} steps left out")] if left_out else []
        return [*self._head, *gap, *self._tail]

    def see(self, event: events.Event | None) -> None:
        for exchange in self._exchanges_of(event):
            self.add(exchange)

    def add(self, exchange: Exchange) -> None:
        self._count += 1
        kept = self._head if len(self._head) < _KEPT else self._tail
        kept.append(exchange._replace(text=excerpt(exchange.text, _WIDTH) or "(empty)"))

    def _exchanges_of(self, event: events.Event | None) -> Iterator[Exchange]:
        match event:
            case events.TurnStart():
                self._turn += 1
                yield Exchange("note", USER, MODEL, f"turn {self._turn}")
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply)):
                self._recovering = is_recovery(reply)
                if not self._recovering:
                    yield Exchange("ask", AGENT, MODEL, f"request ({reply.model or 'model'})")
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                if self._recovering:
                    yield Exchange("note", AGENT, AGENT, "recovers unanswered calls")
                else:
                    kind: Literal["failure", "answer"] = "failure" if reply.failed else "answer"
                    yield Exchange(kind, MODEL, AGENT, reply_summary(reply))
            case events.MessageEnd(MessageEntry(message=UserMessage() as message)):
                yield Exchange(
                    "ask", USER, AGENT, " ".join([*attachments(message.content), message.text])
                )
            case events.MessageEnd(NoticeEntry() as notice):
                yield Exchange("note", AGENT, AGENT, f"notice: {notice.text}")
            case events.ToolApprovalRequest(_, name, arguments):
                yield Exchange("ask", AGENT, USER, f"approve {signature(name, arguments)}?")
            case events.ToolExecutionStart(_, name, arguments):
                yield Exchange("ask", AGENT, self._lane(name), signature(name, arguments))
            case events.ToolExecutionEnd(_, name, text, failed):
                yield Exchange("failure" if failed else "answer", self._lane(name), AGENT, text)
            case events.Retry(attempt, most, delay, error):
                yield Exchange("failure", MODEL, AGENT, error)
                yield Exchange("note", AGENT, AGENT, f"retry {attempt} of {most} in {delay} ms")
            case events.ModelChange(model):
                yield Exchange("note", AGENT, AGENT, f"model is now {model}")
            case events.CompactionStart(reason):
                if reason == "overflow":
                    yield Exchange("failure", MODEL, AGENT, "context overflow")
                yield Exchange("ask", AGENT, MODEL, f"summarise ({reason})")
            case events.Compaction(entry):
                yield Exchange("answer", MODEL, AGENT, f"summary: {entry.summary}")
            case events.CompactionSkipped(_, why):
                yield Exchange("failure", MODEL, AGENT, f"no summary: {why}")
            case events.Error(text):
                yield Exchange("note", AGENT, AGENT, f"error: {text}")
            case events.AgentEnd(ending):
                yield Exchange("failure" if ending == "error" else "answer", AGENT, USER, ending)

    def _lane(self, tool: str) -> str:
        if tool not in self._tools:
            if len(self._tools) == _TOOL_LANES:
                self.lanes["Tools"] = "other tools"
                return "Tools"
            self._tools[tool] = lane = f"Tool{len(self._tools) + 1}"
            self.lanes[lane] = excerpt(tool, 24) or "(no name)"
        return self._tools[tool]


def read_run(source: Source, number: int, session_id: str | None) -> Run:
    run, runs, owner, open = Run(), 0, None, False
    for record in read_trace(source, partial=True):
        if session_id is not None and record.session_id != session_id:
            continue
        if isinstance(record.event, events.AgentStart):
            runs += 1
            if runs == number:
                owner, open = record.session_id, True
                if record.stored:
                    run.add(Exchange("note", USER, MODEL, _FROM_A_SESSION))
            elif record.session_id == owner:
                open = False
        elif open and record.session_id == owner:
            run.see(record.event)
            open = not isinstance(record.event, events.AgentEnd)
    if not 1 <= number <= runs:
        holder = "the trace" if session_id is None else f"session {session_id!r}"
        raise ConfigError(f"there is no run {number}: {holder} has {runs}")
    return run
