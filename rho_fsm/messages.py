"""What a conversation is made of: content blocks, usage and the three kinds of message."""

import base64
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeAlias

from attrs import field, frozen

from rho_fsm.errors import ConfigError

__all__ = [
    "AssistantMessage",
    "File",
    "Image",
    "Message",
    "Text",
    "Thinking",
    "ToolCall",
    "ToolOutput",
    "ToolResultMessage",
    "Usage",
    "UserMessage",
]

_IMAGE_MAGIC = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF.{4}WEBP",
}


@frozen
class Text:
    text: str
    signature: str | None = None  # Opaque; goes back only to the model that made it.


@frozen
class Thinking:
    thinking: str
    signature: str | None = None
    redacted: bool = False


@frozen
class Image:
    data: str = field(repr=False)  # Base64.
    mime_type: str

    @classmethod
    def load(cls, source: bytes | str | os.PathLike[str]) -> Self:
        """Make an image from the bytes or the path of a PNG, JPEG, GIF or WebP file."""
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        for mime_type, magic in _IMAGE_MAGIC.items():
            if re.match(magic, data):
                return cls(base64.b64encode(data).decode(), mime_type)
        what = "these bytes are" if isinstance(source, bytes) else f"{source} is"
        raise ConfigError(f"{what} not a PNG, JPEG, GIF or WebP image")


@frozen
class File:
    """A document that the user attached: a PDF, or UTF-8 text (`text/plain`)."""

    data: str = field(repr=False)  # Base64.
    mime_type: str
    name: str = ""

    @property
    def text(self) -> str | None:
        """The contents of a text file, or None for a PDF."""
        return base64.b64decode(self.data).decode() if self.mime_type == "text/plain" else None


ImageSource: TypeAlias = Image | bytes | str | os.PathLike[str]


def load_images(sources: Iterable[ImageSource]) -> tuple[Image, ...]:
    if isinstance(sources, str | bytes | os.PathLike | Image):
        raise ConfigError("images takes a list: write images=[image]")
    return tuple(item if isinstance(item, Image) else Image.load(item) for item in sources)


@frozen
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] = field(factory=dict)
    signature: str | None = None
    # Why what the model wrote was not a JSON object. Such a call never runs.
    malformed: str | None = None


@frozen
class Usage:
    """Token counts. `input` excludes the cache's; `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = None  # USD, or None when the price is unknown.
    cost_parts: tuple[float, ...] = field(default=(0.0, 0.0, 0.0, 0.0), repr=False)  # By count.

    @property
    def total(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    def __add__(self, other: "Usage") -> "Usage":
        if not other.total and other.cost is None:
            return self
        if not self.total and self.cost is None:
            return other
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            tuple(map(float.__add__, self.cost_parts, other.cost_parts)),
        )


NO_USAGE = Usage()

AssistantBlock: TypeAlias = Text | Thinking | ToolCall


def _joined(content: Iterable[object]) -> str:
    return "".join([block.text for block in content if isinstance(block, Text)])


@frozen
class UserMessage:
    role: ClassVar[Literal["user"]] = "user"
    content: tuple[Text | Image | File, ...]

    @property
    def text(self) -> str:
        return _joined(self.content)


@frozen
class AssistantMessage:
    role: ClassVar[Literal["assistant"]] = "assistant"
    content: tuple[AssistantBlock, ...] = ()
    stop_reason: str = "stop"  # Or "length", "toolUse", "error", "aborted".
    usage: Usage = NO_USAGE
    api: str = ""
    provider: str = ""
    model: str = ""
    error: str | None = None
    prompt_hash: str = ""  # Of the system prompt and tools, which signed thinking is tied to.

    @property
    def text(self) -> str:
        return _joined(self.content)

    @property
    def thinking(self) -> str:
        return "".join([block.thinking for block in self.content if isinstance(block, Thinking)])

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([block for block in self.content if isinstance(block, ToolCall)])

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("error", "aborted")


@frozen
class ToolResultMessage:
    role: ClassVar[Literal["toolResult"]] = "toolResult"
    call_id: str
    name: str
    content: tuple[Text | Image, ...]
    is_error: bool = False
    details: Any = None  # What `keep_details` kept. Never sent to the model.

    @property
    def text(self) -> str:
        return _joined(self.content)


Message: TypeAlias = UserMessage | AssistantMessage | ToolResultMessage


@frozen
class ToolOutput:
    """A tool's answer in full. A tool that has only a value to give returns that instead."""

    text: str
    details: Any = field(default=None, kw_only=True)  # For subscribers, never the model.
    is_error: bool = field(default=False, kw_only=True)
    images: tuple[Image, ...] = field(default=(), kw_only=True, converter=load_images)
    terminate: bool = field(default=False, kw_only=True)  # End the run after this batch.
