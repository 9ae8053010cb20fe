"""What a conversation is made of: content blocks, usage and the three kinds of message."""

import base64
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar, Literal, Self, TypeAlias

from attrs import field, frozen

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.errors import ConfigError
from rho_fsm.outcomes import Cause, Objection, Outcome

__all__ = [
    "AssistantMessage",
    "Citation",
    "File",
    "HostedCall",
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

# Vendors accept images of 5 to 20 MB. An image that is too large for a vendor is left out of the
# requests to that vendor.
IMAGE_BYTES = 20 * 2**20
FILE_BYTES = 32 * 2**20

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+://|data:[\w.+-]*[/;,])", re.IGNORECASE)
_IMAGE_MAGIC = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF.{4}WEBP",
}


@frozen
class Citation:
    """A source that the vendor gives for a piece of text."""

    url: str
    title: str = ""
    quote: str = ""


@frozen
class Text:
    text: str
    signature: str | None = None  # Opaque; goes back only to the model that made it.
    citations: tuple[Citation, ...] = field(default=(), repr=False)
    commentary: bool = field(default=False, repr=False)  # A remark on the way to the answer.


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
        data = read_source(source, IMAGE_BYTES, "an image")
        if mime_type := image_type(data):
            return cls(base64.b64encode(data).decode(), mime_type)
        what = f"{source} is" if isinstance(source, str | os.PathLike) else "these bytes are"
        raise ConfigError(f"{what} not a PNG, JPEG, GIF or WebP image: convert it to one first")


@frozen
class File:
    """A document in a prompt or a result: a PDF, or UTF-8 text (`text/plain`)."""

    data: str = field(repr=False)  # Base64.
    mime_type: str
    name: str = ""

    @classmethod
    def load(cls, source: bytes | str | os.PathLike[str]) -> Self:
        """Make a document from the bytes or the path of a PDF or a text."""
        data = read_source(source, FILE_BYTES, "a file")
        name = os.path.basename(source) if isinstance(source, str | os.PathLike) else ""
        return cls(
            base64.b64encode(data).decode(),
            "application/pdf" if is_pdf(data) else "text/plain",
            name,
        )

    @property
    def text(self) -> str | None:
        """The contents of a text file, or None for a PDF."""
        return base64.b64decode(self.data).decode() if self.mime_type == "text/plain" else None


ImageSource: TypeAlias = Image | bytes | str | os.PathLike[str]


def read_source(source: object, limit: int, noun: str) -> bytes:
    """The bytes that a user gave, or those of the file that they named, if within `limit`."""
    if isinstance(source, bytes | bytearray | memoryview):
        data, subject = bytes(source), "the data"
    elif not isinstance(source, str | os.PathLike):
        raise ConfigError(f"{noun} is given as a path or bytes, not {type(source).__name__}")
    else:
        _refuse_url(str(source), noun)
        with open(source, "rb") as file:
            data, subject = file.read(limit + 1), str(source)
    if len(data) > limit:
        raise ConfigError(
            f"{subject} is over the limit of {limit // 2**20} MiB for {noun}: make it smaller"
        )
    return data


def _refuse_url(text: str, noun: str) -> None:
    if _URL.match(text):  # The URL is not shown, as a signed one is a credential.
        raise ConfigError(f"{noun} cannot be a URL: fetch it, and give its bytes or its path")


def decode_base64(data: str, noun: str) -> bytes:
    """The bytes of an `Image` or a `File` that a user built."""
    if isinstance(data, str):
        _refuse_url(data, noun)
        with suppress(ValueError):
            return base64.b64decode("".join(data.split()), validate=True)
    raise ConfigError(f"the data of {noun} must be base64 text: give its bytes or its path instead")


def is_pdf(data: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s{0,1024}%PDF-\d", data) is not None


def image_type(start: bytes) -> str | None:
    """The media type that a file's first twelve bytes show, if it is an image that we know."""
    return next((kind for kind, magic in _IMAGE_MAGIC.items() if re.match(magic, start)), None)


def load_images(sources: Iterable[ImageSource]) -> tuple[Image, ...]:
    """A prompt's images, each checked and labelled with the type that it really has."""
    return tuple(
        _checked(item) if isinstance(item, Image) else Image.load(item) for item in _listed(sources)
    )


def _checked(image: Image) -> Image:
    data = read_source(decode_base64(image.data, "an image"), IMAGE_BYTES, "an image")
    # Some servers take further types, such as HEIC, so the label of such a type is believed.
    other_type = str(image.mime_type).startswith("image/") and image.mime_type not in _IMAGE_MAGIC
    return image if other_type and not image_type(data) else Image.load(data)


def _tool_images(sources: Iterable[ImageSource]) -> tuple[Image, ...]:
    if sources == ():  # Most results have none.
        return ()
    # An `Image` is kept as it is: the tool has already run, and journals replay through here.
    return tuple(item if isinstance(item, Image) else Image.load(item) for item in _listed(sources))


def _tool_files(sources: Iterable[File]) -> tuple[File, ...]:
    if isinstance(sources, tuple | list) and all(isinstance(each, File) for each in sources):
        return tuple(sources)
    raise ConfigError("files takes a list of files: write files=[File.load(path_or_bytes)]")


def _listed(sources: Iterable[ImageSource]) -> Iterable[ImageSource]:
    if isinstance(sources, str | bytes | os.PathLike | Image):
        raise ConfigError("images takes a list: write images=[image]")
    return sources


@frozen
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] = field(factory=dict)
    signature: str | None = None
    # Why what the model wrote was not a JSON object. Such a call never runs.
    malformed: str | None = None


