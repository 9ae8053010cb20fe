"""Plainer forms of a history, for a provider that refuses it. The log itself never changes."""

import json
from collections.abc import Collection, Iterator, Sequence

from attrs import evolve

from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.formats.records import Fragile, Simplified, record_in
from rho_fsm.messages import (
    AssistantBlock,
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

_LEFT_OUT = (Text("[Left out, because the provider refused it.]"),)


def fragile_in(message: Message) -> set[Fragile]:
    found: set[Fragile] = set()
    for block in message.content:
        if isinstance(block, Thinking) or getattr(block, "signature", None):
            found.add("signatures")
        if not isinstance(block, Text | Thinking):
            found.add("structure")
    return found


def is_simplification(entry: Entry) -> bool:
    return getattr(entry, "custom_type", None) == Simplified.kind


def simplified(entries: Sequence[Entry], without: Collection[Fragile] = ()) -> list[Entry]:
    """The entries as each record says to send those before it, and all of them `without` these."""
    sent: list[Entry] = []
    for entry in entries:
        if is_simplification(entry) and isinstance(record := record_in(entry), Simplified):
            sent = _plainer(sent, record.without)
        sent.append(entry)
    return _plainer(sent, without) if without else sent


def without_reasoning(reply: AssistantMessage, keep_call_signatures: bool) -> AssistantMessage:
    """The reply without its thinking blocks and signatures.

    Signed thinking is valid only while everything before it is unchanged. A call's signature
    depends only on the model, so `keep_call_signatures` can preserve it.
    """

    def unsigned() -> Iterator[AssistantBlock]:
        for block in reply.content:
            if isinstance(block, ToolCall | HostedCall) and keep_call_signatures:
                yield block
            elif isinstance(block, HostedCall):  # Only its own model can take it back.
                yield Text(f"{_in_words(block).text} {block.result}\n")
            elif not isinstance(block, Thinking):
                yield block if block.signature is None else evolve(block, signature=None)

    content = tuple(unsigned())
    return reply if content == reply.content else evolve(reply, content=content)


def _plainer(entries: list[Entry], without: Collection[Fragile]) -> list[Entry]:
    failed = _at_a_failure(entries) if "failed_messages" in without else set()
    newest = next((each for each in reversed(entries) if isinstance(each, MessageEntry)), None)

    def plainer(entry: MessageEntry) -> MessageEntry:
        message = entry.message
        if entry is newest and message.role == "user" and entry.id not in failed:
            return entry  # An answer that was given without its attachments would be wrong.
        if isinstance(message, AssistantMessage):  # Any change makes later signatures invalid.
            message = without_reasoning(message, keep_call_signatures=False)
        elif entry.id in failed:
            message = evolve(message, content=_LEFT_OUT)
        return evolve(entry, message=_as_text(message) if "structure" in without else message)

    return [plainer(each) if isinstance(each, MessageEntry) else each for each in entries]


def _at_a_failure(entries: Sequence[Entry]) -> set[str]:
    """The ids of the messages after the last good reply that a request has failed with."""
    found, before_a_failure = set(), False
    for entry in (each for each in reversed(entries) if isinstance(each, MessageEntry)):
        if entry.message.role != "assistant":
            found |= {entry.id} if before_a_failure else set()
        elif entry.message.failed:
            before_a_failure = before_a_failure or entry.message.stop_reason == "error"
        else:
            break
    return found


def _as_text(message: Message) -> Message:
    if isinstance(message, AssistantMessage):
        blocks = [_in_words(b) if isinstance(b, ToolCall) else b for b in message.content]
        return evolve(message, content=tuple(blocks))
    parts = [
        block.text if isinstance(block, Text | File) and block.text is not None else "[attachment]"
        for block in message.content
    ]
    if isinstance(message, ToolResultMessage):
        # It is quoted, so that a result cannot pass for the user's own words.
        quoted = json.dumps("\n".join(parts), ensure_ascii=False)
        parts = [f"[The tool {message.name} returned this data: {quoted}]"]
    return UserMessage((Text("\n".join(parts)),))


def _in_words(call: ToolCall | HostedCall) -> Text:
    return Text(f"\n[I called {call.name} with {json.dumps(call.arguments, ensure_ascii=False)}]")
