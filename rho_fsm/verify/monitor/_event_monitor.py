"""Checks the eight invariants that need only events. It shares no logic with the core."""

import codecs
import operator
import zlib
from typing import Literal

from attrs import define, evolve, field, fields

from rho_fsm import events
from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.entries import MessageEntry, NoticeEntry
from rho_fsm.messages import AssistantMessage, ToolResultMessage
from rho_fsm.verify.monitor._violation import Violation, expect

# A call is "sent" once it waits for a result from outside, and "suspended" once its nested agent
# has asked for something.
Stage = Literal["announced", "asked", "sent", "started", "suspended", "ended"]
CallEvent = (
    events.ToolApprovalRequest
    | events.ToolResultRequest
    | events.ToolExecutionStart
    | events.ToolExecutionUpdate
    | events.ToolExecutionEnd
)
_NO_TEXT = (0, 0)


def _fold(digest: tuple[int, int], text: str) -> tuple[int, int]:
    """Add text to a checksum and a length, so that memory does not grow with the reply."""
    # In UTF-16, a surrogate pair that is split across two deltas gives the same bytes.
    data, _ = codecs.utf_16_le_encode(text, "surrogatepass")
    return zlib.crc32(data, digest[0]), digest[1] + len(data)


def _role(entry: MessageEntry | NoticeEntry) -> str:
    return entry.message.role if isinstance(entry, MessageEntry) else "notice"


