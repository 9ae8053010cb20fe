"""Reads an AG-UI `RunAgentInput`."""

from typing import Any, Literal, NamedTuple

import msgspec

from rho_fsm.answers import Approve, Deny
from rho_fsm.base.text import mend, text_of
from rho_fsm.messages import File, ToolOutput
from rho_fsm.runtime.asking import is_for_others
from rho_fsm.web._ag_ui_encoder import AgUiEncoder, result_id
from rho_fsm.web._attachments import attachment, page_output
from rho_fsm.web._items import Call, Json, Prompt, Reply
from rho_fsm.web._request import (
    CONTEXT_CHARS,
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

_PAYLOAD = (
    'its payload is {"approved": true or false}, '
    'with an object as "editedArgs" or a text as "reason" if it needs them'
)


# Only the fields that the server uses. The protocol's own pydantic models collect every fault of a
# body, which lets a client that has not signed in spend gigabytes.


class _Message(msgspec.Struct, rename="camel", gc=False):
    id: str
    role: Literal["developer", "system", "assistant", "user", "tool", "activity", "reasoning"]
    content: Any = None  # Checked only if it is used, so an old message cannot spoil a request.
    tool_call_id: str | None = None
    error: str | None = None
    subagent_run_id: str | None = None


class _Tool(msgspec.Struct):
    name: str
    description: str
    parameters: Json | None = None


class _ResumeEntry(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Context(msgspec.Struct):
    description: str
    value: Any


class _Body(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[_Message]
    tools: list[_Tool] | None = None
    context: list[_Context] | None = None
    resume: list[_ResumeEntry] | None = None


class AgUiRequest:
    last_bytes = b""

    def __init__(self, body: bytes) -> None:
        given = read_as(_Body, body, "a RunAgentInput")
        thread_id = checked_thread_id(given.thread_id, "threadId")
        self._run_id = checked_id(given.run_id, "runId")
        tools = client_tools((t.name, t.description, t.parameters) for t in given.tools or ())
        said = [m for m in given.messages if m.role in ("user", "assistant", "tool")]
        newest = next((m for m in reversed(said) if m.role == "user"), None)
        # The client has to cancel its interrupts even to edit or regenerate.
        resumes = any(entry.status == "resolved" for entry in given.resume or ())
        self.headers: dict[str, str] = {}
        self.intent = Intent(
            thread_id,
            None if newest is None else read_message(newest.id, lambda: _content(newest)),
            self._run_id,
            starts_over=bool(said) and said[-1] is newest and not resumes,
            regenerates=True,
            tools=tools,
            has_approvals=bool(given.resume),
            has_results=bool(said) and said[-1].role == "tool",
            continues=bool(said) and said[-1] is not newest,
            context=_context(given.context or []),
            only_cancels=bool(given.resume) and not resumes,
        )
        self._shown = given.messages
        self._resumed = {entry.interrupt_id: entry for entry in given.resume or ()}
        self._results = {m.tool_call_id: m for m in said if m.role == "tool"}

    def answer_to(self, call: Call) -> PageAnswer | None:
        if call.needs == "result":
            return _output(self._results.get(call.id))
        if (entry := self._resumed.get(call.request_id)) is None:
            return None
        # The client has to cancel an interrupt before it may send anything else.
        if entry.status == "cancelled":
            return None if call.request and is_for_others(call.request) else Deny()
        return _decision(entry)

    def is_reposted(self, call: Call) -> bool:
        return call.needs == "result"

    def late_result(self, call: Call) -> ToolOutput | None:
        given = [m for m in self._shown if m.role == "tool" and m.tool_call_id == call.id]
        return _output(next((m for m in given if m.id != result_id(call)), None))

    def attach_encoder(
        self, transcript: SessionTranscript, new_message: Message | None, runs: bool
    ) -> None:
        page_has = [mend(message.id) for message in self._shown if message.role != "tool"]
        encoder = AgUiEncoder(transcript, self.intent.thread_id, self._run_id, page_has)
        encoder.expected = transcript.queued
        if new_message:
            encoder.expected.append(Prompt(new_message.id, new_message.text))
        transcript.encoder = self._encoder = encoder
        # A response that continues earlier calls needs a snapshot, so that it is self-contained.
        goes_on = any(call.outcome is None for call in transcript.open_calls)
        prompts = {item.id for item in transcript.items if isinstance(item, Prompt)}
        if (
            goes_on
            or not (runs and prompts.issubset(page_has))
            or _shown_outline(self._shown)
            != _stored_outline([*transcript.items, *encoder.expected])
        ):
            encoder.snapshot()  # Now, since beside the run it would slow each of the run's steps.
        self._missing = encoder.take()

    def catch_up(self) -> None:
        self._encoder.out += self._missing
        self._missing = []


def _output(result: _Message | None) -> ToolOutput | None:
    if result is None:
        return None
    if result.error:
        return page_output(result.error, is_error=True)
    return page_output(*_content(result))


def _context(items: list[_Context]) -> str:
    text = "\n".join(f"{item.description}: {text_of(json_value(item.value))}" for item in items)
    if len(text) > CONTEXT_CHARS:
        raise invalid(f"a request's context may have {CONTEXT_CHARS:,} characters at most")
    return mend(text)


class _Outline(NamedTuple):
    """What a page and the session must agree on. It leaves out nested agents."""

    said: list[tuple[str, Any]]  # Each message's id, with its text if it is a reply.
    results: set[str | None]  # The ids of the calls that have one.


def _shown_outline(messages: list[_Message]) -> _Outline:
    own = [message for message in messages if message.subagent_run_id is None]
    said = [
        (message.id, message.content or "" if message.role == "assistant" else "")
        for message in own
        if message.role in ("user", "assistant")
    ]
    return _Outline(said, {m.tool_call_id for m in own if m.role == "tool"})


def _stored_outline(items: list[Prompt | Reply]) -> _Outline:
    said, results = outline = _Outline([], set())
    for item in items:
        if isinstance(item, Prompt):
            said.append((item.id, ""))
        elif item.caller is None and ((text := item.joined("text")) or item.calls):
            said.append((item.id, text))
            results.update([call.id for call in item.calls if call.outcome])
    return outline


def _content(message: _Message) -> tuple[str, list[File]]:
    if isinstance(message.content, str):
        return message.content, []
    if not isinstance(message.content, list):
        raise invalid(f"the content of a {message.role} message is a text or a list of parts")
    texts, files = [], []
    for number, part in enumerate(message.content, 1):
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case (
                {"type": "image" | "audio" | "video" | "document", "source": {"value": str(data)}}
                | {"type": "binary", "data": str(data)}  # The protocol's form before 1.0.
                | {"type": "binary", "url": str(data)}
            ):
                files.append(attachment(data, _file_name(part)))
            case _:
                raise invalid(
                    f"part {number} of the {message.role} message cannot be read: a text part "
                    "needs a text, a binary part its data, and any other a source with a value"
                )
    return "\n".join(texts), files


def _file_name(part: Json) -> str:
    match part:
        case {"filename": str(name)} | {"metadata": {"filename": str(name)}}:
            return name
    return ""


def _decision(entry: _ResumeEntry) -> Approve | Deny:
    """Read an approval. Refuse unknown keys, or a misspelt edit would run the original call."""
    payload = {"approved": entry.payload} if isinstance(entry.payload, bool) else entry.payload
    match json_value(payload):
        case {"approved": bool(approved), **rest}:
            if unknown := rest.keys() - {"editedArgs", "reason"}:
                raise invalid(
                    f"{min(map(str, unknown))[:80]!r} is not a key of an approval: {_PAYLOAD}"
                )
            edited = rest.get("editedArgs")
            if not approved:
                return Deny(text_of(rest.get("reason") or ""))
            if isinstance(edited, dict | None):
                return Approve(edited)
    raise invalid(f"an approval cannot be read: {_PAYLOAD}")
