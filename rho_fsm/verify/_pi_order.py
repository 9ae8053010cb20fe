"""Where pi's legal order is not ours, its events are put in our order for the monitor."""

from attrs import evolve

from rho_fsm import events
from rho_fsm._pi import Json, _number
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage, Thinking, ToolResultMessage
from rho_fsm.verify._event_monitor import EventMonitor
from rho_fsm.verify._violation import expect

_NO_TEXT = events.MessageUpdate("text", "")
# Held events are bounded: past this many, a compaction is judged where it stands.
_HELD_COMPACTION_EVENTS = 4


class PiOrder:
    """It holds back results that come early and compactions between turns, until our order has a
    place for them. `attempt` is the number of the retry under way, or 0.
    """

    def __init__(self, monitor: EventMonitor, attempt: int = 0) -> None:
        self.monitor = monitor
        self.attempt = attempt
        self.open_blocks: set[tuple[str, float]] = set()
        self.rewrites_thinking = False
        self.early_results: list[events.Event] = []
        # A compaction between two turns, which for us belongs to the second.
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
                told = reply and self._told(reply)
                monitor.see(events.TurnEnd(monitor.turn, told, event.tool_results))
            case events.AgentEnd():
                monitor.see(event)
                self._release(self.between_turns)
            case events.CompactionStart() | events.Compaction() | events.CompactionSkipped():
                self._compaction(event)
            case events.Retry():
                # Each of pi's attempts is a run, so they are counted by a monitor of their own.
                counter = EventMonitor(in_run=True, in_turn=True, open_role="assistant")
                evolve(counter, fell_back=True, attempt=self.attempt).see(event)
                self.attempt = event.attempt
            case _:
                monitor.see(event)

    def pass_over(self, data: Json, event: events.Event | None) -> None:
        """Keep count of the retries in a broken run, so that its fault is not blamed on others."""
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
            # Running its tools one by one, pi gives each result before the next call starts.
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
                event = events.MessageEnd(self._told(entry))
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

    def _told(self, entry: MessageEntry) -> MessageEntry:
        """The reply as its deltas tell it. Redacted thinking has a placeholder and no deltas."""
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
        """For the Responses API pi joins the parts of the thinking anew, with other spacing."""
        return "".join(thinking.split()) if self.rewrites_thinking else thinking
