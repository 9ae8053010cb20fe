"""The core's summary of the log: token counts, cut points, open calls, queues and rule states.

A live run and a reloaded session fold the same entries with the same code, so they cannot differ.
"""

import operator
import re
from collections.abc import Sequence
from typing import Annotated, Final

from attrs import evolve, field, frozen
from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY, PRESENCE_IN_KEY, SIZE_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core.log._call_fold import CallFold, Complete
from rho_fsm.core.log._log import branch, continuation, message_of, window_of
from rho_fsm.core.log._open_calls import Answer, OpenCalls
from rho_fsm.core.log._simplify import fragile_in
from rho_fsm.entries import CompactionEntry, CustomEntry, Entry, MessageEntry, NoticeEntry
from rho_fsm.formats import records
from rho_fsm.messages import (
    AssistantMessage,
    File,
    HostedCall,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from rho_fsm.rules.engine import Memory, Rulebook
from rho_fsm.rules.rule import Label, Rule

CHARS_PER_TOKEN: Final = 4
_ATTACHMENT_CHARS: Final = 4800
_is_hex = re.compile("[0-9a-f]{8,15}").fullmatch


class Item(Struct, frozen=True, gc=False):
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

    def with_record(self, record: records.Queued | records.Dequeued) -> "Queued":
        if isinstance(record, records.Dequeued):
            return replace(self, **{record.queue: ()})
        item = record.message if record.queue == "prompt" else record.text
        if item is None:
            return self
        return replace(self, **{record.queue: (*getattr(self, record.queue), item)})


class Untold(Struct, frozen=True):
    """A resolution that the model has yet to hear of."""

    tool: str
    record: records.Resolved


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
    memory: Memory = Memory()
    untold: tuple[Untold, ...] = ()
    # What the history has that a provider may refuse, apart from what it has already given up.
    fragile: frozenset[records.Fragile] = field(default=frozenset(), metadata=NOT_IN_KEY)
    labels: dict[str, Label] = field(factory=dict, metadata=NOT_IN_KEY)

    def extended(
        self, entries: Sequence[Entry], book: Rulebook, complete: Complete | None = None
    ) -> "Outline":
        fold = _Fold(self, book, complete)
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
            open=fold.calls.open,
            retired_call_ids=self.retired_call_ids,
            queued=fold.queued,
            memory=fold.calls.memory,
            untold=fold.untold,
            fragile=fold.fragile,
            labels=fold.labels,
        )

    def with_starts(self, book: Rulebook) -> "Outline":
        """An outline stored at revision 2 counted a call only once it had ended."""
        if self.open is None or self.memory.rules is not None:
            return self
        fold = CallFold(book, self.open, self.memory, None)
        for call_id in self.open.started:
            if not self.open.is_answered(call_id):
                fold.start_own(call_id, {}, 0)
                if outcome := self.open.outcomes.get(call_id):
                    fold.add_record(records.Resolved(call_id, outcome), 0)
        return evolve(self, memory=fold.memory)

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

    def __init__(self, outline: Outline, book: Rulebook, complete: Complete | None) -> None:
        self.measured, self.awaits_reply = outline.measured, outline.awaits_reply
        self.queued, self.untold, self.labels = outline.queued, outline.untold, outline.labels
        self.calls = CallFold(book, outline.open, outline.memory, complete)
        self.items: list[Item] = []
        self.fragile = outline.fragile
        self._book = book

    def add(self, entry: Entry) -> None:
        if isinstance(entry, CustomEntry):
            if record := records.record_in(entry):
                self._add_record(record, entry.timestamp)
            return
        message = message_of(entry)
        if message is None:
            return
        if message.role == "assistant" and message.failed:
            self.fragile |= {"failed_messages"} if message.stop_reason == "error" else set()
            return
        if "structure" not in self.fragile or message.role == "assistant":
            self.fragile |= fragile_in(message)
        tokens = estimate(message)
        self.measured = self.measured and self.measured + tokens
        calls: tuple[ToolCall, ...] = ()
        hosted: tuple[HostedCall, ...] = ()
        if not isinstance(entry, MessageEntry):  # A notice, which may land among open calls.
            opens_group = self.calls.open is None
            if isinstance(entry, NoticeEntry) and entry.custom_type == records.RESOLVED_NOTICE:
                self.untold = self.untold[1:]
        elif isinstance(message, ToolResultMessage):
            opens_group, self.awaits_reply = False, True
            self.calls.add_answer(Answer(message, entry=entry), entry.timestamp)
        else:
            opens_group, self.awaits_reply = True, message.role == "user"
            if isinstance(message, AssistantMessage):
                calls, hosted = message.calls, message.hosted_calls
                # A vendor counts the context again for each of its own calls.
                self.measured = (not hosted and message.usage.total) or self.measured
                self.fragile -= {"failed_messages"}
            self.calls.begin_batch(entry, calls, hosted)
            if message.role == "user":
                self.calls.memory = self._book.prompted(self.calls.memory, message.text)
        ids = tuple([call.id for call in calls])
        self.items.append(Item(entry.id, message.role, tokens, opens_group, ids))

    def _add_record(self, record: records.Record, at: int) -> None:
        if isinstance(record, records.Queued | records.Dequeued):
            self.queued = self.queued.with_record(record)
        elif isinstance(record, records.Simplified):
            self.fragile -= {*record.without}
        elif isinstance(record, records.Labelled):
            self.labels = self.labels | record.labels
        else:
            unresolved = self.calls.memory.unresolved
            if (
                isinstance(record, records.Resolved)
                and record.tell
                and record.call_id in unresolved
            ):
                self.untold += (Untold(unresolved[record.call_id].call.name, record),)
            self.calls.add_record(record, at)


