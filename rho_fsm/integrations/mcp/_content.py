"""Converts an MCP result to a tool's output."""

import base64
import json
from contextlib import suppress
from email.message import Message

from mcp import types

from rho_fsm.errors import ConfigError
from rho_fsm.messages import File, Image, ToolOutput, image_type, is_pdf

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def output_of(result: types.CallToolResult) -> ToolOutput:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    data = result.structured_content
    structured = (
        None if data is None else json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    )
    # A server's own text stands for its structured content. A link or a file does not.
    if structured and not any(isinstance(b, types.TextContent) and b.text for b in result.content):
        texts = [structured, *filter(None, texts)]
    return ToolOutput(
        "\n".join(texts),
        details=data,
        is_error=result.is_error,
        images=[part for part in parts if isinstance(part, Image)],
        files=[part for part in parts if isinstance(part, File)],
        structured=structured,
    )


def _part(block: types.ContentBlock) -> str | Image | File:
    item = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(item, types.TextContent | types.TextResourceContents):
        return item.text
    if isinstance(item, types.ResourceLink):
        return f"[{item.name}: {item.uri}]"
    if isinstance(item, types.BlobResourceContents):
        with suppress(ValueError, LookupError, ConfigError):  # Unreadable, or too large.
            return _blob(item)
    elif item.mime_type in _IMAGE_TYPES:
        return Image(item.data, item.mime_type)
    return f"[Content of type {item.mime_type} cannot be shown.]"


def _blob(item: types.BlobResourceContents) -> str | Image | File:
    """Its bytes say what it is, since many servers label every blob as an octet stream."""
    data = base64.b64decode(item.blob)
    if kind := image_type(data):
        return Image(item.blob, kind)
    if is_pdf(data):
        return File.load(data)
    header = Message()
    header["content-type"] = item.mime_type or ""
    text = data.decode(header.get_content_charset("utf-8")).removeprefix("\ufeff")
    if "\0" in text:
        raise ValueError("the blob is not text")
    return text
