"""Reads the request that the AI SDK's `DefaultChatTransport` posts."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET

from rho_fsm.answers import Approve, Deny
from rho_fsm.base.text import text_of
from rho_fsm.messages import File, ToolOutput
from rho_fsm.web._attachments import attachment, page_output
from rho_fsm.web._items import Call, Json, Prompt
from rho_fsm.web._request import (
    Intent,
    Message,
    PageAnswer,
    checked_id,
    checked_thread_id,
    client_tools,
    invalid,
    json_value,
    read_as,
    read_message,
)
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._vercel_encoder import SdkVersion, VercelEncoder


class _Part(msgspec.Struct, rename="camel", gc=False):
    """The fields that the server uses. As dicts, the parts of a long history would set off a full
    garbage collection every few requests.
    """

    type: Any = UNSET
    text: Any = UNSET
    url: Any = UNSET
    filename: Any = UNSET
    tool_call_id: Any = UNSET
    state: Any = UNSET
    input: Any = UNSET
    output: Any = UNSET
    error_text: Any = UNSET
    approval: Any = UNSET
    provider_executed: Any = UNSET

    def as_json(self) -> Json:
        given = zip(self.__struct_encode_fields__, msgspec.structs.astuple(self), strict=True)
        return {key: value for key, value in given if value is not UNSET}


class _UiMessage(msgspec.Struct, gc=False):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: tuple[_Part, ...]

    def json_parts(self) -> list[Json]:
        return [part.as_json() for part in self.parts]


class _Tool(msgspec.Struct):
    description: str = ""
    parameters: Json | None = None


class _Body(msgspec.Struct, rename="camel"):
    id: str
    messages: list[_UiMessage]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: dict[str, _Tool] = {}


class VercelRequest:
    last_bytes = b"data: [DONE]\n\n"

    def __init__(self, body: bytes, sdk_version: SdkVersion) -> None:
        given = read_as(_Body, body, "a request of useChat")
        thread_id = checked_thread_id(given.id, "id")
        tools = client_tools((n, t.description, t.parameters) for n, t in given.tools.items())
        said = [message for message in given.messages if message.role != "system"]
        newest = next((message for message in reversed(said) if message.role == "user"), None)
        replies = [message for message in said if message.role == "assistant"]
        # The SDK adds the response to the message that it names, or else to the last one, if that
        # is the assistant's.
        named = [m for m in replies if m.id == given.message_id] or said[-1:]
        self._continues = bool(named) and named[0].role == "assistant"
        self._continued = named[0].json_parts() if self._continues else []
        self._sdk_version = sdk_version
        self.headers = {"x-vercel-ai-ui-message-stream": "v1"}
        names_prompt = newest is not None and given.message_id == newest.id
        regenerates = given.trigger == "regenerate-message"
        if regenerates and given.message_id is not None and not names_prompt:
            request_id: str | None = checked_id(given.message_id, "messageId")
        # The SDK gives a request no id, so most repeats are recognised by their message alone.
        else:
            request_id = None
        self.intent = Intent(
            thread_id,
            read_message(newest.id, lambda: _content(newest.json_parts())) if newest else None,
            request_id,
            starts_over=bool(said) and said[-1] is newest and (regenerates or names_prompt),
            regenerates=regenerates,
            tools=tools,
            has_approvals=any(p.get("state") == "approval-responded" for p in self._continued),
            continues=self._continues,
            has_results=any(
                p.get("state") in ("output-available", "output-error")
                and not p.get("providerExecuted")
                for p in self._continued
            ),
        )
        parts = (part for reply in replies for part in reply.parts)
        self._parts = {p.tool_call_id: p for p in parts if isinstance(p.tool_call_id, str)}

    def _part_of(self, call: Call) -> Any:
        return json_value(self._parts.get(call.id, _Part()).as_json())

    def answer_to(self, call: Call) -> PageAnswer | None:
        part = self._part_of(call)
        match call.needs, part:
            case "approval", {"state": "approval-responded", "approval": dict(approval)}:
                return _decision(call, approval, part.get("input", call.arguments))
        return _output(part) if call.needs == "result" else None

    def is_reposted(self, call: Call) -> bool:
        return True

    def late_result(self, call: Call) -> ToolOutput | None:
        part = self._part_of(call)
        is_the_servers = part.get("state") == "output-error" and part.get("providerExecuted")
        return None if is_the_servers else _output(part)

    def attach_encoder(
        self, transcript: SessionTranscript, new_message: Message | None, runs: bool
    ) -> None:
        # With the id that a reload gives the message, a resumed stream replaces it.
        prompts = (item for item in reversed(transcript.items) if isinstance(item, Prompt))
        prompt = None if self._continues else new_message or next(prompts, None)
        message_id = transcript.answer_id(prompt.id) if prompt else None
        self._encoder = VercelEncoder(transcript, self._sdk_version, message_id)
        transcript.encoder = self._encoder
        self._transcript, self._has_new_message, self._runs = transcript, bool(new_message), runs

    def catch_up(self) -> None:
        if self._has_new_message:
            self._encoder.leave_out(self._transcript.open_calls)
        else:
            texts = [part.get("text") for part in self._continued if part.get("type") == "text"]
            self._encoder.catch_up(_tool_parts(self._continued), texts)
        if not self._runs:
            for call in self._transcript.waiting:
                self._encoder.call_waits(call)


def _tool_parts(parts: list[Json]) -> dict[str, Json]:
    return {part["toolCallId"]: part for part in parts if isinstance(part.get("toolCallId"), str)}


def _output(part: Json) -> ToolOutput | None:
    match part.get("state"), part.get("output"):
        case "output-available", dict(file) if _has_files([file]):
            return page_output(*_content([file]))
        case "output-available", list(parts) if _has_files(parts):
            return page_output(*_content(parts))
        case "output-available", output:
            return page_output(text_of(output))
        case "output-error", _:
            return page_output(text_of(part.get("errorText") or "It failed."), is_error=True)
    return None


def _has_files(output: list[Any]) -> bool:
    """Whether a tool's output is a list of a message's parts, with a file among them."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in output]
    are_parts = all(kind in ("text", "file") for kind in kinds)
    return are_parts and any(str(part.get("url")).startswith("data:") for part in output)


