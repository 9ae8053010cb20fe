"""A question about a conversation, put to a copy of its agent."""

from collections.abc import Sequence
from typing import Any, get_args

from attrs import evolve

from rho_fsm.core import OpenCalls, Setup, inputs
from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.errors import RefusedError
from rho_fsm.formats import records
from rho_fsm.messages import AssistantMessage, Text, ToolResultMessage
from rho_fsm.runtime._copy import copy_of
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime._runs import Runs
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.job import Job
from rho_fsm.runtime.driving.result import Result, RunError
from rho_fsm.sessions import MemoryStore

_NO_RESULT_YET = (Text("This call has no result yet."),)


async def side_ask(driver: Driver, text: str) -> Result[Any]:
    """Raises `RunError` if the model gives no answer."""
    adapters = driver.adapters
    for hook in (adapters.transform_context, adapters.summarize):
        if hook and hook.is_active:
            raise RefusedError(
                f"side_ask cannot be used inside this agent's {hook.name}, because its own model "
                "call would run that hook again: ask another Agent"
            )
    await driver.load(again=True)
    # The second turn is for a model that calls a tool although none is offered. A summary would be
    # thrown away, so none is made while the context still fits.
    policy = evolve(adapters.policy, max_iterations=2, max_consecutive_errors=1, reserve_tokens=0)
    entries = list(driver.log)
    if open := driver.state.outline.open:
        _close_calls(entries, open)
    _drop_queued(entries)
    aside = copy_of(
        driver, entries, (), policy=policy, output=None, rules=(), check_input=None, gate=None
    )
    await Runs(aside).complete(inputs.Prompt(text), job := Job(pauses=True))
    result = job.builder.result(None)
    if result.reason != "done":
        error = f"the model gave no answer: {_why_unanswered(result)}"
        raise RunError(evolve(result, error=error))
    return result


async def side_ask_about(
    log: Sequence[Entry], adapters: Adapters, setup: Setup, system: str | None, text: str
) -> Result[Any]:
    """`side_ask`, for a host that has a session's log and no driver on it."""
    own = evolve(adapters, offers={}, rules=(), output=None, labels={}, gate=None)
    toolless = own.setup(setup.model.name, (), system, setup.effort)
    return await side_ask(Driver(own, toolless, MemoryStore(log)), text)


def _drop_queued(entries: list[Entry]) -> None:
    """Empty the copy's queues, because only the original agent should deliver those messages."""
    for queue in get_args(records.QueueName) if entries else ():
        last = entries[-1]
        place = f"aside-{len(entries)}", last.id, last.timestamp
        entries.append(records.as_entry(records.Dequeued(queue), *place))


def _close_calls(entries: list[Entry], open: OpenCalls) -> None:
    """Give each open call a result, or the copy would tell the model that it was interrupted."""
    answers = {answer.message.call_id: answer for answer in open.answers}
    for call in open.calls:
        answer, last = answers.get(call.id), entries[-1]
        if answer is None or answer.entry is None:
            result = (
                answer.message if answer else ToolResultMessage(call.id, call.name, _NO_RESULT_YET)
            )
            entries.append(MessageEntry(f"aside-{len(entries)}", last.id, last.timestamp, result))


def _why_unanswered(result: Result[Any]) -> str:
    """The last model error, or else the end reason.

    The copy may run out of turns before it has failed often enough to end with an error.
    """
    for entry in reversed(result.entries):
        match entry:
            case MessageEntry(message=AssistantMessage(error=str(error))):
                return error
    return result.reason
