"""Page records: session entries that say which thread has the session, and which tools it declared.

One is written with a run's first entries, unless it would repeat the one before.
"""

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from rho_fsm import core
from rho_fsm.entries import CustomEntry, Entry, MessageEntry
from rho_fsm.messages import AssistantMessage
from rho_fsm.model import ToolSpec
from rho_fsm.web._receipts import new_record

_PAGE = "rho.web_page"


@frozen
class Page:
    # A fork copies its source's records. The session's id shows that they do not bind the fork.
    session_id: str
    thread_id: str
    tools: tuple[ToolSpec, ...]  # As the model was offered them.

    def record(self, parent_id: str | None) -> CustomEntry:
        tools = [
            {"name": each.name, "description": each.description, "parameters": each.parameters}
            for each in self.tools
        ]
        data = {"sessionId": self.session_id, "threadId": self.thread_id, "tools": tools}
        return new_record(parent_id, _PAGE, data)


def latest_page(log: Sequence[Entry]) -> Page | None:
    for entry in reversed(log):
        if isinstance(entry, CustomEntry) and entry.custom_type == _PAGE:
            data: dict[str, Any] = entry.data
            tools = tuple(ToolSpec(**each) for each in data["tools"])
            return Page(data["sessionId"], data["threadId"], tools)
    return None


def tools_of_reply(log: Sequence[Entry], call_id: str | None = None) -> tuple[ToolSpec, ...]:
    """Return the tools that the page had declared when the model wrote a reply.

    That is the reply which has this call, or else the last one.
    """
    for entry in reversed(core.branch(log)):
        reply = entry.message if isinstance(entry, MessageEntry) else None
        if isinstance(reply, AssistantMessage) and call_id in (None, *(c.id for c in reply.calls)):
            place = next(at for at in reversed(range(len(log))) if log[at] is entry)
            page = latest_page(log[:place])
            return page.tools if page else ()
    return ()
