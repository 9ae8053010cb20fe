"""The content of messages. Makers tag their blocks with a `type`, and the tags hardly collide."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from attrs import frozen
from msgspec import Struct

from rho_fsm.base.text import plain, text_of
from rho_fsm.errors import FormatError
from rho_fsm.messages import (
    File,
    Image,
    Text,
    Thinking,
    ToolCall,
    UserMessage,
)
from rho_fsm.outcomes import Cause, Outcome


@frozen
class LeftOut:
    """Something that is not read, and that is counted under the name `what`."""

    what: str
    # Set for content that the model saw. An audit does without it, but an import would lose it.
    loss: str | None = None


class Said(Struct, frozen=True):
    """A reply, or a piece of one. It becomes a message once the pieces are joined."""

    content: list[Text | Thinking | ToolCall]


class Result(Struct, frozen=True):
    """A call's result. It becomes a message once its call is found, which has the tool's name."""

    call_id: str
    content: tuple[Text | Image | File, ...]
    outcome: Outcome | None
    failure: Cause | None
    whole: str | None = None  # As in `ToolResultMessage`.


Part: TypeAlias = UserMessage | Said | Result | LeftOut
Block: TypeAlias = Text | Thinking | Image | File | ToolCall | Part

may_be_a_call = re.compile("tool|call|function", re.IGNORECASE).search
_decode = json.JSONDecoder(strict=False).decode
_RESULT_BLOCKS = (
    "text",
    "image",
    "image_url",
    "document",
    "input_text",
    "input_image",
    "input_file",
)


def said(role: Any, blocks: Iterable[Block]) -> Iterator[Part]:
    """The message of this role, after any results that were among its blocks."""
    if role in ("system", "developer"):
        return
    if role not in ("user", "assistant", "tool"):
        raise FormatError(f"the role {str(role)[:80]!r} is not system, user, assistant or tool")
    own: list[Any] = []
    results: list[Part] = []
    for block in blocks:
        if isinstance(block, Text):
            own += [block] if block.text else []
        elif isinstance(block, ToolCall | Thinking):
            if role != "assistant":
                raise FormatError(f"a call or thinking cannot be in a message of the {role}")
            own.append(block)
        elif not isinstance(block, Image | File):
            results.append(block)
        elif role == "assistant":
            results.append(LeftOut("files that the model made", "a reply cannot hold a file"))
        else:
            own.append(block)
    if own and role == "assistant":
        yield Said(own)
    yield from results
    if own and role == "tool":
        raise FormatError("a message of a tool names no call")
    if own and role == "user":
        yield UserMessage(tuple(own))


def call(call_id: Any, name: str, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        try:
            arguments = plain(_decode(arguments.strip() or "{}"))
        except (ValueError, RecursionError):
            return ToolCall(_id(call_id), name, malformed=f"they are not valid JSON: {arguments}")
    if arguments is None or isinstance(arguments, dict):
        return ToolCall(_id(call_id), name, arguments or {})
    malformed = f"they are not a JSON object: {text_of(arguments)}"
    return ToolCall(_id(call_id), name, malformed=malformed)


def result(call_id: Any, value: Any, failure: Cause | None = None) -> Iterator[Part]:
    """`value` is a list of blocks, or what the tool returned. `failure` is as the form marks it."""
    content: list[Text | Image | File] = []
    is_blocks = value is None or (isinstance(value, list) and all(map(_is_result_block, value)))
    for block in read_content(value) if is_blocks else [Text(text_of(value))]:
        if isinstance(block, File) and block.text is not None:
            block = Text(block.text)
        if isinstance(block, LeftOut):
            yield block
        elif (isinstance(block, Text) and block.text) or isinstance(block, Image | File):
            content.append(block)
    outcome: Outcome | None = None
    if failure:
        outcome = "unknown" if failure == "interrupted" else "no_effect"
    yield Result(_id(call_id), tuple(content), outcome, failure)


def _id(call_id: Any) -> str:
    return "" if call_id is None else str(call_id)


def _is_result_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in _RESULT_BLOCKS


def hosted(name: Any) -> LeftOut:
    return LeftOut(f"calls that the vendor ran ({str(name)[:80]})")


def unknown(kind: str) -> LeftOut:
    """A part that may be a call is refused, since an audit that passed over it would be wrong."""
    problem = f"a {kind[:80]!r} block is incomplete, or of a kind that we cannot read"
    if may_be_a_call(kind):
        raise FormatError(problem)
    return LeftOut(f"{kind[:80]!r} blocks", problem)


def read_content(content: Any) -> Iterator[Block]:
    for item in () if content is None else content if isinstance(content, list) else [content]:
        yield from read_block(item)


def read_block(data: Any) -> Iterator[Block]:
    # The commonest blocks come first, because each pattern that is tried costs time.
    match data:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            yield Text(text)
        # The vendor makes the calls to a hosted MCP server, but the tools are the user's own.
        case {"type": "tool_use" | "mcp_tool_use", "name": str(name)}:
            yield call(data.get("id"), name, data.get("input"))
        case {"type": "tool_result" | "mcp_tool_result"}:
            failure: Cause | None = "failed" if data.get("is_error") else None
            yield from result(data.get("tool_use_id"), data.get("content"), failure)
        case {"type": "refusal", "refusal": str(text)}:
            yield Text(text)
        # Signatures are dropped, because only the original model can use them.
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
            yield Thinking(text)
        case {"type": "reasoning"}:
            yield from _read_reasoning(data)
        case {"type": "mcp_call", "name": str(name)}:
            yield call(data.get("id"), name, data.get("arguments"))
            if (error := data.get("error")) or data.get("output") is not None:
                value = error or data["output"]
                yield from result(data.get("id"), value, "failed" if error else None)
        case {"type": "server_tool_use" | "server_tool_call"}:
            yield hosted(data.get("name"))
        case {"type": "redacted_thinking"}:
            yield LeftOut("redacted thinking")
        case {"type": str(kind)} if kind.endswith("_tool_result"):
            pass  # It is counted with the vendor's call.
        case {"type": str(kind)}:
            yield _read_attachment(data) or unknown(kind)
        case _:
            raise FormatError(
                "its content is neither text nor a list of blocks that each have a 'type'"
            )


def _read_reasoning(data: dict[str, Any]) -> Iterator[Block]:
    pieces = data.get("summary") or data.get("content")
    texts = [each.get("text") for each in listed(pieces, "summary") if isinstance(each, dict)]
    if text := "\n\n".join(
        [each for each in texts or [data.get("reasoning")] if type(each) is str]
    ):
        yield Thinking(text)
    else:
        yield LeftOut("redacted thinking")


def listed(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise FormatError(f"{name!r} is not a list")
    return value or []


def _read_attachment(data: dict[str, Any]) -> Block | None:
    name = str(data.get("title") or data.get("filename") or data["type"].removeprefix("input_"))
    match data:
        case {"image_url": str(url) | {"url": str(url)}}:
            return linked(url, "image")
        case {"file": {"file_data": str(url)} as file} | ({"file_data": str(url)} as file):
            url = url if url.startswith("data:") else f"data:application/pdf;base64,{url}"
            return linked(url, str(file.get("filename") or ""))
        case {"source": {"type": "text", "data": str(text)}} | {
            "type": "text-plain",
            "text": str(text),
        }:
            return File(base64.b64encode(text.encode()).decode(), "text/plain", name)
        case {"source": {"type": "base64", "media_type": str(mime_type), "data": str(encoded)}}:
            return attached(encoded, mime_type, name)
        case {"source": {"type": "data", "value": str(encoded)} as source}:
            return attached(encoded, str(source.get("mimeType") or source.get("mime_type")), name)
        case {"source": {"type": "url", "url": str(url)} | {"type": "url", "value": str(url)}}:
            return linked(url, name)
        case {"url": str(url)} | {"file_url": str(url)} | {"uri": str(url)}:
            return linked(url, name)
    body = next(filter(None, map(data.get, ("base64", "data", "image", "content"))), None)
    kind = next(filter(None, map(data.get, ("mime_type", "mimeType", "mediaType"))), None)
    if isinstance(body, str) and body.startswith(("data:", "http:", "https:")):
        return linked(body, name)
    return attached(body, kind, name) if isinstance(body, str) and isinstance(kind, str) else None


def linked(url: str, name: str) -> Block:
    if not url.startswith("data:"):
        return Text(f"[{name}: {url}]")  # URLs are never fetched.
    header, _, data = url.removeprefix("data:").partition(",")
    return attached(data, header.partition(";")[0], name)


def attached(data: str, mime_type: str, name: str) -> Block:
    try:
        raw = base64.b64decode(data.replace("-", "+").replace("_", "/"))
        if mime_type.startswith("text/"):
            raw.decode()
            mime_type = "text/plain"
        elif mime_type != "application/pdf":
            return Image.load(raw)
    except ValueError as error:
        problem = f"its {mime_type[:80]} attachment cannot be read: {error}"
        return LeftOut(f"{mime_type[:80]} attachments", problem)
    return File(base64.b64encode(raw).decode(), mime_type, name)
