"""Converts an MCP result to a tool's output."""

import json

from mcp import types

from rho_fsm.messages import Image, ToolOutput

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def output_of(result: types.CallToolResult) -> ToolOutput:
    texts, images = [], []
    for block in result.content:
        item = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(item, types.TextContent | types.TextResourceContents):
            texts.append(item.text)
        elif isinstance(item, types.ResourceLink):
            texts.append(f"[{item.name}: {item.uri}]")
        elif item.mime_type in _IMAGE_TYPES:
            data = item.blob if isinstance(item, types.BlobResourceContents) else item.data
            images.append(Image(data, item.mime_type))
        else:
            texts.append(f"[Content of type {item.mime_type} cannot be shown.]")
    data = result.structured_content
    structured = (
        None if data is None else json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    )
    text = "\n".join(texts) if texts else structured or ""
    return ToolOutput(
        text, details=data, is_error=result.is_error, images=images, structured=structured
    )
