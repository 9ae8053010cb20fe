"""Reads an AG-UI `RunAgentInput`."""

from typing import Any

import pydantic
from ag_ui import core as protocol

from rho_fsm.answers import Approve, Deny
from rho_fsm.base.text import text_of
from rho_fsm.messages import File, ToolOutput
from rho_fsm.runtime.driving.arguments import Answer
from rho_fsm.web._ag_ui_encoder import AgUiEncoder
from rho_fsm.web._items import Call, Prompt
from rho_fsm.web._request import Intent, Message, attachment, checked_id, client_tools, invalid
from rho_fsm.web._transcript import Transcript

_PAYLOAD = (
    'its payload is {"approved": true or false}, '
    'with an object as "editedArgs" or a text as "reason" if it needs them'
)


class AgUiRequest:
    last_bytes = b""

    def __init__(self, body: Any) -> None:
        try:
            given = self._given = protocol.RunAgentInput.model_validate(body)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            raise invalid(f"not a RunAgentInput: {place}: {first['msg']}") from None
        said = [m for m in given.messages if m.role in ("user", "assistant", "tool")]
        newest = next((m for m in reversed(said) if isinstance(m, protocol.UserMessage)), None)
        self.headers: dict[str, str] = {}
        self.intent = Intent(
            checked_id(given.thread_id, "threadId"),
            None if newest is None else _message(newest),
            checked_id(given.run_id, "runId"),
            starts_over=bool(said) and said[-1] is newest and not given.resume,
            tools=client_tools((t.name, t.description, t.parameters) for t in given.tools or ()),
        )
        self._resumed = {entry.interrupt_id: entry for entry in given.resume or ()}
        self._results = {m.tool_call_id: m for m in said if isinstance(m, protocol.ToolMessage)}

    def answer_to(self, call: Call) -> Answer | None:
        entry, result = self._resumed.get(call.call_id), self._results.get(call.id)
        if call.needs == "approval":
            return None if entry is None else _decision(entry)
        if result is None:
            return None
        if result.error:
            return ToolOutput(result.error, is_error=True)
        content = result.content
        return ToolOutput(content if isinstance(content, str) else _result_text(content))

    def attach_encoder(
        self, transcript: Transcript, new_message: Message | None, runs: bool
    ) -> None:
        given = self._given
        page_has = [message.id for message in given.messages if message.role != "tool"]
        encoder = AgUiEncoder(transcript, given.thread_id, given.run_id, page_has)
        encoder.expected = Prompt(new_message.id, new_message.text) if new_message else None
        transcript.encoder = self._encoder = encoder
        # A response that continues earlier calls needs a snapshot, so that it is self-contained.
        goes_on = any(call.outcome is None for call in transcript.open_calls)
        shown = [message.model_dump(by_alias=True) for message in given.messages]
        self._is_behind = goes_on or not runs or _outline(shown) != _outline(encoder.messages())

    def catch_up(self) -> None:
        if self._is_behind:
            self._encoder.snapshot()


def _outline(messages: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    """Return what a page and the session must agree on, ignoring the order of results."""
    own = [message for message in messages if "subagentRunId" not in message]
    said = [
        (message["id"], message.get("content") or "" if message["role"] == "assistant" else "")
        for message in own
        if message["role"] in ("user", "assistant")
    ]
    return [*said, ("results", {m["toolCallId"] for m in own if m["role"] == "tool"})]


def _message(message: protocol.UserMessage) -> Message:
    message_id = checked_id(message.id, "a message's id")
    if isinstance(message.content, str):
        return Message(message_id, message.content)
    texts: list[str] = []
    files: list[File] = []
    for part in message.content:
        if isinstance(part, protocol.TextPart):
            texts.append(part.text)
        else:
            files.append(attachment(part.source.value))
    return Message(message_id, "\n".join(texts), files)


def _result_text(parts: list[Any]) -> str:
    if not all(isinstance(part, protocol.TextPart) for part in parts):
        raise invalid("a tool's result must be text")
    return "\n".join(part.text for part in parts)


def _decision(entry: protocol.ResumeEntry) -> Approve | Deny:
    """Read an approval. Refuse unknown keys, or a misspelt edit would run the original call."""
    if entry.status == "cancelled":
        return Deny()
    payload = {"approved": entry.payload} if isinstance(entry.payload, bool) else entry.payload
    match payload:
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
