"""Keeps a session going after a server refuses an attachment in its history.

An image or a PDF that a server refuses would be refused in every later request too. Servers seldom
say which one they mean, so the adapter sends the request again with suspects left out, fewest
first, until one is accepted. A refused request is not billed. The core deals with any other cause.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from attrs import evolve

from rho_fsm.messages import File, Image, Message, Text, UserMessage
from rho_fsm.providers._failures import Rejection

Attachment: TypeAlias = Image | File
Parts: TypeAlias = frozenset[Attachment]

_ABOUT_ATTACHMENTS = r"image|vision|modal|media|mime|pdf|document|\bfiles?\b|file_|_file|base64"
_ABOUT_THEIR_NUMBER = r"too many|many-image|at most|up to \d|maximum of|too much media"
_SINGLE_SUSPECTS = 6  # Each costs a request, so beyond this many they are left out together.
_log = logging.getLogger("rho_fsm")


class Withholding:
    """What one model has accepted and refused in one conversation.

    Nothing is withheld at first. A part becomes withheld once a request without it has succeeded.
    This is remembered only in memory, so a later process has to find the part again. The newest
    prompt is always sent complete, because its author should be told of a refusal.
    """

    def __init__(self) -> None:
        self._withheld: Parts = frozenset()
        self._accepted: tuple[Message, ...] = ()  # The messages of the last successful request.

    def apply(self, messages: tuple[Message, ...], suspects: Parts) -> tuple[Message, ...]:
        """`messages` without what is withheld, and without `suspects`."""
        if not (parts := self._withheld | suspects):
            return messages
        earlier, prompt = _split(messages)
        return (*[_without(message, parts) for message in earlier], *prompt)

    def succeeded(self, messages: tuple[Message, ...], suspects: Parts, server: str) -> None:
        self._accepted = messages
        # Stop withholding a part that the user attached again and the server accepted.
        if self._withheld:
            self._withheld -= {*_attachments(_split(messages)[1])}
        if suspects:
            self._withheld |= suspects
            _log.warning("%s refused %s, so requests now leave it out", server, _listed(suspects))

    def suspects(self, messages: tuple[Message, ...], error: Rejection) -> Iterator[Parts]:
        """The sets of parts to try the request without, in order."""
        choices = self._attachments_to_try(_split(messages)[0], error)
        fresh = (frozenset(choice) - self._withheld for choice in choices)
        yield from filter(None, dict.fromkeys(fresh))

    def explain(self, messages: tuple[Message, ...], error: Rejection) -> str:
        """What to tell the user about the newest prompt's attachments, once all else has failed."""
        attached = _attachments(_split(messages)[1])
        if error.kind == "overflow" and not error.too_many_bytes:
            attached = [part for part in attached if isinstance(part, File)]
        if not attached:
            return ""
        if len(attached) == 1 and re.search(_ABOUT_ATTACHMENTS, error.said):
            self._withheld |= {*attached}
        return (
            f" The prompt has {_listed(attached)} attached. If this model cannot take that, use "
            "another model or attach it in another form; later prompts will go on without it."
        )

    def _attachments_to_try(
        self, messages: Sequence[Message], error: Rejection
    ) -> list[list[Attachment]]:
        known = set(_attachments(self._accepted))
        sent = [part for part in _attachments(messages) if part not in self._withheld]
        old = [part for part in sent if part in known]
        new = [part for part in sent if part not in known]
        documents: list[Attachment] = [part for part in new if isinstance(part, File)]
        if error.kind == "overflow" and not error.too_many_bytes:
            # One PDF can fill the context window. Compaction handles any other overflow.
            return [documents]
        choices: list[list[Attachment]] = []
        if error.too_many_bytes or re.search(_ABOUT_THEIR_NUMBER, error.said):
            choices += [old, sent[: len(sent) // 2], sent[:-1]]  # The oldest matter least.
        if error.too_many_bytes or re.search(_ABOUT_ATTACHMENTS, error.said):
            largest = sorted(new, key=lambda part: -len(part.data))[:_SINGLE_SUSPECTS]
            choices += [[part] for part in largest]
            newest = _attachments(messages[-1:])
            choices += [documents, [part for part in new if part not in newest]]
        return [*choices, new, sent]


def _split(messages: tuple[Message, ...]) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """The messages before the newest prompt, and that prompt if it is still the last message."""
    if messages and isinstance(messages[-1], UserMessage):
        return messages[:-1], messages[-1:]
    return messages, ()


def _attachments(messages: Iterable[Message]) -> list[Attachment]:
    """The images and PDFs. A text file goes as text, which every server takes."""
    found = [
        part
        for message in messages
        for part in message.content
        if isinstance(part, Image) or (isinstance(part, File) and part.mime_type != "text/plain")
    ]
    return list(dict.fromkeys(found))


def _without(message: Message, parts: Parts) -> Message:
    if not any(isinstance(p, Image | File) and p in parts for p in message.content):
        return message
    content = [
        Text(f"[{_name(part)} was here, but it is left out because the server refused it.]")
        if part in parts
        else part
        for part in message.content
    ]
    return evolve(message, content=tuple(content))  # type: ignore[arg-type]


def _name(part: object) -> str:
    if isinstance(part, File):
        return f"the file {part.name!r}" if part.name else "a PDF"
    return "an image"


def _listed(parts: Iterable[object]) -> str:
    return " and ".join(sorted({_name(part) for part in parts})[:5])
