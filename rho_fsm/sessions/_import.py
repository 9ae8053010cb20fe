"""Starting a session from a conversation that another program held."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from attrs import evolve

from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.messages import Message, Text, ToolCall, ToolResultMessage
from rho_fsm.sessions._file import FileStore
from rho_fsm.sessions._fork import Place, fill
from rho_fsm.sessions._memory import MemoryStore
from rho_fsm.sessions._store import SessionStore

if TYPE_CHECKING:
    from rho_fsm.formats.foreign.conversation import Exchange

_logger = logging.getLogger("rho_fsm")
_NO_RESULT = Text("No result was recorded, so the outcome is unknown. Check before you repeat it.")


def from_messages(messages: Iterable[Any], target: Place | None = None) -> SessionStore:
    """Make a session from another program's list of messages, without its system messages.

    `target` is a new path, an empty store, or None for memory. Returns its store.
    """
    # Imported late, because only an import needs the readers.
    from rho_fsm.formats.foreign.conversation import Conversation, left_out_note

    now = time.time_ns() // 1_000_000
    entries: list[Entry] = []

    def place() -> tuple[str, str | None, int]:
        return f"{len(entries) + 1:08x}", entries[-1].id if entries else None, now

    conversation = Conversation(messages, whole=True)
    if conversation.left_out:
        _logger.warning("%s", left_out_note(conversation.left_out))
    for message in _with_calls_closed(conversation.exchanges):
        entries.append(MessageEntry(*place(), message))
    if target is None:
        target = MemoryStore()
    elif isinstance(target, str | os.PathLike):
        target = FileStore(target)
    fill(target, entries)
    return target


def _with_calls_closed(exchanges: Sequence["Exchange"]) -> Iterator[Message]:
    """Give each call an id of its own and a result.

    The other program may have run a call whose result is missing, so `resume` must not run it.
    """
    ids = _UniqueIds({each.call.id for exchange in exchanges for each in exchange.calls})
    for exchange in exchanges:
        if exchange.prompt:
            yield exchange.prompt
            continue
        content = tuple(
            evolve(block, id=ids.take(block.id)) if isinstance(block, ToolCall) else block
            for block in exchange.said
        )
        yield (reply := evolve(exchange.reply, content=content))
        for original, call in zip(exchange.calls, reply.calls, strict=True):
            if original.result:
                yield evolve(original.result, call_id=call.id)
            else:
                yield ToolResultMessage(
                    call.id, call.name, (_NO_RESULT,), True, outcome="unknown", cause="interrupted"
                )


class _UniqueIds:
    """Makes call ids unique. The first call keeps its id, and later ones get a numeric suffix."""

    def __init__(self, original: set[str]) -> None:
        self._original = original
        self._taken = {""}
        self._number = 1

    def take(self, wanted: str) -> str:
        new = wanted
        while new in self._taken or (new != wanted and new in self._original):
            self._number += 1
            new = f"{wanted or 'call'}_{self._number}"
        self._taken.add(new)
        return new
