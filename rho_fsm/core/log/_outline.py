"""The core's summary of the log: token counts, cut points, open calls, queues and rule states.

A live run and a reloaded session fold the same entries with the same code, so they cannot differ.
"""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Final, TypeAlias

from attrs import evolve, field, frozen
from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY, PRESENCE_IN_KEY, SIZE_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core import _records
from rho_fsm.core._records import CallOutcome, Json
from rho_fsm.core._rule import Rule
from rho_fsm.core._rule_memory import RuleMemory
from rho_fsm.core.log._log import branch, message_of, window_of
from rho_fsm.core.log._open_calls import Answer, OpenCalls, effective_call, read_result
from rho_fsm.entries import (
    DEQUEUED,
    OUTCOME,
    QUEUED,
    TOOL_RESULT,
    CompactionEntry,
    CustomEntry,
    Entry,
    MessageEntry,
)
from rho_fsm.messages import (
    AssistantMessage,
    File,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

# Gives a call's arguments as its tool receives them, for calls that were stored without rules.
Received: TypeAlias = Callable[[ToolCall], dict[str, Any]]

CHARS_PER_TOKEN: Final = 4
_ATTACHMENT_CHARS: Final = 4800
_is_hex = re.compile("[0-9a-f]{8,15}").fullmatch


class Item(Struct, frozen=True):
    """One message of the context."""

    id: Annotated[str, NOT_IN_KEY]
    role: str
    tokens: int
    opens_group: bool  # Cutting before this item separates no call from its result.
    call_ids: Annotated[tuple[str, ...], NOT_IN_KEY] = ()


class Queued(Struct, frozen=True):
    """The messages that are stored as waiting for a turn."""

    steering: tuple[str, ...] = ()
    follow_up: tuple[str, ...] = ()
    notice: tuple[str, ...] = ()
    prompt: tuple[UserMessage, ...] = ()  # They wait until the pending calls are answered.

    def with_record(self, kind: str, data: Json) -> "Queued":
        queue = data.get("queue")
        if queue not in ("steering", "follow_up", "notice", "prompt"):
            return self
        if kind == DEQUEUED:
            return replace(self, **{queue: ()})
        item = _records.read_message(data) if queue == "prompt" else data.get("text")
        if not isinstance(item, UserMessage if queue == "prompt" else str):
            return self
        return replace(self, **{queue: (*getattr(self, queue), item)})


@frozen
class Outline:
    leaf: str | None = field(default=None, metadata=NOT_IN_KEY)
    next_id: int = field(default=1, metadata=NOT_IN_KEY)
    items: tuple[Item, ...] = field(default=(), metadata=SIZE_IN_KEY)
    call_ids: frozenset[str] = field(default=frozenset(), metadata=NOT_IN_KEY)
    summary_tokens: int = field(default=0, metadata=SIZE_IN_KEY)
    item_tokens: int = field(default=0, metadata=SIZE_IN_KEY)
    # The model's own last count of the whole context, plus estimates of what came after it.
    measured: int | None = field(default=None, metadata=SIZE_IN_KEY)
    awaits_reply: bool = False
    open: OpenCalls | None = None
    # The ids of the calls that were summarised away, or are on another branch.
    retired_call_ids: frozenset[str] = field(default=frozenset(), metadata=PRESENCE_IN_KEY)
    queued: Queued = Queued()
    memory: RuleMemory = RuleMemory()

    def extended(
        self, entries: Sequence[Entry], rules: Sequence[Rule] = (), received: Received | None = None
    ) -> "Outline":
        fold = _Fold(self, rules, received)
        for entry in entries:
            fold.add(entry)
        items, call_ids, tokens = self.items, self.call_ids, self.item_tokens
        if added := fold.items:
            items += tuple(added)
            tokens += sum([item.tokens for item in added])
            if new_ids := [call_id for item in added for call_id in item.call_ids]:
                call_ids = call_ids.union(new_ids)
        return Outline(
            leaf=entries[-1].id if entries else self.leaf,
            next_id=self.next_id + len(entries),
            items=items,
            call_ids=call_ids,
            summary_tokens=self.summary_tokens,
            item_tokens=tokens,
            measured=fold.measured,
            awaits_reply=fold.awaits_reply,
            open=fold.open,
            retired_call_ids=self.retired_call_ids,
            queued=fold.queued,
            memory=fold.memory,
        )

    def compacted(self, entry: CompactionEntry, cut: int) -> "Outline":
        """The outline once the summary in `entry` stands for the items before index `cut`."""
        kept = self.items[cut:]
        summary = message_of(entry)
        assert summary is not None
        call_ids = frozenset(call_id for item in kept for call_id in item.call_ids)
        return evolve(
            self,
            leaf=entry.id,
            next_id=self.next_id + 1,
            items=kept,
            call_ids=call_ids,
            retired_call_ids=self.retired_call_ids | (self.call_ids - call_ids),
            summary_tokens=estimate(summary),
            item_tokens=sum(item.tokens for item in kept),
            measured=None,  # The model's count included the items that were just removed.
        )


class _Fold:
    """The parts of an outline that change from entry to entry."""

    def __init__(self, outline: Outline, rules: Sequence[Rule], received: Received | None) -> None:
        self.rules, self.received = rules, received
        self.measured, self.awaits_reply = outline.measured, outline.awaits_reply
        self.open, self.queued, self.memory = outline.open, outline.queued, outline.memory
        self.items: list[Item] = []
        self._results: _Results | None = None

    def add(self, entry: Entry) -> None:
        if isinstance(entry, CustomEntry):
            if isinstance(entry.data, dict):
                self._add_record(entry.custom_type, entry.data)
            return
        message = message_of(entry)
        if message is None or (message.role == "assistant" and message.failed):
            return
        tokens = estimate(message)
        self.measured = self.measured and self.measured + tokens
        calls: tuple[ToolCall, ...] = ()
        if not isinstance(entry, MessageEntry):  # A notice, which may land among open calls.
            opens_group = self.open is None
        elif isinstance(message, ToolResultMessage):
            opens_group, self.awaits_reply = False, True
            self._add_answer(Answer(message, entry=entry))
        else:
            opens_group, self.awaits_reply = True, message.role == "user"
            # Another program continued the session without answering the open calls.
            if self.rules and self.open:
                self.memory = with_unfinished(self.memory, self.rules, self.open, self.received)
            if isinstance(message, AssistantMessage):
                calls, self.measured = message.calls, message.usage.total or self.measured
            elif self.rules:
                self.memory = self.memory.at_new_prompt(self.rules)
            self.open, self._results = OpenCalls(entry, calls) if calls else None, None
        ids = tuple([call.id for call in calls])
        self.items.append(Item(entry.id, message.role, tokens, opens_group, ids))

    def _add_record(self, kind: str, data: Json) -> None:
        open, call_id = self.open, str(data.get("toolCallId"))
        if kind in (QUEUED, DEQUEUED):
            self.queued = self.queued.with_record(kind, data)
        elif kind == TOOL_RESULT:
            if answer := read_result(data):
                self._add_answer(answer)
        elif kind == OUTCOME and not (
            open and open.find(call_id) and not open.is_answered(call_id)
        ):
            # The application reported the outcome later, with `resolve`.
            if data.get("outcome") in ("happened", "not_happened"):
                happened = data["outcome"] == "happened"
                self.memory = self.memory.resolved(self.rules, call_id, happened)
        elif open:
            self.open = open.with_record(kind, data)

    def _add_answer(self, answer: Answer) -> None:
        open, call_id = self.open, answer.message.call_id
        if open is None:
            return
        if answer.entry and self._results is None:
            self._results = _Results(open)
        results = self._results
        is_first = self.rules and not (
            call_id in results.answered if results else open.is_answered(call_id)
        )
        if is_first and (call := open.find(call_id)):
            call = _as_received(open, call, self.received)
            self.memory = self.memory.after(self.rules, call, open.outcome_of(answer.message))
        self.open = replace(open, answers=(*open.answers, answer))
        if results and results.add(answer):
            self.open = self._results = None


class _Results:
    """Which of the open calls have answers, kept while a whole batch of results is folded."""

    def __init__(self, open: OpenCalls) -> None:
        self.answered = {answer.message.call_id for answer in open.answers}
        in_log = {answer.message.call_id for answer in open.answers if answer.entry}
        self._missing = {call.id for call in open.calls} - in_log

    def add(self, answer: Answer) -> bool:
        """Returns whether every call now has its result message."""
        self.answered.add(answer.message.call_id)
        if answer.entry:
            self._missing.discard(answer.message.call_id)
        return not self._missing


def with_unfinished(
    memory: RuleMemory, rules: Sequence[Rule], open: OpenCalls, received: Received | None = None
) -> RuleMemory:
    """The rule memory, assuming that started calls with no result will never get one."""
    for call in open.calls:
        if call.id in open.started and not open.is_answered(call.id):
            outcome: CallOutcome = open.outcomes.get(call.id, "unknown")
            memory = memory.after(rules, _as_received(open, call, received), outcome)
    return memory


def _as_received(open: OpenCalls, call: ToolCall, received: Received | None) -> ToolCall:
    if call.id in open.received:
        return ToolCall(call.id, call.name, open.received[call.id])
    call = effective_call(call, open.decisions.get(call.id))
    return ToolCall(call.id, call.name, received(call) if received else call.arguments)


def outline_of(
    entries: Sequence[Entry], rules: Sequence[Rule] = (), received: Received | None = None
) -> Outline:
    """The outline of a stored session, for a state whose setup has these `rules`."""
    compaction, kept, recent = window_of(entries)
    outline = Outline().extended(kept)
    if compaction:
        outline = outline.compacted(compaction, 0)
    outline = outline.extended(recent)
    # The summary replaced every message, so the full branch must say who spoke last.
    if compaction and not _last_speaker([*kept, *recent]):
        speaker = _last_speaker(branch(entries))
        outline = evolve(outline, awaits_reply=speaker in ("user", "toolResult"))

    # Rules and queues depend on the whole branch, including what was summarised away.
    whole = _Fold(Outline(), rules, received)
    for entry in branch(entries):
        if rules or (isinstance(entry, CustomEntry) and entry.custom_type in (QUEUED, DEQUEUED)):
            whole.add(entry)
    if rules and received and (open := outline.open):
        started = [call for call in open.calls if call.id in open.started]
        arguments = {call.id: _as_received(open, call, received).arguments for call in started}
        outline = evolve(outline, open=replace(open, received=arguments))

    # New ids count up from the largest, so none collides with an entry on any branch.
    largest = max((int(entry.id, 16) for entry in entries if _is_hex(entry.id)), default=0)
    return evolve(
        outline,
        next_id=largest + 1,
        retired_call_ids=_call_ids(entries) - outline.call_ids,
        queued=whole.queued,
        memory=whole.memory,
    )


def _last_speaker(entries: Sequence[Entry]) -> str | None:
    messages = (entry.message for entry in reversed(entries) if isinstance(entry, MessageEntry))
    return next((m.role for m in messages if m.role != "assistant" or not m.failed), None)


def _call_ids(entries: Sequence[Entry]) -> frozenset[str]:
    messages = (entry.message for entry in entries if isinstance(entry, MessageEntry))
    return frozenset(call.id for m in messages if m.role == "assistant" for call in m.calls)


def estimate(message: Message) -> int:
    chars = 0
    for block in message.content:
        if isinstance(block, Text):
            chars += len(block.text)
        elif isinstance(block, Thinking):
            chars += len(block.thinking)
        elif isinstance(block, ToolCall):
            chars += len(block.name) + len(str(block.arguments))
        elif isinstance(block, File) and block.mime_type == "text/plain":
            chars += len(block.data) * 3 // 4
        else:
            chars += _ATTACHMENT_CHARS
    return -(-chars // CHARS_PER_TOKEN)
