"""The requests that a client can send."""

from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec

from rho_fsm.errors import FormatError
from rho_fsm.peer.wire import _Tagged

Mode: TypeAlias = Literal["notify", "interrupt", "wake"]
_NotBlank: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\S")]


class Submit(_Tagged, frozen=True):
    text: _NotBlank


class Notify(_Tagged, frozen=True):
    content: _NotBlank


class Interrupt(_Tagged, frozen=True):
    content: _NotBlank


class Wake(_Tagged, frozen=True):
    content: _NotBlank


class Cancel(_Tagged, frozen=True):
    pass


class SetModel(_Tagged, frozen=True):
    model: _NotBlank


class SetEffort(_Tagged, frozen=True):
    effort: _NotBlank | None = None


class SetPlanMode(_Tagged, frozen=True):
    on: bool


class Compact(_Tagged, frozen=True):
    instructions: str | None = None


class SideAsk(_Tagged, frozen=True):
    text: _NotBlank


class GetHistory(_Tagged, frozen=True):
    pass


class Approve(_Tagged, frozen=True):
    call_id: str
    arguments: dict[str, Any] | None = None
    by: str | None = None
    role: str | None = None
    request_id: str | None = None


class Deny(_Tagged, frozen=True):
    call_id: str
    reason: str | None = None
    by: str | None = None


class GiveResult(_Tagged, frozen=True):
    call_id: str
    content: str
    is_error: bool | None = None


class ListSessions(_Tagged, frozen=True):
    pass


class Define(_Tagged, frozen=True):
    name: str | None = None
    model: _NotBlank | None = None
    role: str | None = None
    tools: list[str] | None = None
    read_only: bool | None = None
    effort: _NotBlank | None = None
    base_url: str | None = None
    api_key: str | None = None

    def __repr__(self) -> str:  # The default repr would show the API key.
        return f"<Define {self.name}>"


SessionRequest: TypeAlias = (
    Submit
    | Notify
    | Interrupt
    | Wake
    | Cancel
    | SetModel
    | SetEffort
    | SetPlanMode
    | Compact
    | SideAsk
    | GetHistory
    | Approve
    | Deny
    | GiveResult
)
Request: TypeAlias = SessionRequest | ListSessions | Define

MODES: dict[type, Mode] = {Notify: "notify", Interrupt: "interrupt", Wake: "wake"}
_ALIASES = {"steer": "interrupt", "follow_up": "wake"}
_TYPES = {kind.__struct_config__.tag: kind for kind in get_args(Request)}


def read(frame: dict[str, Any]) -> Request | None:
    """Return the request in a frame, or None if its type is unknown."""
    given = frame.get("type")
    if not isinstance(given, str):
        raise FormatError("a request needs a `type`, which is a string")
    tag = _ALIASES.get(given, given)
    if tag not in _TYPES:
        return None
    try:
        request: Request = msgspec.convert({**frame, "type": tag}, _TYPES[tag])
    except msgspec.ValidationError as error:
        why = str(error).replace(r"matching regex '\\S'", "that is not blank")
        raise FormatError(f"not a valid {given} request: {why}") from None
    return request
