"""Encodes a conversation as alternating input and model output, and caches what is encoded."""

import asyncio
import base64
import copy
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Protocol, TypeAlias

import msgspec
from attrs import evolve

from rho_fsm.messages import (
    AssistantBlock,
    AssistantMessage,
    File,
    HostedCall,
    Image,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    image_type,
)
from rho_fsm.providers._json import Object, load_signature

Input: TypeAlias = UserMessage | ToolResultMessage
Part: TypeAlias = Text | Image | File  # Here a `File` is a PDF: a text file has become `Text`.
Results: TypeAlias = list[tuple[ToolResultMessage, list[Part]]]  # Each with its sendable content.

_CONTINUE = UserMessage((Text("Continue."),))
_GROUPS_AT_ONCE = 500  # A long session's first request must not hold up the event loop.
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


class Writer(Protocol):
    """Writes the input and the model output of a conversation in one protocol's format.

    `History.copy` copies it shallowly, so it must replace any state of its own at each output.
    """

    @property
    def call_id(self) -> str:
        """A regex for the call ids that the server accepts. It must match nine alphanumerics."""

    @property
    def resumes(self) -> bool:
        """Whether a turn that ends on a hosted call goes on when it is sent as the last message."""

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        """Encode everything that the model said between two inputs."""

    def input(self, results: Results, prompts: list[list[Part]], last: bool) -> list[Object]:
        """Encode everything that the model was sent between two outputs."""


class History:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        # The messages in `_encoded`: all but the last input, which may still grow.
        self._settled: tuple[Message, ...] = ()
        self._encoded = bytearray()
        self._used_ids: set[str] = set()
        # The call ids of the last output, each as stored and as sent.
        self._last_call_ids: list[tuple[str, str]] = []

    def copy(self) -> "History":
        twin = copy.copy(self)
        twin.writer = copy.copy(self.writer)
        twin._encoded, twin._used_ids = self._encoded.copy(), self._used_ids.copy()
        return twin

    def leads_to(self, messages: tuple[Message, ...]) -> bool:
        # Tuples compare items by identity first, so this does not look inside the messages.
        count = len(self._settled)
        return messages[:count] == self._settled and not any(map(_is_output, messages[count:][:1]))

    async def encode(self, messages: tuple[Message, ...]) -> tuple[bytearray, bytes]:
        """Return the items of the JSON array in two parts: the cached ones and the last input.

        Servers require a conversation to begin and end with input, unless its turn was paused.
        """
        start = len(self._settled)
        added = ((at, new) for at, new in enumerate(messages[start:], start) if not _is_blank(new))
        inputs: list[Input] = []
        groups = groupby(added, lambda item: _is_output(item[1]))
        for count, (is_output, group) in enumerate(groups, 1):
            if count % _GROUPS_AT_ONCE == 0:
                await asyncio.sleep(0)
            side = list(group)
            if is_output:
                outputs = [new for _, new in side if isinstance(new, AssistantMessage)]
                items = self._input(inputs, last=False) + self._output(outputs)
                self._encoded += msgspec.json.encode(items)[1:-1] + b","
                start, inputs = side[-1][0] + 1, []
            else:
                inputs = [new for _, new in side if not isinstance(new, AssistantMessage)]
        self._settled = messages[:start]
        if not inputs and start and self.writer.resumes and _is_paused(messages[start - 1]):
            return self._encoded[:-1], b""
        return self._encoded, msgspec.json.encode(self._input(inputs, last=True))[1:-1]

    def _output(self, messages: list[AssistantMessage]) -> list[Object]:
        self._last_call_ids = []
        blocks: list[AssistantBlock] = []
        for message in messages:
            if blocks:
                blocks.append(Text("\n\n"))
            blocks += [
                self._sendable_call(b) if isinstance(b, ToolCall) else b for b in message.content
            ]
        return self.writer.output(blocks)

    def _sendable_call(self, call: ToolCall) -> ToolCall:
        # pi appends a Responses item id to the call id after "|". We keep it in the signature.
        sent, _, item_id = call.id.partition("|")
        while sent in self._used_ids or not re.fullmatch(self.writer.call_id, sent):
            seed = f"{len(self._used_ids)} {call.id} {sent}"
            sent = hashlib.sha256(seed.encode()).hexdigest()[:9]
        self._used_ids.add(sent)
        self._last_call_ids.append((call.id, sent))
        # A model may invent a tool name that servers refuse.
        name = _NOT_IN_A_NAME.sub("_", call.name)[:64] or "unnamed"
        return ToolCall(sent, name, call.arguments, call.signature or item_id or None)

    def _input(self, messages: list[Input], last: bool) -> list[Object]:
        sent_ids: dict[str, list[str]] = {}
        for stored, sent in reversed(self._last_call_ids):
            sent_ids.setdefault(stored, []).append(sent)
        results: Results = []
        prompts: list[list[Part]] = []
        for message in messages or [_CONTINUE]:
            if isinstance(message, UserMessage):
                prompts.append(_parts(message))
                continue
            if (ids := sent_ids.get(message.call_id)) and (sent := ids.pop()) != message.call_id:
                message = evolve(message, call_id=sent)
            results.append((message, _parts(message)))
        return self.writer.input(results, prompts, last)


def _is_output(message: Message) -> bool:
    return isinstance(message, AssistantMessage)


def _is_blank(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and not (
        message.text.strip() or message.calls or message.hosted_calls
    )


def _is_paused(message: Message) -> bool:
    return any(isinstance(last, HostedCall) and last.signature for last in message.content[-1:])


def own_blocks(call: HostedCall) -> list[Object]:
    """The vendor's JSON for a call that it ran, as it came."""
    return load_signature(call.signature, list[Object]) or []


def in_words(call: HostedCall) -> Text:
    """What stands for a hosted call whose own blocks cannot be sent."""
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return Text(f"[I called {call.name} with {arguments}] {call.result}".strip())


def _parts(message: Input) -> list[Part]:
    """A message's content as servers take it: never empty, and with no blank text."""
    content = [_sendable(part) for part in message.content]
    kept = [part for part in content if not isinstance(part, Text) or part.text.strip()]
    return kept or [Text("(empty)" if isinstance(message, UserMessage) else "(no output)")]


def _sendable(part: Part) -> Part:
    if isinstance(part, Image):  # Tools mislabel images, and servers check the label.
        with suppress(ValueError):
            return Image(part.data, image_type(base64.b64decode(part.data[:16])) or part.mime_type)
    elif isinstance(part, File):
        try:
            text = part.text
        except ValueError:  # This can happen if another program wrote the session.
            text = "(This file is damaged, and cannot be shown.)"
        if text is not None:
            name = f" name={json.dumps(part.name, ensure_ascii=False)}" if part.name else ""
            return Text(f"<file{name}>\n{text}\n</file>")
    return part


def text_of(content: Sequence[Part]) -> str:
    return "\n".join([part.text for part in content if isinstance(part, Text)])


def attachments_of(content: Sequence[Part]) -> list[Image | File]:
    return [part for part in content if not isinstance(part, Text)]


def data_url(part: Image | File) -> str:
    return f"data:{part.mime_type};base64,{part.data}"


def pdf_name(file: File) -> str:
    """OpenAI requires a file name, and infers the file's type from its extension."""
    name = file.name or "document"
    return name if name.endswith(".pdf") else f"{name}.pdf"
