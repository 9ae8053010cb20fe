"""The contents of a client's request, in a form that both protocols share."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias, TypeVar

import msgspec
from attrs import define, field, frozen
from starlette.exceptions import HTTPException

from rho_fsm.answers import Approve, Deny
from rho_fsm.base.text import mend, plain
from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.messages import File, Image, ToolOutput
from rho_fsm.model import ToolSpec
from rho_fsm.web._body import as_json, check_whole
from rho_fsm.web._items import Call, Json
from rho_fsm.web._page_schema import page_tool
from rho_fsm.web._session_transcript import SessionTranscript

T = TypeVar("T")
PageAnswer: TypeAlias = Approve | Deny | ToolOutput

ID_CHARS = 1_000  # The longest id of a thread, a run or a message.
CLIENT_TOOLS = 128  # No provider takes more in a request.
CLIENT_TOOL_CHARS = 2**20  # Of all of a page's tools as JSON. They are screened and stored.
CLIENT_TOOL_VALUES = 50_000
CONTEXT_CHARS = 2**20

_log = logging.getLogger("rho_fsm")
# A separator, a control character, a Windows drive, or a name for this folder or its parent.
_leaves_a_folder = re.compile(r"[/\\\x00-\x1f]|\A[A-Za-z]:|\A\.\.?\Z").search


@frozen
class Message:
    """The newest of the user's messages."""

    id: str
    text: str = field(converter=mend)
    files: list[File | Image] = field(factory=list)
    fault: HTTPException | None = None  # Why it cannot be read.


@define
class Intent:
    """What a client asks for. Only the session can tell how much of it is new."""

    thread_id: str
    message: Message | None
    # Together with the message's id, this tells a repeat from a request to regenerate or edit.
    request_id: str | None
    # Whether the page has dropped what followed the message, which it may have edited.
    starts_over: bool
    regenerates: bool  # Whether it then wants another answer even to an unchanged message.
    tools: list[ToolSpec]
    has_approvals: bool  # Whether it answers any request for approval, even one that has gone.
    has_results: bool  # Whether it ends with what may be the result of one of the page's tools.
    continues: bool  # Whether it goes on with a reply, so that its message was posted before.
    context: str = ""
    only_cancels: bool = False  # Whether its answers are just those that a message forces.


class ClientRequest(Protocol):
    """A request in one protocol. The constructor raises `HTTPException` for a bad body."""

    intent: Intent
    headers: dict[str, str]
    last_bytes: bytes

    def answer_to(self, call: Call) -> PageAnswer | None:
        """Return the client's answer to a pending call, if the request has one."""

    def is_reposted(self, call: Call) -> bool:
        """Whether that answer is in the history, which a client posts with every request."""

    def late_result(self, call: Call) -> ToolOutput | None:
        """Return the client's own result for a call that the server has closed, if it has one."""

    def attach_encoder(
        self, transcript: SessionTranscript, new_message: Message | None, runs: bool
    ) -> None:
        """Attach this protocol's encoder."""

    def catch_up(self) -> None:
        """Just after the run's start, bring the page up to date with the session."""


def invalid(why: str) -> HTTPException:
    return HTTPException(422, why)


def needs_own_session(what: str) -> HTTPException:
    """The refusal of what `make_agent` returned. It is the host's mistake, so it is logged too."""
    why = (
        f"make_agent returned {what}. Return a new Agent with a session for each user and thread, "
        'such as Agent(..., session=f"chats/{user.id}/{thread_id}.jsonl")'
    )
    _log.error(why)
    return HTTPException(500, why)


def read_as(shape: type[T], body: bytes, what: str) -> T:
    """Check a body's shape, stopping at its first fault. Its values are still the client's own:
    pass those that are used through `mend` or `json_value`.
    """
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        body.decode()  # msgspec does not check what it skips, which is much of a long history.
        return msgspec.json.decode(body, type=shape)
    try:  # msgspec also refuses half of a surrogate pair, which a page's text may have.
        return msgspec.convert(as_json(body), shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise invalid(f"not {what}: {error}") from None


def json_value(value: Any) -> Any:
    try:
        check_whole(repr(value := plain(value)))
        return value
    except FormatError as error:
        raise invalid(str(error)) from None


def read_message(id: str, content: Callable[[], tuple[str, list[File]]]) -> Message:
    """A fault is not raised here, since the request may be worth carrying out without it."""
    try:
        text, files = content()
        return Message(checked_id(id, "a message's id"), text, [*files])
    except HTTPException as fault:
        return Message(id, "", fault=fault)


def checked_id(value: str, what: str) -> str:
    if not 0 < len(value) <= ID_CHARS:
        raise invalid(f"{what} must be a text of 1 to {ID_CHARS:,} characters")
    return mend(value)


def checked_thread_id(value: str, what: str) -> str:
    """A host may put the id in a file's name, so it must not name another folder."""
    if _leaves_a_folder(thread_id := checked_id(value, what)):
        raise invalid(f"{what} must not be a path, or have a slash or a control character")
    return thread_id


def client_tools(declared: Iterable[tuple[str, str, Json | None]]) -> list[ToolSpec]:
    """Read tools from their names, descriptions and schemas."""
    declared = list(declared)
    if len(declared) > CLIENT_TOOLS:
        raise invalid(f"a request may declare {CLIENT_TOOLS} tools at most")
    try:
        text = json.dumps(declared, ensure_ascii=False)
    except RecursionError:
        raise invalid("a tool's schema is nested too deeply") from None
    if len(text) > CLIENT_TOOL_CHARS:
        raise invalid(f"a request's tools may have {CLIENT_TOOL_CHARS:,} characters at most")
    if _count_values(declared) > CLIENT_TOOL_VALUES:
        raise invalid(f"a request's tools may have {CLIENT_TOOL_VALUES:,} JSON values at most")
    try:
        return [
            page_tool(ToolSpec(name, about, schema or {})).spec
            for name, about, schema in json_value(declared)
        ]
    except ConfigError as error:
        raise invalid(str(error)) from None


def _count_values(value: Any) -> int:
    values = [value]
    for each in values:
        if isinstance(each, dict | list | tuple):
            values += each.values() if isinstance(each, dict) else each
    return len(values)
