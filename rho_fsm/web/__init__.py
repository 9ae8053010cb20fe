"""Serves agents to web pages, over AG-UI or to the AI SDK's `useChat`.

`ag_ui` and `vercel` need the `web` extra. `to_ag_ui` and `to_vercel` do not.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from rho_fsm.errors import MissingExtraError
from rho_fsm.web._ag_ui_encoder import to_ag_ui
from rho_fsm.web._vercel_encoder import SdkVersion, checked_version, to_vercel

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import ASGIApp

    from rho_fsm.answers import PendingCall
    from rho_fsm.runtime import Agent

    _Verdict = bool | str | tuple[str, str] | None
    _MakeAgent = Callable[[Request, str], Agent[Any] | Awaitable[Agent[Any]]]

__all__ = ["ag_ui", "to_ag_ui", "to_vercel", "vercel"]


class _Options(TypedDict, total=False):
    may_answer: "Callable[[Request, PendingCall], _Verdict | Awaitable[_Verdict]] | None"
    client_tools: bool
    stop_on_disconnect: bool
    max_body_bytes: int
    keep_alive: float


def ag_ui(make_agent: "_MakeAgent", **options: Unpack[_Options]) -> "ASGIApp":
    """An ASGI application for CopilotKit and `@ag-ui/client`, which answers a POST at its root.

    `make_agent(request, thread_id)` returns the agent on that thread's session. The client
    chooses the id, so name the session after the user too. Unless `may_answer(request, call)`
    allows it, a page can answer only the calls to tools that it declared, and give the role "user".
    """
    try:
        from rho_fsm.web._ag_ui_request import AgUiRequest
        from rho_fsm.web._app import Endpoint
    except ImportError as error:
        raise MissingExtraError("web") from error
    return Endpoint(AgUiRequest, make_agent, **options).as_app()


def vercel(
    make_agent: "_MakeAgent", *, sdk_version: SdkVersion = 7, **options: Unpack[_Options]
) -> "ASGIApp":
    """Like `ag_ui`, but for the AI SDK's `useChat`. `sdk_version` is the major version of `ai`.

    For a reload, it also answers a GET of `/{id}/messages` and of `/{id}/stream`.
    """
    try:
        from rho_fsm.web._app import Endpoint
        from rho_fsm.web._vercel_request import VercelRequest
    except ImportError as error:
        raise MissingExtraError("web") from error
    read_request = partial(VercelRequest, sdk_version=checked_version(sdk_version))
    return Endpoint(read_request, make_agent, **options).as_app(for_use_chat=True)
