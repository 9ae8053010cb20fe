"""Infers the turns of one agent in an AG-UI stream, which does not mark them."""

from attrs import define, evolve, field

from rho_fsm import events
from rho_fsm.entries import MessageEntry
from rho_fsm.formats.foreign import blocks
from rho_fsm.messages import (
    AssistantBlock,
    AssistantMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)


@define
class _Reply:
    id: str | None = None  # None at first, because reasoning does not name its message.
    parts: dict[str, list[str]] = field(factory=lambda: {"thinking": [], "text": []})
    calls: dict[str, tuple[str, list[str]]] = field(factory=dict)  # Names and arguments, by id.
    open_parts: int = 0  # The number of its messages and calls that have not ended.


class InferredAgent:
    """The inferred state of the root agent or of one sub-agent. Its events collect in `out`.

    - Idle: `running` is false.
    - Streaming: `reply` collects the pieces of the turn's reply.
    - Running tools: the reply has ended (`announced`), and the calls in `batch` start and end.

    If a run ends with calls unanswered, a later run announces the same batch again.
    """

    def __init__(self, session_id: str | None) -> None:
        self.session_id = session_id
        self.caller: tuple[str | None, str] | None = None
        self.out: list[events.Event] = []
        self.running = self.in_turn = self.announced = False
        self.turn = self.attempt = 0
        self.prompt: str | None = None  # Emitted when the next reply starts.
        self.reply: _Reply | None = None
        self.entry: MessageEntry | None = None
        self.batch: dict[str, ToolCall] = {}
        self.started: set[str] = set()
        self.results: dict[str, events.ToolExecutionEnd] = {}

    @property
    def unanswered(self) -> list[ToolCall]:
        return [call for call in self.batch.values() if call.id not in self.results]

    def start_run(self) -> None:
        self.running, self.in_turn, self.announced, self.turn = True, False, False, 0
        self.reply = None
        self.out.append(events.AgentStart())

    def end_run(self, reason: events.EndReason, error: str | None, asked: set[str] | None) -> None:
        """End the run. `asked` holds the ids of the calls that interrupts name.

        If it is None, the unanswered calls wait for results from the page's own tools.
        """
        self.end_reply("error" if error else "aborted" if reason == "stopped" else None)
        if reason in ("done", "paused") and (self.announced or reason == "paused"):
            for call in self.unanswered:
                self.announce()
                reason = "paused"
                if call.id not in self.started and (asked is None or call.id in asked):
                    kind = events.ToolApprovalRequest if asked else events.ToolResultRequest
                    self.out.append(kind(call.id, call.name, call.arguments))
        if error:
            self.out.append(events.Error(error))
        self._end_turn(error)
        self.out.append(events.AgentEnd(reason, []))
        self.running = False

    def current_reply(self, message_id: str | None = None, is_new: bool = False) -> _Reply:
        """Return the reply that a piece belongs to, starting one if needed.

        Consecutive calls belong to the same reply.
        """
        reply = self.reply
        if reply and is_new and not reply.open_parts and reply.id not in (None, message_id):
            self.end_reply()
        if self.reply is None:
            if self.announced or not self.in_turn:
                self._end_turn()
                self._start_turn()
            if self.prompt is not None:
                self._emit_message(MessageEntry("", None, 0, UserMessage((Text(self.prompt),))))
            self.reply, self.prompt = _Reply(), None
            self.out.append(events.MessageStart(MessageEntry("", None, 0, AssistantMessage())))
        self.reply.id = self.reply.id or message_id
        return self.reply

    def discard(self) -> None:
        self.reply, self.attempt = None, self.attempt + 1
        self.out.append(events.Retry(self.attempt, self.attempt, 0, "a snapshot removed the reply"))

    def end_reply(self, failure: str | None = None) -> None:
        if (reply := self.reply) is None:
            return
        calls = [blocks.call(key, name, "".join(text)) for key, (name, text) in reply.calls.items()]
        thinking, text = ("".join(reply.parts[kind]) for kind in ("thinking", "text"))
        content: tuple[AssistantBlock, ...] = (
            *([Thinking(thinking)] if thinking else []),
            *([Text(text)] if text else []),
            *calls,
        )
        ending = "toolUse" if calls else "stop"
        cut_short = failure and (reply.open_parts or not calls)
        message = AssistantMessage(content, failure if failure and cut_short else ending)
        self.take_batch(MessageEntry(reply.id or "", None, 0, message))
        assert self.entry is not None
        self.out.append(events.MessageEnd(self.entry))
        self.reply, self.announced = None, True

    def take_batch(self, entry: MessageEntry) -> None:
        assert isinstance(entry.message, AssistantMessage)
        self.entry, self.started, self.results = entry, set(), {}
        self.batch = {} if entry.message.failed else {c.id: c for c in entry.message.calls}

    def announce(self) -> None:
        """Emit again the reply whose calls this run continues, as a native recovery does."""
        if self.announced or self.entry is None:
            return
        self.announced, self.prompt, self.started = True, None, set(self.results)
        self._start_turn()
        empty = evolve(self.entry, message=AssistantMessage(stop_reason="toolUse"))
        self.out += [events.MessageStart(empty), events.MessageEnd(self.entry)]
        for end in (each for each in self.results.values() if each.id in self.batch):
            self.out += [
                events.ToolExecutionStart(end.id, end.name, self.batch[end.id].arguments),
                end,
            ]

    def start_call(self, call: ToolCall) -> None:
        if call.id not in self.started:
            self.started.add(call.id)
            self.out.append(events.ToolExecutionStart(call.id, call.name, call.arguments))

    def _start_turn(self) -> None:
        self.turn, self.in_turn, self.attempt = self.turn + 1, True, 0
        self.out.append(events.TurnStart(self.turn))

    def _end_turn(self, error: str | None = None) -> None:
        if not self.in_turn:
            return
        whole = self.announced and not self.unanswered
        ends = [self.results[call_id] for call_id in self.batch] if whole else []
        messages = [ToolResultMessage(e.id, e.name, (Text(e.text),), e.is_error) for e in ends]
        results = [MessageEntry(message.call_id, None, 0, message) for message in messages]
        for entry in results:
            self._emit_message(entry)
        self.out.append(
            events.TurnEnd(self.turn, self.entry if self.announced else None, results, error)
        )
        self.in_turn = self.announced = False

    def _emit_message(self, entry: MessageEntry) -> None:
        self.out += [events.MessageStart(entry), events.MessageEnd(entry)]