def outline_of(
    entries: Sequence[Entry],
    rules: Sequence[Rule] = (),
    complete: Complete | None = None,
    known: tuple[int, Outline] | None = None,
) -> Outline:
    """The outline of a stored session, for a state whose setup has these `rules`.

    `known` is a number of its first entries, and their outline.
    """
    count, start = known or (0, Outline())
    new = entries[count:]
    if (path := continuation(new, start.leaf)) is not None:
        outline = start.extended(path, Rulebook(rules), complete)
    else:
        outline = _of_last_branch(entries, rules, complete)
    # New ids count up from the largest, so none collides with an entry on any branch.
    largest = max((int(entry.id, 16) for entry in new if _is_hex(entry.id)), default=0)
    retired = (start.retired_call_ids | start.call_ids | _call_ids(new)) - outline.call_ids
    return evolve(outline, next_id=max(start.next_id, largest + 1), retired_call_ids=retired)


def _of_last_branch(
    entries: Sequence[Entry], rules: Sequence[Rule], complete: Complete | None
) -> Outline:
    path, (compaction, kept, recent) = branch(entries), window_of(entries)
    # Rules and queues depend on the whole branch, including what was summarised away.
    outline = whole = Outline().extended(path, Rulebook(rules), complete)
    if len(recent) < len(path) or not all(map(operator.is_, recent, path)):
        context = Outline().extended(kept, no_rules := Rulebook(()))
        context = context.compacted(compaction, 0) if compaction else context
        context = context.extended(recent, no_rules)
        # The summary replaced every message, so the full branch must say who spoke last.
        if compaction and not _last_speaker([*kept, *recent]):
            context = evolve(context, awaits_reply=_last_speaker(path) in ("user", "toolResult"))
        outline = evolve(
            context,
            queued=whole.queued,
            memory=whole.memory,
            untold=whole.untold,
            fragile=whole.fragile,
            labels=whole.labels,
        )
    return outline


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
        elif isinstance(block, HostedCall):
            chars += len(block.signature or block.result)
        elif isinstance(block, File) and block.mime_type == "text/plain":
            chars += len(block.data) * 3 // 4
        else:
            chars += _ATTACHMENT_CHARS
    return -(-chars // CHARS_PER_TOKEN)
