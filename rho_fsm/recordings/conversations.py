"""Reads other programs' conversations as if they were sessions.

A file holds whole conversations, or loose items: messages, spans or the lines of a log. To read
another form of item, teach it to `formats.foreign`.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.formats import records
from rho_fsm.formats.foreign import otel
from rho_fsm.formats.foreign.conversation import (
    Called,
    Conversation,
    Exchange,
    is_item,
    unknown_form,
)
from rho_fsm.messages import AssistantMessage, Message, ToolCall
from rho_fsm.recordings.documents import read_values
from rho_fsm.recordings.reader import Store, is_event_or_entry
from rho_fsm.recordings.record import CONVERSATION, LEFT_OUT, Record
from rho_fsm.recordings.session_events import branch_records
from rho_fsm.rules.rule import FINAL_RESULT, Label

_logger = logging.getLogger("rho_fsm")

_EVENTS_WITH_MESSAGES = ("agent_end", "MESSAGES_SNAPSHOT")  # pi's and AG-UI's.
_MOST_UNDECIDED = 1000  # A trace or a log may begin with lines of types that we do not know.
_IDS = (
    *("conversation_id", "conversationId", "thread_id", "threadId"),
    *("session_id", "sessionId", "chat_id", "chatId"),
)


class Saved(NamedTuple):
    """One conversation, as it was saved."""

    data: Any  # A list of items, or `{"messages": [...]}` with its labels.
    line: int
    lines: tuple[int, ...] = ()  # Those of its items, if they stand loose in the file.


def holds_conversations(source: BinaryIO | Store) -> bool:
    """Whether the source is meant as conversations, and not as events or entries."""
    if isinstance(source, Store):
        return False
    start = source.tell()
    try:
        for _, data in islice(read_values(source), _MOST_UNDECIDED):
            if _is_whole(data):
                return True
            if not isinstance(data, dict) or is_event_or_entry(data):
                return False
            if "type" not in data or is_item(data):
                return True
        return False
    finally:
        source.seek(start)


def _is_whole(data: Any) -> bool:
    if isinstance(data, Mapping):
        return "messages" in data and data.get("type") not in _EVENTS_WITH_MESSAGES
    return isinstance(data, list | tuple)


def read_conversations(file: BinaryIO, partial: bool, in_full: bool) -> Iterator[Record]:
    """The records of each conversation in turn. Its place in the file is its session's id."""
    for number, saved in enumerate(_saved_in(file, partial), 1):
        try:
            found = conversation_records(saved, number, in_full)
        except FormatError as error:
            raise FormatError(f"{'' if saved.lines else f'line {saved.line}: '}{error}") from None
        yield from found


def _saved_in(file: BinaryIO, partial: bool) -> Iterator[Saved]:
    start = file.tell()
    _, first = next(read_values(file))
    file.seek(start)
    if _is_whole(first):
        for line, data in _checked(file, partial):
            if not _is_whole(data):
                raise FormatError(f"line {line}: it has no 'messages', as the lines before it have")
            yield Saved(data, line)
        return
    # A first pass finds where each conversation ends, so that only unfinished ones are in memory.
    ends = {owner: index for index, (owner, _, _) in enumerate(_owned(read_values(file)))}
    file.seek(start)
    open: dict[int, list[tuple[int, Any]]] = {}
    for index, (owner, line, item) in enumerate(_owned(_checked(file, partial))):
        open.setdefault(owner, []).append((line, item))
        if index == ends.get(owner):
            yield _loose(open.pop(owner))
    yield from map(_loose, open.values())  # The last line was cut off, or the file has grown.


def _loose(placed: list[tuple[int, Any]]) -> Saved:
    lines, items = zip(*placed, strict=True)
    return Saved(items, lines[0], lines)


