"""Reads a thread's session for a page."""

from collections.abc import Sequence
from itertools import takewhile

from rho_fsm import core, events
from rho_fsm.base.loops import run_blocking
from rho_fsm.base.text import plain
from rho_fsm.base.threads import in_thread
from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.messages import AssistantMessage, ToolResultMessage
from rho_fsm.runtime import Agent
from rho_fsm.sessions import SessionStore
from rho_fsm.web._held_store import HeldStore
from rho_fsm.web._pages import latest_page
from rho_fsm.web._request import needs_own_session
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._transcript import OUTPUT_TOOL
from rho_fsm.web._withheld import withheld_by


def own_store(agent: Agent[object]) -> SessionStore:
    """The agent's store, even while another request has borrowed the agent."""
    return agent.store.store if isinstance(agent.store, HeldStore) else agent.store


async def thread_log(store: SessionStore, thread_id: str) -> Sequence[Entry]:
    """Read the session, unless it belongs to another thread."""
    log = await in_thread(store.load)
    page = latest_page(log)
    if page and page.session_id == store.session_id and page.thread_id != thread_id:
        raise needs_own_session("an agent on the session of another thread")
    return log


async def reload(agent: Agent[object]) -> None:
    """Have an agent that this request has borrowed read its session.

    The agent folds the whole log on whichever loop asks it to, so it is given one of its own.
    """
    await in_thread(lambda: run_blocking(agent.load()))


def transcript_for(agent: Agent[object]) -> SessionTranscript:
    output, is_withheld = agent.adapters.output, withheld_by(agent)
    ids_by_place = agent.setup.policy.stream_tool_calls
    withheld = agent.setup.changes_results or [t.name for t in agent.tools if is_withheld(t.name)]
    return SessionTranscript(
        terms=(ids_by_place, withheld),
        ids_by_place=ids_by_place,
        read_result=lambda arguments: plain(output.read(plain(arguments))) if output else None,
        is_withheld=is_withheld,
    )


def last_ending(log: Sequence[Entry]) -> events.EndReason:
    """Infer how the session's last run ended. It counts as done only if it gave an answer."""
    messages = [entry.message for entry in core.branch(log) if isinstance(entry, MessageEntry)]
    last = messages[-1] if messages else None
    if last is None:
        return "done"
    if last.role == "assistant":
        endings: dict[str, events.EndReason] = {"error": "error", "aborted": "stopped"}
        return endings.get(last.stop_reason, "stopped" if last.calls else "done")
    results = takewhile(lambda message: message.role == "toolResult", reversed(messages))
    is_answered = any(
        isinstance(each, ToolResultMessage) and each.name == OUTPUT_TOOL and not each.is_error
        for each in results
    )
    return "done" if is_answered else "stopped"


def ends_with_an_answer(log: Sequence[Entry]) -> bool:
    last = log[-1].message if log and isinstance(log[-1], MessageEntry) else None
    return not log or (isinstance(last, AssistantMessage) and not (last.calls or last.failed))