def _content(parts: list[Json]) -> tuple[str, list[File]]:
    texts, files = [], []
    for number, part in enumerate(parts, 1):
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "file", "url": str(url)}:
                files.append(attachment(url, text_of(json_value(part.get("filename") or ""))))
            case {"type": "text" | "file"}:
                raise invalid(f"part {number}: a text part needs a text, and a file part a url")
    return "\n".join(texts), files


def _decision(call: Call, approval: Json, shown: Any) -> Approve | Deny | None:
    """Read an approval. `shown` is the input that the person saw. If it differs, it is an edit."""
    if approval.get("id") != call.request_id:
        return None
    if not isinstance(approval.get("approved"), bool) or not isinstance(shown, dict):
        raise invalid("an approval needs approved: true or false, and an object as its input")
    if not approval["approved"]:
        return Deny(text_of(approval.get("reason") or ""))
    edited = _with_exact_numbers(shown, call.arguments)
    return Approve(None if edited == call.arguments else edited)


def _with_exact_numbers(returned: Any, sent: Any) -> Any:
    """Restore large integers, such as account numbers, so JavaScript's rounding is not an edit."""
    if isinstance(returned, dict) and isinstance(sent, dict):
        return {key: _with_exact_numbers(item, sent.get(key)) for key, item in returned.items()}
    if isinstance(returned, list) and isinstance(sent, list) and len(returned) == len(sent):
        return list(map(_with_exact_numbers, returned, sent))
    if type(sent) is int and type(returned) in (int, float):
        return sent if float(str(sent)) == float(str(returned)) else returned
    return returned