@define
class EventMonitor:
    """Give it one session's events in order. It raises `Violation` at the first wrong one.

    Every field is immutable, so `copy.copy` forks it.
    """

    in_run: bool = False
    fell_back: bool = False
    turn: int = 0
    in_turn: bool = False
    paused: bool = False

    open_role: str | None = None
    open_id: str | None = field(default=None, metadata=NOT_IN_KEY)
    text: tuple[int, int] = _NO_TEXT
    thinking: tuple[int, int] = _NO_TEXT
    could_be_recovery: bool = False

    reply: MessageEntry | None = None
    calls: tuple[tuple[str, Stage], ...] = ()
    results: tuple[MessageEntry, ...] = ()

    # For each call that was asked about in this turn, a checksum of the latest question.
    questions: tuple[tuple[str, int], ...] = ()
    compacting: bool = False
    overflowed: bool = False
    attempt: int = 0
    owes_model_change: bool = False

    def see(self, event: events.Event) -> None:
        # Matching on classes would make `check` noticeably slower.
        match event.type:
            case "message_update":
                self._update(event)
            case "message_start":
                closes = event.again and self.in_turn
                whole = not (self.paused and self.in_turn) or closes
                expect(whole, "tool-brackets", "every call to start and end before the next turn")
                self._start_message(event.entry)
            case "message_end":
                self._end_message(event.entry)
            case "tool_approval_request":
                self._request(event, ("announced", "asked"), "asked")
                self._expect_new_question(event)
            case "tool_result_request":
                self._request(event, ("announced", "asked"), "sent")
            case "tool_call_update":
                self._inside_reply()
            case "tool_execution_start":
                self._move_call(event, ("announced", "asked", "sent"), "started")
            case "tool_execution_update":
                self._move_call(event, ("started", "suspended"), None)
            case "tool_execution_end":
                self._move_call(event, ("started", "suspended"), "ended")
            case "turn_start":
                self._start_turn(event.turn)
            case "turn_end":
                self._end_turn(event)
            case "agent_start":
                self._start_run()
            case "agent_end":
                self._end_run(event.reason)
            case "retry":
                self._retry(event)
            case "model_change":
                self._change_model()
            case "compaction_start":
                self._start_compaction(event.reason)
            case "compaction" | "compaction_skipped":
                expect(self.compacting, "compaction-brackets", "a compaction_start before this")
                self.compacting = False

    def finish(self) -> None:
        """Check that nothing is left open after the last event."""
        expect(not self.in_run, "run-brackets", "an agent_end before the trace ends")
        self._no_open_message()
        self._no_open_compaction()

    def _start_run(self) -> None:
        expect(not self.in_run, "run-brackets", "an agent_end before another agent_start")
        self._no_open_message()
        self._no_open_compaction()
        self.in_run = True

    def _end_run(self, reason: str) -> None:
        expect(self.in_run, "run-brackets", "an agent_start before agent_end")
        expect(not self.in_turn, "turn-brackets", "a turn_end before agent_end")
        expect(self.turn, "run-brackets", "at least one turn in a run")
        self._no_open_message()
        if self.paused:  # A stop or an error outranks the pause.
            fits = reason in ("paused", "stopped", "error")
            expect(fits, "tool-brackets", "every call to start and end, as the run was not paused")
        else:
            expect(reason != "paused", "tool-brackets", "an unstarted call in a paused run")
        self.in_run = self.paused = self.fell_back = False
        self.turn = 0

    def _start_turn(self, number: int) -> None:
        expect(self.in_run, "run-brackets", "an agent_start before turn_start")
        expect(not self.in_turn, "turn-brackets", "a turn_end before another turn_start")
        expect(number == self.turn + 1, "turn-brackets", f"turn {self.turn + 1}, not {number}")
        self._no_open_message()
        self.turn, self.in_turn, self.could_be_recovery = number, True, number == 1 or self.paused

    def _end_turn(self, event: events.TurnEnd) -> None:
        self._inside_turn("turn_end")
        expect(event.turn == self.turn, "turn-brackets", f"the end of turn {self.turn}")
        self._no_open_message()
        expect(not self.paused, "tool-brackets", "every call to start and end before the next turn")
        expect(event.entry == self.reply, "message-brackets", "turn_end to carry the turn's reply")
        stages = {stage for _, stage in self.calls}
        if running := [each for each, stage in self.calls if stage == "started"]:
            wanted = f"a tool_execution_end for call {running[0]!r} before its turn ends"
            raise Violation("tool-brackets", wanted)
        self.paused = bool(stages - {"ended"})
        if not self.paused:
            complete = len(self.results) == len(self.calls)
            expect(complete, "results-in-call-order", "a result message for every call")
        same = tuple(event.tool_results) == self.results
        expect(same, "results-in-call-order", "turn_end to carry the turn's result messages")
        self.in_turn = self.compacting = self.overflowed = self.owes_model_change = False
        self.could_be_recovery = False
        self.reply, self.calls, self.results, self.attempt = None, (), (), 0
        self.questions = ()

    def _start_message(self, entry: MessageEntry | NoticeEntry) -> None:
        role = _role(entry)
        if role in ("assistant", "toolResult"):
            self._inside_turn(f"a message of role {role}")
        self._no_open_message()
        if role == "assistant":
            self._no_open_compaction()
            expect(self.reply is None, "message-brackets", "one assistant message in a turn")
            switched = not self.owes_model_change
            expect(
                switched, "retries-bounded", "a model_change where the count of attempts restarts"
            )
        else:
            self.could_be_recovery = False
        if isinstance(entry, MessageEntry) and isinstance(entry.message, ToolResultMessage):
            self._expect_result(entry.message.call_id)
        self.open_role, self.open_id = role, entry.id

    def _expect_result(self, call_id: str) -> None:
        if open := [(each, stage) for each, stage in self.calls if stage != "ended"]:
            for each, stage in open:
                wanted = f"a tool_execution_start and a tool_execution_end for call {each!r}"
                expect(stage != "announced", "tool-brackets", wanted)
            wanted = f"a tool_execution_end for call {open[0][0]!r} before any result"
            raise Violation("results-in-call-order", wanted)
        due = self.calls[len(self.results)][0] if len(self.results) < len(self.calls) else None
        wanted = "no more results" if due is None else f"the result of call {due!r} next"
        expect(call_id == due, "results-in-call-order", wanted)

    def _inside_reply(self) -> None:
        inside = self.open_role == "assistant"
        expect(inside, "message-brackets", "updates only inside an assistant message")
        self.could_be_recovery = False

    def _update(self, event: events.MessageUpdate) -> None:
        self._inside_reply()
        if event.kind == "text":
            self.text = _fold(self.text, event.delta)
        else:
            self.thinking = _fold(self.thinking, event.delta)

    def _end_message(self, entry: MessageEntry | NoticeEntry) -> None:
        role = _role(entry)
        expect(self.open_role == role, "message-brackets", f"a message_start of role {role} first")
        # An assistant message starts with a temporary entry, which is not stored.
        if role != "assistant":
            expect(entry.id == self.open_id, "message-brackets", "the end of the open message")
        if isinstance(entry, MessageEntry):
            if isinstance(entry.message, AssistantMessage):
                self._end_reply(entry, entry.message)
            elif role == "toolResult":
                self.results += (entry,)
        self._close_message()

    def _end_reply(self, entry: MessageEntry, reply: AssistantMessage) -> None:
        self.reply, self.paused = entry, False
        self.calls = () if reply.failed else tuple((call.id, "announced") for call in reply.calls)
        distinct = len({call_id for call_id, _ in self.calls}) == len(self.calls)
        expect(distinct, "tool-brackets", "the calls of a reply to have distinct ids")
        if not (self.could_be_recovery and self.calls):
            whole = _fold(_NO_TEXT, reply.text), _fold(_NO_TEXT, reply.thinking)
            expect(self.text == whole[0], "deltas-add-up", "the deltas to join into the text")
            expect(
                self.thinking == whole[1], "deltas-add-up", "the deltas to join into the thinking"
            )

    def _request(
        self,
        event: events.ToolApprovalRequest | events.ToolResultRequest,
        allowed: tuple[Stage, ...],
        stage: Stage,
    ) -> None:
        """A nested agent's call id is the parent call's id, a slash, and its own id."""
        ids = [call_id for call_id, _ in self.calls]
        parent = next((each for each in ids if event.id.startswith(f"{each}/")), None)
        if parent is None or event.id in ids:
            self._move_call(event, allowed, stage)
        else:
            self._move_call(evolve(event, id=parent), ("started", "suspended"), "suspended")

    def _expect_new_question(self, event: events.ToolApprovalRequest) -> None:
        asked = dict(self.questions)
        question, _ = _fold(_NO_TEXT, repr((event.arguments, event.rules, event.roles)))
        wanted = f"call {event.id!r} to be asked about again only if something has changed"
        expect(asked.get(event.id) != question, "tool-brackets", wanted)
        self.questions = tuple((asked | {event.id: question}).items())

    def _move_call(self, event: CallEvent, allowed: tuple[Stage, ...], stage: Stage | None) -> None:
        """Check that the call is in an `allowed` stage, and move it to `stage` if one is given."""
        self._inside_turn(event.type)
        stages = dict(self.calls)
        was = stages.get(event.id)
        if was not in allowed:
            expect(was, "tool-brackets", f"a call {event.id!r} in this turn's reply")
            usual = " or ".join(each for each in allowed if each not in ("sent", "suspended"))
            wanted = f"call {event.id!r} to be {usual} at {event.type}, not {was}"
            raise Violation("tool-brackets", wanted)
        if stage and was != stage:
            self.calls = tuple((stages | {event.id: stage}).items())

    def _retry(self, event: events.Retry) -> None:
        self._discard_reply("retry")
        expect(event.attempt <= event.max, "retries-bounded", f"at most {event.max} attempts")
        if event.attempt != self.attempt + 1:
            fallback = event.attempt == 1 and event.delay_ms == 0 and not self.fell_back
            expect(fallback, "retries-bounded", f"attempt {self.attempt + 1}, not {event.attempt}")
            self.owes_model_change = True
        self.attempt = event.attempt

    def _change_model(self) -> None:
        # A change during retries is a fallback. Any other comes before the first attempt of a turn,
        # or after the turn.
        if self.attempt:
            expect(not self.fell_back, "retries-bounded", "one fallback in a run")
            self.fell_back = True
        self.owes_model_change = False

    def _start_compaction(self, reason: str) -> None:
        self._no_open_compaction()
        if reason == "manual":
            expect(not self.in_run, "compaction-brackets", "a manual compaction outside a run")
        elif reason == "overflow":
            expect(not self.overflowed, "compaction-brackets", "one overflow compaction a turn")
            self._discard_reply("an overflow compaction")
            self.overflowed = True
        else:
            self._inside_turn("a threshold compaction")
            expect(self.reply is None, "compaction-brackets", "compaction before the turn's reply")
        self._no_open_message()
        self.compacting, self.could_be_recovery = True, False

    def _discard_reply(self, cause: str) -> None:
        self._inside_turn(cause)
        streaming = self.open_role == "assistant"
        expect(streaming, "message-brackets", f"an open assistant message for {cause} to discard")
        self.could_be_recovery = False
        self._close_message()

    def _close_message(self) -> None:
        self.open_role = self.open_id = None
        self.text = self.thinking = _NO_TEXT

    def _inside_turn(self, what: str) -> None:
        if not self.in_run:
            raise Violation("run-brackets", f"an agent_start before {what}")
        if not self.in_turn:
            raise Violation("turn-brackets", f"a turn_start before {what}")

    def _no_open_message(self) -> None:
        if self.open_role is not None:
            raise Violation("message-brackets", f"the open {self.open_role} message to end first")

    def _no_open_compaction(self) -> None:
        expect(not self.compacting, "compaction-brackets", "the open compaction to close first")


_values_of = operator.attrgetter(*[each.name for each in fields(EventMonitor)])


def fork(monitor: EventMonitor) -> EventMonitor:
    """`copy.copy`, but several times as fast."""
    return EventMonitor(*_values_of(monitor))
