"""Decides which of a request's answers count, and in whose name."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

from attrs import evolve
from starlette.exceptions import HTTPException

from rho_fsm.answers import Approve, Deny, PendingCall
from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import find_tool
from rho_fsm.runtime.driving.screening import check_edits
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.web._request import PageAnswer, invalid
from rho_fsm.web._screening import screened_text

MayAnswer = Callable[[PendingCall], Awaitable[Any]]

_NOBODY_MAY = (
    "Nobody may answer the call to {name}, because the server has no may_answer. To let a page "
    "answer, give ag_ui or vercel a function such as "
    "may_answer=lambda request, call: 'staff' in request.auth.scopes"
)


async def accepted(
    agent: Agent[object],
    call: PendingCall,
    answer: PageAnswer,
    may_answer: MayAnswer | None,
    page_tools: Collection[str],
) -> PageAnswer:
    """Return the answer as the agent is to get it, or raise `HTTPException`."""
    is_the_pages_own = call.needs == "result" and not call.via and call.name in page_tools
    name = None if is_the_pages_own else await _who_answers(agent, call, answer, may_answer)
    check = agent.adapters.check_input
    if isinstance(answer, Approve):
        return evolve(answer, by=name)
    if isinstance(answer, Deny):
        return Deny(await screened_text(check, answer.reason, "the denial's reason"), by=name)
    return evolve(answer, text=await screened_text(check, answer.text, "the tool's result"))


async def _who_answers(
    agent: Agent[object], call: PendingCall, answer: PageAnswer, may_answer: MayAnswer | None
) -> str | None:
    """Return the name that `may_answer` gives to the person, if it gives one."""
    if may_answer is None:
        raise HTTPException(403, _NOBODY_MAY.format(name=call.name))
    match await may_answer(_as_it_would_run(agent, call, answer)):
        case verdict if not verdict:
            raise HTTPException(403, f"You may not answer the call to {call.name}.")
        case True:
            return None
        case str(name):
            return name
        case other:
            raise ConfigError(
                f"may_answer must return True, False or a name, not {type(other).__name__}"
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
