"""Reads other programs' conversations, which are lists of messages, as if they were sessions.

To read another form of message, teach it to `formats.foreign_messages`.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from attrs import evolve

from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.formats import records
from rho_fsm.formats.foreign_messages import read_messages
from rho_fsm.formats.jsonl import read_lines
from rho_fsm.formats.old_results import reports_failure
from rho_fsm.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from rho_fsm.outcomes import Outcome
from rho_fsm.recordings.reader import Store
from rho_fsm.recordings.record import CONVERSATION, Record
from rho_fsm.recordings.session_events import session_records
from rho_fsm.rules.rule import FINAL_RESULT

_EVENTS_WITH_MESSAGES = ("agent_end", "MESSAGES_SNAPSHOT")  # pi's and AG-UI's.
_FORM = 'each line must be one whole conversation, as {"messages": [...]}'


def holds_conversations(source: BinaryIO | Store) -> bool:
    """Whether the first line is meant as a conversation, and not as an event or an entry."""
    if isinstance(source, Store):
        return False
    start = source.tell()
    _, first = next(read_lines(source), (0, None))
    source.seek(start)
    if isinstance(first, FormatError):
        opening = source.readline(8).decode("utf-8-sig", "replace").strip()
        source.seek(start)
        # Indented JSON. `read_conversations` explains the right format.
        return opening in ("{", "[")
    if not isinstance(first, dict):
        return isinstance(first, list)
    if "messages" in first:
        return first.get("type") not in _EVENTS_WITH_MESSAGES
    return "type" not in first and "journal" not in first


def read_conversations(file: BinaryIO, with_json: bool) -> Iterator[Record]:
    """The records of each line in turn. A conversation's place in the file is its session's id."""
    for number, (line, data) in enumerate(read_lines(file), 1):
        try:
            if isinstance(data, FormatError):
                raise FormatError(f"{data}: {_FORM}")
            found = conversation_records(data, number, line, with_json)
        except FormatError as error:
            raise FormatError(f"line {line}: {error}") from None
        yield from found


def conversation_records(
    data: Any, number: int, line: int, with_json: bool = False
) -> Iterator[Record]:
    """`data` is `{"messages": [...]}`. Its other texts and numbers are its labels."""
    if not isinstance(data, Mapping) or "messages" not in data:
        raise FormatError(f"it has no 'messages': {_FORM}")
    labels = {name: value for name, value in data.items() if type(value) in (str, int, float)}
    entries: list[tuple[int, Entry]] = []
    for item in (records.Labelled(labels), *_as_stored(read_messages(data["messages"]))):
        place = str(len(entries) + 1), str(len(entries)) if entries else None, 0
        if isinstance(item, Message):
            entries.append((line, MessageEntry(*place, item)))
        else:
            entries.append((line, records.as_entry(item, *place)))
    return session_records(line, {"id": number, CONVERSATION: number}, entries, with_json)


def _as_stored(messages: Sequence[Message]) -> Iterator[Message | records.ToolStart]:
    """The messages with a start for each call, since a call without a result may have run."""
    for index, message in enumerate(messages):
        if isinstance(message, AssistantMessage):
            pairs = _with_results(message.calls, messages, index + 1)
            if len({call.id for call in message.calls}) == len(pairs):
                yield from _batch(message, pairs)
                continue
            # Results are matched by id, so calls that share one get a reply each.
            said = tuple([block for block in message.content if not isinstance(block, ToolCall)])
            for pair in pairs:
                yield from _batch(evolve(message, content=(*said, pair[0])), [pair])
                said = ()
        elif not isinstance(message, ToolResultMessage):
            yield message


def _with_results(
    calls: Sequence[ToolCall], messages: Sequence[Message], first: int
) -> list[tuple[ToolCall, ToolResultMessage | None]]:
    results: dict[str, deque[ToolResultMessage]] = defaultdict(deque)
    for result in messages[first : first + len(calls)]:
        if not isinstance(result, ToolResultMessage):
            break
        results[result.call_id].append(result)
    return [(call, results[call.id].popleft() if results[call.id] else None) for call in calls]


def _batch(
    reply: AssistantMessage, pairs: list[tuple[ToolCall, ToolResultMessage | None]]
) -> Iterator[Message | records.ToolStart]:
    yield reply
    for call in sorted(reply.calls, key=lambda call: call.name == FINAL_RESULT):
        yield records.ToolStart(call.id)
    for _, result in pairs:
        if result and (result.is_error or reports_failure(result)):
            outcome: Outcome = "no_effect" if result.is_error else "unknown"
            yield evolve(result, outcome=outcome, cause="failed")
        elif result:
            yield result
