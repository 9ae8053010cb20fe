"""Reorders pi's events for the monitor, where pi allows an order that we do not."""

from attrs import evolve

from rho_fsm import events
from rho_fsm.entries import MessageEntry
from rho_fsm.formats.pi import Json, _number
from rho_fsm.messages import AssistantMessage, Thinking, ToolResultMessage
from rho_fsm.verify.monitor._event_monitor import EventMonitor
from rho_fsm.verify.monitor._violation import expect

_NO_TEXT = events.MessageUpdate("text", "")
# If more events than this are held back, the compaction is checked where it occurred.
_HELD_COMPACTION_EVENTS = 4


class PiOrder:
    """Holds back early results and compactions between turns until our order allows them.

    `attempt` is the number of the current retry, or 0.
    """

    def __init__(self, monitor: EventMonitor, attempt: int = 0) -> None:
        self.monitor = monitor
        self.attempt = attempt
        self.open_blocks: set[tuple[str, float]] = set()
        self.rewrites_thinking = False
        self.early_results: list[events.Event] = []
        # The events of a compaction between two turns. In our order it is part of the second.
        self.between_turns: list[events.Event] = []

    def see(self, data: Json, event: events.Event | None) -> None:
        monitor = self.monitor
        if data["type"] == "message_update":
            self._update(data["assistantMessageEvent"], event)
            return
        match event:
            case None:
                ends = _number(data, "attempt") == self.attempt
                expect(ends, "retries-bounded", "auto_retry_end to name the last attempt started")
                self.attempt = 0
            case events.MessageStart() | events.MessageEnd():
                self._message(event)
            case events.ToolExecutionEnd():
                monitor.see(event)
                if all(stage == "ended" for _, stage in monitor.calls):
                    self._release(self.early_results)
            case events.TurnStart():
                monitor.see(events.TurnStart(monitor.turn + 1))
                self._release(self.between_turns)
            case events.TurnEnd(entry=reply):
                self._release(self.early_results)
                told = reply and self._as_streamed(reply)
                monitor.see(events.TurnEnd(monitor.turn, told, event.tool_results))
            case events.AgentEnd():
                monitor.see(event)
                self._release(self.between_turns)
            case events.CompactionStart() | events.Compaction() | events.CompactionSkipped():
                self._compaction(event)
            case events.Retry():
                # In pi each attempt is a separate run, so a separate monitor checks the count.
                counter = EventMonitor(in_run=True, in_turn=True, open_role="assistant")
                evolve(counter, fell_back=True, attempt=self.attempt).see(event)
                self.attempt = event.attempt
            case _:
                monitor.see(event)

    def pass_over(self, data: Json, event: events.Event | None) -> None:
        """Keep counting retries in a run with a violation, so that later runs are not blamed."""
        if isinstance(event, events.Retry):
            self.attempt = event.attempt
        elif data["type"] == "auto_retry_end":
            self.attempt = 0

    def _release(self, held: list[events.Event]) -> None:
        waiting = held.copy()
        held.clear()
        for event in waiting:
            if isinstance(event, events.CompactionStart):
                # pi compacts after a run too, and never discards a reply to do so.
                event = evolve(event, reason="threshold" if self.monitor.in_run else "manual")
            self.monitor.see(event)

    def _compaction(self, event: events.Event) -> None:
        monitor, held = self.monitor, self.between_turns
        last = held[-1] if held else None
        started = monitor.compacting or isinstance(last, events.CompactionStart)
        if isinstance(event, events.CompactionSkipped) and event.cause == "failed" and not started:
            return  # This is how pi says that it will not compact a second time.
        held.append(event)
        if monitor.in_turn or not monitor.in_run or len(held) > _HELD_COMPACTION_EVENTS:
            self._release(held)

    def _message(self, event: events.MessageStart | events.MessageEnd) -> None:
        entry = event.entry
        message = entry.message if isinstance(entry, MessageEntry) else None
        if isinstance(message, ToolResultMessage):
            # When pi runs tools one by one, each result comes before the next call starts.
            stages = dict(self.monitor.calls)
            early = stages.get(message.call_id) == "ended" and set(stages.values()) != {"ended"}
            if early and len(self.early_results) < 2 * len(stages):
                self.early_results.append(event)
                return
        elif isinstance(message, AssistantMessage) and isinstance(entry, MessageEntry):
            if isinstance(event, events.MessageStart):
                self.rewrites_thinking = message.api.endswith("responses")
            else:
                closed = message.failed or not self.open_blocks
                expect(closed, "message-brackets", "each content block to end in its message")
                event = events.MessageEnd(self._as_streamed(entry))
            self.open_blocks.clear()
        self.monitor.see(event)

    def _update(self, update: Json, event: events.Event | None) -> None:
        if not isinstance(event, events.MessageUpdate):
            event = _NO_TEXT
        elif event.kind == "thinking":
            event = events.MessageUpdate("thinking", self._comparable(event.delta))
        self.monitor.see(event)

        kind, _, edge = update["type"].rpartition("_")
        if kind not in ("text", "thinking", "toolcall"):
            return
        block = kind, _number(update, "contentIndex")
        if edge == "start":
            expect(block not in self.open_blocks, "message-brackets", f"one {kind}_start a block")
            self.open_blocks.add(block)
        else:
            expect(block in self.open_blocks, "message-brackets", f"a {kind}_start before this")
            if edge == "end":
                self.open_blocks.remove(block)

    def _as_streamed(self, entry: MessageEntry) -> MessageEntry:
        """The reply as its deltas showed it. Redacted thinking has a placeholder but no deltas."""
        reply = entry.message
        if not isinstance(reply, AssistantMessage) or not reply.thinking:
            return entry
        content = tuple(
            Thinking("" if block.redacted else self._comparable(block.thinking))
            if isinstance(block, Thinking)
            else block
            for block in reply.content
        )
        return evolve(entry, message=evolve(reply, content=content))

    def _comparable(self, thinking: str) -> str:
        """Drop whitespace for the Responses API, whose thinking pi rejoins with other spacing."""
        return "".join(thinking.split()) if self.rewrites_thinking else thinking
