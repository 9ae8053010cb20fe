"""Reads one run of a trace as exchanges between the user, the agent, the model and the tools."""

from collections import defaultdict
from collections.abc import Iterator

from rho_fsm import events
from rho_fsm.draw._call_exchanges import CallExchanges
from rho_fsm.draw._exchange import AGENT, MODEL, USER, Exchange, Kind, banner, note
from rho_fsm.entries import MessageEntry, NoticeEntry
from rho_fsm.errors import ConfigError
from rho_fsm.messages import AssistantMessage, UserMessage
from rho_fsm.recordings.reader import Source, read_trace
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import attachments, reply_summary

_FROM_A_SESSION = "from a session: no retries, and runs are inferred"


class Session:
    """Follows a session, and keeps the exchanges of its latest run."""

    def __init__(self) -> None:
        self._calls = CallExchanges()
        self._turn = 0

    @property
    def exchanges(self) -> list[Exchange]:
        return [each for each in self._calls.exchanges if each]

    def see(self, record: Record) -> None:
        if isinstance(record.event, events.AgentStart):
            self._calls.begin_run()
            self._turn = 0
            self._calls.exchanges += [banner(_FROM_A_SESSION)] if record.stored else []
        self._calls.see(record)
        self._calls.exchanges += self._exchanges_of(record.event)

    def _exchanges_of(self, event: events.Event | None) -> Iterator[Exchange]:
        match event:
            case events.TurnStart():
                self._turn += 1
                yield banner(f"turn {self._turn}")
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply)):
                if not self._calls.fold.recovering:
                    yield Exchange("ask", AGENT, MODEL, f"request ({reply.model or 'model'})")
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                if self._calls.fold.recovering:
                    yield note(AGENT, "goes on with the last reply's calls")
                else:
                    kind: Kind = "failure" if reply.failed else "answer"
                    yield Exchange(kind, MODEL, AGENT, reply_summary(reply))
            case events.MessageEnd(MessageEntry(message=UserMessage() as message)):
                yield Exchange(
                    "ask", USER, AGENT, " ".join([*attachments(message.content), message.text])
                )
            case events.MessageEnd(NoticeEntry() as notice):
                yield note(AGENT, f"notice: {notice.text}")
            case events.Retry(attempt, most, delay, error):
                yield Exchange("failure", MODEL, AGENT, error)
                yield note(AGENT, f"retry {attempt} of {most} in {delay} ms")
            case events.ModelChange(model):
                yield note(AGENT, f"model is now {model}")
            case events.CompactionStart(reason):
                if reason == "overflow":
                    yield Exchange("failure", MODEL, AGENT, "context overflow")
                yield Exchange("ask", AGENT, MODEL, f"summarise ({reason})")
            case events.Compaction(entry):
                yield Exchange("answer", MODEL, AGENT, f"summary: {entry.summary}")
            case events.CompactionSkipped(_, why):
                yield Exchange("failure", MODEL, AGENT, f"no summary: {why}")
            case events.Error(text):
                yield note(AGENT, f"error: {text}")
            case events.AgentEnd(ending):
                yield Exchange("failure" if ending == "error" else "answer", AGENT, USER, ending)


def read_run(source: Source, number: int, session_id: str | None) -> list[Exchange]:
    # Earlier runs are followed too, since this one may go on with their calls.
    sessions: defaultdict[str | None, Session] = defaultdict(Session)
    runs, owner, open, found = 0, None, False, None
    for record in read_trace(source, partial=True):
        if session_id not in (None, record.session_id):
            continue
        is_start = isinstance(record.event, events.AgentStart)
        runs += 1 if is_start else 0
        if is_start and runs == number:
            owner, open, found = record.session_id, True, sessions[record.session_id]
        elif is_start and record.session_id == owner:
            open = False
        if found is None or (open and record.session_id == owner):
            sessions[record.session_id].see(record)
            if isinstance(end := record.event, events.AgentEnd):
                open = False
                if end.reason == "done":  # No later run can go on with its calls.
                    del sessions[record.session_id]
    if found is None:
        holder = "the trace" if session_id is None else f"session {session_id!r}"
        raise ConfigError(f"there is no run {number}: {holder} has {runs}")
    return found.exchanges
