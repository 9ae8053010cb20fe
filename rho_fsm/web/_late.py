"""Results that a page gives after their calls were closed as of unknown outcome."""

from collections.abc import Sequence

from starlette.exceptions import HTTPException

from rho_fsm.answers import PendingCall
from rho_fsm.entries import Entry
from rho_fsm.formats import records
from rho_fsm.messages import ToolOutput
from rho_fsm.runtime import Agent
from rho_fsm.web._answers import MayAnswer, accepted
from rho_fsm.web._items import Reply
from rho_fsm.web._page_tools import not_the_servers
from rho_fsm.web._pages import tools_of_reply
from rho_fsm.web._request import ClientRequest
from rho_fsm.web._transcript import Transcript


async def late_results(
    agent: Agent[object],
    log: Sequence[Entry],
    transcript: Transcript,
    request: ClientRequest,
    may_answer: MayAnswer | None,
    asks_for_more: bool,
) -> dict[str, ToolOutput]:
    """Return them by call id. Only a call that was handed over can get one.

    A client posts its whole history each time. So a result that is refused does not stand in the
    way of a request that `asks_for_more`.
    """
    if not (unresolved := {call.id for call in agent.unresolved}):
        return {}
    shown = {c.call_id: c for r in transcript.items if isinstance(r, Reply) for c in r.calls}
    results = {}
    for asked in map(records.record_in, log):
        if not (isinstance(asked, records.Asked) and asked.needs == "result"):
            continue
        call = shown.get(asked.call_id) if asked.call_id in unresolved else None
        if call is None:
            continue
        arguments = call.arguments if asked.arguments is None else asked.arguments
        pending = PendingCall(
            call.call_id, call.name, arguments, needs="result", parent=asked.parent, via=asked.via
        )
        page_tools = not_the_servers(agent, tools_of_reply(log, call.call_id))
        try:
            if (output := request.late_result(call)) is None:
                continue
            answer = await accepted(agent, pending, output, may_answer, page_tools)
        except HTTPException:
            if asks_for_more:
                continue
            raise
        assert isinstance(answer, ToolOutput)
        results[call.call_id] = answer
    return results
