"""What passes between the agent and a model: all that a provider needs to know."""

from collections.abc import AsyncIterator
from typing import Any, Literal, Protocol, TypeAlias

import msgspec
from attrs import field, frozen

from rho_fsm.errors import RhoError
from rho_fsm.messages import NO_USAGE, AssistantBlock, Message, Usage

FailureKind: TypeAlias = Literal["transient", "quota", "overflow", "fatal"]

WEB_SEARCH, CODE_EXECUTION = "web_search", "code_execution"


@frozen
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]  # A JSON Schema of type "object".


@frozen
class HostedSpec(ToolSpec):
    """A tool that the vendor runs. Its `name` says which: `WEB_SEARCH` or `CODE_EXECUTION`."""

    allowed_domains: tuple[str, ...] = ()  # For a search. Empty if any will do.


@frozen
class Request:
    """One model call. Each call in `messages` is followed by its result, failed and empty replies
    are left out, and thinking and signatures remain only where this model can take them back.
    """

    model: str  # Without a provider's prefix.
    messages: tuple[Message, ...]
    system: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    effort: str | None = None
    max_output_tokens: int | None = None
    # Tokens left in the context window, if known. Some servers count the output cap against it.
    room: int | None = None
    session_id: str = ""
    # A cache for the provider's own use. It lasts as long as the conversation, whose messages stay
    # the same objects from call to call, so a message need only be encoded once.
    cache: dict[Any, Any] = field(factory=dict, eq=False, repr=False)
    hosted: tuple[HostedSpec, ...] = ()  # They are not among `tools`.
    result_tool: str | None = None  # The one of `tools` that takes the typed result.
    must_call: bool = False  # Plain text is of no use now, so force a call if the model allows it.


class Delta(msgspec.Struct, frozen=True, gc=False):  # Not attrs: deltas must be cheap to make.
    """A piece of the reply. "other" is output that is not shown, such as a call's arguments: it
    tells the agent that the stream has not stalled, and counts toward the limit on a reply.
    """

    kind: Literal["text", "thinking", "other"]
    text: str
    # Set on an "other" delta whose text is the next piece of a tool call's JSON arguments: the
    # call's place among the reply's calls, from 0, and the name of its tool.
    call: int | None = None
    name: str = ""


@frozen
class Reply:
    """The whole answer, and the last item of a stream."""

    content: tuple[AssistantBlock, ...] = field(converter=tuple[AssistantBlock, ...])
    usage: Usage = NO_USAGE
    truncated: bool = False  # It reached the output cap, so its calls will not run.
    # The model and id that the response reported, if any. If the request named an alias, this is
    # the dated model that the alias resolved to.
    model: str = ""
    response_id: str = ""
    unfinished: bool = False  # The vendor paused in a long turn, and goes on if it is called again.
    fees: float = 0.0  # USD for hosted calls, beyond the price of the tokens.
    # Seconds until the first delta came. The agent measures this, and not the provider.
    first_delta_after: float | None = field(default=None, kw_only=True, eq=False, repr=False)


class ProviderError(RhoError):
    """A failed model call. `kind` decides if the core retries, falls back, compacts or gives up."""

    def __init__(
        self,
        message: str,
        kind: FailureKind = "fatal",
        *,
        retry_after: float | None = None,
        usage: Usage = NO_USAGE,
        request_id: str | None = None,
        status: int | None = None,
        fees: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.kind: FailureKind = kind
        self.retry_after = retry_after
        self.usage, self.fees = usage, fees  # What the call had cost by then, as in `Reply`.
        # The server's id for the request, which the server's operator needs to investigate.
        self.request_id = request_id
        self.status = status  # The HTTP status, if the server gave one.


class Provider(Protocol):
    """Calls a model. It may also have `name` and `api` strings, which are stored with each reply
    so that signatures return only to their origin, and an `async aclose()`. One whose protocol
    depends on the model has `api_for(model)` in place of `api`. `url_for(model)` tells traces the
    address. Only one with `why_not_hosted(model, tools)` is given hosted tools, if that is None.
    """

    def stream(self, request: Request) -> AsyncIterator[Delta | Reply]:
        """Yield deltas, then one `Reply`; or raise `ProviderError`. Do not retry."""
