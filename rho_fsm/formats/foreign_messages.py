"""Reads a conversation in the format of OpenAI's Chat API or Anthropic's Messages API."""

import base64
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from attrs import evolve

from rho_fsm.base.text import plain, text_of
from rho_fsm.errors import FormatError
from rho_fsm.messages import (
    AssistantBlock,
    AssistantMessage,
    File,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

_Block: TypeAlias = Text | Thinking | Image | File | ToolCall | ToolResultMessage

_ALLOWED_BLOCKS: dict[str, tuple[type, ...]] = {
    "user": (Text, Image, File, ToolResultMessage),
    "assistant": (Text, Thinking, ToolCall),
    "tool": (Text, Image),
}


def read_messages(messages: Iterable[Any]) -> list[Message]:
    """Convert a list of dicts or SDK objects to messages, leaving out system messages.

    Calls keep their ids, even repeated or empty ones. A reply's results come directly after it, and
    each answers the first unanswered call with its id. A call may have no result.
    """
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise FormatError(f"expected a list of messages, not a {type(messages).__name__}")
    conversation = _Conversation()
    for index, message in enumerate(messages):
        try:
            for each in _read_message(plain(message)):
                conversation.add(each)
        except FormatError as error:
            raise FormatError(f"messages[{index}]: {error}") from None
    conversation.close_reply()
    return conversation.messages + conversation.later


class _Conversation:
    """Puts messages in an order in which each reply is directly followed by its results.

    `messages` ends with the latest reply and its results. User messages since that reply wait in
    `later`, because more results may still arrive. A reply stays in `_parts` while the next message
    may continue it.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.later: list[Message] = []
        self._parts: list[AssistantBlock] = []
        self._unanswered: dict[str, deque[ToolCall]] = defaultdict(deque)

    def add(self, message: Message) -> None:
        if isinstance(message, AssistantMessage):
            self._add_reply(message)
            return
        self.close_reply()
        if isinstance(message, UserMessage):
            self.later.append(message)
        else:
            self._add_result(message)

    def close_reply(self) -> None:
        if self._parts:
            reason = "toolUse" if self._unanswered else "stop"
            self.messages.append(AssistantMessage(tuple(self._parts), reason))
            self._parts = []

    def _add_result(self, result: ToolResultMessage) -> None:
        if not (calls := self._unanswered.get(result.call_id)):
            raise FormatError(
                f"the result for {result.call_id[:80]!r} answers no open call "
                "of the reply before it"
            )
        self.messages.append(evolve(result, name=calls.popleft().name))

    def _add_reply(self, reply: AssistantMessage) -> None:
        # Some frameworks store one reply as several messages, with a call in each.
        if not (self._parts and self._unanswered):
            self.close_reply()
            self.messages += self.later
            self.later = []
            self._unanswered.clear()
        self._parts += reply.content
        for call in reply.calls:
            self._unanswered[call.id].append(call)


def _read_message(data: Any) -> Iterator[Message]:
    match data:
        case {"role": "system" | "developer"}:
            pass
        case {"role": "user"}:
            blocks = _read_content(data.get("content"), "user")
            yield from (block for block in blocks if isinstance(block, ToolResultMessage))
            if said := tuple(b for b in blocks if not isinstance(b, ToolResultMessage)):
                yield UserMessage(said)
        case {"role": "assistant"}:
            if blocks := _read_reply(data):
                yield AssistantMessage(tuple(blocks))
        case {"role": "tool" | "function"}:
            yield _read_result(data, data.get("tool_call_id"))
        case {"role": role}:
            raise FormatError(f"the role {str(role)[:80]!r} is not system, user, assistant or tool")
        case _:
            raise FormatError("it is not an object with a 'role'")


def _read_reply(data: dict[str, Any]) -> list[Any]:
    blocks = _read_content(data.get("content") or data.get("refusal"), "assistant")
    thinking = data.get("reasoning_content") or data.get("reasoning")
    if thinking and isinstance(thinking, str):
        blocks.insert(0, Thinking(thinking))
    calls = data.get("tool_calls") or []
    if not isinstance(calls, list):
        raise FormatError("'tool_calls' is not a list")
    if data.get("function_call"):  # The older format, which predates `tool_calls` and has no ids.
        calls.append({"function": data["function_call"]})
    for call in calls:
        match call:
            case {"function": {"name": str(name)} as function}:
                blocks.append(_read_call(call.get("id"), name, function.get("arguments")))
            case {"custom": {"name": str(name), "input": text}}:
                blocks.append(_read_call(call.get("id"), name, {"input": text}))
            case _:
                raise FormatError("a tool call has no 'function' with a 'name'")
    return blocks


def _read_call(call_id: Any, name: str, arguments: Any) -> ToolCall:
    call = ToolCall(_read_id(call_id), name)
    if isinstance(arguments, str):
        try:
            arguments = plain(json.loads(arguments.strip() or "{}", strict=False))
        except (ValueError, RecursionError):
            return evolve(call, malformed=f"they are not valid JSON: {arguments}")
    if isinstance(arguments, dict | None):
        return evolve(call, arguments=arguments or {})
    return evolve(call, malformed=f"they are not a JSON object: {text_of(arguments)}")


def _read_id(call_id: Any) -> str:
    return "" if call_id is None else str(call_id)


def _read_result(data: dict[str, Any], call_id: Any) -> ToolResultMessage:
    content = data.get("content")
    has_blocks = isinstance(content, list) and all(map(_is_result_block, content))
    # The tool's value was stored without being converted to text.
    if content is not None and not has_blocks:
        content = text_of(content)
    # The Chat API cannot mark a failure. LangChain adds `status` for that.
    failed = bool(data.get("is_error")) or data.get("status") == "error"
    return ToolResultMessage(_read_id(call_id), "", tuple(_read_content(content, "tool")), failed)


def _is_result_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image", "image_url", "document")


def _read_content(content: Any, role: str) -> list[Any]:
    items = [] if content is None else content if isinstance(content, list) else [content]
    blocks = []
    for item in items:
        block = _read_block(item)
        if role == "tool" and isinstance(block, File) and block.text is not None:
            block = Text(block.text)
        if block is None or block == Text(""):
            continue
        if not isinstance(block, _ALLOWED_BLOCKS[role]):
            raise FormatError(f"a {item['type']!r} block cannot be in a message of the {role}")
        blocks.append(block)
    return blocks


def _read_block(data: Any) -> _Block | None:
    match data:
        case str(text) | {"type": "text", "text": str(text)}:
            return Text(text)
        case {"type": "refusal", "refusal": str(text)}:
            return Text(text)
        case {"type": "thinking", "thinking": str(text)}:
            return Thinking(text)  # Drop the signature, which only the original model can use.
        case {"type": "tool_use", "name": str(name)}:
            return _read_call(data.get("id"), name, data.get("input"))
        case {"type": "tool_result"}:
            return _read_result(data, data.get("tool_use_id"))
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return _read_url(url, "image")
        case {"type": "file", "file": {"file_data": str(url)} as file}:
            url = url if url.startswith("data:") else f"data:application/pdf;base64,{url}"
            return _read_url(url, str(file.get("filename") or ""))
        case {"type": "image" | "document" as kind, "source": dict(source)}:
            return _read_source(source, str(data.get("title") or kind))
        case {"type": "redacted_thinking" | "server_tool_use" | "mcp_tool_use"}:
            return None  # Only the vendor can read or run these.
        case {"type": str(kind)} if kind.endswith("_tool_result"):
            return None
        case {"type": str(kind)}:
            raise FormatError(f"a {kind[:80]!r} block is incomplete, or of a kind we cannot store")
    raise FormatError("its content is neither text nor a list of blocks that each have a 'type'")


def _read_source(source: dict[str, Any], name: str) -> Text | Image | File:
    match source:
        case {"type": "base64", "media_type": str(mime_type), "data": str(data)}:
            return _read_attachment(data, mime_type, name)
        case {"type": "text", "data": str(text)}:
            return File(base64.b64encode(text.encode()).decode(), "text/plain", name)
        case {"type": "url", "url": str(url)}:
            return _read_url(url, name)
    raise FormatError(f"the source of {name[:80]!r} holds neither its data nor a URL")


def _read_url(url: str, name: str) -> Text | Image | File:
    if not url.startswith("data:"):
        return Text(f"[{name}: {url}]")  # URLs are never fetched.
    header, _, data = url.removeprefix("data:").partition(",")
    return _read_attachment(data, header.partition(";")[0], name)


def _read_attachment(data: str, mime_type: str, name: str) -> Image | File:
    try:
        raw = base64.b64decode(data)
        if mime_type == "text/plain":
            raw.decode()
        elif mime_type != "application/pdf":
            return Image.load(raw)
    except ValueError as error:
        raise FormatError(f"its {mime_type[:80]} attachment cannot be read: {error}") from None
    return File(base64.b64encode(raw).decode(), mime_type, name)
