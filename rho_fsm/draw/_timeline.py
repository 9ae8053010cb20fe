"""One session on the page: a row for each event, and a card for each item that events describe."""

from collections.abc import Hashable

from attrs import define

from rho_fsm import events
from rho_fsm.base.text import clip
from rho_fsm.draw import _cards
from rho_fsm.draw._cards import DETAIL_CHARS, Card
from rho_fsm.draw._phases import PhaseFollower
from rho_fsm.entries import MessageEntry, NoticeEntry
from rho_fsm.messages import NO_USAGE, AssistantMessage, ToolResultMessage, Usage, UserMessage
from rho_fsm.recordings.calls import Call
from rho_fsm.recordings.exact_json import exact
from rho_fsm.recordings.fold import Fold
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import attachments, duration, excerpt, signature, summary

_RUN, _TURN, _MODEL, _WAIT, _COMPACTION = "run", "turn", "model", "wait", "compaction"
_REQUESTS = events.ToolApprovalRequest | events.ToolResultRequest


@define
class Row:
    line: int
    type: str
    phase: str
    time: float | None
    summary: str
    detail: str  # The event's JSON or, for a delta, its text.
    card: Card | None
    delta: str | None  # The kind of a delta.


class Timeline:
    """Builds one session's rows and cards. Give it records with `see`, and then call `finish`.

    It accepts events in any order, so that a broken trace can still be inspected. A card is open
    from its first event until its last. If that last event never comes, the card is abandoned, and
    gets no outcome and no duration.
    """

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.cards: list[Card] = []
        self.prompt = ""  # The first prompt, which labels the session.
        self._phases, self.fold = PhaseFollower(), Fold(whole=True)
        self._open: dict[Hashable, Card] = {}
        self._calls: dict[Card, Call] = {}
        self._latest: dict[Call, Card] = {}
        self._ended: set[Call] = set()
        self._made_by: dict[Call, Card] = {}
        self._deltas: dict[str, list[str]] = {}
        self._usage = dict.fromkeys((_RUN, _TURN), NO_USAGE)
        self._turn = 0
        # The current record's time, if it can be used for durations.
        self._now: float | None = None

    def see(self, record: Record) -> None:
        event, data = record.event, record.data
        # A session's times give no durations, since a restart may lie between two of its writes.
        self._now = None if record.stored else record.time
        phase, _ = self._phases.see(event)
        call = self.fold.see(record)
        # A nested agent's call may have no start in this session, so close its request once it is
        # answered.
        for inner, asking in list(self._open.items()) if self.fold.nested else ():
            is_inner = isinstance(inner, Call) and inner.parent and inner.status != "waiting"
            if is_inner and asking.kind == "approval":
                self._close(inner)
        card = self._follow_call(call, record) if call else self._follow(record)
        if isinstance(event, events.MessageUpdate):  # The page joins these into the reply so far.
            detail, delta = event.delta, str(event.kind)
        elif record.pi and data["type"] == "message_update":  # It repeats the whole reply.
            update = data["assistantMessageEvent"]
            detail, delta = exact(b"", {k: v for k, v in update.items() if k != "partial"}), None
        else:
            detail, delta = exact(record.raw, data), None
        detail = clip(detail, DETAIL_CHARS)
        self.rows.append(
            Row(record.line, data["type"], phase, record.time, summary(record), detail, card, delta)
        )

    def card_of(self, call_id: str) -> Card | None:
        call = self.fold.calls.get(call_id)
        return self._latest.get(call) if call else None

    def finish(self) -> None:
        self._abandon(at=len(self.rows) - 1)
        for card, call in self._calls.items():
            _cards.describe_outcome(card, call)
            if card.kind == "approval":
                card.status = _answer(call)
            elif call.status == "waiting" and card is self._latest[call]:
                card.status = "waiting"
            elif call.waits_inside and card is not self._latest[call]:
                card.status = "paused"  # A later run continued the call, in a new card.
        for call, reply in self._made_by.items():
            if call not in self._latest:
                self._add_unstarted(call, reply)

    def _add_unstarted(self, call: Call, reply: Card) -> None:
        """Add a card for a call that has no events, at the end of the reply that made it."""
        assert reply.end is not None
        label = excerpt(signature(call.name, call.arguments), 80)
        self.cards.append(Card("tool", label, reply.end, reply.end, "not started"))
        reply.facts[f"Call {call.id}"] = f"{call.name} was not started"

    def _follow(self, record: Record) -> Card | None:
        """Open and close cards, and return the one that the record belongs to."""
        match event := record.event:
            case events.MessageUpdate(kind, delta):
                return self._add_delta(kind, delta)
            case events.AgentStart():
                self._close(_WAIT)  # pi waits between two runs.
                self._abandon(at=len(self.rows) - 1)
                self._turn = 0
                return self._start(_RUN, "run")
            case events.TurnStart():
                self._turn += 1
                return self._start(_TURN, f"turn {self._turn}")
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply)):
                if not self.fold.recovering:
                    self._close(_WAIT)
                    return self._start(_MODEL, reply.model or "model")
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                return None if self.fold.recovering else self._end_reply(reply, record)
            case events.MessageEnd(entry):
                return self._message(entry)
            case events.Retry(attempt, most, delay, error):
                self._discard_reply(error)
                card = self._start(_WAIT, f"retry {attempt} of {most}")
                card.facts["Delay"] = duration(delay)
                card.show("Error", error, "error")
                return card
            case events.CompactionStart(reason):
                self._discard_reply("The context overflowed.")
                return self._start(_COMPACTION, f"compaction ({reason})")
            case events.Compaction() | events.CompactionSkipped():
                return self._end_compaction(event, record)
            case events.Error(message):
                return self._note("error", "Error", message)
            case events.TurnEnd(error=error):
                self._close(_WAIT, "stopped")
                self._close(_COMPACTION, "stopped" if error is None else "failed")
                self._abandon(at=len(self.rows), keep=(_RUN, _TURN))
                if ended := self._close(_TURN, "done" if error is None else "failed"):
                    ended.show("Error", error or "", "error")
                if run := self._open.get(_RUN):
                    run.show("Error", error or "", "error")
                return ended
            case events.AgentEnd(ending, unsent):
                self._abandon(at=len(self.rows), keep=(_RUN,))
                if ended := self._close(_RUN, "failed" if ending == "error" else ending):
                    ended.label = f"run: {ending}"
                    ended.show("Unsent", "\n".join(unsent))
                return ended
            case _ if record.data["type"].endswith("_update"):
                return self._open.get(_MODEL)
        return None

    def _follow_call(self, call: Call, record: Record) -> Card | None:
        event, running = record.event, self._open.get(call)
        # A sub-agent's call starts and ends with a session's entry, or with its caller's update.
        is_inner = call.parent is not None and not isinstance(event, _REQUESTS) and call.started
        inner_starts = is_inner and running is None and not call.end and not call.waiting
        inner_ends = is_inner and call.end and call not in self._ended
        if call.waiting and running is None and not call.end:
            asks = "approve" if call.needs == "approval" else "result of"
            card = self._start_call("approval", f"{asks} {call.name}?", call, record)
        elif inner_starts or (isinstance(event, events.ToolExecutionStart) and call.end is None):
            if running and running.kind == "approval":
                self._close(call)
            card = self._start_call("tool", signature(call.name, call.arguments), call, record)
        elif inner_ends or (isinstance(event, events.ToolExecutionEnd) and event is call.end):
            self._ended.add(call)
            if running is None or running.kind != "tool":  # A broken trace lacks the start.
                self._start_call("tool", signature(call.name, call.arguments), call, record)
            card = self._open.pop(call)
            seconds = None if call.duration_ms is None else call.duration_ms / 1000
            card.close(len(self.rows), call.status, seconds)
            if seconds is not None and (whole := self._since(card)):
                _cards.describe_delay(card, seconds, whole)
            _cards.describe_result(card, call, record)
        elif call in self._latest:
            card = self._latest[call]
            match event:
                case events.MessageEnd(MessageEntry(message=ToolResultMessage() as result)):
                    card.show("Images", "\n".join(attachments(result.content)))
        else:
            return None
        return card

    def _start_call(self, kind: str, label: str, call: Call, record: Record) -> Card:
        card = self._latest[call] = self._start(kind, label, key=call)
        self._calls[card] = call
        card.add_usage("Usage of its turn", self._usage[_TURN])
        _cards.describe_arguments(card, call, record)
        return card

    def _add_delta(self, kind: str, delta: str) -> Card | None:
        if card := self._open.get(_MODEL):
            if not self._deltas and (seconds := self._since(card)) is not None:
                card.facts["First delta after"] = duration(seconds * 1000)
            self._deltas.setdefault(kind, []).append(delta)
        return card

    def _end_reply(self, reply: AssistantMessage, record: Record) -> Card:
        if _MODEL not in self._open:
            self._start(_MODEL, reply.model or "model")
        self._deltas.clear()
        status = {"error": "failed", "aborted": "stopped"}.get(reply.stop_reason, "done")
        card = self._close(_MODEL, status)
        assert card is not None
        _cards.describe_reply(card, reply, self._add_usage(record))
        self._made_by |= dict.fromkeys(self.fold.calls.values(), card)
        return card

    def _discard_reply(self, why: str) -> None:
        if card := self._close(_MODEL, "failed"):
            card.show("Discarded", why, "error")
            self._show_deltas(card)

    def _show_deltas(self, card: Card) -> None:
        card.show("Thinking", "".join(self._deltas.pop("thinking", ())), "thinking")
        card.show("Reply", "".join(self._deltas.pop("text", ())))

    def _end_compaction(
        self, event: events.Compaction | events.CompactionSkipped, record: Record
    ) -> Card:
        if _COMPACTION not in self._open:
            self._start(_COMPACTION, "compaction")
        if isinstance(event, events.Compaction):
            status, title, text = "done", "Summary", event.entry.summary
        else:
            status, title, text = event.cause.replace("_", " "), "Skipped", event.reason
        card = self._close(_COMPACTION, status)
        assert card is not None
        card.add_usage("Usage", self._add_usage(record))
        card.show(title, text)
        return card

    def _message(self, entry: MessageEntry | NoticeEntry) -> Card:
        if isinstance(entry, NoticeEntry):
            return self._note("notice", "Notice", entry.text)
        message = entry.message
        text = "\n".join([*attachments(message.content), message.text])
        if not isinstance(message, UserMessage):
            return self._note("result", "Result of no known call", text)
        self.prompt = self.prompt or excerpt(text, 48)
        return self._note("prompt", "User", text)

    def _note(self, kind: str, title: str, text: str) -> Card:
        """Add a card for a single event."""
        self.cards.append(card := Card(kind, kind, len(self.rows), len(self.rows), ""))
        card.show(title, text, "error" if kind == "error" else "text")
        if self.rows and self.rows[-1].type == "message_start" and self.rows[-1].card is None:
            self.rows[-1].card = card
        return card

    def _add_usage(self, record: Record) -> Usage:
        usage = record.usage
        for kind in self._usage:
            self._usage[kind] += usage
        return usage

    def _start(self, kind: str, label: str, key: Hashable = None) -> Card:
        key = key or kind
        if key in self._open:
            self._abandon_one(key, len(self.rows) - 1)
        if kind in self._usage:
            self._usage[kind] = NO_USAGE
        self._open[key] = card = Card(kind, excerpt(label, 80), len(self.rows))
        self.cards.append(card)
        return card

    def _close(self, key: Hashable, status: str = "done") -> Card | None:
        if card := self._open.pop(key, None):
            card.close(len(self.rows), status, self._since(card))
            card.add_usage("Usage", self._usage.get(card.kind, NO_USAGE))
        return card

    def _since(self, card: Card) -> float | None:
        began = self.rows[card.start].time if card.start < len(self.rows) else None
        if began is None or self._now is None or self._now < began:
            return None
        return self._now - began

    def _abandon(self, at: int, keep: tuple[str, ...] = ()) -> None:
        for key in [key for key in self._open if key not in keep]:
            self._abandon_one(key, at)

    def _abandon_one(self, key: Hashable, at: int) -> None:
        card = self._open.pop(key)
        card.end = at
        card.add_usage("Usage", self._usage.get(card.kind, NO_USAGE))
        if key == _MODEL:
            self._show_deltas(card)


def _answer(call: Call) -> str:
    """Return the status of a request, which a later run may have answered."""
    if call.decision is not None:
        return "approved" if call.decision.approved else "denied"
    if call.status == "waiting":
        return "waiting"
    return "unanswered" if call.status in ("not run", "expired") else "answered"
