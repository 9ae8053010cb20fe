"""Decides which of a request's answers count, and in whose name."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

from attrs import evolve
from starlette.exceptions import HTTPException

from rho_fsm.answers import Approve, Deny, PendingCall
from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.messages import ToolOutput
from rho_fsm.outcomes import USER
from rho_fsm.runtime import Agent
from rho_fsm.runtime.asking import is_for_others
from rho_fsm.runtime.driving.adapters import find_tool
from rho_fsm.runtime.driving.screening import check_edits
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.web._items import Call
from rho_fsm.web._refusals import Refusals
from rho_fsm.web._request import ClientRequest, PageAnswer, invalid
from rho_fsm.web._screening import screened_text

MayAnswer = Callable[[PendingCall], Awaitable[Any]]

_NOBODY_MAY = (
    "Nobody may answer the call to {name}, because the server has no may_answer. To let a page "
    "answer, give ag_ui or vercel a function such as "
    "may_answer=lambda request, call: 'staff' in request.auth.scopes"
)
_MAY_NOT = "You may not answer the call to {name}."
_NEEDS_ROLE = (
    "The call to {name} needs approval by {roles}. For a person who has a role, may_answer returns "
    "(name, role)."
)


async def answers_in(
    request: ClientRequest,
    agent: Agent[object],
    waiting: dict[str, Call],
    may_answer: MayAnswer | None,
    page_tools: Collection[str],
    has_prompt: bool,
    refusals: Refusals,
) -> dict[str, PageAnswer]:
    """Return the accepted answers, by call id.

    A client keeps an answer that was refused, and posts it again with each later message. Beside a
    new message it is therefore left out, and the message does what it would have done alone.
    """
    answers, cancels = {}, False
    for call in agent.pending:
        if (shown := waiting.get(call.id)) is None:
            continue
        try:
            if (answer := request.answer_to(shown)) is not None:
                answers[call.id] = await accepted(agent, call, answer, may_answer, page_tools)
        except HTTPException as refusal:
            is_old = request.is_reposted(shown) and not refusals.is_new(call.id, refusal)
            # An AG-UI client cannot send a message without answering, even if it may not answer.
            if not (has_prompt and (is_old or refusal.status_code == 403)):
                raise
            cancels = cancels or not is_for_others(call)
    return {} if cancels else answers  # With any answer, the message would wait for the others.


async def accepted(
    agent: Agent[object],
    call: PendingCall,
    answer: PageAnswer,
    may_answer: MayAnswer | None,
    page_tools: Collection[str],
) -> PageAnswer:
    """Return the answer as the agent is to get it, or raise `HTTPException`."""
    check = agent.adapters.check_input
    if isinstance(answer, ToolOutput):
        if call.via or call.name not in page_tools:
            await _person(may_answer, _as_it_would_run(agent, call, answer), or_the_user=False)
        screened = partial(screened_text, check, what="the tool's result")
        files = [evolve(file, name=await screened(file.name)) for file in answer.files]
        return evolve(answer, text=await screened(answer.text), files=files)
    would_run = _as_it_would_run(agent, call, answer)
    if isinstance(answer, Deny):
        name, _ = await _person(may_answer, would_run, or_the_user=USER in call.roles)
        return Deny(await screened_text(check, answer.reason, "the denial's reason"), by=name)
    # An edit withdraws the other approvals, so one that changes nothing does not count as one.
    edit = None if would_run.arguments == call.arguments else answer.arguments
    name, role = await _person(may_answer, would_run, edit is None and USER in call.roles)
    if call.roles and role not in call.roles:
        if USER not in call.roles:
            roles = " and ".join(call.roles)
            raise HTTPException(403, _NEEDS_ROLE.format(name=call.name, roles=roles))
        role = USER
    return Approve(edit, name, role)


async def _person(
    may_answer: MayAnswer | None, call: PendingCall, or_the_user: bool
) -> tuple[str | None, str | None]:
    """Return the name and the role of whoever answers, as far as `may_answer` gives them."""
    match may_answer and await may_answer(call):
        case verdict if not verdict:
            if or_the_user:
                return None, USER
            raise HTTPException(
                403, (_MAY_NOT if may_answer else _NOBODY_MAY).format(name=call.name)
            )
        case True:
            return None, None
        case str(name):
            return name, None
        case (str(name), str(role)) if name:
            return name, role
        case other:
            raise ConfigError(
                "may_answer must return True, False, a name or (name, role), "
                f"not {type(other).__name__}"
            )


def _as_it_would_run(agent: Agent[object], call: PendingCall, answer: PageAnswer) -> PendingCall:
    """Return the call after the answer's edit, with the arguments that its tool would receive."""
    tools = {tool.name: tool for tool in agent.tools}
    if isinstance(answer, Approve) and answer.arguments is not None:
        call = evolve(call, arguments=plain(answer.arguments))
        try:
            check_edits(tools, [call])
        except RefusedError as error:
            raise invalid(str(error)) from None
    tool = find_tool(tools, (*call.via, call.name))
    if tool is None or problem_with(tool, call.arguments):
        return call  # The tool has gone or changed since the call was made, so it cannot run.
    return evolve(call, arguments=plain(tool.received(plain(call.arguments))))