@frozen
class HostedCall:
    """A call that the vendor ran while it wrote the reply, such as a web search."""

    id: str
    name: str
    arguments: dict[str, Any] = field(factory=dict)
    result: str = ""  # As far as the vendor shows it.
    signature: str | None = field(default=None, repr=False)  # The vendor's own blocks.
    completed: bool = True  # False if it failed, or if its result comes in the next reply.

    @property
    def outcome(self) -> Outcome:
        return "took_effect" if self.completed else "no_effect"


@frozen
class Usage:
    """Token counts. `input` excludes cached tokens, and `output` includes reasoning tokens."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = None  # USD, or None when the price is unknown.
    # The cost of each of the four token counts above, in the same order.
    cost_parts: tuple[float, ...] = field(default=(0.0, 0.0, 0.0, 0.0), repr=False)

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

AssistantBlock: TypeAlias = Text | Thinking | ToolCall | HostedCall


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
    usage: Usage = field(default=NO_USAGE, metadata=NOT_IN_KEY)
    api: str = field(default="", metadata=NOT_IN_KEY)
    provider: str = field(default="", metadata=NOT_IN_KEY)
    model: str = field(default="", metadata=NOT_IN_KEY)
    error: str | None = field(default=None, metadata=NOT_IN_KEY)
    # A hash of the system prompt and tools. Signed thinking is valid only while they are the same.
    prompt_hash: str = field(default="", metadata=NOT_IN_KEY)

    @property
    def text(self) -> str:
        return _joined(self.content)

    @property
    def answer(self) -> str:
        """The text without the model's commentary, unless that is all of it."""
        texts = [b for b in self.content if isinstance(b, Text) and not b.commentary]
        return _joined(texts) or self.text

    @property
    def citations(self) -> tuple[Citation, ...]:
        cited = [each for b in self.content if isinstance(b, Text) for each in b.citations]
        return tuple(dict.fromkeys(cited))

    @property
    def thinking(self) -> str:
        return "".join([block.thinking for block in self.content if isinstance(block, Thinking)])

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([block for block in self.content if isinstance(block, ToolCall)])

    @property
    def hosted_calls(self) -> tuple[HostedCall, ...]:
        return tuple([block for block in self.content if isinstance(block, HostedCall)])

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("error", "aborted")


@frozen
class ToolResultMessage:
    role: ClassVar[Literal["toolResult"]] = "toolResult"
    call_id: str
    name: str
    content: tuple[Text | Image | File, ...] = field(metadata=NOT_IN_KEY)
    is_error: bool = False
    details: Any = None  # What `keep_details` kept. Never sent to the model.
    # How the call ended. These two are None in a message from another program or an older release.
    outcome: Outcome | None = field(default=None, kw_only=True, eq=False)
    cause: Cause | None = field(default=None, kw_only=True, eq=False)
    objections: tuple[Objection, ...] = field(default=(), kw_only=True, eq=False, repr=False)
    # The result as rules read it, if the model is shown something else.
    whole: str | None = field(default=None, kw_only=True, repr=False, metadata=NOT_IN_KEY)
    clipped: bool = field(default=False, kw_only=True, eq=False, repr=False)  # With no `whole`.
    version: str | None = field(default=None, kw_only=True, eq=False, repr=False)  # The output's.

    @property
    def text(self) -> str:
        return _joined(self.content)

    @property
    def result(self) -> str | None:
        """What a rule's facts read of it."""
        if self.is_error or self.clipped:
            return None
        return self.text if self.whole is None else self.whole


Message: TypeAlias = UserMessage | AssistantMessage | ToolResultMessage


@frozen
class ToolOutput:
    """A tool's result with all of its options. A tool may return a bare value instead."""

    text: str
    details: Any = field(default=None, kw_only=True)  # For subscribers, never the model.
    is_error: bool = field(default=False, kw_only=True)
    images: tuple[Image, ...] = field(default=(), kw_only=True, converter=_tool_images)
    files: tuple[File, ...] = field(default=(), kw_only=True, converter=_tool_files)
    terminate: bool = field(default=False, kw_only=True)  # End the run after this batch.
    # JSON that rules read in place of `text`, such as an MCP tool's structured content.
    structured: str | None = field(default=None, kw_only=True)
    # Which version of a file a workspace's tool read or made. The model is not sent it.
    version: str | None = field(default=None, kw_only=True, eq=False, repr=False)
