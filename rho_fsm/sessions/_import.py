"""Starting a session from a conversation that another program held."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attrs import evolve

from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.formats.foreign_messages import read_messages
from rho_fsm.formats.old_results import reports_failure
from rho_fsm.messages import AssistantMessage, Message, Text, ToolCall, ToolResultMessage
from rho_fsm.sessions._file import FileStore
from rho_fsm.sessions._fork import Place, fill
from rho_fsm.sessions._memory import MemoryStore
from rho_fsm.sessions._store import SessionStore

_NO_RESULT = Text("No result was recorded, so the outcome is unknown. Check before you repeat it.")


def from_messages(messages: Iterable[Any], target: Place | None = None) -> SessionStore:
    """Make a session from an OpenAI Chat or Anthropic message list, without its system messages.

    `target` is a new path, an empty store, or None for memory. Returns its store.
    """
    now = time.time_ns() // 1_000_000
    entries: list[Entry] = []

    def place() -> tuple[str, str | None, int]:
        return f"{len(entries) + 1:08x}", entries[-1].id if entries else None, now

    for message in _with_calls_closed(read_messages(messages)):
        entries.append(MessageEntry(*place(), message))
    if target is None:
        target = MemoryStore()
    elif isinstance(target, str | os.PathLike):
        target = FileStore(target)
    fill(target, entries)
    return target


def _with_calls_closed(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each call an id of its own and a result.

    The other program may have run a call whose result is missing, so `resume` must not run it.
    """
    ids = _UniqueIds(messages)
    for index, message in enumerate(messages):
        if isinstance(message, AssistantMessage):
            content = tuple(
                evolve(block, id=ids.take(block.id)) if isinstance(block, ToolCall) else block
                for block in message.content
            )
            yield (reply := evolve(message, content=content))
            results = _results_after(messages, index)
            for original, call in zip(message.calls, reply.calls, strict=True):
                if results[original.id]:
                    result = evolve(results[original.id].popleft(), call_id=call.id)
                    in_doubt = not result.is_error and reports_failure(result)
                    yield evolve(result, outcome="unknown", cause="failed") if in_doubt else result
                else:
                    yield ToolResultMessage(
                        call.id,
                        call.name,
                        (_NO_RESULT,),
                        True,
                        outcome="unknown",
                        cause="interrupted",
                    )
        elif not isinstance(message, ToolResultMessage):
            yield message


def _results_after(messages: Sequence[Message], index: int) -> dict[str, deque[ToolResultMessage]]:
    by_id: dict[str, deque[ToolResultMessage]] = defaultdict(deque)
    for later in range(index + 1, len(messages)):
        if not isinstance(result := messages[later], ToolResultMessage):
            break
        by_id[result.call_id].append(result)
    return by_id


class _UniqueIds:
    """Makes call ids unique. The first call keeps its id, and later ones get a numeric suffix."""

    def __init__(self, messages: Sequence[Message]) -> None:
        replies = (message for message in messages if isinstance(message, AssistantMessage))
        self._original = {call.id for reply in replies for call in reply.calls}
        self._taken = {""}
        self._number = 1

    def take(self, wanted: str) -> str:
        new = wanted
        while new in self._taken or (new != wanted and new in self._original):
            self._number += 1
            new = f"{wanted or 'call'}_{self._number}"
        self._taken.add(new)
        return new
