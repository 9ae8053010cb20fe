"""A question about a conversation, put to a copy of its agent."""

from typing import TYPE_CHECKING, Any

from attrs import evolve

from rho_fsm._driving.result import Result, RunError
from rho_fsm.core import OpenCalls
from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.messages import AssistantMessage, Text, ToolResultMessage

if TYPE_CHECKING:
    from rho_fsm.runtime._agent import Agent

_NO_RESULT_YET = (Text("This call has no result yet."),)


async def side_ask(agent: "Agent[Any]", text: str) -> Result[Any]:
    """Raises `RunError` if the model gives no answer."""
    driver = agent._driver
    await driver.load(again=True)
    # The second turn is for a model that calls a tool all the same. A summary would be thrown
    # away, so none is made while the context still fits.
    policy = evolve(
        driver.adapters.policy, max_iterations=2, max_consecutive_errors=1, reserve_tokens=0
    )
    entries = agent.entries
    if open := driver.state.outline.open:
        _close_calls(entries, open)
    aside = agent._copy(entries, (), policy=policy, output_tool=None, read_output=None)
    result = await aside.run(text)
    if result.reason != "done":
        error = f"the model gave no answer: {_why_unanswered(result)}"
        raise RunError(evolve(result, error=error))
    return result


def _close_calls(entries: list[Entry], open: OpenCalls) -> None:
    """Otherwise the copy would recover them, and tell the model that they were interrupted."""
    answers = {answer.message.call_id: answer for answer in open.answers}
    for call in open.calls:
        answer, last = answers.get(call.id), entries[-1]
        if answer is None or answer.entry is None:
            result = (
                answer.message if answer else ToolResultMessage(call.id, call.name, _NO_RESULT_YET)
            )
            entries.append(MessageEntry(f"aside-{len(entries)}", last.id, last.timestamp, result))


def _why_unanswered(result: Result[Any]) -> str:
    """It may run out of turns before its failures amount to an error."""
    for entry in reversed(result.entries):
        match entry:
            case MessageEntry(message=AssistantMessage(error=str(error))):
                return error
    return result.reason
