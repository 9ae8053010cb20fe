"""All that the core knows of the log: sizes, places to cut, and calls that lack a result.

A live run and a reloaded session fold the same entries with the same code, so they cannot differ.
"""

import re
from collections.abc import Sequence
from typing import Any, Final

from attrs import evolve, frozen

from rho_fsm import _pi
from rho_fsm.core._log import message_of, window_of
from rho_fsm.entries import (
    TOOL_RESULT,
    TOOL_START,
    CompactionEntry,
    CustomEntry,
    Entry,
    MessageEntry,
)
from rho_fsm.errors import FormatError
from rho_fsm.messages import (
    AssistantMessage,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
)

CHARS_PER_TOKEN: Final = 4
_IMAGE_CHARS: Final = 4800
_is_hex = re.compile("[0-9a-f]{8,15}").fullmatch


@frozen
class Item:
    """One message of the context."""

    id: str
    role: str
    tokens: int
    opens_group: bool  # A cut before it parts no call from its result.
    call_ids: tuple[str, ...] = ()


@frozen
class Answer:
    """A call's result, which becomes a message once its siblings have theirs."""

    message: ToolResultMessage
    terminate: bool = False
    entry: MessageEntry | None = None  # Once it is a message in the log.


@frozen
class OpenCalls:
    """The last reply, while some of its calls have no result message."""

    entry: MessageEntry
    calls: tuple[ToolCall, ...]
    started: tuple[str, ...] = ()
    answers: tuple[Answer, ...] = ()


@frozen
class Outline:
    leaf: str | None = None
    next_id: int = 1
    items: tuple[Item, ...] = ()
    call_ids: frozenset[str] = frozenset()
    summary_tokens: int = 0
    item_tokens: int = 0
    # The model's own last count of the whole context, plus estimates of what came after it.
    measured: int | None = None
    awaits_reply: bool = False
    open: OpenCalls | None = None

    def extended(self, entries: Sequence[Entry]) -> "Outline":
        leaf, measured, awaits_reply, open = self.leaf, self.measured, self.awaits_reply, self.open
        added: list[Item] = []
        for entry in entries:
            leaf = entry.id
            message = message_of(entry)
            if isinstance(entry, CustomEntry) and open:
                open = _with_record(open, entry)
            if message is None or (message.role == "assistant" and message.failed):
                continue
            tokens = estimate(message)
            measured = measured and measured + tokens
            calls: tuple[ToolCall, ...] = ()
            if not isinstance(entry, MessageEntry):  # A notice: it may land among open calls.
                opens_group = open is None
            elif isinstance(message, ToolResultMessage):
                opens_group, awaits_reply = False, True
                open = open and _with_answer(open, Answer(message, entry=entry))
            else:
                opens_group, awaits_reply = True, message.role == "user"
                if isinstance(message, AssistantMessage):
                    calls, measured = message.calls, message.usage.total or measured
                open = OpenCalls(entry, calls) if calls else None
            ids = tuple([call.id for call in calls])
            added.append(Item(entry.id, message.role, tokens, opens_group, ids))

        new_ids = [call_id for item in added for call_id in item.call_ids]
        return Outline(
            leaf,
            self.next_id + len(entries),
            self.items + tuple(added),
            self.call_ids.union(new_ids) if new_ids else self.call_ids,
            self.summary_tokens,
            self.item_tokens + sum([item.tokens for item in added]),
            measured,
            awaits_reply,
            open,
        )

    def compacted(self, entry: CompactionEntry, cut: int) -> "Outline":
        """The outline once the summary in `entry` stands for the items before index `cut`."""
        kept = self.items[cut:]
        summary = message_of(entry)
        assert summary is not None
        return evolve(
            self,
            leaf=entry.id,
            next_id=self.next_id + 1,
            items=kept,
            call_ids=frozenset(call_id for item in kept for call_id in item.call_ids),
            summary_tokens=estimate(summary),
            item_tokens=sum(item.tokens for item in kept),
            measured=None,  # It counted what is now gone.
        )


def outline_of(entries: Sequence[Entry]) -> Outline:
    """The outline of a stored session."""
    compaction, kept, recent = window_of(entries)
    outline = Outline().extended(kept)
    if compaction:
        outline = outline.compacted(compaction, 0)
    # New ids count up from the largest, so none collides with an entry on any branch.
    largest = max((int(entry.id, 16) for entry in entries if _is_hex(entry.id)), default=0)
    return evolve(outline.extended(recent), next_id=largest + 1)


def estimate(message: Message) -> int:
    chars = 0
    for block in message.content:
        if isinstance(block, Text):
            chars += len(block.text)
        elif isinstance(block, Thinking):
            chars += len(block.thinking)
        elif isinstance(block, ToolCall):
            chars += len(block.name) + len(str(block.arguments))
        else:
            chars += _IMAGE_CHARS
    return -(-chars // CHARS_PER_TOKEN)


def start_record(call_id: str) -> dict[str, Any]:
    return {"toolCallId": call_id}


def result_record(answer: Answer) -> dict[str, Any]:
    return {"message": _pi.write_message(answer.message), "terminate": answer.terminate}


def _with_record(open: OpenCalls, entry: CustomEntry) -> OpenCalls:
    if entry.custom_type == TOOL_START and isinstance(entry.data, dict):
        return evolve(open, started=(*open.started, str(entry.data.get("toolCallId"))))
    if entry.custom_type == TOOL_RESULT and isinstance(entry.data, dict):
        try:
            message = _pi.read_message(entry.data.get("message"))
        except FormatError:
            return open  # The call then counts as interrupted, which is safe.
        if isinstance(message, ToolResultMessage):
            answer = Answer(message, bool(entry.data.get("terminate")))
            return evolve(open, answers=(*open.answers, answer))
    return open


def _with_answer(open: OpenCalls, answer: Answer) -> OpenCalls | None:
    answers = (*open.answers, answer)
    in_log = {answer.message.call_id for answer in answers if answer.entry}
    if all(call.id in in_log for call in open.calls):
        return None
    return evolve(open, answers=answers)
