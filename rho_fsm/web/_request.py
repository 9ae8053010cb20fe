"""The contents of a client's request, in a form that both protocols share."""

from collections.abc import Iterable
from typing import Any, Protocol

from attrs import define, field, frozen
from starlette.exceptions import HTTPException

from rho_fsm.errors import ConfigError
from rho_fsm.messages import File
from rho_fsm.runtime.driving.arguments import Answer
from rho_fsm.tools import Tool, external_tool
from rho_fsm.web._items import Call
from rho_fsm.web._transcript import Transcript

ID_CHARS = 1_000  # The longest id of a thread, a run or a message.
CLIENT_TOOLS = 128  # No provider takes more in a request.


@frozen
class Message:
    """The newest of the user's messages."""

    id: str
    text: str
    files: list[File] = field(factory=list)


@define
class Intent:
    """What a client asks for. Only the session can tell how much of it is new."""

    thread_id: str
    message: Message | None
    # Together with the message's id, this tells a repeat from a request to regenerate or edit.
    request_id: str | None
    # Whether the page has dropped what followed the message, and wants another answer to it.
    starts_over: bool
    tools: list[Tool]


class ClientRequest(Protocol):
    """A request in one protocol. The constructor raises `HTTPException` for a bad body."""

    intent: Intent
    headers: dict[str, str]
    last_bytes: bytes

    def answer_to(self, call: Call) -> Answer | None:
        """Return the client's answer to a pending call, if the request has one."""

    def attach_encoder(
        self, transcript: Transcript, new_message: Message | None, runs: bool
    ) -> None:
        """Attach this protocol's encoder to the transcript."""

    def catch_up(self) -> None:
        """Just after the run's start, bring the page up to date with the session."""


def invalid(why: str) -> HTTPException:
    return HTTPException(422, why)


def checked_id(value: Any, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= ID_CHARS:
        raise invalid(f"{what} must be a text of 1 to {ID_CHARS:,} characters")
    return value


def attachment(data: str, name: str = "") -> File:
    """Read base64, bare or in a data URL. The agent refuses other URLs, so nothing is fetched."""
    head, comma, rest = data.partition(",")
    is_data_url = comma and head.startswith("data:") and head.endswith(";base64")
    return File(rest if is_data_url else data, "", name)


def client_tools(declared: Iterable[tuple[Any, Any, Any]]) -> list[Tool]:
    """Make external tools from names, descriptions and schemas."""
    declared = list(declared)
    if len(declared) > CLIENT_TOOLS:
        raise invalid(f"a request may declare {CLIENT_TOOLS} tools at most")
    try:
        return [external_tool(name, about or "", schema or {}) for name, about, schema in declared]
    except ConfigError as error:
        raise invalid(str(error)) from None