def _checked(file: BinaryIO, partial: bool) -> Iterator[tuple[int, Any]]:
    for line, data in (values := read_values(file)):
        if not isinstance(data, FormatError):
            yield line, data
        elif next(values, None):
            raise FormatError(f"line {line}: {data}")
        elif partial:
            _logger.warning("line %d, the last, is incomplete and is left out", line)
        else:
            raise FormatError(f"line {line}: {data}. If it is still being written, pass --partial")


def _owned(values: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, int, Any]]:
    """Each loose item with a number for its conversation, and its line.

    Items that share an id belong together. One without any goes with the item before it.
    """
    owners: dict[str, int] = {}
    owner = 0
    for line, data in values:
        for item in otel.spans_in(data):
            if ids := _ids_of(item):
                # A resumed session of Claude Code has a new id, but its first line has a parent.
                fresh = owner if item.get("parentUuid") else len(owners)
                owner = next((owners[each] for each in ids if each in owners), fresh)
                owners |= {each: owner for each in ids if each not in owners}
            yield owner, line, item


def _ids_of(item: Any) -> list[str]:
    if not isinstance(item, dict):
        return []
    if otel.is_span(item):
        found = otel.conversation_ids(item)
    elif item.get("type") == "session_meta" and isinstance(item.get("payload"), dict):
        found = [item["payload"].get("id")]
    else:
        found = [item[key] for key in _IDS if key in item][:1]
    return [str(each) for each in found if each is not None]


def conversation_records(saved: Saved, number: int, in_full: bool = False) -> Iterator[Record]:
    """Beside `messages`, a conversation's texts and numbers are its labels."""
    items, left_out = saved.data, Counter[str]()
    labels: dict[str, Label] = {}
    if isinstance(items, Mapping):
        if "messages" not in items:
            raise FormatError(f"it has no 'messages': {unknown_form(dict(items))}")
        for name, value in items.items():
            if type(value) in (str, int, float):
                labels[name] = value
            elif value and isinstance(value, list | dict) and name not in ("messages", "tools"):
                left_out[f"the key {str(name)[:80]!r}"] += 1
        items = items["messages"]
    conversation = Conversation(items, saved.lines)
    entries: list[tuple[int, Entry]] = []

    def store(line: int, time: int, item: Message | records.Record) -> None:
        place = str(len(entries) + 1), str(len(entries)) if entries else None, time
        if isinstance(item, Message):
            entries.append((line, MessageEntry(*place, item)))
        else:
            entries.append((line, records.as_entry(item, *place)))

    store(saved.line, 0, records.Labelled(labels))
    for exchange in conversation.exchanges:
        line = saved.lines[exchange.index] if saved.lines else saved.line
        for time, item in _as_stored(exchange):
            store(line, time, item)
    left_out.update(conversation.left_out)
    header = {"id": number, CONVERSATION: number, LEFT_OUT: dict(left_out)}
    header["on_other_branches"] = 0
    return branch_records(saved.line, header, entries, in_full)


def _as_stored(exchange: Exchange) -> Iterator[tuple[int, Message | records.ToolStart]]:
    if exchange.prompt:
        yield exchange.time, exchange.prompt
    elif len({each.call.id for each in exchange.calls}) == len(exchange.calls):
        yield from _batch(exchange.reply, exchange.calls, exchange.time)
    else:  # Results are matched by id, so calls that share one get a reply each.
        said = [block for block in exchange.said if not isinstance(block, ToolCall)]
        for each in exchange.calls:
            yield from _batch(
                AssistantMessage((*said, each.call), "toolUse"), [each], exchange.time
            )
            said = []


def _batch(
    reply: AssistantMessage, calls: list[Called], time: int
) -> Iterator[tuple[int, Message | records.ToolStart]]:
    """Starts put calls in order, and show that one without a result may have run."""
    yield time, reply
    if len(calls) > 1 or (calls and not calls[0].result):
        for each in sorted(calls, key=lambda each: each.call.name == FINAL_RESULT):
            yield time, records.ToolStart(each.call.id)
    for each in calls:
        if each.result:
            yield each.time, each.result
